import pytest

from layerdiff_server.services import Services
from layerdiff_server.store.store import Store
from tests.server.harness import Api
from tests.support.postgres import postgres  # noqa: F401
from tests.support.seaweed import seaweed  # noqa: F401
from tests.support.servers import server  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_url()
    return f"sqlite:///{tmp_path}/test.db"


@pytest.fixture
def api(database_url, tmp_path):
    """The app in this process, on each database. Background work happens at `catch_up()`."""
    with Api(Services(Store.open(tmp_path / "store", database_url))) as client:
        yield client


@pytest.fixture
def sqlite_api(tmp_path):
    """The same, for what does not depend on the database."""
    with Api(Services(Store.open(tmp_path / "store"))) as client:
        yield client
