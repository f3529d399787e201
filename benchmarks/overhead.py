"""What the agent costs the process that it records: time, bytes and memory.

    python -m benchmarks.overhead [--pairs N] [NAME ...]

Each measurement has a process and a store of its own. Recorded runs include inputs, encoding and
spooling, since each ends with a flush. In plain runs the agent is not in the modules' call path.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import workload
from benchmarks.workload import DECODE, PREFILL
from layerdiff import dumper
from layerdiff.capture.hooks import eager
from layerdiff_core.config import settings
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame

MEMORY_STEPS = 10_000


def slowdown(passes: list[int], pairs: int, *, recorded: bool = True) -> str:
    model = workload.load_model()

    def plain() -> None:
        eager.uninstall()
        workload.serve(model, passes)

    def watched() -> None:
        eager.install()
        workload.serve(model, passes)
        dumper.flush()

    ratio = workload.alternate(plain, watched, pairs)
    tokens = (pairs + 1) * sum(passes) if recorded else 0
    size = _spooled_bytes(tokens)
    return f"{ratio}; {size / tokens / 1000:.1f} KB a token" if recorded else str(ratio)


def half_precision_bytes(pairs: int) -> str:
    model = workload.load_model().bfloat16()
    workload.serve(model, PREFILL)
    dumper.flush()
    return f"{_spooled_bytes(sum(PREFILL)) / sum(PREFILL) / 1000:.1f} KB"


def muted(pairs: int) -> str:
    dumper.override_enable(False)
    return slowdown(DECODE, pairs, recorded=False)


def steady_memory(pairs: int) -> str:
    model, passes = workload.narrow_model(), [48] + [1] * 99
    eager.uninstall()
    workload.serve(model, passes)
    plain, extra = _megabytes("VmRSS"), []
    eager.install()
    for _ in range(MEMORY_STEPS // len(passes)):
        workload.serve(model, passes)
        extra.append(_megabytes("VmRSS") - plain)
    dumper.flush()
    _spooled_bytes(len(extra) * sum(passes))
    fifth = len(extra) // 5
    peaks = [f"{max(extra[start : start + fifth]):.0f}" for start in range(0, len(extra), fifth)]
    return f"{', '.join(peaks)} MB at most in each fifth"


def prefill_memory(pairs: int) -> str:
    model, peaks = workload.load_model(), []
    for switch in (eager.uninstall, eager.install):
        switch()
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        for _ in range(4):
            workload.serve(model, PREFILL)
        dumper.flush()
        peaks.append(_megabytes("VmHWM"))
    _spooled_bytes(4 * sum(PREFILL))
    return f"{peaks[1] - peaks[0]:.0f} MB over the plain peak"


class Measurement(NamedTuple):
    title: str
    run: Callable[[int], str]
    variables: dict[str, str] = {}  # noqa: RUF012


_NO_NATIVE = {"LAYERDIFF_KERNEL": "torch"}
MEASUREMENTS = {
    "decode": Measurement("48-token prefill and 32 decode steps", lambda n: slowdown(DECODE, n)),
    "prefill": Measurement("512-token prefill", lambda n: slowdown(PREFILL, n)),
    "bytes": Measurement("Bytes a token of that prefill in bfloat16", half_precision_bytes),
    "torch-decode": Measurement(
        "Prefill and decode, no native kernel", lambda n: slowdown(DECODE, n), _NO_NATIVE
    ),
    "torch-prefill": Measurement(
        "512-token prefill, no native kernel", lambda n: slowdown(PREFILL, n), _NO_NATIVE
    ),
    "skipped": Measurement(
        "Passes outside LAYERDIFF_STEPS",
        lambda n: slowdown(DECODE, n, recorded=False),
        {"LAYERDIFF_STEPS": "1000000"},
    ),
    "muted": Measurement("Muted passes", muted),
    "memory": Measurement(f"Extra memory over {MEMORY_STEPS:,} steps", steady_memory),
    "prefill-memory": Measurement("Extra memory in 512-token prefills", prefill_memory),
}


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASUREMENTS))
    parser.add_argument("--pairs", type=int, default=11, help="of alternating runs")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(MEASUREMENTS):
        parser.error(f"No measurement is named {min(unknown)}. Use {', '.join(MEASUREMENTS)}.")
    if options.here:
        print(MEASUREMENTS[options.names[0]].run(options.pairs))
        return
    print("| Work | Measured |\n|---|---|")
    for name in options.names or MEASUREMENTS:
        title, _, variables = MEASUREMENTS[name]
        print(f"| {title} | {_measure(name, options.pairs, variables)} |", flush=True)


def _measure(name: str, pairs: int, variables: dict[str, str]) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(settings.PREFIX)}
    command = [sys.executable, "-m", "benchmarks.overhead", "--here", f"--pairs={pairs}", name]
    with tempfile.TemporaryDirectory() as store:
        environment |= {"LAYERDIFF_ENABLE": "1", "LAYERDIFF_DIR": store, **variables}
        root = Path(__file__).parents[1]
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"The measurement {name} failed:\n{done.stderr}")
    return done.stdout.splitlines()[-1]


def _spooled_bytes(expected_tokens: int) -> int:
    """A figure counts only if every token was recorded, and nothing was lost or thinned."""
    size = tokens = 0
    for path in spool.spooled_frames(settings.store_dir()):
        frame = decode_frame(path.read_bytes())
        size += path.stat().st_size
        tokens += sum(max(spec.rows for spec in item.layout.tensors) for item in frame.passes)
        if losses := [event for event in frame.events if event.kind == "loss"]:
            raise SystemExit(f"The agent dropped data: {losses[0]}")
    if tokens != expected_tokens:
        raise SystemExit(f"{tokens} tokens were recorded, not {expected_tokens}.")
    return size


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()  # Linux only
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    main(sys.argv[1:])
