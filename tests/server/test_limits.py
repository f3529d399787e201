import json
import socket
import zlib
from contextlib import ExitStack

import pytest

from layerdiff_core.format import layout_codec, limits
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_server.api.web import guards
from tests.server.frame_surgery import Sections, rewritten
from tests.server.harness import rich_frame
from tests.support.servers import wait_for


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def calls(layout, parents):
    layout[0][:] = [["m", "M", parent, [], []] for parent in parents]


def set_item(container, key, value):
    container[key] = value


BEYOND_LIMITS = {
    "rows": (413, lambda h, layout: set_item(layout[1][0], 2, limits.FRAME_ROWS)),
    "calls": (413, lambda h, layout: calls(layout, [-1] * (limits.LAYOUT_CALLS + 1))),
    "depth": (413, lambda h, layout: calls(layout, range(-1, limits.CALL_DEPTH))),
    "module": (413, lambda h, layout: set_item(layout[0][1], 0, "m" * (limits.MODULE_LENGTH + 1))),
    "name": (400, lambda h, _: h["run"].update(name="n" * (limits.NAME_LENGTH + 1))),
    "tags": (400, lambda h, _: h["run"].update(tags=["t"] * (limits.TAGS + 1))),
    "id": (400, lambda h, _: h["run"].update(id="../" * 10 + "aa")),
    "nesting": (400, lambda h, _: h["events"][1].update(config={"deep": nested(500)})),
}


def test_a_frame_beyond_a_limit_is_refused_and_not_stored(sqlite_api):
    data = encode_frame(rich_frame())
    for name, (status, change) in BEYOND_LIMITS.items():
        response = sqlite_api.post("/api/v1/frames", content=rewritten(data, change))
        assert response.status_code == status, name
    bomb = Sections(zlib.compress(bytes(limits.HEADER_BYTES + 1), 1)).sealed()
    assert "expands beyond" in sqlite_api.post("/api/v1/frames", content=bomb).json()["detail"]
    assert sqlite_api.names() == []
    assert sqlite_api.post("/api/v1/frames", content=rewritten(data, lambda *_: None)).is_success


def test_large_layouts_do_not_pile_up_in_memory():
    data = encode_frame(rich_frame())
    for letter in "abc":
        slots = [[letter * (7 << 20), 0]]
        decode_frame(rewritten(data, lambda _, layout, s=slots: set_item(layout[0][1], 3, s)))
    assert 7 << 20 < layout_codec._cached_bytes() <= 16 << 20


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"[" * 100_000, 400),
        (b'{"run": "\\ud800"}', 422),
        (b'{"run": NaN}', 422),
        (b"\xff", 400),
        (b" " * (guards.JSON_BYTES + 1), 413),
    ],
    ids=["deep", "surrogate", "nan", "binary", "large"],
)
def test_a_bad_json_body_gets_a_clear_refusal(sqlite_api, body, status):
    for content in (body, iter([body])):  # with and without a declared length
        headers = {"Content-Type": "application/json"}
        response = sqlite_api.put("/api/v1/baseline", content=content, headers=headers)
        assert response.status_code == status
        assert isinstance(response.json()["detail"], str)


def test_overload_is_refused_and_passes(server):
    def begin_upload(size):
        connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
        connection.sendall(
            f"POST /api/v1/frames HTTP/1.1\r\nHost: test\r\nContent-Length: {size}\r\n"
            f"Authorization: Bearer {server.token}\r\n\r\nLDFR".encode()
        )
        return connection

    def answered(status):
        response = server.http.post("/api/v1/frames", content=frame)
        assert response.status_code in (200, 429)
        assert response.is_success or response.headers["Retry-After"]
        return response.status_code == status

    frame = encode_frame(rich_frame())
    with begin_upload(limits.FRAME_BYTES + 1) as oversized:
        assert oversized.recv(100).startswith(b"HTTP/1.1 413")
    for count, size in [(2, limits.FRAME_BYTES), (guards.INGEST_REQUESTS, 100)]:
        with ExitStack() as uploads:

            def overloaded(count=count, size=size, uploads=uploads):
                for _ in range(count):
                    uploads.enter_context(begin_upload(size))
                server.http.get("/api/v1/runs").raise_for_status()
                return answered(429)

            wait_for(overloaded)
        wait_for(lambda: answered(200))
    assert "Traceback" not in server.log_text()
