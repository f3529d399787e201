"""The model of healthy error, with the numbers that predict, detect and attribute use.

docs/verdicts.md explains it. A row's error is predicted from what it inherits and from both runs'
rounding. The logarithm of error over prediction is the sum of three independent parts: one for the
module's role, one for the module itself, and one for the row.
"""

from dataclasses import dataclass

from layerdiff_analysis.align.code_kinds import MIXES_ROWS, CodeKind

FALSE_ALARM_RATE = 1e-3  # for one comparison of healthy runs, shared among all its tests


@dataclass(frozen=True)
class NoiseModel:
    # The standard deviation of the logarithm of a module's gain. Its role has half the variance.
    # `python -m benchmarks.accuracy` fits the first two.
    row_wise: float = 0.183  # for code that reads one row at a time
    mixing: float = 0.212  # for code that may read other rows
    rounding: float = 0.07  # where nothing is inherited, and so little is unknown
    row_share: float = 0.6  # the scale of a row's exponential tail, over its module's spread
    after_fault: float = 1.6  # a fault's error has structure, which widens the spreads

    # Predict
    one_rounding: float = 0.42  # the RMS of its relative error, in units of roundoff
    product_roundings: int = 4  # of a matrix product or a lookup, in both runs together
    kernel_roundings: int = 7  # of another single kernel
    block_roundings: int = 16  # of code with several kernels
    per_hidden: float = 1.2  # the rounding of each module that was not compared, in kernels
    most_hidden: float = 5.0  # and of all of them
    most_amplification: float = 16.0
    normal_peak: float = 3.5  # a normal row's largest value over its RMS
    usual_score: float = 2.0  # the spread of attention scores up to which softmax amplifies nothing
    sharp: float = 4.0  # the amplification at which the report speaks of large scores
    highest_floor: float = 0.1  # of the rounding that large scores can excuse
    one_bad_row: float = 4.0  # a row that attends to a broken one inherits its error over this
    flips_per_error: float = 6.0  # for each choice made from scores that were not recorded

    # Detect
    choices_share: float = 0.1  # of the false alarms
    tests_per_tensor: int = 16  # groups of rows, and counts of bad rows in each
    least_peers: int = 4  # layers of one role that show what is usual for it
    measured: float = 0.08  # the spread between two healthy runs' gains in one module
    measured_role: float = 0.03  # and in the mean over a role's modules
    alike: float = 2.0  # a floor measured at an error this many times another says little of it
    narrow: int = 8  # a row of few columns can cancel to nearly nothing
    broken: float = 0.3  # attention that is this far off is a finding, whatever its excuse
    least_rows: int = 8  # for a statement about rows' lengths
    least_width: int = 32
    steady_gain: float = 4.0  # a row's length must move this many times more than its inputs'
    steady_inherited: float = 0.8  # and more than this share of the error that it inherits
    steady_after_fault: float = 2.0  # or this share, if that error is a fault's
    flips_spread: float = 2.0  # biases and groups make a router flip more than its scores do

    # Attribute
    repeat_chance: float = 0.05  # that a healthy next layer looks as if it had the same fault
    sustained: float = 0.8  # of later layers keep the first one's error, if its fault repeats
    kept: float = 0.9  # of that error, for a layer to count as keeping it
    saturated: float = 0.7  # error cannot grow much beyond this, whatever a module adds
    like_fault: float = 8.0  # one fault's gain varies by less than this from layer to layer
    weights_show: float = 8.0  # a changed matrix moves the output by its change over at most this
    far_over_limit: float = 3.0  # times a user's limit: more than rows and sketches scatter
    vanishes: float = 5.0  # a child's difference over its parent's, if the two offset each other
    loop_gain: float = 4.0  # of error, from one step's tensors to the next step's input
    output_drift: float = 5.0  # the output's error over all roundings before it, added up

    def spread(self, kind: CodeKind) -> float:
        if kind == "lookup":
            return self.rounding
        return self.mixing if kind in MIXES_ROWS else self.row_wise

    def roundings(self, kind: CodeKind) -> int:
        if kind in ("lookup", "matrix"):
            return self.product_roundings
        is_block = kind in ("experts", "mixing", "opaque")
        return self.block_roundings if is_block else self.kernel_roundings


NOISE = NoiseModel()
