/* Kernels for x86 processors with AVX2, FMA and F16C. One vector holds a dot product's lanes. */
#include "kernels/packed.h"

#ifdef __x86_64__

#include "system/system.h"

#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "kernels/loops.h"

#define UNROLLED _Pragma("GCC unroll 16")

/* Calls an inlined function with the format as a constant, so each format gets its own loop. */
#define BY_FORMAT(format, function, ...)                                                           \
    ((format) == K3_BF16     ? function(K3_BF16, __VA_ARGS__)                                      \
     : (format) == K3_MXFP4  ? function(K3_MXFP4, __VA_ARGS__)                                     \
     : (format) == K3_PACKED ? function(K3_PACKED, __VA_ARGS__)                                    \
     : (format) == K3_F32    ? function(K3_F32, __VA_ARGS__)                                       \
                             : function(K3_F16, __VA_ARGS__))

enum { CACHE_LINE = 64 };
enum { ROWS = 4, DIRECT_POSITIONS = 3 }; /* multiplied side by side */

/* ---- Weights to vectors ---- */

/* For each MXFP4 scale, the low and the high bytes of its 16 values as BF16. */
static __m128i mxfp4_bytes[256][2];

static void fill_mxfp4_bytes(void) {
    for (int scale = 0; scale < 256; scale++) {
        for (int code = 0; code < 16; code++) {
            float value = mxfp4_value(code, scale);
            for (int half = 0; half < 2; half++)
                ((uint8_t *)&mxfp4_bytes[scale][half])[code] = ((uint8_t *)&value)[2 + half];
        }
    }
}

INLINE __m256i load_twice(const void *at) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(at));
}

/* The others come in groups of 32 columns. */
INLINE bool is_plain(k3_format format) { return format != K3_MXFP4 && format != K3_PACKED; }

/* Eight columns of a plain format. */
INLINE __m256 widen_8(k3_format format, const uint8_t *row, size_t col) {
    if (format == K3_F32) return _mm256_loadu_ps((const void *)(row + 4 * col));
    if (format == K3_F16) return _mm256_cvtph_ps(_mm_loadu_si128((const void *)(row + 2 * col)));
    const __m256i to_high_halves =
        _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080, 0x0b0a8080,
                          0x0d0c8080, 0x0f0e8080);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(load_twice(row + 2 * col), to_high_halves));
}

/* 32 columns from their BF16 bytes, which lie so that these steps leave the columns in order. */
INLINE void join_bytes(__m256i low, __m256i high, __m256 out[4]) {
    __m256i pairs[2] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    UNROLLED for (int i = 0; i < 2; i++) {
        out[2 * i] = _mm256_castsi256_ps(_mm256_slli_epi32(pairs[i], 16));
        out[2 * i + 1] = _mm256_castsi256_ps(_mm256_and_si256(pairs[i], _mm256_set1_epi32(-65536)));
    }
}

INLINE void widen_mxfp4(const uint8_t *nibbles, int scale, __m256 out[4]) {
    const __m256i spread = _mm256_setr_epi32(0x04000400, 0x05010501, 0x0c080c08, 0x0d090d09,
                                             0x06020602, 0x07030703, 0x0e0a0e0a, 0x0f0b0f0b);
    __m256i twice = _mm256_shuffle_epi8(load_twice(nibbles), spread);
    __m256i codes = _mm256_and_si256(_mm256_blend_epi16(twice, _mm256_srli_epi16(twice, 4), 0xaa),
                                     _mm256_set1_epi8(15));
    join_bytes(_mm256_shuffle_epi8(load_twice(&mxfp4_bytes[scale][0]), codes),
               _mm256_shuffle_epi8(load_twice(&mxfp4_bytes[scale][1]), codes), out);
}

INLINE void widen_packed(const codebook *codes, __m256i table, const uint8_t *block,
                         __m256 out[4]) {
    const uint8_t *escape = escape_of(codes, block);
    __m256i nibbles = _mm256_srlv_epi64(load_twice(block), _mm256_setr_epi64x(0, 0, 4, 4));
    __m256i high =
        escape ? _mm256_loadu_si256((const void *)escape)
               : _mm256_shuffle_epi8(table, _mm256_and_si256(nibbles, _mm256_set1_epi8(15)));
    join_bytes(_mm256_loadu_si256((const void *)(block + CODE_BYTES)), high, out);
}

/* ROWS rows of a matrix. Past its end the last row repeats, and its results are dropped. */
typedef struct {
    const uint8_t *values[ROWS], *scales[ROWS];
    const codebook *codes;
    __m256i table;
} row_group;

INLINE row_group rows_from(const matrix *w, int first) {
    row_group group;
    group.codes = &w->codes;
    group.table = w->codes.table ? load_twice(w->codes.table) : _mm256_setzero_si256();
    UNROLLED for (int r = 0; r < ROWS; r++) {
        size_t row = (size_t)MIN(first + r, w->rows - 1);
        group.values[r] = w->values + row * w->stride;
        group.scales[r] = w->scales ? w->scales + row * (w->cols / GROUP) : NULL;
    }
    return group;
}

INLINE void widen_32(k3_format format, const row_group *group, int r, size_t col, __m256 out[4]) {
    const uint8_t *row = group->values[r];
    if (format == K3_MXFP4)
        widen_mxfp4(row + col / 2, group->scales[r][col / GROUP], out);
    else if (format == K3_PACKED)
        widen_packed(group->codes, group->table, row + col / GROUP * BLOCK_BYTES, out);
    else
        UNROLLED for (int i = 0; i < 4; i++) out[i] = widen_8(format, row, col + 8 * i);
}

INLINE size_t bytes_of(k3_format format, size_t cols) {
    if (format == K3_PACKED) return cols / GROUP * BLOCK_BYTES;
    return format == K3_MXFP4 ? cols / 2 : format == K3_F32 ? cols * 4 : cols * 2;
}

/* lanes_total() of ROWS sums at once. */
INLINE void store_totals(const __m256 sums[ROWS], float *y, int rows) {
    __m256 halves =
        _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    __m128 totals = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1));
    if (rows >= ROWS)
        _mm_storeu_ps(y, totals);
    else
        for (int r = 0; r < rows; r++) y[r] = totals[r];
}

/* ---- A few positions: bound by memory, so weights go straight into the multiply ---- */

INLINE void add_product(k3_format format, __m256 *sum, __m256 weights, const float *x) {
    *sum = _mm256_fmadd_ps(weights, _mm256_loadu_ps(x), *sum);
    /* Or else the compiler gathers these after the last row's decoding, and spills its results. */
    if (!is_plain(format)) __asm__ volatile("" : "+x"(*sum));
}

INLINE void multiply_directly(k3_format format, const matrix *w, batch b, int count) {
    const size_t lead = ROUND_UP(4096, ROWS * w->stride); /* whole groups of rows ahead */
    for (int first = 0; first < w->rows; first += ROWS) {
        row_group group = rows_from(w, first);
        __m256 sums[DIRECT_POSITIONS][ROWS] = {{{0}}};
        size_t col = 0;
        for (; col + 32 <= (size_t)w->cols; col += 32) {
            UNROLLED for (int r = 0; r < ROWS; r++) {
                __builtin_prefetch(group.values[r] + bytes_of(format, col) + lead, 0, 2);
                __m256 weights[4];
                widen_32(format, &group, r, col, weights);
                UNROLLED for (int i = 0; i < 4; i++) UNROLLED for (int p = 0; p < count; p++)
                    add_product(format, &sums[p][r], weights[i],
                                b.x + p * b.x_stride + col + 8 * i);
            }
        }
        for (; is_plain(format) && col < (size_t)w->cols; col += 8) {
            UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int p = 0; p < count; p++)
                add_product(format, &sums[p][r], widen_8(format, group.values[r], col),
                            b.x + p * b.x_stride + col);
        }
        UNROLLED for (int p = 0; p < count; p++)
            store_totals(sums[p], b.y + p * b.y_stride + first, w->rows - first);
    }
}

/* ---- Many positions: bound by arithmetic, so a panel of weights is widened once for all ---- */

enum { PANEL_COLS = 512, BLOCK_ROWS = 32, BLOCK_POSITIONS = 96, POSITIONS = 3 };

INLINE void widen_panel(k3_format format, const matrix *w, int first, int from, int cols,
                        __m256 (*panel)[ROWS]) {
    row_group group = rows_from(w, first);
    int col = 0;
    for (; col + 32 <= cols; col += 32) {
        UNROLLED for (int r = 0; r < ROWS; r++) {
            __m256 weights[4];
            widen_32(format, &group, r, from + col, weights);
            UNROLLED for (int i = 0; i < 4; i++) panel[col / 8 + i][r] = weights[i];
        }
    }
    for (; is_plain(format) && col < cols; col += 8)
        for (int r = 0; r < ROWS; r++)
            panel[col / 8][r] = widen_8(format, group.values[r], from + col);
}

/* The weights of a later panel. They are asked for a line at a time between the multiplies: all at
 * once, they would stall the core until memory answered. */
typedef struct {
    const uint8_t *first;
    size_t stride;
    int lines; /* in all ROWS rows */
} errand;

INLINE void add_panel(__m256 (*panel)[ROWS], int cols, const float *x, size_t x_stride, int count,
                      __m256 (*carried)[ROWS], errand ahead) {
    __m256 sums[POSITIONS][ROWS];
    UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int r = 0; r < ROWS; r++) sums[p][r] =
        carried[p][r];
    for (int step = 0; step < cols / 8; step++) {
        if (step < ahead.lines)
            __builtin_prefetch(ahead.first + (unsigned)step % ROWS * ahead.stride +
                                   (unsigned)step / ROWS * CACHE_LINE,
                               0, 2);
        __m256 xs[POSITIONS];
        UNROLLED for (int p = 0; p < count; p++) xs[p] =
            _mm256_loadu_ps(x + p * x_stride + 8 * step);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            __m256 weights = panel[step][r];
            __asm__("" : "+x"(weights)); /* one load, not one inside each multiply */
            UNROLLED for (int p = 0; p < count; p++) sums[p][r] =
                _mm256_fmadd_ps(weights, xs[p], sums[p][r]);
        }
    }
    UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int r = 0; r < ROWS; r++) carried[p][r] =
        sums[p][r];
}

/* For the same rows, or past their end for those of the next block. */
INLINE errand next_panel(const matrix *w, int row, int from) {
    const bool wraps = from + PANEL_COLS >= w->cols;
    size_t offset = wraps ? BLOCK_ROWS * w->stride : bytes_of(w->format, from + PANEL_COLS);
    int lines = ROWS * (int)(bytes_of(w->format, PANEL_COLS) / CACHE_LINE);
    return (errand){w->values + row * w->stride + offset, w->stride, lines};
}

/* The lanes are carried unreduced from panel to panel, which keeps the order of summation. */
static TARGET void multiply_block(const matrix *w, batch b) {
    __m256 panel[PANEL_COLS / 8][ROWS], sums[BLOCK_ROWS / ROWS][BLOCK_POSITIONS][ROWS];
    const int groups = CEIL_DIV(w->rows, ROWS);
    for (int g = 0; g < groups; g++) memset(sums[g], 0, (size_t)b.count * sizeof sums[g][0]);

    for (int from = 0; from < w->cols; from += PANEL_COLS) {
        int cols = MIN(PANEL_COLS, w->cols - from);
        for (int g = 0; g < groups; g++) {
            BY_FORMAT(w->format, widen_panel, w, g * ROWS, from, cols, panel);
            int p = b.count < POSITIONS ? 0 : POSITIONS;
            if (p)
                add_panel(panel, cols, b.x + from, b.x_stride, POSITIONS, sums[g],
                          next_panel(w, g * ROWS, from));
            for (; p < b.count; p += POSITIONS) {
                const float *x = b.x + p * b.x_stride + from;
                const errand none = {0};
                switch (b.count - p) {
                case 1: add_panel(panel, cols, x, b.x_stride, 1, &sums[g][p], none); break;
                case 2: add_panel(panel, cols, x, b.x_stride, 2, &sums[g][p], none); break;
                default: add_panel(panel, cols, x, b.x_stride, POSITIONS, &sums[g][p], none);
                }
            }
        }
    }
    for (int p = 0; p < b.count; p++)
        for (int g = 0; g < groups; g++)
            store_totals(sums[g][p], b.y + p * b.y_stride + g * ROWS, w->rows - g * ROWS);
}

static TARGET void multiply(const matrix *w, batch b) {
    if (w->cols % 8) {
        scalar_kernels.multiply(w, b);
    } else if (b.count == 1) {
        BY_FORMAT(w->format, multiply_directly, w, b, 1);
    } else if (b.count == 2) {
        BY_FORMAT(w->format, multiply_directly, w, b, 2);
    } else if (b.count == 3) {
        BY_FORMAT(w->format, multiply_directly, w, b, 3);
    } else {
        for (int row = 0; row < w->rows; row += BLOCK_ROWS) {
            matrix block = matrix_rows(*w, row, BLOCK_ROWS);
            for (int p = 0; p < b.count; p += BLOCK_POSITIONS) {
                batch part = batch_part(b, p, BLOCK_POSITIONS);
                part.y += row;
                multiply_block(&block, part);
            }
        }
    }
}

/* ---- Weighted sums of rows ---- */

enum { STRIP_ROWS = 64, OUTPUTS = 6 };

INLINE void combine_strip(k3_format format, const matrix *w, batch b, int count) {
    for (int col = 0; col < w->cols; col += 16) {
        __m256 sums[OUTPUTS][2];
        UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int i = 0; i < 2; i++) sums[p][i] =
            _mm256_loadu_ps(b.y + p * b.y_stride + col + 8 * i);
        for (int row = 0; row < w->rows; row++) {
            const uint8_t *values = w->values + row * w->stride;
            __m256 weights[2] = {widen_8(format, values, col), widen_8(format, values, col + 8)};
            UNROLLED for (int p = 0; p < count; p++) {
                __m256 x = _mm256_set1_ps(b.x[p * b.x_stride + row]);
                UNROLLED for (int i = 0; i < 2; i++) sums[p][i] =
                    _mm256_fmadd_ps(weights[i], x, sums[p][i]);
            }
        }
        UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int i = 0; i < 2; i++)
            _mm256_storeu_ps(b.y + p * b.y_stride + col + 8 * i, sums[p][i]);
    }
}

static TARGET void combine(const matrix *w, batch b) {
    if (w->cols % 16 || !is_plain(w->format)) {
        scalar_kernels.combine(w, b);
        return;
    }
    for (int p = 0; p < b.count; p++)
        memset(b.y + p * b.y_stride, 0, (size_t)w->cols * sizeof *b.y);
    for (int row = 0; row < w->rows; row += STRIP_ROWS) {
        matrix strip = matrix_rows(*w, row, STRIP_ROWS);
        for (int p = 0; p < b.count;) {
            batch part = batch_part(b, p, OUTPUTS);
            part.x += row;
            if (part.count == OUTPUTS)
                BY_FORMAT(w->format, combine_strip, &strip, part, OUTPUTS);
            else
                BY_FORMAT(w->format, combine_strip, &strip, part, 1);
            p += part.count == OUTPUTS ? OUTPUTS : 1;
        }
    }
}

static TARGET float spin(int rounds) {
    const __m256 half = _mm256_set1_ps(0.5f), one = _mm256_set1_ps(1);
    __m256 sums[SPIN_SUMS / LANES], total = one;
    UNROLLED for (int i = 0; i < SPIN_SUMS / LANES; i++) sums[i] = _mm256_set1_ps((float)i + 3);
    for (int round = 0; round < rounds; round++)
        UNROLLED for (int i = 0; i < SPIN_SUMS / LANES; i++) sums[i] =
            _mm256_fmadd_ps(sums[i], half, one);
    UNROLLED for (int i = 0; i < SPIN_SUMS / LANES; i++) total += sums[i];
    return total[0];
}

const kernel_set *avx2_kernels(void) {
    static const kernel_set set = {"avx2", multiply, combine, .spin = spin, LOOP_KERNELS};
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
    pthread_once(&once, fill_mxfp4_bytes);
    return &set;
}

#else

const kernel_set *avx2_kernels(void) { return NULL; }

#endif
