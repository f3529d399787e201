"""A second session of a model, which also returns the tensors between its modules."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from numpy.typing import NDArray

from layerdiff.arrays.onnx.scopes import scopes_of

Arrays = dict[str, NDArray[Any]]

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass
class Opener:
    """Opens other graphs in the way that the user opened theirs."""

    folder: Path | None  # holds the model's external data
    options: Any  # the user's SessionOptions, or None
    arguments: dict[str, Any]  # the rest of InferenceSession's

    def open(self, model: Any) -> Any:
        is_external = any(
            map(onnx.external_data_helper.uses_external_data, model.graph.initializer)
        )
        with _borrowed(self.options, self.folder if is_external else None) as options:
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, **self.arguments
            )


class Probe:
    def __init__(self, model: Any, opener: Opener) -> None:
        """It adds outputs to `model`."""
        self.model, self.opener = model, opener
        self.scopes = scopes_of(model.graph)
        known = {value.name for value in (*model.graph.input, *model.graph.output)}
        between = dict.fromkeys(name for s in self.scopes for name in s.reads + s.writes)
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in between if n not in known)
        self._session = opener.open(model)

    def values(self, feed: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        return feed | dict(zip(names, self._session.run(None, feed), strict=True))


class Probes:
    """One for each branch of a merged decoder, whose layers are all inside an `If` node."""

    def __init__(self, source: Path | bytes, opener: Opener) -> None:
        model = (
            onnx.load_from_string(source)
            if isinstance(source, bytes)
            else onnx.load(source, load_external_data=False)
        )
        inputs = {value.name for value in model.graph.input}
        switches = [n.input[0] for n in model.graph.node if n.op_type == "If"]
        self._switch = next((name for name in switches if name in inputs), None)
        if self._switch is None:
            self.all = [Probe(model, opener)]
        else:
            self.all = [Probe(_inlined(model, self._switch, on), opener) for on in (False, True)]

    def of(self, feed: Mapping[str, NDArray[Any]]) -> Probe:
        return self.all[self._switch is not None and bool(feed[self._switch].any())]


def _inlined(model: Any, switch: str, is_on: bool) -> Any:
    """A copy with one branch in place of each `If` on that input."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        if node.op_type != "If" or node.input[0] != switch:
            copy.graph.node.append(node)
            continue
        branch = onnx.helper.get_node_attr_value(node, "then_branch" if is_on else "else_branch")
        copy.graph.node.extend(branch.node)
        copy.graph.initializer.extend(branch.initializer)
        copy.graph.node.extend(
            onnx.helper.make_node("Identity", [inner.name], [outer], name="/Identity_" + outer)
            for inner, outer in zip(branch.output, node.output, strict=True)
            if inner.name != outer
        )
    return copy


@contextmanager
def _borrowed(options: Any, data_folder: Path | None) -> Iterator[Any]:
    """The user's own options, since a copy would lose custom operators.

    They write no file meanwhile, so the user's optimized model and profile stay as they are.
    """
    options = options or onnxruntime.SessionOptions()
    quiet = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 3}
    before = {name: getattr(options, name) for name in quiet}
    try:
        for name, value in quiet.items():
            setattr(options, name, value)
        if data_folder:
            options.add_session_config_entry(_DATA_FOLDER, str(data_folder))
        yield options
    finally:
        for name, value in before.items():
            setattr(options, name, value)
