"""Models under torch.compile, recorded by the variable alone."""

import json
import subprocess
import sys

import pytest

from tests.engines.serving import HERE, compare, environment, passes_of

pytestmark = pytest.mark.slow

TOKENS = 24
FUSED = ("inductor", "bfloat16", "fused_with_its_neighbours")


def run_cases(store, *cases, **variables):
    done = subprocess.run(
        [sys.executable, HERE / "compiling.py", *cases],
        env=environment(store, "", **variables),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    facts = {
        case: row for line in done.stdout.splitlines() for case, row in json.loads(line).items()
    }
    return facts, done.stderr


@pytest.fixture(scope="module")
def recorded(store):
    return run_cases(store)


@pytest.fixture(scope="module")
def untouched(store):
    cases = [*FUSED, "graph_break"]
    return run_cases(store, *cases, RUN_PREFIX="untouched-", LAYERDIFF_COMPILED="0")


def calls(store, run):
    """Each pass's calls, with their nesting and the slots that they filled."""
    return [
        [(c.module, c.parent, [slot for slot, _ in c.inputs + c.outputs]) for c in p.layout.calls]
        for p in passes_of(store, run)
    ]


@pytest.mark.parametrize(
    ("case", "baseline"),
    [
        ("every_module", "eager"),
        ("graph_break", "eager"),
        ("inside_function", "eager"),
        ("layer_by_layer", "eager_deep"),
    ],
)
def test_the_same_calls_are_recorded_as_in_eager_mode(store, recorded, case, baseline):
    assert calls(store, case) == calls(store, baseline)
    report = compare(store, baseline, case)
    assert report.verdict == ("within_noise" if case == "every_module" else "identical")
    assert (report.coverage.tokens_compared, report.coverage.unseen) == (TOKENS, [])


def test_a_fault_under_inductor_is_blamed(store, recorded):
    culprits = compare(store, "eager", "inductor_fault").culprits
    assert [culprit.module for culprit in culprits] == ["model.layers.1.mlp.down_proj"]


def test_decode_steps_follow_the_cache(store, recorded):
    report = compare(store, "eager", "with_cache")
    assert (report.verdict, report.coverage.tokens_compared) == ("within_noise", TOKENS)


def test_recording_adds_no_graph_and_no_break(recorded, untouched):
    facts, _ = recorded
    for case in ("inductor", "layer_by_layer", "inside_function", "training", "dumping"):
        assert (facts[case]["graphs"], facts[case]["breaks"]) == (1, 0)
    assert facts["graph_break"] == untouched[0]["graph_break"]


def test_dumps_and_their_context_are_recorded_in_the_graph(store, recorded):
    [only] = passes_of(store, "dumping")
    dumps = [dict(call.context) for call in only.layout.calls if call.module == "doubled"]
    assert dumps == [{"layer_id": 0, "part": "mlp"}, {"layer_id": 1, "part": "mlp"}]


def test_outputs_keep_their_bits(recorded, untouched):
    facts, stderr = recorded
    for case in FUSED:
        assert facts[case]["output"] == untouched[0][case]["output"]
    assert facts["layer_by_layer"]["output"] == facts["eager_deep"]["output"]
    assert stderr.count("can change rounding") == 1  # in the case that asks for every module


def test_by_default_the_linear_layers_are_compared(store, recorded):
    for case in ("inductor", "bfloat16"):
        report = compare(store, "eager", case)
        assert (report.verdict, report.coverage.unseen) == ("within_noise", [])
        assert sum(layer.module.endswith("_proj") for layer in report.layers) == 14


def test_layers_left_alone_are_reported_as_unseen(store, recorded, untouched):
    assert "Unset LAYERDIFF_COMPILED" in untouched[1]
    report = compare(store, "eager", "untouched-inductor")
    assert report.culprits == []
    assert any("LAYERDIFF_COMPILED" in line for line in report.coverage.unseen)


def test_a_cache_that_cannot_be_followed_is_never_guessed(store, recorded):
    assert "Compile the model itself" in recorded[1]
    report = compare(store, "eager", "inside_function_with_cache")
    assert (report.culprits, report.coverage.tokens_compared) == ([], TOKENS - 2)
    assert report.coverage.tokens_candidate_only == 0
    assert report.coverage.unseen
