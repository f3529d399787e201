"""The walk in C records exactly what the walk in Python does."""

import gc
import weakref

import pytest
import torch
from torch import nn

from layerdiff import dumper
from layerdiff.capture.hooks import recording
from layerdiff.capture.state.threads import thread
from layerdiff.capture.trace import native_tape, tape
from tests.support.recorded import record  # noqa: F401

pytestmark = pytest.mark.usefixtures("extension")


class Returns(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, attention_mask=None, *rest, **named):
        return self.function(x)


def change_one_row(x):
    x[0, 1, 2] += 1  # not the last row, by which repeats are looked up
    return x


def fail(x):
    raise KeyError("the host's own")


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 128)
        results = [
            lambda x: x,
            change_one_row,
            lambda x: (x + 1, None),
            lambda x: (x.sum(), x * 2),
            lambda x: (None, x, 3, "text"),
            lambda x: ((x, x * 3), [x], {"y": x}),
            lambda x: tuple(x + n for n in range(11)),
            lambda x: (x[:0], x, x[:0], x),
            lambda x: (x.bfloat16(), x.bfloat16().float(), x.double(), x.long(), x > 0),
            lambda x: (x.view(2, 20, 4, 32).transpose(1, 2), torch._neg_view(x), x.to_sparse()),
            lambda x: (x / 0, x / 0, x * torch.nan, -(x * torch.nan), x.flip(0), x.flip(1)),
            lambda x: [x[..., :n] for n in range(1, 3)],
            lambda x: (),
            lambda x: None,
            lambda x: self.linear.bias,
        ]
        self.parts = nn.ModuleList(map(Returns, results))
        self.failing = Returns(fail)

    def forward(self, x):
        x = self.linear(x)
        for part in self.parts:
            part(x, x, (x, None), 4, self.linear.bias, pair=(x, x * 2), cache=x, scale=0.5)
        for width in [*range(1, 40), 1]:  # more shapes than C remembers
            self.parts[0](x[..., :width])
        with dumper.ctx(phase="late"), pytest.raises(KeyError):
            self.failing(x)
        dumper.dump("bare", x, head=1)
        return x


@pytest.mark.parametrize("chunk_rows", [tape.CHUNK_ROWS, 300], ids=["at once", "in chunks"])
def test_both_walks_record_the_same_passes(record, monkeypatch, chunk_rows):  # noqa: F811
    monkeypatch.setattr(tape, "CHUNK_ROWS", chunk_rows)
    model, x, kinds = Awkward(), torch.randn(2, 20, 128), []
    model.register_forward_hook(lambda *_: kinds.append(type(thread.tape)))
    in_c = record(lambda: (model(x), model(x + 1)), model)
    monkeypatch.setattr(recording, "new_tape", tape.Tape)
    in_python = record(lambda: (model(x), model(x + 1)), model)

    assert kinds == [native_tape.NativeTape] * 2 + [tape.Tape] * 2
    assert len(in_c.passes) == 2
    for found, expected in zip(in_c.passes, in_python.passes, strict=True):
        assert found.layout.calls == expected.layout.calls
        assert found.layout.tensors == expected.layout.tensors
        assert found.rows.tobytes() == expected.rows.tobytes()
    lost = [sum(loss.tensors for loss in run.events("loss")) for run in (in_c, in_python)]
    assert lost == [2, 2]  # the sparse tensors


def test_repeats_are_found_alike_without_the_native_kernel(record):  # noqa: F811
    model = nn.Sequential(nn.Linear(64, 2000), Returns(change_one_row), nn.Identity(), nn.ReLU())
    x = torch.randn(2, 20, 64)
    (expected,) = record(lambda: model(x), model).passes
    (found,) = record(lambda: model(x), model, KERNEL="torch").passes
    assert len(found.layout.tensors) == 4
    assert found.layout.calls == expected.layout.calls
    assert (found.rows["hash"] == expected.rows["hash"]).all()


def test_the_walk_keeps_nothing_alive(record):  # noqa: F811
    model, seen = Awkward(), []
    model.linear.register_forward_hook(
        lambda module, args, output: seen.extend(map(weakref.ref, (output, thread.tape)))
    )
    record(lambda: model(torch.randn(2, 20, 128)), model)
    gc.collect()
    assert [reference() for reference in seen] == [None, None]
