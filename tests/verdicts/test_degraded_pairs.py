"""A degraded faulty pair does not pass while its fault shows or its output is missing."""

import uuid
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from layerdiff_analysis.verdict.carrying import carried, with_earlier
from layerdiff_core.events import Goodbye
from layerdiff_core.format.frame import Frame, StreamInfo
from layerdiff_core.format.thinning import thinned_pass
from layerdiff_core.models.verdict import PASSES, decide
from layerdiff_core.records import TokenFlag
from tests.support import tiny_models as tiny
from tests.verdicts.lab import judge, record

REQUESTS = [tiny.ids(16, seed) for seed in range(6)]
SPOILED, POSITION = 3, 9  # the request and the token at fault
MODULE = "model.layers.1.mlp"
# The modules that a run records, and whether the faulty one or one after it is among them.
RULES = {None: True, "layers:1,lm_head": True, "layers:0": False}


def spoil(fault, out):
    if fault == "raises":
        raise RuntimeError("out of memory")
    rows = slice(None) if fault == "request" else POSITION
    out[0, rows] *= torch.nan if fault == "nan" else 30
    return out


@cache
def recorded(dtype, rule, fault=None):
    def work(model):
        for number, ids in enumerate(REQUESTS):
            is_due[0] = bool(fault) and number == SPOILED
            try:
                model(ids)
            except RuntimeError:
                assert fault == "raises"

    model, is_due = tiny.cast(tiny.llama(num_hidden_layers=2), dtype), [False]
    tiny.alter(model, MODULE, lambda out: spoil(fault, out.clone()) if is_due[0] else out)
    return record(model, work, include=rule)


@dataclass(frozen=True)
class Damage:
    rule: str | None = None
    streams: int = 1
    lost: frozenset[int] = frozenset()  # requests whose frames never arrived
    cut: int = len(REQUESTS) + 1  # every process was killed before this request
    lost_stream: int | None = None
    kept: float = 1.0  # the share of tokens that keep their rows
    has_logprobs: bool = True

    def has(self, request):
        is_lost = request in self.lost or request % self.streams == self.lost_stream
        return request < self.cut and not is_lost

    def frames(self, source):
        """A frame for each request, dealt to the streams in turn, and then the goodbyes."""
        passes = [item for frame in source for item in frame.passes]
        described = [e for f in source for e in f.events if e.kind in ("environment", "model")]
        run = source[0].run.model_copy(update={"id": uuid.uuid4().hex})
        frames = []
        for rank in (rank for rank in range(self.streams) if rank != self.lost_stream):
            stream = StreamInfo(id=uuid.uuid4().hex, rank=rank, world_size=self.streams)
            own = [item for item in passes if item.step % self.streams == rank]
            frames.append(Frame(run, stream, 0, [], described))
            frames += [
                Frame(run, stream, seq, [self._pass(item)])
                for seq, item in enumerate(own, 1)
                if self.has(item.step)
            ]
            if self.cut > len(REQUESTS):
                frames.append(Frame(run, stream, len(own) + 1, [], [Goodbye()]))
        return frames

    def _pass(self, item):
        if self.kept < 1:
            item = thinned_pass(item, int(self.kept * 2**64), np.zeros(0, np.uint64))
        return item if self.has_logprobs else replace(item, logprobs=item.logprobs[:0])


def has_rows(frames, positions):
    """Which of these tokens of the spoiled request kept their rows."""
    tokens = [i.tokens for frame in frames for i in frame.passes if i.step == SPOILED]
    return np.array([t["flags"][positions] & TokenFlag.THINNED == 0 for t in tokens]).any(axis=0)


def in_stretches(baseline, candidate, edges, noise, options):
    """As the server judges a live run: each stretch alone, joined with those before it."""
    earlier, bounds = None, [0, *sorted(edges), len(REQUESTS)]
    for start, stop in pairwise(bounds):
        is_last, part = stop == len(REQUESTS), []
        for frame in candidate:
            own = (f for f in candidate if f.stream == frame.stream and f.passes)
            before = max((f.seq for f in own if f.passes[0].step < start), default=0)
            steps = [item.step for item in frame.passes]
            if frame.seq == 0 or (start <= steps[0] < stop if steps else is_last):
                part.append(replace(frame, resumes_at=before + 1 if start else 0))
        report = judge(baseline, part, noise, "unknown" if is_last else "running", **options)
        earlier = carried(with_earlier(report, earlier))
    return earlier


def sometimes(default, others):
    return st.one_of(st.just(default), st.just(default), others)


requests = st.integers(0, len(REQUESTS) - 1)
shares = sometimes(1.0, st.sampled_from([0.05, 0.3, 0.7]))
damages = st.builds(
    Damage,
    rule=sometimes(None, st.sampled_from(list(RULES))),
    streams=st.just(2) | st.just(1),
    lost=sometimes(frozenset(), st.frozensets(requests, max_size=2)),
    cut=sometimes(len(REQUESTS) + 1, st.integers(1, len(REQUESTS))),
    lost_stream=sometimes(None, st.just(1)),
    kept=shares,
    has_logprobs=sometimes(True, st.just(False)),
)
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
edges = st.frozensets(st.integers(1, len(REQUESTS) - 1), max_size=2)
options = st.fixed_dictionaries(
    {},
    optional={
        "limits": st.sampled_from([{"nothing": 9.0}, {"*.self_attn": 0.5}, {MODULE: 0.05}]),
        "gates": st.just({"max_token_logprob_diff": 50}),
        "module_map": st.just({"nothing": "nowhere"}),
    },
)
faults = st.sampled_from(["token", "request", "nan", "raises"])


def check_faulty_pair(fault, dtype, theirs, ours, edges, has_noise, options):
    baseline = theirs.frames(recorded(torch.float32, theirs.rule))
    candidate = ours.frames(recorded(dtype, ours.rule, fault))
    noise = Damage().frames(recorded(torch.bfloat16, None)) if has_noise else None
    positions = slice(None) if fault == "request" else [POSITION]
    in_rows = RULES[theirs.rule] and RULES[ours.rule]
    in_rows = in_rows and (has_rows(baseline, positions) & has_rows(candidate, positions)).any()
    in_logprobs = theirs.has_logprobs and ours.has_logprobs
    shows = ours.has(SPOILED) and (
        fault == "raises" or (theirs.has(SPOILED) and (in_rows or in_logprobs))
    )
    lacks_requests = any(theirs.has(n) and not ours.has(n) for n in range(len(REQUESTS)))
    lacks_output = RULES[theirs.rule] != RULES[ours.rule]
    report = in_stretches(baseline, candidate, edges, noise, options)
    assert report.verdict == decide(report.reasons)
    if shows or lacks_requests or lacks_output:
        assert report.verdict not in PASSES, report.summary


pairs = given(faults, dtypes, damages, damages, edges, st.booleans(), options)
seeded = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}


@settings(max_examples=25, **seeded)
@pairs
def test_a_degraded_faulty_pair_is_no_pass(fault, dtype, theirs, ours, edges, has_noise, options):
    check_faulty_pair(fault, dtype, theirs, ours, edges, has_noise, options)


@pytest.mark.slow
@settings(max_examples=150, **seeded)
@pairs
def test_many_degraded_faulty_pairs(fault, dtype, theirs, ours, edges, has_noise, options):
    check_faulty_pair(fault, dtype, theirs, ours, edges, has_noise, options)


@settings(max_examples=15, **seeded)
@given(dtypes, st.sampled_from(list(RULES)), shares, st.integers(1, 2), edges, options)
def test_a_healthy_pair_passes_thinned_and_in_stretches(dtype, rule, kept, streams, edges, options):
    baseline = Damage(kept=kept).frames(recorded(torch.float32, rule))
    candidate = Damage(streams=streams).frames(recorded(dtype, rule))
    if not RULES[rule]:
        options.pop("gates", None)  # a gate needs the logits
    report = in_stretches(baseline, candidate, edges, None, options)
    assert report.verdict in PASSES, report.summary
