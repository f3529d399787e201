import os
import threading

import pytest
import torch
from torch import nn

from layerdiff import Recorder, dumper
from layerdiff_core.config.typed_text import SettingError
from tests.isolation.conftest import fresh_agent  # noqa: F401
from tests.support.recorded import Recorded


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def seen(store, name=None):
    return [(item.step, call.module) for item, call in Recorded.read(store, name).calls()]


@pytest.mark.parametrize("threaded", [False, True])
def test_two_recorders_work_side_by_side_with_no_variable(tmp_path, monkeypatch, threaded):
    monkeypatch.delenv("LAYERDIFF_DIR")
    for name in [name for name in os.environ if name.startswith("LAYERDIFF_")]:
        monkeypatch.delenv(name)
    before, first, second = dict(os.environ), model(), model()
    a = Recorder(dir=tmp_path / "a", run="a", include="0", steps=[0, 2], ctx={"side": "left"})
    b = Recorder(dir=tmp_path / "b", run="b", project="other", include="1")
    with a, b:
        a.attach(first)
        b.attach(second)
        for _ in range(3):
            threads = [threading.Thread(target=m, args=[torch.ones(4)]) for m in (first, second)]
            for thread in threads:
                thread.start() if threaded else thread.run()
            for thread in threads * threaded:
                thread.join()
        a.close()
        first(torch.ones(4))
        b.dump("extra", torch.ones(4))

    assert dict(os.environ) == before
    assert seen(tmp_path / "a") == [(0, "0"), (2, "0")]
    assert seen(tmp_path / "b") == [(0, "1"), (1, "1"), (2, "1"), (2, "extra")]
    left, right = (Recorded.read(tmp_path / name) for name in "ab")
    assert {(f.run.id, f.run.name, f.run.project) for f in right.frames} == {
        (b.run_id, "b", "other")
    }
    assert [item.context for item in left.passes] == [{"side": "left"}] * 2
    assert left.passes[0].root == right.passes[0].root == "Sequential"
    assert len(left.events("goodbye")) == len(right.events("goodbye")) == 1


def test_a_dump_inside_a_pass_goes_to_the_recorder_that_was_asked(tmp_path):
    with Recorder(dir=tmp_path / "a") as a, Recorder(dir=tmp_path / "b") as b:

        class Dumping(nn.Module):
            def forward(self, x):
                dumper.dump("by default", x + 1)
                b.dump("by b", x + 2)
                return x

        a.attach(module := Dumping())
        module(torch.ones(4))
    assert seen(tmp_path / "a") == [(0, ""), (0, "by default")]
    assert seen(tmp_path / "b") == [(0, "by b")]


def test_a_borrowed_model_goes_back_to_its_run(tmp_path):
    dumper.attach(shared := model(), include="0")
    shared(torch.ones(4))
    with Recorder(dir=tmp_path / "inner", include="1").recording(shared):
        shared(torch.ones(4))
        dumper.dump("inside", 1)
    shared(torch.ones(4))
    dumper.close()
    assert seen(tmp_path / "inner") == [(0, "1"), (0, "inside")]
    assert seen(tmp_path / "store") == [(0, "0"), (1, "0")]
    outer = Recorded.read(tmp_path / "store")
    assert {item.root for item in outer.passes} == {"Sequential"}
    assert len(outer.events("goodbye")) == 1


def test_two_recorders_of_one_name_make_two_runs():
    assert Recorder(run="same").run_id != Recorder(run="same").run_id
    assert Recorder(launch_id="job").run_id == Recorder(launch_id="job").run_id


def test_a_bad_keyword_raises_with_the_fix():
    with pytest.raises(TypeError, match="Closest: steps"):
        Recorder(step=3)
    with pytest.raises(TypeError, match="Set LAYERDIFF_SHADOW"):
        Recorder(shadow="*")
    with pytest.raises(SettingError, match="sample='often'"):
        Recorder(sample="often")


@pytest.mark.parametrize(
    "keeps_nothing", [{"steps": "5-"}, {"sample": 1e-9}, {"exclude": "*"}, {"filter": "step > 5"}]
)
@pytest.mark.parametrize("dumps", [False, True])
def test_a_run_exists_though_it_keeps_no_row(tmp_path, keeps_nothing, dumps):
    with Recorder(dir=tmp_path, **keeps_nothing) as recorder:
        recorder.attach(module := nn.Embedding(8, 4))
        assert not Recorded.read(tmp_path).frames
        if dumps:
            with recorder.tokens([[1, 2]]):
                recorder.dump("value", torch.ones(1, 2, 4))
        else:
            module(torch.tensor([[1, 2]]))
    run = Recorded.read(tmp_path)
    assert len(run.events("goodbye")) == len(run.events("environment")) == 1
    assert not any(len(item.rows) for item in run.passes)
