"""The requests and replicas that a culprit touched, and what they have in common."""

import numpy as np

from layerdiff_core.render.numbers import counted
from layerdiff_core.report import Culprit
from layerdiff_server.analysis.align.blocks import Flags
from layerdiff_server.analysis.align.copies import Copies, votes
from layerdiff_server.analysis.align.occurrences import TokenOccurrence
from layerdiff_server.analysis.align.pairing import TokenPair
from layerdiff_server.analysis.blame.suspects import Suspect
from layerdiff_server.analysis.report.compared import Compared
from layerdiff_server.analysis.report.triggers import RowFacts, find_trigger, replica_name

_LISTED_REQUESTS = 1000
_NAMED = 3


def add_affected(culprit: Culprit, suspect: Suspect, compared: Compared, find_rule: bool) -> None:
    numbers, bad = compared.rows.sorted_out(suspect.fault, compared.evidence)
    if not bad.any():
        return
    run, pairs = compared.alignment.candidate, [compared.rows.pairs[n] for n in numbers.tolist()]
    ours = [pair.candidate[0] for pair in pairs]
    others, is_audit = ours, isinstance(compared.alignment, Copies)
    undecided = _undecided(pairs, bad) if is_audit else np.zeros(len(bad), bool)
    wrong = [ours[row] for row in np.flatnonzero(bad & ~undecided)]
    outvoted = set(map(_request, wrong))
    doubtful = [
        side[0]
        for pair in (pairs[row] for row in np.flatnonzero(bad & undecided))
        if outvoted.isdisjoint((_request(pair.candidate[0]), _request(pair.baseline[0])))
        for side in (pair.baseline, pair.candidate)
    ]
    requests = list(dict.fromkeys(map(_request, wrong + doubtful)))
    culprit.requests = [name for _, name in requests[:_LISTED_REQUESTS]]
    culprit.requests_affected = len(requests)
    if len({ref.frame.stream for ref in run.passes}) > 1:
        streams = dict.fromkeys(stream for stream, _ in requests)
        culprit.replicas = [replica_name(run.streams[stream]) for stream in streams]
    if is_audit:
        others = [
            p.baseline[0] if u else p.candidate[0] for p, u in zip(pairs, undecided, strict=True)
        ]
        culprit.explanation = f"{_vote(wrong, doubtful)} {culprit.explanation}"
        culprit.signs += ["outvoted"] * bool(wrong) + ["no_majority"] * bool(doubtful)
    if find_rule and not bad.all():
        facts = RowFacts(run, ours)
        culprit.trigger = find_trigger(facts, RowFacts(run, others) if is_audit else facts, bad)


def _request(occurrence: TokenOccurrence) -> tuple[str, str]:
    ref = occurrence.ref
    return ref.frame.stream, ref.request_of(int(occurrence.token["sequence"]))


def _undecided(pairs: list[TokenPair], bad: Flags) -> Flags:
    """The rows of the prefixes whose reference has no majority, or could have had none."""
    groups: dict[int, list[int]] = {}
    for row, pair in enumerate(pairs):
        groups.setdefault(id(pair.baseline), []).append(row)
    undecided = np.zeros(len(pairs), bool)
    for rows in groups.values():
        own, *weights = votes([pairs[rows[0]].baseline, *(pairs[row].candidate for row in rows)])
        against = float(np.dot(weights, bad[rows]))
        undecided[rows] = len(rows) == 1 or own + sum(weights) - against <= against + 1e-9
    return undecided


def _vote(wrong: list[TokenOccurrence], doubtful: list[TokenOccurrence]) -> str:
    def named(occurrences: list[TokenOccurrence]) -> str:
        requests = list(dict.fromkeys(map(_request, occurrences)))
        listed = "; ".join(name for _, name in requests[:_NAMED])
        return f"{counted(len(requests), 'request')} ({listed}{'; …' * (len(requests) > _NAMED)})"

    sentences = []
    if wrong:
        sentences.append(f"In {named(wrong)}, it disagrees with most copies of the same prefix.")
    if doubtful:
        sentences.append(
            f"Copies in {named(doubtful)} differ, and no majority shows which is right."
        )
    return " ".join(sentences)
