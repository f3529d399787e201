import os
import uuid
from typing import NamedTuple

import pytest

from layerdiff_cli import main
from tests.support.notices import fresh_warnings  # noqa: F401
from tests.support.servers import Server


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def layerdiff(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "1000")

    def run(*argv):
        try:
            code = main([os.fspath(word) for word in argv])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("client") / "server") as server:
        yield server


@pytest.fixture
def project(shared_server, monkeypatch):
    """A new project on a real server, which the environment now points to."""
    name = uuid.uuid4().hex
    for variable, value in {**shared_server.env, "LAYERDIFF_PROJECT": name}.items():
        monkeypatch.setenv(variable, value)
    return name
