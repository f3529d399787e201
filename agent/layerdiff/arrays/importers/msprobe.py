"""msprobe's dumps: step{N}/rank{R}/dump.json, with construct.json and tensor files beside it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from layerdiff.arrays.importers.dump import (
    DumpError,
    Entry,
    Forward,
    Saved,
    Slots,
    Statistics,
    Step,
    Value,
    checked_file,
    damaged,
)
from layerdiff.arrays.importers.nesting import in_order_of_entry, nest_by_name

_INDEXES = ("dump.json", "debug.json")
_MODULE = re.compile(r"Module\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(?:\.\d+)?")
_OPERATOR = re.compile(r"(?:[^.]+\.)?(.+)\.(\d+)\.(forward|backward)")
_SAVED = re.compile(r"(.+)\.\d+\.debug")
_BATCH_SLOTS = {
    "input_ids": "ids",
    "position_ids": "positions",
    "positions": "positions",
    "attention_mask": "mask",
}
_MAIN_SLOTS = ("input_ids", "hidden_states", "logits", "last_hidden_state")
_NOT_CAUSAL = re.compile(r"(?i)encoder|bert|vision|visual|cross_?att")


def find_steps(folder: Path) -> list[Step]:
    """The folder may be the whole dump, one step of it, or one rank of a step."""
    by_step: dict[int, list[Path]] = defaultdict(list)
    for pattern in ("step*/*/", "*/", ""):
        for path in sorted(found for name in _INDEXES for found in folder.glob(pattern + name)):
            step = re.fullmatch(r"step(\d{1,15})", path.parent.parent.name)
            if not pattern or re.fullmatch(r"(rank|proc)\d*", path.parent.name):
                by_step[int(step[1]) if step else 0].append(path)
        if by_step:
            break
    steps = []
    for number, paths in by_step.items():
        # A process id is no rank, but a launcher starts its ranks in order.
        folders = sorted({path.parent.name for path in paths}, key=lambda name: (len(name), name))
        for path in paths:
            named = re.fullmatch(r"rank(\d{1,6})", path.parent.name)
            rank = int(named[1]) if named else folders.index(path.parent.name)
            steps.append(Step(rank, number, partial(_read_step, path, folder)))
    return sorted(steps, key=lambda step: step[:2])


def _read_step(path: Path, root: Path) -> list[Forward]:
    content = _read_json(path, root)
    data = content.get("data")
    if not isinstance(data, dict):
        raise damaged(path, 'it has no "data" object')
    construct_path = path.with_name("construct.json")
    construct = _read_json(construct_path, root) if construct_path.exists() else {}
    parents = {key: _parent_key(parent) for key, parent in construct.items()}
    if _was_sorted(content) and _is_sorted(data) and len(data) > 1:
        data = _in_order_of_completion(data, parents, path)
    reader = _Reader(path.parent / "dump_tensor_data", root)
    entries = {}
    for key, record in data.items():
        try:
            parent = parents.get(key, "")
            entries[key] = reader.entry(key, _without_weights(record, data.get(parent)), parent)
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
            raise damaged(path, f"its entry {key[:200]!r} is not as msprobe writes it") from None
    outermost = _nest(entries, parents) if parents else nest_by_name(entries.values())
    forwards = [_forward(part) for part in _split(outermost)]
    for forward in forwards:
        forward.weights = reader.weights
    return forwards


def _read_json(path: Path, root: Path) -> dict[str, Any]:
    try:
        content = json.loads(checked_file(path, root).read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise damaged(path, f"it is not readable JSON ({error})") from None
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def _is_sorted(mapping: dict[str, Any]) -> bool:
    return list(mapping) == sorted(mapping)


def _was_sorted(content: dict[str, Any]) -> bool:
    """msprobe writes "task" before "data", so only another program leaves the top level sorted."""
    return len(content) > 1 and _is_sorted(content)


def _in_order_of_completion(
    data: dict[str, Any], parents: dict[str, str], path: Path
) -> dict[str, Any]:
    """The order of the keys was the order of the calls. construct.json lists siblings in it too."""
    calls = [key for key in data if ".parameters_grad" not in key]
    if _is_sorted(parents) or not all(key in parents for key in calls):
        raise DumpError(
            f"Cannot import {str(path)!r}: it was saved again with sorted keys, and the order of "
            "its keys was the only record of the order of the calls. Nothing was imported. Import "
            "the file as msprobe wrote it, or put msprobe's own construct.json beside it."
        )
    children: dict[str, list[str]] = defaultdict(list)
    for key, parent in parents.items():
        children[parent if parent in parents else ""].append(key)
    last_first, waiting = [], children.pop("", [])
    while waiting:
        last_first.append(waiting.pop())
        waiting += children.pop(last_first[-1], [])
        stem, backward, number = last_first[-1].rpartition(".backward.")
        if backward:  # a module's gradients come just before its backward call returns
            last_first += [f"{stem}.parameters_grad.{number}", f"{stem}.parameters_grad"]
    order = dict.fromkeys([*reversed(last_first), *data])
    return {key: _main_first(data[key]) for key in order if key in data}


def _main_first(node: Any, depth: int = 3) -> Any:
    """Sorting also moved a call's main argument and result, which are known by coming first."""
    if depth and isinstance(node, list):
        return [_main_first(item, depth - 1) for item in node]
    if depth and isinstance(node, dict):
        keys = sorted(node, key=lambda key: key not in _MAIN_SLOTS)
        return {key: _main_first(node[key], depth - 1) for key in keys}
    return node


def _parent_key(parent: object) -> str:
    # Under Megatron it is a pair of the parent and the micro-step.
    parent = parent[0] if isinstance(parent, list) and parent else parent
    return parent if isinstance(parent, str) else ""


class _Reader:
    def __init__(self, tensors: Path, root: Path) -> None:
        self._tensors, self._root = tensors, root
        self.weights: Slots = {}

    def entry(self, key: str, record: Any, parent: str) -> Entry:
        if module := _MODULE.fullmatch(key):
            name, cls, stage = module[1] or "", module[2], module[3]
            if stage == "parameters_grad":
                slots = self._slots({slot: _only(value) for slot, value in record.items()})
                return Entry(f"{name}:gradients", "backward", cls, outputs=slots, per_token=False)
            entry = Entry(name, "module", cls)
            for slot, value in self._slots(record.get("parameters")).items():
                self.weights.setdefault(f"{name}.{slot}".lstrip("."), value)
        elif operator := _OPERATOR.fullmatch(key):
            cls, stage = operator[1].removeprefix("__").removesuffix("__"), operator[3]
            owner = _MODULE.fullmatch(parent)
            name = f"{owner[1] or ''}:{cls}" if owner else key.rpartition(".")[0]
            entry = Entry(name, "operator", cls)
        else:
            saved = _SAVED.fullmatch(key)
            name = re.sub(r"_grad$", ".grad", saved[1]) if saved else key
            return Entry(name, "dump", outputs=self._slots(record))
        if stage == "backward":
            entry.name, entry.kind = f"{name}:backward", "backward"
        for side in ("input", "input_args", "input_kwargs"):
            entry.inputs |= self._slots(record.get(side))
        entry.outputs = self._slots(_only(record.get("output")))
        return entry

    def _slots(self, node: Any) -> Slots:
        return {slot or "0": value for slot, value in self._walk(node, "")}

    def _walk(self, node: Any, slot: str) -> Iterator[tuple[str, Value]]:
        if isinstance(node, dict) and isinstance(node.get("type"), str):
            if "shape" in node and (value := self._value(node)):  # else a number, slice or dtype
                yield slot, value
        elif isinstance(node, (dict, list)):
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from self._walk(child, f"{slot}.{key}" if slot else str(key))

    def _value(self, node: dict[str, Any]) -> Value | None:
        if node.get("data_name") not in (None, "", "-1"):
            return Saved(checked_file(self._tensors / node["data_name"], self._root))
        low, high, mean, norm = (
            None if node.get(key) is None else float(node[key])
            for key in ("Min", "Max", "Mean", "Norm")
        )
        shape = tuple(map(int, node["shape"]))
        if any(size < 0 for size in shape):
            raise ValueError(shape)
        if low is None or high is None or 0 in shape:  # empty, or a dtype that it cannot reduce
            return None
        dtype = node["dtype"].removeprefix("torch.")
        return Statistics(dtype, shape, low, high, mean, norm, str(node.get("md5") or ""))


def _without_weights(record: Any, parent: Any) -> Any:
    """A module's weights are arguments of its operators. As inputs they would excuse a fault."""
    if not parent or not parent.get("parameters") or "input_args" not in record:
        return record

    def numbers(node: Any) -> object:
        keys = ("shape", "Min", "Max", "Mean", "Norm")
        return [node.get(key) for key in keys] if isinstance(node, dict) else node

    weights = [numbers(weight) for weight in parent["parameters"].values()]
    arguments = [None if numbers(each) in weights else each for each in record["input_args"]]
    return record | {"input_args": arguments}


def _only(value: Any) -> Any:
    """msprobe wraps a bare result in a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _nest(entries: dict[str, Entry], parents: dict[str, str]) -> list[Entry]:
    """Put each entry inside its nearest recorded ancestor."""
    places = {key: place for place, key in enumerate(entries)}
    outermost = []
    for key, entry in entries.items():
        parent, passed = parents.get(key, ""), set()
        while parent and parent not in entries and parent not in passed:
            passed.add(parent)
            parent = parents.get(parent, "")
        # A parent completes after its children, which also rules out a cycle.
        if places.get(parent, -1) > places[key]:
            entries[parent].children.append(entry)
        else:
            outermost.append(entry)
    return outermost


def _split(outermost: list[Entry]) -> list[list[Entry]]:
    """Several passes share a step, as in generate(). Each starts with the same module."""
    modules = [entry for entry in outermost if entry.kind == "module"]
    parts: list[list[Entry]] = [[]]
    for entry in outermost:
        if entry.kind == "module" and entry is not modules[0] and entry.name == modules[0].name:
            parts.append([])
        parts[-1].append(entry)
    return parts


def _forward(outermost: list[Entry]) -> Forward:
    forward = Forward(outermost)
    for entry, _ in in_order_of_entry(outermost):
        forward.training |= entry.kind == "backward"
        forward.causal &= not _NOT_CAUSAL.search(f"{entry.name} {entry.cls}")
        for slot, value in entry.inputs.items():
            role = _BATCH_SLOTS.get(slot)
            if slot == "0" and _embeds_tokens(entry):
                role = "ids"
            if role and isinstance(value, Saved):
                forward.batch.setdefault(role, value)
    return forward


def _embeds_tokens(entry: Entry) -> bool:
    is_table = entry.kind == "module" and entry.cls.endswith("Embedding")
    return is_table and not re.search(r"(?i)pos|wpe|rotary|type", f"{entry.name} {entry.cls}")
