"""The visitors that change the candidate's tensors, in place."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import Module

from layerdiff.capture.trace.boundaries import Boundary, BoundaryTape, Seen
from layerdiff.checks.copies import has_own_operators, memory, same_bits
from layerdiff.checks.structure import tensors_in
from layerdiff.isolation.bank import Bank, Names
from layerdiff.isolation.formats import RoundingModel, rounding_model
from layerdiff.isolation.keeping import Watcher, matrix_of
from layerdiff.isolation.reproducer import save_reproducer
from layerdiff.isolation.task import BASELINE, GRAFTED, Graft, Task

_REMEMBERED = 32  # grafted tensors that a later call may pass on


class Writer(Watcher):
    """What outlives a pass, such as a cached table or the caller's input, is put back after it."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._lasting: set[int] = set()
        self._undo: list[tuple[Tensor, Tensor]] = []

    def begin_pass(self, tape: BoundaryTape) -> None:
        super().begin_pass(tape)
        held = (
            [*module._parameters.values(), *module._buffers.values(), *vars(module).values()]
            for module in tape.model.root.modules()
        )
        self._lasting = _memories([t for own in held for t in own if isinstance(t, Tensor)])

    def visit(self, boundary: Boundary) -> dict[int, Tensor]:
        if boundary.arguments is not None and len(boundary.tape.stack) == 1:
            shown = super().visit(boundary)
            self._lasting |= _memories(tensors_in(boundary.arguments))
            return shown
        return super().visit(boundary)

    def end_pass(self) -> None:
        self.undo(0)
        super().end_pass()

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
        self.baseline = Bank(task.folder / BASELINE)
        self._replaced: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # before and after
        self._inputs: dict[str, Tensor] = {}
        self._formats: dict[str, RoundingModel | None] = {}

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        """The run records each tensor as its maker made it, however far it is passed on."""
        by_key, grafts = {seen.key: seen for seen in boundary.seen}, self.task.grafts
        planned = [(seen, grafts[seen.key]) for seen in boundary.seen if seen.key in grafts]
        summed = {k for seen, graft in planned if graft.plus for k in (seen.key, graft.plus)}
        shown = {id(s.tensor): self._as_made(s) for s in boundary.seen if s.key not in summed}
        if boundary.arguments is not None and self.task.reads_formats and boundary.seen:
            self._inputs[boundary.info.path] = boundary.seen[0].rows_first.detach()
        for seen, graft in sorted(planned, key=lambda pair: pair[1].plus is not None):
            other = by_key.get(graft.plus or "")
            # Of a pair that is added up, the part that has no graft of its own takes up the gap.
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
        if self.task.mode == "graft":
            self._measure(boundary, seen, names[found], at, got, expected, is_equal)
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

    def _measure(
        self,
        boundary: Boundary,
        seen: Seen,
        names: Names,
        at: Tensor,
        got: Tensor,
        expected: Tensor,
        is_equal: bool,
    ) -> None:
        total, size, worst_name, worst = self.answer.errors.get(seen.key, (0.0, 0.0, 0, 0.0))
        wide = expected.to(torch.promote_types(expected.dtype, torch.float32))
        sizes = wide.nan_to_num(0, 0, 0).norm(dim=1).double().square()
        errors = torch.zeros_like(sizes)
        if not is_equal:
            self.bank.add(seen.key, names, got)
            gaps = torch.where(got == wide, 0, got - wide).nan_to_num(math.inf, math.inf, math.inf)
            errors = gaps.norm(dim=1).double().square()
            relative = (errors / sizes.clamp_min(1e-60)).sqrt()
            if relative.max() > worst:
                worst_name, worst = int(names[int(relative.argmax())]), float(relative.max())
        total, size = total + float(errors.sum()), size + float(sizes.sum())
        self.answer.errors[seen.key] = total, size, worst_name, worst
        path = boundary.info.path
        if path in self._inputs and boundary.arguments is None and seen is boundary.seen[0]:
            given = (
                self._inputs.pop(path).reshape(len(at), -1)[at]
                if self._has_rows(path, at)
                else None
            )
            if model := self._format_of(boundary.tape.model.root, path, given):
                predicted = model.squared_errors(given, sizes).clamp_min(1e-60)
                before, ratio = self.answer.predicted.get(path, (0.0, 0.0))
                ratio = max(ratio, float((errors / predicted).max().sqrt()))
                self.answer.predicted[path] = before + float(predicted.sum()), ratio

    def _has_rows(self, path: str, at: Tensor) -> bool:
        return self._inputs[path].numel() % len(at) == 0

    def _format_of(self, root: Module, path: str, given: Tensor | None) -> RoundingModel | None:
        if path not in self._formats:
            self._formats[path] = rounding_model(root.get_submodule(path), given)
        return self._formats[path]


class Prover(Grafter):
    """Replaces the culprits' tensors alone, and saves each culprit's worst call."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._grafted = Bank(task.folder / GRAFTED)

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        path, grafts = boundary.info.path, self.task.grafts
        for seen in boundary.seen:
            if (graft := grafts.get(seen.key)) and graft.owner in self.task.culprits:
                self._graft_one(boundary, seen, graft)
        is_due = path in self.task.culprits and path not in self.answer.reproducers
        if is_due and boundary.arguments is not None and boundary.seen:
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
