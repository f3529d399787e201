"""All that is known of a module, operator or dump before it is called."""

import inspect
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from layerdiff.capture.model.parallel import Sharding
from layerdiff_core.format.limits import storable
from layerdiff_core.interrupts import pass_on_interrupt

Kind = Literal["module", "operator", "dump", "backward"]

POSITIONS = tuple(map(str, range(64)))  # later arguments and items are left out
ANY_WIDTH = -1

# Arguments and results that have no row for each token.
_IGNORED = re.compile(
    r"mask|cache|^past|layer_past|^presents?$|position_bias|alibi|attentions$|^labels$|^cu_seq"
    r"|^logits_to_keep$|^(encoder|decoder|all)_hidden_states\.|^hidden_states\."
)


@dataclass(eq=False)
class ModuleInfo:
    """The facts about one module, operator or dump. They are fixed once a tape has seen them."""

    path: str
    cls: str
    kind: Kind = "module"
    recorded: bool = True
    slots: tuple[str, ...] = POSITIONS  # for positional arguments; "" ignores one
    encoder: bool = False  # it belongs to the encoder of an encoder-decoder
    logits_width: int = 0  # a main output of this width holds logits
    router: bool = False
    pairwise: bool = False  # its rows are for pairs of positions, whatever their shape
    per_head: bool = False  # a leaf with weights or buffers; it never gets attention scores
    whole: bool = False
    sharding: Sharding | None = None
    enclosing: tuple["ModuleInfo", ...] = ()  # of a probe: the modules around it, outermost first
    is_implied: bool = False  # its call was not seen, only those of probes inside it
    is_plain: bool = field(init=False)  # its tensors need no more than a summary

    def __post_init__(self) -> None:
        self.settle()

    def settle(self) -> None:
        """Call it after changing a field."""
        special = self.logits_width or self.router or self.whole or self.sharding
        self.is_plain = not special and self.kind != "dump"


UNRECORDED = ModuleInfo("", "", recorded=False)


@lru_cache(maxsize=1 << 14)
def named_info(name: str, cls: str, kind: Kind, whole: bool) -> ModuleInfo:
    """One shared info for each name, since layouts are cached by their infos' identity."""
    return ModuleInfo(storable(name), storable(cls), kind, whole=whole)


@lru_cache(maxsize=1 << 12)
def is_ignored(slot: str) -> bool:
    return bool(_IGNORED.search(slot))


def parameter_names(module: object) -> tuple[str, ...]:
    """The positional parameters of the `forward` of a module's class."""
    cls: Any = type(module)
    return _parameter_names(cls)


@lru_cache(maxsize=1 << 10)
def _parameter_names(cls: Any) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    except (AttributeError, TypeError, ValueError) as error:
        pass_on_interrupt(error)
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


@lru_cache(maxsize=1 << 10)
def positional_slots(names: tuple[str, ...]) -> tuple[str, ...]:
    ignored = {index for index, name in enumerate(names) if is_ignored(name)}
    return tuple("" if index in ignored - {0} else slot for index, slot in enumerate(POSITIONS))


def uncompiled_path(path: str) -> str:
    """Without the levels that torch.compile adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")
