"""The torch modules that an exported ONNX graph came from, and the tensors between them."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

Chain = list[tuple[str, str]]  # the (path, class) of each module around a node, outermost first

_NAMES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_ROOT: Chain = [("", "")]
QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
# ONNX Runtime's optimizer makes these from the nodes of several modules.
_FUSED = ("Attention", "Skip", "EmbedLayerNormalization", "BiasGelu", "FastGelu", "QAttention")


@dataclass
class Scope:
    path: str
    cls: str
    parent: str | None
    reads: list[str] = field(default_factory=list)  # made outside it
    writes: list[str] = field(default_factory=list)  # read outside it; the result comes first
    nodes: list[Any] = field(default_factory=list)  # its own, without its children's
    is_leaf: bool = True


def scopes_of(graph: Any) -> list[Scope]:
    """In order of entry, the root first."""
    sources = unrounded_sources(graph)
    weights = {weight.name for weight in graph.initializer}
    restorers = (node for node in graph.node if node.op_type == "DequantizeLinear")
    sources |= {node.output[0]: node.input[0] for node in restorers if node.input[0] in weights}
    nodes = [n for n in graph.node if n.op_type != "Constant" and n.output[0] not in sources]
    inputs = [[sources.get(name, name) for name in node.input] for node in nodes]
    chains = _chains(nodes, inputs, weights)
    scopes = {"": Scope("", "", None)}
    # For each computed tensor, the modules that it was made in.
    makers: dict[str, set[str]] = {v.name: set() for v in graph.input if v.name not in weights}
    unbiased = _unbiased_products(nodes, inputs, weights)
    for node, names, chain in zip(nodes, inputs, chains, strict=True):
        for depth, (path, cls) in enumerate(chain):
            scope = scopes.setdefault(
                path, Scope(path, cls, chain[depth - 1][0] if depth else None)
            )
            scope.cls = cls or scope.cls
            scope.is_leaf &= depth == len(chain) - 1
        scopes[chain[-1][0]].nodes.append(node)
        inside = {path for path, _ in chain}
        for name in (name for name in names if name in makers and name not in unbiased):
            for path in inside - makers[name] if not _is_fused(node) else ():
                scopes[path].reads.append(name)
            for path in makers[name] - inside:
                scopes[path].writes.append(name)
        makers |= dict.fromkeys(filter(None, node.output), inside)
    for output in graph.output:
        for path in makers.get(sources.get(output.name, output.name), set()) - {""}:
            scopes[path].writes.append(sources.get(output.name, output.name))
    order = {name: place for place, name in enumerate(makers)}
    for scope in scopes.values():
        scope.reads = list(dict.fromkeys(scope.reads))
        scope.writes = sorted(set(scope.writes), key=order.__getitem__, reverse=True)
    scopes[""].writes = [output.name for output in graph.output]
    return _nested(scopes)


def unrounded_sources(graph: Any) -> dict[str, str]:
    """For each tensor that a quantizer's rounding nodes make, the tensor that was rounded.

    Those nodes are shared and are named after the producer. Their error belongs to the reader.
    """
    sources: dict[str, str] = {}
    for node in graph.node:
        restores = node.op_type == "DequantizeLinear" and node.input[0] in sources
        if node.op_type in QUANTIZERS or restores:
            sources |= dict.fromkeys(node.output, sources.get(node.input[0], node.input[0]))
    return sources


def _is_fused(node: Any) -> bool:
    return bool(node.domain == "com.microsoft" and node.op_type.startswith(_FUSED))


def _unbiased_products(nodes: list[Any], inputs: list[list[str]], weights: set[str]) -> set[str]:
    """A fused node may add a linear layer's bias. The product alone is not that layer's output."""
    products = {node.output[0] for node in nodes if "MatMul" in node.op_type + node.name}
    return {
        name
        for node, names in zip(nodes, inputs, strict=True)
        if _is_fused(node) and sum(name in weights for name in names) not in (0, 2)
        for name in names
        if name in products and not node.op_type.startswith("SkipSimplified")
    }


def _nested(scopes: dict[str, Scope]) -> list[Scope]:
    children: dict[str | None, list[Scope]] = defaultdict(list)
    for scope in scopes.values():
        children[scope.parent].append(scope)
    ordered, waiting = [], [scopes[""]]
    while waiting:
        ordered.append(waiting.pop())
        waiting += reversed(children[ordered[-1].path])
    return ordered


def _chains(nodes: list[Any], inputs: list[list[str]], weights: set[str]) -> list[Chain]:
    """A node that a quantizer or an optimizer made has no scope. Its neighbours place it."""
    stated = [_stated_chain(node) for node in nodes]
    weighted = {
        chain[-1][0]
        for chain, names in zip(stated, inputs, strict=True)
        if chain and any(name in weights and name.endswith(("weight", "bias")) for name in names)
    }
    made_in: dict[str, Chain] = {}
    before = []
    for node, names, chain in zip(nodes, inputs, stated, strict=True):
        before.append(chain or next((made_in[name] for name in names if made_in.get(name)), []))
        made_in |= dict.fromkeys(node.output, before[-1])
    read_in: dict[str, list[Chain]] = defaultdict(list)
    chains = []
    for node, names, chain, producer in zip(*map(reversed, (nodes, inputs, stated, before))):  # noqa: B905
        readers = [each for name in node.output for each in read_in[name]]
        reader = chain or _shared(readers or [_ROOT])
        chains.append(chain or _between(producer or _ROOT, reader, weighted))
        for name in names:
            read_in[name].append(reader)
    return chains[::-1]


def _between(producer: Chain, reader: Chain, weighted: set[str]) -> Chain:
    """The place of a node, such as a projection, that lies between two modules."""
    shared = _shared([producer, reader])
    if len(shared) < len(reader):
        # A linear layer keeps the node that adds its bias. Else the node is its block's own.
        return reader if reader[-1][0] in weighted else reader[: len(shared) + 1]
    # A block's last projection follows the block's own code. What follows a norm is not the norm's.
    block = producer[: len(shared) + 1]
    return shared if block[-1][0] in weighted else block


def _shared(chains: list[Chain]) -> Chain:
    levels = zip(*chains, strict=False)
    return [same[0] for same in takewhile(lambda s: len({path for path, _ in s}) == 1, levels)]


def _stated_chain(node: Any) -> Chain:
    """Empty if the exporter left no scope."""
    known = {entry.key: entry.value for entry in node.metadata_props}
    if _NAMES in known:
        paths, classes = (ast.literal_eval(known.get(key, "[]"))[:-1] for key in (_NAMES, _CLASSES))
        names = [cls.rpartition(".")[2] for cls in classes] + [""] * len(paths)
        chain = list(dict(zip(paths, names, strict=False)).items())
        return chain if paths[:1] == [""] else [*_ROOT, *chain]
    # The TorchScript exporter writes /transformer/h.0/attn/MatMul, or /blocks/blocks.0/MatMul.
    # A node that replaced others keeps such a name in its output.
    name = next((name for name in (node.name, node.output[0]) if name.startswith("/")), None)
    if name is None:
        return []
    chain, last = list(_ROOT), ""
    for part in name.split("/")[1:-1]:
        own = part.removeprefix(last + ".") if last else part
        chain.append((f"{chain[-1][0]}.{own}".lstrip("."), ""))
        last = part
    return chain
