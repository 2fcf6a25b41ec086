/* What the bytes of each weight format mean. */
#include "kernels/floats.h"
#include "kernels/packed.h"

#include <math.h>
#include <string.h>

static size_t bits_of(k3_format format) {
    return format == K3_MXFP4 ? 4 : format == K3_FP8 ? 8 : format == K3_F32 ? 32 : 16;
}

matrix matrix_of(k3_format format, int rows, int cols, const void *values, const void *scales) {
    const size_t stride = (size_t)cols * bits_of(format) / 8;
    return (matrix){format, rows, cols, values, stride, scales, .vector_format = K3_F32};
}

matrix matrix_rows(matrix whole, int first, int count) {
    whole.rows = MIN(count, whole.rows - first);
    whole.first_row += first;
    whole.values += (size_t)first * whole.stride;
    if (whole.format == K3_MXFP4) whole.scales += (size_t)first * (whole.cols / GROUP);
    return whole;
}

float mxfp4_value(int code, int scale) {
    static const float sizes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    float size = scale == 255 ? NAN : sizes[code & 7] * from_bits((uint32_t)scale << 23);
    return code & 8 ? -size : size;
}

mxfp4_table mxfp4_tables[256];

void fill_mxfp4_tables(void) {
    for (int scale = 0; scale < 256; scale++) {
        mxfp4_table *table = &mxfp4_tables[scale];
        for (int code = 0; code < 16; code++) {
            uint32_t bits;
            memcpy(&bits, &(float){mxfp4_value(code, scale)}, sizeof bits);
            table->low[code] = (uint8_t)(bits >> 16);
            table->high[code] = (uint8_t)(bits >> 24);
        }
    }
}

float matrix_at(const matrix *w, int row, int col) {
    const uint8_t *values = w->values + (size_t)row * w->stride;
    if (w->format == K3_MXFP4) {
        int scale = w->scales[(size_t)row * (w->cols / GROUP) + col / GROUP];
        return mxfp4_value(values[col / 2] >> (col % 2 * 4) & 15, scale);
    }
    if (w->format == K3_FP8) {
        const int16_t word = (int16_t)(values[col] << 8);
        const float scale = FP8_OVER_F16 * fp8_scale(w, fp8_scales_of(w, row), col);
        return f16_value(FP8_TO_F16(word, uint16_t)) * scale;
    }
    if (w->format == K3_PACKED) {
        const uint8_t *block = values + (size_t)col / GROUP * BLOCK_BYTES;
        return from_bits((uint32_t)packed_at(&w->codes, block, col % GROUP) << 16);
    }
    return float_at(w->format, values, col);
}
