"""Follows the events of one llama.cpp process, and tells it what need not be read."""

import threading
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import RunState, current_run
from layerdiff.capture.stream import writer
from layerdiff.capture.stream.unseen import report_unseen
from layerdiff.engines.llama_cpp.channel import CALL, MOST_TAPS, STEPS_AHEAD, Channel, Event, Kind
from layerdiff.engines.llama_cpp.model_file import ModelFile
from layerdiff.engines.llama_cpp.passes import PassMaker
from layerdiff.engines.llama_cpp.refusal import refuse
from layerdiff.engines.llama_cpp.sequences import Batch, History, Sequences
from layerdiff.engines.llama_cpp.wiring import Wiring
from layerdiff_core.events import Environment, ModelDescription
from layerdiff_core.notices import warn_once

_BEHIND = "llama.cpp made rows faster than they were read"
_ON_CPU = ("CPU", "BLAS", "")
_ENCODER_DECODERS = ("t5", "t5encoder")


class Models:
    """The run's models. Processes that load the same file share one."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._roots: dict[Path, str] = {}
        self._counts: Counter[str] = Counter()
        self._describing: list[threading.Thread] = []

    def root_of(self, path: Path, wiring: Wiring, device: str) -> str:
        if path not in self._roots:
            cls = wiring.paths.root
            self._counts[cls] += 1
            count = self._counts[cls]
            root = self._roots[path] = cls if count == 1 else f"{cls}#{count}"
            # `isolate` cannot rerun llama.cpp, so no command is given for it to suggest.
            values = {"engine": "llama.cpp", "kv_cache": wiring.cache, "command": None}
            values["device"] = "cpu" if device in _ON_CPU else device
            writer.current().add_event(Environment(values=dict(values)))
            # Reading a large file takes a while, and rows keep coming.
            self._describing.append(
                threading.Thread(target=self._describe, args=(path, root, wiring))
            )
            self._describing[-1].start()
        return self._roots[path]

    def finish(self) -> None:
        for thread in self._describing:
            thread.join()

    def _describe(self, path: Path, root: str, wiring: Wiring) -> None:
        description = ModelDescription(
            root=root,
            source=str(path),
            modules={module.path: module.cls for module in wiring.modules},
            input_rounding=wiring.input_rounding,
        )
        try:
            file = ModelFile(path)
            description.config, description.weights = file.config, file.fingerprints()
        except (OSError, ValueError, LookupError, NotImplementedError) as error:
            warn_once("gguf", f"The weights of {path} are not described: {error}")
        writer.current(self._run).add_event(description)


class Program:
    def __init__(self, channel: Channel, models: Models) -> None:
        self._channel, self._shared, self._models = channel, channel.shared, models
        self._files: dict[int, tuple[str, Path]] = {}  # models and adapters, by address
        saved: dict[int, History] = {}
        self._sequences: dict[int, Sequences] = defaultdict(lambda: Sequences(saved))
        self._batches: dict[int, tuple[int, Batch]] = {}  # each context's model and latest batch
        self._makers: dict[tuple[int, int], PassMaker] = {}  # by context and plan
        self._lost_events = self._lost_passes = self._steps_told = 0
        self._told: object = None

    def read(self) -> None:
        self._tell_steps()
        for event in self._channel.events():
            if event.lost_before != self._lost_events:
                self._lost_events, self._batches = event.lost_before, {}
                for sequences in self._sequences.values():
                    sequences.forget()
            self._take(event)
        if lost := int(self._shared["lost_passes"]) - self._lost_passes:
            self._lost_passes += lost
            writer.count_loss(_BEHIND, passes=lost)
            warn_once(
                _BEHIND,
                f"Passes are being dropped: {_BEHIND}. Raise LAYERDIFF_QUEUE_BYTES, or record "
                "less with LAYERDIFF_SAMPLE or LAYERDIFF_INCLUDE.",
            )

    def _tell_steps(self) -> None:
        """Mark the coming steps that will not be recorded."""
        choice, step = control.current(), int(self._shared["steps"])
        state = choice, current_run().recording()
        if state != self._told:
            self._told, self._steps_told = state, step
            self._shared["samples"] = choice.sample < 1
            self._shared["keeps_whole"] = bool(choice.full)
        for ahead in range(max(self._steps_told, step), step + STEPS_AHEAD):
            self._shared["unwanted"][ahead % STEPS_AHEAD] = (
                0 if control.records(ahead) else ahead + 1
            )
        self._steps_told = step + STEPS_AHEAD

    def _take(self, event: Event) -> None:
        sequences, (a, b, c, d, _) = self._sequences[event.owner], event.values
        match event.kind:
            case Kind.ROWS:
                self._take_rows(event)
            case Kind.BATCH:
                self._take_batch(event, sequences)
            case Kind.PLAN:
                self._take_plan(event)
            case Kind.MODEL | Kind.ADAPTER:
                texts = event.data.decode(errors="surrogateescape").split("\0")
                self._files[event.owner] = texts[0], Path(*texts[1:])
            case Kind.ADAPTERS:
                adapters = np.frombuffer(event.data, np.uintp, b)
                scales = np.frombuffer(event.data, np.float32, b, adapters.nbytes).tolist()
                names = [self._files.get(n, ("", Path(str(n))))[1].stem for n in adapters.tolist()]
                given = dict(zip(names, scales, strict=True))
                sequences.adapters = given if a else sequences.adapters | given
            case Kind.FREED:
                del self._sequences[event.owner]
                self._makers = {key: m for key, m in self._makers.items() if key[0] != event.owner}
            case Kind.REMOVED:
                sequences.remove(a, b, c)
            case Kind.COPIED:
                sequences.copy(a, b, c, d)
            case Kind.KEPT:
                sequences.keep(a)
            case Kind.MOVED:
                sequences.move(a, b, c, d)
            case Kind.SAVED:
                sequences.save(a, b)
            case Kind.RESTORED:
                sequences.restore(a, b)
            case Kind.LOADED:
                sequences.load(a, np.frombuffer(event.data, np.int32).tolist())
            case Kind.REFUSED:
                refuse(event.data.decode())

    def _take_batch(self, event: Event, sequences: Sequences) -> None:
        model, both_ways, question, *_ = event.values
        batch = sequences.feed(event.data, bool(both_ways), control.current().sample)
        self._batches[event.owner] = model, batch
        if question:
            for run in batch.runs:
                self._shared["unsampled"][run.slots] = 0 if run.sampled else question
            self._shared["answered"] = question
        writer.note_work()
        if int.from_bytes(event.data[:4], "little", signed=True) < 0:
            report_unseen(
                "Embeddings that are fed to llama.cpp, such as an image's, are not recorded, and "
                "the tokens after them match no other run's.",
                "Compare requests that hold only text.",
            )

    def _take_plan(self, event: Event) -> None:
        digest, calls, taps, *_ = event.values
        model = self._batches[event.owner][0] if event.owner in self._batches else 0
        architecture, path = self._files.get(model, ("", Path("unknown.gguf")))
        if architecture in _ENCODER_DECODERS or taps > MOST_TAPS:
            refuse("the model's graph has a form that is not understood")
            return
        size = calls * CALL.itemsize
        wiring, device = Wiring(event.data[:size], architecture), event.data[size:].decode()
        if device not in _ON_CPU:
            warn_once(
                "device",
                f"llama.cpp runs on {device}. There, reading a node waits for the device and can "
                "undo a fusion, so outputs may round otherwise than without layerdiff.",
            )
        root = self._models.root_of(path, wiring, device)
        self._choose(event.owner, digest, PassMaker(root, wiring, taps, control.current()))

    def _choose(self, owner: int, digest: int, maker: PassMaker) -> None:
        self._makers[owner, digest], self._shared["planned"] = maker, 0
        self._shared["wants"][: len(maker.wants)] = maker.wants
        self._shared["planned"] = digest

    def _take_rows(self, event: Event) -> None:
        digest, tokens, _, step, has_rows = event.values
        ids = np.frombuffer(event.data, np.int32, tokens).tolist()
        batch = self._batches[event.owner][1].take(ids) if event.owner in self._batches else None
        maker = self._makers.get((event.owner, digest))
        if not (has_rows and control.records(step)):
            return
        if batch is None or maker is None:
            writer.count_loss("a micro-batch's tokens could not be told apart", passes=1)
        elif any(batch.sampled):
            if maker.choice is not control.current():
                maker = PassMaker(maker.root, maker.wiring, len(maker.wants), control.current())
                self._choose(event.owner, digest, maker)
            maker.record(event, batch)
