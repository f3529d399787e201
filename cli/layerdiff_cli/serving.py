"""What the server's verbs share."""

import argparse
import ctypes
import gc
import logging
import platform
import signal
import threading
from functools import partial
from importlib import import_module

from layerdiff_cli.common import argument
from layerdiff_core.config.typed_text import parse_age, parse_size
from layerdiff_core.models.api import Retention

DEFAULT_PORT = 8470
_LARGEST_SIZE = 1 << 52  # within what the API takes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def add_retention(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-age",
        type=argument(partial(parse_age, months_are_usual=True)),
        metavar="AGE",
        help="delete runs that have been silent for longer: 12h, 30d",
    )
    parser.add_argument(
        "--max-size",
        type=argument(lambda text: min(parse_size(text), _LARGEST_SIZE)),
        metavar="SIZE",
        help="delete the oldest runs until the rest fit: 50GB",
    )


def retention(args: argparse.Namespace) -> Retention | None:
    if args.max_age is None and args.max_size is None:
        return None
    return Retention(max_age_seconds=args.max_age, max_bytes=args.max_size)


def log_to_stderr(*, requests: bool = False) -> None:
    # Leave the root logger alone: httpx would log the webhook's address, which is often a secret.
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, level in (("layerdiff", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    logging.getLogger("layerdiff.access").disabled = not requests


def stop_on_sigterm() -> None:
    """Take SIGTERM like Ctrl-C, so that leases are handed back and the exit code is 0."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def prepare_to_compare() -> None:
    """Import the analysis now, and freeze the heap so that each collection skips those modules."""
    import_module("layerdiff_analysis.comparison")
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        # By default glibc keeps freed blocks of up to 32 MB, such as frames, for each thread.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)
