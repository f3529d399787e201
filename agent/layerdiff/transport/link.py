"""One request to the server, and what its answer means for the frame."""

from dataclasses import dataclass
from http.client import HTTPException
from typing import Literal
from urllib.parse import urlencode

from layerdiff.transport.wire import NoConnectionError, Reply, Wire
from layerdiff_core.config import connection
from layerdiff_core.config.settings import Settings
from layerdiff_core.errors import ConfigurationError
from layerdiff_core.format.codec import MEDIA_TYPE
from layerdiff_core.format.frame import RunInfo

_REFUSALS = (400, 409, 410, 413, 415, 422)


@dataclass(frozen=True)
class Answer:
    # A "busy" server recovers by itself. "down" and "denied" may last until someone acts.
    kind: Literal["stored", "refused", "busy", "down", "denied"]
    reason: str = ""
    status: int = 0
    retry_after: float | None = None


class Link:
    def __init__(self, server: str, run: RunInfo, settings: Settings) -> None:
        self._settings = settings
        address = connection.Address.parse(server)
        self.address = str(address)
        self._wire = Wire(address)
        self._control_path = f"/runs/{run.id}/control?{urlencode({'project': run.project})}"
        self._token = settings.token()

    def send(self, data: bytes | memoryview, timeout: float) -> Answer:
        try:
            return self._interpret(self._request("POST", "/frames", data, timeout))
        except ConfigurationError as error:
            return Answer("denied", str(error))
        except NoConnectionError as error:
            return Answer("down", f"It cannot be reached ({error}).")
        except (OSError, HTTPException) as error:
            return Answer("busy", f"The request failed with {type(error).__name__}.")

    def control(self, timeout: float) -> bytes:
        """The run's live control as JSON, or nothing if the server did not give it."""
        try:
            reply = self._request("GET", self._control_path, b"", timeout)
        except (ConfigurationError, OSError, HTTPException):
            return b""
        return reply.body if reply.status == 200 else b""

    def _request(self, method: str, path: str, data: bytes | memoryview, timeout: float) -> Reply:
        headers = connection.request_headers(self._token)
        if data:
            headers["Content-Type"] = MEDIA_TYPE
        return self._wire.request(method, connection.API + path, headers, data, timeout)

    def _interpret(self, reply: Reply) -> Answer:
        status = reply.status
        is_page = "html" in reply.headers.get("Content-Type", "")  # such as a proxy's login
        if 200 <= status < 300 and not is_page:
            return Answer("stored")
        reason = connection.detail(status, reply.body, self._token)
        if status in _REFUSALS and (status == 413 or not is_page):
            return Answer("refused", reason, status)
        if status in (408, 425, 429) or status >= 500:
            pause = connection.retry_after(reply.headers.get("Retry-After"))
            return Answer("busy", reason, status, pause)
        if status in (401, 403):
            self._token = self._settings.token()  # a server started since has written one
            return Answer("denied", f"{reason} Check LAYERDIFF_TOKEN ({status}).", status)
        return Answer("denied", f"{reason} Check that LAYERDIFF_SERVER is its address.", status)
