import json
import threading

import httpx

from layerdiff.tools.check.api import _read_stream


def test_a_token_that_unicode_calls_a_line_break_does_not_end_an_event():
    event = json.dumps({"id": "one", "choices": [{"text": "a\u2028b\x85"}]}, ensure_ascii=False)
    data = f"data: {event}\r\n\r\ndata: [DONE]\n\n".encode()
    response = httpx.Response(200, content=iter([data[:20], data[20:]]))
    assert _read_stream(response, False, threading.Event()).id == "one"
