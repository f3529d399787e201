"""The model of healthy error, and every number in it. docs/verdicts.md explains it.

A row's error is predicted from what it inherits and from both runs' rounding. The logarithm of
error over prediction is the sum of three independent parts: one for the module's role, one for
the module itself, and one for the row. `python -m benchmarks.accuracy --calibrate` measures them.
"""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

from layerdiff_core.rows import BUCKETS
from layerdiff_server.analysis.align.code_kinds import CodeKind

FALSE_ALARM_RATE = 1e-3  # for one comparison of healthy runs, shared among all its tests
CHOICES_SHARE = 0.1  # of that rate
TESTS_PER_TENSOR = 16  # groups of rows, and counts of bad rows in each

ONE_ROUNDING = 0.42  # the RMS of its relative error, in units of roundoff
SKETCH_SPREAD = (2 * BUCKETS) ** -0.5  # of the logarithm of a norm that a sketch estimates


class Noise(NamedTuple):
    roundings: float  # of one kernel in each run, added up
    amplification: float  # of inherited error, beyond what magnitudes foretell
    role: float  # standard deviations, in the logarithm
    module: float
    row: float  # the scale of an exponential tail, the sketch's own error included
    after_fault: float  # a fault's error has structure, which spreads the first three by this much


NOISE: dict[CodeKind, Noise] = {
    "lookup": Noise(4, 1.0, 0.06, 0.06, 0.05, 1.0),
    "sum": Noise(6, 1.0, 0.06, 0.06, 0.05, 1.0),
    "matrix": Noise(4, 1.0, 0.09, 0.14, 0.10, 1.5),
    "scaling": Noise(8, 1.0, 0.08, 0.09, 0.10, 1.8),
    "elementwise": Noise(6, 1.0, 0.12, 0.08, 0.08, 1.6),
    "gated": Noise(6, 1.1, 0.10, 0.12, 0.15, 1.7),
    "experts": Noise(16, 1.5, 0.11, 0.10, 0.11, 1.6),
    "convolution": Noise(6, 1.0, 0.16, 0.18, 0.11, 1.5),
    "mixing": Noise(16, 1.0, 0.14, 0.17, 0.12, 1.6),
    "opaque": Noise(16, 1.0, 0.16, 0.20, 0.12, 1.6),
}
# Where rounding alone is predicted and no code amplifies it, little is unknown.
ROUNDING = Noise(0, 1.0, 0.05, 0.05, 0.04, 1.0)
BOUNDED_ROUNDING: frozenset[CodeKind] = frozenset({"lookup", "sum", "matrix"})
WEIGHTED: frozenset[CodeKind] = frozenset({"matrix", "scaling"})
MEASURED = 0.08  # the spread between two healthy runs' gains in one module
MEASURED_ROLE = 0.03  # and in the mean over a role's modules

USUAL_SCORE = 2.0  # the spread of attention scores up to which a softmax amplifies nothing
HIGHEST_FLOOR = 0.1  # of the rounding that large scores can excuse
BROKEN = 0.3  # attention that is this far off is a finding, whatever its excuse
MOST_AMPLIFICATION = 16.0
FAR_OFF = 0.6  # an inherited error beyond which code no longer responds in proportion
NEAR_TIES = 4.0  # in sharp attention, a row whose top scores are close errs this much more
MASSIVE = 3.0  # a matrix scales no ordinary row by this much more than it scales most
ONE_BAD_ROW = 4.0  # every row may attend to one that is broken, and inherit its error over this
NARROW = 8  # a row of few columns can cancel to nearly nothing
STEADY_GAIN = 4.0  # a row's length must move this many times more than its inputs' and its peers'
STEADY_SCATTER = 3.0  # and than it scatters from row to row
REPEAT_CHANCE = 0.05  # that a healthy next layer looks as if it had its predecessor's fault
SUSTAINED = 0.8  # of later layers keep the first one's error, if its fault repeats
VANISHES = 5.0  # a child's difference is this many times its parent's, if the two offset each other
LOOP_GAIN = 4.0  # of error, from one step's tensors to the next step's input
OUTPUT_DRIFT = 5.0  # the output's error over all roundings before it, added up
FLIPS_SPREAD = 2.0  # biases and groups make a router flip up to this much more than its scores do
FLIPS_PER_ERROR = 6.0  # for each choice made from scores that were not recorded


def deviations(chance: float) -> float:
    """How many standard deviations a healthy value exceeds with this chance."""
    return -NormalDist().inv_cdf(chance)


@lru_cache(maxsize=1 << 12)
def row_tail(bad: float, rows: float, chance: float) -> float:
    """In units of `Noise.row`: what `bad` of so many healthy rows all exceed with this chance."""
    ways = math.lgamma(rows + 1) - math.lgamma(bad + 1) - math.lgamma(rows - bad + 1)
    return max((ways - math.log(chance)) / bad - math.log(2), 0.0)


def alike_row_tail(bad: int, rows: int, chance: float) -> float:
    """Trained weights amplify a few directions, and tokens of one kind all err in the same one.

    So such rows count as fewer independent ones, and a minority may well be all of one kind.
    """
    independent = bad ** (1 / 2 if 2 * bad > rows else 1 / 3)
    return row_tail(independent, rows * independent / bad, chance)
