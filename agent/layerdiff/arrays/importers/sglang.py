"""SGLang's dumper, old and new: one .pt file a value, with its tags in the file's name."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from layerdiff.arrays.importers.dump import (
    Entry,
    Forward,
    Saved,
    Slots,
    Step,
    checked_file,
    damaged,
)
from layerdiff.arrays.importers.nesting import nest_by_name
from layerdiff_core.records import ContextValue

_SEPARATOR = re.compile(r"___(?=[A-Za-z](?:(?!___)\w)*=)")
# Greedy, because a module may itself be named "output".
_HOOKED = re.compile(r"non_intrusive__(?:(.*)\.)?(inputs|output)(?:\.(.+))?")
_BATCH_FIELDS = {
    "input_ids": "ids",
    "positions": "positions",
    "position_ids": "positions",
    "seq_lens": "lengths",
    "req_pool_indices": "requests",
    "rids": "requests",  # comes later, and wins: a slot of the pool is used again
}
_WEIGHT_PREFIX = "param__"
_GRADIENT = re.compile(rf"grad__({_WEIGHT_PREFIX})?(.+)")
_BOOKKEEPING = re.compile(r"step|forward_pass_id|name|dump_index|(\w+_)?rank")


class _File(NamedTuple):
    order: int
    name: str
    context: dict[str, ContextValue]
    value: Saved


def find_steps(folder: Path) -> list[Step]:
    paths = [path for path in sorted(folder.glob("*.pt")) if not path.name.startswith(".")]
    tagged = [(path, tags) for path in paths if "name" in (tags := _tags(path))]
    # The old format counts passes from 1, and says 0 for what came before the first.
    shift = int(not any(tags.get("forward_pass_id") in ("0", "None") for _, tags in tagged))
    files: dict[tuple[int, int], list[_File]] = defaultdict(list)
    for path, tags in tagged:
        step = _number(path, tags, "step")
        if "forward_pass_id" in tags:
            step = _number(path, tags, "forward_pass_id") - shift
        value = Saved(checked_file(path, folder))
        file = _File(_number(path, tags, "dump_index"), tags["name"], _context(tags), value)
        files[_number(path, tags, "rank"), step].append(file)
    return [Step(*key, partial(_read_step, found)) for key, found in sorted(files.items())]


def _tags(path: Path) -> dict[str, str]:
    pairs = (part.partition("=") for part in _SEPARATOR.split(path.stem))
    return {key: value for key, separator, value in pairs if separator}


def _number(path: Path, tags: dict[str, str], key: str) -> int:
    text = tags.get(key, "None")
    if text != "None" and not re.fullmatch(r"[0-9]{1,15}", text):
        raise damaged(path, f"its name gives {key} as {text!r}, which is not a whole number")
    return 0 if text == "None" else int(text)


def _context(tags: dict[str, str]) -> dict[str, ContextValue]:
    """The user's own tags, typed as they were in the call."""
    return {
        key: _typed(text)
        for key, text in tags.items()
        if not _BOOKKEEPING.fullmatch(key) and (key, text) != ("recompute_status", "disabled")
    }


def _typed(text: str) -> ContextValue:
    if text in ("True", "False"):
        return text == "True"
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]{1,17}\.[0-9]+", text) else text


def _read_step(files: list[_File]) -> list[Forward]:
    return [_read_forward(part) for part in _split(sorted(files, key=lambda file: file.order))]


def _split(files: list[_File]) -> list[list[_File]]:
    """A step holds several passes if nobody called step(): then ids come, and names start over."""
    parts: list[list[_File]] = [[]]
    batch: list[_File] = []
    seen: set[str] = set()
    for file in files:
        if file.name in _BATCH_FIELDS:
            batch.append(file)
            continue
        key = f"{file.name} {file.context}"
        if key in seen and any(field.name == "input_ids" for field in batch):
            parts.append([])
            seen.clear()
        seen.add(key)
        parts[-1] += [*batch, file]
        batch = []
    parts[-1] += batch
    return parts


def _read_forward(files: list[_File]) -> Forward:
    forward = Forward()
    completed: list[Entry] = []
    inputs: dict[str, Slots] = defaultdict(dict)
    fields: dict[str, Saved] = {}
    for file in files:
        if hooked := _HOOKED.fullmatch(file.name):
            path, side, slot = hooked[1] or "", hooked[2], hooked[3] or "0"
            last = completed[-1] if completed else None
            if side == "inputs":
                inputs[path][slot] = file.value
                if slot == "attention_mask" and not path:
                    forward.batch["mask"] = file.value
            elif last and (last.name, last.kind) == (path, "module") and slot not in last.outputs:
                last.outputs[slot] = file.value
            else:
                completed.append(
                    Entry(path, "module", "", inputs.pop(path, {}), {slot: file.value})
                )
        elif file.name.startswith(_WEIGHT_PREFIX):
            forward.weights[file.name.removeprefix(_WEIGHT_PREFIX)] = file.value
        elif file.name in _BATCH_FIELDS:
            fields.setdefault(file.name, file.value)
        else:
            entry = Entry(file.name, "dump", outputs={"0": file.value}, context=file.context)
            if gradient := _GRADIENT.fullmatch(file.name):
                entry.name, entry.per_token = f"{gradient[2]}.grad", not gradient[1]
                forward.training = True
            completed.append(entry)
    forward.batch |= {role: fields[name] for name, role in _BATCH_FIELDS.items() if name in fields}
    if "ids" not in forward.batch and "positions" in fields:
        # With no tokens to name, they are a value like any other.
        completed.insert(0, Entry("positions", "dump", outputs={"0": fields["positions"]}))
    forward.entries = nest_by_name(completed)
    return forward
