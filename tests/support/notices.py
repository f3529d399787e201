import pytest

from layerdiff_core import notices


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    """Each test sees the warnings that a new process would print."""
    monkeypatch.setattr(notices, "_warned", set())
