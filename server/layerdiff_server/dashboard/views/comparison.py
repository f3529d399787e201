"""The comparison page's data."""

from fastapi import APIRouter, Response

from layerdiff_server.dashboard.compared import Latest, Pair, open_comparison
from layerdiff_server.dashboard.grid.cells import worst_cell
from layerdiff_server.dashboard.grid.selection import facets
from layerdiff_server.dashboard.views.answer import Bin, Grid, answer
from layerdiff_server.store.listing import describe_run
from layerdiff_server.web.dependencies import Reader

router = APIRouter(prefix="/comparison")


@router.get("")
def comparison_state(ctx: Reader, pairing: Pair, stamp: str = "") -> Response:
    """Starts the comparison if need be. The report is left out while `stamp` still names it."""
    job = ctx.comparer.request(pairing)
    stored = ctx.comparer.stored(pairing)
    states = [describe_run(ctx.store, run).state for run in (pairing.baseline, pairing.candidate)]
    view = {"job": job, "live": "live" in states, "stamp": stored and stored.stamp}
    if stored and stored.stamp != stamp and job.state != "failed":
        compared = open_comparison(ctx.store, pairing, stored)
        view |= {"report": compared.report, "facets": facets(compared.subject.sheet)}
    return answer(view)


@router.get("/heatmap")
def comparison_heatmap(compared: Latest, query: Grid) -> Response:
    return answer(compared.heatmap(query))


@router.get("/cell")
def comparison_cell(compared: Latest, query: Bin) -> Response:
    total = compared.measures["total"]
    shown = {"rel_l2": total["rel_l2"], "added": compared.measures["added"]["rel_l2"], **total}
    return answer(worst_cell(compared.subject, query, compared.measure(query), shown))
