"""How much error one step of healthy arithmetic can add."""

from collections.abc import Mapping
from functools import lru_cache

from layerdiff_core.records import ContextValue

FLOAT32_EPSILON = 2.0**-23

# The largest relative error of one rounding. float32's is instead what a long sum gathers when
# its order changes, and float64 can do no better, because sketches are float32.
_STEPS = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float8_e5m2": 2.0**-3, "float8": 2.0**-4}
FLOAT32_STEP = 2.0**-18
_INT8_STEP = 2.0**-7


@lru_cache(maxsize=64)
def rounding_step(dtype: str) -> float:
    if dtype in ("int8", "uint8"):
        return _INT8_STEP
    return next((step for name, step in _STEPS.items() if dtype.startswith(name)), FLOAT32_STEP)


def least_step(environment: Mapping[str, ContextValue]) -> float:
    """TF32 multiplies float32 numbers with float16's precision."""
    on_gpu = not str(environment.get("device", "cpu")).lower().startswith("cpu")
    tf32 = any(
        "tf32" in key and value in (True, "tf32")
        for key, value in environment.items()
        if "matmul" in key
    )
    return _STEPS["float16"] if on_gpu and tf32 else FLOAT32_STEP
