"""What kind of code made a tensor, judged by what it read, what it wrote and its weights' shapes.

No name is read here, so renaming a class changes no verdict.
"""

from collections.abc import Container, Sequence
from typing import Literal

from layerdiff_analysis.read.sites import CallInfo, TensorSite
from layerdiff_core.events import Fingerprint

CodeKind = Literal[
    "lookup",  # reads integers alone: an embedding table
    "matrix",  # one matrix product
    "convolution",
    "scaling",  # keeps its width and has vectors for weights: a norm
    "elementwise",  # keeps its width and has no weights: an activation
    "gated",  # the product of an activation and a projection
    "experts",  # is handed each token's choices, and has a stack of matrices
    "mixing",  # anything else. It may read other rows, as attention and scans do
    "opaque",  # holds modules that were not compared
    "sum",  # adds earlier tensors; the rows show this, one by one
]
MIXES_ROWS = frozenset({"convolution", "mixing", "opaque"})

_WIDEST_CHOICE_OF_BYTES = 64  # wider rows of bytes are quantized activations
_MOST_EXPERTS = 512


def is_choice(site: TensorSite) -> bool:
    """Ids, positions and masks, as opposed to numbers that have a size."""
    narrow = site.width <= _WIDEST_CHOICE_OF_BYTES
    return not site.is_float and (narrow or not site.spec.dtype.endswith("int8"))


def leaf_kind(call: CallInfo, made: TensorSite, weights: Sequence[Fingerprint] | None) -> CodeKind:
    """For a call with no recorded children. `weights` is None if no run described them."""
    values = [site for site in call.inputs if not is_choice(site)]
    values = [site for site in values if site is values[0] or site not in values[0].twins]
    choices = [site for site in call.inputs if is_choice(site)]
    shapes = [[size for size in weight.shape if size > 1] for weight in weights or ()]
    if not values:
        return "lookup" if choices and weights else "mixing"
    if choices and max(map(len, shapes), default=0) == 3:
        return "experts"
    if choices or weights is None:
        return "mixing"
    if any(len(w.shape) > 2 and len(shape) > 1 for w, shape in zip(weights, shapes, strict=True)):
        return "convolution" if len(values) == 1 else "mixing"
    if any(len(shape) == 2 for shape in shapes):
        return "matrix" if made.main and len(values) == 1 and _is_one_matrix(shapes) else "mixing"
    same_width = all(site.width == made.width for site in values)
    if any(shapes) and len(values) == 1 and not same_width:  # one output, or one input
        return "matrix" if 1 in (made.width, values[0].width) else "mixing"
    if same_width and len(values) <= 2 and any(shapes):  # the second is a residual stream or a gate
        return "scaling" if len(values) == 1 or len(call.outputs) > 1 else "gated"
    if len(values) == 1 and same_width:
        return "elementwise"
    return "gated" if len(values) == 1 and values[0].width == 2 * made.width else "mixing"


def glue_kind(children: Sequence[tuple[CodeKind, int]], width: int, has_weights: bool) -> CodeKind:
    """For a parent's own code, given the kind and width of each child's output so far."""
    kinds = sorted(kind for kind, _ in children)
    gates = kinds in (["elementwise", "matrix"], ["elementwise", "matrix", "matrix"])
    return "gated" if gates and not has_weights and ("elementwise", width) in children else "mixing"


def scores_experts(site: TensorSite, projections: Container[CallInfo]) -> bool:
    """A router's scores: narrow, read only by experts, in a block that ends in no projection."""
    call, parent = site.call, site.call.parent
    widest = max((other.width for other in call.inputs if other.is_float), default=0)
    if not (site.is_output and site.is_float and 1 < site.width <= _MOST_EXPERTS and widest):
        return False
    if any(is_choice(other) and other.width < site.width for other in call.outputs):
        return not any(is_choice(other) and other.width == site.width for other in call.outputs)
    if parent is None or site.width >= widest or site.spec.logits or not site.main:
        return False
    readers = (twin.call for twin in site.twins if not twin.is_output)
    beside = {twin.call for twin in call.inputs[0].twins}  # an engine's experts get both
    if any(reader.parent is parent and reader not in beside for reader in readers):
        return False
    results = (
        twin.call for output in parent.outputs[:1] for twin in output.twins if twin.is_output
    )
    return not any(other in projections and other is not call for other in results)


def _is_one_matrix(shapes: list[list[int]]) -> bool:
    """A quantized matrix comes with smaller ones: its scales and zero points."""
    sizes = sorted(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    return len(sizes) == 1 or sizes[-1] >= 4 * sizes[-2]
