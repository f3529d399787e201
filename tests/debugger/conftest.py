import os
import sys
import traceback
import warnings

import pytest
import torch

from layerdiff import dumper
from layerdiff_core.format.codec import decode_frame
from tests.support.forked import SpooledRun


class Recorded(SpooledRun):
    def __init__(self, store):
        super().__init__(store)
        frames = [decode_frame(self.read_frame(key)) for key in sorted(self.frame_keys())]
        self.passes = [item for frame in frames for item in frame.passes]
        self._events = [event for frame in frames for event in frame.events]

    def events(self, kind):
        return [event for event in self._events if event.kind == kind]

    def names(self, kind):
        calls = (call for item in self.passes for call in item.layout.calls)
        return [call.module for call in calls if call.kind == kind]


@pytest.fixture
def record(tmp_path):
    """Run `work()` in a fork with LAYERDIFF_ENABLE unset. None if it recorded nothing."""

    def record(work, **variables):
        store = tmp_path / f"store{len(list(tmp_path.glob('store*')))}"
        store.mkdir()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0, "the workload failed"
            return Recorded(store) if any(store.rglob("*.ldf")) else None
        try:
            torch.set_num_threads(1)
            os.environ.update(LAYERDIFF_DIR=str(store), **variables)
            work()
            dumper.flush()
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)
        os._exit(0)

    return record
