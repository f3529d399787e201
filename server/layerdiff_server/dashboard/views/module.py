"""The module page's data."""

import difflib
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Depends, Query, Response
from pydantic import Field

from layerdiff_analysis.detail import Neighbour, WholePair, neighbours, whole_pair
from layerdiff_analysis.tile import METRICS, CellState
from layerdiff_server.api.web.dependencies import PromptReader, Reader
from layerdiff_server.dashboard.compared import Latest, Pair
from layerdiff_server.dashboard.grid.axes import token_axis
from layerdiff_server.dashboard.grid.cells import module_planes, worst_tokens
from layerdiff_server.dashboard.grid.elements import inspect_elements
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.selection import select_columns
from layerdiff_server.dashboard.grid.sheet import STATE, Part, Sheet
from layerdiff_server.dashboard.grid.tokens import describe_token, token_text
from layerdiff_server.dashboard.recent import Recent
from layerdiff_server.dashboard.views.answer import Grid, answer
from layerdiff_server.errors import NotFoundError

router = APIRouter(prefix="/module")

_RAW = [name for name in METRICS if name.startswith(("baseline_", "candidate_", "max_abs"))]
_whole_pairs: Recent[WholePair | None] = Recent(2)
_neighbours: Recent[tuple[list[Neighbour], list[Neighbour]]] = Recent(64)


class SeriesQuery(GridQuery):
    at: int | None = Field(default=None, ge=0)  # the chosen token's column in the sheet


def _module(compared: Latest, module: str) -> str:
    known = compared.subject.sheet.module_index
    if module not in known:
        closest = difflib.get_close_matches(module[:200], known, 1)
        hint = f'Closest: "{closest[0]}".' if closest else "Choose one on the comparison page."
        raise NotFoundError(f'No module named "{module[:200]}" was compared. {hint}')
    return module


Module = Annotated[str, Depends(_module)]


@router.get("/series")
def module_series(
    compared: Latest, module: Module, query: Annotated[SeriesQuery, Query()]
) -> Response:
    """The numbers of the worst token in each bin. The chosen token always stands for its own."""
    sheet, texts = compared.subject.sheet, compared.subject.texts
    planes = module_planes(sheet, module, METRICS)
    if texts is None:
        # A row of one value, such as a dumped token id, is given away by its statistics.
        is_single = planes["baseline_min"] == planes["baseline_max"]
        for name in _RAW:
            planes[name][is_single & (planes["baseline_max"] != 0)] = np.nan
    axis, bins = token_axis(sheet, select_columns(sheet, query), query, texts)
    tokens = worst_tokens(planes[STATE], planes["rel_l2"], bins)
    if query.at is not None and query.at < len(bins) and bins[query.at] >= 0:
        tokens[bins[query.at]] = query.at
    with np.errstate(invalid="ignore", over="ignore"):
        planes["candidate_norm"] = planes["baseline_norm"] * planes["norm_ratio"]
    for side in ("baseline", "candidate"):
        # A row with no finite value is summarized as zeros, and must not be drawn as such.
        has_none = (planes[STATE] == CellState.NONFINITE) & (planes[f"{side}_norm"] == 0)
        for name in ("norm", "min", "max"):
            planes[f"{side}_{name}"][has_none] = np.nan
    series = {name: values[tokens].tolist() for name, values in planes.items()}
    described = [describe_token(sheet, index, texts) for index in tokens]
    return answer({"edges": axis.edges, "count": axis.count, "tokens": described, **series})


@router.get("/neighbours")
def module_neighbours(ctx: Reader, pairing: Pair, module: Module) -> Response:
    run = pairing.candidate
    inputs, consumers = _neighbours.get((run, module), lambda: neighbours(ctx.source(run), module))
    return answer({"inputs": inputs, "consumers": consumers})


@router.get("/elements")
def module_elements(
    ctx: PromptReader, pairing: Pair, compared: Latest, module: Module, query: Grid
) -> Response:
    """Null unless both runs kept the module's whole output."""
    runs = pairing.baseline, pairing.candidate
    baseline, candidate = map(ctx.source, runs)
    if not (baseline.keys_with_whole_tensors() and candidate.keys_with_whole_tensors()):
        return answer(None)  # known without reading a frame
    names = pairing.options.module_map
    pair = _whole_pairs.get(
        (module, pairing.key, *runs), lambda: whole_pair(baseline, candidate, module, names)
    )
    if pair is None or not pair.baseline.size:
        return answer(None)
    part = Part([module], pair.columns, pair.requests, pair.contexts, lambda _: pair.baseline)
    if not len(rows := select_columns(Sheet([part]), query)):
        return answer({"filtered_out": True})
    columns = pair.columns[rows]
    texts = [token_text(token, compared.subject.texts) for token in columns["id"].tolist()]
    requests = [pair.requests[n] for n in columns["request"].tolist()] * (len(pair.requests) > 1)
    tensors = pair.baseline[rows], pair.candidate[rows]
    return answer(inspect_elements(*tensors, columns["position"], texts, query, requests))
