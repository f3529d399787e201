"""Measures the spreads of `blame/noise.py` on healthy pairs."""

from collections import defaultdict

import numpy as np

from layerdiff_server.analysis.blame import noise
from layerdiff_server.analysis.blame.expected import Expected

_TAIL = 0.01  # spreads are fitted to the upper tail, since only that can raise an alarm


class Calibration:
    def __init__(self) -> None:
        self._roles, self._modules, self._rows = (defaultdict(list) for _ in range(3))

    def add(self, expected: Expected) -> None:
        peers = defaultdict(list)
        for node in expected.nodes:
            at = node.site.id
            if node.owner and expected.median_gain(node) and node.site.width >= 32:
                kind = "sum" if expected.is_sum[at].mean() > 0.5 else node.code_kind
                centre = np.log(expected.gain_medians[at])
                peers[kind, node.role].append(centre)
                with np.errstate(all="ignore"):
                    worst = np.hypot(expected.worst[at], expected.evidence.floor[at])
                    rows = np.log(expected.evidence.own[at] / worst)[expected.judged[at]]
                self._rows[kind].append(rows - max(centre, 0))
        for (kind, _), centres in peers.items():
            self._roles[kind].append(np.median(centres))
            self._modules[kind] += [centre - max(np.median(centres), 0) for centre in centres]

    def table(self) -> str:
        lines = ["| Code | Modules | Median gain | Role | Module | Row |", "|---" * 6 + "|"]
        for kind, roles in sorted(self._roles.items()):
            modules, rows = self._modules[kind], np.concatenate(self._rows[kind])
            spreads = [
                np.quantile(each, 1 - _TAIL) / noise.deviations(_TAIL) for each in (roles, modules)
            ]
            spreads.append(
                np.quantile(rows[np.isfinite(rows)], 1 - _TAIL**2) / -np.log(2 * _TAIL**2)
            )
            cells = (f"{max(value, 0):.2f}" for value in (np.exp(np.median(roles)), *spreads))
            lines.append(f"| {kind} | {len(modules):,} | " + " | ".join(cells) + " |")
        return "\n".join(lines)
