"""python -m benchmarks.causes [planted | mistakes | held_out] [NAME ...]"""

import os
import sys
import tempfile
from collections import Counter
from importlib import import_module

import torch

from benchmarks.causes import planted
from benchmarks.causes.mistakes import causes_of

# These say what the error looks like. They are true where they fit, and count as no cause.
SHAPES = ("gain_per_", "offset_per_", "zeroed_rows", "zeroed_channels", "other_weights")


def score_planted():
    for fault in planted.FAULTS:
        for dtype in (torch.float32, torch.bfloat16):
            found = planted.named_cause(fault, dtype)
            outcome = "true" if found == fault[0] else "false" if found else "not named"
            yield outcome, f"{fault[0]} in {fault[1]}, {dtype}: {found}"


def score_mistakes(group, names):
    for name, mistake in import_module(f"benchmarks.causes.{group}").MISTAKES.items():
        for dtype in (torch.float32, torch.bfloat16) if name in names or not names else ():
            causes = causes_of(mistake, dtype)
            patterns = [cause.pattern for cause in causes or ()]
            outcome = "no culprit" if causes is None else "not named"
            if any(p not in mistake.true and not p.startswith(SHAPES) for p in patterns):
                outcome = "false"
            elif set(patterns) & set(mistake.true):
                outcome = "true"
            told = [f"{c.pattern}: {c.description} ({c.explained:.0%})" for c in causes or ()]
            yield outcome, f"{name}, {dtype}: {'; '.join(told)}"


def main(group=None, *names):
    for each in [group] if group else ("planted", "mistakes", "held_out"):
        counts = Counter()
        for outcome, line in score_planted() if each == "planted" else score_mistakes(each, names):
            counts[outcome] += 1
            print(f"{outcome:10} {line}", flush=True)
        print(each, dict(counts))


with tempfile.TemporaryDirectory() as os.environ["LAYERDIFF_DIR"]:
    main(*sys.argv[1:])
