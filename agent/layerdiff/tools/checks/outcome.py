"""What one examined call comes to."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Outcome:
    """The row that came closest to its limit, or went furthest beyond it."""

    passed: bool
    product: str  # "output", or another tensor that the call's own code made
    row: int = 0
    error: float = 0.0
    limit: float = 1.0
    failed_rows: int = 0
    rows: int = 0
    cause: str = ""  # in place of the usual "differs from the reference"
    pair: tuple[Tensor, Tensor] | None = None  # that row in the reference, and as observed

    @property
    def severity(self) -> tuple[bool, float]:
        return not self.passed, self.error / self.limit if self.limit else self.error

    def describe(self) -> str:
        if self.passed:
            return ""
        text = f"{self.product} {self.cause or 'differs from the reference'}"
        if not self.rows:
            return text
        text += f" in {self.failed_rows} of {self.rows} rows"
        if self.error == float("inf"):
            return f"{text}; in row {self.row}, only one side has NaN or Inf"
        return (
            f"{text}; row {self.row} is off by {self.error:.3g}, and the limit is {self.limit:.3g}"
        )
