"""`record_onnx`: an ONNX Runtime session whose runs are recorded under their torch names."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from layerdiff.arrays.onnx_scopes import scopes_of
from layerdiff.arrays.passes import PassBuilder
from layerdiff.arrays.stream import ArrayStream
from layerdiff.arrays.tokens import GivenTokens, given_tokens
from layerdiff.capture.state import context
from layerdiff_core import settings
from layerdiff_core.events import Environment, Event, Loss, ModelDescription
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once
from layerdiff_core.records import Call

Arrays = dict[str, NDArray[Any]]


def record_onnx(path: str | os.PathLike[str], **options: Any) -> "RecordedSession":
    """Use it in place of `onnxruntime.InferenceSession`, which takes the same options."""
    return RecordedSession(Path(path), options)


class RecordedSession:
    """Exposing a tensor can undo a fusion, so a second session does it. The first gives results."""

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self._session = onnxruntime.InferenceSession(path, **options)
        model = onnx.load(path, load_external_data=False)
        self._scopes = scopes_of(model.graph)
        known = {value.name for value in (*model.graph.input, *model.graph.output)}
        between = {name for scope in self._scopes for name in scope.reads + scope.writes}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in between - known)
        own = onnxruntime.SessionOptions()
        folder = str(path.absolute().parent)
        own.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        own.log_severity_level = 3
        self._opened = onnxruntime.InferenceSession(
            model.SerializeToString(), **options | {"sess_options": own}
        )
        self._root = self._scopes[0].cls or path.stem
        self._stream, self._step = ArrayStream(), -1
        self._ids: NDArray[Any] | None = None  # of the sequences so far

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(
        self, output_names: list[str] | None, input_feed: Arrays, run_options: Any = None
    ) -> Any:
        results = self._session.run(output_names, input_feed, run_options)
        self._step += 1
        names = output_names or [output.name for output in self._session.get_outputs()]
        try:
            self._record(input_feed, dict(zip(names, results, strict=True)))
        except Exception as error:
            pass_on_interrupt(error)
            warn_once("onnx", f"A run of {self._root} is not recorded: {error}.")
            lost = [Loss(reason="an ONNX run could not be read", passes=1)]
            self._stream.write(PassBuilder(self._root, self._step, None).finish({}), events=lost)
        return results

    def _record(self, feed: Arrays, results: Arrays) -> None:
        tokens = self._tokens(feed)
        if self._step not in settings.steps():
            return
        names = [output.name for output in self._opened.get_outputs()]
        values = feed | dict(zip(names, self._opened.run(None, feed), strict=True))
        builder = PassBuilder(self._root, self._step, tokens)
        numbers: dict[str | None, int] = {}
        tensors: dict[str, int] = {}

        def fitting(listed: list[str]) -> list[str]:
            arrays = ((name, values[name]) for name in listed)
            return [n for n, a in arrays if a.dtype.kind == "f" and a.ndim < 4 and builder.fits(a)]

        main = fitting(self._scopes[0].writes)[:1]
        for scope in self._scopes:
            reads, writes = fitting(scope.reads), fitting(scope.writes)
            parent = numbers.get(scope.parent, -1)
            if scope.is_leaf and len(writes) > 1 and scope.path:  # several calls of one module
                continue
            for name in (name for name in reads + writes[:1] if name not in tensors):
                is_logits = name in main and self._has_logits(main)
                tensors[name] = builder.add_tensor(values[name], is_logits)
            made = [tensors[name] for name in writes[:1]]
            if not scope.path and main and main[0] in results:
                is_same = np.array_equal(results[main[0]], values[main[0]])
                made = made if is_same else [builder.add_tensor(results[main[0]])]
            numbers[scope.path] = len(builder.calls)
            inputs = tuple((str(slot), tensors[name]) for slot, name in enumerate(reads))
            outputs = tuple(("0", tensor) for tensor in made)
            builder.calls.append(Call(scope.path, scope.cls, parent, inputs, outputs))
        tags = context.laid_over(
            settings.parse_context(settings.text("CTX")), context.current.get()
        )
        self._stream.write(builder.finish(tags), self._description())

    def _has_logits(self, main: list[str]) -> bool:
        makers = [scope.path for scope in self._scopes if set(main) & set(scope.writes)]
        return any(name.endswith(("logits", "lm_head")) for name in (*main, *makers))

    def _tokens(self, feed: Arrays) -> GivenTokens:
        integers = [a for a in feed.values() if a.dtype.kind in "iu" and a.ndim == 2]
        ids = feed.get("input_ids", integers[0] if integers else None)
        if ids is None:
            raise ValueError("it has no input of token ids, of shape [batch, tokens]")
        cached = [a.shape[-2] for name, a in feed.items() if "past" in name and a.ndim == 4]
        past = cached[0] if cached else 0
        if past and (self._ids is None or self._ids.shape != (len(ids), past)):
            raise ValueError("its cache does not continue the run before it")
        self._ids = np.hstack([self._ids, ids]) if past and self._ids is not None else ids.copy()
        # With no cache the graph does not show that it is causal. The other run then decides.
        return given_tokens(self._ids, feed.get("attention_mask"), past, causal=bool(cached))

    def _description(self) -> list[Event]:
        providers = ",".join(self._session.get_providers())
        return [
            Environment(values={"onnxruntime": onnxruntime.__version__, "providers": providers}),
            ModelDescription(root=self._root, modules={s.path: s.cls for s in self._scopes}),
        ]
