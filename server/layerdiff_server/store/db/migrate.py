"""Bringing the schema up to date, safely when several processes start at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, func, inspect, select

from layerdiff_server.errors import UnavailableError
from layerdiff_server.store.db.database import Database

_POSTGRES_LOCK = int.from_bytes(b"layerdif", "big")


def migrations_dir() -> Path:
    """Inside the package in a wheel; at the top of the repository in an editable install."""
    package = Path(__file__).resolve().parents[2]
    packaged = package / "migrations"
    return packaged if (packaged / "env.py").exists() else package.parents[1] / "migrations"


def revisions() -> list[str]:
    """Oldest first. Read from file names, so that a current store never imports Alembic."""
    return sorted(path.name[:4] for path in (migrations_dir() / "versions").glob("[0-9]*.py"))


def current_revision(database: Database) -> str | None:
    with database.read() as connection:
        if not inspect(connection).has_table("alembic_version"):
            return None
        found = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    return None if found is None else str(found)


def upgrade(database: Database, revision: str | None = None) -> None:
    known, current = revisions(), current_revision(database)
    if current is not None and current not in known:
        raise UnavailableError(
            f"The database has schema {current}, and this layerdiff knows up to {known[-1]}. "
            "Upgrade layerdiff here."
        )
    if current != (revision or known[-1]):
        run_alembic(database, "upgrade", revision or known[-1])


def run_alembic(database: Database, direction: str, revision: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(migrations_dir()).replace("%", "%%"))
    with _exclusive(database) as connection:
        config.attributes["connection"] = connection
        getattr(command, direction)(config, revision)


@contextmanager
def _exclusive(database: Database) -> Iterator[Connection]:
    """One transaction for the whole migration, which other starters wait for."""
    with database.read() as connection:
        if database.is_sqlite:
            # Alembic alters a table by rewriting it, which would cascade to its children.
            connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("SET lock_timeout = 0")  # a migration may take long
            connection.execute(select(func.pg_advisory_xact_lock(_POSTGRES_LOCK)))
        try:
            yield connection
            connection.commit()
        finally:
            connection.invalidate()  # it must not return to the pool with foreign keys off
