"""Prompts and command lines reach only those who may see them, and only files that ask for them."""

import re

import numpy as np
import pytest
from fastapi.routing import iter_route_contexts

from layerdiff_core.events import Environment, TokenTexts
from layerdiff_core.naming import chain_names, seed_name
from layerdiff_core.rows import summarize
from layerdiff_server.jobs import announcer
from layerdiff_server.services import Services
from layerdiff_server.store.store import Store
from tests.server.harness import Api, keep_whole
from tests.support.servers import send_frames
from tests.support.synthetic import WIDTH, synthetic_frames

FIRST_ID = 7_654_000
SECRET = re.compile(r"SECRET|(?<![\w.])7654\d{3}(?![\w])")
FILES = ("markdown", "csv", "junit")


def record(api, name, ids, fault=None):
    """`layers.0` gives the token ids themselves, as a dump of `input_ids` does."""
    (frame,) = synthetic_frames(name, tokens=len(ids), per_frame=len(ids), fault=fault)
    item = frame.passes[0]
    item.tokens["id"], item.tokens["name"] = ids, chain_names(seed_name(), ids)
    item.tokens["previous"][1:] = item.tokens["name"][:-1]
    item.rows_of(1)[0] = summarize(np.float32(ids)[:, None].repeat(WIDTH, 1))
    keep_whole(frame, 2, np.ones((len(ids), WIDTH), np.float32))
    frame.events[0] = Environment(values={"command": "python serve.py --key SECRET"})
    frame.events.insert(1, TokenTexts(texts=dict.fromkeys(ids[::2], "SECRET")))
    send_frames(api, [frame])
    return frame


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Api(Services(Store.open(tmp_path_factory.mktemp("prompts")))) as api:
        ids = list(range(FIRST_ID, FIRST_ID + 24))
        record(api, "base", ids)
        api.frame = record(api, "parts", [*ids[:-1], FIRST_ID + 99], fault="layers.3")
        record(api, "shifted", [FIRST_ID + 98, *ids])
        api.ok("PUT", "baseline", {"run": "base"})
        api.catch_up()
        yield api


def answers(api, client, candidate):
    """What every GET route says of the candidate."""
    pair = {"baseline": "base", "candidate": candidate}
    places = {
        "run": candidate,
        "job": api.ok("POST", "comparisons", pair)["id"],
        "tensor": api.ok("GET", f"runs/{candidate}/tensors")["items"][0]["id"],
        **api.ok("GET", f"runs/{candidate}/frames")["items"][0],
    }
    query = {**pair, "run": candidate, "module": "layers.0", "row": 0, "column": 0}
    for route in iter_route_contexts(api.app.routes):
        if route.path.startswith("/api/") and "GET" in route.methods:
            path = re.sub("{(.*?)}", lambda name: str(places.get(name[1], 1)), route.path)
            response = client.get(path, params=query)
            assert response.status_code < 500, path
            yield route.path.removeprefix("/api/v1"), response


def telling(found):
    return {path for path, response in found if SECRET.search(response.text)}


@pytest.mark.parametrize("candidate", ["parts", "shifted"])
def test_a_read_token_gets_no_prompt_from_any_route(api, candidate):
    found = dict(answers(api, api.stranger(api.new_token("read")["token"]), candidate))
    assert telling(found.items()) == set()
    for path in ("/runs/{run}/export", "/runs/{run}/tensors/{tensor}", "/views/module/elements"):
        assert 'the scope "prompts"' in found[path].json()["detail"]
    assert found["/runs/{run}/frames/{stream}/{seq}"].status_code == 403
    assert found["/compare"].json()["verdict"] and found["/views/run/cell"].json()["module"]


def test_the_prompts_scope_gets_them(api):
    client = api.stranger(api.new_token("read", "prompts")["token"])
    found = dict(answers(api, client, "parts"))
    views = ("comparison", "comparison/heatmap", "module/series", "run/heatmap", "run/cell")
    assert telling(found.items()) >= {"/compare", *(f"/views/{view}" for view in views)}
    assert found["/runs/{run}/export"].is_success
    assert found["/runs/{run}/tensors/{tensor}"].is_success


@pytest.mark.parametrize("candidate", ["parts", "shifted"])
def test_a_file_holds_prompts_only_when_asked(api, candidate):
    reader = api.stranger(api.new_token("read")["token"])
    routes = [("compare", {"format": form}) for form in FILES] + [("export/comparison.html", {})]
    for route, query in routes:
        path, query = f"/api/v1/{route}", query | {"candidate": candidate}
        assert not SECRET.search(api.get(path, params=query).raise_for_status().text), query
        query["with_prompts"] = True
        assert reader.get(path, params=query).status_code == 403
        if query.get("format") != "csv":  # which has only the modules' rows
            assert SECRET.search(api.get(path, params=query).text), query


def test_a_webhook_holds_no_prompt(api, monkeypatch):
    posted = []
    monkeypatch.setattr(announcer, "_post", lambda url, body: posted.append(str(body)))
    api.ok("PUT", "webhook", {"url": "http://127.0.0.1/unused"})
    record(api, "hooked", list(range(FIRST_ID, FIRST_ID + 24)), fault="layers.3")
    api.catch_up()
    assert announcer.deliver_next(api.store)
    assert "layers.3" in posted[0] and not SECRET.search(posted[0])


@pytest.mark.parametrize(("age", "fix"), [("6M", "6min or 180d"), ("30", "30d"), ("1y", "30d")])
def test_an_age_that_can_be_read_two_ways_is_refused(api, age, fix):
    for route in ("regressions", "runs/base/health", "runs/base/audit"):
        assert fix in api.refused(422, "GET", route, since=age)


def test_a_long_tag_is_refused_in_plain_words(api):
    detail = api.refused(422, "PATCH", "runs/base", {"tags": ["x" * 300]})
    assert detail.endswith(f'In tags, "{"x" * 20}…" has 300 characters. The most is 200.')
