"""Talks to an engine over the OpenAI API."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import httpx

from layerdiff.tools.check.errors import CheckError, EngineError, RefusedRequest
from layerdiff_client.rest import open_http
from layerdiff_core.config.connection import Address

Messages = list[dict[str, Any]]
Prompt = str | Messages

_EVENTS_BEFORE_CANCEL = 2
_NOT_VALID = (400, 404, 413, 422)


class Request(NamedTuple):
    """Greedy decoding of one prompt or several. The others of its wave wait for a `lead`'s first
    token, and a `cancel` is dropped after its first tokens."""

    prompts: list[Prompt]
    max_tokens: int
    role: Literal["plain", "lead", "cancel"] = "plain"

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompts[0], str)


Wave = list[Request]  # sent at the same time


@dataclass
class Answer:
    """To one prompt. What the API did not say is None."""

    id: str
    text: str | None = None
    tokens: int | None = None
    logprobs: list[float | None] = field(default_factory=list)
    was_cancelled: bool = False


class Api:
    def __init__(self, address: Address, key: str | None, timeout: float) -> None:
        self.address, self.has_key, self.model = address, bool(key), ""
        self.watch: Callable[[], None] = lambda: None  # raises if the engine has died
        self._timeout = timeout
        # An engine may apply the checkpoint's repetition penalty, and then greedy is not argmax.
        self.optional: dict[str, Any] = {"repetition_penalty": 1.0, "logprobs": 1}
        self._http = open_http(address, timeout)
        if key:
            self._http.headers["Authorization"] = f"Bearer {key}"

    def close(self) -> None:
        self._http.close()

    def models(self) -> list[dict[str, Any]] | None:
        """None until the engine is ready."""
        try:
            if self._http.get("/health", timeout=10).is_server_error:
                return None
            response = self._http.get("/v1/models", timeout=10)
        except httpx.TransportError:
            return None
        if response.is_server_error:
            return None
        try:
            return [] if response.status_code == 404 else list(self._json(response)["data"])
        except (KeyError, TypeError):
            raise self._not_the_api(response) from None

    def call(self, request: Request) -> tuple[str, dict[str, Any]]:
        """The path and the body."""
        body = {"model": self.model, "max_tokens": request.max_tokens, "temperature": 0}
        body |= {"frequency_penalty": 0, **self.optional}
        if request.role != "plain":
            body["stream"] = True
        if request.is_chat or request.role != "plain":
            body.pop("logprobs", None)
        if request.is_chat:
            return "/v1/chat/completions", body | {"messages": request.prompts[0]}
        prompt = request.prompts if len(request.prompts) > 1 else request.prompts[0]
        return "/v1/completions", body | {"prompt": prompt}

    def send(self, wave: Wave) -> list[list[Answer]]:
        begun = threading.Event()
        if wave[0].role != "lead":
            begun.set()
        futures: list[Future[list[Answer]]] = [Future() for _ in wave]

        def work(request: Request, future: Future[list[Answer]]) -> None:
            try:
                if request.role == "plain":
                    begun.wait()
                future.set_result(self._answers(request, begun))
            except Exception as error:
                future.set_exception(error)
            finally:
                begun.set()

        for pair in zip(wave, futures, strict=True):
            threading.Thread(target=work, args=pair, daemon=True).start()  # Ctrl-C waits for none
        while wait(futures, timeout=0.5).not_done:
            self.watch()
        return [future.result() for future in futures]

    def _answers(self, request: Request, begun: threading.Event) -> list[Answer]:
        path, body = self.call(request)
        try:
            with self._http.stream("POST", path, json=body) as response:
                if request.role != "plain" and response.is_success:
                    return [_read_stream(response, request.role == "cancel", begun)]
                response.read()
                return _read_whole(self._json(response), request)
        except httpx.TimeoutException:
            raise EngineError(
                f"The engine did not answer a request in {self._timeout:.0f} s. "
                "If it is only slow, raise --timeout."
            ) from None
        except httpx.HTTPError as error:
            raise EngineError(f"The connection to the engine failed: {error!r}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._not_the_api(response) from None

    def _json(self, response: httpx.Response) -> Any:
        status, path = response.status_code, response.request.url.path
        if status in (401, 403):
            raise CheckError(
                f"The engine answered {status} to {path}. Give its key with --api-key."
            )
        if not response.is_success:
            kind = RefusedRequest if status in _NOT_VALID else EngineError
            raise kind(f"The engine answered {status} to {path}: {response.text[:500].strip()}")
        try:
            return response.json()
        except ValueError:
            raise self._not_the_api(response) from None

    def _not_the_api(self, response: httpx.Response) -> EngineError:
        return EngineError(
            f"The answer of {self.address} to {response.request.url.path} is not the OpenAI API's. "
            "Check --url."
        )


def _read_whole(body: dict[str, Any], request: Request) -> list[Answer]:
    choices = sorted(body["choices"], key=lambda choice: choice.get("index", 0))
    if len(choices) != len(request.prompts):
        raise RefusedRequest(
            f"The engine answered {len(choices)} of {len(request.prompts)} prompts."
        )
    answers = []
    for choice in choices:
        given = choice.get("logprobs") or {}
        listed = [each["logprob"] for each in given.get("content") or ()]
        answer = Answer(str(body.get("id") or ""), choice.get("text"))
        answer.logprobs = given.get("token_logprobs") or listed
        if len(choices) == 1:
            answer.tokens = (body.get("usage") or {}).get("completion_tokens")
        if answer.tokens is None and choice.get("finish_reason") == "length":
            answer.tokens = request.max_tokens
        # llama-server lists nothing for a token that ends inside a character.
        if listed and len(listed) != answer.tokens and not (answer.text or "").isascii():
            answer.logprobs = []
        answer.tokens = answer.tokens or len(answer.logprobs) or None
        answers.append(answer)
    return answers


def _read_stream(response: httpx.Response, cancel: bool, begun: threading.Event) -> Answer:
    answer, start = Answer(""), time.monotonic()
    events = (line[5:].strip() for line in _lines(response) if line.startswith(b"data:"))
    for number, data in enumerate(events, 1):
        if data == b"[DONE]":
            break
        begun.set()
        event = json.loads(data)
        if "error" in event:
            raise EngineError(f"The engine ended a stream with: {str(event['error'])[:500]}")
        answer.id = str(event.get("id") or answer.id)
        is_over = any(choice.get("finish_reason") for choice in event.get("choices") or ())
        if cancel and number == _EVENTS_BEFORE_CANCEL and not is_over:
            response.close()
            # Give the engine about two steps to notice, so that the next request gets its slot.
            time.sleep(min(time.monotonic() - start, 5) + 0.1)
            answer.was_cancelled = True
            break
    return answer


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own lines also end at characters such as U+2028, which a token can hold."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest
