"""The visitors that change the candidate's tensors, in place."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from layerdiff.capture.trace.boundaries import Boundary, BoundaryTape, Seen
from layerdiff.rerun.copies import has_own_operators, memory, same_bits
from layerdiff.rerun.structure import tensors_in
from layerdiff.tools.isolation.bank import Bank, Names
from layerdiff.tools.isolation.formats import rounding_model, weight_steps
from layerdiff.tools.isolation.keeping import Watcher, matrix_of
from layerdiff.tools.isolation.reproducer import save_reproducer
from layerdiff.tools.isolation.rounding import RoundingModel
from layerdiff.tools.isolation.task import BASELINE, GRAFTED, STEP_PRODUCT, Graft, Prediction, Task
from layerdiff_core.numerics.rounding import unit_roundoff

_REMEMBERED = 32  # grafted tensors that a later call may pass on
_ROUNDINGS = 1.5  # what a kernel's own dtype adds to a format's error, in units of roundoff


class Writer(Watcher):
    """Changes tensors in place. It restores those that outlive the pass, such as cached tables."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._lasting: set[int] = set()
        self._undo: list[tuple[Tensor, Tensor]] = []

    @cached_property
    def baseline(self) -> Bank:
        return Bank(self.task.folder / BASELINE)

    def begin_pass(self, tape: BoundaryTape) -> None:
        super().begin_pass(tape)
        held = (
            [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
            for module in tape.model.root.modules()
        )
        self._lasting = _memories([t for own in held for t in own if isinstance(t, Tensor)])

    def visit(self, boundary: Boundary) -> dict[int, Tensor]:
        shown = super().visit(boundary)
        if boundary.arguments is not None and len(boundary.tape.stack) == 1:
            self._lasting |= _memories(tensors_in(boundary.arguments))
        return shown

    def end_pass(self) -> None:
        self.undo(0)
        super().end_pass()

    def close(self) -> None:
        self.undo(0)

    def undo(self, count: int) -> None:
        with torch.inference_mode():
            while len(self._undo) > count:
                tensor, before = self._undo.pop()
                tensor.copy_(before)

    def write(self, seen: Seen, matrix: Tensor, for_now: bool = False) -> None:
        # `.data` keeps autograd from counting the write against a backward pass of the host's.
        target, values = seen.rows_first.data, matrix.reshape(seen.rows_first.shape)
        for dimension, stride in enumerate(target.stride()):
            if stride == 0:  # it was expanded
                target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
        if for_now or memory(target) in self._lasting:
            self._undo.append((target, target.clone()))
        with torch.inference_mode():
            target.copy_(values)


class Grafter(Writer):
    """Measures each planned tensor against the baseline's, and then hands on the baseline's."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._replaced: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # before and after
        self._inputs: dict[str, Tensor] = {}
        self._products: set[str] = set()
        self._formats: dict[str, RoundingModel | None] = {}

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        """Graft the call's tensors. Return them as they were made, for the run to record."""
        by_key, grafts = {seen.key: seen for seen in boundary.seen}, self.task.grafts
        planned = [(seen, grafts[seen.key]) for seen in boundary.seen if seen.key in grafts]
        summed = {k for seen, graft in planned if graft.plus for k in (seen.key, graft.plus)}
        shown = {id(s.tensor): self._as_made(s) for s in boundary.seen if s.key not in summed}
        if boundary.arguments is not None and self.task.reads_formats and boundary.seen:
            self._inputs[boundary.info.path] = boundary.seen[0].rows_first.detach()
        if boundary.arguments is None and boundary.seen and boundary.seen[0].key not in grafts:
            # The baseline lacks this module. Its output may show what its parent did with it.
            self.keep(boundary.seen[0].key, boundary.seen[0])
        for seen, graft in sorted(planned, key=lambda pair: pair[1].plus is not None):
            other = by_key.get(graft.plus or "")
            # Where two tensors are summed, correct the one that has no graft of its own.
            target = other if other and other.key not in grafts else seen
            before = target.tensor.detach().clone()
            if self.graft(boundary, seen, graft, other, target):
                shown[id(target.tensor)] = before
                self._replaced[_identity(target)] = before, target.tensor.detach().clone()
        while len(self._replaced) > _REMEMBERED:
            del self._replaced[next(iter(self._replaced))]
        return shown

    def graft(
        self,
        boundary: Boundary,
        seen: Seen,
        graft: Graft,
        other: Seen | None,
        target: Seen,
        for_now: bool = False,
    ) -> bool:
        """Say whether anything changed."""
        names = self.names_of(seen)
        found, expected = self.baseline.expected(graft, names)
        if not found.any() or expected.shape[1] != seen.width or bool(graft.plus) != bool(other):
            return False
        at, expected = torch.from_numpy(found), expected.to(seen.tensor.device)
        own = matrix_of(seen)[at]
        got = own.float() + matrix_of(other)[at].float() if other else own
        is_equal = same_bits(got, expected.to(got.dtype))
        if self.task.mode in ("graft", "repair"):
            errors, sizes = self.measure(seen.key, names[found], got, expected)
            is_result = boundary.arguments is None and seen is boundary.seen[0]
            if is_result and (inputs := self._inputs.pop(boundary.info.path, None)) is not None:
                path, root = boundary.info.path, boundary.tape.model.root
                given = inputs.reshape(len(at), -1) if inputs.numel() % len(at) == 0 else None
                if path not in self._formats:
                    self._formats[path] = rounding_model(root.get_submodule(path), given)
                self.predict(path, given, at, errors, sizes, (got.dtype, expected.dtype))
        if is_equal:
            return False
        matrix = matrix_of(target).clone()
        rest = matrix_of(seen if target is other else other)[at].float() if other else None
        matrix[at] = (expected if rest is None else expected.float() - rest).to(matrix.dtype)
        self.write(target, matrix, for_now)
        return True

    def _as_made(self, seen: Seen) -> Tensor:
        before, after = self._replaced.get(_identity(seen), (None, None))
        tensor = seen.tensor.detach()
        if before is None or after is None or not same_bits(after.reshape(-1), tensor.reshape(-1)):
            return tensor
        return before.reshape(tensor.shape)

    def measure(
        self, key: str, names: Names, got: Tensor, expected: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add to the site's totals, and return each row's squared error and squared size."""
        total, size, worst_name, worst = self.answer.errors.get(key, (0.0, 0.0, 0, 0.0))
        wide = expected.to(torch.promote_types(expected.dtype, torch.float32))
        sizes = wide.nan_to_num(0, 0, 0).norm(dim=1).double().square()
        errors = torch.zeros_like(sizes)
        if not same_bits(got, expected.to(got.dtype)):
            self.bank.add(key, names, got)
            gaps = torch.where(got == wide, 0, got - wide).nan_to_num(math.inf, math.inf, math.inf)
            errors = gaps.norm(dim=1).double().square()
            relative = (errors / sizes.clamp_min(1e-60)).sqrt()
            if relative.max() > worst:
                worst_name, worst = int(names[int(relative.argmax())]), float(relative.max())
        total, size = total + float(errors.sum()), size + float(sizes.sum())
        self.answer.errors[key] = total, size, worst_name, worst
        return errors, sizes

    def predict(
        self,
        path: str,
        given: Tensor | None,
        at: Tensor,
        errors: Tensor,
        sizes: Tensor,
        dtypes: tuple[torch.dtype, ...],
    ) -> None:
        """Note what the module's formats explain of these rows. `at` picks them from `given`."""
        if (model := self._formats[path]) is None:
            return
        total = self.answer.predicted.setdefault(
            path, Prediction(format=model.name, bits_used=model.bits_used)
        )
        predicted = model.squared_errors(given, at, sizes)
        roundoff = _ROUNDINGS * max(unit_roundoff(str(dtype)) for dtype in dtypes)
        allowed = (predicted + roundoff**2 * sizes).clamp_min(1e-60)
        total.squared_error += float(predicted.sum())
        total.with_dtype += float(allowed.sum())
        total.worst_row = max(total.worst_row, float((errors / allowed).max().sqrt()))

    def keep_step_product(self, path: str, input_key: str, steps: Tensor) -> None:
        """What a quantized layer's output would gain if every weight were one step higher."""
        key = f"{path}|{STEP_PRODUCT}"
        if (graft := self.task.grafts.get(input_key)) and key not in self._products:
            self._products.add(key)
            names = self.baseline.names(graft.baseline[0])
            found, given = self.baseline.expected(graft, names)
            if given.shape[1] == steps.shape[1]:
                self.bank.add(key, names[found], given.to(steps) @ steps.T)


class Prover(Grafter):
    """Replaces the culprits' tensors alone, and saves each culprit's worst call."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._grafted = Bank(task.folder / GRAFTED)
        self._probed: set[str] = set()

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        path, grafts = boundary.info.path, self.task.grafts
        for seen in boundary.seen:
            if (graft := grafts.get(seen.key)) and graft.owner in self.task.culprits:
                self._graft_one(boundary, seen, graft)
        if path not in self.task.culprits or boundary.arguments is None or not boundary.seen:
            return {}
        if path not in self._probed:
            self._probed.add(path)
            module, first = boundary.tape.model.root.get_submodule(path), boundary.seen[0]
            if (steps := weight_steps(module, matrix_of(first))) is not None:
                self.keep_step_product(path, first.key, steps)
        if path not in self.answer.reproducers:
            try:
                self._save(boundary)
            except (RuntimeError, OSError, ValueError, TypeError, AttributeError) as error:
                self.answer.problems.add(f"No reproducer was written for {path}: {error}")
        return {}

    def _graft_one(
        self, boundary: Boundary, seen: Seen, graft: Graft, for_now: bool = False
    ) -> None:
        other = next((each for each in boundary.seen if each.key == graft.plus), None)
        self.graft(boundary, seen, graft, other, other or seen, for_now)

    def _save(self, boundary: Boundary) -> None:
        path, grafts = boundary.info.path, self.task.grafts
        names = self.names_of(max(boundary.seen, key=lambda seen: len(seen.tokens)))
        call = boundary.seen[0].key.rsplit("|", 2)[0]
        key = next((key for key in grafts if key.startswith(f"{call}|output|")), None)
        if key is None or self.task.reproducers is None or self.task.culprits[path] not in names:
            return
        found, expected = self.baseline.expected(grafts[key], names)
        count = len(self._undo)
        for seen in boundary.seen:
            if seen.key in grafts:
                self._graft_one(boundary, seen, grafts[seen.key], for_now=True)
        results = {"rows": torch.from_numpy(np.flatnonzero(found)), "expected": expected}
        for site, graft in grafts.items():
            if graft.owner == path and self._grafted.rows(site, names)[0].any():
                results[f"candidate {site}"] = self._grafted.rows(site, names)[1]
                results[f"baseline {site}"] = self.baseline.expected(graft, names)[1]
        try:
            self.answer.reproducers[path] = save_reproducer(
                self.task.reproducers, boundary, results, adds=grafts[key].plus is not None
            )
        finally:
            self.undo(count)


class Restorer(Writer):
    """Gives the chosen linear layers the baseline's weights, by computing their outputs anew."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._weights = load_file(task.folder / "harm" / "weights.safetensors")
        self._given: Tensor | None = None

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        path = boundary.info.path
        if path in self.task.choices and boundary.seen:
            first = boundary.seen[0]
            if boundary.arguments is not None:
                self._given = matrix_of(first).float().clone()
            elif self._given is not None:
                weight, bias = (
                    self._weights[f"{path} {n}"].to(self._given) for n in ("weight", "bias")
                )
                self.write(first, (self._given @ weight.T + bias).to(first.tensor.dtype))
                self.answer.restored += [path] * (path not in self.answer.restored)
        return {}


def _identity(seen: Seen) -> tuple[int, int]:
    return seen.tensor.data_ptr(), seen.tensor.numel()


def _memories(tensors: list[Tensor]) -> set[int]:
    found = set()
    for tensor in tensors:
        with suppress(RuntimeError, NotImplementedError):  # it is packed, sparse or lazy
            found |= set() if has_own_operators(tensor) else {memory(tensor)}
    return found
