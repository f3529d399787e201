"""What the store relies on in each database."""

from sqlalchemy import select, update

from layerdiff_server.services import Services
from layerdiff_server.store.db import database, schema
from layerdiff_server.store.store import Store
from tests.server.harness import Api


def test_a_lock_that_is_held_too_long_in_postgres_gives_503(postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0.1)
    with Api(Services(Store.open(tmp_path, postgres.new_url()))) as api:
        api.record("held")
        with api.store.db.write() as connection:
            connection.execute(update(schema.runs).values(model="locked"))
            api.refused(503, "PATCH", "runs/held", {"tags": ["a"]})
        assert api.ok("PATCH", "runs/held", {"tags": ["a"]})["tags"] == ["a"]


def test_a_list_may_be_longer_than_a_statement_has_parameters(api):
    api.record("wanted")
    api.record("other")
    names = [*map(str, range(260_000)), "wanted"]  # Debian's SQLite allows 250,000
    query = select(schema.runs.c.name).where(api.store.db.among(schema.runs.c.name, names))
    with api.store.db.read() as connection:
        assert connection.scalars(query).all() == ["wanted"]
