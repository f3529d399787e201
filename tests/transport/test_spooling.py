"""The outbox with no server."""

import errno
import os
import threading

import pytest

from layerdiff.transport import Outbox
from layerdiff.transport.packing import EVENTS_PER_FRAME, pack
from layerdiff_core.config import settings
from layerdiff_core.events import CustomMetric, Environment, Goodbye, Loss
from layerdiff_core.format import limits, spool
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.models.api import Control
from tests.support.mock_server import eventually
from tests.support.synthetic import synthetic_frames

FRAMES = list(synthetic_frames("run", tokens=320))
PASSES = [item for frame in FRAMES for item in frame.passes]


@pytest.fixture
def open_outbox():
    opened = []
    yield (
        lambda on_control=None: (
            opened.append(Outbox(FRAMES[0].run, FRAMES[0].stream, on_control)) or opened[-1]
        )
    )
    for outbox in opened:
        outbox.close()


def spooled():
    return [decode_frame(path.read_bytes()) for path in spool.spooled_frames(settings.store_dir())]


def losses(frames):
    return [event for frame in frames for event in frame.events if isinstance(event, Loss)]


def test_nothing_is_created_until_there_is_something_to_write(open_outbox):
    outbox = open_outbox()
    outbox.write([], [])
    outbox.close()
    assert not settings.store_dir().exists()


def test_many_threads_get_one_unbroken_sequence_in_a_private_store(open_outbox):
    outbox = open_outbox()
    threads = [threading.Thread(target=outbox.write, args=([item], [])) for item in PASSES]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    frames = spooled()
    assert [frame.seq for frame in frames] == list(range(len(PASSES)))
    assert sorted(frame.passes[0].step for frame in frames) == list(range(len(PASSES)))
    assert settings.store_dir().stat().st_mode & 0o077 == 0


def test_packing_keeps_order_with_events_first_and_the_goodbye_last():
    metrics = [CustomMetric(name="m", module="", step=i, value=0) for i in range(4500)]
    parcels = pack(PASSES, [Goodbye(), *metrics], 100_000)
    assert [item for parcel in parcels for item in parcel.passes] == PASSES
    assert [event for parcel in parcels for event in parcel.events] == [*metrics, Goodbye()]
    assert max(len(parcel.events) for parcel in parcels) == EVENTS_PER_FRAME
    assert max(sum(item.rows.nbytes for item in parcel.passes) for parcel in parcels) < 100_000


def test_a_full_spool_stays_within_its_bound_and_counts_every_pass(
    open_outbox, monkeypatch, capsys
):
    monkeypatch.setenv("LAYERDIFF_SPOOL_BYTES", "100KB")
    outbox = open_outbox()
    for frame in FRAMES:
        outbox.write(frame.passes, frame.events)
    outbox.close()
    frames = spooled()
    kept = sum(len(frame.passes) for frame in frames)
    assert spool.spooled_bytes(settings.store_dir()) <= 100 << 10
    assert 0 < kept < len(PASSES) == kept + sum(loss.passes for loss in losses(frames))
    assert frames[-1].seq + 1 - len(frames) == sum(loss.frames for loss in losses(frames))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "LAYERDIFF_SPOOL_BYTES" in warning


def test_after_a_full_disk_the_description_and_the_count_still_arrive(open_outbox, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    outbox = open_outbox()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", no_space)
        outbox.write(FRAMES[0].passes, FRAMES[0].events)
    outbox.write(FRAMES[1].passes, [])
    outbox.close()
    frames = spooled()
    assert {"environment", "model"} < {event.kind for frame in frames for event in frame.events}
    (loss,) = losses(frames)
    assert loss.passes == 1 and "No space left" in loss.reason
    assert not list(settings.store_dir().rglob("*.part"))


def test_what_cannot_be_encoded_is_lost_alone(open_outbox, monkeypatch):
    monkeypatch.setattr(limits, "FRAME_ROWS", 2 * len(PASSES[0].rows))
    (huge,) = next(synthetic_frames("huge", per_frame=24)).passes
    outbox = open_outbox()
    outbox.write([*PASSES[:3], huge, *PASSES[3:5]], [Environment(values={"bad": "\ud800"})])
    outbox.close()
    frames = spooled()
    assert [item.step for frame in frames for item in frame.passes] == [0, 1, 2, 3, 4]
    assert sorted(loss.passes for loss in losses(frames)) == [0, 1]


def test_control_comes_from_the_store_and_a_damaged_file_changes_nothing(open_outbox):
    path = spool.control_path(settings.store_dir(), FRAMES[0].run.id)
    spool.write_atomically(path, b'{"enabled": fal')
    seen = []
    open_outbox(seen.append)
    spool.write_atomically(path, b'{"enabled": false, "added_later": 1}')
    assert eventually(lambda: seen) == [Control(enabled=False)]


def test_partial_files_are_never_listed_and_old_ones_are_removed(open_outbox):
    open_outbox().write(PASSES[:1], [])
    (path,) = spool.spooled_frames(settings.store_dir())
    partial = path.with_name(".killed.part")
    partial.write_bytes(b"LDFR")
    spool.remove(path)
    spool.tidy(settings.store_dir())
    assert partial.exists() and not spooled()
    os.utime(partial, (0, 0))
    spool.tidy(settings.store_dir())
    assert not path.parent.exists()
