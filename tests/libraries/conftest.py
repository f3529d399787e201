import pytest

from layerdiff_client import Client
from tests.client.conftest import layerdiff  # noqa: F401
from tests.gates.conftest import record  # noqa: F401
from tests.isolation.conftest import fresh_agent  # noqa: F401


@pytest.fixture
def compare():
    def run(baseline="a", candidate="b", **options):
        with Client() as client:
            return client.compare(baseline, candidate, **options)

    return run
