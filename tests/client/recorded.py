"""Synthetic runs, put where an agent would put them."""

from layerdiff_core.config import settings
from layerdiff_core.format import spool
from layerdiff_core.format.codec import encode_frame
from tests.support.synthetic import synthetic_frames


def spool_frames(frames):
    paths = []
    for frame in frames:
        paths.append(spool.frame_path(settings.store_dir(), frame.run.id, *frame.key))
        spool.write_atomically(paths[-1], encode_frame(frame))
    return paths


def spool_run(name, **options):
    options.setdefault("project", settings.text("PROJECT"))
    return spool_frames(synthetic_frames(name, **options))
