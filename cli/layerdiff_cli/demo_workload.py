"""The demo's stand-in for a serving process. It knows nothing of layerdiff."""

import inspect
import sys
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed 112 steps every evening to trim the wick, wind the clockwork "
    "and write the weather in his log. On clear nights he could see the lamps of three other "
    "stations, and on foggy ones he rang the bell by hand until the fishing fleet was home."
)
DECODE_STEPS = 8
FAULTY_MODULE = "model.layers.14.mlp.up_proj"
NO_MODEL = 75  # exit status


def load(built_in: bool, dtype: torch.dtype) -> tuple[Any, torch.Tensor]:
    if not built_in:
        ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT).input_ids
        pretrained = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        return pretrained.eval(), torch.tensor([ids])
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=20,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config).to(dtype)
    return model.eval(), torch.tensor([list(TEXT.encode()[:64])])


def drop_last_tile(linear: torch.nn.Module) -> None:
    """A matrix product that skips the last 32 columns of its reduction."""
    weight = linear.get_parameter("weight")
    linear.forward = lambda x: torch.nn.functional.linear(x[..., :-32], weight[:, :-32])


def main(faulty: bool, built_in: bool) -> int:
    transformers.logging.disable_progress_bar()
    try:
        model, ids = load(built_in, torch.bfloat16 if faulty else torch.float32)
    except Exception as error:  # the hub's client raises many kinds
        print(f"Cannot load {MODEL}: {str(error).partition(chr(10))[0]}", file=sys.stderr)
        return NO_MODEL
    if faulty:
        drop_last_tile(model.get_submodule(FAULTY_MODULE))
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = None
    with torch.inference_mode():
        for chunk in ids.split([ids.shape[1] - DECODE_STEPS] + [1] * DECODE_STEPS, dim=1):
            cache = model(chunk, use_cache=True, **{key: cache})[1]
    return 0


if __name__ == "__main__":
    sys.exit(main("faulty" in sys.argv, "built-in" in sys.argv))
