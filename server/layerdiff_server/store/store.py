"""A store: its folder, its database and, if there is one, its bucket."""

import os
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, select

from layerdiff_core import settings
from layerdiff_server.errors import UnavailableError
from layerdiff_server.store import migrate, schema
from layerdiff_server.store.database import Database
from layerdiff_server.store.objects import Bucket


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
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if database_url is None and not file.exists():
                # Token ids spell out prompts, so the file is its owner's alone.
                os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            raise UnavailableError(
                f"The store at {directory} cannot be used: {error.strerror}. "
                "Set LAYERDIFF_DIR to a folder that you can write to."
            ) from None
        database = Database(database_url or URL.create("sqlite", database=str(file)))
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
