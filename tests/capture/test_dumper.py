import asyncio
import threading

import numpy as np
import pytest
import torch
from torch import nn

from layerdiff import dumper
from layerdiff.capture.state.context import laid_over
from layerdiff.capture.stream import writer
from layerdiff_core.config import settings
from layerdiff_core.config.context_filter import ContextFilter
from layerdiff_core.config.globs import RuleError
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.naming import anonymous_names
from tests.support.matching import ids
from tests.support.recorded import reset_agent

X = torch.arange(12.0).reshape(3, 4)


def dumps(run):
    return [
        (item.step, call.module, laid_over(item.context, call.context))
        for item, call in run.calls()
        if call.kind == "dump"
    ]


def test_disabled_it_computes_and_creates_nothing():
    reset_agent()
    dumper.dump("x", lambda: pytest.fail("the value was computed"))
    dumper.flush()
    assert not settings.store_dir().exists()


def test_steps_count_on_while_muted(record):
    def work():
        for enabled in (True, False, True):
            dumper.override_enable(enabled)
            dumper.on_forward_pass_start()
            dumper.dump("x", lambda: X)

    run = record(work)
    assert [step for step, _, _ in dumps(run)] == [0, 2]
    assert run.passes[1].tokens["name"].tolist() == anonymous_names(3, "dump", 2, 3)
    assert run.passes[1].rows["max"].tolist() == [3, 7, 11]


def test_context_merges_removes_and_restores(record):
    @dumper.ctx(phase="decorated")
    def decorated():
        dumper.dump("b", X, layer=9)

    @dumper.ctx(phase="generator")
    def generator():
        yield dumper.dump("c", X)

    def work():
        dumper.set_ctx(layer=np.int64(3), phase="outer")
        with dumper.ctx(phase="inner"):
            decorated()
            dumper.dump("a", X)
            dumper.set_ctx(layer=None, host=None)
        for _ in generator():
            dumper.dump("d", X)

    run = record(work, CTX="host=h1")
    assert [(name, tags) for _, name, tags in dumps(run)] == [
        ("b", {"host": "h1", "layer": 9, "phase": "decorated"}),
        ("a", {"host": "h1", "layer": 3, "phase": "inner"}),
        ("c", {"phase": "generator"}),
        ("d", {"phase": "outer"}),
    ]
    assert run.passes[0].context == {"host": "h1"}
    assert run.calls("a")[0][1].context == (("layer", 3), ("phase", "inner"))


def test_context_is_kept_apart_for_threads_and_tasks(record):
    barrier, shared = threading.Barrier(4), dumper.ctx(kind="task")

    def on_thread(number):
        dumper.set_ctx(number=number)
        barrier.wait()
        dumper.dump(f"{number}", X)

    @shared
    async def in_task(number):
        dumper.set_ctx(number=number)
        await asyncio.sleep(0)
        dumper.dump(f"{number}", X)

    async def tasks():
        await asyncio.gather(*map(in_task, range(4, 8)))

    def work():
        threads = [threading.Thread(target=on_thread, args=(n,)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        asyncio.run(tasks())

    found = sorted((int(name), tags["number"]) for _, name, tags in dumps(record(work)))
    assert found == [(number, number) for number in range(8)]


def test_a_dump_inside_a_pass_is_a_child_with_the_passs_tokens(record, llama):
    def hook(module, args):
        dumper.set_ctx(layer_id=1)
        dumper.dump("doubled", args[0] * 2, head=2)

    def work():
        for _ in range(2):
            dumper.step()
            llama(ids(7))
        llama(ids(7))

    llama.model.layers[1].mlp.register_forward_pre_hook(hook)
    run = record(work, llama)
    assert dumps(run) == [(step, "doubled", {"head": 2, "layer_id": 1}) for step in range(3)]
    item, call = run.calls("doubled")[0]
    assert item.layout.calls[call.parent].module == "model.layers.1.mlp"
    assert run.rows("doubled").keys() == run.rows("lm_head").keys()


def test_values_of_every_kind(record, capsys):
    values = {"number": 2.5, "list": [1, 2], "array": np.ones((2, 3)), "text": "a", "none": None}
    run = record(lambda: [dumper.dump_dict("v", values), dumper.dump("bad", lambda: 1 / 0)])
    highest = {
        call.module: [item.rows_of(index)["max"].max() for _, index in call.outputs]
        for item, call in run.calls()
    }
    assert highest == {
        "v.number": [2.5],
        "v.list": [2],
        "v.array": [1],
        "v.text": [97],
        "v.none": [],
    }
    assert "'bad' is not recorded: ZeroDivisionError" in capsys.readouterr().err


def test_weights_and_gradients(record):
    model = nn.Linear(4, 2)

    def work():
        hidden = X @ model.weight.T
        dumper.dump_grad("hidden", hidden, layer=1)
        (hidden * 3).sum().backward()
        dumper.dump_model(model, "net")

    run = record(work)
    names = [name for _, name, _ in dumps(run)]
    assert names == ["hidden.grad", "net.weight", "net.weight.grad", "net.bias"]
    assert [rows[0]["max"] for rows in run.rows("hidden.grad").values()] == [3, 3, 3]


def test_a_filter_chooses_by_context_and_the_console_shows_what_is_left(record, capsys):
    def work():
        for layer in range(4):
            dumper.dump("x", X, layer=layer)
        dumper.dump("y", lambda: pytest.fail("the value was computed"), layer=1)

    run = record(work, FILTER="layer % 2 == 1 and name != 'y'", CONSOLE="on")
    assert [tags["layer"] for _, _, tags in dumps(run)] == [1, 3]
    assert "x layer=3 shape=[3, 4] dtype=float32 min=0 max=11 mean=5.5" in capsys.readouterr().err


def test_a_filter_applies_to_modules_too(record, llama):
    def work():
        for request in "ab":
            with dumper.ctx(request=request):
                llama(ids(3))

    (item,) = record(work, llama, FILTER="request == 'b' and glob(name, '*.mlp')").passes
    assert (item.context, len(item.layout.calls)) == ({"request": "b"}, 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 <= layer < 4", True),
        ("layer in (1, -3) or not phase", False),
        ("\"phase == 'decode'\"", True),
        ("missing > 3", False),
        ("missing is none and flag == true", True),
        ("phase % 3 or layer % 0", False),
    ],
)
def test_filter_expressions(text, expected):
    values = {"layer": 3, "phase": "decode", "flag": True}
    assert ContextFilter.parse(text).matches(values) is expected


@pytest.mark.parametrize(
    "text", ["__import__('os')", "phase.upper()", "layer = 3", "9**9**9", "not " * 100 + "x", "\0"]
)
def test_a_filter_is_never_executed(text):
    with pytest.raises(RuleError):
        ContextFilter.parse(text)


def test_dumps_of_one_step_share_a_pass_and_keep_their_own_values(record):
    def work():
        with writer.current()._working:  # so that no write comes between them
            for number in range(4):
                dumper.dump(f"x{number}", (X + number, X + number))

    run = record(work, FULL="x2")
    (item,) = run.passes
    for number, call in enumerate(item.layout.calls):
        assert [item.rows_of(index)["min"].min() for _, index in call.outputs] == [number] * 2
    assert [values[0, 0] for values in whole_tensors(item).values()] == [2]
