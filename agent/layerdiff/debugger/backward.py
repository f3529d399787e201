"""Backward passes: the gradients that enter and leave each call.

Hooks on the autograd nodes that a call made see its own share of an input's gradient. Unlike a
module's backward hooks they add no node, so in-place operators keep working.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from layerdiff.capture.hooks import calls, passes
from layerdiff.capture.hooks.recording import Recording
from layerdiff.capture.state.threads import using_tape
from layerdiff.recorder import session
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once

Gradients = tuple[Tensor | None, ...]


def next_node() -> int:
    return int(torch._C._autograd._get_sequence_nr())


@dataclass(eq=False)
class BackwardCall:
    """One call's gradients. It holds no autograd node, so it is freed with the graph."""

    name: str
    cls: str
    first_node: int  # the sequence number of the first autograd node that it can have made
    children: list["BackwardCall"] = field(default_factory=list)  # in forward order
    entering: dict[int, Tensor] = field(default_factory=dict)
    leaving: dict[int, Tensor] = field(default_factory=dict)


class BackwardPass:
    """Calls in forward order. They are recorded together at the end, to keep their nesting."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self.outermost: list[BackwardCall] = []
        self._is_wanted = is_wanted
        self._task = -1

    @property
    def has_run(self) -> bool:
        return self._task != -1

    def follow(self, call: BackwardCall, args: tuple[Any, ...], output: Any) -> None:
        """Hook the nodes between the call's output and what was there before it."""
        results = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
        results.sort(key=lambda tensor: tensor.ndim == 0)  # a loss is not the main output
        edges = {_edge_of(call, tensor): tensor.shape for tensor in results}
        ends = [edge for edge in edges if _made_by(call, edge[0])]
        for slot, (node, index) in enumerate(ends):
            node.register_prehook(partial(self._enter, call, slot, index, edges[node, index]))
        is_loss = bool(ends) and results[0].ndim == 0
        if is_loss and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            # Record a loss's input too. Its gradient is always 1, which explains no error.
            ends[0][0].register_prehook(partial(self._enter_loss, call, args[0].detach()))
        waiting: list[Any] = list(dict.fromkeys(node for node, _ in ends))
        seen = set(waiting)
        slots: dict[tuple[Any, int], int] = {}
        while waiting:
            node = waiting.pop()
            exits = []
            for index, (earlier, number) in enumerate(node.next_functions):
                if _made_by(call, earlier):
                    waiting += [earlier] * (earlier not in seen)
                    seen.add(earlier)
                elif earlier is not None and not _is_weight(earlier):
                    exits.append((index, slots.setdefault((earlier, number), len(slots))))
            if exits:
                node.register_hook(partial(self._leave, call, exits))

    def _enter(
        self, call: BackwardCall, slot: int, index: int, shape: torch.Size, gradients: Gradients
    ) -> None:
        if (gradient := gradients[index]) is not None and self._begin():
            gradient = gradient.detach()
            call.entering[slot] = gradient if gradient.shape == shape else gradient.reshape(shape)

    def _enter_loss(self, call: BackwardCall, given: Tensor, _: Gradients) -> None:
        if self._begin():
            call.entering[-1] = given

    def _leave(
        self, call: BackwardCall, exits: list[tuple[int, int]], gradients: Gradients, _: Gradients
    ) -> None:
        for index, slot in exits:
            if (gradient := gradients[index]) is not None and self._begin():
                share, so_far = gradient.detach(), call.leaving.get(slot)
                call.leaving[slot] = share if so_far is None else so_far + share

    def _begin(self) -> bool:
        task = torch._C._current_graph_task_id()
        if task != self._task and self._is_wanted():
            self._task = task
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._record)
        return task == self._task

    def _record(self) -> None:
        # A gradient depends on the whole batch and its labels, so token names would match rows
        # that differ. Rows are named by the step and their place, as a bare dump's are.
        opened = passes.OpenPass()
        with using_tape(False):
            try:
                opened.recording = Recording(session.current_step(), stray=True)
                with using_tape(opened.recording.tape):
                    _replay(self.outermost)
            except Exception as error:  # it would surface in the host's backward()
                pass_on_interrupt(error)
                warn_once("backward", f"A backward pass is not recorded: {error!r}.")
            finally:
                passes.end(opened, None)


def _replay(siblings: list[BackwardCall]) -> None:
    for call in reversed(siblings):
        entering, leaving = (
            [gradients.pop(slot) for slot in sorted(gradients)]
            for gradients in (call.entering, call.leaving)
        )
        if not entering:
            _replay(call.children)
            continue
        name = f"{call.name}:backward"
        with calls.OpenCall(name, call.cls, entering, kind="backward") as opened:
            _replay(call.children)
            opened.output = leaving


def _edge_of(call: BackwardCall, result: Tensor) -> tuple[Any, int]:
    """A result's autograd edge. A view uses its base's, which a write in place still passes."""
    base = result._base
    is_own = base is not None and _made_by(call, base.grad_fn) and base.numel() == result.numel()
    if base is not None and is_own and base.is_contiguous() and result.is_contiguous():
        result = base if base.dtype == result.dtype else result
    return result.grad_fn, result.output_nr


def _made_by(call: BackwardCall, node: Any) -> bool:
    is_inner = node is not None and not hasattr(node, "variable")
    return is_inner and node._sequence_nr() >= call.first_node


def _is_weight(node: Any) -> bool:
    return isinstance(getattr(node, "variable", None), Parameter)
