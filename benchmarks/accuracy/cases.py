"""Seeded cases, and running one."""

import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.accuracy.faults import KINDS
from benchmarks.accuracy.subjects import SUBJECTS, feed, inputs, load
from tests.support.forked import SpooledRun, record

DTYPES = ["float32", "float16", "bfloat16"]
# Fault sizes are drawn evenly on a log scale from here to 100%.
LEAST_SIZE = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.15}
TEXTS = 6  # for each model and seed


@dataclass(frozen=True)
class Planted:
    kind: str
    module: str
    size: float


@dataclass(frozen=True)
class Run:
    subject: str
    text: int
    dtype: str = "float32"
    attention: str = "sdpa"
    schedule: str = "plain"
    faults: tuple[Planted, ...] = ()

    @property
    def name(self) -> str:
        faults = [f"{fault.kind}@{fault.module}@{fault.size:.3g}" for fault in self.faults]
        return "+".join(
            [self.subject, str(self.text), self.dtype, self.attention, self.schedule, *faults]
        )

    def recorded(self, folder: Path) -> SpooledRun:
        store = folder / self.name
        if store.exists():
            return SpooledRun(store)
        subject = SUBJECTS[self.subject]
        model, given = load(subject, self.dtype), inputs(subject, self.text)

        def work():
            torch.manual_seed(self.text)
            model.set_attn_implementation(self.attention)
            for fault in self.faults:
                KINDS[fault.kind].plant(model.get_submodule(fault.module), fault.size)
            feed(subject, model, *given, self.schedule)

        return record(store, work)


def healthy_pairs(subject: str, seed: int, count: int) -> list[tuple[Run, Run]]:
    rng = random.Random(f"healthy {subject} {seed}")
    pairs: dict[tuple[Run, Run], None] = {}
    while len(pairs) < count:
        text, dtype = seed * TEXTS + rng.randrange(TEXTS), rng.choice([*DTYPES, "bfloat16"])
        attention, schedule = rng.choice(["sdpa", "eager"]), rng.choice(SUBJECTS[subject].schedules)
        baseline = Run(subject, text, dtype if rng.random() < 0.25 else "float32")
        if (candidate := Run(subject, text, dtype, attention, schedule)) != baseline:
            pairs[baseline, candidate] = None
    return list(pairs)


def faulty_pairs(subject: str, seed: int, count: int) -> list[tuple[Run, Run]]:
    rng = random.Random(f"faulty {subject} {seed}")
    model, pairs = load(SUBJECTS[subject], "float32"), []
    for _ in range(count):
        text, dtype = seed * TEXTS + rng.randrange(TEXTS), rng.choice([*DTYPES, "bfloat16"])
        kinds = [k for k, v in KINDS.items() if v.only in ("", dtype, SUBJECTS[subject].family)]
        chosen = [rng.choice(kinds)]
        if rng.random() < 0.15:  # a second fault, large enough to matter beside the first
            chosen = [
                rng.choice(["gain", "noise", "quantized_weight"]),
                rng.choice(["zeros", "shifted"]),
            ]
        faults = []
        for kind in chosen:
            largest = 1.0 if len(chosen) == 1 else 0.2
            size = math.exp(rng.uniform(math.log(LEAST_SIZE[dtype]), math.log(largest)))
            faults.append(Planted(kind, rng.choice(KINDS[kind].targets(model)), size))
        order = [name for name, _ in model.named_modules()]
        if len(faults) == 2 and order.index(faults[0].module) >= order.index(faults[1].module):
            faults = faults[:1]  # behind a total loss, nothing can be told from it
        candidate = Run(subject, text, dtype, rng.choice(["sdpa", "eager"]), faults=tuple(faults))
        pairs.append((Run(subject, text), candidate))
    return pairs


def outcome(report, candidate: Run) -> str:
    """One of "right", "false alarm", "missed", "extra culprits" and "wrong"."""
    planted = {fault.module for fault in candidate.faults}
    blamed = {culprit.module for culprit in report.culprits}
    if not planted:
        return "right" if report.verdict in ("identical", "within_noise") else "false alarm"
    if blamed == planted:
        return "right"
    return "extra culprits" if blamed > planted else "missed" if blamed < planted else "wrong"
