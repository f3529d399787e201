/* The inner loops, written once with GCC and Clang vector types.
 *
 * The including file defines LANES, LOOPS, LOOPS_NAME and TARGET, includes vectors.h, and supplies
 * load_some, lesser, greater, any, add_products and widen_halves.
 */

TARGET static void make_keys(int64_t first, int count, int32_t *keys) {
    for (int i = 0; i < count; i++) {
        uint32_t key = ((uint32_t)first + (uint32_t)i + 1) * 0x9E3779B1u;
        key = (key ^ (key >> 15)) * 0x85EBCA6Bu;
        keys[i] = (int32_t)((key ^ (key >> 13)) | 1);
    }
}

TARGET static void widen(const void *restrict raw, Dtype dtype, int count, float *restrict values) {
    if (dtype == BFLOAT16) {
        const uint16_t *halves = raw;
        for (int i = 0; i < count; i++) values[i] = float_of((uint32_t)halves[i] << 16);
    } else if (dtype == FLOAT16) {
        widen_halves(raw, count, values);
    } else {
        const float *table = float8_values[dtype - E4M3FN];
        for (int i = 0; i < count; i++) values[i] = table[((const uint8_t *)raw)[i]];
    }
}

#define CONVERT(type, expression)                                                     \
    for (int i = 0; i < count; i++) {                                                 \
        type item = ((const type *)raw)[i];                                           \
        values[i] = (float)(expression);                                              \
        words[i] = (int32_t)((uint32_t)(expression) - (item < 0) * HIGH_WORD_FACTOR); \
    }                                                                                 \
    break

/* Integers of up to 32 bits, none of which can be a mask. */
TARGET static void convert(const void *restrict raw, Dtype dtype, int count, float *restrict values,
                           int32_t *restrict words) {
    switch (dtype) {
    case BOOL: CONVERT(uint8_t, item != 0);
    case INT8: CONVERT(int8_t, item);
    case UINT8: CONVERT(uint8_t, item);
    case INT16: CONVERT(int16_t, item);
    case UINT16: CONVERT(uint16_t, item);
    case INT32: CONVERT(int32_t, item);
    default: CONVERT(uint32_t, item);
    }
}

/* Counts what is not ordinary and zeroes it. The outputs need room for whole vectors. */
TARGET static void sift(const float *values, int count, float mask_low, float mask_high,
                        float *kept, int32_t *words, Census *census) {
    Ints nans = {0}, posinfs = {0}, neginfs = {0}, zeros = {0}, masks = {0};
    Floats infinity = splat(INFINITY), low = infinity, high = -infinity;
    for (int i = 0; i < count; i += LANES) {
        int here = count - i < LANES ? count - i : LANES;
        Floats x = here == LANES ? load(values + i) : load_some(values + i, here);
        Ints present = first_lanes(here), nan = x != x;
        Ints ordinary = (x > splat(mask_low)) & (x < splat(mask_high)) & present;
        Ints posinf = x == infinity, neginf = x == -infinity;
        nans -= nan, posinfs -= posinf, neginfs -= neginf;
        masks -= present & ~(ordinary | nan | posinf | neginf);
        zeros -= present & is_zero(x);
        low = lesser(low, choose(ordinary, x, infinity));
        high = greater(high, choose(ordinary, x, -infinity));
        store(kept + i, (Floats)((Ints)x & ordinary));
        store(words + i, choose(nan, splat(float_of(CANONICAL_NAN)), x));
    }
    *census =
        (Census){total_count(nans),  total_count(posinfs), total_count(neginfs), total_count(zeros),
                 total_count(masks), least(low),           greatest(high)};
}

INLINE Floats sum_run(const float *values, int count) {
    Floats even = {0}, odd = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        even += load(values + i), odd += load(values + i + LANES);
    if (i + LANES <= count) even += load(values + i), i += LANES;
    return even + (odd + load_some(values + i, count - i));
}

INLINE void sum_buckets(const float *values, int count, float *buckets) {
    enum { VECTORS = (BUCKETS + 1) / LANES };
    Floats sums[VECTORS] = {0};
    int i = 0;
    /* Each step reads 32 columns and moves on by 31. The last sum is not a bucket. */
    for (; i + BUCKETS < count; i += BUCKETS)
        for (int v = 0; v < VECTORS; v++) sums[v] += load(values + i + v * LANES);
    for (int v = 0; v < VECTORS; v++, i += LANES) {
        if (i < count) sums[v] += load_some(values + i, count - i < LANES ? count - i : LANES);
        store(buckets + v * LANES, sums[v]);
    }
}

/* Assumes ordinary values; the caller can tell from the result if they were not. */
TARGET static void scan(const float *values, const void *words, const int32_t *keys, int count,
                        const int *edges, Scan *scan) {
    const int32_t *word = words;
    Floats squares = {0}, low = splat(values[0]), high = low;
    Ints zeros = {0};
    Longs hash = {0};
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        Floats x = load(values + i), y = load(values + i + LANES);
        squares += x * x + y * y;
        low = lesser(low, lesser(x, y)), high = greater(high, greater(x, y));
        zeros -= is_zero(x) + is_zero(y);
        hash = add_products(hash, (Ints)load(word + i), (Ints)load(keys + i));
        hash = add_products(hash, (Ints)load(word + i + LANES), (Ints)load(keys + i + LANES));
    }
    for (; i < count; i += LANES) {
        int here = count - i < LANES ? count - i : LANES;
        Floats x = load_some(values + i, here);
        Ints present = first_lanes(here);
        squares += x * x;
        low = lesser(low, choose(present, x, low)), high = greater(high, choose(present, x, high));
        zeros -= present & is_zero(x);
        hash = add_products(hash, (Ints)load_some(word + i, here), (Ints)load_some(keys + i, here));
    }
    scan->hash = total_hash(hash);
    scan->squares = total(squares);
    scan->min = least(low), scan->max = greatest(high);
    scan->zeros = total_count(zeros);
    sum_buckets(values, count, scan->buckets);
    for (int band = 0; band < BANDS; band++)
        scan->bands[band] = total(sum_run(values + edges[band], edges[band + 1] - edges[band]));
}

TARGET static uint64_t hash(const void *words, const int32_t *keys, int count) {
    const int32_t *word = words;
    Longs sum = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        sum = add_products(sum, (Ints)load(word + i), (Ints)load(keys + i));
    return total_hash(add_products(sum, (Ints)load_some(word + i, count - i),
                                   (Ints)load_some(keys + i, count - i)));
}

/* The first index from `start` whose value exceeds the limit, or `count`. */
TARGET static int find_above(const float *values, int start, int count, float limit) {
    int i = start;
    while (i + LANES <= count && !any(load(values + i) > splat(limit))) i += LANES;
    while (i < count && !(values[i] > limit)) i++;
    return i;
}

/* For x <= 0, to float32 rounding. NaN and anything that would underflow give 0. */
INLINE Floats exp_of(Floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    Ints in_range = x > splat(-87.0f);
    x = (Floats)((Ints)x & in_range);
    Floats rounded = x * 1.44269504f + rounder, n = rounded - rounder;
    Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f; /* ln 2 in two parts */
    Floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    series = (series * r + 1.0f) * r + 1.0f;
    Floats power = (Floats)(((Words)rounded + 127) << 23);
    return (Floats)((Ints)(series * power) & in_range);
}

TARGET static float sum_exp(const float *values, int count, float shift) {
    Floats sum = {0};
    int i = 0;
    for (; i + LANES <= count; i += LANES) sum += exp_of(load(values + i) - shift);
    Floats rest = load_some(values + i, count - i) - shift;
    return total(sum + exp_of(choose(first_lanes(count - i), rest, splat(-INFINITY))));
}

const Loops LOOPS = {LOOPS_NAME, make_keys, widen, convert, sift, scan, hash, find_above, sum_exp};
