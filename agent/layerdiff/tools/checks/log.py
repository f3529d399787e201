"""A check's findings in a file: CSV if its name ends in .csv, and otherwise JSON Lines."""

import csv
import io
import json
import math
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from layerdiff.capture.state.launch import rank_and_world_size
from layerdiff.rerun.call import Call
from layerdiff.rerun.structure import tensors_in
from layerdiff.tools.checks.results import CheckResult
from layerdiff_core.interrupts import pass_on_interrupt
from layerdiff_core.notices import warn_once
from layerdiff_core.private_files import make_folders, open_private

FORMAT = 1
# The first nine are msprobe's.
_COLUMNS = (
    "rank", "pert_mode", "stage", "step", "api_name", "max_rel", "dtype", "shape", "output_index",
    "check", "status", "module", "op", "product", "calls", "error", "limit", "message",
)  # fmt: skip


class Log:
    """Appends whole lines, so that ranks can share a file and a killed worker loses nothing."""

    def __init__(self, path: str | os.PathLike[str], constants: dict[str, str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._constants = constants
        self._is_csv = self._path.suffix.lower() == ".csv"

    def open(self) -> None:
        make_folders(self._path.parent)
        with open_private(self._path, "ab") as file:
            if self._is_csv and not file.tell():
                file.write(_csv_line(_COLUMNS).encode())

    def write(self, result: CheckResult, call: Call | None = None) -> None:
        product = call.products.get(result.product) if call else None
        record = {
            "format": FORMAT,
            **self._constants,
            "rank": rank_and_world_size()[0],
            "step": result.step,
            "module": result.module,
            "op": result.op,
            "status": result.status,
            "calls": result.calls,
            "message": result.message,
            "product": result.product,
            "inputs": [_form(t) for t in tensors_in((call.args, call.kwargs))] if call else None,
            "output": None if product is None else _form(product),
            "metrics": {k: v if math.isfinite(v) else None for k, v in result.metrics.items()},
            "reproducer": result.reproducer,
        }
        if self._is_csv:
            cells = record | result.metrics | {"api_name": result.op or result.module}
            if call and product is not None:
                cells |= _form(product) | {
                    "output_index": list(call.products).index(result.product)
                }
            line = _csv_line(tuple(cells.get(column, "") for column in _COLUMNS))
        else:
            line = json.dumps(record, allow_nan=False) + "\n"
        try:
            with open_private(self._path, "ab") as file:
                file.write(line.encode(errors="backslashreplace"))
        except OSError as error:
            pass_on_interrupt(error)
            warn_once(f"check log {self._path}", f"Cannot write the check's log: {error}.")


def _form(tensor: Tensor) -> dict[str, Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "stride": list(tensor.stride())}


def _csv_line(cells: tuple[Any, ...]) -> str:
    # A spreadsheet would run a module's name that starts like a formula.
    formula = ("=", "+", "-", "@", "\t", "\r")
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}" if isinstance(cell, str) and cell.startswith(formula) else cell for cell in cells
    )
    return line.getvalue()
