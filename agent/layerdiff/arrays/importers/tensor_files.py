"""Reading and summarizing .pt files. Only this part of an import needs torch."""

import pickle
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from layerdiff.arrays.importers.dump import DumpError, Saved, damaged
from layerdiff.kernels import Batch, UnreadableTensor, fingerprint
from layerdiff.kernels.tensors import isolated, plain
from layerdiff.nested import named_leaves
from layerdiff_core.errors import first_line
from layerdiff_core.events import Fingerprint
from layerdiff_core.rows import Rows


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
        cause = first_line(error).partition(". ")[0][:200] or type(error).__name__
        raise damaged(saved.path, f"it is not a readable .pt file ({cause})") from None
    if isinstance(content, dict) and content.keys() == {"value", "meta"}:
        return content["value"]
    return content


@isolated
def tensors_in(saved: Saved) -> list[tuple[str, torch.Tensor]]:
    """Each tensor of the file with its path in it. Numbers count as tensors, and text does not."""
    try:
        leaves = named_leaves(load(saved), _is_leaf)
        return [(slot[1:], plain(_as_tensor(leaf))) for slot, leaf in leaves]
    except (UnreadableTensor, RecursionError, OverflowError, RuntimeError, ValueError) as error:
        raise DumpError(
            f"Cannot import {str(saved.path)!r}: {str(error)[:200].rstrip('.')}. Nothing was "
            "imported. Dump it again as a dense tensor, or move it out of the folder."
        ) from None


def arrays_in(saved: Saved) -> Iterator[tuple[str, NDArray[Any], str]]:
    """Each tensor that is not empty, with its path and dtype. bfloat16 and float8 are widened."""
    for slot, tensor in tensors_in(saved):
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.numel():
            wide = tensor.float() if dtype.startswith(("bfloat16", "float8")) else tensor
            yield slot, wide.numpy(), dtype


def _numbers(value: object) -> Sequence[object]:
    return value if isinstance(value, (list, tuple)) and value else [value]


def _is_leaf(value: object) -> bool:
    return isinstance(value, torch.Tensor) or all(
        isinstance(number, (int, float)) for number in _numbers(value)
    )


def _as_tensor(value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense() if value.is_sparse else value.detach()
    exact = all(isinstance(number, int) for number in _numbers(value))
    return torch.tensor(value, dtype=torch.int64 if exact else torch.float64)


def summarize(matrix: NDArray[Any], logits: bool) -> tuple[Rows, Rows]:
    """Summarize with the agent's kernels, which are faster than numpy."""
    batch, tensor = Batch(), torch.from_numpy(matrix)
    batch.add(tensor, matrix.shape[1])
    if logits:
        batch.add_logits(tensor, matrix.shape[1])
    batch.seal()
    return batch.collect()


def weight_fingerprints(path: str, saved: Saved) -> dict[str, Fingerprint]:
    return {f"{path}.{slot}".rstrip("."): fingerprint(each) for slot, each in tensors_in(saved)}
