"""Memory for a frame's bytes."""

from collections.abc import Callable

import numpy as np

Bytes = bytes | memoryview

_PIECE_BYTES = 2 << 20


def read_into_new(read: Callable[[int], bytes], size: int) -> Bytes:
    """Read so many bytes, or fewer if they end.

    NumPy asks for huge pages. A large `bytes` spends twice as long on page faults as on reading.
    """
    if size <= _PIECE_BYTES:
        return read(size)
    buffer, end = np.empty(size, np.uint8).data, 0
    while piece := read(min(_PIECE_BYTES, size - end)):
        buffer[end : end + len(piece)] = piece
        end += len(piece)
    return buffer[:end]
