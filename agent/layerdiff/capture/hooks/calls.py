"""Recording what is not a module's call: dumps, operators and gradients."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layerdiff.capture.hooks import passes
from layerdiff.capture.hooks.compiled import guard
from layerdiff.capture.hooks.recording import Origin, Recording
from layerdiff.capture.model.module_info import Kind, named_info
from layerdiff.capture.state import context as contexts
from layerdiff.capture.state import control
from layerdiff.capture.state.run_state import current_run
from layerdiff.capture.state.threads import thread
from layerdiff.capture.stream import writer
from layerdiff.capture.trace.tape import Tape
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once


def current_origin() -> Origin | None:
    """The pass being recorded on this thread."""
    return passes.latest.origin if thread.tape and thread.tape.model is not None else None


@dataclass(slots=True)
class OpenCall:
    """Records a call whose result the block puts in `.output`.

    It joins the running pass. Outside one it belongs to the tokens of `origin`, or to the step.
    It is a class, since an abandoned generator is closed later and swallows exceptions there.
    """

    name: str
    cls: str
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    kind: Kind = "operator"
    context: Mapping[str, object] | None = None
    origin: Origin | None = None
    output: Any = None
    _tape: Tape | None = None
    _recording: Recording | None = None

    def __enter__(self) -> "OpenCall":
        tape, origin = thread.tape, self.origin
        if tape is None and guard.can_record():
            step = current_run().clock.use() if origin is None else origin.step
            if control.records(step) and (origin is None or origin.model.is_alive):
                feed = current_run().given_tokens.get()
                self._recording = Recording(origin or step, stray=True, feed=feed)
                tape = self._recording.tape
        if not tape:
            return self
        full, tags = control.current().full, contexts.current.get()
        whole = full is not None and full.matches(self.name, self.cls)
        info = named_info(self.name, self.cls, self.kind, whole)
        tags = contexts.merged(tags, self.context) if self.context else tags
        self._tape = tape
        try:
            tape.enter(info, self.args, self.kwargs or {}, tags)
            return self
        except BaseException:
            tape.unwind(False)
            raise

    def __exit__(self, raised: object, *_: object) -> None:
        try:
            if self._tape and raised:
                self._tape.unwind(True)
            elif self._tape:
                self._tape.exit(self.output)
        except BaseException:
            if self._tape:
                self._tape.unwind(False)
            raise
        finally:
            if self._recording is not None:
                _close(self._recording)


def record_dump(
    name: str, value: Any, context: Mapping[str, object] | None, origin: Origin | None = None
) -> None:
    with OpenCall(name, "", kind="dump", context=context, origin=origin) as call:
        call.output = value


def _close(recording: Recording) -> None:
    try:
        thread.busy = True
        recording.close()
        thread.busy = False  # not in a `finally`, whose own line can be interrupted
    except BaseException as error:
        thread.busy = False
        pass_on_interrupt(error)
        warn_once("close", f"A value is not recorded: {error!r}.")
        writer.count_loss("an error in the agent", tensors=1)
