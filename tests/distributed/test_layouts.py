"""Two real processes on gloo, against the same model unsharded."""

import sys
from pathlib import Path

import pytest

from tests.engines.serving import client_of, compare, run_to_end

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
