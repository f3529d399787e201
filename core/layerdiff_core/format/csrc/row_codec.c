/* Rows to records and back. row_codec.py has the same in NumPy, and docs/format.md the layout. */
#include "compiled.h"

enum { FINEST = 3, MANY_COUNTS = 63 };
enum { MOST_STEPS = 32767, BAND_STEPS = 4, LAST_BAND_SLACK = 32, EXPONENTS = 90 };
enum { ANY_ROW = 1, FINE_ROWS = 2, LOOSE_EXTREMES = 4 }; /* a tensor's policy */

typedef struct __attribute__((packed)) {
    uint64_t hash;
    float norm;
    uint16_t extremes[2];
    int16_t sums[SUMS - 1];
} Packed;

enum { PLAIN_BYTES = offsetof(Row, statistics.nan) };

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline int exponent_of(float norm) { return (int)(bits_of(norm) >> 23) - 127; }
static inline float power(int exponent) { return float_of((uint32_t)(exponent + 127) << 23); }

/* False unless the value is zero or a normal float16. It may be rounded only if `loose`. */
static inline bool to_half(float value, bool loose, uint16_t *half) {
    uint32_t bits = bits_of(value), size = bits & 0x7FFFFFFF;
    uint32_t rounded = size ? (size + 0xFFF + (size >> 13 & 1) - (112u << 23)) >> 13 : 0;
    *half = (uint16_t)((bits >> 16 & 0x8000) | rounded);
    return !size || (size >= 113u << 23 && size <= 142u << 23 && (loose || !(size & 0x1FFF)));
}

static inline float from_half(uint16_t half) {
    uint32_t size = half & 0x7FFF;
    return float_of((uint32_t)(half & 0x8000) << 16 | (size ? (size << 13) + (112u << 23) : 0));
}

static inline int32_t last_band(const int16_t *steps) {
    int32_t buckets = 0, bands = 0;
    for (int i = 0; i < BUCKETS; i++) buckets += steps[i];
    for (int i = BUCKETS; i < SUMS - 1; i++) bands += steps[i];
    return buckets - BAND_STEPS * bands;
}

/* Returns the row's fineness, or 0 if it must stay plain. */
static inline int pack_row(const Row *row, int policy, Packed *packed) {
    int exponent = exponent_of(row->statistics.norm);
    if (exponent < -EXPONENTS || exponent > EXPONENTS) return 0;
    float scale = power(14 - exponent), scaled[SUMS + 1];
    uint16_t extremes[2];
    for (int i = 0; i < 2; i++)
        if (!to_half(row->statistics.extremes[i] * scale, policy & LOOSE_EXTREMES, &extremes[i]) ||
            (!(extremes[i] & 0x7FFF) && bits_of(row->statistics.extremes[i]) << 1))
            return 0;

    for (int i = 0; i < BUCKETS; i++) scaled[i] = row->sums[i] * scale;
    for (int i = BUCKETS; i < SUMS - 1; i++) scaled[i] = row->sums[i] * (scale / BAND_STEPS);
    scaled[SUMS - 1] = scaled[SUMS] = 0;
    /* As integers, sizes keep their order and NaN is the largest. */
    int32_t largest = 0;
    for (int i = 0; i <= SUMS; i++) {
        int32_t size = (int32_t)(bits_of(scaled[i]) & 0x7FFFFFFF);
        largest = size > largest ? size : largest;
    }
    float peak = float_of((uint32_t)largest);
    int fineness = (peak <= MOST_STEPS) + (peak * 2 <= MOST_STEPS) + (peak * 4 <= MOST_STEPS);
    if (fineness < (policy & FINE_ROWS ? 2 : 1)) return 0;

    float finer = power(fineness - 1);
    int16_t steps[SUMS + 1];
    /* The addition leaves the nearest integer in the low bits. */
    for (int i = 0; i <= SUMS; i++) steps[i] = (int16_t)bits_of(scaled[i] * finer + 0x1.8p23f);
    float gap = row->sums[SUMS - 1] * scale * finer - (float)last_band(steps);
    if (!(fabsf(gap) <= LAST_BAND_SLACK)) return 0;
    packed->hash = row->hash, packed->norm = row->statistics.norm;
    memcpy(packed->extremes, extremes, sizeof extremes);
    memcpy(packed->sums, steps, sizeof packed->sums);
    return fineness;
}

/* Writes each row's record and form, and returns the records' size. */
EXPORT int64_t pack_rows(const Row *rows, const int64_t *starts, const uint8_t *policies,
                         int64_t tensors, char *records, uint8_t *forms) {
    char *end = records;
    for (int64_t tensor = 0; tensor < tensors; tensor++) {
        for (int64_t at = starts[tensor]; at < starts[tensor + 1]; at++) {
            const Row *row = rows + at;
            int fineness = policies[tensor] ? pack_row(row, policies[tensor], (Packed *)end) : 0;
            if (!fineness) memcpy(end, row, PLAIN_BYTES);
            end += fineness ? sizeof(Packed) : PLAIN_BYTES;
            const Statistics *own = &row->statistics;
            bool many = own->nan | own->posinf | own->neginf | own->masked | own->reserved;
            uint32_t zeros = many || own->zeros > MANY_COUNTS ? MANY_COUNTS : own->zeros;
            forms[at] = (uint8_t)(zeros << 2 | fineness);
        }
    }
    return end - records;
}

static inline int packed_exponent(const Packed *packed) {
    int exponent = exponent_of(packed->norm);
    return exponent < -EXPONENTS ? -EXPONENTS : exponent > EXPONENTS ? EXPONENTS : exponent;
}

static inline void unpack_sums(const char *record, int fineness, Row *row) {
    if (!fineness) {
        memcpy(row, record, offsetof(Row, statistics));
        return;
    }
    const Packed *packed = (const Packed *)record;
    float step = power(packed_exponent(packed) - 13 - fineness);
    int16_t steps[SUMS - 1];
    memcpy(steps, packed->sums, sizeof steps);
    row->hash = packed->hash;
    for (int i = 0; i < BUCKETS; i++) row->sums[i] = steps[i] * step;
    for (int i = BUCKETS; i < SUMS - 1; i++) row->sums[i] = steps[i] * (step * BAND_STEPS);
    row->sums[SUMS - 1] = (float)last_band(steps) * step;
}

static inline void unpack_statistics(const char *record, int form, Statistics *to) {
    if (form & FINEST) {
        const Packed *packed = (const Packed *)record;
        float unit = power(packed_exponent(packed) - 14);
        to->norm = packed->norm;
        for (int i = 0; i < 2; i++) to->extremes[i] = from_half(packed->extremes[i]) * unit;
    } else {
        memcpy(to, record + offsetof(Row, statistics), offsetof(Statistics, nan));
    }
    to->nan = to->posinf = to->neginf = to->masked = to->reserved = 0;
    to->zeros = form >> 2;
}

/* Fills `out` with a `Row` or a `Statistics` for each of these records. Returns how many of them
 * have their counts in the table. */
EXPORT int64_t unpack_rows(const char *records, const int32_t *offsets, const uint8_t *forms,
                           const int64_t *numbers, int64_t count, char *out, int64_t item_size) {
    int64_t counted = 0;
    for (int64_t at = 0; at < count; at++, out += item_size) {
        const char *record = records + offsets[numbers[at]];
        int form = forms[numbers[at]];
        if (item_size == sizeof(Row)) unpack_sums(record, form & FINEST, (Row *)out);
        unpack_statistics(record, form, (Statistics *)(out + item_size) - 1);
        counted += form >> 2 == MANY_COUNTS;
    }
    return counted;
}
