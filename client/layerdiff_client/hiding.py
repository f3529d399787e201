"""Applies LAYERDIFF_PRIVACY_KEY to runs that were recorded without it, as they are stored."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from layerdiff_client.errors import RefusedError
from layerdiff_core.config import settings
from layerdiff_core.errors import FrameError
from layerdiff_core.format import archive
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import Frame
from layerdiff_core.format.privacy import Privacy
from layerdiff_core.notices import warn_once

Chunks = Iterable[bytes]


def hidden_body(path: str, body: bytes | Callable[[], Chunks]) -> Any:
    """The body of a request to `/frames` or `/import`, with the key applied if one is set."""
    if (privacy := Privacy.from_settings(settings.ENVIRONMENT)) is None or not body:
        return body
    if isinstance(body, bytes) and path == "/frames":
        try:
            return _hidden_frame(privacy, body)
        except FrameError as error:  # the server would refuse it too
            raise RefusedError(str(error), 400) from None
    return lambda: hidden_archive([body] if isinstance(body, bytes) else body())


def hidden_archive(chunks: Chunks) -> Iterator[bytes]:
    if (privacy := Privacy.from_settings(settings.ENVIRONMENT)) is None:
        yield from chunks
        return
    with tempfile.TemporaryFile() as file:
        file.writelines(chunks)
        file.seek(0)
        run, frames = archive.read_archive(file)
        yield from archive.write_archive(run, (_hidden_frame(privacy, data) for data in frames))


def hidden_frames(frames: Iterable[Frame]) -> Iterable[Frame]:
    privacy = Privacy.from_settings(settings.ENVIRONMENT)
    return frames if privacy is None else (_hidden(privacy, frame) for frame in frames)


def _hidden_frame(privacy: Privacy, data: bytes) -> bytes:
    frame = decode_frame(data)
    hidden = _hidden(privacy, frame)
    return data if hidden is frame else encode_frame(hidden)


def _hidden(privacy: Privacy, frame: Frame) -> Frame:
    passes, events = [*map(privacy.hide, frame.passes)], privacy.hide_events(frame.events)
    if (passes, events) == (frame.passes, frame.events):
        return frame
    warn_once(
        "hiding",
        "LAYERDIFF_PRIVACY_KEY is set, so the run is written with hashed token ids, and without "
        "texts and whole tensors.",
    )
    return replace(frame, passes=passes, events=events)
