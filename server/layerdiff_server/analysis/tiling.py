"""Turning one measured chunk into a tile."""

import numpy as np

from layerdiff_core.records import ContextValue, TokenFlag
from layerdiff_core.rows import Rows
from layerdiff_server.analysis.evidence import Evidence, Mark
from layerdiff_server.analysis.graph import Node
from layerdiff_server.analysis.logits import Divergence
from layerdiff_server.analysis.measure import Measured
from layerdiff_server.analysis.pairing import Column
from layerdiff_server.analysis.tile import COLUMN, CellState, Tile


def make_tile(
    columns: list[Column],
    tokens: Rows,
    measured: Measured,
    evidence: Evidence,
    output: Divergence | None,
) -> Tile:
    d = measured.distances
    state = np.select(
        [~d.compared, d.nonfinite, d.all_zero, d.identical],
        [CellState.NOT_COMPARED, CellState.NONFINITE, CellState.ALL_ZERO, CellState.IDENTICAL],
        CellState.DIFFERS,
    ).astype(np.uint8)

    # A module that is called several times shows its worst call for each token.
    shown: dict[str, np.ndarray[tuple[int], np.dtype[np.intp]]] = {}
    every = np.arange(len(columns))
    badness = np.nan_to_num(measured.rel_l2, nan=-1)
    compared = np.asarray(d.compared.any(axis=1))
    for node, unit in measured.units.items():
        if node.site.main and compared[unit]:
            units = shown.setdefault(node.site.call.label, np.full(len(columns), unit))
            units[badness[unit] > badness[units, every]] = unit
    cells = np.array(list(shown.values()), np.intp).reshape(-1, len(columns)) * len(columns) + every

    with np.errstate(all="ignore"):
        sources = {
            "rel_l2": measured.rel_l2,
            "norm_ratio": np.where(
                d.baseline + d.candidate > 0, np.sqrt(d.candidate / d.baseline), 1
            ),
            "max_abs_lower": d.max_abs,
            "baseline_norm": np.sqrt(d.baseline),
            "baseline_min": d.baseline_min,
            "baseline_max": d.baseline_max,
            "candidate_min": d.candidate_min,
            "candidate_max": d.candidate_max,
        }
        metrics = {name: values.astype(np.float32).take(cells) for name, values in sources.items()}
    metrics["added"] = _added(list(shown), measured.makers, evidence)
    state = state.take(cells)
    for values in metrics.values():
        values[state == CellState.NOT_COMPARED] = np.nan
    table, requests, contexts = _column_table(columns, tokens, output)
    return Tile(list(shown), table, requests, contexts, state, metrics)


def _added(
    modules: list[str], makers: list[Node], evidence: Evidence
) -> np.ndarray[tuple[int, ...], np.dtype[np.float32]]:
    is_sum = (evidence.marks & int(Mark.SUM)) != 0
    with np.errstate(invalid="ignore"):
        excess = evidence.own - np.where(is_sum, 0, evidence.inherited)
    excess[(evidence.marks & int(Mark.EXCUSED)) != 0] = 0
    added = np.zeros((len(modules), len(evidence.columns)), np.float32)
    row = {label: number for number, label in enumerate(modules)}
    for node in makers:
        if node.owner and node.owner.label in row and not node.is_decision:
            at = row[node.owner.label]
            added[at] = np.fmax(added[at], excess[node.site.id])
    return added


def _column_table(
    columns: list[Column], tokens: Rows, output: Divergence | None
) -> tuple[Rows, list[str], list[dict[str, ContextValue]]]:
    table = np.zeros(len(columns), COLUMN)
    for name in ("name", "id", "position"):
        table[name] = tokens[name]
    table["decode"] = (tokens["flags"] & int(TokenFlag.DECODE)) != 0
    requests: dict[str, int] = {}
    contexts: list[dict[str, ContextValue]] = []
    numbers = []
    for column, sequence in zip(columns, tokens["sequence"].tolist(), strict=True):
        ref = column.candidate[0].ref
        request = ref.requests[sequence] if ref.requests else f"sequence {sequence}"
        if not contexts or contexts[-1] != ref.context:
            contexts.append(ref.context)
        numbers.append(
            (ref.step, ref.rank, requests.setdefault(request, len(requests)), len(contexts) - 1)
        )
    table["step"], table["rank"], table["request"], table["context"] = np.array(numbers).T
    table["kl"] = table["js"] = table["topk"] = np.nan
    if output:
        table["kl"], table["js"], table["topk"] = output.kl, output.js, output.topk
        table["top1_agrees"] = output.top1
    return table, list(requests), contexts
