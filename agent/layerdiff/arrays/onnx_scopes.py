"""The torch modules that an exported ONNX graph came from, and the tensors between them."""

import ast
from dataclasses import dataclass, field
from typing import Any

_NAMES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"


@dataclass
class Scope:
    path: str
    cls: str
    parent: str | None
    reads: list[str] = field(default_factory=list)  # made outside it
    writes: list[str] = field(default_factory=list)  # read outside it
    is_leaf: bool = True


def scopes_of(graph: Any) -> list[Scope]:
    """In order of entry, the root first."""
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    chains = _filled([_chain(node) for node in nodes])
    scopes = {"": Scope("", "", None, writes=[output.name for output in graph.output])}
    weights = {weight.name for weight in graph.initializer}
    makers: dict[str, set[str]] = {v.name: set() for v in graph.input if v.name not in weights}
    for node, chain in zip(nodes, chains, strict=True):
        for depth, (path, cls) in enumerate(chain):
            parent = chain[depth - 1][0] if depth else None
            scopes.setdefault(path, Scope(path, cls, parent)).cls = cls or scopes[path].cls
            scopes[path].is_leaf &= depth == len(chain) - 1
        inside = {path for path, _ in chain}
        for name in (name for name in node.input if name in makers):
            for path in inside - makers[name]:
                scopes[path].reads.append(name)
            for path in makers[name] - inside:
                scopes[path].writes.append(name)
        makers |= dict.fromkeys(filter(None, node.output), inside)
    for name in list(scopes[""].writes):
        for path in makers.get(name, set()) - {""}:
            scopes[path].writes.append(name)
    order = {name: place for place, name in enumerate(makers)}
    for scope in scopes.values():
        scope.reads = list(dict.fromkeys(scope.reads))
        if scope.path:  # a module's result is the last thing that it makes
            scope.writes = sorted(set(scope.writes), key=lambda name: -order[name])
    return _nested(scopes, "")


def _nested(scopes: dict[str, Scope], path: str) -> list[Scope]:
    children = [scope.path for scope in scopes.values() if scope.parent == path]
    return [scopes[path], *(inner for child in children for inner in _nested(scopes, child))]


def _chain(node: Any) -> list[tuple[str, str]]:
    """The (path, class) of each module around a node, outermost first. Empty if it is unknown."""
    known = {entry.key: entry.value for entry in node.metadata_props}
    if _NAMES in known:
        paths, classes = (ast.literal_eval(known.get(key, "[]"))[:-1] for key in (_NAMES, _CLASSES))
        names = [cls.rpartition(".")[2] for cls in classes] + [""] * len(paths)
        chain = list(dict(zip(paths, names, strict=False)).items())
        return chain if paths[:1] == [""] else [("", ""), *chain]
    if not node.name.startswith("/"):
        return []
    # The older exporter writes /transformer/h.0/attn/MatMul, or /blocks/blocks.0/MatMul.
    chain, last = [("", "")], ""
    for part in node.name.split("/")[1:-1]:
        own = part.removeprefix(last + ".") if last else part
        chain.append((f"{chain[-1][0]}.{own}".lstrip("."), ""))
        last = part
    return chain


def _filled(chains: list[list[tuple[str, str]]]) -> list[list[tuple[str, str]]]:
    """A node that an optimizer made belongs to the module that holds both its neighbours."""
    following, filled = [("", "")], []
    for chain in reversed(chains):
        following = chain or following
        filled.append(following)
    before = filled[-1] if filled else []
    result = []
    for chain, after in zip(chains, reversed(filled), strict=True):
        before = chain or before
        result.append(chain or [scope for scope in before if scope in after] or [("", "")])
    return result
