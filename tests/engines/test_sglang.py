"""Real SGLang against Hugging Face. SGLANG_VENVS lists what `install-sglang` made."""

import json
import os
from pathlib import Path

import pytest

from layerdiff.engines.patches import SGLANG
from tests.engines.serving import (
    HERE,
    PROMPT,
    WAVES,
    assert_passes,
    compare,
    engine_findings,
    passes_of,
    patch_fault,
    positions_by_request,
    replay,
    run_to_end,
)

VENVS = [Path(path) for path in os.environ.get("SGLANG_VENVS", "").split(os.pathsep) if path]
pytestmark = [pytest.mark.engines, pytest.mark.skipif(not VENVS, reason="SGLANG_VENVS is not set")]

CACHED = 40


@pytest.fixture(scope="module", params=VENVS, ids=lambda venv: venv.name)
def venv(request):
    return request.param


@pytest.fixture(scope="module")
def traffic(venv, store, tiny):
    folder, python = tiny("llama"), venv / "bin/python"
    prompts = [PROMPT, WAVES[0][2], [*PROMPT[:CACHED], 30, 31]]
    run_to_end(
        [python, HERE / "sglang_offline.py", folder, json.dumps(prompts)],
        store,
        venv.name,
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{store.parent}/{venv.name}.group",
    )
    return venv.name


@pytest.mark.parametrize("number", range(len(SGLANG.patches)), ids=lambda n: SGLANG.patches[n].name)
def test_each_patch_fits_the_installed_engine(venv, number):
    assert patch_fault(venv, "SGLANG", number) == ""


def test_the_doctor_knows_the_release(venv, store):
    assert [each["level"] for each in engine_findings(venv, store, "SGLang")] == ["ok"]


def test_float32_is_within_noise(store, traffic):
    report = compare(store, replay(store, traffic), traffic)
    assert_passes(report)
    assert {"qkv_proj", "down_proj"} <= {layer.module.split(".")[-1] for layer in report.layers}
    assert report.output.top1_agreement == 1


def test_requests_keep_their_positions_through_chunks_and_the_cache(store, traffic):
    fed = positions_by_request(passes_of(store, traffic)).values()
    expected = [range(3 + 3), range(len(PROMPT) + 3), range(CACHED, CACHED + 2 + 3)]
    positions = sorted([position for step in steps for position in step] for steps in fed)
    assert positions == [list(each) for each in expected]
