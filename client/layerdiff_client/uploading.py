"""Sending what this machine recorded to a server."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from layerdiff_client.errors import AuthenticationError, RefusedError, ServerError
from layerdiff_client.rest import Rest, run_path
from layerdiff_core.config import settings
from layerdiff_core.errors import ConfigurationError, FrameError, NewerFormatError
from layerdiff_core.format import spool
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.format.stand_in import stand_in
from layerdiff_core.models import api

_DATABASE = "layerdiff.db"
_SHORTEST_ID = 8  # as `layerdiff runs` prints it
_FAILURES_IN_A_ROW = 5  # then it is the server that is at fault, not the frames


class Upload:
    """A frame that fails does not hold up the others. `problems` says what was not sent."""

    def __init__(
        self, server: Rest, store: Path, *, again: bool = False, only: str | None = None
    ) -> None:
        """`only` is the id of the one run to send."""
        self.sent = 0
        self.runs: set[str] = set()
        self.problems: list[str] = []
        self._server = server
        self._store = store
        self._again = again
        self._only = only
        self._failures = 0
        self._damaged: list[Path] = []
        self._run_infos: dict[str, RunInfo] = {}
        self._streams: dict[str, StreamInfo] = {}
        self._denied: set[str] = set()  # runs of a project that the token does not cover

    def send_all(self, progress: Callable[[float], None]) -> None:
        self._server.check_can_ingest()
        paths = list(spool.spooled_frames(self._store))
        if self._again:
            paths += spool.refused_frames(self._store)
        paths = [path for path in paths if self._only in (None, path.parent.name)]
        has_database = _has_database(self._store)
        share = 0.5 if has_database else 1.0
        for done, path in enumerate(paths):
            progress(share * done / len(paths))
            self._send_file(path)
        spool.tidy(self._store)
        if has_database:
            self._send_local_runs(lambda fraction: progress((1 + fraction) / 2))
        for path in self._damaged:
            self._report_damage(path)

    def _send_file(self, path: Path) -> None:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return  # its own process has just sent it
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}.")
            return
        if _stream_id(path) not in self._streams and (frame := _decoded(data)):
            self._run_infos[frame.run.id], self._streams[frame.stream.id] = frame.run, frame.stream
        try:
            if self._send(path.parent.name, path.name, data):
                spool.remove(path)
                spool.remove(path.with_suffix(".txt"))
        except RefusedError as error:
            if _is_damaged(data):
                self._damaged.append(path)
            spool.set_aside(path, str(error))
            self.problems.append(f"{path.name} is set aside in {self._store / 'refused'}. {error}")

    def _report_damage(self, path: Path) -> None:
        """Put the loss on record, so that the run's reports show it."""
        run_id = path.parent.name
        with suppress(ServerError, ValidationError):  # the run is unknown, or has the real frame
            info = self._run_infos.get(run_id)
            info = info or self._server.call(api.Run, "GET", run_path(run_id)).info
            frame = stand_in(path, info, self._streams.get(_stream_id(path)))
            self._server.send_frame(encode_frame(frame))

    def _send(self, run_id: str, label: str, data: bytes) -> bool:
        """False for a frame that should be tried again later."""
        if run_id in self._denied:
            return False
        try:
            self._server.send_frame(data)
        except RefusedError:
            raise
        except AuthenticationError as error:
            self._denied.add(run_id)
            self.problems.append(f"Run {run_id[:8]} stays here. {error}")
            return False
        except ServerError as error:
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW or error.status in (429, 503):
                raise
            self.problems.append(f"{label} stays here. {error}")
            return False
        self._failures = 0
        self.sent += 1
        self.runs.add(run_id)
        return True

    def _send_local_runs(self, progress: Callable[[float], None]) -> None:
        """Any local command moves the spool into the local store, and those runs are owed too."""
        try:
            local = Rest()
        except ConfigurationError as error:
            self.problems.append(f"The runs in the local store were not sent. {error}")
            return
        with closing(local):
            runs = [run for run in _spooled_runs(local) if self._again or not self._was_sent(run)]
            runs = [run for run in runs if self._only in (None, run.id)]
            total, done = max(sum(run.frames for run in runs), 1), count()
            for run in runs:
                self._send_run(local, run, lambda: progress(next(done) / total))

    def _send_run(self, local: Rest, run: api.Run, on_frame: Callable[[], None]) -> None:
        keys, complete = local.frame_keys(run.id, project=run.project), True
        for key in keys:
            on_frame()
            label = f'Frame {key.seq} of "{run.name}"'
            data = local.read_frame(run.id, key, project=run.project)
            try:
                complete &= self._send(run.id, label, data)
            except RefusedError as error:
                complete = False
                self.problems.append(f"{label} was refused. {error}")
        if complete:
            with suppress(OSError):  # then it is sent again, which does no harm
                spool.write_atomically(self._receipt(run), str(len(keys)).encode())

    def _was_sent(self, run: api.Run) -> bool:
        """Kept here and not asked of the server, so that a run deleted there stays deleted."""
        try:
            return self._receipt(run).read_bytes() == str(run.frames).encode()
        except OSError:
            return False

    def _receipt(self, run: api.Run) -> Path:
        server = hashlib.sha256(str(self._server.server).encode()).hexdigest()[:16]
        return self._store / "uploaded" / server / run.id


def find_local_run(store: Path, wanted: str) -> str:
    """The id of the run that this machine recorded under a name, an id or the start of an id."""
    names: dict[str, str] = {}
    for path in (*spool.spooled_frames(store), *spool.refused_frames(store)):
        if not names.setdefault(path.parent.name, ""):
            with suppress(OSError):
                frame = _decoded(path.read_bytes())
                names[path.parent.name] = frame.run.name if frame else ""
    if _has_database(store):
        with suppress(ConfigurationError), closing(Rest()) as local:
            names |= {run.id: run.name for run in _spooled_runs(local)}
    by_id = [id_ for id_ in names if len(wanted) >= _SHORTEST_ID and id_.startswith(wanted.lower())]
    found = by_id or [id_ for id_, name in names.items() if wanted and name == wanted]
    if not found:
        raise ConfigurationError(
            f'Nothing of run "{wanted}" is in {store}. Either all of it has been sent, or it was '
            "recorded with another LAYERDIFF_DIR."
        )
    if len(found) > 1:
        raise ConfigurationError(
            f'"{wanted}" names several runs in {store}. Give one id: {", ".join(found[:10])}.'
        )
    return found[0]


def _has_database(store: Path) -> bool:
    return bool(settings.given("DATABASE_URL")) or (store / _DATABASE).exists()


def _stream_id(path: Path) -> str:
    return path.name.partition("-")[0]


def _decoded(data: bytes) -> Frame | None:
    try:
        return decode_frame(data)
    except FrameError:
        return None


def _is_damaged(data: bytes) -> bool:
    try:
        decode_frame(data)
    except FrameError as error:
        return not isinstance(error, NewerFormatError)
    return False


def _spooled_runs(local: Rest) -> Iterator[api.Run]:
    for project in list(local.items(api.Page[api.Project], "/projects")):
        runs = list(local.items(api.Page[api.Run], "/runs", project=project.name))
        yield from (run for run in reversed(runs) if run.spooled)
