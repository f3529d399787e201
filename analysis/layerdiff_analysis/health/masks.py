"""Whether minus infinity in a tensor is a mask, told from its values and from what reads it."""

from typing import Literal

from layerdiff_analysis.health.flow import Made
from layerdiff_core.records import UNMAPPED, Pass

Meaning = Literal["mask", "overflow", "unknown"]


def meaning_of(made: Made, item: Pass, flow: dict[int, Made]) -> Meaning:
    """An unknown one counts as a fault only if a NaN or Inf follows from it."""
    rows = item.rows_of(made.tensor)
    if not rows["norm"].any() and rows["zeros"].any():
        return "mask"  # It holds only 0 and -inf, to be added to scores.
    has_scores = bool((rows["neginf"].sum(axis=0) < made.spec.width).all())
    if has_scores and (
        made.spec.logits or _is_routing(made, item, flow) or _is_softmaxed(made, item)
    ):
        return "mask"
    # A leaf that computes each token's values from finite values alone has nothing to mask.
    call = made.seen_at
    computes = made.from_leaf and made.is_main and call.kind == "module"
    only_values = len(made.inputs) in (0, len(call.inputs))
    given_none = not any(item.rows_of(tensor)["neginf"].any() for tensor in made.inputs)
    per_token = made.spec.axis != UNMAPPED
    return "overflow" if computes and only_values and given_none and per_token else "unknown"


def _is_routing(made: Made, item: Pass, flow: dict[int, Made]) -> bool:
    """A router's scores are narrower than its block's rows, and no module reads them."""
    if not (made.from_leaf and made.inputs) or made.readers or made.seen_at.parent < 0:
        return False
    given, block = flow[made.inputs[0]], item.layout.calls[made.seen_at.parent]
    if any(item.layout.tensors[tensor].width == made.spec.width for _, tensor in block.outputs[:1]):
        return False
    # Keys and values are like that too, but they come as a pair.
    narrow = [
        tensor
        for call in given.readers
        for _, tensor in call.outputs[:1]
        if call.parent == made.seen_at.parent and tensor in flow
        if flow[tensor].spec.width < given.spec.width
    ]
    return made.spec.width < given.spec.width and len(narrow) <= 1


def _is_softmaxed(made: Made, item: Pass) -> bool:
    """Whether a module turns it into probabilities, or into their logarithms."""
    for call in made.readers:
        for _, tensor in call.outputs[:1]:
            rows, same = item.rows_of(tensor), item.layout.tensors[tensor].shape == made.spec.shape
            if not same or tensor == made.tensor or (rows["nan"] | rows["posinf"]).any():
                continue
            shares = (rows["min"] >= 0) & (rows["max"] <= 1) & (rows["max"] > 0)
            if shares.all() or (rows["max"] <= 0).all():
                return True
    return False
