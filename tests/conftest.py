import os

import pytest


@pytest.fixture(autouse=True)
def isolated_store(tmp_path, monkeypatch):
    """No test sees the user's settings or writes to the user's store."""
    for name in [name for name in os.environ if name.startswith("LAYERDIFF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LAYERDIFF_DIR", str(tmp_path / "store"))
