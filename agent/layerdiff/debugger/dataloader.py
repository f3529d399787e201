"""A callback before each batch that any DataLoader gives."""

from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from layerdiff.recorder import session


def on_each_batch(callback: Callable[[], None]) -> Callable[[], None]:
    """Return the function that ends the calls."""
    original = _BaseDataLoaderIter.__next__
    callbacks = [callback]

    def next_batch(self: _BaseDataLoaderIter) -> Any:
        with session.paused():  # collating is no part of either step
            batch = original(self)
        for each in callbacks:
            each()
        return batch

    def undo() -> None:
        callbacks.clear()  # another tool may have wrapped the wrapper since
        if _BaseDataLoaderIter.__next__ is next_batch:
            _BaseDataLoaderIter.__next__ = original  # type: ignore[method-assign]

    _BaseDataLoaderIter.__next__ = next_batch  # type: ignore[method-assign]
    return undo
