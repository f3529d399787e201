"""Records models in the test's own process, and compares their frames with no store."""

import io
import tempfile
import uuid
from pathlib import Path

import torch

from layerdiff import Recorder
from layerdiff_analysis.comparison import Comparison
from layerdiff_core.format.archive import read_archive
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.thinning import thinned_archive
from layerdiff_core.models.report import CompareOptions
from layerdiff_core.models.verdict import decide
from tests.support.recorded import Recorded
from tests.support.synthetic import MemoryRun


def record(model, work, **settings):
    """The frames of `work(model)`, ending in a goodbye."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        recorder = Recorder(run="run", dir=folder, launch_id=uuid.uuid4().hex, **settings)
        with recorder.recording(model):
            work(model)
        recorder.close()
        return Recorded.read(Path(folder)).frames


def judge(baseline, candidate, noise=None, ending="unknown", **options):
    runs = (frames and MemoryRun(frames) for frames in (baseline, candidate, noise))
    comparison = Comparison(*runs, CompareOptions(**options))
    report = comparison.finish(ending)
    assert report.verdict == decide(report.reasons)
    return report


def against(report):
    """The codes of the faults and the doubts."""
    return [reason.code for reason in report.reasons if reason.kind in ("fault", "doubt")]


def thinned(frames, share):
    """As `export --max-size` leaves them."""
    size = int(share * sum(len(encode_frame(frame)) for frame in frames))
    data = thinned_archive(frames[0].run, lambda: iter(frames), size).data
    return [decode_frame(frame) for frame in read_archive(io.BytesIO(data))[1]]
