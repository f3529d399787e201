/* Vectors of LANES 32-bit elements, and what every instruction set does with them alike. */
#include <math.h>
#include <string.h>

#include "kernel.h"

#define INLINE TARGET static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint64_t Longs __attribute__((vector_size(4 * LANES)));

/* The first `count` elements, then zeros. It reads no further than those. */
INLINE Floats load_some(const void *from, int count);
INLINE Floats lesser(Floats a, Floats b);
INLINE Floats greater(Floats a, Floats b);
INLINE bool any(Ints mask);
/* Adds the signed 64-bit products of the lanes, spread over the sum's lanes in any way. */
INLINE Longs add_products(Longs sum, Ints a, Ints b);
INLINE void widen_halves(const uint16_t *halves, int count, float *values);

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask));
}

/* By the bits, because a host that flushes denormals would compare those equal to zero. */
INLINE Ints is_zero(Floats x) { return ((Ints)x & 0x7FFFFFFF) == 0; }

INLINE Ints first_lanes(int count) {
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Ints)load(lanes) < count;
}

/* Lane i gets lane i ^ distance. The distance is a constant. */
#if defined(__clang__)
#define PAIRS_4(d, i) \
    (i ^ d) % LANES, ((i + 1) ^ d) % LANES, ((i + 2) ^ d) % LANES, ((i + 3) ^ d) % LANES
#define PAIRS_8(d, i) PAIRS_4(d, i), PAIRS_4(d, (i + 4))
#define PAIRS_16(d, i) PAIRS_8(d, i), PAIRS_8(d, (i + 8))
#define PAIRS_OF(lanes, d) PAIRS_##lanes(d, 0)
#define PAIRS(lanes, d) PAIRS_OF(lanes, d)
#define SWAP(x, distance) __builtin_shufflevector(x, x, PAIRS(LANES, distance))
#else
#if LANES == 4
#define LANE_NUMBERS ((Ints){0, 1, 2, 3})
#elif LANES == 8
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANE_NUMBERS ((Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#endif
#define SWAP(x, distance) __builtin_shuffle(x, LANE_NUMBERS ^ distance)
#endif

#define PLUS(a, b) ((a) + (b))
#define REDUCE(combine, x)                     \
    if (LANES > 8) x = combine(x, SWAP(x, 8)); \
    if (LANES > 4) x = combine(x, SWAP(x, 4)); \
    x = combine(x, SWAP(x, 2));                \
    x = combine(x, SWAP(x, 1));                \
    return x[0]

INLINE float total(Floats x) { REDUCE(PLUS, x); }
INLINE float least(Floats x) { REDUCE(lesser, x); }
INLINE float greatest(Floats x) { REDUCE(greater, x); }
INLINE uint32_t total_count(Ints x) { REDUCE(PLUS, x); }

INLINE uint64_t total_hash(Longs x) {
    uint64_t sum = 0;
    for (int lane = 0; lane < LANES / 2; lane++) sum += x[lane];
    return sum;
}

INLINE float widen_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF, bits;
    float subnormal = (float)(int32_t)magnitude * 0x1p-24f;
    memcpy(&bits, &subnormal, sizeof bits);
    uint32_t bias = magnitude >= 0x7C00 ? 224u << 23 : 112u << 23;
    return float_of(sign | (magnitude < 0x400 ? bits : (magnitude << 13) + bias));
}
