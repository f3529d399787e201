"""Outside programs that some tests need."""

import os

import pytest


def missing(what, how_to_get):
    """Skip for a user, fail in CI, where everything is installed."""
    message = f"{what} is not available. {how_to_get}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)
