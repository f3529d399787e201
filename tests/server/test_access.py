import re
from typing import get_args

import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy import select, update

from layerdiff_core.format.codec import encode_frame
from layerdiff_core.models.api import Scope
from layerdiff_server.services import Services
from layerdiff_server.store.db import schema
from layerdiff_server.store.store import Store
from tests.server.harness import ADMIN_TOKEN, Api
from tests.support.synthetic import synthetic_frames

PUBLIC = ("/healthz", "/readyz", "/openapi.json", "/docs", "/static/")
# Every other GET needs "read", and every other write "admin".
SCOPES = {
    ("POST", "/api/v1/frames"): {"ingest"},
    ("POST", "/api/v1/import"): {"ingest"},
    ("GET", "/api/v1/runs/{run}/control"): {"ingest", "read"},
    ("POST", "/api/v1/comparisons"): {"read"},
    ("POST", "/api/v1/links"): {"read"},
    ("POST", "/api/v1/logout"): {"read"},
    ("GET", "/api/v1/tokens"): set(),
    ("GET", "/api/v1/webhook"): set(),
    # These need "prompts" as well as "read".
    ("GET", "/api/v1/runs/{run}/export"): set(),
    ("GET", "/api/v1/runs/{run}/frames/{stream}/{seq}"): set(),
    ("GET", "/api/v1/runs/{run}/tensors/{tensor}"): set(),
    ("GET", "/api/v1/views/module/elements"): set(),
}
FROM_PAGE = {"X-Requested-With": "layerdiff"}


def guarded_routes(app):
    for route in iter_route_contexts(app.routes):
        if not route.path.startswith(PUBLIC):
            yield from ((method, route.path) for method in route.methods)


def test_every_route_needs_a_token_of_the_right_scope_and_project(sqlite_api):
    api = sqlite_api
    scoped = {s: api.stranger(api.new_token(s)["token"]) for s in get_args(Scope)}
    outsider = api.stranger(api.new_token("admin", project="other")["token"])
    routes = set(guarded_routes(api.app))
    assert {("GET", "/compare"), ("GET", "/api/v1/views/history"), *SCOPES} <= routes

    for method, pattern in sorted(routes):
        url = re.sub(r"{.*?}", "1", pattern) + "?project=default"
        allowed = {"admin"} | SCOPES.get((method, pattern), {"read"} if method == "GET" else set())
        for nobody in (api.stranger(), api.stranger("wrong")):
            assert nobody.request(method, url).status_code == 401, (method, url)
        assert outsider.request(method, url).status_code == 403, (method, url)
        for scope, client in scoped.items():
            status = client.request(method, url).status_code
            assert status not in (401, 500), (method, url, scope)
            assert (status == 403) == (scope not in allowed), (method, url, scope)


def test_a_project_token_cannot_reach_another_project_by_id(api):
    secret = api.record("secret")
    job = api.ok("POST", "comparisons", {"baseline": secret, "candidate": secret})["id"]
    other_token = api.new_token("read")["id"]
    mine = api.record("mine", project="team")
    team = api.stranger(api.new_token("admin", project="team")["token"])

    assert [run["id"] for run in team.get("/api/v1/runs").json()["items"]] == [mine]
    assert team.get("/api/v1/projects").json()["total"] == 1
    assert team.get("/api/v1/tokens").json()["total"] == 1
    for path in (
        f"runs/{secret}",
        f"runs/{secret[:10]}/export",
        f"runs/mine/gradients?baseline={secret}",
        f"compare?baseline={secret}&candidate=mine",
        f"compare?baseline=mine&candidate=mine&noise={secret}",
        f"comparisons/{job}",
        f"comparisons/{job}/report",
    ):
        assert team.get(f"/api/v1/{path}").status_code == 404, path
    assert team.delete(f"/api/v1/tokens/{other_token}").status_code == 404
    frame = encode_frame(next(synthetic_frames("intruder")))
    wider = {"name": "t", "scopes": ["read"], "project": "default"}
    for response in (
        team.post("/api/v1/frames", content=frame),
        team.post("/api/v1/tokens", json=wider),
        team.post("/api/v1/prune", json={"max_bytes": 0, "project": "default"}),
        team.put("/api/v1/webhook", json={"url": None}),
        team.get("/metrics"),
    ):
        assert response.status_code == 403, response.request
    assert team.post("/api/v1/tokens", json=wider | {"project": None}).json()["project"] == "team"
    team.post("/api/v1/prune", json={"max_bytes": 0})
    assert (api.names(), api.names(project="team")) == (["secret"], [])


def test_tokens_are_hashed_and_revoking_one_ends_its_sessions(api):
    token = api.new_token("read")
    program, browser = api.stranger(token["token"]), api.stranger()
    browser.get("/", params={"token": token["token"]})
    with api.store.db.read() as connection:
        stored = str(
            [connection.execute(select(t)).one() for t in (schema.tokens, schema.sessions)]
        )
    for secret in (token["token"], *browser.cookies.values()):
        assert secret not in stored + api.get("/api/v1/tokens").text
    assert [client.get("/api/v1/runs").status_code for client in (program, browser)] == [200, 200]
    assert browser.delete("/api/v1/baseline", headers=FROM_PAGE).status_code == 403

    api.ok("DELETE", f"tokens/{token['id']}")
    assert [client.get("/api/v1/runs").status_code for client in (program, browser)] == [401, 401]


def test_the_token_is_swapped_for_a_cookie_and_leaves_the_address(sqlite_api):
    browser = sqlite_api.stranger()
    response = browser.get(f"/compare?baseline=a%26b&token={ADMIN_TOKEN}&candidate=c")
    assert response.headers["location"] == "/compare?baseline=a%26b&candidate=c"
    cookie = response.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert ADMIN_TOKEN not in cookie and "Secure" not in cookie
    assert browser.get("/api/v1/runs").status_code == 200
    assert sqlite_api.stranger().get(f"/api/v1/runs?token={ADMIN_TOKEN}").status_code == 401
    behind_tls = browser.get(f"/?token={ADMIN_TOKEN}", headers={"X-Forwarded-Proto": "https"})
    assert "Secure" in behind_tls.headers["set-cookie"]


@pytest.mark.parametrize(
    "path", ["//elsewhere", "/%5Celsewhere", "/%2Felsewhere", "/%09/elsewhere"]
)
def test_signing_in_never_leads_to_another_site(sqlite_api, path):
    response = sqlite_api.stranger().get(f"http://test{path}?token={ADMIN_TOKEN}")
    assert re.match(r"/[a-z%]", response.headers["location"])


def test_a_wrong_token_gets_a_form_that_keeps_the_page_as_text(sqlite_api):
    query = {"baseline": '"><script>', "token": "mistyped"}
    response = sqlite_api.stranger().get("/compare", params=query, headers={"Accept": "text/html"})
    assert response.status_code == 401
    assert 'name="token"' in response.text and "&lt;script&gt;" in response.text
    assert "<script>" not in response.text and "mistyped" not in response.text
    assert "set-cookie" not in response.headers


def test_a_write_by_cookie_must_come_from_our_pages(sqlite_api):
    sqlite_api.record("run")
    browser = sqlite_api.stranger()
    browser.get(f"/?token={ADMIN_TOKEN}")
    for headers in ({}, {**FROM_PAGE, "Sec-Fetch-Site": "same-site"}):
        assert browser.delete("/api/v1/runs/run", headers=headers).status_code == 403
    preflight = browser.options("/api/v1/runs/run", headers={"Origin": "http://elsewhere"})
    assert "access-control-allow-origin" not in preflight.headers
    assert browser.delete("/api/v1/runs/run", headers=FROM_PAGE).status_code == 204


def test_a_session_ends_by_logout_age_or_a_new_admin_token(sqlite_api):
    def session():
        response = sqlite_api.stranger().get(f"/?token={ADMIN_TOKEN}")
        return {"Cookie": response.headers["set-cookie"].partition(";")[0]}

    def status(api, cookie):
        return api.stranger().get("/api/v1/runs", headers=cookie).status_code

    ended, kept = session(), session()
    sqlite_api.stranger().post("/api/v1/logout", headers=ended | FROM_PAGE)
    assert (status(sqlite_api, ended), status(sqlite_api, kept)) == (401, 200)
    with Api(Services(Store.open(sqlite_api.store.directory)), token="changed") as restarted:
        assert status(restarted, kept) == 401
    with sqlite_api.store.db.write() as connection:
        connection.execute(update(schema.sessions).values(expires_at=1))
    assert status(sqlite_api, kept) == 401


def test_a_prefix_works_whether_or_not_the_proxy_strips_it(tmp_path):
    with Api(Services(Store.open(tmp_path)), prefix="/tools/ld") as api:
        api.record("a/b")
        for prefix in ("", "/tools/ld"):
            assert api.get(f"{prefix}/api/v1/runs/a%2Fb").json()["name"] == "a/b"
            response = api.stranger().get(f"{prefix}/compare?token={ADMIN_TOKEN}")
            assert response.headers["location"] == "/tools/ld/compare"
            assert "Path=/tools/ld;" in response.headers["set-cookie"]
        links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", api.get("/tools/ld/docs").text)
        assert len(links) >= 3
        for link in links:  # so the API's page also needs no other host
            assert link.startswith("/tools/ld/") and api.stranger().get(link).status_code == 200
        assert api.get("/tools/ld").headers["location"].endswith("/tools/ld/")
