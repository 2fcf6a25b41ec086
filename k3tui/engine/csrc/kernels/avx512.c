/* Kernels for x86 processors with AVX-512. In a matrix product a vector holds the lanes of two
 * rows, so each row is summed in the same order as everywhere else. */
#include "kernels/kernels.h"

#ifdef __x86_64__

#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq")))
#include "kernels/loops.h"
#include "kernels/x86.h"

typedef __m512 vector;
enum { STACKED = 2, VECTORS = 4, POSITIONS = 6, DIRECT_POSITIONS = 4, ABREAST = 4 };
enum { FIRST_ROW = 0x00ff, SECOND_ROW = 0xff00 }; /* masks of lanes */

INLINE __m512i load_four_times(const void *at) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(at));
}

INLINE vector fused(vector a, vector b, vector sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE vector times(vector a, vector b) { return a * b; }
INLINE vector splat(float x) { return _mm512_set1_ps(x); }
INLINE vector load_lanes(const float *x) { return _mm512_broadcast_f32x8(_mm256_loadu_ps(x)); }
INLINE vector load_table(const uint8_t *table) { return (vector)load_four_times(table); }

INLINE vector stacked(__m256 first, __m256 second) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(first), second, 1);
}

INLINE vector splat_rows(const float *by_row) {
    return _mm512_mask_blend_ps(SECOND_ROW, splat(by_row[0]), splat(by_row[1]));
}

/* In each quarter: the sums of a's neighbouring lanes, then of b's. */
INLINE vector add_pairs(vector a, vector b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}

/* lanes_total() of eight sums at once. Only the first `rows` are stored. */
INLINE void store_totals(const vector sums[VECTORS], float *y, int rows) {
    const __v16si first_halves = {0, 8, 1, 9, 2, 10, 3, 11};
    vector halves = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
    vector totals = _mm512_permutexvar_ps((__m512i)first_halves, halves) +
                    _mm512_permutexvar_ps((__m512i)(first_halves + 4), halves);
    if (rows >= 8)
        _mm256_storeu_ps(y, _mm512_castps512_ps256(totals));
    else
        _mm512_mask_storeu_ps(y, (__mmask16)((1 << rows) - 1), totals);
}

/* ---- Weights to vectors ---- */

static vector mxfp4_values[256]; /* by scale, then by code */

/* Each row's next 16 bytes, twice. */
INLINE __m512i load_nibbles(const cursor *rows) {
    return _mm512_mask_broadcast_i32x4(load_four_times(rows[0].values), SECOND_ROW,
                                       _mm_loadu_si128((const void *)rows[1].values));
}

INLINE void widen_bf16(const cursor *rows, vector out[4]) {
    const __v16si columns = {0, 1, 2, 3, 4, 5, 6, 7, 32, 33, 34, 35, 36, 37, 38, 39};
    __m512i first = _mm512_loadu_si512(rows[0].values), second = _mm512_loadu_si512(rows[1].values);
    UNROLL (i, 4)
        out[i] = (vector)_mm512_maskz_permutex2var_epi16(
            0xaaaaaaaa, first, (__m512i)((columns + 8 * i) << 16), second);
}

/* A lane gathers the codes of its four columns, one to a byte, and looks each up in turn. */
INLINE void widen_mxfp4(const cursor *rows, vector out[4]) {
    const __v16si lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const __v16si bytes = 0x0c080400 + lane % 8 / 2 * 0x01010101, row = lane / 8 * 0x10101010;
    __v16su pairs = (__v16su)_mm512_shuffle_epi8(load_nibbles(rows), (__m512i)bytes);
    __v16su codes = (pairs >> (__v16su)(lane % 2 * 4) & 0x0f0f0f0f) | (__v16su)row;
    UNROLL (i, 4)
        out[i] = _mm512_permutex2var_ps(mxfp4_values[*rows[0].scales], (__m512i)(codes >> 8 * i),
                                        mxfp4_values[*rows[1].scales]);
}

INLINE void widen_packed(const codebook *codes, __m512i table, const cursor *rows, vector out[4]) {
    __m512i nibbles =
        _mm512_srlv_epi64(load_nibbles(rows), _mm512_setr_epi64(0, 0, 4, 4, 0, 0, 4, 4));
    __m512i high = _mm512_shuffle_epi8(table, _mm512_and_si512(nibbles, _mm512_set1_epi8(15)));
    UNROLL (r, STACKED) {
        const void *escape = escape_of(codes, rows[r].values);
        if (escape)
            high = _mm512_mask_broadcast_i32x8(high, r ? SECOND_ROW : FIRST_ROW,
                                               _mm256_loadu_si256(escape));
    }
    __m512i low = (__m512i)stacked(_mm256_loadu_ps((const void *)(rows[0].values + CODE_BYTES)),
                                   _mm256_loadu_ps((const void *)(rows[1].values + CODE_BYTES)));
    __m512i pairs[2] = {_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)};
    UNROLL (i, 2) {
        out[2 * i] = (vector)((__v16su)pairs[i] << 16);
        out[2 * i + 1] = (vector)((__v16su)pairs[i] & 0xffff0000);
    }
}

INLINE void widen_fp8(const cursor *rows, vector scales, vector out[4]) {
    const __m512i codes = _mm512_permutex2var_epi64(
        _mm512_castsi256_si512(_mm256_loadu_si256((const void *)rows[0].values)),
        _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11),
        _mm512_castsi256_si512(_mm256_loadu_si256((const void *)rows[1].values)));
    const __v32hi words[2] = {(__v32hi)_mm512_unpacklo_epi8(_mm512_setzero_si512(), codes),
                              (__v32hi)_mm512_unpackhi_epi8(_mm512_setzero_si512(), codes)};
    UNROLL (i, 2) {
        const __m512i halves = (__m512i)FP8_TO_F16(words[i], __v32hu);
        out[i] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves)) * scales;
        out[i + 2] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1)) * scales;
    }
}

INLINE vector widen_past(k3_format format, const cursor *rows, size_t cols) {
    return stacked(widen_plain(format, rows[0].values + bytes_of(format, cols)),
                   widen_plain(format, rows[1].values + bytes_of(format, cols)));
}

INLINE vector widen_8(k3_format format, const cursor *rows) { return widen_past(format, rows, 0); }

INLINE void decode_32(k3_format format, const cursor *rows, const codebook *codes, vector table,
                      vector out[4]) {
    if (format == K3_MXFP4)
        widen_mxfp4(rows, out);
    else if (format == K3_FP8)
        widen_fp8(rows, table, out);
    else if (format == K3_PACKED)
        widen_packed(codes, (__m512i)table, rows, out);
    else if (format == K3_BF16)
        widen_bf16(rows, out);
    else
        UNROLL (i, 4) out[i] = widen_past(format, rows, 8 * i);
}

INLINE vector widen_along(k3_format format, const uint8_t *values) {
    if (format == K3_F32) return _mm512_loadu_ps(values);
    return stacked(widen_plain(format, values), widen_plain(format, values + bytes_of(format, 8)));
}

#define step_of(format, decoded, step) (decoded)[step]

#include "kernels/products.h"
#include "kernels/sums.h"

static void fill_mxfp4_values(void) {
    for (int scale = 0; scale < 256; scale++)
        for (int code = 0; code < 16; code++) mxfp4_values[scale][code] = mxfp4_value(code, scale);
}

const kernel_set *avx512_kernels(void) {
    static const kernel_set set = {"avx512",     multiply,    combine, .crc32 = crc32_by_folding,
                                   .spin = spin, LOOP_KERNELS};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!cpu_has_avx512()) return NULL;
    pthread_once(&once, fill_mxfp4_values);
    return &set;
}

#else

const kernel_set *avx512_kernels(void) { return NULL; }

#endif
