"""Comparing frames of both versions, in C and in NumPy, reading each one once."""

import functools
from collections import Counter

import numpy as np
import pytest
import torch

from layerdiff_analysis.align import alignment, blocks
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.read import frame_cache, source
from layerdiff_analysis.read.source import HeldRun
from layerdiff_core.format import row_codec
from layerdiff_core.format.codec import decode_frame, encode_frame
from tests.server.frame_surgery import encode_version_1
from tests.support import tiny_models as tiny
from tests.support.forked import compare
from tests.support.requirements import missing
from tests.support.synthetic import MemoryRun, synthetic_frames

LINEAR = "model.layers.1.mlp.up_proj"


@pytest.fixture
def unpacked(record, monkeypatch):
    """Records frames whose sums are all float32, as an older agent's are."""

    def frames(model, **how):
        def work():
            with torch.autocast("cpu", **how or {"enabled": False}):
                model(tiny.ids(24))

        with monkeypatch.context() as patch:
            patch.setattr(row_codec, "_policy", lambda spec: 0)
            run = record(work)
        return [decode_frame(run.read_frame(key)) for key in run.frame_keys()]

    return frames


def in_version(version, frames):
    return HeldRun(map(encode_frame if version == 2 else encode_version_1, frames))


def spoiled(model, factor):
    model.get_submodule(LINEAR).register_forward_hook(lambda _, args, out: out * factor)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_version_of_either_run_changes_no_verdict(unpacked, dtype):
    half = functools.partial(tiny.cast, tiny.llama(), dtype)
    exact, healthy, again = unpacked(tiny.llama()), unpacked(half()), unpacked(half())
    faulty = unpacked(spoiled(half(), 1.1 if dtype == torch.bfloat16 else 1.02))
    errors = []
    for old, new in ((1, 1), (1, 2), (2, 1), (2, 2)):
        same = Comparison(in_version(old, healthy), in_version(new, again))
        assert not any(np.nan_to_num(tile.metrics["added"]).any() for tile in same.advance())
        assert same.report().verdict == "identical"
        report = compare(in_version(old, exact), in_version(new, healthy))
        assert report.verdict == "within_noise"
        errors.append([layer.rel_l2 for layer in report.layers])
        report = compare(in_version(old, healthy), in_version(new, faulty))
        assert [culprit.module for culprit in report.culprits] == [LINEAR]
    assert errors[0] != errors[-1] == pytest.approx(errors[0], rel=0.05)


def test_a_float32_sum_of_packed_terms_is_still_known_as_one(unpacked):
    """Under autocast the residual stream is float32, and what is added to it is bfloat16."""
    runs = unpacked(tiny.llama(), dtype=torch.bfloat16), unpacked(tiny.llama())
    sums = []
    for version in (1, 2):
        comparison = Comparison(*(in_version(version, frames) for frames in runs))
        list(comparison.advance())
        sums.append(comparison.expected().is_sum.sum())
    assert sums[0] == sums[1] > 0


def test_c_and_numpy_measure_alike(record, monkeypatch):
    if blocks.measure_in_c is None:
        missing("the distances in C", "Run `python hatch_build.py`.")
    tokens, model = tiny.ids(24), tiny.mixtral()
    broken = tiny.cast(model, torch.bfloat16)
    odd = torch.tensor([1.0] * 20 + [0, -torch.inf, 1, torch.nan]).view(-1, 1).bfloat16()
    broken.model.norm.register_forward_hook(lambda _, args, out: out * odd)
    runs = record(lambda: model(tokens)), record(lambda: broken(tokens))

    def planes():
        for pair in (runs, runs[::-1]):
            for tile in Comparison(*pair).advance():
                yield from (tile.state, *tile.metrics.values())

    in_c = list(planes())
    monkeypatch.setattr(blocks, "measure_in_c", None)
    monkeypatch.setattr(blocks, "add_in_c", None)
    for ours, theirs in zip(in_c, planes(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


def test_rows_are_read_once_though_no_two_frames_fit_the_cache(monkeypatch):
    monkeypatch.setattr(source, "_FIRST_BYTES", 100)
    monkeypatch.setattr(frame_cache, "CACHE_BYTES", 1)
    monkeypatch.setattr(alignment, "CHUNK_CELLS", 300)
    whole_reads = Counter()

    class Counted(MemoryRun):
        def read_frame(self, key, first=None):
            whole_reads[key] += first is None
            return self.frames[key][:first]

    shape = {"tokens": 300, "per_frame": 50}
    runs = synthetic_frames("a", **shape), synthetic_frames("b", fault="layers.2", **shape)
    assert [c.module for c in compare(*map(Counted, runs)).culprits] == ["layers.2"]
    assert list(whole_reads.values()) == [1] * 12


@pytest.mark.parametrize(
    ("frames", "sizes"),
    [
        ([500, 500], [250] * 4),
        ([1, 500], [250, 251]),
        ([90] * 9, [360, 360, 90]),
        ([300, 300, 1000], [300, 300, 333, 333, 334]),
        ([], []),
    ],
)
def test_chunks_end_with_frames_and_none_but_the_last_is_tiny(frames, sizes):
    chunks = alignment._chunks(np.cumsum([0, *frames]).tolist(), 400)
    assert [len(chunk) for chunk in chunks] == sizes
    assert [n for chunk in chunks for n in chunk] == list(range(sum(frames)))
