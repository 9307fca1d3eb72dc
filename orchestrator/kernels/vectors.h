/* AVX2 vectors of BITS-bit numbers, and torch's own OpenMP pool. */
#include <immintrin.h>
#include <stdint.h>

typedef int64_t size;
#if BITS == 32
typedef float real;
typedef __m256 vector;
#define V(name) _mm256_##name##_ps
#else
typedef double real;
typedef __m256d vector;
#define V(name) _mm256_##name##_pd
#endif
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))

enum { LANES = 256 / BITS };

typedef struct {
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread)(void), (*threads)(void);
} Pool;

INLINE __m256i first_lanes(size count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * (BITS / 32)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vector load(const real *from, int masked, __m256i mask) {
    return masked ? V(maskload)(from, mask) : V(loadu)(from);
}

INLINE void store(real *to, vector value, size count) {
    if (count == LANES) {
        V(storeu)(to, value);
    } else {   /* a masked store is very slow on AMD */
        EACH(lane, LANES) if (lane < count) to[lane] = value[lane];
    }
}
