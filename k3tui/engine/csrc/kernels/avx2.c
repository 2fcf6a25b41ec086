/* Kernels for x86 processors with AVX2, FMA, F16C and PCLMUL. One vector holds a dot product's
 * lanes. */
#include "kernels/kernels.h"

#ifdef __x86_64__

#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "kernels/loops.h"
#include "kernels/x86.h"

typedef __m256 vector;
enum { STACKED = 1, VECTORS = 4, POSITIONS = 3, DIRECT_POSITIONS = 3, ABREAST = 2 };

INLINE vector fused(vector a, vector b, vector sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE vector times(vector a, vector b) { return a * b; }
INLINE vector splat(float x) { return _mm256_set1_ps(x); }
INLINE vector splat_rows(const float *by_row) { return splat(*by_row); }
INLINE vector load_lanes(const float *x) { return _mm256_loadu_ps(x); }
INLINE vector load_table(const uint8_t *table) { return (vector)load_twice(table); }

/* lanes_total() of four sums at once. Only the first `rows` are stored. */
INLINE void store_totals(const vector sums[VECTORS], float *y, int rows) {
    __m256 halves =
        _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    __m128 totals = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
    if (rows >= 4)
        _mm_storeu_ps(y, totals);
    else
        for (int r = 0; r < rows; r++) y[r] = totals[r];
}

/* ---- Weights to vectors ---- */

/* 32 columns as BF16, from their bytes in the order of slot_of(). */
INLINE void join_bytes(__m256i low, __m256i high, vector out[4]) {
    out[0] = (vector)_mm256_unpacklo_epi8(low, high);
    out[1] = (vector)_mm256_unpackhi_epi8(low, high);
}

/* Of a byte's high bits a shuffle heeds only the top one. An even mask would do, but gcc 12 builds
 * that anew inside the loop. */
INLINE __m256i low_nibbles(__m256i bytes) {
    return bytes & _mm256_setr_epi32(0x7f7f7f7f, 0x0f0f0f0f, 0x0f0f0f0f, 0x0f0f0f0f, 0x0f0f0f0f,
                                     0x0f0f0f0f, 0x0f0f0f0f, 0x0f0f0f0f);
}

INLINE void decode_mxfp4(const uint8_t *nibbles, int scale, vector out[4]) {
    const __m256i spread = _mm256_setr_epi32(0x04000400, 0x05010501, 0x0c080c08, 0x0d090d09,
                                             0x06020602, 0x07030703, 0x0e0a0e0a, 0x0f0b0f0b);
    __m256i twice = _mm256_shuffle_epi8(load_twice(nibbles), spread);
    __m256i codes = low_nibbles(_mm256_blend_epi16(twice, _mm256_srli_epi16(twice, 4), 0xaa));
    join_bytes(_mm256_shuffle_epi8(load_twice(mxfp4_tables[scale].low), codes),
               _mm256_shuffle_epi8(load_twice(mxfp4_tables[scale].high), codes), out);
}

INLINE void decode_packed(const codebook *codes, __m256i table, const uint8_t *block,
                          vector out[4]) {
    const uint8_t *escape = escape_of(codes, block);
    const __m256i shifts = _mm256_setr_epi64x(0, 0, 4, 4);
    __m256i high =
        escape
            ? _mm256_loadu_si256((const void *)escape)
            : _mm256_shuffle_epi8(table, low_nibbles(_mm256_srlv_epi64(load_twice(block), shifts)));
    join_bytes(_mm256_loadu_si256((const void *)(block + CODE_BYTES)), high, out);
}

INLINE void widen_fp8(const uint8_t *bytes, vector scale, vector out[4]) {
    const __m256i codes = _mm256_loadu_si256((const void *)bytes);
    const __v16hi words[2] = {(__v16hi)_mm256_unpacklo_epi8(_mm256_setzero_si256(), codes),
                              (__v16hi)_mm256_unpackhi_epi8(_mm256_setzero_si256(), codes)};
    UNROLL (i, 2) {
        const __m256i halves = (__m256i)FP8_TO_F16(words[i], __v16hu);
        out[i] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * scale;
        out[i + 2] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * scale;
    }
}

INLINE vector widen_8(k3_format format, const cursor *row) {
    return widen_plain(format, row->values);
}

INLINE void decode_32(k3_format format, const cursor *row, const codebook *codes, vector table,
                      vector out[4]) {
    if (format == K3_MXFP4)
        decode_mxfp4(row->values, *row->scales, out);
    else if (format == K3_FP8)
        widen_fp8(row->values, table, out);
    else if (format == K3_PACKED)
        decode_packed(codes, (__m256i)table, row->values, out);
    else
        UNROLL (i, 4) out[i] = widen_plain(format, row->values + bytes_of(format, 8 * i));
}

/* BF16 takes half the registers, so it is widened last. */
INLINE vector step_of(k3_format format, const vector decoded[4], int step) {
    if (is_plain(format) || format == K3_FP8) return decoded[step];
    const __v8su pairs = (__v8su)decoded[step / 2];
    return (vector)(step % 2 ? pairs & 0xffff0000 : pairs << 16);
}

/* A vector's worth of consecutive weights of one row. */
INLINE vector widen_along(k3_format format, const uint8_t *values) {
    return widen_plain(format, values);
}

#include "kernels/products.h"
#include "kernels/sums.h"

const kernel_set *avx2_kernels(void) {
    static const kernel_set set = {"avx2",       multiply,    combine, .crc32 = crc32_by_folding,
                                   .spin = spin, LOOP_KERNELS};
    return cpu_has_avx2() ? &set : NULL;
}

#else

const kernel_set *avx2_kernels(void) { return NULL; }

#endif
