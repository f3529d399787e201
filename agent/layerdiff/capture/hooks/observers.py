"""Lets checks, analysis hooks and the debugger see the module calls that `eager` intercepts.

An observer is called in place of a module, as `observer(module, call, args, kwargs)`. It returns
`call()`, or a replacement. From the outside in, a call passes through the recording, the observers
of every module, its own observers (the newest first), and the user's hooks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from torch.nn import Module

Observer = Callable[[Module, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]

ATTRIBUTE = "_layerdiff_observers"


class _Own:
    """One module's observers. The module holds them, so that they are freed with it."""

    def __init__(self, module: Module) -> None:
        # A shallow copy of the module, such as a DataParallel replica, shares this object.
        self.owner = id(module)
        self.observers: tuple[Observer, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # observers do not follow a module into a pickle or a deep copy


_everywhere: tuple[Observer, ...] = ()  # replaced, never changed, since other threads read it
_in_use: WeakSet[_Own] = WeakSet()


def add(observer: Observer, module: Module | None) -> None:
    global _everywhere
    if module is None:
        _everywhere += (observer,)
        return
    own = vars(module).get(ATTRIBUTE)
    if not (isinstance(own, _Own) and own.owner == id(module)):
        _in_use.add(own := _Own(module))
        vars(module)[ATTRIBUTE] = own
    own.observers += (observer,)


def remove(observer: Observer, module: Module | None) -> None:
    global _everywhere
    if module is None:
        _everywhere = tuple(each for each in _everywhere if each is not observer)
    elif isinstance(own := vars(module).get(ATTRIBUTE), _Own):
        own.observers = tuple(each for each in own.observers if each is not observer)
        if not own.observers:
            _in_use.discard(vars(module).pop(ATTRIBUTE))


def exist() -> bool:
    return bool(_everywhere or _in_use)


def run(original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
    own = vars(module).get(ATTRIBUTE)
    call = partial(original, module, *args, **kwargs)
    for observer in (*(own.observers if own and own.owner == id(module) else ()), *_everywhere):
        call = partial(observer, module, call, args, kwargs)
    return call()
