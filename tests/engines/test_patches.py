"""Applying an engine's table of patches without harming it, and checking it against its sources."""

import json
import sys
import textwrap
from types import ModuleType, SimpleNamespace

import pytest
from torch import nn

from layerdiff.capture.hooks.compiled import engine_probes
from layerdiff.engines import installed, watching
from layerdiff.engines.patches import TABLES, TRANSFORMERS, Patch, Table
from layerdiff.engines.sglang import SglangAdapter
from layerdiff.engines.transformers_serve import TransformersAdapter
from layerdiff.engines.vllm import VllmAdapter
from layerdiff.engines.vllm_cache import separate_cache

STEP = Patch("demo_engine:Runner", "step", "stepping", "steps are lost", parameters=("value",))
LOAD = Patch("demo_engine:Runner", "load", "loading", "loading is slow", blocks=False)
DEMO = Table("Demo", "numpy", (1, 0), (1, 2), (STEP, LOAD))


@pytest.fixture
def said(monkeypatch):
    lines = {}
    monkeypatch.setattr(
        watching, "report_unseen", lambda why, fix, blocks: lines.update({f"{why} {fix}": blocks})
    )
    return lines


@pytest.fixture
def runner(monkeypatch):
    class Runner:
        def step(self, value):
            return 1 / value

        def load(self):
            return "loaded"

    monkeypatch.setitem(sys.modules, "demo_engine", SimpleNamespace(Runner=Runner))
    return Runner


class Adapter:
    def __init__(self, fails=""):
        self.fails, self.results = fails, []

    def stepping(self, runner, value):
        if self.fails == "before":
            raise ValueError("a secret prompt")
        self.results.append((yield))
        assert self.fails != "after"

    def loading(self, runner):
        self.results.append((yield))


@pytest.mark.parametrize("fails", ["before", "after", "signature"])
def test_a_watcher_that_fails_costs_only_its_own_loss(fails, runner, said):
    adapter = Adapter(fails)
    if fails == "signature":
        adapter.stepping = lambda: None
    watching.Engine(DEMO, adapter).apply()
    assert runner().step(4) == 0.25
    with pytest.raises(ZeroDivisionError):
        runner().step(0)
    assert runner().load() == adapter.results[-1] == "loaded"
    [(line, blocks)] = said.items()
    assert "so steps are lost. Use Demo 1.0 to 1.2" in line
    assert blocks
    assert "secret" not in line


def test_a_method_that_is_gone_is_told_to_every_run_that_uses_the_engine(runner, said):
    del runner.load
    adapter = Adapter()
    engine = watching.Engine(DEMO, adapter)
    engine.apply()
    assert not said
    assert [runner().step(2)] == adapter.results
    for _ in range(2):
        engine.report()
        line, blocks = said.popitem()
        assert "has no attribute 'load'), so loading is slow" in line
        assert not blocks


def test_what_one_step_lost_is_not_held_against_later_runs(said):
    engine = watching.Engine(DEMO, Adapter())
    engine.lose_now("a step is lost", KeyError("request"))
    [(line, blocks)] = said.items()
    assert "(KeyError), so a step is lost" in line
    assert blocks
    said.clear()
    engine.report()
    assert not said


def test_a_platform_that_overrides_a_method_is_followed(runner):
    class Platform(runner):
        def step(self, value):
            return -value

    adapter = Adapter()
    engine = watching.Engine(DEMO, adapter)
    engine.apply()
    for _ in range(2):
        engine.follow(Platform())
    assert [Platform().step(2), Platform().load()] == adapter.results == [-2, "loaded"]


def test_every_patch_names_a_watcher_of_its_adapter():
    adapters = (VllmAdapter, SglangAdapter, TransformersAdapter)
    for table, adapter in zip(TABLES, adapters, strict=True):
        assert [each for each in table.patches if not hasattr(adapter, each.watcher)] == []


@pytest.mark.parametrize("patch", TRANSFORMERS.patches, ids=lambda patch: patch.name)
def test_each_patch_fits_the_installed_transformers(patch):
    assert installed.fault(patch) is None


@pytest.mark.parametrize(
    ("version", "body", "level", "words"),
    [
        ("1.2.1", "def step(self, value): self.order = 1", "ok", "1.2.1 is supported"),
        ("1.3.0", "def step(self, value): self.order = 1", "note", "1.3.0 is untested"),
        ("1.3.0", "def run(self, value): self.order = 1", "problem", "(the method is gone), so st"),
        ("1.3.0", "def step(self, x, value): self.order = 1", "problem", "no longer takes value"),
        ("1.2.1", "def step(self, value): return self.order", "problem", "Runner has no order"),
    ],
)
def test_the_doctor_names_the_patch_that_would_fail(
    version, body, level, words, tmp_path, monkeypatch
):
    package = f"demo_{abs(hash((version, body)))}"
    files = {
        f"{package}/__init__.py": "raise SystemExit('the doctor imports no engine')",
        f"{package}/base.py": "class Base:\n" + textwrap.indent(body, "    "),
        f"{package}/runner.py": "from .base import Base\nclass Runner(Base): pass",
        f"{package}-{version}.dist-info/METADATA": f"Name: {package}\nVersion: {version}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    cls = f"{package}.runner:Runner"
    gone = STEP._replace(cls=f"{package}.old:Runner", optional=True)
    patches = (STEP._replace(cls=cls, reads=(f"{cls} order",)), gone)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "TABLES", [DEMO._replace(package=package, patches=patches)])
    [(found, message)] = installed.findings()
    assert found == level
    assert words in message
    assert ("Runner.step would fail" in message) == (level == "problem")


def test_the_probes_join_a_users_own_config_in_every_copy_of_it():
    own = {"decode_backend": "auto"}
    config, copy, root = *(SimpleNamespace(additional_config=own) for _ in "ab"), nn.Linear(2, 2)
    root.vllm_config = copy
    separate_cache(config, root, "digest")
    assert config.additional_config == copy.additional_config == {**own, "layerdiff": "digest"}
    assert json.dumps(own) == '{"decode_backend": "auto"}'


def test_a_config_that_takes_no_key_turns_the_cache_off(monkeypatch):
    envs, vllm = ModuleType("envs"), ModuleType("vllm")
    vllm.envs, envs.__getattr__ = envs, lambda name: variables.get(name) == "1"
    variables = {}
    monkeypatch.setattr("layerdiff.engines.vllm_cache.os.environ", variables)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    separate_cache(SimpleNamespace(additional_config=object()), nn.Linear(2, 2), "digest")
    assert variables == {"VLLM_DISABLE_COMPILE_CACHE": "1"}


@pytest.mark.parametrize("fuses", [False, True])
def test_probes_sit_on_wrappers_and_keep_out_of_fusions(fuses):
    wrapper, quantized, summed = nn.Module(), nn.Linear(4, 4), nn.Linear(4, 4)
    wrapper.base_layer = summed
    quantized.weight_scale = nn.Parameter(quantized.bias[:1].detach())
    summed.reduce_results, summed.tp_size = True, 2
    places = engine_probes.choose(nn.Sequential(quantized, wrapper), fuses)
    assert [(each.path, each.input, each.output) for each in places] == [
        ("0", not fuses, True),
        ("1", True, not fuses),
    ]
