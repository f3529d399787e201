"""The fused GPU kernel. One program reads one row once and writes its whole `ROW`."""

import triton
import triton.language as tl

from layerdiff_core import rows

BUCKETS = tl.constexpr(rows.BUCKETS)
BANDS = tl.constexpr(rows.BANDS)
MASK_MAGNITUDE = tl.constexpr(rows.MASK_MAGNITUDE)
MASK_INTEGER = tl.constexpr(int(rows.MASK_MAGNITUDE))
FLOAT16_MASK = tl.constexpr(rows.FLOAT16_MASK)
CANONICAL_NAN = tl.constexpr(rows.CANONICAL_NAN)
HIGH_WORD_FACTOR = tl.constexpr(rows.HIGH_WORD_FACTOR)
INFINITY_BITS = tl.constexpr(0x7F800000)

# Offsets in a `ROW`, in 32-bit words.
ROW_WORDS = tl.constexpr(rows.ROW.itemsize // 4)
AT_BUCKETS = tl.constexpr(2)
AT_BANDS = tl.constexpr(2 + rows.BUCKETS)
AT_NORM = tl.constexpr(2 + rows.BUCKETS + rows.BANDS)
AT_COUNTS = tl.constexpr(5 + rows.BUCKETS + rows.BANDS)

LINES = tl.constexpr(4)  # runs of 31 columns that each band advances by in one step
# The squares of values below TINY would underflow, so they are also summed scaled up.
TINY = tl.constexpr(2.0**-50)
TINY_SCALE = tl.constexpr(2.0**90)


@triton.jit
def _decode(raw):
    """Each element as a float32, as a word for the hash, and whether it is a mask value."""
    if raw.dtype.is_int():
        wide = raw.to(tl.int64)
        value = wide.to(tl.float32)
        word = (wide + (wide >> 32) * HIGH_WORD_FACTOR).to(tl.int32)
        masked = (wide >= MASK_INTEGER) | (wide <= -MASK_INTEGER)
    else:
        if raw.dtype.is_bf16():
            word = raw.to(tl.int16, bitcast=True).to(tl.int32) << 16
        else:
            word = raw.to(tl.float32).to(tl.int32, bitcast=True)
        value = word.to(tl.float32, bitcast=True)
        magnitude = word & 0x7FFFFFFF
        word = tl.where(magnitude > INFINITY_BITS, CANONICAL_NAN, word)
        if raw.dtype.is_fp16():
            masked = value == FLOAT16_MASK
        else:
            masked = (magnitude < INFINITY_BITS) & (tl.abs(value) >= MASK_MAGNITUDE)
    return value, word, masked


@triton.jit
def _column_keys(column):
    key = (column + 1).to(tl.uint32) * tl.full((), 0x9E3779B1, tl.uint32)
    key = (key ^ (key >> 15)) * tl.full((), 0x85EBCA6B, tl.uint32)
    return ((key ^ (key >> 13)) | 1).to(tl.int32, bitcast=True)


@triton.jit
def _store_floats(pointer, values, mask=None):
    tl.store(pointer, values.to(tl.int32, bitcast=True), mask=mask)


# Not specialized, so that one compilation for each dtype serves every shape and address.
@triton.jit(do_not_specialize=["source", "results", "first", "stride", "start", "width"])
def summarize_rows(
    source, results, first: tl.int64, stride: tl.int64, start: tl.int64, width: tl.int32
):
    row = tl.program_id(0).to(tl.int64)
    source += row * stride + start
    results += (first + row) * ROW_WORDS

    # A tile is [band, line, bucket], so one accumulator yields both the bands and the buckets.
    band = tl.arange(0, BANDS)[:, None, None]
    line = tl.arange(0, LINES)[None, :, None]
    bucket = tl.arange(0, 32)[None, None, :]
    band_start = (band * width + BANDS - 1) // BANDS
    band_stop = ((band + 1) * width + BANDS - 1) // BANDS
    column = (band_start // BUCKETS + line) * BUCKETS + bucket

    sums = tl.zeros((BANDS, LINES, 32), tl.float32)
    squares, tiny_squares = sums, sums
    low, high = sums + float("inf"), sums - float("inf")
    hashes = tl.zeros((BANDS, LINES, 32), tl.int64)
    nans = tl.zeros((BANDS, LINES, 32), tl.int32)
    posinfs, neginfs, zeros, masks = nans, nans, nans, nans

    columns_left = tl.cdiv(width, BANDS) + BUCKETS - 1
    while columns_left > 0:
        present = (bucket < BUCKETS) & (column >= band_start) & (column < band_stop)
        value, word, masked = _decode(tl.load(source + column, mask=present, other=0))
        bits = value.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        ordinary = present & (magnitude < INFINITY_BITS) & ~masked
        kept = tl.where(ordinary, value, 0.0)
        tiny = tl.where(tl.abs(kept) < TINY, kept, 0.0) * TINY_SCALE

        hashes += word.to(tl.int64) * _column_keys(column).to(tl.int64)
        sums += kept
        squares += kept * kept
        tiny_squares += tiny * tiny
        low = tl.where(ordinary, tl.minimum(low, kept), low)
        high = tl.where(ordinary, tl.maximum(high, kept), high)
        nans += (magnitude > INFINITY_BITS).to(tl.int32)
        posinfs += (bits == INFINITY_BITS).to(tl.int32)
        neginfs += ((magnitude == INFINITY_BITS) & (bits < 0)).to(tl.int32)
        zeros += (present & (magnitude == 0)).to(tl.int32)
        masks += masked.to(tl.int32)
        column += LINES * BUCKETS
        columns_left -= LINES * BUCKETS

    row_hash = tl.sum(hashes)
    tl.store(results, row_hash.to(tl.int32))
    tl.store(results + 1, (row_hash >> 32).to(tl.int32))

    grid, place = tl.sum(sums, axis=1), tl.arange(0, 32)
    _store_floats(results + AT_BUCKETS + place, tl.sum(grid, axis=0), place < BUCKETS)
    _store_floats(results + AT_BANDS + tl.arange(0, BANDS), tl.sum(grid, axis=1))

    least, most = tl.min(low), tl.max(high)
    least, most = tl.where(least <= most, least, 0.0), tl.where(least <= most, most, 0.0)
    tiny_norm = tl.sqrt_rn(tl.sum(tiny_squares)) * (1 / TINY_SCALE)
    norm = tl.where(tl.maximum(most, -least) < TINY, tiny_norm, tl.sqrt_rn(tl.sum(squares)))
    _store_floats(results + AT_NORM, norm)
    _store_floats(results + AT_NORM + 1, least)
    _store_floats(results + AT_NORM + 2, most)

    tl.store(results + AT_COUNTS, tl.sum(nans))
    tl.store(results + AT_COUNTS + 1, tl.sum(posinfs))
    tl.store(results + AT_COUNTS + 2, tl.sum(neginfs))
    tl.store(results + AT_COUNTS + 3, tl.sum(zeros))
    tl.store(results + AT_COUNTS + 4, tl.sum(masks))
    tl.store(results + AT_COUNTS + 5, 0)
