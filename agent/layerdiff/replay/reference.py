"""Loads the Hugging Face model, and feeds it one script at a time."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from layerdiff.dumping import dumper
from layerdiff.replay.recording import ReplayError
from layerdiff_core.replay_plan import Script


def load_reference(source: str, root: str, dtype: str, device: str, attention: str | None) -> Any:
    """The run names the checkpoint, so code that comes with it is never run."""
    recorded = getattr(transformers, root, None)
    is_model = isinstance(recorded, type) and issubclass(recorded, transformers.PreTrainedModel)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # An engine's class can share its name with Hugging Face's for another architecture.
        fits = is_model and getattr(recorded, "config_class", None) is type(config)
        loader: Any = recorded if fits else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(
            source,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            trust_remote_code=False,
        )
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ReplayError(
            f'Cannot load the model "{source}": {cause} '
            "Name a Hugging Face checkpoint or folder with --model."
        ) from error
    try:
        return model.to(device).eval()
    except (RuntimeError, AssertionError) as error:  # torch asserts when it lacks a backend
        raise ReplayError(f'Cannot use --device "{device}": {error}. Try --device cpu.') from error


def check_vocabulary(model: Any, scripts: list[Script]) -> None:
    largest = max(
        max(step) for script in scripts for step in (script.prefix, *script.steps) if step
    )
    size = model.get_input_embeddings().num_embeddings
    if largest >= size:
        raise ReplayError(
            f"The run holds token id {largest}, but the model has only {size} tokens. "
            "Name the checkpoint that was served with --model."
        )


class Feeder:
    """Feeds one sequence, and keeps its cache between steps."""

    def __init__(self, model: Any, causal: bool) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._key = next((name for name in names if causal and name in parameters), None)
        self._cache = None

    @torch.inference_mode()
    def feed(self, ids: Sequence[int]) -> None:
        tokens = torch.tensor([ids], device=self._model.device)
        if self._key is None:
            self._model(input_ids=tokens)
        else:
            output = self._model(input_ids=tokens, use_cache=True, **{self._key: self._cache})
            self._cache = output[self._key]


def feed_scripts(model: Any, scripts: list[Script], progress: Callable[[float], None]) -> None:
    """The model must be attached."""
    total, done = sum(script.tokens for script in scripts), 0
    for script in scripts:
        feeder = Feeder(model, script.causal)
        if script.prefix:  # an earlier script has recorded these rows
            dumper.override_enable(False)
            feeder.feed(script.prefix)
            dumper.override_enable(None)
        for step in script.steps:
            feeder.feed(step)
            done += len(step)
            progress(done / total)
        dumper.flush()  # a replay can wait for the writer, where a server would drop passes
