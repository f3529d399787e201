"""Does a task where a side is an ONNX Runtime session.

A graph cannot be changed while it runs. So it is cut at each grafted tensor, and the nodes after
the cut read a new input, which holds the baseline's rows.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from layerdiff.arrays.onnx.passes import ModuleCall, Run, RunRecorder
from layerdiff.arrays.onnx.probe import Arrays, Probe
from layerdiff.capture.trace.boundaries import Seen
from layerdiff.capture.trace.tokens import TokenTable
from layerdiff.tools.isolation.grafting import Grafter
from layerdiff.tools.isolation.onnx_formats import GraphFormats
from layerdiff.tools.isolation.task import LOGITS, RESULT, TASK_VARIABLE, Task
from layerdiff_core.format.site_keys import site_key

Sites = dict[str, tuple[str, ModuleCall, Seen]]  # by key: the tensor's name, its call and its rows

_GRAFTED = "/grafted"


def start_from_variable() -> None:
    """In a process that `layerdiff isolate` launched."""
    task = Task.model_validate_json(Path(os.environ[TASK_VARIABLE]).read_bytes())
    RunRecorder.visitor, RunRecorder.is_known_causal = OnnxVisitor(task).on_run, task.is_causal


@contextmanager
def working_on_sessions(task: Task) -> Iterator[None]:
    RunRecorder.visitor, RunRecorder.is_known_causal = OnnxVisitor(task).on_run, task.is_causal
    try:
        yield
    finally:
        RunRecorder.visitor, RunRecorder.is_known_causal = None, False


class OnnxVisitor(Grafter):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._sessions: dict[tuple[Probe, tuple[str, ...]], Any] = {}
        self._formats_of = cache(lambda probe: GraphFormats(probe.model.graph, probe.opener.folder))

    def on_run(self, run: Run) -> Arrays:
        """Return the tensors to record: each as its module made it."""
        tokens = run.builder.tokens
        assert tokens is not None
        sites = dict(_sites(run, TokenTable(tokens.table, tokens.grid, 0)))
        token_bytes = sum(4 * seen.width for _, _, seen in sites.values())
        self.choose_tokens(tokens.table, run.builder.conditions, token_bytes)
        given = self._grafted_values(sites, run.values)
        made = run.values | self._run_cut(run, given) if given else run.values
        if self.task.mode == "keep":
            for key, (_, _, seen) in sites.items():
                self.keep(key, seen)
        elif self.task.mode == "graft":
            self._measure_sites(run, sites, made, given)
        elif self.task.mode == "prove":
            self._keep_culprits_steps(run, sites)
        elif self.task.mode == "harm":
            self.answer.problems.add("Harm needs a torch baseline, which can run backward.")
        for name, result in run.results.items() if given else ():
            np.copyto(result, given.get(name, made[name]))  # so the host's cache is grafted too
        for name in run.calls[0].writes:
            _, _, seen = sites[site_key(run.builder.root, "", 0, True, "0")]
            tensor = torch.from_numpy(run.results.get(name, given.get(name, made[name])))
            self.keep(
                LOGITS if seen.is_logits else RESULT, seen._replace(rows_first=tensor.clone())
            )
        run.results.clear()
        self.end_pass()
        return made

    def _grafted_values(self, sites: Sites, values: Arrays) -> Arrays:
        given: Arrays = {}
        for key, (name, _, seen) in sites.items():
            graft, mode = self.task.grafts.get(key), self.task.mode
            is_culprit = graft is not None and graft.owner in self.task.culprits
            if graft and (mode == "graft" or (mode == "prove" and is_culprit)):
                found, expected = self.baseline.expected(graft, self.names_of(seen))
                if found.any() and expected.shape[1] == seen.width and not graft.plus:
                    rows = given.setdefault(name, values[name].copy()).reshape(-1, seen.width)
                    rows[found] = expected.float().numpy()
        return given

    def _run_cut(self, run: Run, given: Arrays) -> Arrays:
        key = run.probe, tuple(sorted(given))
        if key not in self._sessions:
            model = onnx.ModelProto()
            model.CopyFrom(run.probe.model)
            for node in model.graph.node:
                node.input[:] = [name + _GRAFTED * (name in given) for name in node.input]
            for name, array in given.items():
                kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                model.graph.input.append(
                    onnx.helper.make_tensor_value_info(name + _GRAFTED, kind, None)
                )
            self._sessions[key] = run.probe.opener.open(model)
        session = self._sessions[key]
        results = session.run(None, run.feed | {n + _GRAFTED: a for n, a in given.items()})
        return dict(zip((output.name for output in session.get_outputs()), results, strict=True))

    def _measure_sites(self, run: Run, sites: Sites, made: Arrays, given: Arrays) -> None:
        """A tensor's error belongs to the innermost module that returns it, else its first site."""
        if self.task.reads_formats:
            merged = filter(self._formats_of(run.probe).holds_other_layers, run.probe.scopes)
            self.answer.merged_layers |= {scope.path for scope in merged}
        planned = {key: site for key, site in sites.items() if key in self.task.grafts}
        makers = {name: key for key, (name, _, _) in reversed(planned.items())}
        makers |= {name: key for key, (name, _, _) in planned.items() if "|output|" in key}
        for key, (name, call, seen) in planned.items():
            names = self.names_of(seen)
            found, expected = self.baseline.expected(self.task.grafts[key], names)
            if name not in given or not found.any() or expected.shape[1] != seen.width:
                continue
            at, values = torch.from_numpy(found), made if makers[name] == key else given
            got = torch.from_numpy(values[name]).reshape(-1, seen.width)[at]
            errors, sizes = self.measure(key, names[found], got, expected)
            path = call.scope.path
            if self.task.reads_formats and makers[name] == key and "|output|" in key:
                if path not in self._formats:
                    self._formats[path] = self._formats_of(run.probe).rounding_model(
                        call.scope, seen.width
                    )
                read = [torch.from_numpy(given.get(n, made[n])) for n in call.reads[:1]]
                rows = read[0].reshape(len(at), -1) if read and self._formats[path] else None
                self.predict(path, rows, at, errors, sizes, (got.dtype, expected.dtype))

    def _keep_culprits_steps(self, run: Run, sites: Sites) -> None:
        for key, (_, call, seen) in sites.items():
            if call.scope.path in self.task.culprits and "|output|" in key:
                steps = self._formats_of(run.probe).steps(call.scope, seen.width)
                if steps is not None:
                    source = site_key(run.builder.root, call.scope.path, 0, False, "0")
                    self.keep_step_product(call.scope.path, source, steps)


def _sites(run: Run, table: TokenTable) -> Iterator[tuple[str, tuple[str, ModuleCall, Seen]]]:
    for call in run.calls:
        for is_output, names in ((False, call.reads), (True, call.writes)):
            for slot, name in enumerate(names):
                array = run.values[name]
                split = run.builder.split(array)
                axis = split.token_axis or split.encoder_axis
                assert axis is not None
                key = site_key(run.builder.root, call.scope.path, 0, is_output, str(slot))
                tensor, tokens = torch.tensor(array), table.tokens_of(axis, split.rows)
                width, is_logits = array.size // split.rows, name == run.logits
                yield key, (name, call, Seen(key, tensor, tensor, width, tokens, is_logits))
