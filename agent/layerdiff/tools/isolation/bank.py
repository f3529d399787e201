"""Whole rows on disk, by site and by the name of their token."""

import json
import uuid
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from layerdiff.rerun.copies import same_bits
from layerdiff.tools.isolation.task import Graft

Names = NDArray[np.uint64]
Found = tuple[NDArray[np.bool_], Tensor]  # which of the names have a row, and those rows

_RECENT = 8  # tensors that a new one may repeat


class BankWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: list[Tensor] = []
        self._index: list[tuple[str, int, int]] = []
        self._names: dict[bytes, int] = {}

    def add(self, key: str, names: Names, rows: Tensor) -> None:
        """`rows` must be a copy that nothing will change."""
        if not len(names):
            return
        if names.tobytes() not in self._names:
            self._names[names.tobytes()] = len(self._tensors)
            self._tensors.append(torch.from_numpy(names.view(np.int64).copy()))
        rows = rows.cpu().contiguous()
        recent = range(max(len(self._tensors) - _RECENT, 0), len(self._tensors))
        number = next((n for n in recent if same_bits(self._tensors[n], rows)), len(self._tensors))
        self._tensors += [rows] * (number == len(self._tensors))
        self._index.append((key, self._names[names.tobytes()], number))

    def write(self) -> None:
        """After each pass, since an engine's worker may be killed rather than exit."""
        if self._index:
            count = len(list(self._folder.glob("*.rows")))
            tensors = {str(number): tensor for number, tensor in enumerate(self._tensors)}
            path = self._folder / f"{count:09}-{uuid.uuid4().hex}.rows"
            save_file(tensors, path, metadata={"index": json.dumps(self._index)})
        self._tensors, self._index, self._names = [], [], {}


class Bank:
    def __init__(self, folder: Path) -> None:
        self._parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._sorted: dict[str, tuple[Names, NDArray[np.intp], Tensor]] = {}
        for path in sorted(folder.glob("*.rows")):
            with safe_open(path, "pt") as file:
                for key, names, rows in json.loads(file.metadata()["index"]):
                    part = file.get_tensor(str(names)), file.get_tensor(str(rows))
                    self._parts.setdefault(key, []).append(part)

    def names(self, key: str) -> Names:
        return self._lookup(key)[0] if key in self._parts else np.zeros(0, np.uint64)

    def width(self, key: str) -> int:
        return self._parts[key][0][1].shape[1]

    def rows(self, key: str, names: Names) -> Found:
        """Of a token that came several times, the first."""
        if key not in self._parts:
            return np.zeros(len(names), bool), torch.zeros(0, 0)
        known, places, rows = self._lookup(key)
        at = np.searchsorted(known, names).clip(max=len(known) - 1)
        found = known[at] == names
        return found, rows[torch.from_numpy(places[at[found]])]

    def expected(self, graft: Graft, names: Names) -> Found:
        """The baseline's rows, in the form that the candidate's site has."""
        parts = [self.rows(key, names) for key in graft.baseline]
        found = np.logical_and.reduce([own for own, _ in parts])
        if not found.any():
            return found, torch.zeros(0, graft.width)
        rows = [part if own.sum() == found.sum() else part[found[own]] for own, part in parts]
        if graft.adds:
            rows = [torch.stack([part.float() for part in rows]).sum(0)]
        joined = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        return found, joined[:, graft.start : graft.start + graft.width]

    def _lookup(self, key: str) -> tuple[Names, NDArray[np.intp], Tensor]:
        if key not in self._sorted:
            width = self._parts[key][0][1].shape[1]
            parts = [part for part in self._parts[key] if part[1].shape[1] == width]
            names = torch.cat([names for names, _ in parts]).numpy().view(np.uint64)
            rows = torch.cat([rows for _, rows in parts]) if len(parts) > 1 else parts[0][1]
            known, places = np.unique(names, return_index=True)
            self._sorted[key] = known, places, rows
        return self._sorted[key]
