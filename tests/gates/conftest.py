from uuid import uuid4

import pytest

from layerdiff.recorder.private_run import private_run
from tests.client.conftest import layerdiff  # noqa: F401
from tests.isolation.conftest import fresh_agent  # noqa: F401


@pytest.fixture
def record():
    """Into the local store, where commands find it."""

    def run(name, model, work):
        with private_run(model, {"LAYERDIFF_RUN": name, "LAYERDIFF_LAUNCH_ID": uuid4().hex}):
            return work(model)

    return run
