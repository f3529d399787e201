import base64
import csv
import json
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from layerdiff import PrecisionDebugger
from layerdiff.debugger import module_dump, module_dump_end
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.whole import whole_tensors
from tests.support import tiny_models
from tests.support.forked import compare
from tests.support.tensors import assert_same_tensors
from tests.support.torch_settings import setting

IDS = tiny_models.ids(12)
DOWN = "model.layers.1.mlp.down_proj"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(40, 40), nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.act(self.fc(x))


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()), torch.randn(2, 3, 40)


@pytest.fixture
def config(tmp_path):
    def write(task="statistics", level="L0", common=(), **section):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"task": task, "level": level, task: section, **dict(common)}))
        return path

    return write


def infer(model, x, *arguments, steps=1, **options):
    def work():
        debugger = PrecisionDebugger(*arguments, **options)
        for _ in range(steps):
            debugger.start(model)
            with torch.no_grad():
                model(x)
            debugger.stop()
            debugger.step()

    return work


def train(model, *arguments, steps=1, **options):
    def work():
        debugger = PrecisionDebugger(*arguments, **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        batch = torch.cat([IDS, IDS.flip(1).index_fill(1, torch.tensor([0]), IDS[0, 0])])
        for _ in range(steps):
            debugger.start(model)
            model(batch, labels=batch).loss.backward()
            debugger.stop()
            optimizer.step()
            optimizer.zero_grad()
            debugger.step()

    return work


def faulty_llama():
    model = tiny_models.llama()
    model.get_submodule(DOWN).weight.data *= 1.5
    return model


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_each_level_finds_a_fault_and_passes_healthy_rounding(record, level):
    model = tiny_models.llama()
    baseline, again, narrow, faulty = (
        record(infer(each, IDS, level=level))
        for each in (model, model, tiny_models.cast(model, torch.bfloat16), faulty_llama())
    )
    assert bool(baseline.names("operator")) == (level != "L0")
    assert (DOWN in baseline.names("module")) == (level != "L1")
    assert compare(baseline, again).verdict == "identical"
    assert compare(baseline, narrow).verdict == "within_noise"
    assert [culprit.module for culprit in compare(baseline, faulty).culprits] == [DOWN]


def test_operators_are_named_by_their_module_and_views_are_left_out(record):
    def work():
        model, x = blocks()
        model[1].forward = lambda x: x.view(6, 40).T.softmax(0).mul_(2)
        infer(model, x, level="L1")()

    names = ["0.fc:linear", "0.act:relu", "0:add", "1:softmax", "1:mul_"]
    assert record(work).names("operator") == names


def test_an_operator_s_inputs_are_read_before_it_overwrites_them(record):
    (item,) = record(infer(*blocks(), level="L1")).passes
    relu = next(call for call in item.layout.calls if call.cls == "relu")
    assert item.rows_of(relu.inputs[0][1])["min"].max() < 0
    assert item.rows_of(relu.outputs[0][1])["min"].min() == 0


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_results_and_gradients_are_bit_identical(record, level):
    def work():
        model = tiny_models.llama()

        def results():
            model.zero_grad()
            output = model(IDS, labels=IDS)
            output.loss.backward()
            return [output.logits, *(each.grad for each in model.parameters())]

        plain = results()
        debugger = PrecisionDebugger(task="tensor", level=level)
        debugger.start(model)
        recorded = results()
        debugger.close()
        assert_same_tensors(plain, recorded)
        assert not torch._C._len_torch_function_stack()
        assert not nn.modules.module._global_forward_hooks
        results()

    run = record(work)
    assert len(run.passes) == 2 and run.names("backward") and not run.events("loss")


def test_only_what_lies_in_chosen_steps_and_between_start_and_stop_is_recorded(record):
    model, x = blocks()

    def work():
        PrecisionDebugger(step=[1, "3-4"])
        for _ in range(6):
            PrecisionDebugger.start(model)
            model(x)
            PrecisionDebugger.stop()
            model(x)
            PrecisionDebugger.step()

    assert [item.step for item in record(work).passes] == [1, 3, 4]


def test_set_init_step(record):
    model, x = blocks()

    def work():
        PrecisionDebugger(step=[100]).set_init_step(100)
        PrecisionDebugger.start(model)
        model(x)

    assert [item.step for item in record(work).passes] == [100]


def test_ranks_and_dump_enable(record, config):
    assert record(infer(*blocks(), rank=[1]), RANK="0", WORLD_SIZE="2") is None
    assert record(infer(*blocks(), rank=[1]), RANK="1", WORLD_SIZE="2").passes
    assert record(infer(*blocks(), config(common={"dump_enable": False}))) is None


def test_a_token_range_counts_passes_and_keeps_their_names(record):
    model = tiny_models.llama()

    def generate(token_range):
        PrecisionDebugger().start(model, token_range)
        model.generate(IDS, max_new_tokens=6, do_sample=False)

    part, whole = record(lambda: generate([2, 3])), record(lambda: generate(None))
    assert [item.tokens["position"].tolist() for item in part.passes] == [[13], [14]]
    assert compare(whole, part).coverage.tokens_compared == 2


def test_with_no_model_it_records_every_model_and_bare_operators(record):
    def work():
        model, x = blocks()
        PrecisionDebugger(level="mix").start()
        model(x).tanh()
        PrecisionDebugger.stop()
        model(x).exp()

    run = record(work)
    assert run.names("module").count("1.fc") == 1
    assert run.names("operator")[-2:] == ["1:add", ":tanh"]


@pytest.mark.parametrize(
    ("level", "section", "modules", "operators"),
    [
        ("L0", {"list": ["linear"]}, ["0.fc", "1.fc"], []),
        ("L0", {"list": ["Module.1.Block.forward.0"]}, ["1"], []),
        ("L0", {"scope": ["0.act", "1.fc"]}, ["0.act", "1", "1.fc"], []),
        ("L1", {"list": ["relu"]}, [""], ["0.act:relu", "1.act:relu"]),
        ("L1", {"list": ["Functional.linear.1.forward"]}, [""], ["1.fc:linear"]),
        (
            "L1",
            {"scope": ["Tensor.__add__.0.forward", "Functional.linear.1.forward"]},
            [""],
            ["0:add", "1.fc:linear"],
        ),
        (
            "mix",
            {"list": ["Module.0.Block.forward.0"]},
            ["0"],
            ["0.fc:linear", "0.act:relu", "0:add"],
        ),
    ],
)
def test_list_and_scope(record, config, level, section, modules, operators):
    run = record(infer(*blocks(), config(level=level, **section)))
    assert (run.names("module"), run.names("operator")) == (modules, operators)


def test_a_name_that_chooses_nothing_warns(record, config, capfd):
    record(infer(*blocks(), config(list=["0.fcc"])))
    assert "'0.fcc' in list names no module of the model. Closest: 0.fc." in capfd.readouterr().err


def test_which_tasks_keep_whole_tensors(record, config):
    model, x = blocks()

    def kept(path):
        (item,) = record(infer(model, x, path)).passes
        whole = whole_tensors(item)
        return {c.module: whole[i] for c in item.layout.calls if (i := c.outputs[0][1]) in whole}

    assert not kept(config("statistics"))
    assert kept(config("statistics", tensor_list=["1.fc"])).keys() == {"1.fc", "0"}  # its input
    with setting(torch.set_num_threads, 1, torch.get_num_threads()):  # as in the recorded fork
        expected = model(x).detach().reshape(6, 40).numpy()
    assert (kept(config("tensor"))[""] == expected).all()
    assert not kept(config("overflow_check"))
    model[1].fc.bias.data[3] = float("inf")
    assert np.isinf(kept(config("overflow_check"))["1.fc"][:, 3]).all()


def test_dump_path_names_the_run_unless_the_variable_does(record, tmp_path):
    work = infer(*blocks(), dump_path=tmp_path / "dumps/bench/")
    assert record(work).info.name == "bench"
    assert record(work, LAYERDIFF_RUN="mine").info.name == "mine"


def test_a_second_debugger_begins_another_run(record):
    def work():
        infer(*blocks(), dump_path="first", steps=2)()
        infer(*blocks(), dump_path="second")()

    run = record(work)
    frames = [decode_frame(run.read_frame(key)) for key in run.frame_keys()]
    steps = sorted((frame.run.name, item.step) for frame in frames for item in frame.passes)
    assert steps == [("first", 0), ("first", 1), ("second", 0)]


def test_level_debug_records_saved_values_and_their_gradients_only(record):
    def work():
        model, x = blocks()
        debugger = PrecisionDebugger(task="tensor", level="debug", step=[1])
        for _ in range(2):
            y = model(x)
            debugger.save({"y": y, "scale": 2.0}, "out")
            debugger.save(y, "plain", save_backward=False)
            (3 * y).sum().backward()
            debugger.step()

    run = record(work)
    assert run.names("dump") == ["out", "plain", "out.y.grad"] and not run.names("module")
    last = run.passes[-1]
    assert last.step == 1
    assert (whole_tensors(last)[last.layout.calls[-1].outputs[0][1]] == 3).all()


def test_module_dump_records_one_unit(record):
    def work():
        model, x = blocks()
        PrecisionDebugger(level="mix").start(model)
        module_dump(model[0], "first")
        model(x).sum().backward()
        module_dump_end()
        model(x)

    run = record(work)
    first, *_, last = ([call.module for call in item.layout.calls] for item in run.passes)
    assert first[:3] == ["", "first", "1"] and last[:3] == ["", "0", "0.fc"]
    assert run.names("backward")[-1] == "first:backward"


def test_a_dataloader_steps_by_itself(record):
    def work():
        model, x = blocks()
        PrecisionDebugger(enable_dataloader=True, step=[0, 2])
        for batch in DataLoader(x.reshape(6, 40), batch_size=2):
            model(batch)

    assert [item.step for item in record(work).passes] == [0, 2]


def test_a_call_s_gradient_is_its_own_share(record):
    model, x = blocks()

    def work():
        PrecisionDebugger(task="tensor").start(model)
        model(x).square().sum().backward()

    item = record(work).passes[-1]
    calls, whole = {call.module: call for call in item.layout.calls}, whole_tensors(item)
    branch = calls["1.fc:backward"]
    assert item.layout.calls[branch.parent].module == "1:backward"
    entering, leaving = whole[branch.inputs[0][1]], whole[branch.outputs[0][1]]
    np.testing.assert_allclose(leaving, entering @ model[1].fc.weight.detach().numpy(), atol=1e-5)
    block = calls["1:backward"]
    np.testing.assert_allclose(
        whole[block.outputs[0][1]], whole[block.inputs[0][1]] + leaving, atol=1e-5
    )


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_a_fault_in_a_backward_pass_is_found(record, level):
    model = tiny_models.llama()
    baseline = record(train(model, level=level))
    narrow = record(train(tiny_models.cast(model, torch.bfloat16), level=level))
    model.get_submodule(DOWN).register_full_backward_hook(lambda _, given, __: (given[0] * 1.5,))
    report = compare(baseline, record(train(model, level=level)))
    assert [culprit.module for culprit in report.culprits] == [f"{DOWN}:backward"]
    assert compare(baseline, narrow).verdict == "within_noise"


def test_training_on_one_batch_again_and_again_is_no_fault(record):
    first, second = (record(train(tiny_models.llama(), steps=3)) for _ in range(2))
    assert compare(first, second).verdict == "identical"


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_are_recorded_once(record, reentrant):
    model = tiny_models.llama().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run = record(train(model, level="mix"))
    assert run.names("module").count(DOWN) == run.names("backward").count("lm_head:backward") == 1


def test_data_mode_chooses_a_direction(record, config):
    model = tiny_models.llama()
    assert not record(train(model, config(data_mode=["forward"]))).names("backward")
    run = record(train(model, config(data_mode=["backward"])))
    assert f"{DOWN}:backward" in run.names("backward") and DOWN not in run.names("module")


def test_threads_share_the_debugger_and_a_raising_model_leaves_nothing_behind(record):
    def work():
        model, x = blocks()
        PrecisionDebugger(level="mix").start(model)
        threads = [threading.Thread(target=model, args=(x,)) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(2, 3))
        assert not torch._C._len_torch_function_stack()

    assert record(work).names("operator").count("1.fc:linear") == 4


def test_the_gradient_monitor(record, config):
    model, x = blocks()

    def work():
        path = config("grad_probe", common={"step": [0, 2]}, param_list=["1.fc"], bounds=[0, 1])
        PrecisionDebugger(path).monitor(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()

    run = record(work)
    events = run.events("gradient")
    assert not run.passes
    assert [(event.parameter, event.step) for event in events] == [
        (name, step) for step in (0, 2) for name in ("1.fc.weight", "1.fc.bias")
    ]
    model(x).square().sum().backward()
    grad, first = model[1].fc.weight.grad.reshape(-1).numpy(), events[0]
    expected = grad.min(), grad.max(), np.linalg.norm(grad)
    assert (first.min, first.max, first.norm) == pytest.approx(expected, rel=1e-5)
    shares = (grad <= 0).mean(), ((grad > 0) & (grad <= 1)).mean(), (grad > 1).mean()
    assert first.shares == pytest.approx(shares)
    signs = np.unpackbits(np.frombuffer(base64.b64decode(first.signs), np.uint8))
    assert (signs[: first.sign_count] == (grad > 0)).all()


class Drifting(nn.Module):
    """It gives another answer on each call."""

    calls = iter(range(1, 1000))

    def forward(self, x):
        return x * next(Drifting.calls)


@pytest.mark.parametrize("gives_model", [True, False])
def test_free_benchmark_finds_an_unstable_module(record, config, tmp_path, gives_model):
    model, x = blocks()
    model[1].act = Drifting()
    path = config("free_benchmark", common={"dump_path": str(tmp_path)}, pert_mode="no_change")

    def work():
        PrecisionDebugger(path)
        for _ in range(2):
            PrecisionDebugger.start(model if gives_model else None)
            model(x)
            PrecisionDebugger.step()

    events = record(work).events("check")
    assert {event.module for event in events if event.status == "failed"} == {"1.act"}
    line = next(csv.DictReader((tmp_path / "free_benchmark.csv").read_text().splitlines()))
    assert (line["api_name"], line["pert_mode"]) == ("1.act", "no_change")


def test_free_benchmark_of_chosen_operators(record, config):
    path = config("free_benchmark", "L1", list=["Torch.relu", "1"], pert_mode="bit_noise")
    events = record(infer(*blocks(), path)).events("check")
    assert [(e.module, "relu" in e.op, e.status) for e in events] == [("1.act", True, "passed")]


@pytest.mark.slow
def test_a_compiled_model_runs_as_before(record, capfd):
    def work():
        model, x = blocks()
        expected, compiled = model(x), torch.compile(model, backend="eager")
        PrecisionDebugger(level="mix").start(compiled)
        warnings.simplefilter("error", UserWarning)
        assert torch.equal(compiled(x), expected)

    assert "1.fc" in record(work).names("module")
    assert "operators of a compiled model" in capfd.readouterr().err


def test_misuse_names_the_fix(record):
    def work():
        PrecisionDebugger.save(torch.ones(1), "with no debugger")
        with pytest.raises(LayerdiffError, match="Create one"):
            PrecisionDebugger.start()
        with pytest.raises(TypeError, match="not a str"):
            PrecisionDebugger().start("model")
        with pytest.raises(LayerdiffError, match=r"such as \[0, 3\]"):
            PrecisionDebugger.start(token_range=[3, 1])

    assert record(work) is None


def test_a_list_gives_no_warning_of_rules_that_nobody_wrote(record, config, capfd):
    def work():
        model, inputs = blocks()
        PrecisionDebugger(config(list=["fc"])).start(model)
        model(inputs)

    assert record(work).names("module") == ["0.fc", "1.fc"]
    assert "matches no module" not in capfd.readouterr().err
