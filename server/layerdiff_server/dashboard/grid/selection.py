"""Which modules and tokens pass the reader's filters, and which filters there are to offer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from layerdiff_core.config.globs import RuleError
from layerdiff_core.config.rules import Rules
from layerdiff_core.records import ContextValue
from layerdiff_server.dashboard.grid.query import GridQuery
from layerdiff_server.dashboard.grid.sheet import Indices, Sheet

CHOICES = 2000  # beyond this a menu is of no use; the address still takes any value


@dataclass
class Facets:
    requests: list[str]
    phases: list[str]
    ranks: list[int]
    contexts: list[str]
    has_times: bool


def facets(sheet: Sheet) -> Facets:
    pairs = dict.fromkeys(_pair(*item) for context in sheet.contexts for item in context.items())
    return Facets(
        requests=sheet.requests[-CHOICES:],
        phases=["decode" if decode else "prefill" for decode in np.unique(sheet.columns["decode"])],
        ranks=np.unique(sheet.columns["rank"]).tolist(),
        contexts=list(pairs)[:CHOICES],
        has_times=bool(np.isfinite(sheet.columns["time"]).any()),
    )


def select_modules(sheet: Sheet, text: str, classes: Mapping[str, str]) -> Indices:
    """Modules whose path contains the text, or that it matches as a rule."""
    needle = text.strip().lower()
    if not needle:
        return np.arange(len(sheet.modules))
    try:
        rules = Rules.parse(text)
    except RuleError:  # usual while the reader is still typing
        rules = None
    return np.flatnonzero(
        [
            needle in module.lower()
            or (rules is not None and rules.matches(module, classes.get(module, "")))
            for module in sheet.modules
        ]
    )


def select_columns(sheet: Sheet, query: GridQuery) -> Indices:
    """Tokens that pass, request by request: a server interleaves them, and a reader does not."""
    columns = sheet.columns
    keep = np.ones(len(columns), bool)
    if query.request is not None:
        keep &= np.array([r == query.request for r in sheet.requests], bool)[columns["request"]]
    if query.phase:
        keep &= columns["decode"] == (query.phase == "decode")
    if query.rank is not None:
        keep &= columns["rank"] == query.rank
    if wanted := set(query.context):
        fits = [wanted <= {_pair(*item) for item in c.items()} for c in sheet.contexts]
        keep &= np.array(fits, bool)[columns["context"]]
    kept = np.flatnonzero(keep)
    return kept[np.lexsort((columns["request"][kept], columns["rank"][kept]))]


def _pair(key: str, value: ContextValue) -> str:
    return f"{key}={value}"
