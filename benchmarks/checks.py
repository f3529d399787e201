"""What each in-process check costs, as a multiple of an unchecked pass.

python benchmarks/checks.py
"""

import contextlib
import inspect
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from layerdiff import check_ops, perturb, shadow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The tide tables for the northern harbour are printed once a year, in early spring. " * 5
PROMPT_TOKENS, DECODE_STEPS, REPEATS = 48, 4, 3

CHECKS = {
    "none": lambda model: contextlib.nullcontext(),
    "shadow, every module": lambda model: shadow(model, "*"),
    "shadow, one layer": lambda model: shadow(model, "layers:14"),
    "check_ops": lambda model: check_ops(),
    "perturb, bit_noise": lambda model: perturb(model, mode="bit_noise"),
    "perturb, improve_precision": lambda model: perturb(model),
    "perturb, no_change": lambda model: perturb(model, mode="no_change"),
}


@torch.inference_mode()
def time_passes(model, ids):
    """Seconds for the prefill, and for the median decode step."""
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, seconds = None, []
    for chunk in ids.split([PROMPT_TOKENS] + [1] * DECODE_STEPS, dim=1):
        start = time.perf_counter()
        cache = model(chunk, use_cache=True, **{key: cache})[1]
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])


def main():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    ids = ids[:, : PROMPT_TOKENS + DECODE_STEPS]
    time_passes(model, ids)
    print(f"{MODEL}, bfloat16, {torch.get_num_threads()} threads, median of {REPEATS} runs\n")
    print(f"| Check | {PROMPT_TOKENS}-token prefill | Decode step | Flagged |\n|---|---|---|---|")
    plain = None
    for name, make in CHECKS.items():
        runs = []
        for _ in range(REPEATS):
            with make(model) as check:
                runs.append(time_passes(model, ids))
        medians = [statistics.median(column) for column in zip(*runs, strict=True)]
        plain = plain or medians
        cells = (f"{a * 1e3:.0f} ms ({a / b:.1f}×)" for a, b in zip(medians, plain, strict=True))
        flagged = f"{len(check.failures)} of {len(check.results)}" if check else ""
        print(f"| {name} | {' | '.join(cells)} | {flagged} |", flush=True)


if __name__ == "__main__":
    main()
