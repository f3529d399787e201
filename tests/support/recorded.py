"""Recording in the test's own process, and reading back what was spooled."""

import itertools
from dataclasses import dataclass

import pytest

from layerdiff import dumper
from layerdiff.capture.state import context
from layerdiff.capture.state.run_state import default_run
from layerdiff_core import notices
from layerdiff_core.config import settings
from layerdiff_core.format.codec import decode_frame
from layerdiff_core.format.spool import spooled_frames
from layerdiff_core.records import TokenFlag


@dataclass
class Recorded:
    frames: list

    @classmethod
    def read(cls, store, name=None):
        frames = [decode_frame(path.read_bytes()) for path in spooled_frames(store)]
        chosen = [frame for frame in frames if name in (None, frame.run.name)]
        return cls(sorted(chosen, key=lambda frame: frame.key))

    @property
    def passes(self):
        return [item for frame in self.frames for item in frame.passes]

    def events(self, kind):
        return [event for frame in self.frames for event in frame.events if event.kind == kind]

    def calls(self, module=None):
        return [
            (item, call)
            for item in self.passes
            for call in item.layout.calls
            if module in (None, call.module)
        ]

    def rows(self, module):
        """The main output's summaries of a module, as lists by token name."""
        rows = {}
        for item, call in self.calls(module):
            tensor = call.outputs[0][1]
            axis = item.layout.tensors[tensor].axis
            for token, row in zip(item.tokens, item.axes[axis], strict=True) if axis >= 0 else ():
                if row >= 0 and not token["flags"] & TokenFlag.PADDING:
                    rows.setdefault(int(token["name"]), []).append(item.rows_of(tensor)[0, row])
        return rows


def reset_agent():
    dumper.close()
    run = default_run()
    run.detached, run.overrides = False, {}
    run.override(None)
    run.reread()
    run.clock.reset()
    context.current.set(())
    notices._warned.clear()


@pytest.fixture
def record(monkeypatch):
    """record(work, *models, STEPS="0") runs `work` as a new run. With no models, it records all."""
    numbers = itertools.count()

    def run(work, *models, **variables):
        name = f"run-{next(numbers)}"
        with monkeypatch.context() as patch:
            for key, value in (variables | {"RUN": name}).items():
                patch.setenv(f"LAYERDIFF_{key}", str(value))
            reset_agent()
            for model in models:
                dumper.attach(model)
            if not models:
                dumper.override_enable(True)
            try:
                work()
            finally:
                reset_agent()
        reset_agent()
        return Recorded.read(settings.store_dir(), name)

    return run
