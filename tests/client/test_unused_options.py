import json

from tests.client.recorded import spool_run


def notes_of(layerdiff, *flags):
    report = json.loads(layerdiff("compare", "base", "bad", "--json", *flags).out)
    return [note for note in report["notes"] if "matches no module" in note]


def test_each_entry_that_matches_no_module_is_named(layerdiff, tmp_path):
    spool_run("base")
    spool_run("bad", fault="layers.3")
    entries = {"layers.1": "layers.1", "blocks.*": "layers.*", "layers.2": ["stages.2"]}
    (tmp_path / "map.json").write_text(json.dumps(entries))
    flags = ["--limit", "layers.3=5%", "--limit", "layers.99=5%", "--class", "*.ruoter=A"]
    notes = notes_of(layerdiff, *flags, "--class", "layers:0-2=B", "--map", "map.json")
    assert [note.split('"')[1] for note in notes] == [
        "layers.99",
        "*.ruoter",
        "blocks.*",
        "stages.2",
    ]
    assert "of the baseline" in notes[-1]
    assert notes_of(layerdiff, "--limit", "layers.3=5%") == []
    assert "layers.99" in layerdiff("compare", "base", "bad", "--limit", "layers.99=5%").out
