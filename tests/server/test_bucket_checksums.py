"""Other providers than AWS get no checksums that S3 does not require."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from layerdiff_server.store.db.objects import Bucket


@pytest.mark.parametrize(("setting", "is_sent"), [(None, False), ("when_supported", True)])
def test_an_upload_has_a_checksum_only_if_the_user_asks(monkeypatch, tmp_path, setting, is_sent):
    class Provider(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            headers.extend(name.lower() for name in self.headers)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Connection", "close")
            self.end_headers()

    headers = []
    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        monkeypatch.delenv("AWS_REQUEST_CHECKSUM_CALCULATION", raising=False)
        if setting:
            monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
        Bucket("s3://frames/prefix").put("key", b"frame")
    assert "authorization" in headers
    assert ("x-amz-checksum-crc32" in headers) == is_sent
