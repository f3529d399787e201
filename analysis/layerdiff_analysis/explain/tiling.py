"""Turning one measured chunk into a tile."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_analysis.blame.evidence import Evidence, Mark
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.measure.logits import Divergence
from layerdiff_analysis.tile import COLUMN, CellState, Tile
from layerdiff_core.records import ContextValue, TokenFlag
from layerdiff_core.rows import Rows


def make_tile(
    token_pairs: list[TokenPair],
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
    shown: dict[str, list[int]] = {}
    compared = np.asarray(d.compared.any(axis=1))
    for node, row_set in measured.row_sets.items():
        if node.site.main and compared[row_set]:
            shown.setdefault(node.site.call.label, []).append(row_set)
    lines, every = [calls[0] for calls in shown.values()], np.arange(len(token_pairs))
    worst = {
        line: np.take(calls, np.nan_to_num(measured.rel_l2[calls], nan=-1).argmax(axis=0))
        for line, calls in enumerate(shown.values())
        if len(calls) > 1
    }

    def cells(values: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        plane = values.astype(dtype, copy=False).take(lines, axis=0)
        for line, row_sets in worst.items():
            plane[line] = values[row_sets, every]
        return plane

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
        metrics = {name: cells(values, np.float32) for name, values in sources.items()}
    metrics["added"] = _added(list(shown), measured.producers, evidence)
    state = cells(state, np.uint8)
    blank = np.nonzero(state == CellState.NOT_COMPARED)
    for values in metrics.values():
        values[blank] = np.nan
    table, requests, contexts = column_table(token_pairs, tokens, output)
    return Tile(list(shown), table, requests, contexts, state, metrics)


def _added(
    modules: list[str], producers: list[MatchedTensor], evidence: Evidence
) -> np.ndarray[tuple[int, ...], np.dtype[np.float32]]:
    is_sum = (evidence.marks & int(Mark.SUM)) != 0
    with np.errstate(invalid="ignore"):
        excess = evidence.own - np.where(is_sum, 0, evidence.inherited)
    excess[(evidence.marks & int(Mark.EXCUSED)) != 0] = 0
    mixing = [node.site.id for node in producers if node.mixes_rows]
    spoiled = np.isinf(evidence.inherited[mixing]).any(axis=1, keepdims=True)
    excess[mixing] = np.where(spoiled, 0, excess[mixing])  # 0 × NaN reaches even earlier rows
    added = np.zeros((len(modules), len(evidence.token_pairs)), np.float32)
    row = {label: number for number, label in enumerate(modules)}
    for node in producers:
        if node.owner and node.owner.label in row and not node.is_choice:
            at = row[node.owner.label]
            added[at] = np.fmax(added[at], excess[node.site.id])
    return added


def column_table(
    token_pairs: list[TokenPair], tokens: Rows, output: Divergence | None
) -> tuple[Rows, list[str], list[dict[str, ContextValue]]]:
    table = np.zeros(len(token_pairs), COLUMN)
    for name in ("name", "id", "position"):
        table[name] = tokens[name]
    table["decode"] = (tokens["flags"] & int(TokenFlag.DECODE)) != 0
    requests: dict[str, int] = {}
    contexts: list[dict[str, ContextValue]] = []
    numbers = []
    for token_pair, sequence in zip(token_pairs, tokens["sequence"].tolist(), strict=True):
        ref = token_pair.candidate[0].ref
        request = ref.request_of(sequence)
        if not contexts or contexts[-1] != ref.context:
            contexts.append(ref.context)
        numbers.append(
            (ref.step, ref.rank, requests.setdefault(request, len(requests)), len(contexts) - 1)
        )
    table["step"], table["rank"], table["request"], table["context"] = np.array(numbers).T
    table["time"] = [pair.candidate[0].ref.time or np.nan for pair in token_pairs]
    table["kl"] = table["js"] = table["topk"] = np.nan
    if output:
        table["kl"], table["js"], table["topk"] = output.kl, output.js, output.topk
        table["top1_agrees"] = output.top1
    return table, list(requests), contexts
