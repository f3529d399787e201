"""Taking a frame apart and sealing it again, so that damage gets past the checksums."""

import json
import struct
import zlib
from typing import NamedTuple

import numpy as np

from layerdiff_core.format.codec import encode_frame

_PREFIX, _SIZES = struct.Struct("<4sIIIQ"), struct.Struct("<III")


class Sections(NamedTuple):
    header: bytes
    rest: bytes = b""  # of the index; in version 1, all that follows the header
    body: bytes = b""
    table: bytes = b""
    version: int = 2

    def sealed(self):
        header, rest, body, table, version = self
        if version == 1:
            checksum = zlib.crc32(header + rest)
            return _PREFIX.pack(b"LDFR", 1, checksum, len(header), len(rest)) + header + rest
        body += table
        index = _SIZES.pack(zlib.crc32(body), len(table), len(header)) + header + rest
        return _PREFIX.pack(b"LDFR", 2, zlib.crc32(index), len(index), len(body)) + index + body


def sections(data):
    _, version, _, size, _ = _PREFIX.unpack_from(data)
    first, body = data[_PREFIX.size : _PREFIX.size + size], data[_PREFIX.size + size :]
    if version == 1:
        return Sections(first, body, version=1)
    _, table, header = _SIZES.unpack_from(first)
    index = first[_SIZES.size :]
    return Sections(index[:header], index[header:], body[:-table], body[-table:])


def rewritten(data, change):
    """A frame with one layout, after `change(header, layout)` has edited their JSON in place."""
    parts = sections(data)
    header = json.loads(zlib.decompress(parts.header))
    (size,) = header["layouts"]
    layout = json.loads(zlib.decompress(parts.rest[:size]))
    change(header, layout)
    packed = zlib.compress(json.dumps(layout).encode())
    if header.get("layouts") == [size]:
        header["layouts"] = [len(packed)]
    return parts._replace(header=_deflated(header), rest=packed + parts.rest[size:]).sealed()


def encode_version_1(frame):
    """The frame as the first agents wrote it, with float32 sums in every row."""
    parts = sections(encode_frame(frame))
    header = json.loads(zlib.decompress(parts.header))
    rows = np.frombuffer(b"".join(item.rows.tobytes() for item in frame.passes), np.uint8)
    records, counts = np.split(rows.reshape(-1, 200), [176], axis=1)
    rest = [parts.rest[: sum(header["layouts"])], zlib.compress(counts.tobytes()), records]
    for item in frame.passes:
        rest += [item.tokens, item.axes.astype("<i4"), item.top, item.conditions, item.whole]
    header["counts"] = len(rest[1])
    joined = b"".join(part if isinstance(part, bytes) else part.tobytes() for part in rest)
    return Sections(_deflated(header), joined, version=1).sealed()


def _deflated(header):
    return zlib.compress(json.dumps(header).encode())
