"""What a recorded run says about its models and the tokens that they were fed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from layerdiff.tools.replay.plan import Chunk, chunks_of
from layerdiff_core.errors import LayerdiffError
from layerdiff_core.events import ADAPTER_KEY, Environment, ModelDescription
from layerdiff_core.format.frame import Frame
from layerdiff_core.records import UNMAPPED


class ReplayError(LayerdiffError):
    """A run that cannot be replayed."""


@dataclass
class Recording:
    root: str
    source: str  # the checkpoint, or "" if the run does not name it
    chunks: list[Chunk]
    scored: set[int]  # the names of the tokens whose logits were recorded
    dtype: str = ""  # of its weights, or the narrowest float among them
    adapters: dict[str, str] = field(default_factory=dict)  # LoRA paths, by name


def description_of(frame: Frame) -> Frame:
    """A copy with only the events that describe the process and its models."""
    kinds = ("environment", "model", "unseen")
    return replace(frame, passes=[], events=[e for e in frame.events if e.kind in kinds])


def read_recording(run: str, frames: Iterable[Frame], root: str | None) -> Recording:
    """Only tokens are kept of each frame, so a run of any size fits."""
    chunks: dict[str, list[Chunk]] = defaultdict(list)
    sources: dict[str, set[str]] = defaultdict(set)
    seen: set[int] = set()
    scored: set[int] = set()
    adapters: dict[str, str] = {}
    dtypes = ""
    for frame in frames:
        for recorded in frame.passes:
            for axis in {spec.axis for spec in recorded.layout.tensors if spec.logits} - {UNMAPPED}:
                scored.update(recorded.tokens["name"][recorded.axes[axis] >= 0].tolist())
            # A separate call for the logits, or a backward pass, repeats its step's tokens.
            fed = (frame.stream.id, recorded.root, recorded.step, recorded.tokens["name"].tobytes())
            if recorded.root and hash(fed) not in seen:
                seen.add(hash(fed))
                chunks[recorded.root] += chunks_of(frame.stream.id, recorded)
        for event in frame.events:
            if isinstance(event, ModelDescription) and event.source:
                sources[event.root].add(event.source)
            elif isinstance(event, Environment):
                named = (key for key in event.values if key.startswith(ADAPTER_KEY))
                adapters |= {key.removeprefix(ADAPTER_KEY): str(event.values[key]) for key in named}
                dtypes += f",{event.values.get('dtype')},{event.values.get('autocast')}"
    with_ids = sorted(name for name, own in chunks.items() if any(c.has_ids for c in own))
    if not with_ids:
        raise ReplayError(
            f'Run "{run}" holds no token ids, so there is nothing to feed. '
            "Record its baseline by running the same inputs through the reference model."
        )
    if root is None and len(with_ids) == 1:
        root = with_ids[0]
    if root is None or root not in with_ids:
        problem = "several models" if root is None else f'no model "{root}"'
        raise ReplayError(
            f'Run "{run}" has {problem}. Choose with --root, from: {", ".join(with_ids)}.'
        )
    source = sources[root].pop() if len(sources[root]) == 1 else ""
    known = (name for name in ("bfloat16", "float16", "float32") if name in dtypes.split(","))
    return Recording(root, source, chunks[root], scored, next(known, ""), adapters)
