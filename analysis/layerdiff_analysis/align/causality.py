"""Where one run's agent knew that the model is causal, and the other's could not tell."""

import numpy as np

from layerdiff_analysis.read.run_index import PassRef
from layerdiff_core.naming import bidirectional_names, chain_names, seed_name
from layerdiff_core.records import TokenFlag

_UNNAMED = int(TokenFlag.PADDING | TokenFlag.ANONYMOUS)


def is_causal(passes: list[PassRef]) -> bool | None:
    """None if there are no token ids, or both kinds of sequence."""
    kinds = set()
    for ref in passes:
        flags = ref.tokens["flags"]
        kinds.update((flags[flags & _UNNAMED == 0] & int(TokenFlag.BIDIRECTIONAL) == 0).tolist())
    return kinds.pop() if len(kinds) == 1 else None


def rename_as_causal(passes: list[PassRef]) -> None:
    """If the model is not causal after all, its attention is then named as the fault."""
    seed = seed_name()
    for ref in passes:
        tokens = ref.tokens
        named = tokens["flags"] & _UNNAMED == 0
        for sequence in np.unique(tokens["sequence"][named]).tolist():
            at = np.flatnonzero(named & (tokens["sequence"] == sequence))
            ids = tokens["id"][at].tolist()
            if tokens["name"][at].tolist() == bidirectional_names(seed, ids):
                names = chain_names(seed, ids)
                tokens["name"][at], tokens["previous"][at] = names, [0, *names[:-1]]
                tokens["flags"][at] &= ~np.uint32(TokenFlag.BIDIRECTIONAL)
