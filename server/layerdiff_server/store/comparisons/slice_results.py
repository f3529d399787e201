"""What a reference model found in each slice of a run. Every audit of the run includes it."""

from sqlalchemy import Connection, delete, select, update

from layerdiff_core.models.api import SliceResult
from layerdiff_core.models.verdict import PASSES, decide
from layerdiff_server.store.db.schema import comparisons, slice_results
from layerdiff_server.store.runs.window import Window
from layerdiff_server.store.store import Store

_MOST_RESULTS = 500  # of one run with one verdict
_MARGIN_SECONDS = 0.01  # a slice's times lie a little outside those of its passes


def add_result(
    store: Store, connection: Connection, run_pk: int, start: int, result: SliceResult
) -> None:
    """Store it, and have the run's audits judged again. A pass never replaces a fault or doubt."""
    if not result.reasons:
        return
    key = {"run_pk": run_pk, "start": start, "verdict": decide(result.reasons)}
    text = {"result": result.model_dump_json()}
    insert = store.db.insert(slice_results).values(key | text)
    connection.execute(insert.on_conflict_do_update(index_elements=list(key), set_=text))
    alike = slice_results.c.run_pk == run_pk, slice_results.c.verdict == key["verdict"]
    starts = select(slice_results.c.start).where(*alike).order_by(slice_results.c.start.desc())
    oldest = slice_results.c.start.in_(starts.offset(_MOST_RESULTS).correlate(None))
    connection.execute(delete(slice_results).where(*alike, oldest))
    audits = comparisons.c.candidate_pk == run_pk, comparisons.c.baseline_pk == run_pk
    connection.execute(update(comparisons).where(*audits).values(candidate_frames=0))


def results_in(connection: Connection, run_pk: int, window: Window) -> list[SliceResult]:
    """The passes that lie within the window, and the other results that reach into it."""
    query = select(slice_results).where(slice_results.c.run_pk == run_pk)
    found = []
    for row in connection.execute(query.order_by(slice_results.c.start, slice_results.c.verdict)):
        result, is_pass = SliceResult.model_validate_json(row.result), row.verdict in PASSES
        if not window or result.since is None or result.until is None:
            applies = not (window and is_pass)
        else:
            first, last = result.since.timestamp(), result.until.timestamp()
            if is_pass:  # each end must lie on the right side of its own bound
                first, last = last - _MARGIN_SECONDS, first + _MARGIN_SECONDS
            is_after = window.since is None or last >= window.since
            applies = is_after and (window.until is None or first <= window.until)
        if applies:
            found.append(result)
    return found
