"""How much error rounding explains in one call."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from layerdiff_core.numerics.rounding import ACCUMULATION_STEPS, TF32_ROUNDOFF, unit_roundoff

WIDENED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

TF32_EPS = 2 * TF32_ROUNDOFF


@dataclass(frozen=True)
class Precision:
    coarsest: torch.dtype  # among the call's tensors, or autocast's
    wide: torch.dtype
    mode_eps: float  # of autocast or TF32, which round whatever the tensors' dtypes are
    steps: float  # how many of the coarsest dtype's steps a row may be off by
    fixed: float | None = None  # in place of that

    @classmethod
    def of(cls, tensors: Iterable[Tensor], steps: float) -> "Precision":
        dtypes, devices = set(), set()
        for tensor in tensors:
            dtypes.add(tensor.dtype)
            devices.add(tensor.device.type)
        modes = [torch.get_autocast_dtype(d) for d in devices if _autocasts(d)]
        coarsest = max([*dtypes.intersection(WIDENED), *modes], key=_eps, default=torch.float32)
        mode_eps = max(map(_eps, modes), default=0.0)
        if "cuda" in devices and _tf32_allowed():
            mode_eps = max(mode_eps, TF32_EPS)
        single = coarsest.itemsize == 2 or "mps" in devices  # MPS has no float64
        return cls(coarsest, torch.float32 if single else torch.float64, mode_eps, steps)

    def rounding(self, dtype: torch.dtype) -> float:
        """The relative size of the noise that stands for rounding an input of this dtype."""
        return max(_eps(dtype) * (0.5 if dtype.itemsize == 2 else 2), self.mode_eps / 2)

    def tolerance(self, dtype: torch.dtype) -> float:
        """The relative error allowed in a row of a well-conditioned result of this dtype."""
        if not dtype.is_floating_point and not dtype.is_complex:
            return 0.0
        if self.fixed is not None:
            return self.fixed
        return self.steps * max(_step(dtype), _step(self.coarsest), self.mode_eps)


def _eps(dtype: torch.dtype) -> float:
    return 2 * unit_roundoff(str(dtype))


def _step(dtype: torch.dtype) -> float:
    return _eps(dtype) * (ACCUMULATION_STEPS if dtype.itemsize >= 4 else 1)


def _autocasts(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _tf32_allowed() -> bool:
    matmul = torch.backends.cuda.matmul
    setting = getattr(matmul, "fp32_precision", None)  # reading allow_tf32 raises once this is set
    return bool(matmul.allow_tf32) if setting is None else setting == "tf32"
