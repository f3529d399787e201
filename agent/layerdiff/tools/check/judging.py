"""The second half of a check: replay what was served, compare, and write one report."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

from layerdiff.tools.check.answers import Answers
from layerdiff.tools.check.conditions import Conditions
from layerdiff.tools.check.driver import Session, Stage, Task
from layerdiff.tools.check.errors import CheckError
from layerdiff.tools.check.recordings import without_rows
from layerdiff.tools.check.reproduction import smallest
from layerdiff.tools.check.served import Exchange, Row
from layerdiff.tools.replay.baselines import suffixed, workspace
from layerdiff.tools.replay.plan import Sequence, plan_replay, whole_sequences
from layerdiff.tools.replay.recording import read_recording
from layerdiff.tools.replay.reference import Reference
from layerdiff.tools.replay.storing import store_frames
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.read.source import FileRun
from layerdiff_analysis.verdict.decision import doubt, with_reasons
from layerdiff_client.client import Client
from layerdiff_core.models.report import CompareOptions, Report

_NOISE_TOKENS = 1024  # enough for each module's typical rounding error
_NOISE_LENGTH = 320
_MOST_EXPLAINED = 8  # culprits that get a condition


def judge(
    task: Task, session: Session, client: Client, options: CompareOptions, stage: Stage
) -> Report:
    frames = (without_rows(path.read_bytes()) for path in session.frames)
    recording = read_recording(task.name, frames, session.traffic.root)
    plan = plan_replay(recording.chunks, adapters=recording.adapters)
    if not plan.scripts:
        raise CheckError(f"No request can be replayed, because {' and '.join(plan.skipped)}.")
    sequences = whole_sequences(plan.scripts, recording.scored)
    reference = session.subject.reference
    noise_options = reference.options.for_noise(recording.dtype)
    control = Reference(reference.checkpoint, type(reference.model).__name__, noise_options)
    with workspace(
        reference, suffixed(task.name, "-replay"), task.project, aside=True
    ) as baselines:
        with stage(f"Reference in {reference.options.dtype}") as progress:
            baseline = baselines.reference_run(reference, sequences, progress)
        with stage(f"Noise floor in {noise_options.dtype}") as progress:
            sample = _noise_sample(sequences, control.planner.longest(_NOISE_LENGTH))
            noise = baselines.noise_run(baseline, control, sample, progress)
        runs = baseline.frames, session.frames, noise.frames
        with stage("Comparing") as progress:
            comparison = Comparison(FileRun(runs[0]), FileRun(runs[1]), FileRun(runs[2]), options)
            for _ in comparison.advance(progress):
                pass
            report = comparison.report()
        store_frames(client, (path for frames in runs for path in frames))
    doubts = [
        doubt("not_replayed", f"{count:,} tokens were not checked, because {why}.", tokens=count)
        for why, count in plan.skipped.items()
    ]
    return _explained(with_reasons(report, *doubts), comparison, session)


def _noise_sample(sequences: list[Sequence], longest: int) -> list[Sequence]:
    """The start of the longest sequence, and then the shortest ones."""
    *others, first = sorted(sequences, key=lambda each: (len(each.ids), each.ids))
    sample: list[Sequence] = []
    for sequence in [first, *others]:
        if sum(len(each.ids) for each in sample) < _NOISE_TOKENS:
            ids = sequence.ids[:longest]
            first_logits = min(sequence.first_logits, len(ids) - 1)
            sample.append(sequence._replace(ids=ids, first_logits=first_logits))
    return list(dict.fromkeys(sample))


def _explained(report: Report, comparison: Comparison, session: Session) -> Report:
    """Add the conditions, what the API returned, and the request that shows the first fault."""
    subject, traffic = session.subject, session.traffic

    def rows_of(tokens: Iterable[TokenOccurrence]) -> list[Row]:
        return [row for token in tokens if (row := traffic.row_of(token))]

    compared = rows_of(comparison.compared_rows())
    conditions = Conditions(traffic.served, compared, session.limits.window)
    wrong: list[list[Row]] = []  # for each fault
    showing: list[list[Exchange]] = []
    for culprit in report.culprits[:_MOST_EXPLAINED]:
        tokens, is_wrong = comparison.judged_rows(culprit.module)
        wrong.append(rows := rows_of(compress(tokens, is_wrong)))
        if need := conditions.needed(rows_of(compress(tokens, ~is_wrong)), rows):
            culprit.condition, rows = need.name, need.wrong
            culprit.trigger = culprit.trigger or need.trigger
        showing.append(_clearest([row.served.exchange for row in rows if row.served.exchange]))
    answers = Answers(traffic.exchanges, subject.tokenizer, subject.generation)
    reasons = list(answers.doubts())
    for reason, mismatches in answers.faults(conditions):
        reasons.append(reason)
        wrong.append([each.row for each in mismatches if each.row])
        showing.append([each.exchange for each in mismatches])
    report.conditions = conditions.listed(wrong[0] if wrong else [])
    report.reproduction = smallest(session.api, next(filter(None, showing), []))
    report.notes += [answers.note, *session.notes]
    return with_reasons(report, *reasons)


def _clearest(exchanges: list[Exchange]) -> list[Exchange]:
    """Given once for each wrong row. One row alone may be rounding that was taken for the fault."""
    counts = Counter(exchanges)
    return [each for each, count in counts.items() if count > 1] or list(counts)
