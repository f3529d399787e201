"""Every report is listed with its verdict, its reason and the address of its page."""

from urllib.parse import parse_qsl

from sqlalchemy import func, select

from layerdiff_server.jobs.comparer import QUEUED_JOBS
from layerdiff_server.store.comparisons.queue import KEPT_WINDOWS
from layerdiff_server.store.db.schema import comparisons
from tests.server.harness import check
from tests.support.servers import send_frames
from tests.support.synthetic import synthetic_frames

GATED = {"gates": {"max_kl": 1e-9}}


def opened(api, address):
    query = dict(parse_qsl(address.removeprefix("compare?"), keep_blank_values=True))
    return api.ok("GET", "views/comparison", **query)["report"]


def rows(api):
    with api.store.db.read() as connection:
        return connection.scalar(select(func.count()).select_from(comparisons))


def test_each_kind_is_listed_and_its_address_opens_it(api):
    api.record("base")
    api.record("bad", fault="layers.2")
    api.record("other")
    api.ok("PUT", "baseline", {"run": "base"})
    api.catch_up()
    api.ok("GET", "runs/bad/audit")
    pair = {"baseline": "other", "candidate": "bad"}
    api.ok("GET", "compare", **pair, since="1h", options='{"gates": {"max_kl": 1e-9}}')
    assert api.ok("GET", "reports")["items"][0]["failed_gates"] == ["--max-kl"]
    report = api.ok("GET", "compare", **pair) | {"conditions": [{"name": "lora", "tokens": 0}]}
    saved = api.ok("POST", "reports", {"kind": "check", "report": report})["address"]

    listed = api.ok("GET", "reports", run="bad")["items"]
    assert [(each["kind"], each["verdict"]) for each in listed] == [
        ("check", "regression"),  # and not also the comparison behind it
        ("comparison", "regression"),
        ("audit", "inconclusive"),
        ("comparison", "regression"),
    ]
    assert listed[0]["address"] == saved and opened(api, saved)["conditions"][0]["name"] == "lora"
    before = rows(api)
    for entry in listed:
        shown = opened(api, entry["address"])
        assert (shown["verdict"], shown["summary"]) == (entry["verdict"], entry["summary"])
    assert rows(api) == before
    assert api.ok("POST", "links", {"candidate": "bad"})["address"] == listed[-1]["address"]
    assert api.ok("GET", "reports", standing=False)["total"] == 3
    assert api.ok("GET", "reports", run="bad", limit=2, offset=1)["items"] == listed[1:3]

    assert not any(entry["outdated"] for entry in listed)
    api.ok("PUT", "settings", {"options": {"gates": {"min_top1": 0.5}}})
    assert api.ok("GET", "reports", run="bad")["items"][1]["outdated"]

    api.ok("DELETE", "runs/other")
    assert opened(api, saved)["culprits"] == report["culprits"]
    page = api.get(f"/api/v1/export/comparison.html?{saved.partition('?')[2]}")
    assert '"lora"' in page.raise_for_status().text
    api.ok("DELETE", "runs/bad")
    assert api.ok("GET", "reports")["total"] == 0


def test_a_saved_report_is_checked_and_stays_in_its_project(sqlite_api):
    api = sqlite_api
    api.record("base")
    api.record("bad", fault="layers.2")
    report = api.ok("GET", "compare", baseline="base", candidate="bad")
    body = {"kind": "check", "report": report}
    forged = body | {"report": report | {"verdict": "identical"}}
    assert "reasons do not give" in api.refused(422, "POST", "reports", forged)
    assert "kind" in api.refused(422, "POST", "reports", {"report": report})
    report_id = api.ok("POST", "reports", body)["address"].rpartition("=")[2]
    outsider = api.stranger(api.new_token("admin", project="other")["token"])
    assert outsider.post("/api/v1/reports", json=body).status_code == 404
    for path in (f"reports/{report_id}", f"views/comparison?report={report_id}"):
        assert outsider.get(f"/api/v1/{path}").status_code == 404


def test_a_run_names_its_failed_gate_and_is_found_by_its_badge(sqlite_api):
    api = sqlite_api
    api.record("base")
    api.record("gated", noise=1e-3)
    api.ok("PUT", "baseline", {"run": "base"})
    api.ok("PUT", "settings", {"options": GATED})
    first, _, last = synthetic_frames("lost")
    last.events.append(check("mlp"))
    send_frames(api, [first, last])
    api.catch_up()
    run = api.ok("GET", "runs/gated")
    assert run["failed_gates"] == ["--max-kl"] and "--max-kl" in run["summary"]
    assert api.ok("GET", "runs/lost")["verdict"] == "inconclusive"
    assert api.names(verdict="inconclusive") == ["lost"]


def test_a_reader_cannot_fill_the_queue_or_the_store(api):
    api.record("base", modules=1, tokens=2)
    api.record("run", modules=1, tokens=2)
    pair = {"baseline": "base", "candidate": "run"}
    for _ in range(10):
        api.ok("GET", "views/comparison", **pair, since="1h")
    assert rows(api) <= 2  # the polls may straddle one step of time

    reader = api.stranger(api.new_token("read")["token"])
    bodies = [pair | {"since": f"2020-01-01T00:00:{n:02}Z"} for n in range(QUEUED_JOBS + 2)]
    codes = [reader.post("/api/v1/comparisons", json=body).status_code for body in bodies]
    assert codes == [202] * QUEUED_JOBS + [429] * 2
    assert reader.post("/api/v1/comparisons", json=bodies[0]).status_code == 202
    api.ok("POST", "comparisons", pair)  # another token is not held up
    api.catch_up()
    assert reader.post("/api/v1/comparisons", json=bodies[-1]).status_code == 202
    assert rows(api) == KEPT_WINDOWS + 2
