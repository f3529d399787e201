"""The promise that token names make: rows with equal names are the same, up to rounding."""

import numpy as np
import torch


def ids(*lengths, seed=0):
    """Random token ids, none of them 0."""
    shape = lengths if len(lengths) > 1 else (1, *lengths)
    return torch.randint(1, 120, shape, generator=torch.Generator().manual_seed(seed))


def shared_tokens(baseline, candidate, ignore=()):
    """Check all rows of equal name in both runs, and count such names for each module."""
    assert not baseline.events("loss") and not candidate.events("loss")
    counts = {}
    for module in {call.module for _, call in candidate.calls() if call.outputs} - set(ignore):
        theirs, ours = baseline.rows(module), candidate.rows(module)
        for name in theirs.keys() & ours.keys():
            for row in ours[name]:
                # A shared module's calls all have the token's name.
                error = min(np.abs(row["buckets"] - each["buckets"]).max() for each in theirs[name])
                assert error <= 1e-3 * (1 + row["norm"]), f"{module} differs under one name"
        counts[module] = len(theirs.keys() & ours.keys())
    return counts
