"""Real `transformers serve`, with and without continuous batching."""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.engines.serving import (
    MODEL,
    compare,
    complete,
    passes_of,
    positions_by_request,
    served,
)
from tests.support.requirements import missing

pytestmark = pytest.mark.engines

CHUNK = BLOCK = 32
BATCHING = ["--continuous-batching", "--cb-num-blocks", 64, "--cb-block-size", BLOCK]
BATCHING += ["--cb-max-batch-tokens", CHUNK]


@pytest.fixture(scope="module", params=["plain", "batching"])
def traffic(request, store, zoo_ids):
    from transformers import AutoTokenizer

    if not all(map(importlib.util.find_spec, ["openai", "accelerate"])):
        missing("transformers serve", "Install it with: pip install openai accelerate")
    run, batching = f"transformers-{request.param}", request.param == "batching"
    decode = AutoTokenizer.from_pretrained(MODEL).decode
    command = [Path(sys.executable).parent / "transformers", "serve", MODEL, "--device", "cpu"]
    command += ["--dtype", "float32", *(BATCHING if batching else [])]
    with served(command, store, run) as http, ThreadPoolExecutor() as pool:
        prompts = [decode(zoo_ids), "One, two, three, four,", "A list of rivers:"]
        answers = list(pool.map(lambda prompt: complete(http, MODEL, prompt, 6), prompts))
        answers.append(complete(http, MODEL, decode(zoo_ids[:40]) + " and then", 3))
    return run, answers, batching


def test_it_matches_the_same_model_called_directly(store, traffic, zoo_ids):
    report = compare(store, "zoo", traffic[0])
    assert (report.verdict, report.culprits) == ("within_noise", [])
    assert report.coverage.tokens_compared >= len(zoo_ids)
    assert report.output.top1_agreement == 1


def test_every_request_survives_sigterm_and_nothing_else_is_recorded(store, traffic):
    run, answers, batching = traffic
    passes = passes_of(store, run)
    # If the requests arrive so, spare rows of logits copy a real one, and then none has a name.
    named = [replace(p, tokens=p.tokens[p.tokens["id"] >= 0]) for p in passes]
    fed = positions_by_request(named).values()
    starts = [0, 0, 0, BLOCK if batching else 0]
    expected = [
        list(range(start, answer["usage"]["total_tokens"] - 1))
        for start, answer in zip(starts, answers, strict=True)
    ]
    assert sorted([position for step in steps for position in step] for steps in fed) == sorted(
        expected
    )
    assert (max(len(recorded.requests) for recorded in passes) > 1) == batching


def test_a_cached_prefix_leads_to_the_same_names(store, traffic, zoo_ids):
    zoo = {
        name for recorded in passes_of(store, "zoo") for name in recorded.tokens["name"].tolist()
    }
    at_39 = [p.tokens["name"][p.tokens["position"] == 39] for p in passes_of(store, traffic[0])]
    names = [name for found in at_39 for name in found.tolist()]
    assert len(names) == 2
    assert set(names) <= zoo
