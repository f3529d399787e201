"""The samples through the command line, against the results of the tools that wrote them."""

import csv
import json
import math
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from layerdiff import compare_tensors
from layerdiff_cli import main

SAMPLES = Path(__file__).parents[1] / "samples"
SIDES = ("baseline", "target")


@pytest.fixture
def layerdiff(capsys):
    def run(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


@pytest.fixture
def report_of(layerdiff):
    def report_of(sample):
        for side in SIDES:
            assert layerdiff("import", SAMPLES / sample / side, "--run", side)[0] == 0
        code, out, _ = layerdiff("compare", *SIDES, "--json")
        assert code == 1
        report = json.loads(out)
        return [c["module"] for c in report["culprits"]], {c["module"]: c for c in report["layers"]}

    return report_of


def main_outputs(sample):
    """The rows of msprobe's table for each module's main output, one a step."""
    rows = defaultdict(list)
    for row in csv.DictReader((SAMPLES / sample / "expected.csv").read_text().splitlines()):
        if found := re.fullmatch(r"Module\.(.+)\.\w+\.forward\.0\.output\.0", row["NPU Name"]):
            rows[found[1]].append(row)
    return rows


def norm(rows, column):
    return math.hypot(*(float(row[column]) for row in rows))


@pytest.mark.parametrize("sample", ["sglang", "sglang-old"])
def test_sglang(report_of, sample):
    culprits, layers = report_of(sample)
    assert culprits == ["model.layers.1.mlp"]  # down_proj itself was not dumped

    pairs, largest = defaultdict(list), defaultdict(float)
    for expected in json.loads((SAMPLES / sample / "expected.json").read_text())["tensors"]:
        files = (torch.load(SAMPLES / sample / side / expected["filename"]) for side in SIDES)
        pair = [each["value"] if isinstance(each, dict) else each for each in files]
        ours = compare_tensors(*pair)
        theirs = [expected[key] for key in ("rel_diff", "max_abs_diff", "mean_abs_diff")]
        assert [ours.rel_diff, ours.max_abs, ours.mean_abs] == pytest.approx(theirs, 1e-5, 1e-12)
        if expected["name"] != "input_ids":
            module = expected["name"].removeprefix("non_intrusive__").removesuffix(".output")
            pairs[module].append(torch.stack(pair).flatten(1))
            largest[module] = max(largest[module], expected["max_abs_diff"])

    assert len(layers) == 13 and len(pairs) >= 10  # the old comparator skips untagged files
    for module, steps in pairs.items():
        layer, exact = layers[module], compare_tensors(*torch.cat(steps, dim=1))
        assert layer["precision"]["rel_l2"] == "exact"
        assert (layer["rel_l2"], layer["cosine"]) == pytest.approx((exact.rel_l2, exact.cosine))
        assert layer["max_abs_lower"] == layer["max_abs_upper"] == pytest.approx(largest[module])


def test_msprobe_tensors(report_of):
    culprits, layers = report_of("msprobe-tensor")
    assert culprits == ["model.layers.1.mlp"]
    expected = main_outputs("msprobe-tensor")
    assert layers.keys() == expected.keys()
    for module, rows in expected.items():
        layer = layers[module]
        assert layer["precision"]["rel_l2"] == "exact"
        distance = norm(rows, "EucDist") / norm(rows, "Bench l2norm")
        assert layer["rel_l2"] == pytest.approx(distance, rel=1e-4)
        largest = max(float(row["MaxAbsErr"]) for row in rows)
        assert layer["max_abs_upper"] == pytest.approx(largest, rel=1e-4)


def test_msprobe_statistics_give_true_lower_bounds(report_of):
    culprits, layers = report_of("msprobe-statistics")
    assert culprits == ["model.layers.1.mlp"]
    for module, rows in main_outputs("msprobe-statistics").items():
        layer, baseline = layers[module], norm(rows, "Bench l2norm")
        assert layer["precision"]["rel_l2"] == "bound"
        assert layer["norm_ratio"] == pytest.approx(norm(rows, "NPU l2norm") / baseline)
        assert layer["rel_l2"] >= 0.99 * norm(rows, "L2norm diff") / baseline - 1e-6
    # The other sample holds the tensors of the same two runs.
    for module, rows in main_outputs("msprobe-tensor").items():
        truth = norm(rows, "EucDist") / norm(rows, "Bench l2norm")
        assert layers[module]["rel_l2"] <= truth * 1.0001


def test_msprobe_operators_and_backward_calls(report_of):
    assert report_of("msprobe-mix")[0][0] == "1.fc"


def test_statistics_are_never_compared_with_rows(layerdiff):
    for sample in ("msprobe-statistics", "msprobe-tensor"):
        layerdiff("import", SAMPLES / sample / "baseline", "--run", sample)
    assert layerdiff("compare", "msprobe-statistics", "msprobe-tensor")[0] == 3


def test_a_statistics_import_says_what_it_cannot_measure(layerdiff):
    _, out, _ = layerdiff("import", SAMPLES / "msprobe-statistics/target", "--run", "target")
    assert "cannot measure cosine" in " ".join(out.split())


def test_a_damaged_file_is_named_and_leaves_no_run(layerdiff, tmp_path):
    folder = Path(shutil.copytree(SAMPLES / "sglang/target", tmp_path / "dump"))
    (last,) = folder.glob("step=1*lm_head*")
    last.write_bytes(last.read_bytes()[:200])
    code, _, err = layerdiff("import", folder, "--run", "half")
    assert code == 2 and last.name in err
    assert "half" not in layerdiff("runs", "--json")[1]


def sorted_copy(sample, folder, *names):
    shutil.copytree(SAMPLES / sample / "target", folder)
    for path in (path for name in names for path in folder.rglob(name)):
        path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    return folder


@pytest.mark.parametrize("sample", ["msprobe-statistics", "msprobe-tensor", "msprobe-mix"])
def test_msprobe_with_sorted_keys_gives_the_same_report(layerdiff, report_of, tmp_path, sample):
    culprits, layers = report_of(sample)
    layerdiff("import", sorted_copy(sample, tmp_path / "dump", "dump.json"), "--run", "sorted")
    report = json.loads(layerdiff("compare", "baseline", "sorted", "--json")[1])
    assert [culprit["module"] for culprit in report["culprits"]] == culprits
    assert {layer["module"]: layer for layer in report["layers"]} == layers


def test_msprobe_with_no_order_left_is_refused_with_the_cause(layerdiff, tmp_path):
    folder = sorted_copy("msprobe-statistics", tmp_path / "dump", "dump.json", "construct.json")
    code, _, err = layerdiff("import", folder, "--run", "sorted")
    assert code == 2 and "sorted keys" in " ".join(err.split())
