"""Reading and summarizing .pt files. Only this part of an import needs torch."""

import pickle
import warnings
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch

from layerdiff.importers.dump import DumpError, Saved, damaged
from layerdiff.kernels import Batch, UnreadableTensor, fingerprint
from layerdiff.kernels.tensors import as_matrix, isolated, plain
from layerdiff_core.events import Fingerprint
from layerdiff_core.rows import Rows

_FLOATS_KEPT_AS_THEY_ARE = ("float64", "float32", "float16", "bfloat16")


def load(saved: Saved) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(saved.path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises weights_only=False, which would run the file's code.
        raise DumpError(
            f"Cannot import {str(saved.path)!r}: it is damaged, or holds a Python object that only "
            "running its code could load. Nothing was imported. Dump it again as a tensor, or "
            "move it out of the folder."
        ) from None
    except Exception as error:  # a torn archive can fail in any way
        cause = str(error).partition("\n")[0].partition(". ")[0][:200] or type(error).__name__
        raise damaged(saved.path, f"it is not a readable .pt file ({cause})") from None
    if isinstance(content, dict) and content.keys() == {"value", "meta"}:
        return content["value"]
    return content


@isolated
def tensors_in(saved: Saved) -> list[tuple[str, torch.Tensor]]:
    """Each tensor of the file with its path in it. Numbers count as tensors, and text does not."""
    try:
        return [(slot, plain(tensor)) for slot, tensor in _walk(load(saved), "")]
    except (UnreadableTensor, RecursionError, OverflowError, RuntimeError, ValueError) as error:
        raise DumpError(
            f"Cannot import {str(saved.path)!r}: {str(error)[:200].rstrip('.')}. Nothing was "
            "imported. Dump it again as a dense tensor, or move it out of the folder."
        ) from None


def _walk(value: object, slot: str) -> Iterator[tuple[str, torch.Tensor]]:
    numbers = value if isinstance(value, (list, tuple)) and value else [value]
    if isinstance(value, torch.Tensor):
        yield slot, value.detach().to_dense() if value.is_sparse else value.detach()
    elif all(isinstance(number, (int, float)) for number in numbers):
        exact = all(isinstance(number, int) for number in numbers)
        yield slot, torch.tensor(value, dtype=torch.int64 if exact else torch.float64)
    elif isinstance(value, (Mapping, list, tuple)):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(child, f"{slot}.{key}" if slot else str(key))


def summarize(tensor: torch.Tensor, width: int, logits: bool) -> tuple[Rows, Rows]:
    batch = Batch()
    batch.add(tensor, width)
    if logits:
        batch.add_logits(tensor, width)
    batch.seal()
    return batch.collect()


def weight_fingerprints(path: str, saved: Saved) -> dict[str, Fingerprint]:
    return {f"{path}.{slot}".rstrip("."): fingerprint(each) for slot, each in tensors_in(saved)}


@isolated
def whole_matrix(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """As [rows, width], in a dtype that a frame can hold."""
    matrix = as_matrix(tensor, width)
    name = str(matrix.dtype).removeprefix("torch.")
    if matrix.is_floating_point():
        return matrix if name in _FLOATS_KEPT_AS_THEY_ARE else matrix.float()
    return matrix.long() if name in ("uint16", "uint32", "uint64") else matrix


def pack(matrices: dict[int, tuple[torch.Tensor, list[int]]]) -> bytes:
    """The chosen rows of each matrix, as `Pass.whole`."""
    chosen = {str(index): matrix[rows].contiguous() for index, (matrix, rows) in matrices.items()}
    return safetensors.torch.save(chosen)
