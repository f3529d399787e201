"""A module hook that does not follow its model into a pickle or a deep copy."""

from collections.abc import Callable
from typing import Any


class TransientHook:
    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return None if self._function is None else self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return TransientHook, ()  # a closure would make the host's torch.save(model) raise
