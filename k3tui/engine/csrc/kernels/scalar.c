/* The kernels that define the result. They run anywhere, on matrices of any size. */
#define TARGET
#include "kernels/loops.h"

static void multiply(const matrix *w, batch b) {
    for (int i = 0; i < b.count; i++, b.x += b.x_stride, b.y += b.y_stride) {
        for (int row = 0; row < w->rows; row++) {
            float lane[LANES] = {0};
            for (int col = 0; col < w->cols; col++)
                lane[col % LANES] = fmaf(matrix_at(w, row, col), b.x[col], lane[col % LANES]);
            b.y[row] = lanes_total(lane);
        }
    }
}

static void combine(const matrix *w, batch b) {
    for (int i = 0; i < b.count; i++, b.x += b.x_stride, b.y += b.y_stride) {
        memset(b.y, 0, (size_t)w->cols * sizeof *b.y);
        for (int row = 0; row < w->rows; row++)
            for (int col = 0; col < w->cols; col++)
                b.y[col] = fmaf(matrix_at(w, row, col), b.x[row], b.y[col]);
    }
}

const kernel_set scalar_kernels = {"scalar", multiply, combine, LOOP_KERNELS};

const kernel_set *kernels_available(int index) {
    const kernel_set *all[] = {avx2_kernels(), &scalar_kernels};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i] && index-- == 0) return all[i];
    return NULL;
}
