import json

import pytest

from layerdiff.debugger.config import ConfigError, load_config
from layerdiff_core import notices

CLEAN = {
    "task": "tensor",
    "dump_path": "dumps/a",
    "level": "mix",
    "rank": [],
    "step": [0, "4-6"],
    "enable_dataloader": True,
    "async_dump": False,
    "statistics": {"list": ["unused"]},
    "tensor": {"scope": [], "list": ["mlp", "Attention"], "data_mode": ["forward"]},
}
TEXT = json.dumps(CLEAN, indent=2)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())

    def load(content, **arguments):
        path = tmp_path / "config.json"
        content = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, **arguments)

    return load


def test_a_clean_file(load, capsys):
    config = load(CLEAN)
    assert (config.task, config.level, config.list) == ("tensor", "mix", ("mlp", "Attention"))
    assert [step for step in range(9) if step in config.step] == [0, 4, 5, 6]
    assert 3 in config.rank
    assert [config.records(mode) for mode in ("forward", "backward", "input")] == [1, 0, 1]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "typed",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", " # a note\n").replace("true", "TRUE"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " // a note, with 'quotes\n"),
        TEXT.replace('"4-6"', '" 4 – 6 ",').replace("\n}", ",\n}"),
        TEXT.replace('"task"', '" Task"').replace('"mix"', '"MIX "').replace("_path", "-Path"),
        TEXT.replace('"mix"', "'mix'").replace("true", '"Yes"').replace("  ", "\xa0"),
        repr(CLEAN),
        CLEAN | {"step": "0, 4-6,", "rank": None, "_comment": "ours"},
        CLEAN | {"tensor": {"list": "mlp, Attention,", "data_mode": "Forward"}},
    ],
)
def test_typed_forms_equal_the_clean_one(load, capsys, typed):
    assert load(typed) == load(CLEAN)
    assert not capsys.readouterr().err


def test_text_in_strings_is_left_alone(load):
    assert str(load({"dump_path": "it's/#1,]/True"}).dump_path) == "it's/#1,]/True"


def test_arguments_win(load):
    config = load(CLEAN, task="Statistics", level="l0", step=range(2), dump_path=None)
    assert (config.level, config.list, config.dump_path.name) == ("L0", ("unused",), "a")
    assert [step for step in range(9) if step in config.step] == [0, 1]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ({"levle": "L1"}, "Closest: level."),
        ({"statistics": {"scopes": []}}, "Closest: scope."),
        ({"list": ["mlp"]}, "belongs under statistics"),
        ({"statistics": {"step": [1]}}, "top level"),
    ],
)
def test_an_unknown_key_warns(load, capsys, content, advice):
    assert load(content) == load({})
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"task": "statistic"}, "task is 'statistic'. Closest: statistics"),
        ({"task": "run_ut"}, "check_ops"),
        ({"level": "L2"}, "L0, L1, mix, debug"),
        ({"step": [-1]}, "step is"),
        ({"step": ["6-4"]}, "step is"),
        ({"rank": [None]}, "rank is"),
        ({"statistics": ["mlp"]}, "must be an object"),
        ({"statistics": {"scope": ["a", "b", "c"]}}, "first and the last"),
        ({"task": "grad_probe", "grad_probe": {"bounds": [0, "nan"]}}, "finite"),
        ('{"level": "L0",\n"level": "L1"}', "twice"),
        ('{"level": "L0",\n"Level": "L1"}', "twice"),
        ('{\n/* a\nnote */\n"level" "L0"}', "line 4"),
        (b'{"dump_path": "caf\xe9"}', "UTF-8"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        ('{\n"level": “mix”}', "line 2"),
        ("[]", "not a JSON object"),
    ],
)
def test_a_bad_value_names_the_cause(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.json"):
        load_config(tmp_path / "absent.json")
