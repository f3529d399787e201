"""The requests and replicas that a culprit touched, and what they have in common."""

from itertools import compress

import numpy as np

from layerdiff_analysis.align.copies import Copies
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.blame.attribute.suspects import Suspect
from layerdiff_analysis.explain.compared import Compared
from layerdiff_analysis.explain.sides import Sides, request_of, take_sides
from layerdiff_analysis.explain.triggers import find_trigger
from layerdiff_analysis.read.schedules import replica_name, schedule_facts
from layerdiff_core.models.report import Culprit
from layerdiff_core.render.numbers import counted

_LISTED_REQUESTS = 1000
_NAMED = 3


def add_affected(culprit: Culprit, suspect: Suspect, compared: Compared, find_rule: bool) -> None:
    numbers, bad = compared.rows.sorted_out(suspect.fault, compared.evidence)
    if not bad.any():
        return
    run, pairs = compared.alignment.candidate, compared.rows.pairs
    if isinstance(compared.alignment, Copies):
        sides = take_sides(compared.alignment, pairs.listed(numbers.tolist()), bad)
    else:
        rows = compared.alignment.candidate_occurrences.listed(pairs.firsts[numbers])
        sides = Sides(rows, bad, np.ones(len(bad), bool))
    wrong, doubtful = list(compress(sides.rows, sides.is_wrong)), sides.undecided
    requests = list(dict.fromkeys(map(request_of, wrong + doubtful)))
    culprit.requests = [name for _, name in requests[:_LISTED_REQUESTS]]
    first_wrong = {request_of(each): each.ref.time for each in reversed(wrong + doubtful)}
    culprit.request_times = [first_wrong[each] for each in requests[:_LISTED_REQUESTS]]
    culprit.requests_affected = len(requests)
    if len({ref.frame.stream for ref in run.passes}) > 1:
        streams = dict.fromkeys(stream for stream, _ in requests)
        culprit.replicas = [replica_name(run.streams[stream]) for stream in streams]
    if isinstance(compared.alignment, Copies):
        culprit.explanation = f"{_judgement(sides, wrong)} {culprit.explanation}"
        culprit.signs += [sides.basis] * bool(wrong) + ["no_majority"] * bool(doubtful)
    known = sides.is_known
    if find_rule and sides.is_wrong.any() and not sides.is_wrong[known].all():
        facts = schedule_facts(run, [row.parts[0] for row in compress(sides.rows, known)])
        culprit.trigger = find_trigger(facts, sides.is_wrong[known])


def _judgement(sides: Sides, wrong: list[TokenOccurrence]) -> str:
    def named(occurrences: list[TokenOccurrence]) -> str:
        requests = list(dict.fromkeys(map(request_of, occurrences)))
        listed = "; ".join(name for _, name in requests[:_NAMED])
        return f"{counted(len(requests), 'request')} ({listed}{'; …' * (len(requests) > _NAMED)})"

    sentences = []
    if wrong and sides.basis == "plainest_schedule":
        sentences.append(
            f"In {named(wrong)}, it disagrees with plainer copies of the same prefix. Copies "
            f"{sides.condition} differ from the rest, and the plainest schedule is taken as the "
            "standard. Only `--reference` can show which side is right."
        )
    elif wrong:
        sentences.append(f"In {named(wrong)}, it disagrees with most copies of the same prefix.")
    if sides.undecided:
        where = f", with one side {sides.condition}" if sides.condition and not wrong else ""
        sentences.append(
            f"Copies in {named(sides.undecided)} differ{where}, and no majority shows which is "
            "right."
        )
    if sides.is_reversed:
        sentences.append("The figures below are of the other copies against the wrong ones.")
    return " ".join(sentences)
