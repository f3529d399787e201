"""What `LAYERDIFF_SAMPLE=1%` costs real vLLM on a CPU, compiled.

    python -m benchmarks.engine [--pairs N] [--dtype DTYPE] [--venv VENV] [--cache FOLDER]

The probes are compiled in, so each side is an engine of its own. They take turns to serve the
same requests, of which exactly one in a hundred is sampled. `make test-vllm` makes the environment.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, PROMPT, ANSWER = 8, 32, 16  # in each turn
_TOOK = "took "


def prompt(number: int) -> list[int]:
    from layerdiff.capture.state.sampling import is_sampled

    draw = random.Random(number).choices
    while is_sampled(ids := draw(range(40_000), k=PROMPT), 0.01) != (number % 100 == 99):
        pass
    return ids


def serve(dtype: str) -> None:
    """In vLLM's environment: one turn for each list of prompts on standard input."""
    from vllm import LLM, SamplingParams

    sizes = {"max_model_len": 256, "max_num_seqs": REQUESTS, "max_num_batched_tokens": 256}
    llm = LLM(MODEL, dtype=dtype, kernel_config={"enable_jit_warmup": False}, **sizes)
    sampling = SamplingParams(max_tokens=ANSWER, temperature=0, ignore_eos=True)
    for line in sys.stdin:
        prompts = [{"prompt_token_ids": ids} for ids in json.loads(line)]
        started = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        if "LAYERDIFF_SAMPLE" in os.environ:  # or it would write during the other engine's turn
            sys.modules["layerdiff"].dumper.flush()
        print(f"{_TOOK}{time.perf_counter() - started}", flush=True)


def turn(engine: subprocess.Popen[str], seed: int) -> float:
    assert engine.stdin and engine.stdout
    print([prompt(seed * REQUESTS + n) for n in range(REQUESTS)], file=engine.stdin, flush=True)
    for line in engine.stdout:
        if line.startswith(_TOOK):
            return float(line.removeprefix(_TOOK))
    raise SystemExit("The engine has stopped.")


def main() -> None:
    from tests.engines.serving import environment, passes_of

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--venv", type=Path, default=max(Path().glob(".venv-vllm-*"), default=Path(".venv-vllm"))
    )
    parser.add_argument("--cache", help="keep vLLM's compiled graphs here")
    options = parser.parse_args()
    if not (python := options.venv / "bin/python").exists():
        print(f"Skipped: there is no {options.venv}.")
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        shared["VLLM_CACHE_ROOT"] = options.cache or str(folder / "cache")
        plain, watched = (
            stack.enter_context(
                subprocess.Popen(
                    [python, __file__, "--serve", options.dtype],
                    env=environment(folder / "store", "sampled", **shared, **own),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for own in ({"LAYERDIFF_ENABLE": "0"}, {"LAYERDIFF_SAMPLE": "1%"})
        )
        seconds: dict[object, list[float]] = {plain: [], watched: []}
        for seed in range(-2, options.pairs):  # two to warm up, with one request that is sampled
            for engine in (plain, watched) if seed % 2 else (watched, plain):
                seconds[engine] += [turn(engine, seed)] * (seed >= 0)
        recorded = {
            item.requests[sequence]
            for item in passes_of(folder / "store", "sampled")
            for sequence in item.tokens["sequence"][item.tokens["id"] >= 0].tolist()
        }
    ratios = [b / a for a, b in zip(*seconds.values(), strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    total = sum(seconds[watched]) / sum(seconds[plain])
    print(
        f"{total:.3f}× in all, of {sum(seconds[plain]):.0f} s; median {median:.3f}× (quartiles "
        f"{low:.3f} to {high:.3f}); {len(recorded) - 1} of {REQUESTS * options.pairs} recorded"
    )


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
