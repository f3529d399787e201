"""The number formats that a quantization library declares for a module.

They are read from stored attributes, so no library is imported and none of its code runs.
"""

from typing import Any, NamedTuple

from torch.nn import Module

from layerdiff.capture.model.inspection import attributes_of, peek
from layerdiff_core.events import InputRounding
from layerdiff_core.numerics.rounding import float_rounding_error

WHOLE = 0  # as a block's size: all rows, or all columns


class NumberFormat(NamedTuple):
    bits: int
    is_float: bool = False
    block: tuple[int, int] = (1, WHOLE)  # the rows and columns that share a scale
    is_symmetric: bool = True
    is_static: bool = False  # an activation's scale was calibrated, and is not computed anew
    is_e5m2: bool = False

    @property
    def float_error(self) -> float:
        return float_rounding_error(self.bits) * (1 + self.is_e5m2)

    def named(self, row: str) -> str:
        """`row` is what a row is called: a channel or a token."""
        rows, columns = self.block
        scope = f"in blocks of {rows}×{columns}" if rows > 1 else f"in groups of {columns}"
        if columns == WHOLE:
            scope = "per tensor" if rows == WHOLE else f"per {row}"
        return (
            f"{'static ' * self.is_static}{'float' if self.is_float else 'int'}{self.bits} {scope}"
        )

    def as_rounding(self) -> InputRounding:
        group: Any = self.block[1] or ("tensor" if self.block[0] == WHOLE else "row")
        return InputRounding(bits=self.bits, is_float=self.is_float, group=group, is_in_format=True)


class Scheme(NamedTuple):
    library: str
    weights: NumberFormat
    inputs: NumberFormat | None = None

    def __str__(self) -> str:
        inputs = f", activations {self.inputs.named('token')}" if self.inputs else ""
        return f"{self.library} weights {self.weights.named('channel')}{inputs}".strip()


def declared_scheme(module: Module) -> Scheme | None:
    found = _compressed_tensors(module) or _quanto(module) or _torchao(peek(module, "weight"))
    formats = (found.weights, found.inputs or found.weights) if found else ()
    return found if all(2 <= each.bits <= 16 for each in formats) else None


def _compressed_tensors(module: Module) -> Scheme | None:
    def number_format(arguments: Any, is_input: bool) -> NumberFormat | None:
        given = attributes_of(arguments)
        kind, strategy = (peek(given.get(k), "_value_", given.get(k)) for k in ("type", "strategy"))
        if kind not in ("int", "float") or type(given.get("num_bits")) is not int:
            return None
        block = (
            (WHOLE, WHOLE) if strategy == "tensor" else (1, max(given.get("group_size") or 0, 0))
        )
        if strategy == "block" and len(sizes := list(given.get("block_structure") or ())) == 2:
            block = sizes[0], sizes[1]
        is_symmetric, is_static = (
            given.get("symmetric", True),
            is_input and not given.get("dynamic"),
        )
        return NumberFormat(given["num_bits"], kind == "float", block, is_symmetric, is_static)

    scheme = attributes_of(peek(module, "quantization_scheme"))
    if (weights := number_format(scheme.get("weights"), False)) is None:
        return None
    return Scheme(
        "compressed-tensors", weights, number_format(scheme.get("input_activations"), True)
    )


def _quanto(module: Module) -> Scheme | None:
    def number_format(qtype: Any, **more: Any) -> NumberFormat | None:
        given = attributes_of(qtype)
        if type(given.get("bits")) is not int:
            return None
        is_float, is_e5m2 = bool(given.get("is_floating_point")), "e5m2" in str(given.get("dtype"))
        return NumberFormat(given["bits"], is_float, is_e5m2=is_e5m2, **more)

    block = 1, peek(module, "weight_group_size") or WHOLE
    if (weights := number_format(peek(module, "weight_qtype"), block=block)) is None:
        return None
    inputs = number_format(peek(module, "activation_qtype"), block=(WHOLE, WHOLE), is_static=True)
    return Scheme("quanto", weights._replace(is_symmetric=weights.bits >= 8), inputs)


def _torchao(weight: Any) -> Scheme | None:
    """For its tensors that hold one code in each byte. Packed ones are known by their values."""
    given = attributes_of(weight) if type(weight).__module__.startswith("torchao") else {}
    codes, sizes = given.get("qdata"), given.get("block_size")
    if codes is None or sizes is None or len(sizes) < 2 or codes.shape != weight.shape:
        return None
    dtype = str(given.get("target_dtype") or codes.dtype)
    is_float = "float8" in dtype
    if not (is_float or dtype[-1].isdigit()) or dtype.endswith(("16", "32")):
        return None
    rows, columns = (
        WHOLE if n >= m else n for n, m in zip(sizes[-2:], codes.shape[-2:], strict=True)
    )
    bits = 8 if is_float else int(dtype[-1]) - bool(given.get("reduce_range"))
    weights = NumberFormat(bits, is_float, (rows, columns), is_e5m2="e5m2" in dtype)
    settings = given.get("act_quant_kwargs") or given.get("activation_quantization")
    if settings is None:
        return Scheme("torchao", weights)
    options = attributes_of(settings)
    is_per_tensor = type(options.get("granularity")).__name__ == "PerTensor"
    inputs = NumberFormat(
        8 - bool(options.get("reduce_range")),
        "float8_dtype" in options,
        (WHOLE if is_per_tensor else 1, WHOLE),
        is_static=given.get("act_quant_scale") is not None,
    )
    return Scheme("torchao", weights, inputs)
