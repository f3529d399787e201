"""Seeded cases, and running one."""

import math
import random
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.accuracy.faults import KINDS
from benchmarks.accuracy.subjects import SUBJECTS, feed, inputs, load
from tests.support.forked import SpooledRun, record

DTYPES = ["float32", "float16", "bfloat16"]
# Fault sizes are drawn evenly on a log scale from here to 100%.
LEAST_SIZE = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.1}
TEXTS = 4  # for each model and seed
_LONG_SHARE = 0.1
_EVERY_LAYER_SHARE = 0.4


@dataclass(frozen=True)
class Planted:
    kind: str
    module: str  # with * for its layer, if the fault is in every one
    size: float

    def matches(self, path: str) -> bool:
        return bool(re.fullmatch(re.escape(self.module).replace(r"\*", r"\d+"), path))


@dataclass(frozen=True)
class Run:
    subject: str
    text: int
    dtype: str = "float32"
    attention: str = "sdpa"
    schedule: str = "plain"
    long: bool = False
    faults: tuple[Planted, ...] = ()

    @property
    def name(self) -> str:
        faults = [f"{fault.kind}@{fault.module}@{fault.size:.3g}" for fault in self.faults]
        text = f"{self.text}{'long' * self.long}"
        return "+".join([self.subject, text, self.dtype, self.attention, self.schedule, *faults])

    def recorded(self, folder: Path) -> SpooledRun:
        store = folder / self.name
        if store.exists():
            return SpooledRun(store)
        subject = SUBJECTS[self.subject]
        model, given = load(subject, self.dtype), inputs(subject, self.text, self.long)

        def work():
            torch.manual_seed(self.text)
            if subject.checkpoint != "mamba2":  # it has no attention
                model.set_attn_implementation(self.attention)
            for fault in self.faults:
                for path in filter(fault.matches, KINDS[fault.kind].targets(model)):
                    KINDS[fault.kind].plant(model.get_submodule(path), fault.size)
            feed(subject, model, *given, self.schedule)

        return record(store, work)


def _innocent_pair(subject: str, seed: int, rng: random.Random) -> tuple[Run, Run]:
    """Two runs that differ in kernel, schedule or dtype. Most have one dtype on both sides."""
    text, dtype = seed * TEXTS + rng.randrange(TEXTS), rng.choice([*DTYPES, *["bfloat16"] * 3])
    long = SUBJECTS[subject].long and rng.random() < _LONG_SHARE
    baseline = Run(subject, text, dtype if rng.random() < 0.6 else "float32", "eager", long=long)
    attention = rng.choice(["sdpa", "sdpa", "eager"])
    schedule = rng.choice(SUBJECTS[subject].schedules)
    return baseline, Run(subject, text, dtype, attention, schedule, long)


def healthy_pairs(subject: str, seed: int, count: int) -> list[tuple[Run, Run]]:
    rng = random.Random(f"healthy {subject} {seed}")
    pairs: dict[tuple[Run, Run], None] = {}
    for _ in range(50 * count):  # an encoder has few distinct pairs for each seed
        baseline, candidate = _innocent_pair(subject, seed, rng)
        if candidate != baseline and len(pairs) < count:
            pairs[baseline, candidate] = None
    return list(pairs)


def faulty_pairs(subject: str, seed: int, count: int) -> list[tuple[Run, Run]]:
    rng = random.Random(f"faulty {subject} {seed}")
    model, pairs = load(SUBJECTS[subject], "float32"), []
    order = [name for name, _ in model.named_modules()]
    for _ in range(count):
        baseline, candidate = _innocent_pair(subject, seed, rng)
        fitting = ("", candidate.dtype, SUBJECTS[subject].family)
        kinds = [k for k, v in KINDS.items() if v.only in fitting and v.targets(model)]
        chosen = [rng.choice(kinds)]
        if rng.random() < 0.1:  # a second fault, large enough to matter beside the first
            chosen = [
                rng.choice(["gain", "noise", "quantized_weight"]),
                rng.choice(["zeros", "shifted"]),
            ]
        faults = []
        for kind in chosen:
            largest = 1.0 if len(chosen) == 1 else 0.2
            size = math.exp(rng.uniform(math.log(LEAST_SIZE[candidate.dtype]), math.log(largest)))
            module = rng.choice(KINDS[kind].targets(model))
            if len(chosen) == 1 and rng.random() < _EVERY_LAYER_SHARE:
                module = re.sub(r"\.\d+(?=\.|$)", ".*", module, count=1)
            faults.append(Planted(kind, module, size))
        if len(faults) == 2 and order.index(faults[0].module) >= order.index(faults[1].module):
            faults = faults[:1]  # behind a total loss, nothing can be told from it
        pairs.append((baseline, replace(candidate, schedule="plain", faults=tuple(faults))))
    return pairs


def outcome(report, candidate: Run) -> str:
    """One of "right", "false alarm", "missed", "extra culprits" and "wrong".

    A fault in every layer is found if some of those layers are named, and nothing else is.
    """
    if not candidate.faults:
        return "right" if report.verdict in ("identical", "within_noise") else "false alarm"
    blamed = [culprit.module for culprit in report.culprits]
    found = all(any(map(fault.matches, blamed)) for fault in candidate.faults)
    innocent = any(not any(f.matches(module) for f in candidate.faults) for module in blamed)
    if found:
        return "extra culprits" if innocent else "right"
    return "wrong" if innocent else "missed"
