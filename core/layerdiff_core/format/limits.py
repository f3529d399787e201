"""Bounds on outside data, set well above real use."""

FRAME_BYTES = 256 << 20
HEADER_BYTES = 64 << 20  # decompressed: the header and all layouts of one frame together
FRAME_ROWS = 1_200_000
FRAME_PASSES = 20_000
LAYOUT_CALLS = 100_000
CALL_DEPTH = 200
ROW_WIDTH = 1 << 40
NAME_LENGTH = 200  # runs, projects and tags
MODULE_LENGTH = 1_000
TAGS = 64


def storable(name: str) -> str:
    """The name as a frame can hold it."""
    return name[:MODULE_LENGTH].encode(errors="replace").decode()
