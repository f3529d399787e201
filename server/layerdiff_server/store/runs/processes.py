"""Whether the process behind a stream is still running, as far as this machine can tell."""

import socket
from collections.abc import Iterable

import psutil
from pydantic import TypeAdapter

from layerdiff_core.format.frame import StreamInfo

_CLOCK_SECONDS = 2.0  # the start of a process is known only to about a second
_STREAMS = TypeAdapter(list[StreamInfo])


def encode(streams: list[StreamInfo]) -> str:
    return _STREAMS.dump_json(streams).decode()


def decode(text: str | None) -> list[StreamInfo]:
    return _STREAMS.validate_json(text) if text else []


def are_running(streams: Iterable[StreamInfo], last_heard: float) -> bool:
    return all(_is_running(stream, last_heard) for stream in streams)


def _is_running(stream: StreamInfo, last_heard: float) -> bool:
    """False for another machine's process. One that began after `last_heard` only has its pid."""
    if stream.pid is None or stream.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(stream.pid)
        is_ours = process.create_time() <= last_heard + _CLOCK_SECONDS
        return bool(is_ours and process.status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, OverflowError):
        return False
