"""Two real processes on gloo, against the same model unsharded."""

import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.engines.serving import client_of, compare, run_to_end
from tests.support.browser import signed_in_page
from tests.support.heatmaps import cell_centre, coloured_columns, row_names, trace
from tests.support.servers import Server

pytestmark = pytest.mark.slow

TOKENS = 2 * 24


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_to_end([sys.executable, Path(__file__).parent / "worker.py", folder], folder / "store", "")
    return folder / "store"


@pytest.mark.parametrize(
    "case", ["sharded", "fused", "dtensor", "dtensor_outputs", "dtensor_sequence", "pipeline"]
)
def test_a_healthy_layout_is_cleared(store, case):
    report = compare(store, "unsharded", case)
    assert report.culprits == []
    assert report.verdict in ("within_noise", "identical")
    assert report.coverage.tokens_compared == TOKENS
    projections = ["attention.qkv_proj", "mlp.gate_up_proj"] if case == "fused" else ["mlp.up_proj"]
    compared = {layer.module for layer in report.layers if layer.tokens == TOKENS}
    for layer in range(4):
        for name in [*projections, "mlp.down_proj", "mlp_norm"]:
            assert f"layers.{layer}.{name}" in compared


@pytest.mark.parametrize(
    ("case", "module", "rank"),
    [
        ("missing_all_reduce", "mlp.down_proj", None),
        ("bias_on_each_rank", "attention.o_proj", None),
        ("wrong_shard", "mlp.up_proj", 1),
        ("fused_wrong_shard", "attention.qkv_proj", 1),
        ("replicas_disagree", "mlp_norm", 1),
        ("dtensor_fault", "mlp.gate_proj", 1),
        ("pipeline_fault", "mlp.down_proj", 1),
    ],
)
def test_a_fault_is_named_with_its_rank(store, case, module, rank):
    report = compare(store, "unsharded", case)
    assert [culprit.module for culprit in report.culprits] == [f"layers.2.{module}"]
    if rank is not None:
        assert report.culprits[0].rank == rank


def test_each_rank_records_its_own_segments(store):
    with client_of(store) as client:
        frames = [frame for frame in client.frames("fused") if frame.passes]
    assert sorted((f.stream.rank, f.stream.world_size) for f in frames) == [(0, 2), (1, 2)]
    for frame in frames:
        layout = frame.passes[0].layout
        widths = {
            call.module: [segment.width for segment in layout.tensors[call.outputs[0][1]].segments]
            for call in layout.calls
        }
        assert widths["layers.0.attention.qkv_proj"] == [64, 32, 32]
        assert widths["layers.0.mlp.gate_up_proj"] == [160, 160]
        assert widths["layers.0.attention.o_proj"] == [128]  # also 64 + 32 + 32


def test_the_pages_show_two_ranks(store):
    with Server(store) as server, signed_in_page(server) as page:
        page.goto("compare?baseline=unsharded&candidate=wrong_shard")
        expect(page.locator("#culprits .badge", has_text="rank 1")).to_be_visible()
        assert "layers.2.mlp.up_proj" in row_names(page)
        assert len(trace(page)[0]) == TOKENS  # a token's shards are one column

        page.goto("run?run=pipeline_fault&fold=none")
        assert len(trace(page)[0]) == 2 * TOKENS  # a column for each stage
        page.get_by_label("Rank").select_option("1")
        expect(page.get_by_label("Rank")).to_have_value("1")
        assert len(coloured_columns(page)) == TOKENS
        recorded = {
            name for name, line in zip(row_names(page), trace(page), strict=True) if any(line)
        }
        assert "layers.3.mlp" in recorded and "layers.0.mlp" not in recorded
        page.mouse.move(*cell_centre(page, "layers.3.mlp", 2))
        expect(page.locator(".tooltip")).to_contain_text("rank 1")
