/* Arithmetic on vectors and weight formats. scalar.c defines every result, and each other
 * instruction set gives the same bits faster. */
#ifndef K3_KERNELS_H
#define K3_KERNELS_H

#include "k3.h"

#include <stddef.h>

/* For the files that define TARGET, the instructions that their functions may use. */
#define INLINE static inline __attribute__((always_inline)) TARGET

/* A dot product keeps this many running sums. Column c is added to lane c % LANES with one fused
 * multiply-add, in ascending order, and lanes_total() joins them. */
enum { LANES = 8 };

static inline float lanes_total(const float *lane) {
    return ((lane[0] + lane[1]) + (lane[2] + lane[3])) +
           ((lane[4] + lane[5]) + (lane[6] + lane[7]));
}

/* Columns that share an MXFP4 scale, or a packed block. */
enum { GROUP = 32 };

/* What the blocks of one packed tile refer to. */
typedef struct {
    const uint8_t *table, *escapes;
    uint64_t escape_count;
} codebook;

/* Rows of weights in memory, with no alignment. */
typedef struct {
    k3_format format;
    int rows, cols;
    const uint8_t *values;
    size_t stride;         /* bytes from row to row */
    const uint8_t *scales; /* MXFP4: [rows][cols / GROUP]. FP8: by block of the whole matrix */
    codebook codes;        /* packed */

    const uint8_t *bias;     /* NULL, or by row of the whole matrix. The kernels do not add it */
    k3_format vector_format; /* of the bias, and of FP8's scales */
    int first_row;           /* of these, in the whole matrix */
} matrix;

/* `count` vectors in and as many out. Strides are in floats. */
typedef struct {
    const float *x;
    size_t x_stride;
    float *y;
    size_t y_stride;
    int count;
} batch;

/* Up to `count` of the vectors, from `first` on. */
static inline batch batch_part(batch whole, int first, int count) {
    whole.x += (size_t)first * whole.x_stride;
    whole.y += (size_t)first * whole.y_stride;
    whole.count = count < whole.count - first ? count : whole.count - first;
    return whole;
}

matrix matrix_of(k3_format format, int rows, int cols, const void *values, const void *scales);

/* Up to `count` rows, from `first` on. */
matrix matrix_rows(matrix whole, int first, int count);

/* One weight as float32. That is exact, except that FP8 times a float32 scale is rounded once. */
float matrix_at(const matrix *w, int row, int col);

float mxfp4_value(int code, int scale);

/* The 16 values of an MXFP4 scale as BF16, which holds each exactly, byte by byte. */
typedef struct {
    uint8_t low[16], high[16];
} __attribute__((aligned(32))) mxfp4_table;

/* By scale. kernels_available() has them filled. */
extern mxfp4_table mxfp4_tables[256];
void fill_mxfp4_tables(void);

enum { SPIN_SUMS = 12 * LANES, SPIN_OPERATIONS = 2 * SPIN_SUMS };

typedef struct {
    const char *name;

    /* y[row] = the dot product of that row with x. */
    void (*multiply)(const matrix *w, batch b);
    /* y[col] = the sum of x[row] * w[row][col], in ascending order of rows. */
    void (*combine)(const matrix *w, batch b);

    /* The rest are written once, in loops.h. */
    float (*dot)(const float *a, const float *b, int n);
    void (*add_scaled)(float *y, float factor, const float *x, int n);
    void (*add_rectified)(float *y, float factor, const float *x, int n);
    void (*rms)(float *y, const float *x, const float *weight, float eps, int n);
    void (*softmax)(float *x, float factor, int n);
    void (*sigmoid)(float *x, int n);
    void (*gate)(float *x, const float *gate, int n);
    void (*silu)(float *gate, const float *up, int n);
    void (*situ)(float *gate, const float *up, float beta, float linear_beta, int n);
    void (*clamped_swiglu)(float *gate, const float *up, float limit, int n);
    void (*phases)(float *cosines, float *sines, const double *rates, double scale, int position,
                   int n);
    void (*rotate)(float *x, const float *cosines, const float *sines, int pairs);
    void (*convolve)(float *x, float *past, const float *taps, int tap_count, int n);
    void (*bounded_decay)(float *z, const float *bias, float log_rate, float bound, int n);
    void (*softplus_decay)(float *z, const float *bias, float log_rate, int n);
    void (*delta_rule)(float *state, const float *q, const float *k, float *v, const float *decay,
                       float beta, float *out, int n);

    /* As zlib computes it. */
    uint32_t (*crc32)(const uint8_t *data, size_t bytes);

    /* For measuring the machine. Each returns something that depends on all of its work. */
    uint64_t (*read_memory)(const uint64_t *words, size_t count);
    float (*spin)(int rounds); /* SPIN_OPERATIONS a round */
} kernel_set;

/* Those that this processor runs, fastest first; NULL past the last. */
const kernel_set *kernels_available(int index);

extern const kernel_set scalar_kernels;

uint32_t crc32_by_table(const uint8_t *data, size_t bytes);
uint32_t crc32_by_folding(const uint8_t *data, size_t bytes);     /* x86 with PCLMUL */
uint32_t crc32_by_instruction(const uint8_t *data, size_t bytes); /* ARM with CRC */

/* NULL where the processor lacks the instructions. */
const kernel_set *avx2_kernels(void);
const kernel_set *avx512_kernels(void);
const kernel_set *neon_kernels(void);

#endif
