"""Without torch, a recorder keeps what it keeps with torch, under every setting."""

import subprocess
import sys

import numpy as np
import pytest

from layerdiff_core.events import Loss
from layerdiff_core.format.whole import whole_tensors
from layerdiff_core.records import TokenFlag
from tests.capture import dumps_by_setting as dumps
from tests.support.recorded import Recorded, reset_agent


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    command = [sys.executable, dumps.__file__, folder / "numpy"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    dumps.record_cases(folder / "torch")
    reset_agent()
    return folder, done.stderr


def kept(run):
    """Each stored row: its step, dump, slot, tags, token and hash, and whether it is whole."""
    found = set()
    for item, call in run.calls():
        tags = tuple(sorted((item.context | dict(call.context)).items()))
        for slot, tensor in call.outputs:
            axis, hashes = item.layout.tensors[tensor].axis, item.rows_of(tensor)[0]["hash"]
            is_whole = tensor in whole_tensors(item)
            for name, row in zip(item.tokens["name"], item.axes[axis], strict=True):
                if row >= 0:
                    found.add((item.step, call.module, slot, tags, name, hashes[row], is_whole))
    return found


@pytest.mark.parametrize("case", sorted(dumps.CASES.keys() - {"full_bytes", "pass_tokens"}))
def test_both_keep_the_same_rows(both, case):
    bare, full = (Recorded.read(both[0] / side / case) for side in ("numpy", "torch"))
    assert kept(bare) == kept(full)
    assert (kept(bare) == kept(Recorded.read(both[0] / "numpy/plain"))) == (case == "plain")
    assert bool(kept(bare)) == (case != "nothing")
    assert len(bare.events("goodbye")) == 1
    assert bare.events("loss") == full.events("loss") == [Loss(reason="KeyError", raised=1)]


@pytest.mark.parametrize("side", ["numpy", "torch"])
def test_budgets_hold(both, side):
    run = Recorded.read(both[0] / side / "full_bytes")
    assert 0 < sum(m.nbytes for item in run.passes for m in whole_tensors(item).values()) <= 3 << 10
    assert sum(loss.whole_tensors for loss in run.events("loss")) > 0
    prompt = Recorded.read(both[0] / side / "pass_tokens").passes[0]
    assert (prompt.tokens["flags"] & TokenFlag.THINNED == 0).sum() == len(prompt.rows_of(0)[0]) == 4


@pytest.mark.parametrize("side", ["numpy", "torch"])
def test_a_request_is_sampled_with_all_its_steps(both, side):
    passes = [item for item in Recorded.read(both[0] / side / "sample").passes if item.step < 8]
    tokens = {int(t["name"]): t for item in passes for t in item.tokens}
    prompts = {name for name, token in tokens.items() if token["position"] == 7}
    assert prompts == {int(t["previous"]) for t in tokens.values() if t["position"] == 8}
    assert 0 < len(prompts) < 8


@pytest.mark.parametrize("side", ["numpy", "torch"])
def test_a_block_that_raised_is_tagged(both, side):
    last = Recorded.read(both[0] / side / "plain").passes[-1]
    assert (last.context, last.tokens["id"].tolist()) == ({"raised": "KeyError"}, [1, 2, 3])


@pytest.mark.parametrize("side", ["numpy", "torch"])
@pytest.mark.parametrize("case", ["plain", "privacy_key"])
def test_a_key_hides_dumped_text(both, side, case):
    stored = b"".join(item.rows.tobytes() for item in Recorded.read(both[0] / side / case).passes)
    assert (np.float32(list(dumps.SECRET.encode())).tobytes() in stored) == (case == "plain")


@pytest.mark.parametrize(
    "words",
    [
        "dump_model needs torch",
        "dump_grad needs torch",
        "LAYERDIFF_PERTURB needs torch",
        "torch is not installed",
        "cannot thin dumps",
        "step=0 first layer=0 shape=[2, 8, 40]",
    ],
)
def test_it_says_what_it_cannot_do_and_shows_the_console(both, words):
    assert words in both[1]
