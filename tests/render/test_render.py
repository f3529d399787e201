import csv
import io
import re
from xml.etree import ElementTree

import pytest

from layerdiff_core import render
from layerdiff_core.models.report import (
    Coverage,
    Culprit,
    Difference,
    Finding,
    HealthFinding,
    Layer,
    OutputEffect,
    Report,
    RunRef,
    Split,
)

AWKWARD = "=1+1 \x1b[2J\x9b\x00\r\n\u202e\ufffe <b>&</b> ]]> |`![x](y) @all é"


def make_report(name="layers.40.mlp", verdict="regression"):
    layers = [
        Layer(
            module=name if index == 40 else f"layers.{index}.mlp",
            identical=index < 40,
            rel_l2=0 if index < 40 else 0.25,
            snr_db=None if index < 40 else -12.0,
            cosine=1,
            gain=30 if index == 40 else 1,
            precision={"rel_l2": "exact" if index == 99 else "estimate", "snr_db": "bound"},
            grade="fail",
        )
        for index in range(100)
    ]
    culprits = [Culprit(module=name, first_position=3, explanation=name)]
    return Report(
        verdict=verdict,
        summary=f"{name} is the summary.",
        baseline=RunRef(id="a" * 32, name=name, project=name),
        candidate=RunRef(id="b" * 32, name=name, project=name),
        culprits=culprits * (verdict == "regression"),
        findings=[Finding(title=name, modules=[name], explanation=name)],
        layers=layers,
        coverage=Coverage(
            tokens_compared=56,
            modules_compared=100,
            modules_candidate_only=[name] * 20,
            frames_lost=2,
            losses=[name],
            splits=[Split(position=9, baseline_token=1, candidate_token=2, near_tie=True)],
        ),
        output=OutputEffect(
            module=name,
            tokens=5000,
            kl_mean=0.5,
            kl_max=float("inf"),
            js_mean=None,
            top1_agreement=0.9998,
            topk_overlap=1,
            precision={"kl": "bound"},
        ),
        differences=[Difference(kind="config", key=name, baseline=name, candidate=[name])],
        health=[HealthFinding(kind="all_zero", severity="error", module=name, message=name)],
        notes=[name],
        capture_hint=f"LAYERDIFF_FULL={name}",
    )


def test_text_starts_with_the_verdict_and_the_findings():
    lines = render.text(make_report()).splitlines()
    assert lines[0].startswith("REGRESSION")
    assert [line for line in lines[2:] if line[:1].isalpha()] == [
        "At fault",
        "Effect on the output",
        "Coverage",
        "Differences between the runs",
        "Health of the candidate",
        "Layers",
        "Notes",
        "Next",
    ]
    assert max(map(len, lines)) <= 100 and len(lines) < 60 and "".join(lines).isascii()


def test_text_never_shows_an_estimate_or_a_bound_as_exact():
    text = render.text(make_report())
    assert re.search(r"layers\.40\.mlp +~25% .* fail, SNR <=-12.0 dB .*AT FAULT", text)
    assert re.search(r"layers\.99\.mlp +25% ", text)
    assert "mean >=0.5" in text and "agrees at 99.98%" in text and "2 frames lost" in text


def test_all_layers_on_request():
    assert "layers.7.mlp" not in render.text(make_report())
    assert "layers.7.mlp" in render.text(make_report(), layers=None)


@pytest.mark.parametrize("form", [render.text, render.markdown, render.csv, render.junit])
def test_no_control_character_survives(form):
    plain, awkward = form(make_report()), form(make_report(AWKWARD))
    assert all(line.isprintable() for line in re.split(r"\r?\n", awkward))
    assert "x1b" in awkward and "x1b" not in plain


def test_markdown_keeps_names_as_text():
    *body, _ = render.markdown(make_report(AWKWARD)).split("### Next")
    assert not re.search(r"<b>|@all|(?<!\\)[`\[~]", body[0])
    rows = [line for line in body[0].splitlines() if line.startswith("|")]
    assert {len(re.findall(r"(?<!\\)\|", row)) for row in rows} == {7}


def test_csv_has_no_formulas_and_keeps_negative_numbers():
    rows = list(csv.DictReader(io.StringIO(render.csv(make_report(AWKWARD)))))
    assert len(rows) == 100
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+@"))]
    assert (rows[40]["culprit"], rows[40]["snr_db"]) == ("true", "-12.0")
    assert "rel_l2" in rows[40]["estimates"].split() and "rel_l2" not in rows[99]["estimates"]


def test_csv_of_nothing_compared_still_gives_the_verdict():
    report = make_report(verdict="inconclusive").model_copy(update={"layers": []})
    (row,) = csv.DictReader(io.StringIO(render.csv(report)))
    assert (row["verdict"], row["explanation"]) == ("inconclusive", report.summary)


@pytest.mark.parametrize(
    ("verdict", "failures", "errors", "skipped"),
    [("within_noise", 0, 0, 0), ("regression", 2, 0, 0), ("inconclusive", 0, 1, 100)],
)
def test_junit_is_valid_and_passes_only_a_pass(verdict, failures, errors, skipped):
    suite = ElementTree.fromstring(render.junit(make_report(AWKWARD, verdict)).encode())[0]
    counts = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert counts == [101, failures, errors, skipped]
