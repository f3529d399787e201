"""The short report fits its lines, and nothing in a report seems to contradict its verdict."""

import re

import pytest

from layerdiff_core import render
from layerdiff_core.models.report import Condition, Finding, GateResult
from tests.render.test_render import AWKWARD, make_report

LINK = "Page: http://127.0.0.1:8470/compare?baseline=aaaaaaaaaaaa&candidate=bbbbbbbbbbbb"
WORDY = " ".join(f"Sentence {n} says one more thing about it, at some length." for n in range(30))


def wordy(verdict):
    report = make_report(verdict=verdict)
    report.summary, report.notes = WORDY, [WORDY, "A short note."]
    report.isolate_command = "layerdiff isolate --baseline-command A --candidate-command B"
    report.findings = [Finding(title="layers.40.mlp", modules=["layers.40.mlp"], explanation=WORDY)]
    if verdict != "regression":
        report.findings, report.isolate_command = [], None
    return report


@pytest.mark.parametrize("width", [80, 100, 120])
@pytest.mark.parametrize(("verdict", "most"), [("within_noise", 8), ("regression", 16)])
def test_it_fits_and_keeps_what_matters(verdict, most, width):
    lines = render.brief(wordy(verdict), link=LINK, width=width).splitlines()
    assert len(lines) <= most and lines[-1] == LINK
    text = " ".join(lines)
    assert text.startswith(verdict.replace("_", " ").upper())
    assert "99.98% of 5,000 positions, mean KL >=0.5" in text
    assert "Not compared: 20 unpaired modules, 2 lost frames." in text
    assert text.count("Sentence") == len(re.findall(r"some\s+length\.", text))  # none is cut
    if verdict == "regression":
        assert lines[lines.index("  layers.40.mlp") + 1].startswith("      Sentence 0")
        assert "Next: layerdiff isolate" in text


def test_an_output_with_nan_is_not_said_to_agree():
    report = wordy("regression")
    report.layers[0].module, report.layers[0].nonfinite_rows = report.output.module, 2
    text = render.brief(report, link=LINK, width=100)
    assert "Output: NaN or Inf at 2 positions." in text and "same top token" not in text


def test_every_finding_is_at_least_counted():
    report = wordy("regression")
    report.findings = [
        Finding(title=f"m{n}", modules=[f"m{n}"], explanation=WORDY) for n in range(9)
    ]
    assert "Also at fault: m3, m4, m5 and 3 more." in render.brief(report)


def test_a_check_says_what_it_did_not_reach():
    report = make_report(verdict="within_noise")
    report.conditions = [Condition(name="cache_hit", tokens=9), Condition(name="lora", tokens=0)]
    assert "Conditions not reached: lora." in " ".join(render.brief(report).splitlines())
    assert re.search(r"cache_hit +met +9\n +lora +not reached", render.text(report))


def test_no_control_character_survives():
    assert all(map(str.isprintable, render.brief(make_report(AWKWARD), link=AWKWARD).splitlines()))


def test_no_grade_contradicts_the_verdict():
    report = make_report()
    report.layers[40].grade = "safe"
    report.layers[99].accepted, report.layers[99].gain = True, 3000
    text = render.text(report)
    assert "safe" not in text and re.search(r"layers\.99\.mlp .* - +accepted", text)
    assert not re.search(
        "fail|3,000",
        render.text(report.model_copy(update={"verdict": "within_noise", "culprits": []})),
    )


def test_a_gates_sentence_is_told_once():
    report = make_report()
    report.summary = "The mean KL is 0.5, beyond --max-kl 0.1."
    report.gates = [
        GateResult(gate="max_kl", limit=0.1, status="failed", value=0.5, explanation=report.summary)
    ]
    for form in (render.brief, render.text):
        assert form(report).count(report.summary) == 1
    assert re.search(r"--max-kl +0.1 +failed +0.5", render.text(report))
