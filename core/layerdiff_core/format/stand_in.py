"""A frame in the place of a spooled one that is damaged.

A gap in the sequence shows a lost frame, but the last frame of a stream leaves no gap, and a
comparison without it could pass.
"""

from pathlib import Path

from layerdiff_core.events import Loss
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo


def stand_in(damaged: Path, run: RunInfo, stream: StreamInfo | None = None) -> Frame:
    """It has the damaged frame's key, so a server that already has the real one refuses it."""
    stream_id, _, seq = damaged.stem.partition("-")
    loss = Loss(reason="a file in the spool was torn or damaged", frames=1)
    stream = stream or StreamInfo(id=stream_id, rank=0, world_size=1)
    return Frame(run, stream, int(seq), events=[loss])
