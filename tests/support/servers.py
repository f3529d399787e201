"""Real `layerdiff serve` and `layerdiff worker` processes, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx
import pytest

from layerdiff_core.format.codec import MEDIA_TYPE, encode_frame


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, what="the condition", seconds=120):
    """Poll until `condition()` is true, and return its value. The limit only ends a hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return value


def send_frames(http, frames):
    """Post each frame, and return the run's id."""
    for frame in frames:
        response = http.post(
            "/api/v1/frames", content=encode_frame(frame), headers={"Content-Type": MEDIA_TYPE}
        )
        assert response.status_code == 200, response.text
    return frame.run.id


class Process:
    """One verb of the command line, with a store and a log of its own."""

    def __init__(self, verb, ready, directory, args, env):
        self.directory = Path(directory)
        self._command = [sys.executable, "-m", "layerdiff_client", verb, *args]
        self._ready = ready
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("LAYERDIFF_")}
        self._env |= {"LAYERDIFF_DIR": str(directory), "OMP_NUM_THREADS": "1", **(env or {})}
        self._log = self.directory.with_name(f"{self.directory.name}-{uuid.uuid4().hex[:6]}.log")
        self.process = None

    def start(self):
        """Also after `kill`, on the same store."""
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("a") as log:
            seen = len(self.log_text())
            self.process = subprocess.Popen(self._command, env=self._env, stdout=log, stderr=log)

        def greeting():
            assert self.process.poll() is None, self.log_text()
            return re.search(self._ready, self.log_text()[seen:])

        try:
            return wait_for(greeting, "the process to start")
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(30)
        finally:
            self.kill()

    def log_text(self):
        return self._log.read_text()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class Worker(Process):
    def __init__(self, directory, *args, env=None):
        super().__init__("worker", "taking jobs", directory, args, env)


class Server(Process):
    def __init__(self, directory, *args, env=None, token="test-admin-token"):
        """With `token=None` the server makes its own."""
        env = {**({"LAYERDIFF_TOKEN": token} if token else {}), **(env or {})}
        super().__init__(
            "serve", r"is at (\S+?:(\d+)\S*)\n", directory, [*args, "--port", "0"], env
        )
        self.token, self.http = token, None

    def start(self):
        """A restarted server keeps its port."""
        self.url, self._command[-1] = super().start().groups()
        self.token = self.token or (self.directory / "token").read_text().strip()
        self.env = {"LAYERDIFF_SERVER": self.url, "LAYERDIFF_TOKEN": self.token}
        self.http = self.http or httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.token}"},
            timeout=120,
            trust_env=False,
        )

    def send(self, frames):
        return send_frames(self.http, frames)

    def __exit__(self, *_):
        self.http.close()
        self.kill()


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server") as running:
        yield running
