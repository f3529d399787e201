"""The modules that ran, uncompared, between a bad tensor and the last compared one before it.

An engine's compiled code has such gaps, and wider ones where a probe would block a fusion.
"""

from layerdiff_analysis.align.alignment import Alignment
from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.read.sites import CallInfo, TensorSite


def modules_in_gap(node: MatchedTensor, alignment: Alignment) -> list[str]:
    """In order of execution. Those that the candidate did not record have the baseline's names."""
    call, at = node.site.call, alignment.nodes.index(node)
    previous = alignment.nodes[at - 1] if at else None
    if call.key.kind != "module" or (previous and previous.site.call is call):
        return []
    order = alignment.baseline.table.order
    start, stop = (
        min(map(order.index, each.match.hypothesis.baseline)) if each else -1
        for each in (previous, node)
    )
    compared = {site for each in alignment.nodes for site in each.match.hypothesis.baseline}
    block = order[stop].call.parent  # an activation in it may have run before the last projection
    names = [
        site.call.label
        for place, site in enumerate(order[:stop])
        if place > start or (site.call.parent is block and block and block.parent)
        if site not in compared and _is_result(site)
    ]
    if previous and _lacks(previous.site.call, previous.site.call.outputs):
        twins = alignment.names.counterparts(previous.site.call)
        own = {other.label for other in twins}
        names = [previous.site.call.label, *(name for name in names if name not in own)]
    if _lacks(call, call.inputs) and call.parent and call.parent.parent:
        names.append(call.parent.label)  # its own code made the input, as attention does
    return list(dict.fromkeys(names))


def _lacks(call: CallInfo, side: list[TensorSite]) -> bool:
    return not side and not call.children


def _is_result(site: TensorSite) -> bool:
    """The output of a module with no parts, unless it only passes its input on, as dropout does."""
    is_input = any(twin.call is site.call and not twin.is_output for twin in site.twins)
    return site.main and site.is_float and not site.call.children and not is_input
