"""One process's stream of frames."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Sequence

from pydantic import ValidationError

from layerdiff.transport.link import Answer, Link
from layerdiff.transport.losses import Losses, lasting_events
from layerdiff.transport.packing import Parcel, pack, within_limits
from layerdiff.transport.sender import Outgoing, Sender
from layerdiff.transport.spool_writer import SpoolWriter
from layerdiff_core.config.settings import ENVIRONMENT, Settings
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.events import Event, Loss
from layerdiff_core.format import limits, spool
from layerdiff_core.format.codec import frame_buffer
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.format.privacy import Privacy
from layerdiff_core.models.api import Control
from layerdiff_core.notices import notify, warn_once
from layerdiff_core.records import Pass

EXIT_SECONDS = 1.8  # leaves time for the rest of the agent's exit within the promised 2 s
CONTROL_SECONDS = 1.0
_CONTROL_TIMEOUT = 2.0
_FRAME_BYTES = 8 << 20
_SMALLEST_FRAME_BYTES = 16 << 10


class Outbox:
    """Thread-safe, and no failure of disk or network raises. After a fork, make a new one.

    `on_control` is called on the outbox's own thread whenever the run's live control changes.
    """

    def __init__(
        self,
        run: RunInfo,
        stream: StreamInfo,
        on_control: Callable[[Control], None] | None = None,
        settings: Settings = ENVIRONMENT,
    ) -> None:
        self.run = run
        self.stream = stream
        self._on_control = on_control
        self._control = Control()
        self._pid = os.getpid()
        self._store = settings.store_dir()
        spool_limit = settings.size("SPOOL_BYTES")
        self._spool = SpoolWriter(self._store, spool_limit)
        self._sender = self._connect(settings)
        self._losses = Losses()
        self._privacy = Privacy.from_settings(settings)
        self._seq = 0
        self._frame_bytes = max(min(_FRAME_BYTES, spool_limit // 4), _SMALLEST_FRAME_BYTES)
        self._writing = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="layerdiff-outbox", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # Python 3.12 starts no thread during exit; `flush` then sends
            self._closed = True

    @property
    def server(self) -> str | None:
        """The address that frames go to, safe to print. None if they stay in the local store."""
        return self._sender.link.address if self._sender else None

    def write(self, passes: Sequence[Pass] = (), events: Sequence[Event] = ()) -> None:
        """On return the frames are on disk, or queued in memory, or counted as lost."""
        if os.getpid() != self._pid or not (passes or events):
            return
        if self._privacy:
            passes = [self._privacy.hide(item) for item in passes]
            events = self._privacy.hide_events(list(events))
        with self._writing:
            for parcel in pack(passes, [*self._losses.take_all(), *events], self._frame_bytes):
                self._emit(parcel)
        self._wake.set()

    def flush(self, timeout: float = EXIT_SECONDS) -> bool:
        """Wait for the server to take every frame, but not for one that is down or denies us."""
        if os.getpid() != self._pid:
            return False
        deadline = time.monotonic() + timeout
        self._write_notice()
        if self._sender is None:
            return True
        self._drain(self._sender, deadline)
        if self._write_notice():  # of frames that were refused just now
            self._drain(self._sender, deadline)
        return not self._sender.unsent()

    def close(self) -> None:
        """Flush, waiting at most `EXIT_SECONDS`, and say what remains."""
        if os.getpid() != self._pid:
            return
        sent = self.flush()
        self._closed = True
        self._wake.set()
        if not sent and self._sender:
            _report_unsent(self._sender, self.run)

    def _connect(self, settings: Settings) -> Sender | None:
        server = settings.text("SERVER")
        if not server:
            return None
        try:
            return Sender(
                Link(server, self.run, settings), settings.size("QUEUE_BYTES"), self._refused
            )
        except LayerdiffError as error:
            warn_once("server", f"{error} Frames stay in the spool for `{_upload(self.run)}`.")
            return None

    def _emit(self, parcel: Parcel) -> None:
        data = self._encode(parcel)
        if data:
            self._keep(data, parcel)
        elif len(parcel.passes) + len(parcel.events) > 1:
            for half in parcel.halves():
                self._emit(half)
        elif parcel.passes and (whole := parcel.passes[0].whole):
            count = whole[: 8 + int.from_bytes(whole[:8], "little")].count(b'"data_offsets"')
            self._lose(Loss(reason="whole tensors were too large for a frame", whole_tensors=count))
            self._emit(Parcel([dataclasses.replace(parcel.passes[0], whole=b"")], []))
        elif parcel.passes and (calls := len(parcel.passes[0].layout.calls)) > limits.LAYOUT_CALLS:
            reason = f"a pass made more calls than the limit of {limits.LAYOUT_CALLS:,}"
            fix = f"It made {calls:,}. Choose fewer modules with LAYERDIFF_INCLUDE or _EXCLUDE."
            self._lose(Loss(reason=reason, passes=1), fix)
        else:
            what = "a pass" if parcel.passes else f"a {parcel.events[0].kind} event"
            reason = f"{what} could not be written as a frame: too large, or not valid text"
            self._lose(Loss(reason=reason, passes=len(parcel.passes)))

    def _encode(self, parcel: Parcel) -> memoryview | None:
        if not within_limits(parcel):
            return None
        try:
            data = frame_buffer(Frame(self.run, self.stream, self._seq, *parcel))
        except (ValueError, TypeError, OverflowError, LayerdiffError):
            return None
        return data if len(data) <= limits.FRAME_BYTES else None

    def _keep(self, data: memoryview, parcel: Parcel, *, notice: bool = False) -> None:
        path = spool.frame_path(self._store, self.run.id, self.stream.id, self._seq)
        frame = Outgoing(len(data), len(parcel.passes), lasting_events(parcel.events), path, data)
        problem = ""
        try:
            self._spool.write(path, data, notice=notice)
        except OSError as error:
            frame.path = None
            problem = (
                f"the spool cannot be written ({error.strerror})" if error.errno else str(error)
            )
        queued = self._sender is not None and self._sender.add(frame, notice=notice)
        if frame.path or queued:
            self._seq += 1
            if problem:
                warn_once("spool", f"In {self._store}, {problem}. Frames are sent from memory.")
            return
        self._losses.add(frame.lasting)
        if not notice:
            self._seq += 1  # a gap in the numbers shows the loss even if no notice arrives
            if self._sender:
                problem += " and the queue in memory is full (LAYERDIFF_QUEUE_BYTES)"
            fix = f"Make room in {self._store} with `layerdiff upload`, or set LAYERDIFF_DIR."
            self._lose(Loss(reason=problem, frames=1, passes=frame.passes), fix)

    def _refused(self, frame: Outgoing, answer: Answer) -> None:
        if answer.status == 413:  # a proxy's limit is often far below the server's
            self._frame_bytes = max(min(self._frame_bytes, frame.size // 2), _SMALLEST_FRAME_BYTES)
        if frame.passes:
            self._losses.add(frame.lasting)
        elif frame.lasting and all(isinstance(event, Loss) for event in frame.lasting):
            self._losses.add(frame.lasting)
            return  # a refused notice is not a new loss
        else:  # these events may be what is too large, so keep only the counts
            self._losses.add(event for event in frame.lasting if isinstance(event, Loss))
        reason = f"the server refused frames with status {answer.status}"
        kept = f" They are kept in {self._store / 'refused'}." if frame.path else ""
        self._lose(Loss(reason=reason, frames=1, passes=frame.passes), answer.reason + kept)

    def _lose(self, loss: Loss, fix: str = "") -> None:
        self._losses.add([loss])
        warn_once(loss.reason, f"Data is being dropped: {loss.reason}. {fix}".strip())

    def _write_notice(self) -> bool:
        """Put the counts of losses in a frame of their own, which fits where others do not."""
        with self._writing:
            parcel = Parcel([], self._losses.take_counts())
            if parcel.events and (data := self._encode(parcel)):
                self._keep(data, parcel, notice=True)
        return bool(parcel.events)

    def _drain(self, sender: Sender, deadline: float) -> None:
        worthwhile = sender.hurry(deadline)
        if self._thread.is_alive():
            self._wake.set()
            sender.wait(worthwhile, deadline)
            return
        while worthwhile():
            time.sleep(sender.seconds_until_due() or 0)
            if (left := deadline - time.monotonic()) > 0:
                sender.send_next(left)

    def _work(self) -> None:
        next_poll = 0.0
        while not self._closed:
            self._wake.clear()
            try:
                if self._losses.notice_due():
                    self._write_notice()
                due = self._sender.seconds_until_due() if self._sender else None
                if self._sender and due == 0:
                    self._sender.send_next()
                if time.monotonic() >= next_poll:
                    self._poll_control()
                    next_poll = time.monotonic() + CONTROL_SECONDS
            except Exception as error:  # the message could quote a header, so only its type shows
                warn_once("outbox", f"Sending failed with {type(error).__name__} and is retried.")
                due = CONTROL_SECONDS
            if not self._closed:
                self._wake.wait(CONTROL_SECONDS if due is None else min(due, CONTROL_SECONDS))

    def _poll_control(self) -> None:
        if self._on_control is None:
            return
        try:
            if self._sender is None:
                text = spool.control_path(self._store, self.run.id).read_bytes()
            elif self._sender.healthy:
                text = self._sender.link.control(_CONTROL_TIMEOUT)
            else:
                return  # a server in trouble needs no more requests
            control = Control.model_validate_json(text)
        except (OSError, ValidationError):
            return
        if control != self._control:
            self._control = control
            self._on_control(control)


def _upload(run: RunInfo) -> str:
    """The command that sends this run alone. Other spooled runs may hold private prompts."""
    return f"layerdiff upload --run {run.id}"


def _report_unsent(sender: Sender, run: RunInfo) -> None:
    unsent = sender.unsent()
    spooled = sum(frame.path is not None for frame in unsent)
    parts = []
    if spooled:
        parts.append(f"Frames left in the spool: {spooled}. Send them with `{_upload(run)}`.")
    if spooled < len(unsent):
        parts.append(f"Frames lost, since the spool could not take them: {len(unsent) - spooled}.")
    if parts:
        notify(f"Not everything reached {sender.link.address}. {' '.join(parts)}")
