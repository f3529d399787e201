"""Changing one of torch's global settings for a block."""

import contextlib


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)
