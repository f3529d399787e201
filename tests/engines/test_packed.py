"""Naming the rows of packed batches."""

from types import SimpleNamespace

import torch

from layerdiff.capture.state.weak import ByIdentity
from layerdiff.engines.packed import (
    History,
    PackedFeed,
    Span,
    feed_without_requests,
    note_sampling,
)
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.records import TokenFlag

PROMPT = [5, 6, 7, 8, 9]
NAMES = chain_names(seed_name(), PROMPT)


def feed(spans, ids, positions):
    return PackedFeed(spans, torch.tensor(ids), torch.tensor(positions)).tokens


def test_chunks_a_cached_prefix_and_padding_share_a_batch():
    chunked, cached = History("a", PROMPT), History("b", PROMPT)
    feed([Span(chunked, 2)], [5, 6], [0, 1])
    tokens = feed([Span(chunked, 3), Span(cached, 1)], [7, 8, 9, 9, 0, 0], [2, 3, 4, 4, 0, 0])
    assert tokens.table["name"][:4].tolist() == [*NAMES[2:], NAMES[4]]
    assert tokens.table["flags"][3:].tolist() == [TokenFlag.DECODE, *[TokenFlag.PADDING] * 2]
    assert tokens.requests == ("a", "b")


def test_rejected_draft_tokens_leave_no_trace():
    history = History("a", PROMPT[:2])
    feed([Span(history, 4)], [5, 6, 7, 99], [0, 1, 2, 3])
    # The scheduler still counts the rejected token, so its start is only a bound.
    assert feed([Span(history, 2, 4)], [8, 9], [3, 4]).table["name"].tolist() == NAMES[3:]


def test_positions_with_several_dimensions_use_the_schedulers_start():
    tokens = feed([Span(History("a", PROMPT), 2, 3)], [8, 9], [[0, 0], [1, 1], [1, 2]])
    assert tokens.table["name"].tolist() == NAMES[3:]


def test_an_unknown_prefix_or_an_adapter_matches_nothing_plain():
    names = [
        feed([Span(history, 1)], [9], [4]).table["name"][0]
        for history in (History("a", ()), History("a", ()), History("a", PROMPT, "lora", "sql"))
    ]
    assert len({*names, NAMES[4]}) == 4


def test_ids_are_read_before_the_engine_reuses_its_buffer():
    ids = torch.tensor(PROMPT)
    packed = PackedFeed([Span(History("a", PROMPT), 5)], ids, torch.arange(5))
    ids.zero_()
    assert packed.tokens.table["name"].tolist() == NAMES


def test_without_requests_only_runs_from_position_zero_are_named():
    ids, positions = torch.tensor([9, 5, 6, 5]), torch.tensor([4, 0, 1, 0])
    first, *rest = feed_without_requests(ids, positions).tokens.table["name"].tolist()
    assert rest == [NAMES[0], NAMES[1], NAMES[0]]
    assert first not in NAMES


def test_a_history_ends_with_its_request():
    class Request:
        pass

    histories, begun = ByIdentity(), []
    for _ in range(20):  # Python gives a new object the address of the one just freed
        request = Request()
        begun.append(histories.of(request, lambda _: History("a", ())))
        assert histories.of(request, None) is begun[-1]
        del request
    assert len(set(begun)) == 20


def test_each_request_says_how_it_is_decoded():
    for temperature, flag in ((0, TokenFlag.GREEDY), (0.7, TokenFlag.SAMPLED)):
        history = History("request", [5, 6])
        history.decoding = note_sampling(SimpleNamespace(temperature=temperature))
        assert history.feed([5, 6], 0, 0)["flags"].tolist() == [flag, flag]
