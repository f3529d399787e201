"""The reference: a checkpoint's Hugging Face model, run with one layer's weights at a time."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from layerdiff.capture.stream import writer
from layerdiff.recorder.dumping import Recorder
from layerdiff.tools.replay.adapters import Adapters
from layerdiff.tools.replay.checkpoint import Checkpoint
from layerdiff.tools.replay.lockstep import run_in_lockstep
from layerdiff.tools.replay.memory import Allocator, Batch, Planner, Round, default_limit, usable
from layerdiff.tools.replay.plan import Sequence
from layerdiff.tools.replay.recording import ReplayError
from layerdiff.tools.replay.skeleton import build_skeleton
from layerdiff.tools.replay.stages import Stages, largest_layer
from layerdiff.tools.replay.streaming import Streamer
from layerdiff.tools.replay.weights import Weights
from layerdiff_core.config.settings import Settings
from layerdiff_core.config.typed_text import format_size
from layerdiff_core.errors import first_line
from layerdiff_core.events import Environment, ModelDescription
from layerdiff_core.notices import warn_once

_SHORT_SEQUENCE = 32
_ROOM_FOR_ONEDNN = 256 << 20  # it compiles and keeps a kernel for each shape
# The planner bounds what is recorded, so the agent's own budgets must drop nothing.
_UNLIMITED = {"QUEUE_BYTES": "1TiB", "SPOOL_BYTES": "1024TiB"}


class Options(NamedTuple):
    dtype: str = "float32"
    device: str = "cpu"
    attention: str | None = None
    max_memory: int | None = None  # None means half of what is free
    as_served: bool = False  # also round activations, if the checkpoint asks engines to

    def for_noise(self, served_dtype: str) -> "Options":
        """Use another attention kernel too, so that the two runs differ as two engines would."""
        other = "sdpa" if self.attention == "eager" else "eager"
        return self._replace(dtype=served_dtype or self.dtype, attention=other, as_served=True)


class Reference:
    """Making one reads no weights, and raises for all that is known to stop it from running."""

    def __init__(self, checkpoint: Checkpoint, root: str, options: Options) -> None:
        self.checkpoint, self.options = checkpoint, options
        self._device = _usable_device(options.device)
        self._limit = options.max_memory or default_limit(self._device)
        self.model = build_skeleton(checkpoint, root, options.dtype, options.attention)
        self._check_layer_size()
        self._weights = Weights(checkpoint, self.model, getattr(torch, options.dtype))
        self._stages = Stages(self.model, self._weights, usable(self._limit))
        self.planner = Planner(self.model, self._stages, self._limit, self._device)
        self.planner.require(_SHORT_SEQUENCE)
        self._streamer: Streamer | None = None
        self._allocator = Allocator(self._limit)
        self._adapters = Adapters(self.model)

    def rounds(self, sequences: list[Sequence]) -> list[Round]:
        largest = max((max(sequence.ids) for sequence in sequences), default=0)
        if largest >= (size := len(self.model.get_input_embeddings()._parameters["weight"])):
            raise ReplayError(
                f"The run holds token id {largest}, but the model has only {size} tokens. "
                "Name the checkpoint that was served with --model."
            )
        rounds = self.planner.rounds(self._with_adapters(sequences))
        if any(each.is_reduced for each in rounds):
            warn_once(
                "reduced",
                "Some sequences are too long for --max-memory, so the reference records only a "
                "sample of their tokens, or the last of their logits.",
            )
        return rounds

    def record(
        self,
        planned: Round,
        variables: Mapping[str, str | None],
        progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        """Record one round with these settings."""
        streamer = self._streamer = self._streamer or self._start_streaming()
        settings = Settings(variables).but(PASS_TOKENS=str(planned.recorded), **_UNLIMITED)
        recorder = Recorder(settings)
        stages = sum(stage.expert is None for stage in self._stages.stages)

        def feed(batch: Batch) -> None:
            with self._adapters.using(batch.sequences[0].adapter):
                self._forward(batch)
            recorder.flush()  # so that only one pass at a time is copied for writing
            self._allocator.trim()

        with self._allocator, recorder.recording(self.model), torch.inference_mode():
            writer.emit(Environment(values={"device": _device_name(self._device)}))
            passes = [partial(feed, batch) for batch in planned.batches]
            run_in_lockstep(passes, lambda begun: progress(begun / stages))
            root = type(self.model).__name__
            source = self.checkpoint.source
            writer.emit(ModelDescription(root=root, source=source, weights=streamer.finish()))

    def _with_adapters(self, sequences: list[Sequence]) -> list[Sequence]:
        """Load their adapters, and leave out the sequences whose adapter cannot be had."""
        kept = sequences
        for name, path in sorted({(each.adapter, each.adapter_path) for each in sequences}):
            try:
                self._adapters.load(name, path)
            except ReplayError as error:
                if not (kept := [each for each in kept if each.adapter != name]):
                    raise ReplayError(f"Nothing can be replayed, because {error}.") from error
                warn_once(f"adapter {name}", f"Left out some requests, because {error}.")
        return kept

    def _start_streaming(self) -> Streamer:
        streamer = Streamer(self.model, self._weights, self._stages, self._device)
        streamer.before_load = self._allocator.trim
        if not self.options.as_served and self._limit >= _ROOM_FOR_ONEDNN:
            _multiply_with_onednn(self.model)
        if self.options.as_served and (rounded := self.checkpoint.scheme.round_input):
            streamer.round_inputs(rounded)
        return streamer

    def _forward(self, batch: Batch) -> None:
        rows = [sequence.ids for sequence in batch.sequences]
        padded = [[*ids, *ids[-1:] * (batch.length - len(ids))] for ids in rows]
        arguments: dict[str, Any] = {"use_cache": False}
        if batch.logits < batch.length:
            arguments["logits_to_keep"] = batch.logits
        accepted = inspect.signature(self.model.forward).parameters
        arguments = {name: value for name, value in arguments.items() if name in accepted}
        if len(rows[-1]) < batch.length:
            lengths = torch.tensor([[len(ids)] for ids in rows])
            mask = torch.arange(batch.length) < lengths
            arguments["attention_mask"] = mask.to(self._device, torch.int64)
        self.model(input_ids=torch.tensor(padded, device=self._device), **arguments)

    def _check_layer_size(self) -> None:
        """This needs only the config, so it comes before the download of the weights."""
        path, count = largest_layer(self.model)
        stored = getattr(self.checkpoint.config, "dtype", None)
        size = count * (stored.itemsize if isinstance(stored, torch.dtype) else 2)
        if size > self._limit and not self.checkpoint.scheme.is_quantized:
            enough = 3 * count * next(self.model.parameters()).element_size()
            raise ReplayError(
                f'The layer {path} of "{self.checkpoint.source}" takes {format_size(size)}, which '
                f"is more than --max-memory {format_size(self._limit)}. "
                f"Raise it to about {format_size(max(enough, 64 << 20))}."
            )


def _multiply_with_onednn(model: torch.nn.Module) -> None:
    """torch's default for float32 is MKL, which has half the speed on AMD processors. The noise
    run keeps the default, so that its floor holds the difference between two kernels."""
    kernel = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    # These variables let oneDNN round float32 to fewer bits.
    if kernel is None or any(name.endswith("_DEFAULT_FPMATH_MODE") for name in os.environ):
        return

    def forward(layer: torch.nn.Linear, input: torch.Tensor) -> Any:
        is_loaded = isinstance(layer.weight, torch.Tensor)
        if is_loaded and input.is_cpu and input.numel() and input.dtype is torch.float32:
            return kernel(input, layer.weight, layer.bias, "none", [], "")
        return torch.nn.Linear.forward(layer, input)

    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = partial(forward, module)  # type: ignore[method-assign]


def _usable_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # torch asserts when it lacks a backend
        cause = first_line(error)
        raise ReplayError(f'Cannot use --device "{name}": {cause}. Try --device cpu.') from error


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
