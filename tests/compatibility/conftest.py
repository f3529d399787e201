from tests.server.conftest import api, database_url, postgres, sqlite_api  # noqa: F401
