/* Vectors of BITS-bit numbers, in AVX-512 or AVX2, and torch's own OpenMP pool. */
#include <immintrin.h>
#include <stdint.h>

typedef int64_t size;
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#ifdef __AVX512F__
enum { LANES = 512 / BITS, WIDE = 1 };
#if BITS == 32
typedef float real;
typedef __m512 vector;
#define V(name) _mm512_##name##_ps
#define COMPARE _mm512_cmp_ps_mask

/* Four numbers from each of LANES / 4 places. */
INLINE vector fours(const real *from, size stride) {
    vector all = _mm512_castps128_ps512(_mm_loadu_ps(from));
    all = _mm512_insertf32x4(all, _mm_loadu_ps(from + stride), 1);
    all = _mm512_insertf32x4(all, _mm_loadu_ps(from + 2 * stride), 2);
    return _mm512_insertf32x4(all, _mm_loadu_ps(from + 3 * stride), 3);
}
#else
typedef double real;
typedef __m512d vector;
#define V(name) _mm512_##name##_pd
#define COMPARE _mm512_cmp_pd_mask
#endif
typedef __mmask16 Mask;

INLINE Mask first_lanes(size count) { return (1u << count) - 1; }

INLINE vector load(const real *from, int masked, Mask mask) {
    return masked ? V(maskz_loadu)(mask, from) : V(loadu)(from);
}

INLINE void store(real *to, vector value, size count) {
    if (count == LANES) V(storeu)(to, value);
    else V(mask_storeu)(to, first_lanes(count), value);
}

/* Zero where the gate is zero or less. A NaN gate lets the value through, as in torch. */
INLINE vector gated(vector value, vector gate) { return V(maskz_mov)(COMPARE(gate, V(setzero)(), _CMP_NLE_UQ), value); }

INLINE void add_up(const vector sums[4], real totals[4]) { EACH(r, 4) totals[r] = V(reduce_add)(sums[r]); }

#else
enum { LANES = 256 / BITS, WIDE = 0 };
#if BITS == 32
typedef float real;
typedef __m256 vector;
#define V(name) _mm256_##name##_ps

INLINE vector fours(const real *from, size stride) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(from)), _mm_loadu_ps(from + stride), 1);
}
#else
typedef double real;
typedef __m256d vector;
#define V(name) _mm256_##name##_pd
#endif
typedef __m256i Mask;

INLINE Mask first_lanes(size count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * (BITS / 32)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vector load(const real *from, int masked, Mask mask) { return masked ? V(maskload)(from, mask) : V(loadu)(from); }

INLINE void store(real *to, vector value, size count) {
    if (count == LANES) {
        V(storeu)(to, value);
    } else {   /* AVX2's masked store is very slow on AMD */
        EACH(lane, LANES) if (lane < count) to[lane] = value[lane];
    }
}

INLINE vector gated(vector value, vector gate) { return V(andnot)(V(cmp)(gate, V(setzero)(), _CMP_LE_OQ), value); }

INLINE void add_up(const vector sums[4], real totals[4]) {
    const vector low = V(hadd)(sums[0], sums[1]), high = V(hadd)(sums[2], sums[3]);
#if BITS == 32
    const vector halves = V(hadd)(low, high), total = halves + V(permute2f128)(halves, halves, 1);
#else
    const vector total = V(permute2f128)(low, high, 0x20) + V(permute2f128)(low, high, 0x31);
#endif
    EACH(r, 4) totals[r] = total[r];
}
#endif

typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread)(void), (*threads)(void);
} Pool;
