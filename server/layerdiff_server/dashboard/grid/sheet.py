"""Many tiles seen as one table of modules × tokens, whose numbers stay where they are stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layerdiff_analysis.tile import COLUMN
from layerdiff_core.records import ContextValue
from layerdiff_core.rows import Rows

Indices = NDArray[np.intp]
Context = dict[str, ContextValue]
STATE = "state"


@dataclass(eq=False)
class Part:
    """A tile whose planes, each [modules, tokens], are read one at a time."""

    modules: list[str]
    columns: Rows  # COLUMN
    requests: list[str]
    contexts: list[Context]
    plane: Callable[[str], NDArray[Any]]  # by STATE or a metric's name


class Sheet:
    def __init__(self, parts: Sequence[Part], order: Sequence[str] = ()) -> None:
        """Modules named in `order` come first, in that order."""
        self.parts = list(parts)
        lists = {id(part.modules): part.modules for part in parts}  # parts often share one
        present = dict.fromkeys(module for modules in lists.values() for module in modules)
        self.modules = list(dict.fromkeys([*(m for m in order if m in present), *present]))
        self.module_index = {module: index for index, module in enumerate(self.modules)}
        indices = {
            key: np.array([self.module_index[module] for module in modules], np.intp)
            for key, modules in lists.items()
        }
        self._part_modules = [indices[id(part.modules)] for part in parts]
        self._starts = np.cumsum([0, *(len(part.columns) for part in parts)])
        self.columns: Rows = np.concatenate([np.zeros(0, COLUMN), *(p.columns for p in parts)])

        requests: dict[str, int] = {}
        contexts: dict[tuple[tuple[str, ContextValue], ...], int] = {}
        for part, _, span in self.spans():
            own_requests = [requests.setdefault(r, len(requests)) for r in part.requests or [""]]
            own_contexts = [
                contexts.setdefault(tuple(sorted(context.items())), len(contexts))
                for context in part.contexts or [{}]
            ]
            self.columns["request"][span] = np.array(own_requests)[part.columns["request"]]
            self.columns["context"][span] = np.array(own_contexts)[part.columns["context"]]
        self.requests = list(requests)
        self.contexts = [dict(context) for context in contexts]

    def spans(self) -> Iterator[tuple[Part, Indices, slice]]:
        """Each part, with the sheet's index of each of its modules, and its range of columns."""
        for index, part in enumerate(self.parts):
            span = slice(int(self._starts[index]), int(self._starts[index + 1]))
            yield part, self._part_modules[index], span
