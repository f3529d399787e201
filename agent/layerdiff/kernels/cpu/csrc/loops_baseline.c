/* 128-bit vectors: SSE2, NEON, or whatever the compiler makes of them. */
#define LANES 4
#define LOOPS baseline_loops
#define LOOPS_NAME "baseline"
#define TARGET
#include "vectors.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

INLINE Floats load_some(const void *from, int count) {
    Floats x = {0};
    for (int lane = 0; lane < LANES; lane++) {
        float value = 0;
        if (lane < count) memcpy(&value, (const char *)from + 4 * lane, sizeof value);
        x[lane] = value;
    }
    return x;
}

INLINE Floats lesser(Floats a, Floats b) { return choose(a < b, a, b); }
INLINE Floats greater(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE bool any(Ints mask) { return ((Longs)mask)[0] | ((Longs)mask)[1]; }

INLINE Longs add_products(Longs sum, Ints a, Ints b) {
#if defined(__aarch64__)
    int32x4_t x = (int32x4_t)a, y = (int32x4_t)b;
    return (Longs)vmlal_high_s32(vmlal_s32((int64x2_t)sum, vget_low_s32(x), vget_low_s32(y)), x, y);
#else
    for (int lane = 0; lane < LANES; lane++)
        sum[lane / 2] += (uint64_t)((int64_t)a[lane] * b[lane]);
    return sum;
#endif
}

INLINE void widen_halves(const uint16_t *halves, int count, float *values) {
    for (int i = 0; i < count; i++) values[i] = widen_half(halves[i]);
}

#include "loops.h"

const Loops *loops = &baseline_loops;

int supported_loops(const Loops **found) {
    int count = 0;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        found[count++] = &avx512_loops;
    /* Every processor with these two has F16C, which older compilers cannot ask about. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        found[count++] = &avx2_loops;
#endif
    found[count++] = &baseline_loops;
    return count;
}
