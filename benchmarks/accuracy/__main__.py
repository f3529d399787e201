"""python -m benchmarks.accuracy [--seed N] [--healthy N] [--faulty N] [--smallest] [MODEL ...]

With --calibrate it measures the spreads of the model of noise instead.
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median_high

from benchmarks.accuracy.calibration import Calibration
from benchmarks.accuracy.cases import DTYPES, Planted, Run, faulty_pairs, healthy_pairs, outcome
from benchmarks.accuracy.faults import KINDS
from benchmarks.accuracy.subjects import SUBJECTS, load
from layerdiff_core.spool import spooled_frames
from layerdiff_server.analysis.comparison import Comparison
from layerdiff_server.analysis.read.source import HeldRun
from tests.support.forked import compare

SWEEP_START = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 0.01}


def judge(baseline: Run, candidate: Run, folder: Path, keep: bool) -> str:
    report = compare(baseline.recorded(folder), candidate.recorded(folder))
    if not keep and candidate.faults:
        shutil.rmtree(folder / candidate.name)
    result = outcome(report, candidate)
    if result != "right" and keep:
        blamed = [f"{c.module} ({c.gain or 0:.1f})" for c in report.culprits]
        print(
            f"  {result}: {baseline.dtype} against {candidate.name}: {blamed[:5] or report.summary}"
        )
    return result


def score(options: argparse.Namespace, folder: Path) -> None:
    print(
        "| Model | Healthy pairs | False alarms | Faulty pairs | Exact | Missed | Extra or wrong |"
    )
    print("|---" * 7 + "|")
    total: Counter[str] = Counter()
    for subject in [*options.models, "all"]:
        counts = total
        if subject != "all":
            counts = Counter()
            pairs = healthy_pairs(subject, options.seed, options.healthy)
            for baseline, candidate in pairs + faulty_pairs(subject, options.seed, options.faulty):
                group = "faulty" if candidate.faults else "healthy"
                counts.update(
                    [group, f"{group} {judge(baseline, candidate, folder, bool(options.keep))}"]
                )
            total += counts
        cells = [
            counts[key]
            for key in ("healthy", "healthy false alarm", "faulty", "faulty right", "faulty missed")
        ]
        cells.append(counts["faulty extra culprits"] + counts["faulty wrong"])
        print(f"| {subject} | " + " | ".join(map(str, cells)) + " |", flush=True)


def smallest(options: argparse.Namespace, folder: Path) -> None:
    """Double a fault in a random linear layer until exactly that layer is named."""
    print("| Fault | Candidate | Median | Largest |\n|---|---|---|---|")
    found: dict[tuple[str, str], list[float]] = {}
    for subject in options.models:
        rng = random.Random(f"smallest {subject} {options.seed}")
        modules = rng.sample(KINDS["zeros"].targets(load(SUBJECTS[subject], "float32")), 2)
        for kind in ("noise", "gain"):
            for dtype, module in ((d, m) for d in DTYPES for m in modules):
                size = SWEEP_START[dtype]
                while size < 1:
                    run = Run(
                        subject, options.seed, dtype, "eager", faults=(Planted(kind, module, size),)
                    )
                    if judge(Run(subject, options.seed), run, folder, keep=False) == "right":
                        break
                    size *= 2
                found.setdefault((kind, dtype), []).append(size)
    for (kind, dtype), sizes in found.items():
        print(f"| {kind} | {dtype} | {median_high(sizes) * 100:g}% | {max(sizes) * 100:g}% |")


def calibrate(options: argparse.Namespace, folder: Path) -> None:
    calibration = Calibration()
    for subject in options.models:
        for pair in healthy_pairs(subject, options.seed, options.healthy):
            baseline, candidate = (
                HeldRun([path.read_bytes() for path in spooled_frames(run.recorded(folder))])
                for run in pair
            )
            comparison = Comparison(baseline, candidate)
            for _ in comparison.advance():
                pass
            calibration.add(comparison.expected())
    print(calibration.table())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--healthy", type=int, default=20, help="pairs for each model")
    parser.add_argument("--faulty", type=int, default=40, help="pairs for each model")
    parser.add_argument(
        "--smallest", action="store_true", help="find the smallest detectable fault"
    )
    parser.add_argument("--calibrate", action="store_true", help="measure healthy runs' spreads")
    parser.add_argument(
        "--keep", type=Path, help="keep and reuse the runs here, and list the errors"
    )
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        task = smallest if options.smallest else calibrate if options.calibrate else score
        task(options, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
