"""A one-line description of a tensor, for print statements and logs."""

import reprlib

import torch

from layerdiff_core.errors import first_line
from layerdiff_core.interrupts import pass_on_interrupt

_SAMPLE = 5
_CHUNK = 1 << 22  # elements widened to float64 at a time


def get_tensor_info(value: object) -> str:
    """Describe a tensor's shape, dtype, device, stride, range, mean and first values.

    Min, max and mean cover the finite values; NaN and Inf are counted beside them. Anything that
    is not a tensor is described by its type and a shortened repr. It waits for the device.
    """
    if not isinstance(value, torch.Tensor):
        short = reprlib.Repr()
        short.maxstring = short.maxother = 200
        return f"type={type(value)} value={short.repr(value)}"
    strided = value.layout == torch.strided and not value.is_nested
    fields: dict[str, object] = {
        "type": type(value),
        "shape": "nested" if value.is_nested else value.shape,
        "dtype": value.dtype,
        "device": value.device,
        "stride": value.stride() if strided else None,
        "requires_grad": value.requires_grad,
    }
    if not strided:
        fields["layout"] = value.layout
    try:
        fields |= _statistics(_stored_values(value.detach()))
    except (RuntimeError, TypeError) as error:  # meta, fake and packed tensors have none to read
        pass_on_interrupt(error)
        reason = first_line(error)[:100]
        fields |= {"min": None, "max": None, "mean": None, "values": f"unreadable ({reason})"}
    return " ".join(f"{key}={field}" for key, field in fields.items())


def _stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Flat. A sparse tensor gives its explicit entries, and a complex one its magnitudes."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_nested or tensor.layout != torch.strided:
        tensor = tensor.values()
    return (tensor.abs() if tensor.is_complex() else tensor).reshape(-1)


def _statistics(flat: torch.Tensor) -> dict[str, object]:
    extremes: list[float] = []
    total, finite, nan = 0.0, 0, 0
    for chunk in flat.split(_CHUNK):
        values = chunk.cpu().double()  # some devices have no float64
        nan += int(values.isnan().sum())
        values = values[values.isfinite()]
        if len(values):
            extremes += [float(values.min()), float(values.max())]
            total += float(values.sum())
            finite += len(values)
    spell = _rounded if flat.is_floating_point() else int
    fields: dict[str, object] = {
        "min": spell(min(extremes)) if finite else None,
        "max": spell(max(extremes)) if finite else None,
        "mean": _rounded(total / finite) if finite else None,
    }
    if finite < len(flat):
        fields |= {"nan": nan, "inf": len(flat) - finite - nan}
    sample = [str(spell(number)) for number in flat[:_SAMPLE].tolist()]
    fields["values"] = f"[{', '.join(sample + ['...'] * (len(flat) > _SAMPLE))}]"
    return fields


def _rounded(number: float) -> float:
    return float(f"{number:.7g}")
