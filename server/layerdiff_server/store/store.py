"""A store: its folder, its database and, if there is one, its bucket."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, select

from layerdiff_core.config import settings
from layerdiff_core.private_files import make_folders, open_private
from layerdiff_server.errors import UnavailableError
from layerdiff_server.store.db import migrate, schema
from layerdiff_server.store.db.database import Database
from layerdiff_server.store.db.objects import Bucket


@dataclass(frozen=True)
class Store:
    directory: Path
    db: Database
    bucket: Bucket | None

    @classmethod
    def open(
        cls, directory: Path, database_url: str | None = None, s3_url: str | None = None
    ) -> "Store":
        """Create what is missing and migrate."""
        file = directory / "layerdiff.db"
        database = Database(database_url or URL.create("sqlite", database=str(file)))
        try:
            make_folders(directory)
            if database.is_sqlite and not (file := Path(database.url.database or "")).exists():
                with suppress(FileNotFoundError):  # the database reports a missing folder itself
                    open_private(file, "ab").close()  # SQLite gives its journals the same mode
        except OSError as error:
            raise UnavailableError(
                f"The store at {directory} cannot be used: {error.strerror}. "
                "Set LAYERDIFF_DIR to a folder that you can write to."
            ) from None
        migrate.upgrade(database)
        return cls(directory, database, Bucket(s3_url) if s3_url else None)

    @classmethod
    def from_environment(cls) -> "Store":
        return cls.open(
            settings.store_dir(),
            settings.text("LAYERDIFF_DATABASE_URL"),
            settings.text("LAYERDIFF_S3_URL"),
        )

    def check(self) -> None:
        """Raise `UnavailableError` unless every part answers."""
        with self.db.read() as connection:
            connection.execute(select(schema.runs.c.pk).limit(1))
        if self.bucket:
            self.bucket.check()

    def close(self) -> None:
        self.db.close()
