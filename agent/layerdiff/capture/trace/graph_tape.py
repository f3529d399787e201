"""The tape while a CUDA graph is captured. It notes where tensors lie, and leaves probes there.

Which rows are read is decided for each replay, by `staging`.
"""

import itertools
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from layerdiff.capture.model import parallel
from layerdiff.capture.model.adapter import CapturedCall, Continuation
from layerdiff.capture.model.models import Model
from layerdiff.capture.model.module_info import ModuleInfo
from layerdiff.capture.state import context, control
from layerdiff.capture.trace.allowance import Allowance
from layerdiff.capture.trace.tape import RETURN, Tape
from layerdiff.capture.trace.views import TensorView, TensorViews
from layerdiff.capture.trace.whole import Keeper
from layerdiff.kernels.graphs.copies import COPIES_PER_PROBE, TABLE_LINES, Region
from layerdiff.kernels.graphs.probes import Probes
from layerdiff.kernels.graphs.stage import Stage, aligned
from layerdiff.kernels.tensors import DTYPE_CODES, isolated, plain

_serials = itertools.count(1)


class Probed(NamedTuple):
    """A probed tensor. In a captured log it takes the place of a slot and its view."""

    slot: str
    region: Region
    line: int  # of the probes' table; slots that hold the same values share one
    is_output: bool
    is_main: bool
    info: ModuleInfo
    sharding: parallel.Sharding | None
    scale: tuple[Region, int] | None = None  # of float8 codes, with its own line


@dataclass(eq=False)
class Part:
    """The calls of one model in one graph. With no `call`, they join the pass that is running."""

    model: Model
    call: CapturedCall | None = None
    ends_pass: bool = False
    log: list[Any] = field(default_factory=list)
    peaks: tuple[ModuleInfo, Tensor] | None = None  # the largest value in each row of the output
    output: Tensor | None = None  # held only until the graph has proved itself
    plans: dict[Any, Any] = field(default_factory=dict)  # `staging` keeps its work here


class ProbedGraph:
    def __init__(self, stage: Stage, probes: Probes) -> None:
        self.stage, self.probes = stage, probes
        self.rules = control.current()
        self.parts: list[Part] = []
        self.nodes: list[int] = []
        self.probe_of: list[int] = []  # by line
        self.nbytes = 0  # of all that is probed
        self.is_full = False  # it has more tensors than the table has lines
        self.can_switch = False
        self.switched: tuple[int, bool] | None = None  # an executable, and whether its probes run
        self.inputs: Inputs | None = None
        self._serial = next(_serials)
        self._lines: dict[Region, int] = {}  # copied since the host's last kernel

    def add_part(self, part: Part) -> None:
        """Parts never share a line: each has its own place on the stage, and a line has one."""
        self.parts.append(part)
        self._lines = {}

    def line_for(self, region: Region) -> int | None:
        """Launch a probe, unless the last one can take this tensor too."""
        is_last = bool(self.nodes) and self.probes.last_nodes() == (self.nodes[-1],)
        if not is_last:
            self._lines = {}
        if region in self._lines:
            return self._lines[region]
        if (line := len(self.probe_of)) == TABLE_LINES:
            self.is_full = True
            return None
        if is_last and line - self.probe_of[-1] % TABLE_LINES < COPIES_PER_PROBE:
            self.probe_of.append(self.probe_of[-1])
        else:
            self.probes.launch(self.stage.table, number := self._serial * TABLE_LINES + line)
            self.nodes += self.probes.last_nodes()
            self.probe_of.append(number)
        self._lines[region] = line
        self.nbytes += aligned(prod(region.shape) * region.dtype.itemsize)
        return line


class Inputs:
    """Keeps probed arguments alive. The host may free one that only a probe still reads."""

    def __init__(self) -> None:
        self._made: set[int] = set()
        # By address. Up to torch 2.9, Python's own weak reference to a storage can crash it.
        self._noted: dict[int, StorageWeakRef] = {}
        self._held: list[Any] = []

    def note(self, tensor: Tensor, is_output: bool) -> None:
        storage = tensor.untyped_storage()
        if is_output:
            self._made.add(storage.data_ptr())
        elif storage.data_ptr() not in self._made:
            self._noted[storage.data_ptr()] = StorageWeakRef(storage)

    def hold(self) -> None:
        """Call it once the model has returned, when its temporaries are gone.

        Those lie in the graph's pool, which stays mapped. Holding one would stop its reuse.
        """
        self._held += [
            torch.UntypedStorage._new_with_weak_ptr(n.cdata) for n in self._noted.values()
        ]
        self._noted = {}


class GraphTape(Tape):
    """One tape can span graphs, since an engine may end one and begin the next within a call."""

    def __init__(self) -> None:
        super().__init__(TensorViews(None), Keeper(Allowance(0), False), lambda _: None)
        self._careful = True
        self.graph: ProbedGraph | None = None
        self.inputs = Inputs()
        self._part: Part | None = None  # the latest
        self._is_pass = False  # the top-level call that is running will be replayed as a pass
        self._logged: list[bool] = []  # for each call on the stack

    def begin_part(self, model: Model, call: CapturedCall | Continuation | None) -> None:
        assert self.graph is not None
        self.model, self.infos, parts = model, model.infos.by_id, self.graph.parts
        last = parts[-1] if parts and parts[-1].model is model else None
        if last is not None and isinstance(call, Continuation):
            self._is_pass = last.ends_pass
            return
        if last is not None and call is None and last.call is None and not last.ends_pass:
            return  # layers that are called one after another join the same pass
        self._part = Part(model, None if isinstance(call, Continuation) else call)
        self._log, self._is_pass = self._part.log, self._is_pass or self._part.call is not None
        self.graph.add_part(self._part)
        if not self.stack:
            self.context = context.current.get()

    def end_pass(self, info: ModuleInfo, output: Tensor | None) -> None:
        assert self._part is not None
        self._part.ends_pass, is_pass = self._is_pass, self._is_pass
        self._is_pass = False
        if is_pass and self.graph is not None and output is not None:
            self._note_output(self._part, self.graph.stage, info, output)

    @isolated
    def keep(self, tensor: Tensor) -> Tensor:
        """A copy that the graph makes at this point of each replay, if there is room for one."""
        assert self.graph is not None
        stage = self.graph.stage
        copy = stage.scratch(tensor.shape, tensor.dtype) if tensor.device == stage.device else None
        return tensor if copy is None else copy.copy_(plain(tensor))

    def enter(
        self, info: ModuleInfo, args: Any, kwargs: Any, tags: context.Context | None = None
    ) -> None:
        self._logged.append(self.graph is not None)
        if self.graph is None:
            self.stack.append(info)
        else:
            super().enter(info, args, kwargs, tags)

    def exit(self, output: Any) -> None:
        if (logged := self._logged.pop()) and self.graph is not None:
            super().exit(output)
        else:
            self.stack.pop()
            self._log += [RETURN] * logged

    def seal(self) -> None:
        pass

    def _read_scaled(self, slot: str, codes: Tensor, scale: Tensor) -> None:
        """Probe both. They are multiplied after the replay, since a probe only copies."""
        if (probed := self._probe(scale)) is not None:
            self._add_probed(slot, codes, None, probed)

    @isolated
    def _note_output(self, part: Part, stage: Stage, info: ModuleInfo, output: Tensor) -> None:
        if (peaks := stage.scratch(output.shape[:-1], output.dtype)) is not None:
            part.peaks = info, torch.amax(plain(output), -1, out=peaks)
        if part.call is not None and part.call.is_rehearsal:
            part.output = output

    def _read_special(
        self, slot: str, tensor: Tensor, found: TensorView, sharding: parallel.Sharding | None
    ) -> int:
        self._add_probed(slot, tensor, sharding, None)
        return 0

    def _add_probed(
        self,
        slot: str,
        tensor: Tensor,
        sharding: parallel.Sharding | None,
        scale: tuple[Region, int] | None,
    ) -> None:
        info, is_output = self._special, self._returned >= 0
        assert info is not None
        if (probed := self._probe(tensor)) is not None:
            is_main = self._returned == len(self._log)
            self._log.append(Probed(slot, *probed, is_output, is_main, info, sharding, scale))

    @isolated
    def _probe(self, tensor: Tensor) -> tuple[Region, int] | None:
        """Leave a probe for the tensor. Return where the tensor lies, and its line."""
        graph = self.graph
        assert graph is not None
        readable = tensor.device == graph.stage.device and tensor.dtype in DTYPE_CODES
        if graph.stage.failure or not readable or not tensor.numel():
            return None
        region = Region.of(plain(tensor))
        if (line := graph.line_for(region)) is None:
            return None
        if not self.in_compiled_code:
            self.inputs.note(tensor, self._returned >= 0)
        return region, line
