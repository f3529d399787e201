/* What the libraries that `layerdiff_core.compiled` loads have in common. */
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* With glibc, the loader picks the version that the processor runs. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define EXPORT __attribute__((visibility("default"), flatten, target_clones("avx2", "default")))
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { BUCKETS = 31, BANDS = 8, SUMS = BUCKETS + BANDS };

/* `STATISTICS` and `ROW` of `layerdiff_core.rows`. */
typedef struct {
    float norm, extremes[2];
    uint32_t nan, posinf, neginf, zeros, masked, reserved;
} Statistics;

typedef struct {
    uint64_t hash;
    float sums[SUMS]; /* the buckets, then the bands */
    Statistics statistics;
} Row;
