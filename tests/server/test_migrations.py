import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, func, inspect, select

from layerdiff_core.errors import LayerdiffError
from layerdiff_server.store.db import migrate, schema
from layerdiff_server.store.store import Store
from tests.server.harness import ADMIN_TOKEN, check


def row_counts(database):
    with database.read() as connection:
        found = MetaData()
        found.reflect(connection)
        return {
            name: connection.scalar(select(func.count()).select_from(table))
            for name, table in found.tables.items()
            if name != "alembic_version"
        }


def fill(api):
    """Put a row in every table."""
    api.record("base", tags=("tag",))
    api.record("bad", fault="layers.2", events=[check("mlp")])
    api.ok("PUT", "baseline", {"run": "base"})
    api.new_token("read")
    api.stranger().get(f"/?token={ADMIN_TOKEN}")
    api.catch_up()
    report = api.ok("GET", "compare", candidate="bad")
    api.ok("POST", "reports", {"kind": "check", "report": report})
    with api.store.db.write() as connection:
        run_pk = connection.scalar(select(func.max(schema.runs.c.pk)))
        connection.execute(schema.announcements.insert().values(run_pk=run_pk, attempts=1))
        connection.execute(schema.loose_objects.insert().values(object_key="key", due_at=0))
        finding = {"digest": "d", "found_at": 0, "finding": "{}"}
        connection.execute(schema.audit_findings.insert().values(run_pk=run_pk, **finding))
        span = {"start": 0, "stop": 1, "claimed_at": 0}
        connection.execute(schema.audit_slices.insert().values(run_pk=run_pk, **span))
        result = {"start": 0, "verdict": "within_noise", "result": "{}"}
        connection.execute(schema.slice_results.insert().values(run_pk=run_pk, **result))
    assert all(row_counts(api.store.db).values())


def test_the_migrations_build_the_schema_that_the_code_uses(api):
    with api.store.db.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        for table in schema.metadata.tables.values():
            built = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert built == table.primary_key.columns.keys()


@pytest.mark.parametrize("revision", migrate.revisions())
def test_each_migration_goes_down_and_up_with_data(api, revision):
    fill(api)
    database, before = api.store.db, row_counts(api.store.db)
    earlier = ["base", *migrate.revisions()][migrate.revisions().index(revision)]
    migrate.run_alembic(database, "downgrade", earlier)
    surviving = row_counts(database)
    assert (surviving == {}) == (earlier == "base")
    migrate.upgrade(database)

    after = row_counts(database)
    kept = {*surviving, "arrivals"} if surviving else ()  # which is filled from the frames
    assert after == {name: before[name] if name in kept else 0 for name in before}
    api.record("later")
    api.ok("DELETE", "runs/later")  # foreign keys must be back on for this to take its frames
    assert row_counts(database)["frames"] == after["frames"]


@pytest.mark.slow
def test_processes_that_start_together_migrate_once(database_url, tmp_path):
    script = (
        "import sys, pathlib, alembic.command; from layerdiff_server.store.store import Store; "
        "print(flush=True); input(); Store.open(pathlib.Path(sys.argv[1]), sys.argv[2]).check()"
    )
    command = [sys.executable, "-c", script, tmp_path, database_url]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    starters = [subprocess.Popen(command, **pipes) for _ in range(3)]
    for starter in starters:
        starter.stdout.readline()
    for starter in starters:
        starter.stdin.write(b"\n")
        starter.stdin.flush()
    assert [(starter.communicate()[1], starter.returncode) for starter in starters] == [
        (b"", 0)
    ] * 3


def test_a_store_from_a_later_version_is_left_alone(api, database_url):
    with api.store.db.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(LayerdiffError, match="Upgrade layerdiff"):
        Store.open(api.store.directory, database_url)


@pytest.mark.parametrize("url", ["mysql://user:hunter2@127.0.0.1/db", "hunter2", "sqlite://"])
def test_a_bad_database_url_is_explained_and_not_repeated(tmp_path, url):
    with pytest.raises(LayerdiffError, match="LAYERDIFF_DATABASE_URL") as raised:
        Store.open(tmp_path, url)
    assert "hunter2" not in str(raised.value)
