/* Kernels for 64-bit ARM. A register has four lanes, so a vector is two of them. */
#include "kernels/kernels.h"

#ifdef __aarch64__

#define TARGET
#include "kernels/loops.h"
#include "kernels/unrolling.h"

#include <arm_neon.h>

typedef struct {
    float32x4_t first, second;
} vector;
enum { STACKED = 1, VECTORS = 4, POSITIONS = 3, DIRECT_POSITIONS = 2, ABREAST = 1 };

#define SETTLE(value) __asm__ volatile("" : "+w"((value).first), "+w"((value).second))

INLINE vector fused(vector a, vector b, vector sum) {
    return (vector){vfmaq_f32(sum.first, a.first, b.first),
                    vfmaq_f32(sum.second, a.second, b.second)};
}

INLINE vector times(vector a, vector b) { return (vector){a.first * b.first, a.second * b.second}; }
INLINE vector splat(float x) { return (vector){vdupq_n_f32(x), vdupq_n_f32(x)}; }
INLINE vector splat_rows(const float *by_row) { return splat(*by_row); }
INLINE vector load_lanes(const float *x) { return (vector){vld1q_f32(x), vld1q_f32(x + 4)}; }
INLINE vector load_table(const uint8_t *table) {
    return (vector){.first = (float32x4_t)vld1q_u8(table)};
}

/* lanes_total() of four sums at once. Only the first `rows` are stored. */
INLINE void store_totals(const vector sums[VECTORS], float *y, int rows) {
    float32x4_t pairs[VECTORS];
    UNROLL (v, VECTORS) pairs[v] = vpaddq_f32(sums[v].first, sums[v].second);
    const float32x4_t totals =
        vpaddq_f32(vpaddq_f32(pairs[0], pairs[1]), vpaddq_f32(pairs[2], pairs[3]));
    if (rows >= VECTORS)
        vst1q_f32(y, totals);
    else
        UNROLL (v, VECTORS - 1)
            if (v < rows) y[v] = totals[v];
}

/* ---- Weights to vectors ---- */

INLINE vector vector_of(uint16x8_t first, uint16x8_t second) {
    return (vector){(float32x4_t)first, (float32x4_t)second};
}

/* A byte for each of 32 columns, in the order of slot_of(). */
typedef struct {
    uint8x16_t first, second;
} slots;

INLINE slots load_slots(const uint8_t *bytes) {
    return (slots){vld1q_u8(bytes), vld1q_u8(bytes + 16)};
}
INLINE slots nibbles_of(uint8x16_t bytes) { return (slots){bytes & 15, bytes >> 4}; }

INLINE slots look_up(uint8x16_t table, slots codes) {
    return (slots){vqtbl1q_u8(table, codes.first), vqtbl1q_u8(table, codes.second)};
}

/* 32 columns from their BF16 bytes. Halves become floats by transposing with zeros, since some
 * cores shift in only half of their pipelines. */
INLINE void join_bytes(slots low, slots high, vector out[4]) {
    const slots pairs[2] = {{vzip1q_u8(low.first, high.first), vzip1q_u8(low.second, high.second)},
                            {vzip2q_u8(low.first, high.first), vzip2q_u8(low.second, high.second)}};
    const uint16x8_t zeros = vdupq_n_u16(0);
    UNROLL (i, 2) {
        const uint16x8_t first = (uint16x8_t)pairs[i].first, second = (uint16x8_t)pairs[i].second;
        out[2 * i] = vector_of(vtrn1q_u16(zeros, first), vtrn1q_u16(zeros, second));
        out[2 * i + 1] = vector_of(vtrn2q_u16(zeros, first), vtrn2q_u16(zeros, second));
    }
}

INLINE void widen_mxfp4(const uint8_t *bytes, const mxfp4_table *table, vector out[4]) {
    const uint8x16_t spread = {0, 4, 1, 5, 8, 12, 9, 13, 2, 6, 3, 7, 10, 14, 11, 15};
    const slots nibbles = nibbles_of(vqtbl1q_u8(vld1q_u8(bytes), spread));
    const uint16x8_t even = (uint16x8_t)nibbles.first, odd = (uint16x8_t)nibbles.second;
    const slots codes = {(uint8x16_t)vzip1q_u16(even, odd), (uint8x16_t)vzip2q_u16(even, odd)};
    join_bytes(look_up(vld1q_u8(table->low), codes), look_up(vld1q_u8(table->high), codes), out);
}

INLINE void widen_packed(const codebook *codes, uint8x16_t table, const uint8_t *block,
                         vector out[4]) {
    const uint8_t *escape = escape_of(codes, block);
    const slots high = escape ? load_slots(escape) : look_up(table, nibbles_of(vld1q_u8(block)));
    join_bytes(load_slots(block + CODE_BYTES), high, out);
}

INLINE vector widen_f16(float16x8_t halves) {
    return (vector){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

INLINE void widen_fp8(const uint8_t *bytes, vector scale, vector out[4]) {
    UNROLL (i, 4) {
        const int16x8_t words = (int16x8_t)vshll_n_u8(vld1_u8(bytes + 8 * i), 8);
        out[i] = times(widen_f16((float16x8_t)FP8_TO_F16(words, uint16x8_t)), scale);
    }
}

/* A vector's worth of consecutive weights of one row. */
INLINE vector widen_along(k3_format format, const uint8_t *values) {
    const uint8x16_t bytes = vld1q_u8(values);
    if (format == K3_F32) return (vector){(float32x4_t)bytes, (float32x4_t)vld1q_u8(values + 16)};
    if (format == K3_F16) return widen_f16((float16x8_t)bytes);
    const uint16x8_t zeros = vdupq_n_u16(0), halves = (uint16x8_t)bytes;
    return vector_of(vzip1q_u16(zeros, halves), vzip2q_u16(zeros, halves));
}

INLINE vector widen_8(k3_format format, const cursor *row) {
    return widen_along(format, row->values);
}

INLINE void decode_32(k3_format format, const cursor *row, const codebook *codes, vector table,
                      vector out[4]) {
    if (format == K3_MXFP4)
        widen_mxfp4(row->values, &mxfp4_tables[*row->scales], out);
    else if (format == K3_FP8)
        widen_fp8(row->values, table, out);
    else if (format == K3_PACKED)
        widen_packed(codes, (uint8x16_t)table.first, row->values, out);
    else
        UNROLL (i, 4) out[i] = widen_along(format, row->values + bytes_of(format, 8 * i));
}

#define step_of(format, decoded, step) (decoded)[step]

#include "kernels/products.h"
#include "kernels/sums.h"

const kernel_set *neon_kernels(void) {
    static const kernel_set set = {
        "neon", multiply, combine, .crc32 = crc32_by_instruction, .spin = spin, LOOP_KERNELS};
    return cpu_has_crc32() ? &set : NULL;
}

#else

const kernel_set *neon_kernels(void) { return NULL; }

#endif
