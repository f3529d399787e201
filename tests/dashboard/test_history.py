"""History follows each series by itself, in the order of the commits."""

import subprocess

import pytest

from layerdiff.capture.state.git import _state_of
from layerdiff_core.events import Environment
from layerdiff_core.models.git_state import GitState
from layerdiff_server.dashboard.views import history
from layerdiff_server.services import Services
from layerdiff_server.store.store import Store
from tests.server.harness import Api
from tests.support.servers import send_frames
from tests.support.synthetic import synthetic_frames

BAD = "layers.1"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Api(Services(Store.open(tmp_path_factory.mktemp("history")))) as api:
        yield api


@pytest.fixture
def lab(api, request):
    class Lab:
        project = request.node.name

        def record(self, name, commit, fault=None, dtype="float32", branch="main", **how):
            git = GitState(commit=f"{commit:x}" * 40, branch=branch, time=1000 + commit)
            frames = list(
                synthetic_frames(name, project=self.project, fault=fault, modules=3, **how)
            )
            frames[0].events[0] = Environment(values={"dtype": dtype})
            for frame in frames:
                frame.run = frame.run.model_copy(update={"git": git})
            send_frames(api, frames)

        def view(self):
            api.ok("PUT", "baseline", {"run": "base"}, project=self.project)
            api.catch_up()
            return api.ok("GET", "views/history", project=self.project)

        def stories(self):
            """Each as its series, and the commits of its start, its last good run and its fix."""
            return [
                (story["series"], *(commit_of(story[k]) for k in ("first", "after", "fixed_by")))
                for story in self.view()["stories"]
            ]

    return Lab()


def commit_of(run):
    return run and int(run["git"]["commit"][0], 16)


def test_a_pass_in_one_series_does_not_fix_another(lab):
    lab.record("base", 1)
    for commit in (1, 2, 3, 4):
        lab.record("ci", commit, BAD if commit >= 3 else None, dtype="bfloat16")
        lab.record("ci", commit)
    assert lab.stories() == [("bfloat16", 3, 2, None)]
    lab.record("ci", 5, dtype="bfloat16")
    assert lab.stories() == [("bfloat16", 3, 2, 5)]


def test_series_that_only_their_names_tell_apart(lab):
    lab.record("base", 1)
    for commit in (2, 3, 4):
        lab.record(f"fused-{commit}", commit, BAD if commit >= 3 else None)
        lab.record(f"plain-{commit}", commit)
    assert lab.stories() == [("fused", 3, 2, None)]


def test_only_a_later_commit_of_that_branch_with_as_much_coverage_is_a_fix(lab):
    lab.record("base", 1)
    lab.record("broken", 4, BAD)
    lab.record("old", 2)
    lab.record("bisect", 3, BAD)
    lab.record("again", 4)
    lab.record("short", 5, tokens=16)
    lab.record("elsewhere", 6, branch="feature")
    assert lab.stories() == [("", 3, 2, None)]
    assert [commit_of(point["run"]) for point in lab.view()["points"]] == [1, 2, 3, 4, 4, 5, 6]
    lab.record("fixed", 7)
    assert lab.stories() == [("", 3, 2, 7)]


def test_with_the_baseline_recorded_last_and_the_break_on_another_page(lab, monkeypatch):
    monkeypatch.setattr(history, "_PAGE", 2)
    for commit in (1, 3, 4, 5, 6):
        lab.record("ci", commit, BAD if commit != 3 else None)
    lab.record("base", 2)
    assert lab.stories() == [("", 4, 3, None)]
    assert [commit_of(point["run"]) for point in lab.view()["points"]] == [5, 6]


def test_the_agent_records_what_orders_commits(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=n", "-c", "user.email=n@example.com"]
        subprocess.run(["git", *identity, *words], check=True, capture_output=True, cwd=tmp_path)

    git("init", "--initial-branch=main", "whole")
    for _ in range(3):
        git("-C", "whole", "commit", "--allow-empty", "--message=m")
    git("clone", "--depth=1", (tmp_path / "whole").as_uri(), "shallow")
    whole, shallow = _state_of(tmp_path / "whole"), _state_of(tmp_path / "shallow")
    assert (whole.branch, whole.depth, shallow.depth) == ("main", 3, None)
    assert whole.time == shallow.time > 1e9
