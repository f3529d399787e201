"""Which tensors form an attention module's scores, told from the dataflow alone."""

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.read.sites import TensorSite


def operands(node: MatchedTensor) -> list[TensorSite]:
    """The tensors that the node's owner computes with. In attention, queries and keys are first."""
    floats = [n for n in node.sources if n.site.is_float]
    if node.from_leaf:
        return [n.site for n in floats] if len(floats) >= 3 else []
    own = [n for n in floats if n.site.call.parent is node.owner]
    if not any(n.site.main and n.code_kind in ("matrix", "opaque") and n.from_leaf for n in own):
        return []
    inputs = {n.site.call: n.site for n in reversed(own) if not n.site.is_output}
    read = {twin for site in inputs.values() for twin in site.twins if site is not node.site}
    outputs = [n for n in own if n.site.main and n.site not in read]
    if len(outputs) > 3:  # A norm of each head reads a reshaped projection, so prefer the norms.
        normed = [n for n in outputs if n.code_kind == "scaling"]
        outputs = normed if len(normed) > 1 else outputs
    # Where the output projection is another module's, as in BERT, the kernel's result is returned.
    given = {twin for site in (node.owner.inputs if node.owner else ()) for twin in site.twins}
    only_projects = len(outputs) == 3 and given.issuperset(inputs.values())
    return [n.site for n in outputs] if only_projects or not node.site.main else []


def scored(node: MatchedTensor, operands: list[TensorSite]) -> list[MatchedTensor]:
    """The sources that reach the scores: queries, keys, and tables such as rotary ones.

    Values are only averaged, and what a child reads counts through that child's output.
    """
    if len(operands) not in (1, 3):  # The queries and keys may be any of the sources.
        return node.sources
    read = {twin for n in node.sources if n.site.call.parent is node.owner for twin in n.site.twins}
    tables = [n for n in node.sources if n.site.call is node.owner and n.site not in read]
    return [n for n in node.sources if n.site in operands[:2]] + tables * (not node.from_leaf)
