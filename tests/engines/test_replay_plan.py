"""From recorded tokens back to the steps that fed them."""

from types import SimpleNamespace

import numpy as np

from layerdiff.engines.packed import History
from layerdiff.tools.replay.plan import (
    CONDITIONED,
    NO_PREFIX,
    Script,
    Sequence,
    chunks_of,
    plan_replay,
    whole_sequences,
)
from layerdiff_core.naming import chain_names, seed_name


def step(stream, *fed):
    """One pass, from (history, start, ids) for each sequence."""
    tables = [history.feed(ids, start, index) for index, (history, start, ids) in enumerate(fed)]
    requests = tuple(history.request for history, _, _ in fed)
    recorded = SimpleNamespace(
        schedule=None, tokens=np.concatenate(tables), requests=requests, conditions=()
    )
    return chunks_of(stream, recorded)


def traffic(stream):
    first, second = History("a", [1, 2, 3]), History("b", [1, 2, 7])
    return [
        *step(stream, (first, 0, [1, 2])),
        *step(stream, (second, 2, [7]), (first, 2, [3])),
        *step(stream, (first, 3, [4]), (second, 3, [8])),
    ]


def scripts(plan):
    return [(script.prefix, script.steps) for script in plan.scripts]


def test_each_request_keeps_its_steps_and_ranks_are_replayed_once():
    plan = plan_replay(traffic("rank 0") + traffic("rank 1"))
    assert scripts(plan) == [([], [(1, 2), (3,), (4,)]), ([1, 2], [(7,), (8,)])]
    assert not plan.skipped


def test_tokens_that_ids_alone_cannot_reproduce_are_counted():
    late, tuned = History("late", [1, 2, 3]), History("tuned", [5, 6], "lora", "sql")
    plan = plan_replay(step("s", (late, 2, [3]), (tuned, 0, [5, 6])))
    assert (plan.scripts, plan.skipped) == ([], {NO_PREFIX: 1, CONDITIONED: 2})


def test_a_request_that_begins_another_is_not_fed_again():
    long, short = Script("a", [], [(1, 2, 3), (4,), (5,)]), Script("b", [1], [(2,)])
    other = Script("c", [1, 2], [(7, 8), (9,)])
    scored = chain_names(seed_name(), [1, 2, 7, 8, 9])[3:]
    assert whole_sequences([short, long, other], scored) == [
        Sequence((1, 2, 7, 8, 9), first_logits=3),
        Sequence((1, 2, 3, 4, 5), first_logits=1),
    ]
