"""The outbox against servers that misbehave."""

import base64
import itertools
import logging
import random
import shutil
import ssl
import subprocess
import threading

import pytest

from layerdiff.transport import Outbox
from layerdiff_core.config import settings
from layerdiff_core.config.connection import Address
from layerdiff_core.events import Loss
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.models.api import Control
from tests.support.mock_server import DISCONNECT, HANG, ClosedPort, MockServer, eventually
from tests.support.requirements import missing
from tests.support.synthetic import synthetic_frames

TOKEN = "a-secret-token"
FRAMES = list(synthetic_frames("run", tokens=160))


@pytest.fixture
def send(monkeypatch, capsys):
    """Writes frames to a new outbox, and checks at the end that the token was never printed."""
    opened = []

    def start(url, frames=FRAMES[:3], on_control=None):
        monkeypatch.setenv("LAYERDIFF_SERVER", url)
        opened.append(Outbox(FRAMES[0].run, FRAMES[0].stream, on_control))
        for frame in frames:
            opened[-1].write(frame.passes, frame.events)
        return opened[-1]

    monkeypatch.setenv("LAYERDIFF_TOKEN", TOKEN)
    yield start
    for outbox in opened:
        outbox.close()
    assert TOKEN not in capsys.readouterr().err


def scripted(*answers):
    remaining = itertools.chain(answers, itertools.repeat(200))
    return lambda body: next(remaining)


def steps(server):
    return [item.step for frame in server.frames for item in frame.passes]


def losses(server):
    return [event for frame in server.frames for event in frame.events if isinstance(event, Loss)]


def waiting():
    return list(spool.spooled_frames(settings.store_dir()))


def test_a_healthy_server_gets_all_in_order_and_the_host_notices_nothing(send, caplog, capsys):
    state = random.getstate()
    with MockServer(scripted(503)) as server, caplog.at_level(logging.DEBUG):
        assert send(server.url + "/prefix/").flush(30)
    assert steps(server) == [0, 1, 2] and not waiting()
    _, path, headers = server.requests[0]
    assert (path, headers["Authorization"]) == ("/prefix/api/v1/frames", f"Bearer {TOKEN}")
    assert (caplog.text, capsys.readouterr().err, random.getstate()) == ("", "", state)


@pytest.mark.parametrize("failure", [500, 502, 408, 429, DISCONNECT])
def test_passing_failures_lose_nothing(send, failure):
    with MockServer(scripted(failure, 200, failure)) as server:
        assert send(server.url).flush(30)
    assert steps(server) == [0, 1, 2] and not losses(server)


def test_retry_after_is_obeyed_even_by_a_flush(send):
    with MockServer(scripted((429, {"Retry-After": "1"}))) as server:
        assert send(server.url).flush(30)
    assert server.requests[1][0] - server.requests[0][0] >= 1


@pytest.mark.parametrize(
    "answer",
    [401, 403, 404, (302, {"Location": "/login"}), (200, {"Content-Type": "text/html"})],
)
def test_frames_that_are_denied_stay_in_the_spool(send, answer, capsys):
    with MockServer(lambda body: answer) as server:
        outbox = send(server.url)
        assert not outbox.flush(3600)  # it does not wait for what will not happen
        assert len(waiting()) == 3
        (warning,) = capsys.readouterr().err.splitlines()
        assert "Check" in warning and TOKEN not in warning
        server.answer = lambda body: 200
        eventually(lambda: outbox.flush(30))
    assert steps(server) == [0, 1, 2]


def test_a_server_that_starts_later_gets_everything_with_its_new_token(send, monkeypatch):
    monkeypatch.delenv("LAYERDIFF_TOKEN")
    with ClosedPort() as closed:
        outbox = send(closed.url)
        assert not outbox.flush(3600)
    (settings.store_dir() / "token").write_text(TOKEN)

    def answer(body):
        return 200 if server.requests[-1][2]["Authorization"] else 401

    with MockServer(answer, closed.port) as server:
        eventually(lambda: outbox.flush(30))
    assert steps(server) == [0, 1, 2]


@pytest.mark.parametrize("status", [400, 409, 413])
def test_a_refused_frame_is_set_aside_and_counted(send, status):
    with MockServer(scripted(status)) as server:
        assert send(server.url).flush(30)
        eventually(lambda: losses(server))
    assert steps(server) == [1, 2]
    assert [(loss.frames, loss.passes) for loss in losses(server)] == [(1, 1)]
    (refused,) = spool.refused_frames(settings.store_dir())
    assert decode_frame(refused.read_bytes()).seq == 0
    assert str(status) in spool.refusal_reason(refused) and TOKEN not in spool.refusal_reason(
        refused
    )


def test_frames_shrink_to_fit_a_proxys_limit(send):
    passes = [item for frame in FRAMES for item in frame.passes]
    with MockServer(lambda body: 413 if len(body) > 200_000 else 200) as server:
        outbox = send(server.url, [])
        for _ in range(2):
            outbox.write(passes, FRAMES[0].events[:1])
            eventually(lambda: outbox.flush(30) and losses(server))
    assert steps(server) == list(range(len(passes)))
    assert sum(loss.passes for loss in losses(server)) == len(passes)


def test_a_frame_that_always_breaks_the_server_lets_the_others_pass(send):
    with MockServer(lambda body: 500 if decode_frame(body).seq == 0 else 200) as server:
        send(server.url)
        eventually(lambda: len(waiting()) == 1)
        assert steps(server) == [1, 2]
        server.answer = lambda body: 200


def test_with_no_usable_disk_frames_stream_from_bounded_memory(send, monkeypatch):
    settings.store_dir().write_text("a file where the folder should be")
    monkeypatch.setenv("LAYERDIFF_QUEUE_BYTES", "60KB")
    release = threading.Event()
    with MockServer(lambda body: release.wait() and 200) as server:
        outbox = send(server.url, FRAMES)
        release.set()
        assert outbox.flush(30)
    assert steps(server) == [0, 1, 2, 3]
    assert sum(loss.passes for loss in losses(server)) == len(FRAMES) - 4


def test_close_returns_while_the_server_hangs_and_says_what_is_left(send, capsys):
    with MockServer(lambda body: HANG) as server:
        send(server.url).close()
        assert "left in the spool: 3" in capsys.readouterr().err
    assert len(waiting()) == 3


def test_a_proxy_is_not_used_for_loopback(send, monkeypatch):
    with MockServer() as server, MockServer() as proxy:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        assert send(server.url.removeprefix("http://")).flush(30)
    assert steps(server) == [0, 1, 2] and not proxy.requests


def test_another_host_is_reached_through_the_proxy(send, monkeypatch):
    with MockServer() as proxy:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        monkeypatch.setattr(Address, "is_loopback", False)
        with ClosedPort() as elsewhere:
            assert send(elsewhere.url).flush(30)
    _, path, headers = proxy.requests[0]
    assert path == f"{elsewhere.url}/api/v1/frames"
    assert headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


def test_tls_is_verified(send, monkeypatch, tmp_path, capsys):
    if not shutil.which("openssl"):
        missing("openssl", "Install it with the system's package manager.")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with MockServer(tls=context) as server:
        untrusting = send(server.url)
        assert not untrusting.flush(30) and not server.requests
        assert "certificate verify failed" in capsys.readouterr().err
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert send(server.url).flush(30)
    assert steps(server) == [0, 1, 2]


def test_a_refusal_before_the_body_is_read_is_understood(send):
    large = next(synthetic_frames("large", tokens=4000, per_frame=4000))
    with MockServer(body_limit=1 << 20) as server:
        assert send(server.url, [large, FRAMES[1]]).flush(30)
        eventually(lambda: losses(server))
    assert steps(server) == [1] and "413" in losses(server)[0].reason


def test_a_bad_address_or_token_gives_a_warning_and_keeps_the_frames(send, monkeypatch, capsys):
    send(f"ftp://127.0.0.1/?token={TOKEN}")
    with MockServer() as server:
        monkeypatch.setenv("LAYERDIFF_TOKEN", f"{TOKEN}\nmore")
        assert not send(server.url).flush(30)
    address, token = capsys.readouterr().err.splitlines()
    assert "LAYERDIFF_SERVER" in address and "line break" in token and TOKEN not in address + token
    assert len(waiting()) == 3


def test_control_arrives_through_the_server(send):
    seen = []
    with MockServer() as server:
        server.control = {"include": "*.mlp"}
        send(server.url, on_control=seen.append)
        assert eventually(lambda: seen) == [Control(include="*.mlp")]


def test_frames_are_sent_even_if_no_thread_can_start(send, monkeypatch):
    start = threading.Thread.start

    def refuse_ours(thread):
        if thread.name.startswith("layerdiff"):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse_ours)
    with MockServer(scripted(503)) as server:
        assert send(server.url).flush(30)
    assert steps(server) == [0, 1, 2]
