"""A progress bar on standard error."""

import sys

from tqdm import tqdm

_LOG_SECONDS = 10.0  # between updates, where standard error is no terminal


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """Call it with a fraction. With `transient`, quick work shows nothing and leaves nothing."""

    def __init__(self, label: str, *, transient: bool = False) -> None:
        pause = 0.2 if sys.stderr.isatty() else _LOG_SECONDS
        super().__init__(
            desc=label,
            total=1.0,
            bar_format="{l_bar}{bar:30}| {remaining}",
            leave=not transient,
            delay=pause * transient,
            mininterval=pause,
            miniters=0,
        )

    def __call__(self, fraction: float) -> None:
        self.update(min(max(fraction, 0.0), 0.999) - self.n)

    def __exit__(self, error: object, *details: object) -> None:
        self.n = self.n if error else 1.0
        self.close()
