"""The same dumps under each setting. Run as a script, it has no torch."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np

SECRET = "my pin is 4711"
CASES = {
    "plain": {},
    "steps": {"steps": "1-2"},
    "sample": {"sample": "50%"},
    "filter": {"filter": "layer == 1"},
    "exclude": {"exclude": "first"},
    "ctx": {"ctx": "layer=7,side=left"},
    "full": {"full": "second"},
    "full_bytes": {"full": "*", "full_bytes": "3KiB"},
    "full_on_nan": {"full_on_nan": True},
    "pass_tokens": {"pass_tokens": 4},
    "thin": {"thin": 3},
    "privacy_key": {"privacy_key": "0123456789abcdef" * 4},
    "console": {"console": True, "steps": 0},
    "nothing": {"steps": "99-"},
}


def dump_all(recorder):
    draw = np.random.default_rng(0)
    for request in range(4):
        ids, hidden = draw.integers(5, 400, (2, 9)), draw.normal(size=(2, 9, 40)).astype("f4")
        if request == 3:
            hidden[1, 8, 0] = np.nan
        for past, end in ((0, 8), (8, 9)):
            with recorder.tokens(ids[:, :end], past=past):
                recorder.dump("first", hidden[:, past:end], layer=0)
                recorder.dump("second", lambda x=hidden[:, past:end]: x * 2, layer=1)
    recorder.step()
    recorder.dump_dict("state", {"text": SECRET, "nested": {"a": [1.5, 2], "b": (np.ones(3), 4j)}})
    with contextlib.suppress(KeyError), recorder.tokens([[1, 2, 3]]):
        raise KeyError


def record_cases(folder):
    from layerdiff import Recorder

    for name, settings in CASES.items():
        with Recorder(dir=folder / name, **settings) as recorder:
            dump_all(recorder)


if __name__ == "__main__":
    sys.modules["torch"] = None
    record_cases(Path(sys.argv[1]))
    from layerdiff import Recorder

    os.environ["LAYERDIFF_SHADOW"] = "1"
    with Recorder(dir=Path(sys.argv[1], "models")) as recorder:
        recorder.dump_model(object())
        recorder.dump_grad("x", np.ones(3))
        try:
            recorder.attach(object())
        except TypeError as error:
            print(error, file=sys.stderr)
