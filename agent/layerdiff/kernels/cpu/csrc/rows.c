/* The summary of one row: float32 vectors within a block, float64 from block to block. */
#include <math.h>
#include <string.h>

#include "kernel.h"

/* Keys depend on the column alone, so one table serves rows of every usual width. */
enum { TABLED_KEYS = BLOCK * 32 };
static _Alignas(64) int32_t key_table[TABLED_KEYS];

/* Below this, squares lose bits to underflow in float32. */
#define TINY 0x1p-50f

typedef struct {
    _Alignas(64) int64_t raw[BLOCK];
    float values[BLOCK], kept[BLOCK];
    int32_t words[BLOCK], keys[BLOCK];
} Scratch;

void prepare_keys(void) { loops->make_keys(0, TABLED_KEYS, key_table); }

static const int32_t *keys_from(int64_t first, int count, int32_t *scratch) {
    if (first + count <= TABLED_KEYS) return key_table + first;
    loops->make_keys(first, count, scratch);
    return scratch;
}

static const float *as_floats(const void *raw, Dtype dtype, int count, float *scratch) {
    if (dtype == FLOAT32) return raw;
    loops->widen(raw, dtype, count, scratch);
    return scratch;
}

/* `Loops.sift` for 64-bit elements, which models rarely pass in bulk. */
static void sift_wide(const int64_t *raw, Dtype dtype, int count, Scratch *to, Census *census) {
    *census = (Census){.min = INFINITY, .max = -INFINITY};
    for (int i = 0; i < count; i++) {
        int64_t bits;
        memcpy(&bits, raw + i, sizeof bits);
        double value = dtype == INT64 ? (double)bits : (double)(uint64_t)bits;
        if (dtype == FLOAT64) memcpy(&value, &bits, sizeof value);
        to->kept[i] = 0;
        if (isnan(value))
            census->nan++, bits = CANONICAL_NAN;
        else if (value == INFINITY)
            census->posinf++;
        else if (value == -INFINITY)
            census->neginf++;
        else if (fabs(value) >= MASK_MAGNITUDE)
            census->masked++;
        else {
            float kept = to->kept[i] = (float)value;
            census->zeros += (dtype == FLOAT64 ? bits & INT64_MAX : bits) == 0;
            if (kept < census->min) census->min = kept;
            if (kept > census->max) census->max = kept;
        }
        to->words[i] = (int32_t)((uint32_t)bits + (uint32_t)(bits >> 32) * HIGH_WORD_FACTOR);
    }
}

/* Fills in the block's sums and census, and returns the values that were summed. */
static const float *scan_block(const void *raw, Dtype dtype, int count, const int32_t *keys,
                               const int *edges, Scratch *scratch, Scan *scan, Census *census) {
    const float *values = scratch->values;
    if (item_size(dtype) == 8) {
        sift_wide(raw, dtype, count, scratch, census);
    } else {
        const void *words = scratch->words;
        if (is_narrow_float(dtype))
            words = values = as_floats(raw, dtype, count, scratch->values);
        else
            loops->convert(raw, dtype, count, scratch->values, scratch->words);
        loops->scan(values, words, keys, count, edges, scan);
        float mask_low = dtype == FLOAT16 ? -FLOAT16_MASK_MAGNITUDE : -MASK_MAGNITUDE;
        if (isfinite(scan->squares) && scan->min > mask_low && scan->max < MASK_MAGNITUDE) {
            *census = (Census){.zeros = scan->zeros, .min = scan->min, .max = scan->max};
            return values;
        }
        loops->sift(values, count, mask_low, MASK_MAGNITUDE, scratch->kept, scratch->words, census);
    }
    loops->scan(scratch->kept, scratch->words, keys, count, edges, scan);
    return scratch->kept;
}

static double sum_squares(const float *values, int count, const Scan *scan) {
    if (scan->max >= TINY || scan->min <= -TINY || scan->zeros == (uint32_t)count)
        return scan->squares;
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)values[i] * values[i];
    return sum;
}

void summarize_row(const View *view, int64_t offset, int64_t width, int64_t first_key, Row *row) {
    Scratch scratch;
    double buckets[BUCKETS], bands[BANDS], squares = 0;
    Census all = {.min = INFINITY, .max = -INFINITY};
    uint64_t hash = 0;
    for (int64_t column = 0; column < width; column += BLOCK) {
        int count = width - column < BLOCK ? (int)(width - column) : BLOCK, edges[BANDS + 1];
        for (int band = 0; band <= BANDS; band++) {
            int64_t edge = (int64_t)((uint64_t)(band * width + BANDS - 1) / BANDS) - column;
            edges[band] = edge < 0 ? 0 : edge > count ? count : (int)edge;
        }
        Scan scan;
        Census census;
        const void *raw = view_read(view, offset + column, count, scratch.raw);
        const int32_t *keys = keys_from(first_key + column, count, scratch.keys);
        const float *kept =
            scan_block(raw, view->dtype, count, keys, edges, &scratch, &scan, &census);

        hash += scan.hash;
        squares += sum_squares(kept, count, &scan);
        all.nan += census.nan, all.posinf += census.posinf, all.neginf += census.neginf;
        all.zeros += census.zeros, all.masked += census.masked;
        if (census.min < all.min) all.min = census.min;
        if (census.max > all.max) all.max = census.max;
        if (width <= BLOCK) {
            memcpy(row->buckets, scan.buckets, sizeof row->buckets);
            memcpy(row->bands, scan.bands, sizeof row->bands);
            break;
        }
        if (column == 0) memset(buckets, 0, sizeof buckets), memset(bands, 0, sizeof bands);
        for (int i = 0; i < BUCKETS; i++) row->buckets[i] = (float)(buckets[i] += scan.buckets[i]);
        for (int i = 0; i < BANDS; i++) row->bands[i] = (float)(bands[i] += scan.bands[i]);
    }
    bool some = all.min <= all.max;
    row->hash = hash;
    row->norm = (float)sqrt(squares);
    row->min = some ? all.min : 0, row->max = some ? all.max : 0;
    row->nan = all.nan, row->posinf = all.posinf, row->neginf = all.neginf;
    row->zeros = all.zeros, row->masked = all.masked, row->reserved = 0;
}

uint64_t hash_row(const View *view, int64_t offset, int64_t width) {
    if (!is_narrow_float(view->dtype)) {
        Row row;
        summarize_row(view, offset, width, 0, &row);
        return row.hash;
    }
    Scratch scratch;
    uint64_t hash = 0;
    for (int64_t column = 0; column < width; column += BLOCK) {
        int count = width - column < BLOCK ? (int)(width - column) : BLOCK;
        const void *raw = view_read(view, offset + column, count, scratch.raw);
        const float *values = as_floats(raw, view->dtype, count, scratch.values);
        hash += loops->hash(values, keys_from(column, count, scratch.keys), count);
    }
    return hash;
}

static void insert(Top *top, int last, int64_t id, float value) {
    int place = last;
    for (; place > 0 && value > top->values[place - 1]; place--)
        top->values[place] = top->values[place - 1], top->ids[place] = top->ids[place - 1];
    top->values[place] = value, top->ids[place] = (int32_t)id;
}

void summarize_logits(const View *view, int64_t offset, int64_t width, Top *top) {
    Scratch scratch;
    double sum = 0; /* of exp(value - peak) */
    float peak = -INFINITY;
    for (int i = 0; i < TOP_K; i++) top->ids[i] = -1, top->values[i] = -INFINITY;
    for (int64_t column = 0; column < width; column += BLOCK) {
        int count = width - column < BLOCK ? (int)(width - column) : BLOCK, i = 0;
        const void *raw = view_read(view, offset + column, count, scratch.raw);
        const float *values = as_floats(raw, view->dtype, count, scratch.values);
        for (; column == 0 && i < count && i < TOP_K; i++)
            insert(top, i, i, isnan(values[i]) ? -INFINITY : values[i]);
        for (; (i = loops->find_above(values, i, count, top->values[TOP_K - 1])) < count; i++)
            insert(top, TOP_K - 1, column + i, values[i]);

        if (top->values[0] > peak) sum *= exp((double)peak - top->values[0]), peak = top->values[0];
        if (isfinite(peak)) sum += loops->sum_exp(values, count, peak);
    }
    top->logsumexp = isfinite(peak) ? (float)(peak + log(sum)) : peak;
}
