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

# 248 columns are a whole number of buckets and of vectors, so a lane stays in one bucket.
VECTOR = tl.constexpr(8)
LINE = tl.constexpr(8 * rows.BUCKETS)
HAS_GATHER = tl.constexpr(hasattr(tl, "gather"))
WIDEST_BY_VECTORS = tl.constexpr(1 << 22)  # a column's band is found in float32
SPAN_WORDS = tl.constexpr(5)  # address, row stride, width, rows, first result
# The squares of values below TINY would underflow, so they are also summed scaled up.
TINY = tl.constexpr(2.0**-50)
TINY_SCALE = tl.constexpr(2.0**90)


@triton.jit
def _float8_word(raw):
    """Widen through float16's bits. Triton's own conversion need not keep NaN and Inf."""
    code = raw.to(tl.uint8, bitcast=True).to(tl.int32)
    if raw.dtype.is_fp8e5():
        value = (code << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:  # e4m3fn: the exponent's bias is 8 less than float16's, and all ones are NaN
        half = tl.where((code & 0x7F) == 0x7F, 0x7E00, ((code & 0x80) << 8) | ((code & 0x7F) << 7))
        value = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return value.to(tl.int32, bitcast=True)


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
        elif raw.dtype.is_fp8():
            word = _float8_word(raw)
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


@triton.jit
def _store_measures(results, row_hash, buckets, bands, norm, least, most):
    place = tl.arange(0, 32)
    tl.store(results, row_hash.to(tl.int32))
    tl.store(results + 1, (row_hash >> 32).to(tl.int32))
    _store_floats(results + AT_BUCKETS + place, buckets, place < BUCKETS)
    _store_floats(results + AT_BANDS + tl.arange(0, BANDS), bands)
    _store_floats(results + AT_NORM, norm)
    _store_floats(results + AT_NORM + 1, least)
    _store_floats(results + AT_NORM + 2, most)


@triton.jit
def _summarize_ordinary(source, results, width, first_column, LINES: tl.constexpr):
    """Summarize with vector loads. Store nothing and return False if a value is not ordinary."""
    line = tl.arange(0, LINES)[:, None]
    lane = tl.arange(0, 32)[None, :]
    item = tl.arange(0, VECTOR)[None, None, :]
    per_column = BANDS / width.to(tl.float32)

    sums = tl.zeros((LINES, 32, VECTOR), tl.float32)
    bands = tl.zeros((LINES, 32, BANDS), tl.float32)
    squares = tl.zeros((LINES, 32), tl.float32)
    low, high = squares + float("inf"), squares - float("inf")
    hashes, zeros = tl.zeros((LINES, 32), tl.int64), tl.zeros((LINES, 32), tl.int32)
    start = 0
    while start < width:
        vector = start // VECTOR + line * BUCKETS + lane
        present = (lane < BUCKETS) & (vector * VECTOR < width)
        column = vector[:, :, None] * VECTOR + item
        pointers = tl.multiple_of(source + column, (1, 1, 16))
        raw = tl.load(pointers, mask=present[:, :, None], other=0)
        if raw.dtype.is_bf16():
            word = raw.to(tl.int16, bitcast=True).to(tl.int32) << 16
        else:
            word = raw.to(tl.float32).to(tl.int32, bitcast=True)
        value = word.to(tl.float32, bitcast=True)
        keys = _column_keys(first_column + column)
        band = ((vector.to(tl.float32) + 0.5) * VECTOR * per_column).to(tl.int32)

        hashes += tl.sum(word.to(tl.int64) * keys.to(tl.int64), axis=2)
        sums += value
        bands += tl.where(band[:, :, None] == item, tl.sum(value, axis=2)[:, :, None], 0.0)
        squares += tl.sum(value * value, axis=2)
        low = tl.where(present, tl.minimum(low, tl.min(value, axis=2)), low)
        high = tl.where(present, tl.maximum(high, tl.max(value, axis=2)), high)
        zeros += tl.where(present, tl.sum((value == 0).to(tl.int32), axis=2), 0)
        start += LINES * LINE

    energy, least, most, zero_count = tl.sum(squares), tl.min(low), tl.max(high), tl.sum(zeros)
    largest = tl.maximum(most, -least)
    ordinary = (energy < float("inf")) & (largest < MASK_MAGNITUDE)
    ordinary &= (largest >= TINY) | (zero_count == width)
    if source.dtype.element_ty.is_fp16():
        ordinary &= least > FLOAT16_MASK
    # Item i of lane n is in bucket 8n + i, and 4 is the inverse of 8, modulo 31.
    lanes = (tl.arange(0, 32)[:, None] + BUCKETS - tl.arange(0, VECTOR)[None, :]) * 4 % BUCKETS
    buckets = tl.sum(tl.gather(tl.sum(sums, axis=0), lanes, axis=0), axis=1)
    row_hash, band_sums = tl.sum(hashes), tl.sum(tl.sum(bands, axis=0), axis=0)
    if ordinary:
        _store_measures(results, row_hash, buckets, band_sums, tl.sqrt_rn(energy), least, most)
        count = tl.arange(0, 8)
        tl.store(results + AT_COUNTS + count, tl.where(count == 3, zero_count, 0), mask=count < 6)
    return ordinary


@triton.jit
def _summarize_any(source, results, width, first_column):
    # A tile is [band, bucket], so one accumulator yields both the bands and the buckets.
    band = tl.arange(0, BANDS)[:, None]
    bucket = tl.arange(0, 32)[None, :]
    band_start = (band * width + BANDS - 1) // BANDS
    band_stop = ((band + 1) * width + BANDS - 1) // BANDS
    column = band_start // BUCKETS * BUCKETS + bucket

    sums = tl.zeros((BANDS, 32), tl.float32)
    squares, tiny_squares = sums, sums
    low, high = sums + float("inf"), sums - float("inf")
    hashes = tl.zeros((BANDS, 32), tl.int64)
    nans = tl.zeros((BANDS, 32), tl.int32)
    posinfs, neginfs, zeros, masks = nans, nans, nans, nans

    columns_left = tl.cdiv(width, BANDS) + BUCKETS - 1
    while columns_left > 0:
        present = (bucket < BUCKETS) & (column >= band_start) & (column < band_stop)
        value, word, masked = _decode(tl.load(source + column, mask=present, other=0.0))
        bits = value.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        ordinary = present & (magnitude < INFINITY_BITS) & ~masked
        kept = tl.where(ordinary, value, 0.0)
        tiny = tl.where(tl.abs(kept) < TINY, kept, 0.0) * TINY_SCALE

        hashes += word.to(tl.int64) * _column_keys(first_column + column).to(tl.int64)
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
        column += BUCKETS
        columns_left -= BUCKETS

    least, most = tl.min(low), tl.max(high)
    least, most = tl.where(least <= most, least, 0.0), tl.where(least <= most, most, 0.0)
    tiny_norm = tl.sqrt_rn(tl.sum(tiny_squares)) * (1 / TINY_SCALE)
    norm = tl.where(tl.maximum(most, -least) < TINY, tiny_norm, tl.sqrt_rn(tl.sum(squares)))
    buckets, bands = tl.sum(sums, axis=0), tl.sum(sums, axis=1)
    _store_measures(results, tl.sum(hashes), buckets, bands, norm, least, most)
    tl.store(results + AT_COUNTS, tl.sum(nans))
    tl.store(results + AT_COUNTS + 1, tl.sum(posinfs))
    tl.store(results + AT_COUNTS + 2, tl.sum(neginfs))
    tl.store(results + AT_COUNTS + 3, tl.sum(zeros))
    tl.store(results + AT_COUNTS + 4, tl.sum(masks))
    tl.store(results + AT_COUNTS + 5, 0)


@triton.jit
def _summarize(source, results, width, first_column, LINES: tl.constexpr):
    pending = width > 0
    element = source.dtype.element_ty
    if HAS_GATHER and element.is_floating() and not element.is_fp8():
        # No vector may straddle two bands.
        whole_vectors = (width % (BANDS * VECTOR) == 0) & (width <= WIDEST_BY_VECTORS)
        if whole_vectors & (source.to(tl.int64) % 16 == 0):
            pending = _summarize_ordinary(source, results, width, first_column, LINES) == 0
    if pending:
        _summarize_any(source, results, width, first_column)


# Not specialized, so that one compilation for each dtype serves every shape and address.
@triton.jit(
    do_not_specialize=[
        "source",
        "picks",
        "results",
        "first",
        "stride",
        "start",
        "width",
        "key_stride",
    ]
)
def summarize_rows(
    source,
    picks: tl.int64,
    results,
    first: tl.int64,
    stride: tl.int64,
    start: tl.int64,
    width: tl.int32,
    key_stride: tl.int32,
    LINES: tl.constexpr,
):
    """`picks` is the address of the rows' numbers, or 0. With `key_stride` they hash as one row."""
    place = tl.program_id(0)
    row = place.to(tl.int64)
    if picks != 0:
        row = tl.load(picks.to(tl.pointer_type(tl.int64)) + place)
    results += (first + place) * ROW_WORDS
    _summarize(source + row * stride + start, results, width, place * key_stride, LINES)


@triton.jit(do_not_specialize=["stage", "spans", "results"])
def summarize_spans(stage, spans, results, LINES: tl.constexpr):
    """Every tensor of one dtype on a stage. `stage` is there for its type alone."""
    spans += tl.program_id(1) * SPAN_WORDS
    row = tl.program_id(0)
    if row < tl.load(spans + 3):
        source = (tl.load(spans) + row * tl.load(spans + 1)).to(stage.dtype)
        results += (tl.load(spans + 4) + row) * ROW_WORDS
        _summarize(source, results, tl.load(spans + 2).to(tl.int32), 0, LINES)
