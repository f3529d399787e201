"""Which requests `LAYERDIFF_SAMPLE` records. Runs agree only while this formula stays as it is."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np


def is_sampled(prompt: Sequence[int], share: float) -> bool:
    """The prompts of a small share are among those of a larger one."""
    if share >= 1:
        return True
    digest = blake2b(np.asarray(prompt, "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little") < share * 2.0**64
