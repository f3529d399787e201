import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from layerdiff.arrays import passes
from layerdiff.arrays.importers import DumpError, import_frames
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import RunInfo
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TokenFlag
from layerdiff_core.rows import summarize

SAMPLES = Path(__file__).parents[1] / "samples"
RUN = RunInfo(id="0" * 32, name="imported", started_at=1)


def frames_of(path, progress=None):
    return [decode_frame(encode_frame(frame)) for frame in import_frames(path, RUN, progress)]


def passes_of(path):
    return [item for frame in frames_of(path) for item in frame.passes]


def events_of(path, kind):
    return [event for frame in frames_of(path) for event in frame.events if event.kind == kind]


def parents_of(item):
    calls = item.layout.calls
    return {call.module: calls[call.parent].module if call.parent >= 0 else None for call in calls}


def write_sglang(folder, *steps, rank=0):
    """Each step is a list of (name, value)."""
    folder.mkdir(exist_ok=True)
    for step, values in enumerate(steps):
        for index, (name, value) in enumerate(values):
            path = folder / f"step={step}___rank={rank}___dump_index={index}___name={name}.pt"
            torch.save({"value": value, "meta": {}}, path)
    return folder


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(SAMPLES / name / "target", tmp_path / name))


def test_hooked_modules_get_their_real_paths_and_nesting():
    parents = parents_of(passes_of(SAMPLES / "sglang/target")[0])
    assert parents["model.layers.1.mlp"] == "model.layers.1"
    assert parents["model.layers.1"] is parents["lm_head"] is None


def test_a_decode_step_continues_the_names_of_its_prefill():
    tokens = np.concatenate([item.tokens for item in passes_of(SAMPLES / "sglang/target")])
    assert tokens["name"].tolist() == chain_names(seed_name(), tokens["id"].tolist())
    assert tokens["position"].tolist() == list(range(9))


def test_the_old_format_counts_steps_from_0_and_keeps_typed_tags():
    first, second = passes_of(SAMPLES / "sglang-old/target")
    assert (first.step, second.step) == (0, 1)
    call = next(call for call in first.layout.calls if call.module == "model.layers.1.mlp")
    assert (call.kind, call.context) == ("dump", (("layer_id", 1),))


def test_ragged_batches_follow_each_request(tmp_path):
    def step(ids, positions, lengths, requests):
        batch = {"input_ids": ids, "positions": positions, "seq_lens": lengths}
        values = [(name, torch.tensor(value)) for name, value in batch.items()]
        logits = ("non_intrusive__logits_processor.output.next_token_logits", torch.randn(2, 40))
        return [*values, ("rids", requests), ("hidden", torch.randn(len(ids), 4, 2)), logits]

    prefill = step([5, 6, 7, 8, 9], [0, 1, 2, 0, 1], [3, 2], ["a", "b"])
    decode = step([1, 2], [2, 3], [3, 4], ["b", "a"])  # consecutive positions, swapped slots
    first, second = passes_of(write_sglang(tmp_path, prefill, decode))
    expected = [chain_names(seed_name(), ids)[-1] for ids in ([8, 9, 1], [5, 6, 7, 2])]
    assert second.tokens["name"].tolist() == expected
    hidden, logits = first.layout.tensors
    assert (hidden.rows, hidden.width, logits.logits) == (5, 8, True)
    assert first.axes[logits.axis].tolist() == [-1, -1, 0, -1, 1]


def test_padding_is_left_out_of_names(tmp_path):
    values = [
        ("input_ids", torch.tensor([[0, 3, 4], [5, 6, 7]])),
        ("non_intrusive__inputs.attention_mask", torch.tensor([[0, 1, 1], [1, 1, 1]])),
        ("hidden", torch.randn(2, 3, 8)),
    ]
    (item,) = passes_of(write_sglang(tmp_path, values))
    assert item.tokens["flags"][0] == TokenFlag.PADDING
    assert item.tokens["name"][1:3].tolist() == chain_names(seed_name(), [3, 4])


def test_passes_that_share_a_step_are_told_apart(tmp_path):
    def forward(ids):
        return [("input_ids", torch.tensor([ids])), ("hidden", torch.randn(1, len(ids), 8))]

    items = passes_of(write_sglang(tmp_path, forward([1, 2, 3]) + forward([4]) + forward([4])))
    assert [item.tokens["position"].tolist() for item in items] == [[0, 1, 2], [3], [4]]


def test_inputs_tuples_and_modules_named_output(tmp_path):
    x, y = torch.randn(3, 8), torch.randn(3, 8)
    values = [
        ("non_intrusive__block.inputs.0", x),
        ("non_intrusive__block.output.inputs.hidden", x),
        ("non_intrusive__block.output.output", y),
        ("non_intrusive__block.output.0", y),
        ("non_intrusive__block.output.1", x),
    ]
    block, inner = passes_of(write_sglang(tmp_path, values))[0].layout.calls
    assert (inner.module, inner.parent) == ("block.output", 0)
    assert block.inputs[0][1] == inner.inputs[0][1] == block.outputs[1][1]
    assert block.outputs[0][1] == inner.outputs[0][1]


@pytest.mark.parametrize(
    "value",
    [
        torch.randn(3, 5).bfloat16(),
        torch.randn(3, 5).to(torch.float8_e4m3fn),
        torch.randn(5, 3).T,
        torch.tensor([[1.0, float("nan"), -float("inf")]]),
        torch.tensor([True, False]),
        torch.tensor(2.5, dtype=torch.float64),
        torch.eye(3).to_sparse(),
        [1, 2, 3],
    ],
    ids=lambda value: str(getattr(value, "dtype", "list")),
)
def test_values_are_kept_exactly(tmp_path, value):
    others = [("text", "words"), ("nothing", None), ("empty", torch.zeros(0, 4))]
    (item,) = passes_of(write_sglang(tmp_path, [("x", value), *others]))
    whole = whole_tensors(item)[0]
    expected = torch.as_tensor(value).to_dense().double().reshape(whole.shape)
    np.testing.assert_array_equal(whole, expected.numpy())
    assert item.rows["hash"].tolist() == summarize(whole)["hash"].tolist()


def test_each_rank_is_a_stream(tmp_path):
    for rank in (0, 1):
        write_sglang(tmp_path, [("x", torch.randn(2, 4))], rank=rank)
    streams = {frame.stream for frame in frames_of(tmp_path)}
    assert {(stream.rank, stream.world_size) for stream in streams} == {(0, 2), (1, 2)}


def test_a_large_pass_is_shared_out_by_token(monkeypatch):
    whole = passes_of(SAMPLES / "sglang/target")[0]
    monkeypatch.setattr(passes, "PASS_BYTES", 12_000)
    parts = [item for item in passes_of(SAMPLES / "sglang/target") if item.step == 0]
    assert len(parts) > 1
    for tensor, matrix in whole_tensors(whole).items():
        rows = np.concatenate([part.rows_of(tensor) for part in parts], axis=1)
        assert rows.tobytes() == whole.rows_of(tensor).tobytes()
        assert (np.concatenate([whole_tensors(part)[tensor] for part in parts]) == matrix).all()


def test_whole_tensors_stay_within_the_budget_and_say_so(monkeypatch):
    monkeypatch.setenv("LAYERDIFF_FULL_BYTES", "4KiB")
    kept = [whole_tensors(item) for item in passes_of(SAMPLES / "sglang/target")]
    assert sum(matrix.nbytes for each in kept for matrix in each.values()) == 4096
    assert "not kept whole" in events_of(SAMPLES / "sglang/target", "unseen")[0].reason


def test_progress_rises_to_1():
    seen = []
    frames_of(SAMPLES / "msprobe-tensor/target", seen.append)
    assert seen == sorted(seen) and len(set(seen)) > 10 and seen[-1] == 1


def test_msprobe_nests_alike_with_and_without_construct(copy_of):
    folder = copy_of("msprobe-statistics")
    told = parents_of(passes_of(folder)[0])
    for path in folder.rglob("construct.json"):
        path.unlink()
    assert parents_of(passes_of(folder)[0]) == told
    assert told["model.layers.0.mlp.up_proj"] == "model.layers.0.mlp"


def test_msprobe_operators_backward_calls_and_saved_values():
    (item,) = passes_of(SAMPLES / "msprobe-mix/target")
    calls = {call.module: call for call in item.layout.calls}
    assert parents_of(item)["1.fc:linear"] == "1.fc"
    assert [slot for slot, _ in calls["1.fc:linear"].inputs] == ["0"]  # not its weights
    assert calls["1.fc:backward"].kind == "backward"
    (item,) = passes_of(SAMPLES / "msprobe-debug")
    assert [call.module for call in item.layout.calls] == ["y", "y.grad"]


@pytest.mark.parametrize("part", ["step1", "step1/rank0"])
def test_one_step_or_rank_of_msprobe_imports(part):
    assert [item.step for item in passes_of(SAMPLES / "msprobe-tensor/target" / part)] == [1]


def test_parameters_become_weights():
    (model,) = events_of(SAMPLES / "msprobe-tensor/target", "model")
    assert model.weights["model.norm.weight"].norm == pytest.approx(32**0.5)


def test_statistics_say_what_they_cannot_measure_and_need_no_torch():
    reasons = [event.reason for event in events_of(SAMPLES / "msprobe-statistics/target", "unseen")]
    assert any("lower bounds" in reason for reason in reasons)
    script = f"""
import sys; sys.modules["torch"] = None
from layerdiff.arrays.importers import import_frames
from layerdiff_core.format.frame import RunInfo
run = RunInfo(id="0" * 32, name="a", started_at=1)
print(len(list(import_frames({str(SAMPLES / "msprobe-statistics/target")!r}, run))))
list(import_frames({str(SAMPLES / "sglang/target")!r}, run))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3\n"
    assert "pip install torch" in done.stderr


@pytest.mark.parametrize(
    ("numbers", "count"),
    [
        ('"Max": NaN, "Min": NaN, "Mean": NaN, "Norm": NaN', "nan"),
        ('"Max": Infinity, "Min": -1, "Mean": Infinity, "Norm": Infinity', "posinf"),
        ('"Max": 0, "Min": "-inf", "Mean": null, "Norm": null', "neginf"),
        ('"Max": 0, "Min": -3.4028e38, "Mean": -Infinity, "Norm": Infinity', "masked"),
    ],
)
def test_special_statistics_are_counted(tmp_path, numbers, count):
    tensor = f'{{"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2, 3], {numbers}}}'
    text = f'{{"data": {{"Module.fc.Linear.forward.0": {{"output": [{tensor}]}}}}}}'
    (tmp_path / "dump.json").write_text("\ufeff" + text, encoding="utf-8")
    (row,) = passes_of(tmp_path)[0].rows
    assert row[count] == 1
    assert np.isfinite([row["norm"], row["min"], row["max"], *row["buckets"]]).all()


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize(
    ("sample", "pattern"),
    [
        ("sglang", "step=1*lm_head*"),
        ("sglang", "step=1*=16___name=input_ids*"),
        ("sglang-old", "*=2___*model.norm*"),
        ("msprobe-tensor", "step1/*/*/Module.lm_head*output*"),
        ("msprobe-statistics", "step1/*/dump.json"),
        ("msprobe-statistics", "step1/*/construct.json"),
    ],
)
def test_a_torn_file_is_named(copy_of, sample, pattern, keep):
    folder = copy_of(sample)
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(DumpError) as raised:
        frames_of(folder)
    assert path.name in str(raised.value)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_s_code_never_runs(tmp_path):
    folder = write_sglang(tmp_path / "dump", [("x", Touch(tmp_path / "ran"))])
    with pytest.raises(DumpError, match=r"name=x\.pt.*Python object"):
        frames_of(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_paths_do_not_leave_the_dump(tmp_path, way):
    outside, rank = tmp_path / "outside.pt", tmp_path / "dump/step0/rank0"
    (rank / "dump_tensor_data").mkdir(parents=True)
    torch.save(torch.ones(2), outside)
    (rank / "dump_tensor_data/link.pt").symlink_to(outside)
    name = {"relative": "../../../../outside.pt", "absolute": str(outside), "link": "link.pt"}[way]
    tensor = {"type": "torch.Tensor", "shape": [2], "data_name": name}
    (rank / "dump.json").write_text(json.dumps({"data": {"x.0.debug": tensor}}))
    with pytest.raises(DumpError, match="outside the dump"):
        frames_of(tmp_path / "dump")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], 'no "data"'),
        ({}, "no tensors"),
        ({"Module.fc.Linear.forward.0": 3}, "Module.fc.Linear.forward.0"),
        ({"x": {"type": "torch.Tensor", "shape": "big", "Max": 1, "Min": 0}}, "entry 'x'"),
        ({"x": {"type": "torch.Tensor", "shape": [1], "data_name": "gone.pt"}}, "gone.pt"),
    ],
)
def test_a_wrong_index_names_the_cause(tmp_path, data, message):
    (tmp_path / "dump.json").write_text(json.dumps({"data": data}))
    with pytest.raises(DumpError, match=message):
        frames_of(tmp_path)


def test_a_folder_that_is_no_dump_says_what_to_give(tmp_path):
    with pytest.raises(DumpError, match="'baseline', 'target'"):
        frames_of(SAMPLES / "sglang")
    with pytest.raises(DumpError, match="Expected SGLang"):
        frames_of(tmp_path)
    with pytest.raises(DumpError, match="not a folder"):
        frames_of(tmp_path / "missing")
