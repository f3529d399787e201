"""How long a comparison takes in a running server, and how much memory the server needs for it.

    python -m benchmarks.compare [--one-sequence] [TOKENS ...]

The runs are real: float32 against bfloat16 with a planted fault, recorded by the agent. Beyond 96
tokens the model has SmolLM2's modules with narrow random weights, which gives as many summaries
in far less time. Each token takes about 140 KB of disk.

With --one-sequence, a model with two layers and a sliding window is fed a single sequence.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tests.support.servers import Server

FAULTY = "model.layers.1.mlp.up_proj"
SHORT, SEQUENCE = 96, 500


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokens", nargs="*", type=int, default=[SHORT, 10_000])
    parser.add_argument("--one-sequence", action="store_true")
    parser.add_argument("--record", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.record:
        _serve(options.tokens[0], options.record, options.one_sequence)
        return
    print("| Tokens | Seconds | The server's peak memory |\n|---|---|---|")
    for tokens in options.tokens:
        with tempfile.TemporaryDirectory() as folder, Server(Path(folder) / "store") as server:
            for dtype in ("float32", "bfloat16"):
                _record(server, Path(folder), tokens, dtype, options.one_sequence)
            repeats = 9 if tokens == SHORT else 1
            seconds = statistics.median(_seconds(server, tokens, n) for n in range(repeats))
            status = Path(f"/proc/{server.process.pid}/status").read_text()  # Linux only
            megabytes = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            print(f"| {tokens:,} | {seconds:.2f} | {megabytes:.0f} MB |", flush=True)


def _record(server: Server, folder: Path, tokens: int, dtype: str, one_sequence: bool) -> None:
    variables = {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_RUN": dtype, "LAYERDIFF_DIR": str(folder)}
    command = [sys.executable, "-m", "benchmarks.compare", str(tokens), "--record", dtype]
    command += ["--one-sequence"] * one_sequence
    done = subprocess.run(command, env=os.environ | server.env | variables, capture_output=True)
    if done.returncode:
        raise SystemExit(f"Recording failed:\n{done.stderr.decode()}")


def _serve(tokens: int, dtype: str, one_sequence: bool) -> None:
    import torch

    from benchmarks import workload
    from layerdiff import dumper

    torch.manual_seed(0)
    if one_sequence:
        model = workload.windowed_model()
    else:
        model = workload.load_model() if tokens == SHORT else workload.narrow_model()
    if dtype != "float32":
        frequencies = model.model.rotary_emb.inv_freq
        model.to(getattr(torch, dtype)).model.rotary_emb.inv_freq = frequencies
        model.get_submodule(FAULTY).register_forward_hook(lambda _, args, out: out * 1.2)
    if one_sequence:
        workload.serve(model, [SEQUENCE] * (tokens // SEQUENCE), lambda: dumper.flush(timeout=60))
        return
    for start in range(0, tokens, SEQUENCE):
        length = min(SEQUENCE, tokens - start)
        workload.serve(model, [64] + [1] * 32 if tokens == SHORT else [length])
        dumper.flush(timeout=60)


def _seconds(server: Server, tokens: int, attempt: int) -> float:
    """A limit that matches no module is a new option each time, so nothing stored can answer."""
    query = {"baseline": "float32", "candidate": "bfloat16"}
    query["options"] = f'{{"limits": {{"nothing{attempt}": 1}}}}'
    started = time.perf_counter()
    report = server.http.get("/api/v1/compare", params=query, timeout=3600).json()
    seconds = time.perf_counter() - started
    found = [culprit["module"] for culprit in report["culprits"]]
    if found != [FAULTY] or report["coverage"]["tokens_compared"] < 0.99 * tokens:
        raise SystemExit(f"The comparison is wrong: {report['summary']}")
    return seconds


if __name__ == "__main__":
    main(sys.argv[1:])
