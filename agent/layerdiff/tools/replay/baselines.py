"""Records a reference's rounds on disk, where an interrupted replay finds them again."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import transformers

from layerdiff.recorder.private_run import private_variables
from layerdiff.tools.replay.plan import Sequence
from layerdiff.tools.replay.reference import Reference
from layerdiff_core import __version__
from layerdiff_core.config import settings
from layerdiff_core.format import limits, spool
from layerdiff_core.models.tags import ASIDE_TAG, NOISE_TAG
from layerdiff_core.notices import notify
from layerdiff_core.private_files import make_folders

_KEPT_SECONDS = 7 * 24 * 3600
_SEQUENCES = "sequences.json"  # written last, so a round that has it is complete
_RECORDED_SETTINGS = ("INCLUDE", "EXCLUDE", "FULL", "THIN", "CTX")


class Replay(NamedTuple):
    id: str
    name: str
    frames: list[Path]


class Baselines:
    """Makes a reference run, and its noise run. Their frames last until the workspace ends."""

    def __init__(self, folder: Path, name: str, project: str, tags: str | None) -> None:
        self._folder, self._name, self._project, self._tags = folder, name, project, tags

    def reference_run(
        self, reference: Reference, sequences: list[Sequence], progress: Callable[[float], None]
    ) -> Replay:
        return self._record(reference, sequences, self._name, self._tags, progress)

    def noise_run(
        self,
        baseline: Replay,
        reference: Reference,
        sequences: list[Sequence],
        progress: Callable[[float], None],
    ) -> Replay:
        tags = f"{ASIDE_TAG},{NOISE_TAG}{baseline.id}"
        return self._record(reference, sequences, suffixed(self._name, "-noise"), tags, progress)

    def _record(
        self,
        reference: Reference,
        sequences: list[Sequence],
        name: str,
        tags: str | None,
        progress: Callable[[float], None],
    ) -> Replay:
        folder = self._folder / _digest(name, tags, reference.options._replace(max_memory=None))
        make_folders(folder)
        if not (launch := folder / "launch").exists():
            spool.write_atomically(launch, uuid.uuid4().hex.encode())
        if done := _finished_sequences(folder, set(sequences)):
            notify(f'Resuming "{name}": {len(done)} of {len(sequences)} sequences are done.')
        rounds = reference.rounds([each for each in sequences if each not in done])
        sizes = [sum(batch.tokens for batch in each.batches) for each in rounds]
        own = {"PROJECT": self._project, "TAGS": tags, "LAUNCH_ID": launch.read_text()}
        own["THIN"] = settings.given("THIN")
        for number, planned in enumerate(rounds):
            store = folder / f"round-{uuid.uuid4().hex}"

            def advance(share: float, number: int = number) -> None:
                progress((sum(sizes[:number]) + share * sizes[number]) / sum(sizes))

            reference.record(planned, private_variables(store, name, **own), advance)
            spool.write_atomically(store / _SEQUENCES, json.dumps(planned.sequences).encode())
        frames = [path for each in folder.glob("round-*") for path in spool.spooled_frames(each)]
        return Replay(frames[0].parent.name, name, frames)


@contextmanager
def workspace(
    reference: Reference, name: str, project: str, aside: bool = False
) -> Iterator[Baselines]:
    """The folder is removed on success. After a failure it waits a week for the same replay."""
    parent = unfinished_folder()
    make_folders(parent)
    files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in reference.checkpoint.files]
    versions = __version__, torch.__version__, transformers.__version__
    rules = [settings.given(setting) for setting in _RECORDED_SETTINGS]
    config = reference.checkpoint.config.to_json_string(), reference.checkpoint.as_served
    key = _digest(name, project, type(reference.model).__name__, files, config, versions, rules)
    folder = parent / f"{key}-{os.getpid()}"  # the process id tells others that it is in use
    for other in parent.iterdir():
        other_key, _, pid = other.name.partition("-")
        if other == folder or (pid.isdecimal() and psutil.pid_exists(int(pid))):
            continue
        with suppress(OSError):  # another process got there first
            if other_key == key and not folder.exists():
                other.rename(folder)
            elif time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(other)
    make_folders(folder)
    os.utime(folder)
    is_kept = not settings.given("PRIVACY_KEY")  # the folder holds plain token ids
    try:
        yield Baselines(folder, name, project, ASIDE_TAG if aside else settings.given("TAGS"))
        is_kept = False
    finally:
        if not is_kept or not any(folder.glob(f"*/*/{_SEQUENCES}")):
            shutil.rmtree(folder)


def unfinished_folder() -> Path:
    """For work in progress. The next replay removes what has lain there for a week."""
    return settings.store_dir() / "unfinished"


def suffixed(name: str, suffix: str) -> str:
    return name[: limits.NAME_LENGTH - len(suffix)] + suffix


def _finished_sequences(folder: Path, wanted: set[Sequence]) -> set[Sequence]:
    """Remove the rounds that are incomplete, or that hold sequences of other traffic."""
    done: set[Sequence] = set()
    for store in list(folder.glob("round-*")):
        listed = json.loads(path.read_bytes()) if (path := store / _SEQUENCES).exists() else []
        own = {Sequence(tuple(ids), *rest) for ids, *rest in listed}
        if own and own <= wanted:
            done |= own
        else:
            shutil.rmtree(store)
    return done


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()
