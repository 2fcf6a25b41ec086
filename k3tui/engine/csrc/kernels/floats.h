/* What the bits of each floating-point format mean. Values in memory need no alignment. */
#ifndef K3_FLOATS_H
#define K3_FLOATS_H

#include "kernels/kernels.h"
#include "system/system.h"

#include <string.h>

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float f16_value(uint32_t half) {
    uint32_t exponent = half >> 10 & 31, fraction = half & 1023;
    float size = exponent == 0    ? (float)fraction * 0x1p-24f
                 : exponent == 31 ? from_bits(0x7f800000 | fraction << 13)
                                  : from_bits((exponent + 112) << 23 | fraction << 13);
    return half & 0x8000 ? -size : size;
}

/* One of an array of BF16, F16 or F32. */
static inline float float_at(k3_format format, const uint8_t *values, size_t index) {
    if (format == K3_F32) {
        float value;
        memcpy(&value, values + index * sizeof value, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, values + index * sizeof half, sizeof half);
    return format == K3_BF16 ? from_bits((uint32_t)half << 16) : f16_value(half);
}

/* ---- FP8 ----
 *
 * Every processor widens F16, so a code becomes the F16 that is a 256th of its value, and the scale
 * makes up for that. The weight is their product, and joins a dot product as any other does. */

/* From codes in the high bytes of signed 16-bit words, one or a vector of them. After the shift,
 * bit 14 repeats the sign. It must be set only for NaN, the one code whose successor carries into
 * it. */
#define FP8_TO_F16(words, unsigned_type)                                                           \
    ((unsigned_type)((words) >> 1) ^ (((unsigned_type)((words) >> 1) + 0x80) & 0x4000))

/* The scales of a row's blocks. */
static inline const uint8_t *fp8_scales_of(const matrix *w, size_t row) {
    const size_t across = CEIL_DIV((size_t)w->cols, K3_FP8_BLOCK);
    const size_t width = w->vector_format == K3_F32 ? 4 : 2;
    return w->scales + (w->first_row + row) / K3_FP8_BLOCK * across * width;
}

/* The scale at one of that row's columns. */
static inline float fp8_scale(const matrix *w, const uint8_t *scales, size_t col) {
    return float_at(w->vector_format, scales, col / K3_FP8_BLOCK);
}

enum { FP8_OVER_F16 = 256 };

#endif
