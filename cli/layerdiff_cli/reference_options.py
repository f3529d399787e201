"""The flags of the reference model, which `replay`, `audit` and `check` share."""

import argparse
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from layerdiff_cli import common
from layerdiff_core.config.typed_text import parse_size

if TYPE_CHECKING:
    from layerdiff.tools.replay.reference import Options


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-memory",
        type=common.above_zero(parse_size),
        metavar="SIZE",
        help="the most that the reference adds, such as 8GB (default: half of what is free)",
    )
    parser.add_argument(
        "--dtype",
        default="float32",
        choices=["float32", "float64", "bfloat16", "float16"],
        help="of the reference (default: float32)",
    )
    parser.add_argument("--device", default="cpu", help="of the reference (default: cpu)")
    parser.add_argument("--attention", help="Hugging Face's attn_implementation, such as eager")
    parser.add_argument("--root", metavar="CLASS", help="which model, if several were recorded")


def read(args: argparse.Namespace) -> "Options":
    from layerdiff.tools.replay.reference import Options

    return Options(args.dtype, args.device, args.attention, args.max_memory)


@contextmanager
def loading_libraries() -> Iterator[None]:
    """torch and transformers make a million objects that live until the exit. Searching those for
    garbage would take seconds, during the imports and again at the exit."""
    gc.collect()  # or the garbage so far would be frozen too
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
