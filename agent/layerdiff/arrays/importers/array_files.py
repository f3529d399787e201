"""Reads an .npz or safetensors file of activations, whose keys are module paths."""

import re
import uuid
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from layerdiff.arrays.importers.dump import DumpError
from layerdiff.arrays.passes import PassBuilder
from layerdiff.arrays.tokens import given_tokens
from layerdiff_core.events import Event, Goodbye, Unseen
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo
from layerdiff_core.format.whole import decoded_values

SUFFIXES = (".npz", ".safetensors")
_IDS = ("input_ids", "ids", "token_ids", "tokens")
_MASK = "attention_mask"


def array_frames(path: Path, run: RunInfo) -> Iterator[Frame]:
    events: list[Event] = []
    try:
        arrays, dtypes = _read(path)
        name = next((key for key in _IDS if key in arrays and arrays[key].dtype.kind in "iu"), None)
        tokens = given_tokens(arrays.pop(name), arrays.pop(_MASK, None)) if name else None
        builder = PassBuilder("", 0, tokens)
        for key, array in arrays.items():
            builder.add_dump(key, {"0": array}, dtype=dtypes.get(key))
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile, EOFError) as error:
        cause = "it holds Python objects" if "pickle" in str(error) else str(error)[:200]
        raise DumpError(f"Cannot import {str(path)!r}: {cause}. Save plain arrays.") from None
    except safetensors.SafetensorError as error:
        raise DumpError(f"Cannot import {str(path)!r}: {error}. Save it again.") from None
    if not builder.tensors:
        raise DumpError(f"{str(path)!r} holds no activations. Save each under its module's path.")
    if tokens is None:
        reason = "The file has no token ids, so its rows match only those of a file like it."
        fix = 'Save the ids under the key "input_ids".'
        events.append(Unseen(reason=reason, fix=fix, blocks=False))
    stream = StreamInfo(id=uuid.uuid4().hex, rank=0, world_size=1)
    frames = [Frame(run, stream, seq, [item]) for seq, item in enumerate(builder.passes())]
    yield from frames[:-1]
    yield replace(frames[-1], events=[*events, Goodbye()])


def _read(path: Path) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The arrays, and the dtypes of those that numpy lacks."""
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as file:
            return dict(file), {}
    # Sort the keys by layer number, since safetensors keeps no order.
    entries = sorted(
        safetensors.deserialize(path.read_bytes()),
        key=lambda entry: re.sub(r"\d+", lambda number: number[0].zfill(9), entry[0]) + "~",
    )
    arrays = {k: decoded_values(e["data"], e["dtype"]).reshape(e["shape"]) for k, e in entries}
    return arrays, {key: "bfloat16" for key, entry in entries if entry["dtype"] == "BF16"}
