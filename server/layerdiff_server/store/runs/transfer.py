"""A run out to one file, and in again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from layerdiff_core.errors import FrameError, LayerdiffError
from layerdiff_core.format.archive import read_archive, write_archive
from layerdiff_core.format.frame import RunInfo
from layerdiff_server.store.runs.frames import StoredRun
from layerdiff_server.store.runs.ingest import checked_frame, store_frame
from layerdiff_server.store.runs.listing import describe_run
from layerdiff_server.store.runs.runs import RunRecord, delete_run, find_run, run_by_id
from layerdiff_server.store.store import Store


def export_run(store: Store, run: RunRecord) -> Iterator[bytes]:
    source = StoredRun(store, run)
    info = run.info.model_copy(update={"tags": tuple(describe_run(store, run).tags)})
    return write_archive(info, map(source.read_frame, source.frame_keys()))


def import_run(store: Store, file: IO[bytes], info: RunInfo) -> RunRecord:
    """Store the file's frames as the run `info`. A damaged file leaves nothing behind."""
    _check_frames(file, info)
    stored = 0
    file.seek(0)
    try:
        for data in read_archive(file)[1]:
            stored += store_frame(store, checked_frame(data), data, imported_as=info)
    except LayerdiffError:
        with suppress(LayerdiffError):  # the first error is the one to report
            partial = run_by_id(store, info.id)
            if partial and partial.frames == stored:  # nobody else has sent any of it
                delete_run(store, partial)
        raise
    return find_run(store, info.project, info.id)


def _check_frames(file: IO[bytes], info: RunInfo) -> None:
    file.seek(0)
    count = 0
    for count, data in enumerate(read_archive(file)[1], 1):
        if checked_frame(data).run.id != info.id:
            raise FrameError(f"Frame {count} of the file belongs to another run. Export it again.")
    if not count:
        raise FrameError("The file holds no frames, so there is no run to import.")
