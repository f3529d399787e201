"""Recording many runs quickly: each in a fork, so models load once and faults stay in the child."""

import os
import sys
import traceback
import warnings

import torch

from layerdiff import dumper
from layerdiff_analysis.comparison import Comparison
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.frame import FrameKey
from layerdiff_core.format.spool import spooled_frames


class SpooledRun:
    """A `RunSource` over the one run in a store's spool."""

    def __init__(self, store):
        self.paths = {}
        for path in spooled_frames(store):
            stream, _, seq = path.stem.partition("-")
            self.paths[FrameKey(stream, int(seq))] = path
        assert self.paths, f"nothing was recorded in {store}"
        self.info = decode_frame(path.read_bytes()).run

    def frame_keys(self):
        return list(self.paths)

    def read_frame(self, key, first=None):
        return self.paths[key].read_bytes()


def record(store, work, **variables):
    """Run `work()` in a child with the real agent on, and return what it recorded."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        child = os.fork()
    if child:
        assert os.waitpid(child, 0)[1] == 0, "the workload failed"
        return SpooledRun(store)
    try:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        os.environ.update(LAYERDIFF_DIR=str(store), LAYERDIFF_RUN=store.name, **variables)
        dumper.override_enable(True)
        with torch.inference_mode():
            work()
        dumper.close()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
    os._exit(0)


def compare(baseline, candidate, noise=None, options=None):
    comparison = Comparison(baseline, candidate, noise, options)
    return comparison.finish()
