"""What `layerdiff run` costs llama-server, with every module recorded and with no request sampled.

    python -m benchmarks.llama_cpp [--rounds N] [--file GGUF]

Three servers take turns to answer the same request. It needs llama.cpp on the PATH, or its `bin`
folder in LLAMA_CPP_BUILDS.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.llama_cpp.running import Server, builds, server_command, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER = 32, 64
_PAUSE_SECONDS = 0.6  # for the last frame to be written before another server's turn
_SIDES = {"plain": {}, "every module recorded": {}, "not sampled": {"SAMPLE": "0.0001%"}}


def turn(server: Server, prompt: list[int]) -> tuple[float, float, float]:
    """Seconds of prefill and of decoding, and CPU seconds of the server and of `layerdiff run`."""
    family = [first := psutil.Process(server.process.pid), *first.children()]
    before = sum(sum(each.cpu_times()[:2]) for each in family)
    body = {"prompt": prompt, "n_predict": ANSWER, "temperature": 0, "ignore_eos": True}
    timings = server.http.post("/completion", json=body).raise_for_status().json()["timings"]
    time.sleep(_PAUSE_SECONDS)
    used = sum(sum(each.cpu_times()[:2]) for each in family) - before
    return timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000, used


def smollm(folder: Path) -> Path:
    from huggingface_hub import snapshot_download

    from tests.llama_cpp.converting import convert, quantize

    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    return quantize(builds()[0], convert(checkpoint, folder / "model.gguf", "float16"), "Q8_0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--file", type=Path, help=f"default: {MODEL} in Q8_0")
    args = parser.parse_args()
    if not builds():
        sys.exit("llama-server was not found. Put it on the PATH, or set LLAMA_CPP_BUILDS.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        file, servers = args.file or smollm(Path(folder)), {}
        for number, (side, variables) in enumerate(_SIDES.items()):
            command = server_command(builds()[0], file, "-t", args.threads, "-np", 1)
            store = Path(folder, f"run-{number}")
            servers[side] = stack.enter_context(serving(command, store, number > 0, **variables))
        rounds = []
        for seed in range(args.rounds + 1):
            prompt = random.Random(seed).choices(range(300, 500), k=PROMPT)
            order = random.Random(seed).sample(list(servers), len(servers))
            rounds.append({side: turn(servers[side], prompt) for side in order})
    del rounds[0]  # the model is described in it
    step = statistics.median(each["plain"][1] for each in rounds) / ANSWER
    print(f"{file.name}, {args.threads} threads: a plain decode step takes {1000 * step:.1f} ms.")
    for side in list(_SIDES)[1:]:
        for number, what in enumerate(("prefill", "decoding", "CPU seconds of both processes")):
            ratios = [each[side][number] / each["plain"][number] for each in rounds]
            low, middle, high = statistics.quantiles(ratios)
            print(f"{side}, {what}: {middle:.3f}× (quartiles {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
