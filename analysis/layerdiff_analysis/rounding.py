"""How much error one healthy operation can add to a row."""

from collections.abc import Mapping

from layerdiff_core.numerics.rounding import FLOAT32_ROUNDOFF, TF32_ROUNDOFF, unit_roundoff
from layerdiff_core.records import ContextValue

FLOAT32_EPSILON = 2 * unit_roundoff("float32")


def row_roundoff(dtype: str) -> float:
    return max(unit_roundoff(dtype), FLOAT32_ROUNDOFF)


def least_roundoff(environment: Mapping[str, ContextValue]) -> float:
    """The finest rounding that a run can have, which is TF32's where a GPU may use it."""
    on_gpu = not str(environment.get("device", "cpu")).lower().startswith("cpu")
    tf32 = any(
        "tf32" in key and value in (True, "tf32")
        for key, value in environment.items()
        if "matmul" in key
    )
    return TF32_ROUNDOFF if on_gpu and tf32 else FLOAT32_ROUNDOFF
