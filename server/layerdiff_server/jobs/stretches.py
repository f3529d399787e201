"""Comparing a run that never ends, one stretch of its arrivals at a time.

A comparison's memory grows with the tokens that it has seen. So a full stretch is closed, its
findings are carried into later reports, and the frames that show them are marked as evidence.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from layerdiff_analysis import ANALYSIS_VERSION
from layerdiff_analysis.verdict.carrying import Suspects, carried, settled, with_earlier
from layerdiff_analysis.verdict.decision import decided, no_data
from layerdiff_core.models.report import Report
from layerdiff_server.store.comparisons import outcomes, queue
from layerdiff_server.store.comparisons.queue import Lease, Pairing
from layerdiff_server.store.retention import evidence
from layerdiff_server.store.runs import processes
from layerdiff_server.store.runs.frames import StoredRun
from layerdiff_server.store.runs.runs import lock_run
from layerdiff_server.store.runs.selection import EVERY_PLACE, SelectedRun, next_place, time_at
from layerdiff_server.store.runs.window import written
from layerdiff_server.store.store import Store

if TYPE_CHECKING:
    from layerdiff_analysis.comparison import Comparison
    from layerdiff_analysis.verdict.comparison import Ending

STRETCH_TOKENS = 20_000
# Each stretch reads the baseline again, and a run of about the baseline's size is never cut.
_STRETCH_BASELINES = 2


@dataclass
class Progress:
    """A comparison of a growing run, kept so that the next round reads only the new frames."""

    comparison: "Comparison"
    source: SelectedRun
    earlier: Report | None
    tiles: outcomes.TileSet = field(default_factory=outcomes.TileSet)
    suspects: Suspects = field(default_factory=Suspects)


def compare(
    store: Store, lease: Lease, kept: Progress | None, on_progress: Callable[[float], None]
) -> tuple[Progress, Report]:
    """Go on from `kept` if it can, and store the last stretch's tiles."""
    pairing, stretch = lease.pairing, _first_stretch(lease)
    run, first = pairing.candidate, stretch.start
    if kept and (kept.source.stretch, kept.source.run.trimmed) == (stretch, run.trimmed):
        progress = kept
    else:
        progress = _begun(store, pairing, stretch, _earlier(store, lease, stretch))
    named = outcomes.culprit_modules(store, lease.row.pk) if _same_basis(lease) else set()

    def report_progress(fraction: float) -> None:
        share = (min(stretch.stop, run.end) - stretch.start) * fraction
        on_progress((stretch.start - first + share) / max(run.end - first, 1))

    while True:
        following = next_place(store, run, stretch.stop) if stretch.stop < run.end else None
        for tile in progress.comparison.advance(report_progress):
            if run.state != "finished":
                progress.suspects.add(tile)
            if following is None:
                outcomes.add_tile(store, lease, progress.tiles, tile)
        ending = _ending(pairing, progress.comparison) if following is None else "running"
        report = progress.comparison.report(ending)
        if steps := progress.suspects.steps(
            c.module for c in report.culprits if c.module not in named
        ):
            with store.db.write() as connection:
                lock_run(connection, run)
                evidence.keep_steps(connection, run.pk, steps)
        if pairing.options.audit and following is not None and not stretch.start:
            with store.db.write() as connection:  # later days are held against the first requests
                lock_run(connection, run)
                evidence.keep_first(connection, run.pk)
        report = with_earlier(report, progress.earlier)
        named.update(culprit.module for culprit in report.culprits)
        if following is None:
            return progress, _scoped(store, progress.source, report)
        stretch = range(following, following + len(stretch))
        progress = _begun(store, pairing, stretch, carried(report))
        with store.db.write() as connection:  # a worker that takes over starts here
            note_stretch(store, connection, lease, progress)


def note_stretch(store: Store, connection: Connection, lease: Lease, progress: Progress) -> None:
    earlier = progress.earlier and progress.earlier.model_dump_json()
    start = progress.source.stretch.start
    queue.renew(store, connection, lease, stretch_start=start, earlier=earlier)


def relied_on(progress: Progress, report: Report) -> str | None:
    """For `comparisons.running`: the processes that may still send the missing requests."""
    if not any(r.code == "requests_missing" and r.kind == "no_data" for r in report.reasons):
        return None
    return processes.encode(progress.comparison.alignment.candidate.open_streams)


def _ending(pairing: Pairing, comparison: "Comparison") -> "Ending":
    """What is known of the candidate's processes whose goodbye the comparison has not read."""
    run, until = pairing.candidate, pairing.window.until
    if run.state == "finished" or (until is not None and until <= run.updated_at):
        return "ended"
    streams = comparison.alignment.candidate.open_streams
    return "running" if processes.are_running(streams, run.updated_at) else "unknown"


def _same_basis(lease: Lease) -> bool:
    """Whether what the job has found so far still holds."""
    row = lease.row
    if row.analysis_version is None:
        return True
    return bool(
        row.analysis_version == ANALYSIS_VERSION and row.setup_frames >= lease.pairing.frames
    )


def _first_stretch(lease: Lease) -> range:
    pairing, row = lease.pairing, lease.row
    length = max(STRETCH_TOKENS, _STRETCH_BASELINES * pairing.baseline.end)
    start = row.stretch_start if _same_basis(lease) else 0
    if pairing.options.audit:
        return range(start, start + STRETCH_TOKENS)
    # A lull in the traffic is no reason to start over, unless someone asks for the whole run.
    in_lull = row.stretch_start and row.due_at != 0 and pairing.candidate.state == "idle"
    if pairing.window or not (pairing.never_ends or in_lull or pairing.candidate.end <= length):
        return EVERY_PLACE
    return range(start, start + length)


def _earlier(store: Store, lease: Lease, stretch: range) -> Report | None:
    row = lease.row
    earlier = Report.model_validate_json(row.earlier) if stretch.start and row.earlier else None
    if lease.pairing.candidate.trimmed and row.verdict and not row.error and _same_basis(lease):
        # The frames behind the last report's faults and doubts may be gone.
        last = outcomes.StoredComparison.of(store, row, fresh=False).report()
        return carried(with_earlier(settled(last), earlier))
    return earlier


def _begun(store: Store, pairing: Pairing, stretch: range, earlier: Report | None) -> Progress:
    # Imported here so that commands that compare nothing start sooner.
    from layerdiff_analysis.blame.noise import FALSE_ALARM_RATE
    from layerdiff_analysis.comparison import Comparison

    baseline = StoredRun(store, pairing.baseline)
    candidate = SelectedRun(store, pairing.candidate, pairing.window, stretch)
    noise = StoredRun(store, pairing.noise) if pairing.noise else None
    # The nth stretch gets 1 / n(n + 1) of the false alarms, so a run of any length has one rate.
    n = stretch.start // len(stretch) + 1
    rate = FALSE_ALARM_RATE / (n * (n + 1) if stretch.start else 1)
    passed = [] if noise or pairing.options.audit else outcomes.passed_before(store, pairing)
    comparison = Comparison(baseline, candidate, noise, pairing.options, passed, rate)
    return Progress(comparison, candidate, earlier)


def _scoped(store: Store, source: SelectedRun, report: Report) -> Report:
    """Say which part of the candidate the report covers, if not all."""
    notes = []
    if source.window:
        notes.append(f"This covers only the candidate's passes {source.window}.")
        if any(reason.code == "no_rows" for reason in report.reasons) and not source.has_passes():
            words = f"The candidate has no passes {source.window}. Choose another time."
            others = [reason for reason in report.reasons if reason.code != "no_rows"]
            report = decided(report, [no_data("empty_window", words), *others])
    if source.stretch.start:
        notes.append(
            "The candidate is long, so it is judged a stretch at a time. The verdict and the "
            "culprits cover every stretch. The other numbers cover its passes from "
            f"{written(time_at(store, source.run, source.stretch.start))}, and the evidence of "
            "earlier findings. Choose another time with `--since` and `--until`."
        )
    if source.run.trimmed:
        notes.append("Retention has removed the candidate's oldest frames, except for evidence.")
    report.notes = notes + report.notes
    return report
