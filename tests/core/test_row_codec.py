"""Rows in a frame: what stays exact, how far packing moves the sums, and C against NumPy."""

import uuid

import numpy as np
import pytest
import torch

from layerdiff_core.errors import FrameError
from layerdiff_core.format import row_codec
from layerdiff_core.format.codec import OpenFrame, decode_frame, encode_frame, index_size
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.format.sketch import squared_norm
from layerdiff_core.records import TOKEN, Layout, Pass, Segment, TensorSpec
from layerdiff_core.rows import ROW, STATISTICS, summarize
from tests.server.frame_surgery import encode_version_1, sections
from tests.support.requirements import missing

RUN = RunInfo(id=uuid.uuid4().hex, name="rows", started_at=0)
STREAM = StreamInfo(id=uuid.uuid4().hex)
ROWS = 300


@pytest.fixture(params=["c", "numpy"])
def either_codec(request, monkeypatch):
    if request.param == "numpy":
        use_numpy(monkeypatch)
    elif row_codec.pack_in_c is None:
        missing("the row codec in C", "Run `python hatch_build.py`.")


def use_numpy(monkeypatch):
    monkeypatch.setattr(row_codec, "pack_in_c", None)
    monkeypatch.setattr(row_codec, "unpack_in_c", None)


def frame_of(rows, dtype, width, **spec):
    tensor = TensorSpec(dtype, (len(rows), width), len(rows), (Segment(width),), **spec)
    item = Pass("", 0, Layout((), (tensor,)), np.zeros(0, TOKEN), np.zeros((0, 0), np.int32), rows)
    return Frame(RUN, STREAM, 0, [item])


def stored(rows, dtype, width, **spec):
    """The rows as they come back, and the bytes that each took."""
    data = encode_frame(frame_of(rows, dtype, width, **spec))
    return decode_frame(data).passes[0].rows, (len(data) - index_size(data)) / len(rows)


def values_like(kind, width):
    values = torch.randn(ROWS, width, generator=torch.Generator().manual_seed(0), dtype=float)
    if kind == "massive":  # a few channels carry nearly all of the norm
        values[:, 7] *= 10_000
        values[:, 100] *= 3000
    elif kind == "outliers":
        values[:, ::97] *= 40
    elif kind == "offset":  # as GPT-2's logits
        values -= 100
    elif kind == "halves":
        values[:, : width // 2] += 5
    elif kind == "relu":
        values = values.relu()
    return values


def summary(values):
    return summarize(values.numpy() if values.dtype == torch.float16 else values.float().numpy())


def gap(ours, theirs, width):
    """The error that a comparison would estimate between two versions of the rows."""
    sums = (ours[name] - theirs[name] for name in ("buckets", "bands"))
    return np.sqrt(squared_norm(next(sums), width, next(sums))) / theirs["norm"]


def exact_part(rows):
    return [rows[name].tobytes() for name in ("hash", *STATISTICS.names)]


@pytest.mark.parametrize("width", [576, 14_336])
@pytest.mark.parametrize("kind", ["normal", "massive", "outliers", "offset", "halves", "relu"])
@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 1 / 16), ("float16", 1 / 3.5)])
def test_packing_moves_a_row_far_less_than_its_dtype_rounds_it(kind, width, dtype, share):
    true = values_like(kind, width)
    rounded = true.to(getattr(torch, dtype))
    rounding = (rounded.double() - true).norm(dim=1) / true.norm(dim=1)
    rows = summary(rounded)
    back, _ = stored(rows, dtype, width)
    assert exact_part(back) == exact_part(rows)
    moved = gap(back, rows, width)
    assert moved.max() < row_codec.PACKING_ERROR
    assert np.sqrt(np.mean(moved**2)) < share * float(rounding.square().mean().sqrt())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "int8"])
def test_ordinary_rows_of_few_bits_take_half_the_room(dtype, either_codec):
    values = (values_like("normal", 576) * 20).to(getattr(torch, dtype))
    rows = summarize(values.numpy()) if dtype == "int8" else summary(values)
    back, size = stored(rows, dtype, 576)
    assert size < (102 if dtype == "float16" else 94)  # which keeps its coarsest rows plain
    assert exact_part(back) == exact_part(rows)
    assert dtype != "int8" or back.tobytes() == rows.tobytes()


def test_float8_with_its_scale_is_packed_too(either_codec):
    rows = summary(values_like("normal", 576).to(torch.float8_e4m3fn).float() * 0.0137)
    back, size = stored(rows, "float8_e4m3fn", 576)
    assert size < 94
    np.testing.assert_allclose(back["max"], rows["max"], rtol=2**-11)


@pytest.mark.parametrize(
    ("dtype", "width", "spec"),
    [
        ("float32", 576, {}),
        ("int64", 576, {}),
        ("bfloat16", 31, {}),
        ("bfloat16", 576, {"statistics_only": True}),
    ],
)
def test_other_rows_come_back_bit_for_bit(dtype, width, spec, either_codec):
    rows = summary(values_like("normal", width).bfloat16())
    assert stored(rows, dtype, width, **spec)[0].tobytes() == rows.tobytes()


def test_a_change_in_one_element_moves_no_other_bucket(either_codec):
    values = values_like("normal", 576).bfloat16()
    values[:, 0] = 1
    changed = values.clone()
    changed[:, 0] += 2**-7
    ours, theirs = (stored(summary(each), "bfloat16", 576)[0] for each in (changed, values))
    assert np.median((ours["buckets"] != theirs["buckets"]).sum(axis=1)) == 1


def odd_rows(seed):
    """Rows of every size, with NaN, Inf, masks, zeros, and some that no kernel would write."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((ROWS, 200)) * 10.0 ** rng.uniform(-44, 14, (ROWS, 1))
    values += values[:, :1] * rng.choice([0, 0, 1, 30], (ROWS, 1))
    for odd in (np.nan, np.inf, -np.inf, -3e38, 0.0, -0.0, 1e-30):
        values[rng.random(values.shape) < rng.choice([0] * 8 + [0.01, 0.5, 1], (ROWS, 1))] = odd
    rows = summary(torch.from_numpy(values).bfloat16())
    words = rows.view(np.uint32).reshape(ROWS, -1)
    words[np.arange(60), rng.integers(0, 50, 60)] = rng.integers(0, 1 << 32, 60)
    return rows


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_c_and_numpy_write_and_read_the_same_bytes(dtype, monkeypatch):
    if row_codec.pack_in_c is None:
        missing("the row codec in C", "Run `python hatch_build.py`.")
    frames = [frame_of(odd_rows(seed), dtype, 200) for seed in range(10)]

    def results():
        for data in map(encode_frame, frames):
            yield data
            for kind in (ROW, STATISTICS):
                yield OpenFrame(data).with_rows(kind).passes[0].rows.tobytes()

    in_c = list(results())
    use_numpy(monkeypatch)
    assert list(results()) == in_c


def test_odd_rows_keep_what_is_exact_and_a_second_trip_changes_nothing(either_codec):
    for seed in range(10):
        once, size = stored(rows := odd_rows(seed), "bfloat16", 200)
        assert size < 170 and exact_part(once) == exact_part(rows)
        assert stored(once, "bfloat16", 200)[0].tobytes() == once.tobytes()


def test_any_bytes_are_records(either_codec):
    parts = sections(encode_frame(frame_of(odd_rows(0), "bfloat16", 200)))
    noise = np.random.default_rng(0).bytes(len(parts.body))
    assert len(decode_frame(parts._replace(body=noise).sealed()).passes[0].rows) == ROWS
    with pytest.raises(FrameError, match="does not fit"):
        decode_frame(parts._replace(body=noise[:-1]).sealed())


def test_version_1_opens_whole(either_codec):
    frame = frame_of(odd_rows(0), "bfloat16", 200)
    back = decode_frame(encode_version_1(frame))
    assert back.passes[0].rows.tobytes() == frame.passes[0].rows.tobytes()


def test_the_index_opens_alone_and_damage_to_the_rows_is_still_found():
    data = encode_frame(frame_of(odd_rows(0), "bfloat16", 200))
    alone = OpenFrame(data[: index_size(data)])
    assert alone.frame.passes[0].layout.tensors[0].rows == ROWS and not alone.has_body
    with pytest.raises(FrameError, match="torn"):
        alone.with_rows()
    with pytest.raises(FrameError, match="torn"):
        decode_frame(data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:])
