#if defined(__x86_64__)
#include <immintrin.h>

#define LANES 8
#define LOOPS avx2_loops
#define LOOPS_NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "vectors.h"

INLINE Floats load_some(const void *from, int count) {
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
}

INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

INLINE Longs add_products(Longs sum, Ints a, Ints b) {
    __m256i even = _mm256_mul_epi32((__m256i)a, (__m256i)b);
    __m256i odd = _mm256_mul_epi32((__m256i)((Longs)a >> 32), (__m256i)((Longs)b >> 32));
    return sum + ((Longs)even + (Longs)odd);
}

INLINE void widen_halves(const uint16_t *halves, int count, float *values) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store(values + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(halves + i))));
    for (; i < count; i++) values[i] = widen_half(halves[i]);
}

#include "loops.h"
#endif
