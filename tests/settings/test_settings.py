import re
from pathlib import Path

import pytest

from layerdiff_core.config import settings

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("value", ["1", "TRUE", " Yes ", '"on"', "\ufeff1\r", "'true'\r\n"])
def test_flags_as_people_write_them(value, monkeypatch, capsys):
    monkeypatch.setenv("LAYERDIFF_ENABLE", value)
    assert settings.flag("ENABLE") and settings.flag("LAYERDIFF_ENABLE")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "value", ["1572864", "1.5MB", "1.5 mib", "1536k", "1,572,864", "1_572_864B"]
)
def test_sizes(value, monkeypatch):
    monkeypatch.setenv("LAYERDIFF_SPOOL_BYTES", value)
    assert settings.size("SPOOL_BYTES") == 1536 << 10


@pytest.mark.parametrize(
    ("read", "name", "value"),
    [
        (settings.flag, "ENABLE", "maybe"),
        (settings.size, "SPOOL_BYTES", "-1"),
        (settings.ENVIRONMENT.integer, "THIN", "1,5"),
        (settings.rules, "INCLUDE", "layers:9-1"),
        (lambda _: settings.steps(), "STEPS", "soon"),
    ],
)
def test_a_bad_value_gives_one_warning_and_the_default(read, name, value, monkeypatch, capsys):
    default = read(name)
    monkeypatch.setenv(f"LAYERDIFF_{name}", value)
    assert read(name) == read(name) == default
    (line,) = capsys.readouterr().err.splitlines()
    assert f"LAYERDIFF_{name}={value!r}" in line and "Write" in line
    assert [f"layerdiff: {text}" for text in settings.bad_values()] == [line]


def test_one_means_everything_for_a_switch_and_a_layer_for_a_filter(monkeypatch):
    monkeypatch.setenv("LAYERDIFF_FULL", "1")
    monkeypatch.setenv("LAYERDIFF_INCLUDE", "1")
    monkeypatch.setenv("LAYERDIFF_SHADOW", "off")
    assert settings.rules("FULL").matches("lm_head")
    assert [settings.rules("INCLUDE").matches(path) for path in ("lm_head", "h.1")] == [False, True]
    assert settings.rules("SHADOW") is None


def test_context_is_typed_and_a_bad_item_spares_the_rest(capsys):
    context = settings.parse_context(
        '" phase = decode, layer=3,t=0.5,id=007,ok=True,oops,q=a=b,"\r'
    )
    assert context == {"phase": "decode", "layer": 3, "t": 0.5, "id": "007", "ok": True, "q": "a=b"}
    assert "'oops' is ignored" in capsys.readouterr().err


def test_unknown_names_get_the_closest_match_once(monkeypatch, capsys):
    monkeypatch.setenv("LAYERDIFF_ENABLED", "1")
    monkeypatch.setenv("layerdiff_tokn", "hunter2")
    monkeypatch.setenv("LAYERDIFF_INTERNAL_ANYTHING", "1")
    monkeypatch.setenv("LAYERDIFF_SERVICE_HOST", "added by Kubernetes")
    settings.warn_unknown()
    settings.warn_unknown()
    first, second = capsys.readouterr().err.splitlines()
    assert "LAYERDIFF_ENABLED" in first and "Closest: LAYERDIFF_ENABLE." in first
    assert "Closest: LAYERDIFF_TOKEN." in second and "hunter2" not in second


def test_the_token_comes_from_the_variable_and_then_the_store(monkeypatch):
    assert settings.token() is None
    assert not settings.store_dir().exists()
    settings.store_dir().mkdir()
    (settings.store_dir() / "token").write_bytes(b"\xef\xbb\xbfkept\r\n")
    assert settings.token() == "kept"
    monkeypatch.setenv("LAYERDIFF_TOKEN", "Bearer given")
    assert settings.token() == "given"


def test_every_setting_is_documented_with_its_default():
    page = (REPOSITORY / "docs/settings.md").read_text()
    rows = dict(re.findall(r"^\| `LAYERDIFF_(\w+)` \|.*\|(.*)\|$", page, re.MULTILINE))
    assert set(rows) == set(settings.SETTINGS)
    for name, setting in settings.SETTINGS.items():
        assert setting.default in rows[name], name


def test_the_code_and_the_docs_name_only_settings_in_the_table():
    folders = ("agent", "analysis", "cli", "client", "core", "server")
    files = [path for folder in folders for path in (REPOSITORY / folder).rglob("*.py")]
    files += [*(REPOSITORY / "docs").rglob("*.md"), REPOSITORY / "README.md"]
    mention = re.compile(
        r"""(?:\bLAYERDIFF_|settings\.\w+\(")(?!INTERNAL_|LAYERDIFF_)([A-Z][A-Z0-9_]+)"""
    )
    named = {(name, path.name) for path in files for name in mention.findall(path.read_text())}
    assert len(named) > len(settings.SETTINGS)
    assert {pair for pair in named if pair[0] not in settings.SETTINGS} == set()
