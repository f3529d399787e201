from datetime import datetime, timedelta

from sqlalchemy import update

from layerdiff_server.store.db import schema
from tests.server.harness import check
from tests.support.servers import send_frames
from tests.support.synthetic import synthetic_frames


def listed(api, **query):
    return [item["run"] for item in api.ok("GET", "regressions", **query)["items"]]


def counts(api, **query):
    page = api.ok("GET", "regressions", **query)
    return page["total"], page["pending"], page["inconclusive"], page["passed"]


def test_runs_are_pending_then_judged_and_judged_again_under_a_new_baseline(api):
    api.record("base")
    api.record("same")
    api.record("bad", fault="layers.2")
    assert counts(api) == (0, 0, 3, 0)  # nothing was compared, which is no pass

    api.ok("PUT", "baseline", {"run": "base"})
    assert counts(api) == (0, 2, 0, 0)
    api.catch_up()
    assert counts(api) == (1, 0, 0, 1)
    (item,) = api.ok("GET", "regressions")["items"]
    assert (item["run"], [c["module"] for c in item["culprits"]]) == ("bad", ["layers.2"])
    standing = [(r["verdict"], r["is_baseline"]) for r in api.ok("GET", "runs")["items"]]
    assert standing == [("regression", False), ("identical", False), (None, True)]
    assert api.names(verdict="identical") == ["same"]

    api.ok("PUT", "baseline", {"run": "bad"})
    assert counts(api) == (0, 2, 0, 0)
    api.catch_up()
    assert listed(api) == ["same", "base"]


def test_the_baseline_is_the_run_and_not_its_name(api):
    first = api.record("nightly")
    api.ok("PUT", "baseline", {"run": "nightly"})
    second = api.record("nightly", fault="layers.1")
    api.catch_up()
    page = api.ok("GET", "regressions")
    assert (page["baseline"]["id"], page["items"][0]["run_id"]) == (first, second)


def test_a_baseline_that_grows_or_an_upgrade_has_the_runs_judged_again(api):
    base = list(synthetic_frames("base"))
    send_frames(api, base[:1])
    api.record("same")
    api.ok("PUT", "baseline", {"run": "base"})
    api.catch_up()
    send_frames(api, base[1:])
    assert counts(api) == (0, 1, 0, 0)
    api.catch_up()
    assert counts(api) == (0, 0, 0, 1)

    with api.store.db.write() as connection:
        connection.execute(update(schema.comparisons).values(analysis_version=0))
    assert counts(api) == (0, 1, 0, 0)
    api.catch_up()
    assert counts(api) == (0, 0, 0, 1)


def test_filters(api):
    api.record("base")
    api.record("early", fault="layers.1", tags=("gpu",))
    api.record("late", fault="layers.4")
    api.record("checked", events=[check("layers.5")])
    api.record("foreign", fault="layers.1", project="other")
    api.ok("PUT", "baseline", {"run": "base"})
    api.catch_up()
    late = datetime.fromisoformat(api.ok("GET", "runs/late")["started_at"].replace("Z", "+00:00"))
    middle = (late - timedelta(microseconds=5)).isoformat()

    assert listed(api) == ["checked", "late", "early"]
    assert listed(api, limit=1, offset=1) == ["late"]
    assert listed(api, tag="gpu") == listed(api, until=middle) == ["early"]
    assert listed(api, since=middle) == listed(api, module="layers:4-5") == ["checked", "late"]
    assert listed(api, module="layers.1") == ["early"]
    assert counts(api, module="absent") == (0, 0, 0, 0)


def test_a_failed_check_is_listed_with_no_baseline(api):
    failures = [check("mlp", calls=3, message="off by 2\0"), check("mlp"), check("attn", "passed")]
    api.record("checked", events=failures)
    api.record("clean", events=[check("mlp", "passed")])
    (item,) = api.ok("GET", "regressions")["items"]
    assert (item["run"], item["culprits"]) == ("checked", [])
    assert [failure["module"] for failure in item["failed_checks"]] == ["mlp"]
    assert api.ok("GET", "runs/checked")["failed_checks"] == 4


def test_project_settings_apply_to_its_comparisons(api):
    api.record("base")
    api.record("int8", noise=0.02)
    api.record("bad", fault="layers.2")
    api.ok("PUT", "baseline", {"run": "base"})
    api.ok("PUT", "settings", {"noise": "int8"})
    api.catch_up()
    assert listed(api) == ["bad"]
    assert api.ok("GET", "compare", candidate="bad")["noise"]["name"] == "int8"
    assert api.ok("GET", "compare", candidate="bad", noise="")["noise"] is None
    assert api.ok("GET", "compare", baseline="bad", candidate="base")["noise"] is None

    settings = api.ok("PUT", "settings", {"options": {"limits": {"*": 10}}})
    assert settings["noise"]["name"] == "int8"
    api.catch_up()
    assert counts(api) == (0, 0, 0, 2)
    api.refused(422, "PUT", "settings", {"options": {"limits": {"a&": 1}}})
    api.refused(422, "PUT", "settings", {"noise": api.record("foreign", project="other")})
    assert api.ok("GET", "settings") == settings
