"""The inference that is timed, and how two ways of running it are compared.

It does not import layerdiff, so that other tools' environments can run it too.
"""

import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODE = [48] + [1] * 32  # tokens in each pass
PREFILL = [512]


class Ratio(NamedTuple):
    median: float
    low: float  # first quartile
    high: float  # third quartile
    plain_seconds: float

    def __str__(self) -> str:
        spread = f"{self.low:.3f} to {self.high:.3f}"
        return f"{self.median:.3f}× of {self.plain_seconds:.2f} s (quartiles {spread})"


def load_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def narrow_model() -> Any:
    """The same modules with random, narrow weights: as many summaries in far less time."""
    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 96, "vocab_size": 2048}
    config = AutoConfig.from_pretrained(MODEL, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def windowed_model() -> Any:
    """A small one whose passes cost the same however long the sequence is."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 64}
    config = AutoConfig.for_model("mistral", **sizes, **heads)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


@torch.inference_mode()
def serve(model: Any, passes: list[int], after_pass: Callable[[], object] = lambda: None) -> None:
    ids = torch.randint(model.config.vocab_size, (1, sum(passes)))
    # transformers renamed this argument during 5.x
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None
    for chunk in ids.split(passes, dim=1):
        cache = model(chunk, use_cache=True, **{key: cache})[1]
        after_pass()


def alternate(plain: Callable[[], None], watched: Callable[[], None], pairs: int) -> Ratio:
    """Time the two in pairs, swapping their order, so that a machine's drift hits both alike."""
    plain(), watched()
    seconds: dict[Callable[[], None], list[float]] = {plain: [], watched: []}
    for pair in range(pairs):
        for run in (plain, watched) if pair % 2 else (watched, plain):
            started = time.perf_counter()
            run()
            seconds[run].append(time.perf_counter() - started)
    ratios = [a / b for a, b in zip(seconds[watched], seconds[plain], strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return Ratio(median, low, high, statistics.median(seconds[plain]))
