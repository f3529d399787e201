"""python -m benchmarks.accuracy [--seed N] [--healthy N] [--faulty N] [--smallest] [MODEL ...]

Each family is scored with a model of noise that was fitted to the other families alone.
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from benchmarks.accuracy.calibration import Spreads, fit, needed
from benchmarks.accuracy.cases import DTYPES, Planted, Run, faulty_pairs, healthy_pairs, outcome
from benchmarks.accuracy.faults import KINDS
from benchmarks.accuracy.subjects import FAMILY, SUBJECTS, load
from layerdiff_analysis.blame.noise import NOISE, NoiseModel
from layerdiff_analysis.comparison import Comparison

SWEEP_START = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 0.01}
Pair = tuple[Run, Run]


class Judged(NamedTuple):
    outcome: str
    details: str
    needs: Spreads | None  # for a healthy pair


def judge(pair: Pair, folder: Path, model: NoiseModel = NOISE, keep: bool = False) -> Judged:
    baseline, candidate = pair
    comparison = Comparison(baseline.recorded(folder), candidate.recorded(folder), model=model)
    report = comparison.finish()
    blamed = [f"{c.module} ({c.gain or 0:.1f})" for c in report.culprits]
    details = f"{baseline.name} against {candidate.name}: {blamed[:5] or report.summary}"
    if candidate.faults and not keep:
        shutil.rmtree(folder / candidate.name)
    needs = None if candidate.faults else needed(comparison.expected())
    return Judged(outcome(report, candidate), details, needs)


def score(options: argparse.Namespace, folder: Path) -> None:
    healthy = {
        pair: judge(pair, folder)
        for subject in options.models
        for pair in healthy_pairs(subject, options.seed, options.healthy)
    }
    print("| Family | Spreads | Healthy | Long | False alarms | Faulty | Right | Missed | Other |")
    print("|---" * 9 + "|")
    total, errors = Counter[str](), []
    for family in dict.fromkeys(FAMILY[subject] for subject in options.models):
        own = {pair: each for pair, each in healthy.items() if FAMILY[pair[0].subject] == family}
        others = [each.needs for pair, each in healthy.items() if pair not in own]
        model = fit(others) if others else NOISE
        results = [_judged_again(pair, each, folder, model) for pair, each in own.items()]
        counts = Counter(healthy=len(own), long=sum(pair[0].long for pair in own))
        for subject in (subject for subject in options.models if FAMILY[subject] == family):
            for pair in faulty_pairs(subject, options.seed, options.faulty):
                results.append(judge(pair, folder, model, bool(options.keep)))
                counts.update(faulty=1, named=results[-1].outcome == "right")
        counts.update(each.outcome for each in results)
        errors += [f"{each.outcome}: {each.details}" for each in results if each.outcome != "right"]
        _print_row(family, model, counts)
        total += counts
    _print_row("All", fit(each.needs for each in healthy.values()) if healthy else NOISE, total)
    print("", *errors, sep="\n")


def _judged_again(pair: Pair, first: Judged, folder: Path, model: NoiseModel) -> Judged:
    """A pair that passed still passes under any spreads that are as wide as it needs."""
    fits = first.needs.row_wise <= model.row_wise and first.needs.mixing <= model.mixing
    return first if fits and first.outcome == "right" else judge(pair, folder, model)


def _print_row(name: str, model: NoiseModel, counts: Counter[str]) -> None:
    cells = [counts[key] for key in ("healthy", "long", "false alarm", "faulty", "named", "missed")]
    cells.append(counts["extra culprits"] + counts["wrong"])
    print(f"| {name}", f"{model.row_wise}, {model.mixing}", *cells, "", sep=" | ", flush=True)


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
                    if judge((Run(subject, options.seed), run), folder).outcome == "right":
                        break
                    size *= 2
                found.setdefault((kind, dtype), []).append(size)
    for (kind, dtype), sizes in found.items():
        print(f"| {kind} | {dtype} | {median_high(sizes) * 100:g}% | {max(sizes) * 100:g}% |")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--seed", type=int, default=20)
    parser.add_argument("--healthy", type=int, help="at most this many pairs for each model")
    parser.add_argument("--faulty", type=int, default=8, help="pairs for each model")
    parser.add_argument(
        "--smallest", action="store_true", help="find the smallest detectable fault"
    )
    parser.add_argument("--keep", type=Path, help="keep and reuse the runs here")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        task = smallest if options.smallest else score
        task(options, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
