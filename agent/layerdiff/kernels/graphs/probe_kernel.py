"""The probe: copies chosen rows to the stage, as a table on the device tells it to.

A graph fixes a kernel's arguments for good. The table can change before each replay.
"""

import triton
import triton.language as tl

from layerdiff.kernels.graphs.copies import COPY, TABLE_LINES

WORDS = tl.constexpr(COPY.itemsize // 8)
PROBE, SOURCE, TARGET, PICKS, ROWS, ROW_BYTES = (
    tl.constexpr(COPY.names.index(name))
    for name in ("probe", "source", "target", "picks", "rows", "row_bytes")
)
ROW_RUN, ROW_STRIDES, ITEM_RUN, ITEM_STRIDES, ITEM_BYTES = (
    tl.constexpr(COPY.fields[name][1] // 8)
    for name in ("row_run", "row_strides", "item_run", "item_strides", "item_bytes")
)
LINES = tl.constexpr(TABLE_LINES)
BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["table", "number"])
def copy_rows(table, number: tl.int64):
    """The grid is (parts of a row, rows, copies). It loops where it is too small."""
    copy = table + (number % LINES + tl.program_id(2)) * WORDS
    probe, count, size = tl.load(copy + PROBE), tl.load(copy + ROWS), tl.load(copy + ROW_BYTES)
    base, target, picks = tl.load(copy + SOURCE), tl.load(copy + TARGET), tl.load(copy + PICKS)
    run = tl.load(copy + ROW_RUN).to(tl.int32)
    outer, inner = tl.load(copy + ROW_STRIDES), tl.load(copy + ROW_STRIDES + 1)
    item_run = tl.load(copy + ITEM_RUN)
    place = tl.program_id(1)
    while (probe == number) & (place < count):
        row = place
        if picks != 0:
            row = tl.load(picks.to(tl.pointer_type(tl.int64)) + place).to(tl.int32)
        source = base + (row // run) * outer + (row % run) * inner
        if (item_run == 0) & ((source | size) % 16 == 0):
            _copy_vectors(source, target + place * size, size // 16)
        else:
            _copy_bytes(copy, source, target + place * size, size, item_run)
        place += tl.num_programs(1)


@triton.jit
def _copy_vectors(source, target, count):
    source, target = source.to(tl.pointer_type(tl.int32)), target.to(tl.pointer_type(tl.int32))
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:
        vector = start + tl.arange(0, BLOCK)[:, None]
        word = vector * 4 + tl.arange(0, 4)[None, :]
        values = tl.load(tl.multiple_of(source + word, (1, 16)), mask=vector < count)
        tl.store(tl.multiple_of(target + word, (1, 16)), values, mask=vector < count)
        start += tl.num_programs(0) * BLOCK


@triton.jit
def _copy_bytes(copy, source, target, count, run):
    source, target = source.to(tl.pointer_type(tl.int8)), target.to(tl.pointer_type(tl.int8))
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < count:
        byte = start + tl.arange(0, BLOCK)
        at = byte
        if run != 0:
            size = tl.load(copy + ITEM_BYTES)
            outer, inner = tl.load(copy + ITEM_STRIDES), tl.load(copy + ITEM_STRIDES + 1)
            at = byte // size // run * outer + byte // size % run * inner + byte % size
        tl.store(target + byte, tl.load(source + at, mask=byte < count), mask=byte < count)
        start += tl.num_programs(0) * BLOCK
