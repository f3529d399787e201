"""One rank of an imported dump, as a stream of frames."""

from collections.abc import Callable, Iterator
from functools import partial

from layerdiff.importers import statistics
from layerdiff.importers.axes import Axes
from layerdiff.importers.dump import Forward, Statistics, Step
from layerdiff.importers.nesting import in_order_of_entry
from layerdiff.importers.passes import PassBuilder, WholeBudget
from layerdiff.importers.token_names import TokenNamer
from layerdiff_core.events import Event, Goodbye, ModelDescription, Unseen
from layerdiff_core.frame import Frame, RunInfo, StreamInfo

_NO_TOKENS = Unseen(
    reason=(
        "The dump has no token ids, so its rows are matched by step and place. Different inputs "
        "would look like a fault."
    ),
    fix="Dump input_ids too, or give both runs the same tokens.",
)


def rank_frames(
    run: RunInfo,
    stream: StreamInfo,
    steps: list[Step],
    budget: WholeBudget,
    progress: Callable[[float], None],
) -> Iterator[Frame]:
    """A frame for each pass, then one that describes the import. Progress is in steps."""
    namer, model = TokenNamer(), ModelDescription(root="")
    has_statistics = has_no_tokens = False
    refused_before, seq = budget.refused, 0

    def report(start: float, share: float, fraction: float) -> None:
        progress(start + share * fraction)

    for done, step in enumerate(steps):
        forwards = step.read()
        for index, forward in enumerate(forwards):
            named = namer.name(forward, step.number, index)
            builder = PassBuilder(Axes(named, step.number, index), step.number, budget)
            builder.read(forward, partial(report, done + index / len(forwards), 1 / len(forwards)))
            _describe(model, forward)
            has_statistics |= builder.has_statistics
            for item in builder.passes():
                has_no_tokens |= named is None
                yield Frame(run, stream, seq, [item])
                seq += 1
    events: list[Event] = [model] if model.modules or model.weights else []
    events += [statistics.LIMITS] * has_statistics + [_NO_TOKENS] * has_no_tokens
    if refused := budget.refused - refused_before:
        events.append(
            Unseen(
                reason=f"{refused} tensors were not kept whole, so their metrics are estimates.",
                fix="Raise LAYERDIFF_FULL_BYTES and import again.",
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
            from layerdiff.importers.tensor_files import weight_fingerprints

            model.weights |= weight_fingerprints(path, value)
