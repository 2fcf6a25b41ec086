/* Holds every kernel of every instruction set to the scalar one's bits. It prints the sets, then a
 * checksum of all results, which must be the same on every processor and from every compiler. */
#include "kernels/packed.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { INPUTS = 1 << 18, OUTPUTS = 1 << 18, WEIGHTS = 1 << 17, GAP = 3 };

static uint64_t seed = 1;
static uint32_t checksum;
static float x[INPUTS];

/* Never twice in one sum, whose order compilers differ on. */
static uint32_t below(uint32_t limit) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(seed >> 32) % limit;
}

#define ONE_OF(...) ((int[]){__VA_ARGS__}[below(sizeof((int[]){__VA_ARGS__}) / sizeof(int))])

/* A trial works on the first `floats` of y, which start as x does. */
typedef void trial_fn(const kernel_set *k, const void *details, float *y);

static void compare(const char *name, trial_fn *run, const void *details, int floats) {
    static float results[2][OUTPUTS];
    const size_t bytes = (size_t)floats * sizeof(float);
    const kernel_set *k = &scalar_kernels;
    for (int i = 0; k; k = kernels_available(i++)) {
        if (i > 0 && k == &scalar_kernels) continue;
        float *y = memcpy(results[i > 0], x, bytes);
        run(k, details, y);
        for (int j = 0; j < floats; j++)
            if (isnan(y[j])) y[j] = NAN; /* processors differ in a NaN's sign and payload */
        if (memcmp(y, results[0], bytes) == 0) continue;
        fprintf(stderr, "%s differs from scalar in %s\n", k->name, name);
        exit(1);
    }
    checksum = checksum * 31 + crc32_by_table((const uint8_t *)results[0], bytes);
}

/* ---- Matrices ---- */

typedef struct {
    matrix w;
    const float *x;
    int positions;
} product;

static void multiply(const kernel_set *k, const void *details, float *y) {
    const product *p = details;
    k->multiply(&p->w, (batch){p->x, p->w.cols + GAP, y, p->w.rows + GAP, p->positions});
}

static void combine(const kernel_set *k, const void *details, float *y) {
    const product *p = details;
    k->combine(&p->w, (batch){p->x, p->w.rows + GAP, y, p->w.cols + GAP, p->positions});
}

static void compare_products(product p) {
    char name[80];
    snprintf(name, sizeof name, "format %d, %d by %d, for %d positions", p.w.format, p.w.rows,
             p.w.cols, p.positions);
    compare(name, multiply, &p, p.positions * (p.w.rows + GAP));
    compare(name, combine, &p, p.positions * (p.w.cols + GAP));
}

/* Rows from some way down a larger matrix, with scales of any float format. */
static matrix random_fp8(int rows, int cols, uint8_t *codes) {
    static uint8_t scales[1 + 1024];
    for (int i = 0; i < rows * cols; i++) codes[i] = (uint8_t)below(256);
    for (int i = 0; i < rows * cols; i++)
        if ((codes[i] & 127) == 127) codes[i] = 0;
    for (int i = 0; i < 1024; i++) scales[1 + i] = (uint8_t)(i % 2 ? 52 + below(8) : below(256));
    matrix w = matrix_of(K3_FP8, rows, cols, codes, scales + 1);
    w.vector_format = (k3_format)ONE_OF(K3_BF16, K3_F16, K3_F32);
    w.first_row = ONE_OF(0, 104, 120, 250);
    return w;
}

/* Finite, unaligned, and if packed with some escapes. */
static matrix random_matrix(k3_format format, int rows, int cols) {
    static uint8_t room[1 + 4 * WEIGHTS], scales[WEIGHTS / GROUP], tile[2 * WEIGHTS];
    uint8_t *values = room + 1;
    const int count = rows * cols;
    for (int i = 0; i < (format == K3_F32 ? 4 : 2) * count; i++) {
        values[i] = (uint8_t)below(256);
        if (format == K3_MXFP4 || i % 2 == 0) continue;
        values[i] = (uint8_t)((values[i] & 128) | (below(200) ? 58 + below(6) : below(58)));
    }
    for (int i = 0; i < count / GROUP; i++) scales[i] = (uint8_t)(120 + below(8));
    if (format == K3_FP8) return random_fp8(rows, cols, values);
    const int64_t packed = format == K3_PACKED ? k3_pack(values, count, tile) : 0;
    if (packed) return packed_matrix(rows, cols, tile, packed);
    return matrix_of(format == K3_PACKED ? K3_BF16 : format, rows, cols, values, scales);
}

static void compare_shapes(k3_format format) {
    const bool grouped = format == K3_MXFP4 || format == K3_PACKED;
    for (int round = 0; round < 80; round++) {
        int cols = ONE_OF(32, 64, 96, 160, 544, 1184, 3104);
        if (!grouped) cols -= ONE_OF(0, 0, 0, 8, 16, 24, 29);
        int rows = ONE_OF(1, 2, 3, 4, 5, 7, 8, 13, 32, 41);
        if (cols < 100) rows += ONE_OF(0, 64);
        const int positions = cols < 200 && round % 8 == 0 ? 100 : round % 2 ? 1 : 2 + round % 13;
        compare_products((product){random_matrix(format, rows, cols), x, positions});
    }
}

/* Subnormals, infinities and NaNs among them. Each position picks out one column. */
static void compare_every_weight(void) {
    static uint16_t patterns[1 << 16];
    static uint8_t codes[256 * GROUP / 2], scales[256];
    static float picks[INPUTS];
    for (int i = 0; i < 1 << 16; i++) patterns[i] = (uint16_t)i;
    for (int i = 0; i < 256 * GROUP / 2; i++) codes[i] = (uint8_t)(i % 16 * 16 + (i + 5) % 16);
    static uint8_t fp8[256 * GROUP]; /* a row for each code, since a NaN fills its row */
    static const float fp8_scales[] = {0.3f, 0x1p-120f};
    for (int i = 0; i < 256; i++) scales[i] = (uint8_t)i;
    for (int i = 0; i < 256; i++) fp8[i * GROUP + i % GROUP] = (uint8_t)i;
    for (int i = 0; i < GROUP; i++) picks[i * (GROUP + GAP) + i] = 1;
    const matrix all[] = {matrix_of(K3_BF16, (1 << 16) / GROUP, GROUP, patterns, NULL),
                          matrix_of(K3_F16, (1 << 16) / GROUP, GROUP, patterns, NULL),
                          matrix_of(K3_MXFP4, 256, GROUP, codes, scales),
                          matrix_of(K3_FP8, 256, GROUP, fp8, fp8_scales)};
    for (int i = 0; i < 4; i++) compare_products((product){all[i], picks, GROUP});
}

/* ---- The rest ---- */

enum { LOOP_ROWS = 21 }; /* of n floats each, and then a state of n by n */

static void loops(const kernel_set *k, const void *details, float *y) {
    const int n = *(const int *)details;
    const float *a = x + INPUTS / 2, *b = a + n;
    double rates[n];
    for (int i = 0; i < n; i++) rates[i] = a[i] / 64;
    for (int i = 0; i < 6 * n; i += 3) y[i] *= 40; /* past the ends of exp's range */
    k->softmax(y, 0.7f, n);
    k->sigmoid(y + n, n);
    k->silu(y + 2 * n, a, n);
    k->situ(y + 3 * n, a, 2, 3, n);
    k->bounded_decay(y + 4 * n, a, 0.3f, -5, n);
    k->softplus_decay(y + 5 * n, a, 0.3f, n);
    k->clamped_swiglu(y + 20 * n, a, 2.5f, n);
    k->gate(y + 6 * n, a, n);
    k->add_scaled(y + 7 * n, k->dot(a, b, n), a, n);
    k->rms(y + 8 * n, a, b, 1e-5f, n);
    k->phases(y + 9 * n, y + 10 * n, rates, 1.1, 999983, n);
    k->rotate(y + 11 * n, a, b, n);
    k->convolve(y + 13 * n, y + 14 * n, a, 4, n);
    k->delta_rule(y + LOOP_ROWS * n, a, b, y + 17 * n, y + 4 * n, 0.4f, y + 18 * n, n);
    const uint32_t crc = k->crc32((const uint8_t *)a + 1, (size_t)n * n);
    y[19 * n] = (float)(crc >> 16 ^ (crc & 0xffff));
}

int main(void) {
    for (int i = 0; kernels_available(i); i++) printf("%s ", kernels_available(i)->name);
    for (int i = 0; i < INPUTS; i++) x[i] = (float)below(1 << 24) / (1 << 21) - 4;
    for (k3_format format = K3_BF16; format <= K3_PACKED; format++) compare_shapes(format);
    compare_every_weight();
    for (int n = 1; n < 140; n += 1 + n / 8) compare("the loops", loops, &n, (LOOP_ROWS + n) * n);
    printf("%08x\n", checksum);
}
