"""Seeded damage to a frame: it is refused with a 4xx, or it is stored and every route copes."""

import random
from collections import Counter

import pytest

from layerdiff_core.errors import FrameError
from layerdiff_core.format.codec import encode_frame
from layerdiff_core.format.whole import whole_tensors
from layerdiff_server.store.runs.ingest import checked_frame
from tests.server.frame_surgery import encode_version_1, rewritten, sections
from tests.server.harness import rich_frame
from tests.support.servers import send_frames

ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 7, 1 << 31, 1 << 40, 1 << 63, 10**30, -(10**30)),
    *(0.5, 1e308, float("nan"), float("inf")),
    *("", "\0", "\ud800", "x" * 3000, "../..", [], {}, [[]], [0, 0], {"kind": "goodbye"}),
]


def places(value):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


def mutated(data, rng):
    def change_json(header, layout):
        container, key = rng.choice(list(places(rng.choice([header, layout]))))
        if rng.random() < 0.15:
            del container[key]
        else:
            container[key] = rng.choice(ODD_VALUES)

    kind = rng.randrange(8)
    if kind >= 4:
        return rewritten(data, change_json)
    parts = sections(data)
    name = rng.choice(["rest", "rest", "body", "body", "table"]) if parts.table else "rest"
    target = bytearray(data if kind == 0 else getattr(parts, name))
    at = rng.randrange(len(target))
    if kind == 1:
        target[at : at + rng.randrange(64)] = rng.randbytes(rng.randrange(64))
    else:
        word = rng.choice(
            [b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\x80\x7f", rng.randbytes(4)]
        )
        target[at : at + 4] = word[: len(target) - at]
    return bytes(target) if kind == 0 else parts._replace(**{name: bytes(target)}).sealed()


@pytest.mark.parametrize("encode", [encode_frame, encode_version_1])
def test_the_parser_accepts_a_frame_or_raises_its_own_error(encode):
    data, outcomes = encode(rich_frame()), Counter()
    for seed in range(2500):
        try:
            frame = checked_frame(mutated(data, random.Random(seed)))
        except FrameError:
            outcomes["refused"] += 1
            continue
        outcomes["accepted"] += 1
        for item in frame.passes:
            whole_tensors(item)
            for index in range(len(item.layout.tensors)):
                item.rows_of(index)
    assert min(outcomes["accepted"], outcomes["refused"]) > 500


@pytest.mark.parametrize("encode", [encode_frame, encode_version_1])
def test_a_frame_cut_anywhere_is_refused(encode):
    data = encode(rich_frame())
    for size in range(len(data)):
        with pytest.raises(FrameError):
            checked_frame(data[:size])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the damage makes NaN and Inf
@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.sweep)]
)
def test_no_route_fails_on_what_ingest_accepted(api, seeds):
    send_frames(api, [rich_frame("base")])
    api.ok("PUT", "baseline", {"run": "base"})
    failures, accepted = [], 0
    for seed in seeds:
        data = mutated(encode_frame(rich_frame()), random.Random(seed))
        response = api.post("/api/v1/frames", content=data)
        assert response.status_code in (200, 400, 413), seed
        if response.is_success:
            accepted += 1
            run = response.json()["run_id"]
            parts = ("", "/health", "/checks", "/metrics", "/gradients", "/tensors", "/export")
            paths = [f"runs/{run}{part}" for part in parts]
            paths += [
                f"compare?baseline={a}&candidate={b}" for a, b in [("base", run), (run, "base")]
            ]
            answers = ((path, api.get(f"/api/v1/{path}")) for path in paths)
            failures += [(seed, path, a.text) for path, a in answers if not a.is_success]
    assert accepted and not failures
    api.catch_up()
    assert api.ok("GET", "regressions", limit=1000)["items"]
