"""Taking a frame apart and sealing it again, so that damage gets past the checksum."""

import json
import struct
import zlib

_PREFIX = struct.Struct("<4sIIIQ")


def sealed(head, body):
    return _PREFIX.pack(b"LDFR", 1, zlib.crc32(head + body), len(head), len(body)) + head + body


def sections(data):
    """The compressed header, and the body."""
    end = _PREFIX.size + _PREFIX.unpack_from(data)[3]
    return data[_PREFIX.size : end], data[end:]


def rewritten(data, change):
    """A frame with one layout, after `change(header, layout)` has edited their JSON in place."""
    head, body = sections(data)
    header = json.loads(zlib.decompress(head))
    (size,) = header["layouts"]
    layout = json.loads(zlib.decompress(body[:size]))
    change(header, layout)
    packed = zlib.compress(json.dumps(layout).encode())
    if header.get("layouts") == [size]:
        header["layouts"] = [len(packed)]
    return sealed(zlib.compress(json.dumps(header).encode()), packed + body[size:])
