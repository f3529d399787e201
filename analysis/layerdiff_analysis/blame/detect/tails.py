"""How far healthy values reach with a given chance."""

import math
from functools import lru_cache
from statistics import NormalDist


@lru_cache(maxsize=64)
def deviations(chance: float) -> float:
    """How many standard deviations a healthy value exceeds with this chance."""
    return -NormalDist().inv_cdf(chance)


@lru_cache(maxsize=1 << 12)
def row_tail(bad: float, rows: float, chance: float) -> float:
    """What `bad` of so many healthy rows all exceed with this chance, in a row's spreads."""
    ways = math.lgamma(rows + 1) - math.lgamma(bad + 1) - math.lgamma(rows - bad + 1)
    return max((ways - math.log(chance)) / bad - math.log(2), 0.0)


def alike_row_tail(bad: int, rows: int, chance: float) -> float:
    """The same for rows that are not independent.

    Trained weights amplify a few directions, and tokens of one kind all err in the same one. So
    such rows count as fewer, and a minority may well be all of one kind.
    """
    independent = bad ** (1 / 2 if 2 * bad > rows else 1 / 3)
    return row_tail(independent, rows * independent / bad, chance)
