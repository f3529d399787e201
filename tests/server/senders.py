"""Concurrent senders that behave as agents do: resend a frame until it is acknowledged."""

import io
import itertools
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from layerdiff_core.events import Goodbye
from layerdiff_core.format.archive import read_archive
from layerdiff_core.format.codec import encode_frame
from tests.support.servers import wait_for
from tests.support.synthetic import synthetic_frames

TOKENS_PER_FRAME = 4
MOST_FRAMES = 100

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # spares each sender loading certificates


def frames_of(name, fault=None):
    tokens = MOST_FRAMES * TOKENS_PER_FRAME
    return synthetic_frames(name, modules=4, tokens=tokens, per_frame=TOKENS_PER_FRAME, fault=fault)


def set_baseline(server):
    """A healthy run with every token that a sender can reach."""
    first, *rest = frames_of("base")
    first.passes += [item for frame in rest for item in frame.passes]
    server.send([first])
    server.http.put("/api/v1/baseline", json={"run": "base"}).raise_for_status()


class Senders:
    """Each sends a run of its own until the block ends. Odd-numbered runs have a fault."""

    def __init__(self, servers, count=16):
        self._servers = servers
        self.acknowledged = {f"run-{index}": {} for index in range(count)}  # name, key, bytes
        self.retries = 0
        self._ending, self._aborted = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(count)

    def __enter__(self):
        self._sending = [self._pool.submit(self._send, i) for i in range(len(self.acknowledged))]
        return self

    def __exit__(self, error, *_):
        self._ending.set()
        try:
            for sending in self._sending if error is None else ():
                sending.result(120)
        finally:
            self._aborted.set()
            self._pool.shutdown()

    def wait_for_progress(self, frames=2):
        """Until every sender has had this many more frames acknowledged."""
        goals = {name: len(sent) + frames for name, sent in self.acknowledged.items()}

        def reached():
            for sending in self._sending:
                assert not sending.done(), sending.result()
            return all(len(self.acknowledged[name]) >= goal for name, goal in goals.items())

        wait_for(reached, "the senders")

    def check_stored_exactly_once(self, http):
        for name, sent in self.acknowledged.items():
            run = http.get(f"/api/v1/runs/{name}").json()
            assert (run["frames"], run["bytes"]) == (len(sent), sum(map(len, sent.values())))
            exported = io.BytesIO(http.get(f"/api/v1/runs/{name}/export").content)
            assert list(read_archive(exported)[1]) == list(sent.values())

    def check_judged_in_the_background(self, http):
        wait_for(lambda: not http.get("/api/v1/regressions").json()["pending"], "the comparisons")
        page = http.get("/api/v1/regressions").json()
        blamed = {item["run"]: [c["module"] for c in item["culprits"]] for item in page["items"]}
        assert blamed == {name: ["layers.2"] for name in list(self.acknowledged)[1::2]}
        assert page["passed"] == len(self.acknowledged) // 2
        for name, sent in self.acknowledged.items():
            report = http.get("/api/v1/compare", params={"candidate": name}).json()
            assert report["coverage"]["tokens_compared"] == len(sent) * TOKENS_PER_FRAME

    def _send(self, index):
        name = f"run-{index}"
        servers = itertools.cycle(self._servers)
        with httpx.Client(timeout=60, trust_env=False, verify=_NO_TLS) as http:
            for frame in frames_of(name, "layers.2" if index % 2 else None):
                # A run that lacks tokens of the baseline passes only if it ends in good order.
                if is_last := self._ending.is_set():
                    frame.events.append(Goodbye())
                data = encode_frame(frame)
                while not self._try(http, next(servers), data):
                    self.retries += 1
                    if self._aborted.wait(0.1):
                        return
                self.acknowledged[name][frame.key] = data
                if is_last:
                    return
                # Ever slower, so that the frames last however long the test takes.
                self._ending.wait(0.02 * frame.seq)

    def _try(self, http, server, data):
        headers = {"Authorization": f"Bearer {server.token}"}
        try:
            response = http.post(f"{server.url}/api/v1/frames", content=data, headers=headers)
        except httpx.TransportError:
            return False
        assert response.status_code in (200, 429, 503), response.text
        return response.is_success
