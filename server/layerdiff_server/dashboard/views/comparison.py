"""The comparison page's data."""

from fastapi import APIRouter, Response

from layerdiff_analysis.tile import CellState
from layerdiff_core.render.grades import replaced_grades
from layerdiff_server.api.web.dependencies import Reader
from layerdiff_server.dashboard.compared import Latest, View, open_comparison
from layerdiff_server.dashboard.grid.cells import worst_cell
from layerdiff_server.dashboard.grid.selection import facets
from layerdiff_server.dashboard.views.answer import Bin, Grid, answer

router = APIRouter(prefix="/comparison")


@router.get("")
def comparison_state(ctx: Reader, viewed: View, stamp: str = "") -> Response:
    """Starts the comparison if need be. The report is left out while `stamp` still names it."""
    pairing, saved = viewed.pairing, viewed.saved
    stored = ctx.comparer.stored(pairing) if pairing else None
    # A saved report does not follow its run, so any heatmap that is there will do.
    job = ctx.request(pairing) if pairing and not (saved and stored) else None
    is_live = pairing and not saved and "live" in (pairing.baseline.state, pairing.candidate.state)
    latest = stored.stamp if stored else saved and saved.id
    view: dict[str, object] = {"job": job, "live": bool(is_live), "stamp": latest}
    if latest and latest != stamp:
        compared = open_comparison(ctx, viewed, stored)
        view |= {"report": compared.report, "facets": facets(compared.subject.sheet)}
        view["grades"] = replaced_grades(compared.report)
        view["has_heatmap"] = bool(compared.subject.sheet.modules)
    return answer(view)


@router.get("/heatmap")
def comparison_heatmap(compared: Latest, query: Grid) -> Response:
    return answer(compared.heatmap(query))


@router.get("/cell")
def comparison_cell(compared: Latest, query: Bin) -> Response:
    total = compared.measures["total"]
    shown = {"rel_l2": total["rel_l2"], "added": compared.measures["added"]["rel_l2"], **total}
    cell = worst_cell(compared.subject, query, compared.measure(query), shown)
    if cell and cell.state == CellState.NONFINITE:
        cell.readings = []  # they would describe only the finite values that are left
    return answer(cell)
