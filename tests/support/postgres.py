"""A throwaway Postgres on loopback. Each test process starts its own."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.requirements import missing
from tests.support.servers import free_port


def _binaries():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = shutil.which("initdb") or (installed and installed[-1])
    if not initdb:
        missing("Postgres", "Install it, as with `apt-get install postgresql`.")
    return Path(initdb).resolve().parent


class Postgres:
    def __init__(self, durable=False):
        self._bin = _binaries()
        self._durable = durable
        # Not pytest's folder, which only its owner may enter. Postgres refuses to run as root.
        self._folder = Path(tempfile.mkdtemp(prefix="layerdiff-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._folder, self._user)
        self._password = uuid.uuid4().hex
        self.port = None

    def __enter__(self):
        (self._folder / "password").write_text(self._password)
        (self._folder / "password").chmod(0o644)
        options = "-U test -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        self._run("initdb", "-D", "data", *options.split())
        for tries_left in (2, 1, 0):  # another process may take the port first
            self.port = free_port()
            try:
                self.start()
                break
            except AssertionError:
                if not tries_left:
                    raise
        return self

    def __exit__(self, *_):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= "
            f"-c fsync={'on' if self._durable else 'off'} -c max_connections=200"
        )
        self._run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", options, "start")

    def crash(self):
        """Stop with no checkpoint, so that the next start recovers from the log."""
        self._run("pg_ctl", "-D", "data", "-w", "-m", "immediate", "stop")

    def new_url(self):
        """The URL of an empty schema, which is much quicker to make than a database."""
        import psycopg

        url = f"postgresql://test:{self._password}@127.0.0.1:{self.port}/postgres"
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{url}?options=-csearch_path%3D{name}"

    def _run(self, program, *args):
        command = [self._bin / program, *args]
        done = subprocess.run(
            command, cwd=self._folder, user=self._user, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as running:
        yield running
