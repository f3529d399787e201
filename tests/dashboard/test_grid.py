"""Selecting, folding and binning, checked against the plainest way to compute the same."""

import base64
from itertools import pairwise

import numpy as np
import pytest

from layerdiff_analysis.tile import COLUMN, CellState
from layerdiff_core.numerics import formulas
from layerdiff_server.dashboard.grid.binning import bin_edges
from layerdiff_server.dashboard.grid.cells import worst_cell, worst_tokens
from layerdiff_server.dashboard.grid.elements import inspect_elements
from layerdiff_server.dashboard.grid.folding import split_block
from layerdiff_server.dashboard.grid.heatmap import Mark, Subject, build_heatmap
from layerdiff_server.dashboard.grid.measures import COMPARISON
from layerdiff_server.dashboard.grid.query import CellQuery, GridQuery
from layerdiff_server.dashboard.grid.selection import facets, select_columns, select_modules
from layerdiff_server.dashboard.grid.shading import LEVELS, shade
from layerdiff_server.dashboard.grid.sheet import Part, Sheet

MODULES = ["embed"] + [f"h.{i}{child}" for i in range(20) for child in (".attn", ".mlp", "")]
TOKENS = 90
REL_L2 = COMPARISON["rel_l2"]


def part(modules, first, errors, states=None, ratio=1.0, requests=("r",)):
    """Tokens take turns among the requests, as in a batch."""
    index = first + np.arange(errors.shape[1])
    columns = np.zeros(len(index), COLUMN)
    columns["id"], columns["position"], columns["step"] = index, index, index // 10
    columns["request"], columns["decode"] = index % len(requests), index >= 60
    columns["rank"], columns["context"], columns["kl"] = 0, index % 3 == 0, index / 1000
    planes = {
        "rel_l2": errors,
        "norm_ratio": np.full_like(errors, ratio),
        "state": np.full(errors.shape, CellState.DIFFERS, np.uint8) if states is None else states,
    }
    return Part(modules, columns, list(requests), [{}, {"beam": 1}], planes.__getitem__)


def subject_of(errors, marked=(), **more):
    """Three tiles, of which the second lists its modules the other way round."""
    parts = []
    for first, order in ((0, 1), (30, -1), (60, 1)):
        tile = {k: v[::order, first : first + 30] if k == "states" else v for k, v in more.items()}
        parts.append(part(MODULES[::order], first, errors[::order, first : first + 30], **tile))
    return Subject(Sheet(parts), marked=marked)


def cells(heatmap, name="values"):
    values = np.frombuffer(
        base64.b64decode(getattr(heatmap, name)), "f4" if name == "values" else "u1"
    )
    return values.reshape(len(heatmap.rows.headings), len(heatmap.columns.headings))


def labels(axis):
    return [heading.label for heading in axis.headings]


@pytest.fixture
def errors():
    return np.random.default_rng(0).uniform(1e-3, 1e-2, (len(MODULES), TOKENS)).astype("f4")


@pytest.mark.parametrize(
    ("width", "height", "x", "y"),
    [(7, 5, "", ""), (500, 500, "", ""), (1, 1, "", ""), (9, 4, "25-70", "10-33")],
)
def test_each_bin_is_the_maximum_of_its_cells(errors, width, height, x, y):
    query = GridQuery(fold="none", width=width, height=height, x=x, y=y)
    heatmap = build_heatmap(subject_of(errors), query, REL_L2)
    rows, columns = heatmap.rows.edges, heatmap.columns.edges
    expected = [
        [errors[top:bottom, left:right].max() for left, right in pairwise(columns)]
        for top, bottom in pairwise(rows)
    ]
    np.testing.assert_array_equal(cells(heatmap), expected)
    assert len(rows) <= height + 1 and len(columns) <= width + 1
    assert f"{columns[0]}-{columns[-1]}" == (x or f"0-{TOKENS}")
    assert heatmap.kl == pytest.approx([(right - 1) / 1000 for right in columns[1:]])


@pytest.mark.parametrize("view", ["tokens", "steps", "types"])
def test_one_bad_cell_shows_in_every_view_and_leads_back_to_itself(errors, view):
    errors[MODULES.index("h.7.mlp"), 41] = 0.9
    subject = subject_of(errors, requests=("a", "b"))
    query = {"view": view, "width": 4, "height": 6, "fold": "all"}
    ((row, column),) = np.argwhere(cells(build_heatmap(subject, GridQuery(**query), REL_L2)) > 0.1)
    cell = worst_cell(subject, CellQuery(**query, row=row, column=column), REL_L2, {"e": REL_L2})
    assert (cell.module, cell.token.position, cell.token.request) == ("h.7.mlp", 41, "b")
    assert cell.readings[0].value == pytest.approx(0.9)


def test_a_nan_outranks_any_error_in_its_bin(errors):
    states = np.full(errors.shape, CellState.DIFFERS, np.uint8)
    states[9, 50], errors[9, 50], errors[9, 51] = CellState.NONFINITE, np.nan, 5
    subject, query = subject_of(errors, states=states), {"width": 1, "height": 1}
    assert (
        cells(build_heatmap(subject, GridQuery(**query), REL_L2), "states") == CellState.NONFINITE
    )
    assert worst_cell(subject, CellQuery(**query, row=0, column=0), REL_L2, {}).token.index == 50
    assert worst_tokens(states[9], errors[9], np.arange(TOKENS) // 45)[1] == 50


def test_a_module_that_a_tile_lacks_is_not_compared_there():
    ones = np.ones((2, 2), "f4")
    sheet = Sheet([part(["a", "b"], 0, ones), part(["b"], 2, ones[:1])])
    heatmap = build_heatmap(Subject(sheet), GridQuery(), REL_L2)
    assert cells(heatmap, "states").tolist() == [[2, 2, 0, 0], [2, 2, 2, 2]]
    assert worst_cell(Subject(sheet), CellQuery(row=0, column=3), REL_L2, {}) is None


def test_only_the_culprits_block_starts_unfolded(errors):
    subject = subject_of(errors, marked=["h.2.mlp"])
    heatmap = build_heatmap(subject, GridQuery(), REL_L2)
    assert labels(heatmap.rows)[:7] == ["embed", "h.0", "h.1", "h.2.attn", "h.2.mlp", "h.2", "h.3"]
    assert heatmap.marks == [Mark("h.2.mlp", 4, None)]
    np.testing.assert_array_equal(cells(heatmap)[1], errors[1:4].max(axis=0))

    flipped = build_heatmap(subject, GridQuery(flip=["h.0", "h.2"]), REL_L2)
    assert labels(flipped.rows)[:7] == ["embed", "h.0.attn", "h.0.mlp", "h.0", "h.1", "h.2", "h.3"]
    assert flipped.marks == [Mark("h.2.mlp", 5, None)]


def test_a_fault_in_every_block_leaves_most_folded(errors):
    subject = subject_of(errors, marked=[f"h.{i}.mlp" for i in range(20)])
    heatmap = build_heatmap(subject, GridQuery(), REL_L2)
    assert sum(heading.folded for heading in heatmap.rows.headings) == 18
    assert len(heatmap.marks) == 20


def test_blocks_by_type(errors):
    heatmap = build_heatmap(subject_of(errors, ["h.3.mlp"]), GridQuery(view="types"), REL_L2)
    assert labels(heatmap.columns) == ["attn", "mlp", "(itself)"]
    np.testing.assert_array_equal(cells(heatmap)[1:].ravel(), errors[1:].max(axis=1))
    assert heatmap.marks == [Mark("h.3.mlp", 4, 1)]


@pytest.mark.parametrize(
    ("module", "parts"),
    [
        ("model.layers.14.mlp.experts.3", ("model.layers.14", "mlp.experts.3")),
        ("0.fc1", ("0", "fc1")),
        ("layer1.conv2", ("layer1.conv2", "")),
        ("", ("", "")),
    ],
)
def test_a_block_ends_at_the_first_number(module, parts):
    assert split_block(module) == parts


def test_token_filters_combine_and_requests_stay_together(errors):
    sheet = subject_of(errors, requests=("a", "b")).sheet
    assert select_columns(sheet, GridQuery()).tolist() == [*range(0, 90, 2), *range(1, 90, 2)]
    query = GridQuery(request="b", phase="decode", rank=0, context=["beam=1"])
    assert select_columns(sheet, query).tolist() == [63, 69, 75, 81, 87]
    assert not len(select_columns(sheet, GridQuery(rank=1)))
    offered = facets(sheet)
    assert (offered.requests, offered.contexts) == (["a", "b"], ["beam=1"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" EMB", ["embed"]),
        ("layers:3-4&mlp", ["h.3.mlp", "h.4.mlp"]),
        ("class:Embedding", ["embed"]),
        ("half (typed", []),
    ],
)
def test_modules_are_chosen_by_part_of_the_path_or_by_rule(errors, text, expected):
    chosen = select_modules(subject_of(errors).sheet, text, {"embed": "Embedding"})
    assert [MODULES[index] for index in chosen] == expected


@pytest.mark.parametrize("view", ["tokens", "steps", "types"])
@pytest.mark.parametrize("nothing", [{"modules": "absent"}, {"request": "absent"}])
def test_filters_that_match_nothing_give_an_empty_heatmap(errors, view, nothing):
    assert build_heatmap(subject_of(errors), GridQuery(view=view, **nothing), REL_L2).values == ""


def test_a_window_beyond_the_data_shows_all_of_it():
    assert bin_edges(4, "9-12", 10).tolist() == [0, 1, 2, 3, 4]
    assert bin_edges(4, "2-12", 10).tolist() == [2, 3, 4]


@pytest.mark.parametrize("ratio", [1.0, 1.0005, 0.0])
def test_direction_metrics_agree_with_the_formulas(errors, ratio):
    subject, query = subject_of(errors, ratio=ratio), GridQuery(fold="none")
    ratio = np.float32(ratio)
    for name, expected in (
        ("angle_deg", formulas.angle_deg(errors, ratio)),
        ("cosine", 1 - formulas.cosine(errors, ratio)),
    ):
        found = cells(build_heatmap(subject, query, COMPARISON[name]))
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_scale_is_logarithmic_and_does_not_inflate_noise():
    levels, ticks = shade(np.repeat([1e-4, 1e-3, 1e-2, 1e-1], 10), REL_L2)
    assert np.unique(levels).tolist() == [0, 85, 170, LEVELS]
    assert [tick.value for tick in ticks] == pytest.approx([1e-4, 1e-3, 1e-2, 1e-1])
    assert shade(np.linspace(1.1e-7, 2e-7, 50), REL_L2)[0].max() < LEVELS / 4
    assert shade(np.linspace(0.5, 0.6, 50), REL_L2)[0].min() > LEVELS * 3 / 4


def test_the_worst_elements_lead_and_shared_masks_are_equal():
    baseline = np.zeros((6, 100), "f4")
    baseline[0, 0] = -np.inf
    candidate = baseline.copy()
    candidate[2, 70], candidate[4, 3], candidate[5, 99] = -0.5, np.nan, 0.25
    given = baseline, candidate, np.arange(10, 16), list("abcdef")
    view = inspect_elements(*given, GridQuery(width=10))
    assert [(e.position, e.text, e.channel, e.error) for e in view.worst] == [
        (14, "e", 3, "nan"),
        (12, "c", 70, "-0.5"),
        (15, "f", 99, "0.25"),
    ]
    assert (sum(view.histogram.counts), view.histogram.equal, view.histogram.nonfinite) == (
        2,
        597,
        1,
    )
    assert cells(view.heatmap)[2, 7] == 0.5
    zoomed = inspect_elements(*given, GridQuery(x="60-80", y="1-4"))
    assert [(e.position, e.channel) for e in zoomed.worst] == [(12, 70)]
