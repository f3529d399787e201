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


def level_step(bits: int) -> float:
    """The step between a signed integer format's levels, over the largest value that it holds."""
    return 1 / (2.0 ** (bits - 1) - 1)


def float_rounding_error(bits: int) -> float:
    """The RMS relative error of the usual float format of that size: E4M3, E2M3 or E2M1."""
    return 0.42 * 2.0 ** -(4 if bits > 4 else 2)


# Half precision accumulates in float32, so its kernels round about once. float32 and float64
# accumulate in their own precision, over thousands of terms, so their error is larger.
# A comparison expects this error of a float32 sum whose order changed. Sketches are float32, so
# it holds for float64 too.
FLOAT32_ROUNDOFF = 64 * unit_roundoff("float32")
# An in-process check allows such a sum this many of its dtype's steps.
ACCUMULATION_STEPS = 128
