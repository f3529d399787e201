"""One run's own statistics, from its frames."""

import numpy as np
import pytest

from layerdiff_analysis.tile import CellState
from layerdiff_core.records import Call, Layout, Pass, Segment, TensorSpec, TokenFlag
from layerdiff_core.rows import summarize, summarize_logits
from layerdiff_server.dashboard import scan as scanning
from layerdiff_server.dashboard.grid.activations import PLANES
from layerdiff_server.dashboard.grid.cells import module_planes
from layerdiff_server.dashboard.scan import RunScan
from tests.support.block_runs import block_frames, set_element
from tests.support.synthetic import MemoryRun


def scanned(frames):
    scan = RunScan()
    assert scan.advance(MemoryRun(frames), 60) == 1
    return scan


def test_segments_join_repeated_calls_keep_the_worst_and_padding_drops_out():
    frame = next(block_frames("odd"))
    tokens = frame.passes[0].tokens[:3].copy()
    tokens["flags"][0] = TokenFlag.PADDING
    fused = np.array([[np.nan] * 4, [1, -7, 0, 2], [0, 0, 0, 0]], "f4")
    small, large = np.ones((3, 2), "f4"), np.array([[1, 1], [1, 1], [9, 1]], "f4")
    logits = np.array([[3, -np.inf]], "f4")
    plain = TensorSpec("float32", (3, 2), 3, (Segment(2),), axis=0)
    layout = Layout(
        tuple(
            Call(name, "M", -1, (), (("0", index),))
            for index, name in enumerate(["qkv", "shared", "shared", "head", "table"])
        ),
        (
            plain._replace(shape=(3, 4), segments=(Segment(1), Segment(3))),
            plain,
            plain,
            plain._replace(shape=(1, 2), rows=1, axis=1, logits=True),
            plain._replace(axis=-1),
        ),
    )
    rows = [summarize(m) for m in (fused[:, :1], fused[:, 1:], large, small, logits, small)]
    axes = np.array([[0, 1, 2], [-1, -1, 0]], np.int32)
    frame.passes = [
        Pass("M", 0, layout, tokens, axes, np.concatenate(rows), summarize_logits(logits))
    ]

    scan = scanned([frame])
    qkv, shared, head = (
        module_planes(scan.subject.sheet, m, PLANES) for m in ("qkv", "shared", "head")
    )
    assert qkv["magnitude"].tolist() == [7, 0]
    assert qkv["zeros"].tolist() == [0.25, 1]
    assert qkv["rms"][0] == pytest.approx(np.sqrt(np.mean(fused[1] ** 2)))
    assert qkv["state"].tolist() == [CellState.DIFFERS, CellState.ALL_ZERO]
    assert shared["magnitude"].tolist() == [1, 9]
    assert head["state"].tolist() == [CellState.NOT_COMPARED, CellState.DIFFERS]
    assert scan.unmapped == ["table"]
    assert not scan.subject.marked


def test_the_first_nan_is_the_earliest_module_of_the_earliest_step():
    faults = {
        "blocks.1.mlp": set_element(12, 0, np.nan),
        "blocks.9.norm": set_element(2, 0, np.inf),
        "blocks.6.norm": set_element(8, 0, np.inf),
    }
    subject = scanned(block_frames("nan", faults)).subject
    assert subject.marked == ["blocks.6.norm"]
    assert subject.sheet.columns[subject.marked_token]["position"] == 8


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({"head": -np.inf}, set()),  # a banned token
        ({"blocks.13.attention": -np.inf}, {"blocks.13.attention", "blocks.13.mlp", "blocks.13"}),
    ],
)
def test_minus_infinity_is_marked_where_health_takes_it_for_no_mask(faults, expected):
    frames = list(block_frames("low", {m: set_element(3, 0, v) for m, v in faults.items()}))
    subject = scanned(frames).subject
    planes = {m: module_planes(subject.sheet, m, ["nonfinite"]) for m in subject.sheet.modules}
    assert {m for m, p in planes.items() if (p["state"] == CellState.NONFINITE).any()} == expected
    assert {m for m, p in planes.items() if p["nonfinite"].any()} == expected
    assert set(subject.marked) == expected & set(faults)


def test_a_scan_goes_on_where_it_stopped_and_takes_late_frames_in_order(monkeypatch):
    monkeypatch.setattr(scanning, "_BATCH_BYTES", 1)
    first, late, *rest = block_frames("growing")
    source, scan = MemoryRun([first, *rest]), RunScan()
    assert [scan.advance(source, -1) for _ in range(3)] == [1 / 3, 2 / 3, 1]
    source.add(late)
    assert scan.advance(source, -1) == 1
    whole = scanned([first, late, *rest]).subject.sheet
    assert scan.subject.sheet.columns["step"].tolist() == whole.columns["step"].tolist()
    found, expected = (
        module_planes(s, "head", ["rms"])["rms"] for s in (scan.subject.sheet, whole)
    )
    np.testing.assert_array_equal(found, expected)
