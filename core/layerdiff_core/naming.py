"""Names for token rows. Stored runs match only while these formulas stay as they are."""

from collections.abc import Iterable
from hashlib import blake2b

_MASK = (1 << 64) - 1


def seed_name(*conditions: str | int) -> int:
    """The start of a chain. Pass whatever else conditions the rows, such as an adapter's name."""
    text = "\0".join(map(str, conditions)).encode(errors="replace")
    return int.from_bytes(blake2b(text, digest_size=8).digest(), "little")


def lora_conditions(adapter: str) -> tuple[str, ...]:
    """For `seed_name`. Without an adapter there are none."""
    return ("lora", adapter) if adapter else ()


def chain_names(previous: int, ids: Iterable[int]) -> list[int]:
    """The name of each token of a causal sequence, continuing from a name or a seed."""
    names = []
    for token in ids:
        # The finalizer of SplitMix64.
        mixed = (previous + (token + 1) * 0x9E3779B97F4A7C15) & _MASK
        mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
        previous = mixed ^ (mixed >> 31)
        names.append(previous)
    return names


def bidirectional_names(seed: int, ids: list[int]) -> list[int]:
    """The name of each token of a sequence whose rows all depend on the whole of it."""
    whole = chain_names(seed, ids)[-1] if ids else seed
    return chain_names(seed_name("bidirectional", whole), range(len(ids)))


def anonymous_names(count: int, *place: str | int) -> list[int]:
    """Names for rows with no token ids. `place` must not depend on batch slot or process."""
    return chain_names(seed_name("anonymous", *place), range(count))
