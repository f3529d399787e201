"""Tensors of every dtype, layout and kind of value."""

import numpy as np
import torch
from hypothesis import strategies as st

from layerdiff.kernels.tensors import DTYPE_CODES

DTYPES = [*DTYPE_CODES, *[torch.float32, torch.bfloat16, torch.float16] * 3, torch.complex64]
# Around the vector sizes, the bucket count and the native kernel's block.
WIDTHS = st.integers(1, 70) | st.sampled_from([124, 576, 1023, 1536, 1984, 1985, 4001])
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, -65504.0, 2.0**50, -(2.0**50), 2.0**49, -3e38]
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "rows swapped": lambda x: x.transpose(0, 1),
    "every other column": lambda x: torch.stack([x, x], -1)[..., 1],
    "slice of wider rows": lambda x: torch.cat([x, x], -1)[..., 1 : x.shape[-1] + 1],
    "expanded rows": lambda x: x[:1].expand(x.shape),
    "expanded columns": lambda x: x[..., :1].expand(x.shape),
}


def fill(random, kind, shape, dtype):
    if kind == "any bits" and dtype is not torch.bool:
        octets = random.integers(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(octets).view(dtype)
    values = random.normal(size=shape) * {"tiny": 1e-30, "huge": 1e14}.get(kind, 5)
    if kind == "ties":
        values = values.round()
    if kind == "specials" and (dtype.is_floating_point or dtype.is_complex):
        chosen = random.random(shape) < random.choice([0.002, 0.3, 1])
        values[chosen] = random.choice(random.choice(SPECIALS, 3), chosen.sum())
    tensor = torch.from_numpy(values)
    if dtype.is_complex:
        return torch.complex(tensor, tensor.flip(-1)).to(dtype)
    return (tensor if dtype.is_floating_point else tensor.long()).to(dtype)


@st.composite
def tensors(draw, dtypes=DTYPES):
    """A tensor and the width of its rows."""
    dtype = draw(st.sampled_from(dtypes))
    shape = (draw(st.integers(1, 2)), draw(st.integers(1, 3)), draw(WIDTHS))
    kind = draw(st.sampled_from(["usual", "tiny", "huge", "ties", "specials", "any bits"]))
    tensor = fill(np.random.default_rng(draw(st.integers(0, 999))), kind, shape, dtype)
    tensor = LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))](tensor)
    width = tensor.shape[-1] * (2 if dtype.is_complex else 1)
    return tensor, width * draw(st.sampled_from([1, tensor.shape[1]]))
