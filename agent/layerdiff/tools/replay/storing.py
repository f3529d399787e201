"""Puts runs that were recorded in a private folder into the user's store."""

from collections.abc import Iterable
from pathlib import Path

from layerdiff_analysis.read.source import HeldRun
from layerdiff_client.client import Client
from layerdiff_core.config import settings
from layerdiff_core.format import archive, spool
from layerdiff_core.models import api


def store_run(client: Client, run: HeldRun) -> str:
    """Store all of the run or none, and return its id."""
    data = archive.write_archive(run.info, map(run.read_frame, run.frame_keys()))
    return client.rest.call(api.Run, "POST", "/import", b"".join(data)).id


def store_frames(client: Client, frames: Iterable[Path]) -> None:
    """The local store takes them from its spool. Only the client can apply a privacy key."""
    for path in frames:
        if client.rest.server or settings.given("PRIVACY_KEY"):
            client.rest.send_frame(path.read_bytes())
        else:
            stream, _, seq = path.stem.partition("-")
            target = spool.frame_path(settings.store_dir(), path.parent.name, stream, int(seq))
            spool.write_atomically(target, path.read_bytes())
