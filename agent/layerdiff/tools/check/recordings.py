"""Where the engine's frames come from: a store of the check's own, or a live server's run."""

import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import psutil

from layerdiff.recorder.private_run import private_variables
from layerdiff.tools.check.errors import CheckError
from layerdiff.tools.check.served import Traffic
from layerdiff.tools.replay.recording import description_of
from layerdiff.transport.outbox import CONTROL_SECONDS
from layerdiff_client.client import Client
from layerdiff_client.errors import NotFoundError
from layerdiff_core.config import settings
from layerdiff_core.events import Goodbye
from layerdiff_core.format import spool
from layerdiff_core.format.codec import OpenFrame, decode_frame, encode_frame
from layerdiff_core.format.frame import Frame, FrameKey, RunInfo
from layerdiff_core.models import api
from layerdiff_core.models.tags import ASIDE_TAG
from layerdiff_core.records import Pass, TokenFlag

_EVERYTHING: dict[str, bool | str | None] = {"enabled": True, "sample": "1"}
_EVERYTHING |= dict.fromkeys(("include", "exclude", "steps", "filter"), "")
_FIRST_FRAMES = 4  # of a stream, among which its model is described
_RECENT_RUNS = 50


class Recording(Protocol):
    def new_frames(self) -> list[Frame]:
        """Those that arrived since the last call, without their rows."""

    def finish(self, traffic: Traffic) -> list[Path]:
        """The frames of the run to judge."""


class OwnRecording:
    """An engine that the check starts spools to a private folder."""

    def __init__(self, folder: Path, name: str, project: str) -> None:
        self._folder, self._name, self._project = folder, name, project
        self._seen: set[Path] = set()

    def environment(self) -> dict[str, str]:
        own = {"ENABLE": "1", "PROJECT": self._project, "TAGS": ASIDE_TAG, "PASS_TOKENS": "0"}
        own |= {"QUEUE_BYTES": "4GiB", "SPOOL_BYTES": "1TiB"}
        variables = private_variables(self._folder, self._name, TOKEN=None, **own)
        return settings.child_environment(variables | {"PYTHONUNBUFFERED": "1"})

    def new_frames(self) -> list[Frame]:
        paths = [path for path in spool.spooled_frames(self._folder) if path not in self._seen]
        self._seen.update(paths)
        return [without_rows(path.read_bytes()) for path in paths]

    def finish(self, traffic: Traffic) -> list[Path]:
        """Engines skip their exit handlers, so the check ends each stream for them."""
        paths = list(spool.spooled_frames(self._folder))
        for last in {path.name.partition("-")[0]: path for path in paths}.values():
            frame = without_rows(last.read_bytes())
            if not any(isinstance(event, Goodbye) for event in frame.events):
                paths.append(_written(self._folder, _goodbye(frame)))
        return paths


class LiveRecording:
    """The part of a running server's run that arrives from now on."""

    def __init__(self, client: Client, run: api.Run, folder: Path, name: str) -> None:
        self._client, self._run, self._folder = client, run, folder
        self._info = RunInfo(
            id=uuid.uuid4().hex,
            name=name,
            project=run.project,
            tags=(ASIDE_TAG,),
            started_at=time.time(),
        )
        self._seen = set(client.rest.frame_keys(run.id))
        self._earlier = [description_of(frame) for frame in first_frames(client, run, self._seen)]
        self._unread = list(self._earlier)
        self._arrived: dict[FrameKey, Path] = {}

    @contextmanager
    def in_full(self) -> Iterator[None]:
        """Record every request during the block, and then put the run's overrides back."""
        before = self._client.control(self._run.id).model_dump()
        try:
            self._client.control(self._run.id, **_EVERYTHING)
            time.sleep(2.5 * CONTROL_SECONDS)  # its processes poll for the change
            yield
        finally:
            self._client.control(self._run.id, **{key: before[key] for key in _EVERYTHING})

    def new_frames(self) -> list[Frame]:
        frames, self._unread = self._unread, []
        for key in sorted(set(self._client.rest.frame_keys(self._run.id)) - self._seen):
            self._seen.add(key)
            data = self._client.rest.read_frame(self._run.id, key)
            self._arrived[key] = path = self._folder / f"{key.stream}-{key.seq}.arrived"
            path.write_bytes(data)
            frames.append(without_rows(data))
        return frames

    def finish(self, traffic: Traffic) -> list[Path]:
        """Copy the check's own requests into a new run. A gap among the frames stays a gap."""
        paths = []
        for stream in dict.fromkeys(key.stream for key in self._arrived):
            keys = sorted(key for key in self._arrived if key.stream == stream)
            events = [e for f in self._earlier if f.stream.id == stream for e in f.events]
            for key in keys:
                frame = decode_frame(self._arrived[key].read_bytes())
                passes = [own for item in frame.passes if (own := _own(item, stream, traffic))]
                events += [event for event in frame.events if event.kind != "token_texts"]
                frame = Frame(self._info, frame.stream, key.seq - keys[0].seq, passes, events)
                paths.append(_written(self._folder, frame))
                self._arrived[key].unlink()
                events = []
            paths.append(_written(self._folder, _goodbye(frame)))
        return paths


def find_live_run(client: Client, models: set[str]) -> api.Run | None:
    """The one run that a running process records. `models` are the names that the API shows."""
    runs = client.runs(limit=_RECENT_RUNS)
    runs = [run for run in runs if run.state != "finished" and not run.is_aside]
    runs = [run for run in runs if _may_be_running(client, run)]
    if len(runs) > 1:
        runs = [run for run in runs if run.model in models] or runs
    if len(runs) > 1:
        listed = ", ".join(f"{run.name} ({run.id[:8]})" for run in runs[:8])
        raise CheckError(f"Several runs could be this server's. Choose with --run, from: {listed}.")
    return next(iter(runs), None)


def first_frames(client: Client, run: api.Run, keys: set[FrameKey]) -> Iterator[Frame]:
    """Of each stream, up to the one that describes its model."""
    for stream in {key.stream for key in keys}:
        for key in sorted(key for key in keys if key.stream == stream)[:_FIRST_FRAMES]:
            try:
                yield (frame := without_rows(client.rest.read_frame(run.id, key)))
            except NotFoundError:  # retention removed it meanwhile
                continue
            if any(event.kind == "model" for event in frame.events):
                break


def without_rows(data: bytes) -> Frame:
    return OpenFrame(data).frame


def _may_be_running(client: Client, run: api.Run) -> bool:
    """A process that streams to a server keeps its run live. One that spools is on this host."""
    if not run.spooled:
        return run.state == "live"
    frames = first_frames(client, run, set(client.rest.frame_keys(run.id)))
    streams = (frame.stream for frame in frames)
    here = socket.gethostname()
    return any(s.host != here or s.pid is None or psutil.pid_exists(s.pid) for s in streams)


def _own(item: Pass, stream: str, traffic: Traffic) -> Pass | None:
    """The pass with other clients' tokens blanked and marked as padding, so that none is judged."""
    known = {n: traffic.steps.get((stream, item.step, n)) for n in item.tokens["sequence"].tolist()}
    own = [sequence for sequence, found in known.items() if found and found[0].exchange]
    if not own or item.root != traffic.root:
        return None
    tokens, others = item.tokens.copy(), ~np.isin(item.tokens["sequence"], own)
    for column, blank in (("id", -1), ("name", 0), ("previous", 0), ("flags", TokenFlag.PADDING)):
        tokens[column][others] = blank
    schedule = item.schedule
    if schedule:
        cached = {n: ids for n, ids in schedule.cached_ids.items() if n in own}
        schedule = schedule.model_copy(update={"cached_ids": cached})
    return replace(item, tokens=tokens, schedule=schedule)


def _goodbye(last: Frame) -> Frame:
    return Frame(last.run, last.stream, last.seq + 1, events=[Goodbye()])


def _written(folder: Path, frame: Frame) -> Path:
    path = spool.frame_path(folder, frame.run.id, frame.stream.id, frame.seq)
    spool.write_atomically(path, encode_frame(frame))
    return path
