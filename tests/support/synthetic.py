"""Runs built with NumPy alone, for tests and benchmarks that need frames but no model."""

import time
import uuid
from dataclasses import replace

import numpy as np

from layerdiff_core.events import Environment, Goodbye, ModelDescription
from layerdiff_core.format.codec import encode_frame
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TOKEN, Call, Layout, Pass, Segment, TensorSpec
from layerdiff_core.rows import summarize, summarize_logits

WIDTH = 96


def synthetic_frames(
    name, *, project="default", tags=(), modules=6, tokens=24, per_frame=8, fault=None, noise=0.0
):
    """A chain of `layers.N` modules, the last one giving logits. Module `fault` adds 30% error."""
    run = RunInfo(
        id=uuid.uuid4().hex, name=name, project=project, tags=tags, started_at=time.time()
    )
    stream = StreamInfo(id=uuid.uuid4().hex)
    names = [f"layers.{index}" for index in range(modules)]
    ids = np.random.default_rng(0).integers(0, WIDTH, tokens)
    table = np.zeros(tokens, TOKEN)
    table["id"], table["position"] = ids, np.arange(tokens)
    table["name"] = chain_names(seed_name(), ids.tolist())
    table["previous"][1:] = table["name"][:-1]
    for seq, start in enumerate(range(0, tokens, per_frame)):
        events = []
        if seq == 0:
            events += [
                Environment(values={"torch": "none"}),
                ModelDescription(root="Chain", modules=dict.fromkeys(names, "Linear")),
            ]
        if start + per_frame >= tokens:
            events.append(Goodbye())
        item = _chain_pass(seq, table[start : start + per_frame], names, fault, noise)
        yield Frame(run, stream, seq, [item], events)


def traffic(name, count, faults, **how):
    """A run with no end that serves one prompt again and again. `faults` are by frame."""
    first, *_ = synthetic_frames(name, **how)
    passes = {f: next(synthetic_frames(name, fault=f, **how)).passes[0] for f in faults.values()}
    for seq in range(count):
        item = replace(passes.get(faults.get(seq), first.passes[0]), step=seq)
        item.rows = item.rows.copy()
        events = [] if seq else [event for event in first.events if event.kind != "goodbye"]
        yield Frame(first.run, first.stream, seq, [item], events)


def _chain_pass(step, tokens, names, fault, noise):
    count = len(tokens)
    hidden = np.random.default_rng(step).standard_normal((count, WIDTH)).astype(np.float32)
    jitter = np.random.default_rng(1_000_000 + step)
    tensors = [hidden]
    for name in names:
        hidden = np.roll(hidden, 1, axis=1) * np.float32(1.001)
        if error := 0.3 if name == fault else noise:
            hidden = hidden + error * jitter.standard_normal(hidden.shape).astype(np.float32)
        tensors.append(hidden)
    spec = TensorSpec("float32", (1, count, WIDTH), count, (Segment(WIDTH),), axis=0)
    calls = [Call("", "Chain", -1, (("0", 0),), (("0", len(names)),))]
    calls += [Call(name, "Linear", 0, (("0", i),), (("0", i + 1),)) for i, name in enumerate(names)]
    return Pass(
        root="Chain",
        step=step,
        layout=Layout(tuple(calls), (*[spec] * len(names), spec._replace(logits=True))),
        tokens=tokens,
        axes=np.arange(count, dtype=np.int32)[None],
        rows=summarize(np.concatenate(tensors)),
        top=summarize_logits(hidden),
    )


class MemoryRun:
    """A `RunSource` over a list of frames."""

    def __init__(self, frames):
        self.frames = {}
        for frame in frames:
            self.add(frame)

    def add(self, frame):
        self.info = frame.run
        self.frames[frame.key] = encode_frame(frame)

    def frame_keys(self):
        return list(self.frames)

    def read_frame(self, key, first=None):
        return self.frames[key]
