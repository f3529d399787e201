"""Connections and transactions, with the differences between SQLite and Postgres kept here."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlalchemy import (
    URL,
    Column,
    ColumnElement,
    Connection,
    Double,
    Engine,
    Integer,
    LargeBinary,
    Table,
    Text,
    any_,
    cast,
    create_engine,
    event,
    exc,
    func,
    literal,
    literal_column,
    make_url,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from layerdiff_core.format.buffers import Bytes, read_into_new
from layerdiff_server.errors import InvalidError, UnavailableError

_WAIT_SECONDS = 30  # for a lock or a connection; after that the caller gets 503
_URL_HELP = "Use postgresql://USER:PASSWORD@HOST/DATABASE or sqlite:////path/to/file.db."


class Database:
    def __init__(self, url: str | URL) -> None:
        self.url = _checked(url)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._engine = _sqlite_engine(self.url) if self.is_sqlite else _postgres_engine(self.url)
        # SQLite has one writer. Threads queue here, since its own busy handler polls with sleeps.
        self._write_lock = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A connection on which each statement sees the latest commit."""
        with self._reporting_outages(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that is on disk once the block has ended."""
        with self._reporting_outages(), self._turn_to_write(), self._engine.begin() as connection:
            if self.is_sqlite:
                # A deferred transaction would fail, not wait, if another process wrote first.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """An INSERT that has ON CONFLICT."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def among(self, text: ColumnElement[str], values: Sequence[str]) -> ColumnElement[bool]:
        """IN with one parameter for the whole list. Both databases limit a statement's number."""
        if self.is_sqlite:
            return text.in_(select(func.json_each(json.dumps(values)).table_valued("value")))
        return text == any_(literal(list(values), postgresql.ARRAY(Text)))

    def read_blob(
        self, column: Column[bytes], where: ColumnElement[bool], first: int | None = None
    ) -> Bytes | None:
        """One row's large value, or so many of its first bytes."""
        with self.read() as connection:
            driver: Any = connection.connection.driver_connection
            if not hasattr(driver, "blobopen"):  # Postgres, or Python 3.10
                value = func.substr(column, 1, first, type_=LargeBinary) if first else column
                return connection.scalar(select(value).where(where))
            # A query would load all of the value, and then copy it. The transaction keeps the
            # row's id from passing to another row.
            connection.exec_driver_sql("BEGIN")
            query = select(literal_column("rowid", Integer)).select_from(column.table)
            rowid = connection.scalar(query.where(where, func.length(column) > 0))
            if rowid is None:
                return None
            with driver.blobopen(column.table.name, column.name, rowid, readonly=True) as blob:
                return read_into_new(blob.read, min(first or len(blob), len(blob)))

    def now(self) -> ColumnElement[float]:
        """The time on the one clock that all servers and workers share."""
        if self.is_sqlite:
            return literal(time.time(), Double)
        return cast(func.extract("epoch", func.statement_timestamp()), Double)

    def release_space(self) -> None:
        """Shrink SQLite's file after a deletion. Postgres vacuums by itself."""
        if self.is_sqlite:
            with self._turn_to_write(), self.read() as connection:
                # Only a script runs this pragma to its end: it frees one page at each step.
                driver: Any = connection.connection.driver_connection
                driver.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _turn_to_write(self) -> Iterator[None]:
        if self.is_sqlite and not self._write_lock.acquire(timeout=_WAIT_SECONDS):
            raise UnavailableError(
                f"The database has been locked for {_WAIT_SECONDS} s. Try again."
            )
        try:
            yield
        finally:
            if self.is_sqlite:
                self._write_lock.release()

    @contextmanager
    def _reporting_outages(self) -> Iterator[None]:
        try:
            yield
        except (exc.IntegrityError, exc.DataError, exc.ProgrammingError):
            raise
        except (exc.DBAPIError, exc.TimeoutError, sqlite3.OperationalError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise UnavailableError(
                f"The database cannot be used: {cause}. Check that it is up and has disk space."
            ) from error


def storable(text: str, limit: int = 2_000) -> str:
    """Free text as both databases accept it: no NUL, no lone surrogate, and bounded."""
    return text[:limit].replace("\0", "\ufffd").encode(errors="replace").decode()


def _checked(text: str | URL) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise InvalidError(f"LAYERDIFF_DATABASE_URL is not a database URL. {_URL_HELP}") from None
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite" or url.database in (None, "", ":memory:"):
        raise InvalidError(
            f"LAYERDIFF_DATABASE_URL names neither Postgres nor a SQLite file. {_URL_HELP}"
        )
    return url.set(drivername="sqlite")


def _sqlite_engine(url: URL) -> Engine:
    # With no isolation level the driver starts no transaction of its own.
    arguments = {"timeout": _WAIT_SECONDS, "isolation_level": None, "check_same_thread": False}
    # A cached statement keeps its last parameters, so each connection would hold a whole frame.
    arguments["cached_statements"] = 0
    engine = create_engine(url, connect_args=arguments, pool_size=16, max_overflow=-1)
    event.listen(engine, "connect", _prepare_sqlite)
    return engine


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                # These take effect only on a new file. Large pages suit values of megabytes.
                connection.execute("PRAGMA page_size = 16384")
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # The switch to WAL does not wait for another process that is making it too.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    connection.execute("PRAGMA synchronous = FULL")  # an acknowledgement survives a power cut
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = FAST")  # some builds would rewrite each freed page
    connection.execute(f"PRAGMA journal_size_limit = {64 << 20}")


def _postgres_engine(url: URL) -> Engine:
    try:
        engine = create_engine(
            url,
            connect_args={} if "connect_timeout" in url.query else {"connect_timeout": 10},
            pool_pre_ping=True,
            pool_size=10,
            max_overflow=10,
            pool_timeout=_WAIT_SECONDS,
            hide_parameters=True,
        )
    except ImportError:
        raise UnavailableError(
            'Postgres needs its driver. Install it with `pip install "layerdiff[postgres]"`.'
        ) from None
    event.listen(engine, "connect", _prepare_postgres)
    return engine


def _prepare_postgres(connection: Any, _: object) -> None:
    # By default Postgres waits for a lock for ever.
    connection.execute(f"SET lock_timeout = {int(_WAIT_SECONDS * 1000)}")
    connection.commit()
