/* The CPU kernel, free of Python and torch. `layerdiff_core.rows` defines what it computes. */
#ifndef LAYERDIFF_KERNEL_H
#define LAYERDIFF_KERNEL_H

#include <stdbool.h>
#include <stdint.h>

enum { BUCKETS = 31, BANDS = 8, TOP_K = 32, MAX_DIMS = 16 };

/* Rows are read in blocks that stay in the first-level cache and start at bucket 0. */
enum { BLOCK = BUCKETS * 64 };

#define MASK_MAGNITUDE 0x1p50f
#define FLOAT16_MASK_MAGNITUDE 65504.0f
#define CANONICAL_NAN 0x7FC00000
#define HIGH_WORD_FACTOR 0x2545F491

typedef struct {
    uint64_t hash;
    float buckets[BUCKETS], bands[BANDS], norm, min, max;
    uint32_t nan, posinf, neginf, zeros, masked, reserved;
} Row;

typedef struct {
    int32_t ids[TOP_K];
    float values[TOP_K], logsumexp;
} Top;

/* In the order of `tensors.DTYPE_CODES`. */
typedef enum {
    FLOAT32,
    BFLOAT16,
    FLOAT16,
    E4M3FN,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    E8M0FNU,
    BOOL,
    INT8,
    UINT8,
    INT16,
    UINT16,
    INT32,
    UINT32,
    INT64,
    UINT64,
    FLOAT64,
    DTYPES
} Dtype;

static inline bool is_narrow_float(Dtype dtype) { return dtype <= E8M0FNU; }

static inline int item_size(Dtype dtype) {
    static const char sizes[DTYPES] = {4, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 8};
    return sizes[dtype];
}

/* Strided memory, innermost dimension first, with dimensions merged where they can be. */
typedef struct {
    const char *data;
    Dtype dtype;
    int dims;
    int64_t count, sizes[MAX_DIMS], strides[MAX_DIMS];
} View;

/* The sums of one block. */
typedef struct {
    uint64_t hash;
    float buckets[BUCKETS + 1], bands[BANDS], squares, min, max;
    uint32_t zeros;
} Scan;

typedef struct {
    uint32_t nan, posinf, neginf, zeros, masked;
    float min, max; /* of the ordinary values; infinite if there are none */
} Census;

/* The inner loops, compiled once for each instruction set. */
typedef struct {
    const char *name;
    void (*make_keys)(int64_t first, int count, int32_t *keys);
    void (*widen)(const void *raw, Dtype dtype, int count, float *values);
    void (*convert)(const void *raw, Dtype dtype, int count, float *values, int32_t *words);
    void (*sift)(const float *values, int count, float mask_low, float mask_high, float *kept,
                 int32_t *words, Census *census);
    void (*scan)(const float *values, const void *words, const int32_t *keys, int count,
                 const int *edges, Scan *scan);
    uint64_t (*hash)(const void *words, const int32_t *keys, int count);
    int (*find_above)(const float *values, int start, int count, float limit);
    float (*sum_exp)(const float *values, int count, float shift);
} Loops;

extern const Loops *loops;
extern const Loops baseline_loops, avx2_loops, avx512_loops;
extern float float8_values[E8M0FNU - E4M3FN + 1][256];

/* Fills `found` with what this processor runs, best first, and returns how many. */
int supported_loops(const Loops **found);
void prepare_float8(void);
void prepare_keys(void);

/* `sizes` and `strides` are outermost first, in elements. False if there are too many. */
bool view_init(View *view, const char *data, Dtype dtype, int dims, const int64_t *sizes,
               const int64_t *strides);
/* `count` adjacent elements from a logical offset: in place, or gathered into `scratch`. */
const void *view_read(const View *view, int64_t offset, int count, void *scratch);

/* `first_key` is 0 except for a piece of a longer row. */
void summarize_row(const View *view, int64_t offset, int64_t width, int64_t first_key, Row *row);
/* It agrees with `summarize_row` unless the row holds an unusual NaN. */
uint64_t hash_row(const View *view, int64_t offset, int64_t width);
/* For narrow floats only. */
void summarize_logits(const View *view, int64_t offset, int64_t width, Top *top);

#endif
