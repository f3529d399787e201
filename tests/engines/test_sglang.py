"""Real SGLang against Hugging Face. SGLANG_VENV is an environment that `install-sglang` made."""

import json
import os
from pathlib import Path

import pytest

from tests.engines.serving import HERE, MODEL, compare, passes_of, positions_by_request, run_to_end

pytestmark = [
    pytest.mark.engines,
    pytest.mark.skipif("SGLANG_VENV" not in os.environ, reason="SGLANG_VENV is not set"),
]

CACHED = 40


@pytest.fixture(scope="module")
def traffic(store, zoo_ids):
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(MODEL, "config.json")).parent
    prompts = [zoo_ids, [3575, 282, 505], [*zoo_ids[:CACHED], 30, 31]]
    python = Path(os.environ["SGLANG_VENV"]) / "bin/python"
    run_to_end(
        [python, HERE / "sglang_offline.py", folder, json.dumps(prompts)],
        store,
        "sglang",
        SGLANG_USE_CPU_ENGINE="1",
        SGLANG_HOST_IP="127.0.0.1",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{store.parent}/sglang.group",
    )
    return "sglang"


def test_float32_is_within_noise(store, traffic, zoo_ids):
    report = compare(store, "zoo", traffic)
    assert (report.verdict, report.culprits) == ("within_noise", [])
    assert report.coverage.tokens_compared == len(zoo_ids)
    assert {"qkv_proj", "down_proj"} <= {layer.module.split(".")[-1] for layer in report.layers}
    assert report.output.top1_agreement == 1


def test_requests_keep_their_positions_through_chunks_and_the_cache(store, traffic, zoo_ids):
    fed = positions_by_request(passes_of(store, traffic)).values()
    expected = [range(3 + 3), range(len(zoo_ids) + 3), range(CACHED, CACHED + 2 + 3)]
    positions = sorted([position for step in steps for position in step] for steps in fed)
    assert positions == [list(each) for each in expected]
