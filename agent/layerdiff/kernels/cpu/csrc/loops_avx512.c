#if defined(__x86_64__)
#include <immintrin.h>

#define LANES 16
#define LOOPS avx512_loops
#define LOOPS_NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma")))
#include "vectors.h"

INLINE Floats load_some(const void *from, int count) {
    return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), from);
}

INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }

INLINE Longs add_products(Longs sum, Ints a, Ints b) {
    __m512i even = _mm512_mul_epi32((__m512i)a, (__m512i)b);
    __m512i odd = _mm512_mul_epi32((__m512i)((Longs)a >> 32), (__m512i)((Longs)b >> 32));
    return sum + ((Longs)even + (Longs)odd);
}

INLINE void widen_halves(const uint16_t *halves, int count, float *values) {
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        store(values + i, _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(halves + i))));
    for (; i < count; i++) values[i] = widen_half(halves[i]);
}

#include "loops.h"
#endif
