"""`record_onnx`: an ONNX Runtime session that records each of its runs."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from layerdiff.arrays.onnx.passes import RunRecorder
from layerdiff.arrays.onnx.probe import Arrays, Opener


def record_onnx(
    path: str | bytes | os.PathLike[str],
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **options: Any,
) -> "RecordedSession":
    """Use it in place of `onnxruntime.InferenceSession`, which takes the same arguments."""
    options |= {"providers": providers, "provider_options": provider_options}
    return RecordedSession(path, sess_options, options)


class RecordedSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """It gives the results itself. Exposing a tensor can undo a fusion, so a probe does that."""

    def __init__(
        self, path: str | bytes | os.PathLike[str], options: Any, arguments: dict[str, Any]
    ) -> None:
        super().__init__(path, options, **arguments)
        source = path if isinstance(path, bytes) else Path(path).absolute()
        folder = source.parent if isinstance(source, Path) else None
        self._opener = Opener(folder, options, arguments)
        self.recorder = RunRecorder(source, self._opener, self.get_providers())

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        super().set_providers(providers, provider_options)
        self._opener.arguments |= {"providers": providers, "provider_options": provider_options}
        self.recorder.open_probes(self.get_providers())

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        results = super().run(output_names, input_feed, run_options)
        self._record(partial(_arrays, input_feed.items()), output_names, lambda: results)
        return results

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        results = super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
        self._record(partial(_arrays, input_dict_ort_values.items()), output_names, lambda: results)
        return results

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Any,
        feeds: Any,
        fetch_names: Any,
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        super().run_with_ortvaluevector(
            run_options, feed_names, feeds, fetch_names, fetches, fetch_devices
        )
        feed = partial(_arrays, zip(feed_names, feeds, strict=False))
        self._record(feed, fetch_names, lambda: list(fetches))

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Callable[[Any, Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        feed = partial(_arrays, list(input_feed.items()))

        def done(results: Any, data: Any, error: str) -> None:
            if not error:
                self._record(feed, output_names, lambda: results)
            callback(results, data, error)

        return super().run_async(output_names, input_feed, done, user_data, run_options)

    def io_binding(self) -> "_Binding":
        return _Binding(self, self._opener)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        # An output may be bound to an input's buffer, so the inputs are copied first.
        feed = self.recorder.guarded(lambda: _bound_inputs(iobinding))
        super().run_with_iobinding(iobinding, run_options)
        if feed is not None:
            self._record(lambda: feed, list(iobinding.outputs), iobinding.copy_outputs_to_cpu)

    def _record(
        self,
        feed: Callable[[], Arrays],
        names: Sequence[str] | None,
        results: Callable[[], Sequence[Any]],
    ) -> None:
        """Values are read inside the guard, since reading them can fail too."""

        def record() -> None:
            listed = names or [output.name for output in self.get_outputs()]
            self.recorder.record(feed(), _arrays(zip(listed, results(), strict=True)))

        self.recorder.guarded(record)


class _Binding(onnxruntime.IOBinding):  # type: ignore[misc]
    """Remembers what is bound, which ONNX Runtime does not tell."""

    def __init__(self, session: RecordedSession, opener: Opener) -> None:
        super().__init__(session)
        self.inputs: dict[str, Callable[[], NDArray[Any]]] = {}
        self.outputs: dict[str, None] = {}
        self._opener = opener
        self._copiers: dict[int, Any] = {}  # by element type

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self.inputs[name] = partial(np.array, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self.inputs[name] = lambda: np.array(ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        place = device_type, device_id, element_type, shape, buffer_ptr
        super().bind_input(name, *place)
        self.inputs[name] = partial(self._copied, *place)

    def bind_output(self, name: str, *args: Any, **kwargs: Any) -> None:
        super().bind_output(name, *args, **kwargs)
        self.outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_output(name, ortvalue)
        self.outputs[name] = None

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self.outputs.clear()

    def _copied(self, device: str, number: int, kind: Any, shape: Any, pointer: int) -> Any:
        """Reads a raw buffer on any device, through a graph of one `Identity` node."""
        helper = onnx.helper
        code = kind if isinstance(kind, int) else helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        if code not in self._copiers:
            ends = ([helper.make_tensor_value_info(name, code, None)] for name in "xy")
            graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "copy", *ends)
            model = helper.make_model_gen_version(
                graph, opset_imports=[helper.make_opsetid("", 16)]
            )
            self._copiers[code] = self._opener.open(model)
        binding = self._copiers[code].io_binding()
        binding.bind_input("x", device, number, kind, shape, pointer)
        binding.bind_output("y")
        self._copiers[code].run_with_iobinding(binding)
        return np.array(binding.copy_outputs_to_cpu()[0])


def _bound_inputs(binding: Any) -> Arrays:
    if not isinstance(binding, _Binding):
        raise ValueError("its inputs are unknown. Make the binding with `session.io_binding()`")
    return {name: read() for name, read in binding.inputs.items()}


def _arrays(named: Iterable[tuple[str, Any]]) -> Arrays:
    return {
        name: value.numpy() if hasattr(value, "numpy") else np.asarray(value)
        for name, value in named
    }
