"""A page's ES modules as one script. Fetching each by itself takes longer than running them all.

It knows the forms that the dashboard uses: named and `* as` imports, and `export` before a
declaration.
"""

import re
from collections.abc import Mapping
from graphlib import TopologicalSorter

_IMPORT = re.compile(r'^import (?:\* as )?(\w+|\{[^}]*\}) from "(.+)";', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:async function|function|class|const) (\w+))", re.MULTILINE)


def needed(entry: str, sources: Mapping[str, str]) -> list[str]:
    """The entry and all that it imports, each after its own imports."""
    imports: dict[str, list[str]] = {}
    waiting = [entry]
    while waiting:
        if (path := waiting.pop()) not in imports:
            imports[path] = [source for _, source in _IMPORT.findall(sources[path])]
            waiting += imports[path]
    return list(TopologicalSorter(imports).static_order())


def linked(entry: str, sources: Mapping[str, str]) -> str:
    modules = (_scoped(path, sources[path]) for path in needed(entry, sources))
    return '"use strict";\nconst $modules = {};\n' + "".join(modules)


def _scoped(path: str, source: str) -> str:
    body = _IMPORT.sub(r'const \1 = $modules["\2"];', _EXPORT.sub("", source))
    exported = ", ".join(_EXPORT.findall(source))
    return f'$modules["{path}"] = (() => {{\n{body}return {{ {exported} }};\n}})();\n'
