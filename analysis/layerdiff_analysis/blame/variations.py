"""Modules that give other bits from the same input: not batch-invariant, or not deterministic."""

import numpy as np

from layerdiff_analysis.align.graph import MatchedTensor
from layerdiff_analysis.align.module_names import role
from layerdiff_analysis.align.occurrences import TokenOccurrence
from layerdiff_analysis.align.pairing import TokenPair
from layerdiff_analysis.measure.errors import Measured
from layerdiff_analysis.read.sites import TensorSite
from layerdiff_core.models.report import Variation


class Variations:
    def __init__(self) -> None:
        # Rows with equal inputs; those that differ; those that differ though the batch was alike.
        self._counts: dict[TensorSite, np.ndarray[tuple[int], np.dtype[np.int64]]] = {}
        self._tainted: set[TensorSite] = set()

    def add(self, token_pairs: list[TokenPair], measured: Measured) -> None:
        distances = measured.distances
        alike = np.array([_shape(p.candidate[0]) == _shape(p.baseline[0]) for p in token_pairs])
        differs = distances.compared & ~distances.identical
        for row_set, node in enumerate(measured.producers):
            if node.owner is None or not all(block.is_plain for block in node.match.blocks):
                continue
            handed = np.asarray(differs[[measured.row_sets[n] for n in node.sources]].any(axis=0))
            if node.mixes_rows and handed.any():  # it may have read a row that differed
                self._tainted.add(node.site)
            equal = distances.compared[row_set] & ~handed
            varies = equal & differs[row_set]
            counts = np.array([equal.sum(), varies.sum(), (varies & alike).sum()])
            self._counts[node.site] = self._counts.get(node.site, 0) + counts

    def found(self, nodes: list[MatchedTensor], culprits: set[str]) -> list[Variation]:
        """One for each role and kind."""
        groups: dict[tuple[str, bool], Variation] = {}
        for node in nodes:
            equal, varies, alike = self._counts.get(node.site, np.zeros(3, int)).tolist()
            if not varies or node.site in self._tainted or node.owner is None:
                continue
            if (label := node.owner.label) not in culprits:
                # Attention may split its work by the other requests' lengths too.
                is_random = 2 * alike >= varies or (alike > 0 and not node.mixes_rows)
                blank = Variation(
                    kind="nondeterministic" if is_random else "batch", modules=[], rows=0, of=0
                )
                group = groups.setdefault((role(label), is_random), blank)
                group.modules += [label] * (label not in group.modules)
                group.rows, group.of = group.rows + varies, group.of + equal
        return list(groups.values())


def _shape(occurrence: TokenOccurrence) -> object:
    ref = occurrence.ref
    schedule = ref.schedule and (ref.schedule.batch_tokens, ref.schedule.graph, ref.schedule.slots)
    return len(ref.tokens), len(ref.request_names), occurrence.parts[0][1], schedule
