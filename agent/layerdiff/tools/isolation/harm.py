"""The KL that each module's own error causes, from a few backward passes of the baseline.

With δ that error at a token, and g the gradient there of the logits along a direction drawn from
the output's Fisher information, the KL is about ½·E[(g·δ)²]. That leaves out how a fault's
errors add up over tokens, so the worst culprits' errors are also put into a forward pass.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import Module

from layerdiff.capture.model.inspection import config_of
from layerdiff.capture.state.threads import using_tape
from layerdiff.capture.trace.boundaries import Boundary, Seen
from layerdiff.capture.trace.tape import main_tensor
from layerdiff.rerun.structure import Copier
from layerdiff.tools.isolation.bank import Bank
from layerdiff.tools.isolation.formats import as_linear
from layerdiff.tools.isolation.grafting import Writer
from layerdiff.tools.isolation.keeping import matrix_of
from layerdiff.tools.isolation.task import GRAFTED, Task
from layerdiff_core.errors import first_line

_FAILURES = RuntimeError, TypeError, ValueError, AssertionError, AttributeError  # of a model's call
_PROBES = 5
_MEASURED = 6  # culprits
_RESTORED = 10  # modules to keep in high precision


class HarmScorer(Writer):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._grafted = Bank(task.folder / GRAFTED)
        # The keys of the candidate's sites, by the key of each baseline site that they come from.
        self._by_site: dict[str, list[str]] = defaultdict(list)
        for key, graft in task.grafts.items():
            for site in graft.baseline[:1] if graft.adds else graft.baseline:
                self._by_site[site].append(key)
        self._errors: list[tuple[str, GradientEdge, Seen, Tensor]] | None = None
        self._inputs: dict[str, Tensor] = {}
        self._done = False
        self._injected: str | None = None  # the module whose error this pass is given

    def prepare(self, root: Module) -> Any:
        """Score at the model's first call, which shows how it is called. Return the hook."""

        def score(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._done:
                return
            self._done = True
            try:
                self._score(root, args, kwargs)
            except _FAILURES as error:
                cause = first_line(error)[:200]
                self.answer.problems.add(f"Harm needs a baseline that can run backward: {cause}")
                self._done = bool(self.answer.harm) or config_of(root) is not None
            self._errors = None
            self.end_pass()

        return root.register_forward_pre_hook(score, with_kwargs=True)

    def keep(self, key: str, seen: Seen) -> None:
        pass

    def at(self, boundary: Boundary) -> Mapping[int, Tensor]:
        for seen in boundary.seen if self._errors is not None else ():
            if boundary.arguments is not None and seen is boundary.seen[0]:
                self._inputs[boundary.info.path] = seen.tensor.new_zeros(1, seen.width)
            if seen.tensor.is_floating_point() and seen.key in self._by_site:
                self._note_errors(seen)
        return {}

    def _note_errors(self, seen: Seen) -> None:
        assert self._errors is not None
        names = self.names_of(seen)
        for key in self._by_site[seen.key]:
            if self._injected not in (None, (graft := self.task.grafts[key]).owner):
                continue
            found, got = self._grafted.rows(key, names)
            if not found.any():
                continue
            gaps = got.float() - self.baseline.expected(graft, names[found])[1].float()
            # The baseline's site is a part of the candidate's, or the other way round.
            before = graft.baseline[: graft.baseline.index(seen.key)]
            start = sum(self.baseline.width(site) for site in before)
            gaps = gaps[:, start : start + seen.width]
            delta = torch.zeros(len(names), seen.width)
            delta[torch.from_numpy(found), graft.start : graft.start + gaps.shape[1]] = gaps
            delta = delta.to(seen.tensor.device)
            if self._injected is None:
                edge = get_gradient_edge(seen.tensor.requires_grad_())
                self._errors.append((graft.owner, edge, seen, delta))
            else:
                self.write(seen, (matrix_of(seen) + delta).to(seen.tensor.dtype))

    def _score(self, root: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        no_cache = {"use_cache": False} if config_of(root) is not None else {}
        device = next((weight.device for weight in root.parameters()), torch.device("cpu"))
        sums: dict[str, float] = defaultdict(float)
        positions = 0
        with torch.inference_mode(False), torch.enable_grad(), using_tape(None):
            calls: list[tuple[Any, Any]] = [
                ((torch.tensor([ids], device=device),), no_cache) for ids in self.task.sequences
            ] or [(args, kwargs)]
            outputs = []
            for call in calls:
                logits = self._logits(root, call)
                outputs.append(logits.detach().float().log_softmax(-1))
                positions += logits.numel() // logits.shape[-1]
                if self._errors:
                    self._add_harms(logits, sums)
            for owner in sorted(self.task.culprits, key=lambda path: -sums[path])[:_MEASURED]:
                self._injected, sums[owner] = owner, 0.0
                for call, p in zip(calls, outputs, strict=True):
                    with torch.no_grad():
                        q = self._logits(root, call).float().log_softmax(-1)
                    gaps = torch.where(p > -torch.inf, p.exp() * (p - q + (q - p).expm1()), 0)
                    sums[owner] += 2 * float(gaps.sum())
        self.answer.harm = {owner: total / positions / 2 for owner, total in sums.items()}
        self._save_weights(root)

    def _logits(self, root: Module, call: tuple[Any, Any]) -> Tensor:
        self._errors = []
        args, kwargs = Copier(torch.clone, torch.clone)(call)
        if (logits := main_tensor(root(*args, **kwargs))) is None:
            raise ValueError("it returns no logits")
        return logits

    def _add_harms(self, logits: Tensor, sums: dict[str, float]) -> None:
        assert self._errors is not None
        roots = logits.detach().float().softmax(-1).sqrt()
        generator = torch.Generator(logits.device).manual_seed(0)
        edges = [edge for _, edge, _, _ in self._errors]
        for _ in range(_PROBES):
            probe = roots * torch.randn(roots.shape, generator=generator, device=roots.device)
            probe -= roots.square() * probe.sum(-1, keepdim=True)
            gradients = torch.autograd.grad(
                logits, edges, probe.to(logits.dtype), retain_graph=True, allow_unused=True
            )
            products: dict[tuple[str, int], Tensor] = {}
            for (owner, _, seen, delta), gradient in zip(self._errors, gradients, strict=True):
                if gradient is not None:
                    ordered = (
                        gradient if seen.rows_first is seen.tensor else gradient.transpose(1, 2)
                    )
                    own = torch.linalg.vecdot(ordered.reshape(delta.shape).float(), delta)
                    products[owner, len(own)] = products.get((owner, len(own)), 0) + own
            for (owner, _), own in products.items():
                sums[owner] += float(own.double().square().sum()) / _PROBES

    def _save_weights(self, root: Module) -> None:
        parts = {graft.owner: graft.modules for graft in self.task.grafts.values() if graft.modules}
        ranked = sorted(
            self.task.choices, key=lambda path: -np.nan_to_num(self.answer.harm.get(path, 0))
        )
        weights = {}
        for path in ranked:
            listed = [each for each in parts.get(path, ()) if each in self._inputs]
            floats = [each for each in listed if self._inputs[each].is_floating_point()]
            linears = [as_linear(root.get_submodule(each), self._inputs[each]) for each in floats]
            if linears and len(floats) == len(listed) and all(linears):
                matrices, biases = zip(*filter(None, linears), strict=True)
                weights[f"{path} weight"] = torch.cat(matrices).cpu().contiguous()
                weights[f"{path} bias"] = torch.cat(biases).cpu().contiguous()
                self.answer.restored.append(path)
            if len(self.answer.restored) == min(_RESTORED, max(len(ranked) // 4, 1)):
                break
        save_file(weights, self.task.own_folder / "weights.safetensors")
