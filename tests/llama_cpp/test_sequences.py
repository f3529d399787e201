"""Which tokens a micro-batch holds, where llama.cpp's own programs cannot be made to show it."""

import numpy as np

from layerdiff.engines.llama_cpp.channel import ENTRY, NEEDS_OUTPUT
from layerdiff.engines.llama_cpp.sequences import Sequences
from layerdiff_core.naming import chain_names, seed_name


def feed(sequences, *tokens):
    """Each token is (id, position, sequence)."""
    entries = np.array([(*token, NEEDS_OUTPUT, 0) for token in tokens], ENTRY)
    return sequences.feed(entries.tobytes(), False, 1)


def name_of(*ids):
    return chain_names(seed_name(), ids)[-1]


def test_equal_tokens_of_two_sequences_keep_their_own_prefixes():
    sequences = Sequences({})
    feed(sequences, (1, 0, 0), (2, 0, 1), (3, 0, 2))
    batch = feed(sequences, (7, 1, 0), (9, 1, 2), (7, 1, 1))
    # llama.cpp may take the sequences that are numbered in a row first.
    assert batch.take([7, 7]).table["name"].tolist() == [name_of(1, 7), name_of(2, 7)]
    assert batch.take([9]).table["name"].tolist() == [name_of(3, 9)]


def test_a_micro_batch_that_two_splits_explain_is_not_guessed():
    sequences = Sequences({})
    feed(sequences, (1, 0, 0), (2, 0, 1), (3, 0, 2))
    batch = feed(sequences, (7, 1, 0), (7, 1, 2), (7, 1, 1))
    assert (batch.take([7, 7]), batch.take([7])) == (None, None)


def test_a_token_after_an_unknown_state_matches_no_run():
    names = set()
    for _ in range(2):
        sequences = Sequences({})
        feed(sequences, (1, 0, 0))
        sequences.restore(0, key=123)
        names.add(int(feed(sequences, (7, 1, 0)).take([7]).table["name"][0]))
    assert len(names - {name_of(1, 7)}) == 2
