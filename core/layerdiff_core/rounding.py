"""The rounding of each number format. Comparisons and in-process checks both start from it."""

from functools import lru_cache

# Bits after the binary point, by the start of torch's name for the format.
_FRACTION_BITS = {
    "bfloat16": 7,
    "float16": 10,
    "float32": 23,
    "float64": 52,
    "float8_e5m2": 2,
    "float8": 3,
    "complex32": 10,
    "complex128": 52,
    "int8": 6,  # quantized activations, whose typical value is well below the largest
    "uint8": 6,
}


@lru_cache(maxsize=64)
def unit_roundoff(dtype: str) -> float:
    """The largest relative error of one rounding. An unknown format counts as float32."""
    name = dtype.removeprefix("torch.")
    bits = next((b for start, b in _FRACTION_BITS.items() if name.startswith(start)), 23)
    return 2.0 ** -(bits + 1)


TF32_ROUNDOFF = unit_roundoff("float16")  # TF32 multiplies with float16's precision
