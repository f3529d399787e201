"""One request to the server, and what its answer means for the frame."""

import logging
import threading
from dataclasses import dataclass
from typing import Literal

import httpx

from layerdiff_client import connection
from layerdiff_client.errors import ConfigurationError
from layerdiff_core import settings
from layerdiff_core.codec import MEDIA_TYPE
from layerdiff_core.frame import RunInfo

_REFUSALS = (400, 409, 410, 413, 415, 422)
_HTTP_LOGGERS = ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy")

_calling = threading.local()


@dataclass(frozen=True)
class Answer:
    # "busy" passes by itself. "down" and "denied" may last until someone acts.
    kind: Literal["stored", "refused", "busy", "down", "denied"]
    reason: str = ""
    status: int = 0
    retry_after: float | None = None


class Link:
    def __init__(self, server: str, run: RunInfo) -> None:
        url = connection.server_url(server)
        self.address = connection.shown(url)
        self._run = run
        self._token = settings.token()
        self._http = connection.open_http(url, httpx.Timeout(30))
        for name in _HTTP_LOGGERS:
            logging.getLogger(name).addFilter(_is_the_hosts)

    def send(self, data: bytes, timeout: float) -> Answer:
        try:
            response = self._request("POST", "/frames", timeout, data)
        except ConfigurationError as error:
            return Answer("denied", str(error))
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError):
            return Answer("down", "It cannot be reached.")
        except httpx.HTTPError as error:
            return Answer("busy", f"The request failed with {type(error).__name__}.")
        return self._interpret(response)

    def control(self, timeout: float) -> bytes | None:
        try:
            response = self._request("GET", f"/runs/{self._run.id}/control", timeout)
        except (ConfigurationError, httpx.HTTPError):
            return None
        return response.content if response.status_code == httpx.codes.OK else None

    def close(self) -> None:
        _calling.active = True
        try:
            self._http.close()
        finally:
            _calling.active = False

    def _request(
        self, method: str, path: str, timeout: float, data: bytes | None = None
    ) -> httpx.Response:
        headers = connection.authorization(self._token)
        _calling.active = True
        try:
            return self._http.request(
                method,
                connection.API + path,
                params=None if data else {"project": self._run.project},
                content=data,
                headers={**headers, "Content-Type": MEDIA_TYPE} if data else headers,
                timeout=httpx.Timeout(timeout, connect=min(timeout, 5)),
            )
        finally:
            _calling.active = False

    def _interpret(self, response: httpx.Response) -> Answer:
        status = response.status_code
        is_page = "html" in response.headers.get("Content-Type", "")  # such as a proxy's login
        if response.is_success and not is_page:
            return Answer("stored")
        reason = connection.detail(response, self._token)
        if status in _REFUSALS and (status == 413 or not is_page):
            return Answer("refused", reason, status)
        if status in (408, 425, 429) or response.is_server_error:
            return Answer("busy", reason, status, connection.retry_after(response))
        if status in (401, 403):
            self._token = settings.token()  # a server that starts later writes the token's file
            return Answer("denied", f"{reason} Check LAYERDIFF_TOKEN ({status}).", status)
        return Answer("denied", f"{reason} Check that LAYERDIFF_SERVER is its address.", status)


def _is_the_hosts(record: logging.LogRecord) -> bool:
    """httpx logs every request at INFO, the level at which most engines log."""
    return not getattr(_calling, "active", False)
