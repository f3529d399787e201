"""Whether packing the rows changes a verdict: each pair is judged in both versions of the frames.

python -m benchmarks.accuracy.formats [--seed N] [--keep FOLDER] [MODEL ...]
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from benchmarks.accuracy.cases import Run, faulty_pairs, healthy_pairs, outcome
from benchmarks.accuracy.subjects import SUBJECTS
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.read.source import HeldRun
from layerdiff_core.format import row_codec
from layerdiff_core.format.codec import decode_frame, encode_frame
from layerdiff_core.format.frame import Frame
from layerdiff_core.models.report import Report
from tests.server.frame_surgery import encode_version_1

_FAULTY_PAIRS = 8


def unpacked_frames(run: Run, folder: Path) -> list[Frame]:
    with mock.patch.object(row_codec, "_policy", lambda spec: 0):
        source = run.recorded(folder)
    return [decode_frame(source.read_frame(key)) for key in source.frame_keys()]


def judged(runs: list[list[Frame]], encode: Callable[[Frame], bytes]) -> Report:
    comparison = Comparison(*(HeldRun(map(encode, frames)) for frames in runs))
    return comparison.finish()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--seed", type=int, default=20)
    parser.add_argument("--keep", type=Path, help="keep and reuse the runs here")
    options = parser.parse_args()
    print(
        "| Model | Pairs | Right in version 1 | In version 2 | Changed |",
        "|---" * 5 + "|",
        sep="\n",
    )
    with tempfile.TemporaryDirectory() as scratch:
        for subject in options.models:
            pairs, counts = healthy_pairs(subject, options.seed), Counter[object]()
            pairs += faulty_pairs(subject, options.seed, _FAULTY_PAIRS)
            for pair in pairs:
                runs = [unpacked_frames(run, options.keep or Path(scratch)) for run in pair]
                reports = [judged(runs, encode) for encode in (encode_version_1, encode_frame)]
                counts.update(n for n, r in enumerate(reports) if outcome(r, pair[1]) == "right")
                old, new = ((r.verdict, [c.module for c in r.culprits]) for r in reports)
                if old != new:
                    counts["changed"] += 1
                    print(f"{pair[0].name} against {pair[1].name}: {old} became {new}")
            cells = len(pairs), counts[0], counts[1], counts["changed"]
            print(f"| {subject}", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
