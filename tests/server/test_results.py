import numpy as np
import safetensors.numpy

from layerdiff_core.events import CustomMetric
from tests.server.harness import check, gradient, keep_whole
from tests.support.servers import send_frames
from tests.support.synthetic import WIDTH, synthetic_frames


def test_checks_are_totalled_over_frames_with_failures_first(api):
    frames = list(synthetic_frames("run"))
    frames[0].events += [check("a", "passed", calls=2), check("b", metrics={"rel_l2": np.nan})]
    frames[2].events += [check("a", "passed", calls=3), check("b", step=9)]
    send_frames(api, frames)
    page = api.ok("GET", "runs/run/checks")
    found = [(item["module"], item["status"], item["calls"]) for item in page["items"]]
    assert found == [("b", "failed", 2), ("a", "passed", 5)]
    assert page["items"][0]["metrics"] == {"rel_l2": None}
    assert page["calls"] == {"passed": 5, "failed": 2, "skipped": 0, "error": 0}
    assert api.ok("GET", "runs/run/checks", status="passed")["total"] == 1
    assert api.ok("GET", "runs/run/checks", check="perturb")["total"] == 0


def test_custom_metrics_are_strict_json(api):
    values = [
        ("entropy", "layers.0", 1.5),
        ("entropy", "layers.1", np.inf),
        ("peak", "layers.0", 2),
    ]
    api.record("run", [CustomMetric(name=n, module=m, step=0, value=v) for n, m, v in values])

    def found(**query):
        return [item["value"] for item in api.ok("GET", "runs/run/metrics", **query)["items"]]

    assert found(name="entropy") == [1.5, None]
    assert found(module="layers.0") == [1.5, 2]
    assert found(offset=2) == [2]


def test_gradients_are_compared_by_their_share_of_equal_signs(api):
    # "8A==" is 11110000, and "wA==" is 11000000.
    api.record("base", [gradient("w", 0, "8A==", 8, norm=2), gradient("w", 1, "8A==", 4)])
    ours = [("w", 0, "8A==", 8), ("w", 1, "wA==", 4), ("new", 1, "wA==", 4)]
    api.record("run", [gradient(*fields) for fields in ours])
    items = api.ok("GET", "runs/run/gradients", baseline="base")["items"]
    found = [(i["equal_signs"], i["identical"], i["baseline_norm"]) for i in items]
    assert found == [(1, True, 2), (0.5, False, 1), (None, None, None)]
    assert api.ok("GET", "runs/run/gradients")["items"][0]["equal_signs"] is None
    api.ok("PUT", "baseline", {"run": "base"})
    assert api.ok("GET", "runs/run/gradients", parameter="w")["items"] == items[:2]


def test_whole_tensors_are_listed_and_downloaded(api):
    frames = list(synthetic_frames("run"))
    values = np.random.default_rng(0).standard_normal((8, WIDTH)).astype(np.float32)
    keep_whole(frames[1], 2, values)
    send_frames(api, frames)
    items = api.ok("GET", "runs/run/tensors")["items"]
    places = [(item["module"], item["direction"], item["step"]) for item in items]
    assert places == [("layers.1", "output", 1), ("layers.2", "input", 1)]
    assert api.ok("GET", "runs/run/tensors", module="layers.2")["items"] == items[1:]

    file = safetensors.numpy.load(api.get(f"/api/v1/runs/run/tensors/{items[0]['id']}").content)
    np.testing.assert_array_equal(file["tensor"], values)
    assert file["positions"].tolist() == list(range(8, 16))
    assert file["token_ids"].tolist() == frames[1].passes[0].tokens["id"].tolist()
    api.refused(404, "GET", f"runs/run/tensors/{items[0]['id']}0")


def test_health_follows_the_run_as_it_grows(api):
    frames = list(synthetic_frames("run"))
    keep_whole(frames[2], 3, np.full((8, WIDTH), np.nan, np.float32))
    send_frames(api, frames[:2])
    assert api.ok("GET", "runs/run/health")["items"] == []
    send_frames(api, frames[2:])
    first = api.ok("GET", "runs/run/health")["items"][0]
    assert (first["kind"], first["module"]) == ("nonfinite", "layers.2")
