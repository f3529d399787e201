"""`Recorder` records models and named values as one run. `dumper` is the default recorder."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from layerdiff.arrays.stream import start_pass
from layerdiff.arrays.tokens import GivenTokens, Sampler, given_tokens
from layerdiff.capture.hooks.wanted import is_wanted
from layerdiff.capture.state import context as contexts
from layerdiff.capture.state import control, launch
from layerdiff.capture.state.run_state import RunState, as_default, current_run, selecting
from layerdiff.capture.state.threads import thread, using_tape
from layerdiff.capture.stream import writer
from layerdiff.nested import named_leaves
from layerdiff.recorder.array_backend import ArrayBackend
from layerdiff_core.config.rules import Rules
from layerdiff_core.config.settings import Settings, from_keywords
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once


def _has_torch() -> bool:
    try:
        return find_spec("torch") is not None
    except ImportError:  # a finder keeps it out
        return False


if TYPE_CHECKING or _has_torch():
    from torch.nn import Module

    from layerdiff.capture.hooks.compiled.graph_safe import graph_safe
    from layerdiff.recorder.torch_backend import TorchBackend

    _backend: ArrayBackend = TorchBackend()
else:
    _backend, Module, graph_safe = ArrayBackend(), type(None), lambda method: method

_WATCHED = ("ENABLE", "RUN", "PROJECT", "DIR", "SERVER")
_DEEPEST = 4


class Recorder:
    """Records the models attached to it, and its dumps, as one run. Recording never raises.

    Each keyword is a setting's name in lower case, such as `run="base"` or `steps="0-3"`. None
    unsets a setting, and those left out follow the environment. Use it in a `with` block, or
    call `close`.
    """

    _own: RunState | None = None

    def __init__(self, settings: Settings | None = None, /, **keywords: object) -> None:
        settings = settings or Settings({"RUN": None, "LAUNCH_ID": None})
        settings = settings.but(**from_keywords(keywords))
        settings = settings.but(LAUNCH_ID=settings.given("LAUNCH_ID") or uuid.uuid4().hex)
        self._own = RunState(settings.frozen(), always_on=True)
        self._sampler = Sampler()
        self._start()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def run_id(self) -> str:
        return launch.run_info(self._run.settings).id

    @graph_safe
    def dump(self, name: str, value: Any, **context: object) -> None:
        """Record a tensor, an array, a number, text or any nesting of them.

        A function in place of the value is called only if its result will be recorded.
        """
        run = self._run
        try:
            self._notice_variables()
            with selecting(run):
                if not is_wanted(str(name), context):
                    return
            if callable(value) and not isinstance(value, Module):
                value = value()
            with selecting(run):
                _backend.record(str(name), _by_slot(value), context)
        except Exception as error:
            pass_on_interrupt(error)
            warn_once(f"dump {name}", f"The dump {name!r} is not recorded: {error!r}.")
            with selecting(run):
                writer.count_loss("dumps could not be read", tensors=1)

    def dump_dict(self, name: str, values: Any, **context: object) -> None:
        """Record each item of a mapping, or each attribute of an object, as `name.key`."""
        items = values if isinstance(values, Mapping) else getattr(values, "__dict__", {})
        for key, value in list(items.items()):
            if isinstance(values, Mapping) or not (key.startswith("_") or callable(value)):
                self.dump(f"{name}.{key}", value, **context)

    def dump_model(self, model: "Module", name: str = "", **context: object) -> None:
        """Record each parameter and buffer under its path, and gradients as `path.grad`."""
        # Leave the running pass, since a weight's rows do not belong to its tokens.
        with selecting(self._run), using_tape(False if thread.tape is False else None):
            for path, tensor in _backend.weights(model, name):
                self.dump(path, tensor, **context)

    def dump_grad(self, name: str, tensor: Any, **context: object) -> None:
        """Record the tensor's gradient as `name.grad` when the next backward pass reaches it."""
        with selecting(self._run):
            if is_wanted(f"{name}.grad", context):
                _backend.dump_grad(f"{name}.grad", tensor, context)

    @contextmanager
    def tokens(
        self, ids: Any, *, mask: Any = None, past: int = 0, causal: bool = True
    ) -> Iterator[None]:
        """Give the block's dumps these tokens, [batch, tokens], as a step of their own.

        The first `past` columns are in a cache, and have no rows. A 0 in `mask` marks padding.
        """
        self.step()
        run, given = self._run, None
        try:
            if run.enabled():
                given = given_tokens(ids, mask, past, causal)
                given = self._sampler.draw(given, control.current(run).sample)
        except Exception as error:
            pass_on_interrupt(error)
            warn_once("tokens", f"dumper.tokens is ignored: {error}.")
        outer = run.given_tokens.set(given and _backend.feed(given))
        try:
            yield
        except Exception as error:
            with selecting(run):
                _note_failure(given, error)
            raise
        finally:
            run.given_tokens.reset(outer)
            _backend.end_step(run)

    @graph_safe
    def step(self) -> None:
        """Begin the next step. A recorded model's pass does so by itself."""
        self._notice_variables()
        _backend.end_step(self._run)
        self._run.clock.advance()

    on_forward_pass_start = step

    @graph_safe
    def set_ctx(self, **values: object) -> None:
        """Tag all that this thread or task records from now on. None removes a tag."""
        contexts.current.set(contexts.merged(contexts.current.get(), values))

    def ctx(self, **values: object) -> contexts.Tagged:
        """Tag what a `with` block or a decorated function records."""
        return contexts.Tagged(values)

    def override_enable(self, enabled: bool | None) -> None:
        """Act as if LAYERDIFF_ENABLE were on or off. None follows the variable again."""
        self._run.override(None if enabled is None else bool(enabled))
        self._start()

    def attach(
        self,
        model: "Module",
        include: str | None = None,
        exclude: str | None = None,
        full: str | None = None,
        name: str | None = None,
        as_unit: bool = False,
    ) -> None:
        """Record this model, whatever LAYERDIFF_ENABLE says. It leaves any other recorder.

        `include` and `exclude` replace the settings' rules for it, and `full` adds to
        LAYERDIFF_FULL. `as_unit` leaves out its parts, and `name` replaces its own path.
        """
        rules = [Rules.parse(text or "") or None for text in (include, exclude, full)]
        writer.follow_settings(self._run)
        _backend.attach(self._run, model, *rules, name, as_unit)
        self._start(reread=False)

    def detach(self, model: "Module | None" = None) -> None:
        """Stop recording this model, or every model, and flush."""
        self._run.detached |= model is None
        _backend.detach(self._run, model)
        self.flush()

    @contextmanager
    def recording(self, model: "Module") -> Iterator["Recorder"]:
        """Record the block's calls of `model` and of `dumper`, and then close.

        The model then goes back to the recorder that had it.
        """
        before = _backend.attachment(model)
        try:
            with self, as_default(self._run):
                self.attach(model)
                yield self
        finally:
            _backend.reattach(model, before)

    def flush(self, timeout: float = 10.0) -> None:
        """Spool all that is recorded, and wait up to `timeout` seconds for the server."""
        writer.flush(timeout, self._run)

    def close(self) -> None:
        """Detach every model, and mark the run as ended."""
        self.detach()
        writer.close(self._run)

    @property
    def _run(self) -> RunState:
        return self._own or current_run()

    def _notice_variables(self) -> None:
        """Follow variables that the program has set since it imported this module."""
        if thread.tape is None and self._variables != self._watched():
            self._start()

    def _watched(self) -> list[str | None]:
        return list(map(self._run.settings.raw, _WATCHED))

    def _start(self, reread: bool = True) -> None:
        self._variables, run = self._watched(), self._run
        if reread:
            writer.follow_settings(run)
        if run.enabled():
            launch.join(run.settings)
        _backend.start(run)


class _DefaultRecorder(Recorder):
    """Follows the environment. Inside another recorder's pass, it dumps into that recorder."""

    def __init__(self) -> None:
        self._sampler = Sampler()
        self._start()


def _by_slot(value: Any) -> dict[str, Any]:
    """A dump's leaves. Numbers become arrays, and text becomes its bytes, to compare exactly."""
    found = {}
    for path, leaf in named_leaves(value, _is_leaf, depth=_DEEPEST, mappings=Mapping):
        if isinstance(leaf, (str, bytes)):
            data = leaf.encode(errors="replace") if isinstance(leaf, str) else leaf
            leaf = np.frombuffer(data, np.uint8)
        elif isinstance(leaf, (int, float, complex, np.generic, list, tuple)):
            leaf = np.array(leaf)
        if leaf is not None:
            found[path[1:] or "0"] = leaf
    return found


def _is_leaf(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return bool(value) and all(isinstance(item, (int, float, np.number)) for item in value)
    return not isinstance(value, Mapping)


def _note_failure(tokens: GivenTokens | None, error: Exception) -> None:
    """Tag the block's tokens as `raised`, as those of a model's pass would be."""
    if tokens is None:
        return
    step, name, stream = current_run().clock.use(), type(error).__name__, writer.current()
    stream.note_work()
    stream.count_loss(name, raised=1)  # in case the settings keep none of these tokens
    if not tokens.is_idle and control.records(step):
        builder = start_pass("", step, tokens)
        builder.context["raised"] = name
        stream.add_built(builder)


dumper: Recorder = _DefaultRecorder()
