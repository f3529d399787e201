"""Seeded cases, and running one."""

import math
import random
import re
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path

import torch

from benchmarks.accuracy.faults import KINDS
from benchmarks.accuracy.subjects import SUBJECTS, feed, inputs, load
from tests.support.forked import SpooledRun, record

DTYPES = ["float32", "float16", "bfloat16"]
# Fault sizes are drawn evenly on a log scale from here to 100%.
LEAST_SIZE = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.1}
_BASELINE_DTYPES = ("float32", "bfloat16")
_LONG_SHARE = 0.1
_EVERY_LAYER_SHARE = 0.4
_EAGER_ONLY = ("mamba2", "resnet", "mpnet")  # asking for another kernel changes nothing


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
            if self.subject not in ("mamba2", "resnet"):  # they have no attention
                model.set_attn_implementation(self.attention)
            for fault in self.faults:
                for path in filter(fault.matches, KINDS[fault.kind].targets(model)):
                    KINDS[fault.kind].plant(model.get_submodule(path), fault.size)
            feed(subject, model, *given, self.schedule)

        return record(store, work)


def _variants(subject: str, text: int, long: bool) -> list[Run]:
    """Every way to run one input. Half are in bfloat16, and long ones all are, to save time."""
    kernels = ["eager"] if subject in _EAGER_ONLY else ["sdpa", "sdpa", "eager"]
    dtypes = ["bfloat16"] if long else [*DTYPES, "bfloat16"]
    ways = product(dtypes, kernels, SUBJECTS[subject].schedules)
    return [Run(subject, text, *way, long) for way in ways]


def _inputs(subject: str, seed: int) -> list[tuple[int, bool]]:
    """The seeds of two short inputs and of a long one, each with whether it is long."""
    return [(3 * seed + n, n == 2) for n in range(2 + SUBJECTS[subject].has_long_inputs)]


def healthy_pairs(subject: str, seed: int, count: int | None = None) -> list[tuple[Run, Run]]:
    """All pairs among five runs of each short input, and among three of the long one."""
    rng, pairs = random.Random(f"healthy {subject} {seed}"), []
    for text, long in _inputs(subject, seed):
        plain = [Run(subject, text, dtype, "eager", long=long) for dtype in _BASELINE_DTYPES]
        variants = _variants(subject, text, long)
        runs = dict.fromkeys(plain + rng.sample(variants, len(variants)))
        pairs += combinations(list(runs)[: 3 if long else 5], 2)
    return rng.sample(pairs, len(pairs))[:count]


def faulty_pairs(subject: str, seed: int, count: int) -> list[tuple[Run, Run]]:
    rng = random.Random(f"faulty {subject} {seed}")
    model, pairs = load(SUBJECTS[subject], "float32"), []
    order = [name for name, _ in model.named_modules()]
    for _ in range(count):
        given = _inputs(subject, seed)
        text, long = given[-1] if rng.random() < _LONG_SHARE else rng.choice(given[:2])
        candidate = rng.choice(_variants(subject, text, long))
        is_alike = candidate.dtype in _BASELINE_DTYPES and rng.random() < 0.6
        baseline = Run(
            subject, text, candidate.dtype if is_alike else "float32", "eager", long=long
        )
        fitting = ("", candidate.dtype, SUBJECTS[subject].family)
        kinds = [k for k, v in KINDS.items() if v.only in fitting and v.targets(model)]
        chosen = [rng.choice(kinds)]
        if rng.random() < 0.1 and "zeros" in kinds:  # a second fault, larger than the first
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
