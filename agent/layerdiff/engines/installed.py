"""Checks the patch tables against the installed engines, for `layerdiff doctor`.

It parses their sources and imports none of them, so it is quick and needs no GPU.
"""

import ast
import importlib.util
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from layerdiff.engines.patches import TABLES, TRANSFORMERS, Patch, Table

Function = ast.FunctionDef | ast.AsyncFunctionDef


def findings() -> Iterator[tuple[str, str]]:
    """The doctor's level and message for each engine that is installed."""
    for table in TABLES:
        if _folders(table.package):
            yield from _examine(table)


def fault(patch: Patch) -> str | None:
    """Why the patch would fail, or None if it fits."""
    classes = _lineage(patch.cls)
    if not classes:
        return f"there is no {patch.cls.replace(':', '.')}"
    own = (each for cls in classes for each in cls.body if isinstance(each, Function))
    method = next((each for each in own if each.name == patch.method), None)
    if method is None:
        return "the method is gone"
    parameters = tuple(each.arg for each in (*method.args.posonlyargs, *method.args.args))[1:]
    if parameters[: len(patch.parameters)] != patch.parameters:
        return f"it no longer takes {', '.join(patch.parameters)} first"
    for holder, *fields in map(str.split, patch.reads):
        known = {name for cls in _lineage(holder) for name in _attributes(cls)}
        if gone := [name for name in fields if name not in known]:
            return f"{holder.partition(':')[2]} has no {', '.join(gone)}"
    return None


def applies(patch: Patch) -> bool:
    return not patch.optional or _source(patch.cls.partition(":")[0]) is not None


def _examine(table: Table) -> Iterator[tuple[str, str]]:
    release = tuple(map(int, re.findall(r"\d+", table.version)[:2]))
    is_supported = table.oldest <= release <= table.newest
    # transformers is mostly used as a library of models, which needs no patch.
    is_library = table is TRANSFORMERS
    name = f"{table.name} {table.version}" + " as a serving engine" * is_library
    patches = [patch for patch in table.patches if applies(patch)]
    faults = {patch: why for patch in patches if (why := fault(patch))}
    if not faults and is_supported:
        yield "ok", f"{name} is supported, and all {len(patches)} of its patches fit."
    elif not faults:
        yield "note", f"{name} is untested, but all its patches fit. {table.supported} is tested."
    for patch, why in faults.items():
        yield (
            "problem" if patch.blocks and not is_library else "note",
            f"{name} is not {'fully ' * is_supported}supported: the patch of {patch.name} would "
            f"fail ({why}), so {patch.loss}. Use {table.supported}, or upgrade layerdiff.",
        )


def _folders(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    # A folder of that name in the working directory, such as a checkout, has no origin.
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def _source(module: str) -> Path | None:
    package, *parts = module.split(".")
    paths = (Path(folder, *parts) for folder in _folders(package))
    files = (file for path in paths for file in (path.with_suffix(".py"), path / "__init__.py"))
    return next(filter(Path.is_file, files), None)


@cache
def _lineage(cls: str) -> list[ast.ClassDef]:
    """The class "module:Class", then its bases within its package. Empty if it is not there."""
    module, _, name = cls.partition(":")
    if (source := _source(module)) is None:
        return []
    package = module if source.name == "__init__.py" else module.rpartition(".")[0]
    for node in _statements(source):
        if isinstance(node, ast.ClassDef) and node.name == name:
            bases = (base.id for base in node.bases if isinstance(base, ast.Name))
            return [node, *(each for b in bases if b != name for each in _lineage(f"{module}:{b}"))]
        if isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                is_own = origin.partition(".")[0] == module.partition(".")[0] and origin != module
                if (alias.asname or alias.name) == name and is_own:
                    return _lineage(f"{origin}:{alias.name}")
    return []


@cache
def _statements(source: Path) -> list[ast.stmt]:
    return ast.parse(source.read_bytes()).body


@cache
def _attributes(cls: ast.ClassDef) -> set[str]:
    """Its methods, its declared fields, and what its methods set on `self`."""
    names = {each.name for each in cls.body if isinstance(each, Function)}
    fields = (each.target for each in cls.body if isinstance(each, ast.AnnAssign))
    names |= {field.id for field in fields if isinstance(field, ast.Name)}
    return names | {
        node.attr
        for node in ast.walk(cls)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and isinstance(node.value, ast.Name)
        and node.value.id == "self"
    }
