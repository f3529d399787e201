"""A stand-in server on loopback that answers as a test tells it to."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from layerdiff_core.format.codec import decode_frame

HANG = "hang"
DISCONNECT = "disconnect"


class MockServer:
    """`answer(body)` gives a status, (status, headers), HANG or DISCONNECT for each POST."""

    def __init__(self, answer=lambda body: 200, port=0, body_limit=1 << 30, tls=None):
        self.body_limit = body_limit
        self.answer = answer
        self.control = {}
        self.requests = []  # (time, path, headers) of each POST
        self.frames = []  # those that got a 200
        self.stopping = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._http.mock = self
        self._http.handle_error = lambda *_: None  # clients are killed on purpose
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server.mock
        size = int(self.headers["Content-Length"])
        if size > mock.body_limit:
            self._reply(413, "Too large", {"Content-Type": "text/html"})
            return
        body = self.rfile.read(size)
        mock.requests.append((time.monotonic(), self.path, self.headers))
        answer = mock.answer(body)
        if answer == HANG:
            mock.stopping.wait()
        if answer in (HANG, DISCONNECT):
            return
        status, headers = answer if isinstance(answer, tuple) else (answer, {})
        if status == 200 and not headers:
            mock.frames.append(decode_frame(body))
            self._reply(200, {"run_id": mock.frames[-1].run.id, "duplicate": False})
        else:  # as a careless proxy would, it repeats the credentials
            self._reply(status, {"detail": f"No, {self.headers['Authorization']}."}, headers)

    def do_GET(self):
        self._reply(200, self.server.mock.control)

    def _reply(self, status, content, headers=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class ClosedPort:
    """A loopback port that is ours and refuses connections."""

    def __enter__(self):
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self._socket.close()


def eventually(condition, seconds=30):
    """The limit only keeps a broken build from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.01)
    return result
