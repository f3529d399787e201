"""The gradient monitor: a summary of each parameter's gradient before each optimizer step."""

import base64
import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from layerdiff.capture.stream import writer
from layerdiff.debugger.choice import matches_any
from layerdiff.debugger.config import Config
from layerdiff.kernels import fingerprint
from layerdiff.kernels.tensors import isolated, plain
from layerdiff_core.events import GradientSummary
from layerdiff_core.notices import warning_of_errors

# Two runs' signs compare only while these stay as they are.
SIGN_SAMPLE = 4096
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CHUNK = 1 << 22


class GradientMonitor:
    """Counts each optimizer's own steps, so a loop needs no call to `step()`."""

    def __init__(self, config: Config, wanted: Callable[[int], bool], first_step: int) -> None:
        self._config, self._wanted = config, wanted
        self._prefixes: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._first_step = first_step
        self._handle = register_optimizer_step_pre_hook(self._before_step)

    def watch(self, model: nn.Module) -> None:
        # Parts of a pipeline have equal parameter names.
        self._prefixes.setdefault(model, f"{len(self._prefixes)}." if self._prefixes else "")

    def close(self) -> None:
        self._handle.remove()

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        step = self._steps[optimizer] = self._steps.get(optimizer, self._first_step - 1) + 1
        if not self._wanted(step):
            return
        owned = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for model, prefix in list(self._prefixes.items()):
            for name, parameter in model.named_parameters():
                # Megatron steps a float32 copy, and keeps the gradient on the original.
                gradient = getattr(parameter, "main_grad", None)
                if gradient is None and id(parameter) in owned:
                    gradient = parameter.grad
                chosen = not self._config.param_list or matches_any(self._config.param_list, name)
                if gradient is not None and gradient.numel() and chosen:
                    self._report(prefix + name, step, gradient)

    def _report(self, name: str, step: int, gradient: Tensor) -> None:
        # Training goes on whatever happens here.
        with warning_of_errors("gradient", f"The gradient of {name} is not recorded"):
            writer.emit(summarize_gradient(name, step, gradient, self._config.bounds))


@isolated
def summarize_gradient(
    name: str, step: int, gradient: Tensor, bounds: tuple[float, ...]
) -> GradientSummary:
    """Intervals are closed above, and NaN falls in none. This waits for the device."""
    flat = plain(gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1)
    summary = fingerprint(flat)
    at_most = torch.zeros(len(bounds) + 1, dtype=torch.int64, device=flat.device)
    for chunk in flat.split(_CHUNK):
        values = chunk if chunk.dtype == torch.float64 else chunk.float()
        at_most += torch.stack([(values <= bound).sum() for bound in (*bounds, math.inf)])
    places = torch.from_numpy(_sign_places(len(flat))).to(flat.device)
    positive = (flat[places] > 0).cpu().numpy()
    low, high = float(flat.min()), float(flat.max())
    shares = np.diff(at_most.cpu().numpy(), prepend=0) / len(flat)
    return GradientSummary(
        parameter=name,
        step=step,
        max=high,
        min=low,
        norm=abs(low) + abs(high) if summary.nonfinite else summary.norm,  # NaN or Inf
        hash=summary.hash,
        bounds=list(bounds),
        shares=shares.tolist(),
        signs=base64.b64encode(np.packbits(positive).tobytes()).decode(),
        sign_count=len(positive),
    )


def _sign_places(size: int) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
    """Scattered places. An even stride could match the row length and sample one column."""
    if size <= SIGN_SAMPLE:
        return np.arange(size, dtype=np.int64)
    scattered = (np.arange(SIGN_SAMPLE, dtype=np.uint64) * _GOLDEN) >> np.uint64(11)
    return (scattered / 2.0**53 * size).astype(np.int64)
