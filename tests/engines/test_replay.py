"""`layerdiff replay` on real continuous batching, where one weight was changed after loading."""

import sys

import pytest

from layerdiff.tools.replay.plan import chunks_of
from layerdiff_cli import main
from tests.engines.serving import HERE, compare, passes_of, positions_by_request, replay, run_to_end

pytestmark = pytest.mark.slow
FED = [40 + 2, 3 + 2, 35 + 2]


@pytest.fixture(scope="module")
def batched(store):
    run_to_end(
        [sys.executable, HERE / "batching.py", store.parent / "checkpoint"], store, "batched"
    )
    return "batched"


def test_only_requests_are_recorded(store, batched):
    fed = positions_by_request(passes_of(store, batched))
    assert [steps[-1][-1] + 1 for _, steps in sorted(fed.items())] == FED


def test_a_chunks_first_token_gets_no_other_rows_log_probability(store, batched):
    def logprobs(run):
        scored = (each for each in passes_of(store, run) if len(each.logprobs))
        pairs = (zip(p.tokens["name"].tolist(), p.logprobs.tolist(), strict=True) for p in scored)
        return {name: value for each in pairs for name, value in each if value == value}

    starts = {steps[1][0] for steps in positions_by_request(passes_of(store, batched)).values()}
    assert starts - {40, 3, 35}, "no prompt came in chunks"
    assert len(logprobs(batched)) == 2 * len(FED)  # the decoded tokens alone


def test_replay_feeds_whole_sequences_and_finds_the_fault(store, batched):
    baseline = replay(store, batched)
    replayed = [chunk for each in passes_of(store, baseline) for chunk in chunks_of("", each)]
    assert sorted((chunk.position, len(chunk.ids)) for chunk in replayed) == [
        (0, length) for length in sorted(FED)
    ]
    report = compare(store, baseline, batched)
    assert [culprit.module for culprit in report.culprits] == ["model.layers.1.mlp.up_proj"]
    assert report.coverage.tokens_candidate_only == report.coverage.tokens_baseline_only == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bached"], 'Closest: "batched"'),
        (["batched", "--name", "batched"], "would hide the run"),
        (["batched", "--root", "Other"], "Choose with --root, from: LlamaForCausalLM"),
    ],
)
def test_mistakes_name_their_fix(store, batched, arguments, message, monkeypatch, capsys):
    monkeypatch.setenv("LAYERDIFF_DIR", str(store))
    assert main(["replay", *arguments]) == 2
    assert message in capsys.readouterr().err
