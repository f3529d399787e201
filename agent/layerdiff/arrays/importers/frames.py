"""One rank of an imported dump, as a stream of frames."""

from collections.abc import Callable, Iterator
from functools import partial

from layerdiff.arrays.importers import statistics
from layerdiff.arrays.importers.dump import Forward, Statistics, Step
from layerdiff.arrays.importers.forwards import read_forward, start_forward
from layerdiff.arrays.importers.nesting import in_order_of_entry
from layerdiff.arrays.importers.token_names import TokenNamer
from layerdiff.capture.trace.allowance import Allowance
from layerdiff_core.events import Event, Goodbye, ModelDescription, Unseen
from layerdiff_core.format.frame import Frame, RunInfo, StreamInfo

_NO_TOKENS = Unseen(
    reason=(
        "The dump has no token ids, so its rows are matched by step and place. Different inputs "
        "would look like a fault."
    ),
    fix="Dump input_ids too, or give both runs the same tokens.",
    blocks=False,
)


def rank_frames(
    run: RunInfo,
    stream: StreamInfo,
    steps: list[Step],
    budget: Allowance,
    progress: Callable[[float], None],
) -> Iterator[Frame]:
    """A frame for each pass, then one that describes the import. Progress is in steps."""
    namer, model = TokenNamer(), ModelDescription(root="")
    has_statistics = has_no_tokens = False
    refused = seq = 0

    def report(start: float, share: float, fraction: float) -> None:
        progress(start + share * fraction)

    for done, step in enumerate(steps):
        forwards = step.read()
        for index, forward in enumerate(forwards):
            named = namer.name(forward, step.number, index)
            builder = start_forward(named, step.number, index, budget)
            share = 1 / len(forwards)
            read_forward(builder, forward, partial(report, done + index * share, share))
            _describe(model, forward)
            has_statistics |= any(tensor.spec.statistics_only for tensor in builder.tensors)
            refused += builder.refused
            for item in builder.passes():
                has_no_tokens |= named is None
                yield Frame(run, stream, seq, [item])
                seq += 1
    events: list[Event] = [model] if model.modules or model.weights else []
    events += [statistics.LIMITS] * has_statistics + [_NO_TOKENS] * has_no_tokens
    if refused:
        events.append(
            Unseen(
                reason=f"{refused} tensors were not kept whole, so their metrics are estimates.",
                fix="Raise LAYERDIFF_FULL_BYTES and import again.",
                blocks=False,
            )
        )
    yield Frame(run, stream, seq, [], [*events, Goodbye()])


def _describe(model: ModelDescription, forward: Forward) -> None:
    for entry, _ in in_order_of_entry(forward.entries):
        if entry.kind == "module":
            model.modules.setdefault(entry.name, entry.cls)
    for path, value in forward.weights.items():
        if path in model.weights:
            continue
        if isinstance(value, Statistics):
            model.weights[path] = statistics.statistics_fingerprint(value)
        else:
            from layerdiff.arrays.importers.tensor_files import weight_fingerprints

            model.weights |= weight_fingerprints(path, value)
