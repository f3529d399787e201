import pytest

from tests.support.recorded import reset_agent


@pytest.fixture(autouse=True)
def fresh_agent():
    reset_agent()
    yield
    reset_agent()
