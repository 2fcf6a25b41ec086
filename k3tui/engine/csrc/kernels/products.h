/* The matrix product, for any width of vector. The file that includes this one defines:
 *
 *   vector, STACKED   a vector holds the lanes of STACKED rows' dot products
 *   VECTORS           how many are multiplied side by side
 *   POSITIONS         by so many positions, whose sums all stay in registers
 *   DIRECT_POSITIONS  or by so many, where weights are widened in the same loop
 *   ABREAST           how many vectors of coded weights one position decodes together
 *   decode_32         reads 32 columns, from which step_of gives each eight as a vector
 *   splat_rows        a vector with a value for each of its rows
 *   SETTLE, fused, times, splat, load_lanes, load_table, widen_8, store_totals
 */

/* clang puts off multiplies until after later loads, for which AVX2 has too few registers. */
#if defined(__clang__) && defined(__x86_64__)
enum { SETTLES_SUMS = sizeof(vector) == sizeof(__m256) };
#else
enum { SETTLES_SUMS = 0 };
#endif

enum { ROWS = STACKED * VECTORS, CACHE_LINE = 64 };

INLINE void advance(k3_format format, cursor *at, size_t cols) {
    at->values += bytes_of(format, cols);
    if (format == K3_MXFP4) at->scales += cols / GROUP;
}

INLINE cursor cursor_at(k3_format format, const matrix *w, size_t row, size_t col) {
    cursor at = {w->values + row * w->stride, NULL};
    if (format == K3_MXFP4) at.scales = w->scales + row * (w->cols / GROUP);
    if (format == K3_FP8) at.scales = fp8_scales_of(w, row);
    advance(format, &at, col);
    return at;
}

INLINE void clear_sums(vector (*sums)[VECTORS], int count) {
    UNROLL (p, count)
        UNROLL (v, VECTORS) sums[p][v] = splat(0);
}

/* Loops work on a copy, which the compiler can keep in registers. */
INLINE void copy_sums(vector (*to)[VECTORS], vector (*from)[VECTORS], int count) {
    UNROLL (p, count)
        UNROLL (v, VECTORS) to[p][v] = from[p][v];
}

/* ---- A few positions: bound by memory, so weights go straight into the multiply ---- */

INLINE void add_product(k3_format format, int count, vector *sum, vector weights, const float *x) {
    *sum = fused(weights, load_lanes(x), *sum);
    /* Or else the compiler gathers these after the last row's decoding, and spills its results. */
    if (!is_plain(format) || (SETTLES_SUMS && count > 1)) SETTLE(*sum);
}

enum { PAGE = 4096, STREAM_LEAD = 2048 };

/* Whether a group takes a row from each of ROWS stretches of the matrix, so that each is read as
 * one long stream, which memory serves faster than adjoining rows. That is nothing to
 * MXFP4, which is bound by instructions, or to a cache of keys, whose rows are too short to pay for
 * storing their totals one by one. */
INLINE bool in_streams(k3_format format) { return format != K3_MXFP4 && format != K3_F32; }

INLINE int rows_apart(k3_format format, const matrix *w) {
    return in_streams(format) ? CEIL_DIV(w->rows, ROWS) : 1;
}

/* Into the second cache. Into the first, long rows go a sixth slower on Zen 4. */
INLINE void prefetch(const void *at) { __builtin_prefetch(at, 0, 2); }

/* How the weights that come next are asked for. */
typedef enum { UNASKED, IN_ORDER, ROW_BY_ROW } prefetching;

/* A step's share of a later group of rows, which is asked for from its start to its end. */
INLINE void prefetch_in_order(k3_format format, cursor *later) {
    UNROLL (line, (int)(bytes_of(format, ROWS * GROUP) / CACHE_LINE))
        prefetch(later->values + line * CACHE_LINE);
    if (format == K3_MXFP4) prefetch(later->scales);
    advance(format, later, ROWS * GROUP);
}

INLINE void prefetch_rows(const cursor rows[ROWS], size_t lead) {
    UNROLL (r, ROWS) prefetch(rows[r].values + lead);
}

/* The FP8 scales of ROWS rows, at a column. */
INLINE void load_scales(const matrix *w, const cursor rows[ROWS], size_t col,
                        vector scales[VECTORS]) {
    float by_row[ROWS];
    UNROLL (r, ROWS) by_row[r] = fp8_scale(w, rows[r].scales, col);
    UNROLL (v, VECTORS) scales[v] = times(splat_rows(by_row + v * STACKED), splat(FP8_OVER_F16));
}

/* Adds `cols` columns of ROWS rows, from `from` on, to the sums of `count` positions. If `widened`
 * is given, the weights are left there for further positions. Past the matrix's end the last row
 * repeats, and its results are to be dropped. */
INLINE void add_columns(k3_format format, const matrix *w, int first, size_t from, size_t cols,
                        batch b, int count, vector (*carried)[VECTORS], vector (*widened)[VECTORS],
                        prefetching how) {
    const int apart = widened ? 1 : rows_apart(format, w);
    const size_t lead_rows = ROWS * CEIL_DIV(PAGE, ROWS * w->stride);
    const size_t lead = in_streams(format) ? STREAM_LEAD : lead_rows * w->stride;
    cursor rows[ROWS], later = cursor_at(format, w, first + lead_rows, 0);
    UNROLL (r, ROWS) rows[r] = cursor_at(format, w, MIN(first + r * apart, w->rows - 1), from);
    vector tables[VECTORS]; /* what decoding needs beside the rows: a pack's table, or scales */
    UNROLL (v, VECTORS) tables[v] = format == K3_PACKED ? load_table(w->codes.table) : splat(0);
    /* One position's multiplies wait for each other, so rows take turns. */
    const int abreast = !is_plain(format) && count == 1 ? ABREAST : 1, turns = VECTORS / abreast;

    vector sums[DIRECT_POSITIONS][VECTORS];
    copy_sums(sums, carried, count);
    const float *x = b.x + from;
    size_t step = 0;
    for (; step + 4 <= cols / 8; step += 4) {
        if (how == IN_ORDER) prefetch_in_order(format, &later);
        if (how == ROW_BY_ROW) prefetch_rows(rows, lead);
        if (format == K3_FP8 && 8 * step % K3_FP8_BLOCK == 0)
            load_scales(w, rows, from + 8 * step, tables);
        UNROLL (turn, turns) {
            vector decoded[ABREAST][4];
            UNROLL (j, abreast) {
                const int v = turn * abreast + j;
                decode_32(format, &rows[v * STACKED], &w->codes, tables[v], decoded[j]);
            }
            UNROLL (i, 4) {
                UNROLL (j, abreast) {
                    const int v = turn * abreast + j;
                    const vector weights = step_of(format, decoded[j], i);
                    if (widened) widened[step + i][v] = weights;
                    UNROLL (p, count)
                        add_product(format, count, &sums[p][v], weights,
                                    x + p * b.x_stride + 8 * (step + i));
                }
            }
        }
        UNROLL (r, ROWS) advance(format, &rows[r], GROUP);
    }
    for (; is_plain(format) && step < cols / 8; step++) {
        UNROLL (v, VECTORS) {
            const vector weights = widen_8(format, &rows[v * STACKED]);
            if (widened) widened[step][v] = weights;
            UNROLL (p, count)
                add_product(format, count, &sums[p][v], weights, x + p * b.x_stride + 8 * step);
        }
        UNROLL (r, ROWS) advance(format, &rows[r], 8);
    }
    copy_sums(carried, sums, count);
}

INLINE void store_apart(const vector sums[VECTORS], float *y, int rows, int apart) {
    float totals[ROWS];
    store_totals(sums, totals, ROWS);
    UNROLL (r, ROWS)
        if (r * apart < rows) y[r * apart] = totals[r];
}

INLINE void multiply_group(k3_format format, const matrix *w, int group, batch b, int count) {
    const int first = in_streams(format) ? group : group * ROWS;
    vector sums[DIRECT_POSITIONS][VECTORS];
    clear_sums(sums, count);
    /* A cache of keys cannot be asked for in order: other heads lie between its rows. */
    const bool adjoining = format != K3_F32 || w->stride == bytes_of(format, w->cols);
    if (adjoining && !in_streams(format))
        add_columns(format, w, first, 0, (size_t)w->cols, b, count, sums, NULL, IN_ORDER);
    else
        add_columns(format, w, first, 0, (size_t)w->cols, b, count, sums, NULL, ROW_BY_ROW);
    UNROLL (p, count) {
        float *y = b.y + p * b.y_stride + first;
        if (in_streams(format))
            store_apart(sums[p], y, w->rows - first, rows_apart(format, w));
        else
            store_totals(sums[p], y, w->rows - first);
    }
}

/* Positions that the registers do not hold take a second pass, while the rows are in the cache. */
static TARGET void multiply_directly(const matrix *w, batch b) {
    const int at_once = b.count > DIRECT_POSITIONS ? CEIL_DIV(b.count, 2) : b.count;
    for (int group = 0; group * ROWS < w->rows; group++) {
        for (int p = 0; p < b.count; p += at_once) {
            batch part = batch_part(b, p, at_once);
            UNROLL (n, DIRECT_POSITIONS) { /* so that each count gets its own loop */
                if (n + 1 == part.count)
                    BY_FORMAT(w->format, multiply_group, w, group, part, n + 1);
            }
        }
    }
}

/* ---- Many positions: bound by arithmetic, so a panel of weights is widened once for all ---- */

enum { PANEL_COLS = 512, MAX_PANEL_COLS = 640, BLOCK_ROWS = 32 };
enum { BLOCK_POSITIONS = 32 * POSITIONS }; /* processors with wider vectors have larger caches */
enum { WHILE_WIDENING = 2 }; /* positions whose multiplies fit beside the widening's shuffles */

/* The weights of a later panel. They are asked for a line of each row at a time, between the
 * multiplies: all at once, they would stall the core until memory answered. */
typedef struct {
    const uint8_t *next, *end; /* in the first row */
    size_t stride;
} panel_prefetch;

/* For the same rows, or past their end for those of the next block. */
INLINE panel_prefetch next_panel(const matrix *w, int row, int from, int cols) {
    size_t offset =
        from + cols == w->cols ? BLOCK_ROWS * w->stride : bytes_of(w->format, from + cols);
    const uint8_t *first = w->values + row * w->stride + offset;
    return (panel_prefetch){first, first + bytes_of(w->format, MAX(cols, PANEL_COLS)), w->stride};
}

INLINE void prefetch_lines(panel_prefetch *ahead) {
    if (ahead->next >= ahead->end) return;
    const uint8_t *line = ahead->next;
    UNROLL (r, ROWS) prefetch(line + r * ahead->stride);
    ahead->next += CACHE_LINE;
}

/* ROWS rows of weights, from some column on. */
typedef struct {
    vector (*weights)[VECTORS];
    int cols, rows; /* the rows that the matrix has from here on */
    bool first, last;
} panel;

/* Sums start with the first panel and end as totals after the last, and are carried between. */
INLINE void finish_panel(panel w, batch b, int count, vector (*sums)[VECTORS],
                         vector (*carried)[VECTORS]) {
    if (w.last)
        UNROLL (p, count) store_totals(sums[p], b.y + p * b.y_stride, w.rows);
    else
        copy_sums(carried, sums, count);
}

/* The fewer of the weights and the inputs stay in registers, beside the sums, and the others pass
 * through one. Settling keeps that to one load, not one inside each multiply. */
INLINE void add_step(const vector *weights, const float *x, size_t x_stride, int count,
                     vector (*sums)[VECTORS]) {
    const bool hold_weights = (int)VECTORS < (int)POSITIONS;
    const int held_count = hold_weights ? VECTORS : count;
    vector held[VECTORS];
    UNROLL (i, held_count) held[i] = hold_weights ? weights[i] : load_lanes(x + i * x_stride);
    UNROLL (j, hold_weights ? count : VECTORS) {
        vector passing = hold_weights ? load_lanes(x + j * x_stride) : weights[j];
        SETTLE(passing);
        UNROLL (i, held_count) {
            vector *sum = hold_weights ? &sums[j][i] : &sums[i][j];
            *sum = fused(held[i], passing, *sum);
            if (SETTLES_SUMS) SETTLE(*sum);
        }
    }
}

INLINE void add_positions(panel w, batch b, int count, vector (*carried)[VECTORS],
                          panel_prefetch *ahead) {
    enum { STEPS = ROWS }; /* between prefetches */
    vector sums[POSITIONS][VECTORS];
    clear_sums(sums, count);
    if (!w.first) copy_sums(sums, carried, count);
    int step = 0;
    for (; step + STEPS <= w.cols / 8; step += STEPS) {
        prefetch_lines(ahead);
        UNROLL (i, STEPS)
            add_step(w.weights[step + i], b.x + 8 * (step + i), b.x_stride, count, sums);
    }
    for (; step < w.cols / 8; step++)
        add_step(w.weights[step], b.x + 8 * step, b.x_stride, count, sums);
    finish_panel(w, b, count, sums, carried);
}

/* The positions from `first` on, in equal parts, since a few alone leave the multipliers idle.
 * Inlined, it would share its registers with the loops around it. */
static TARGET __attribute__((noinline)) void
add_panel(panel w, batch b, int first, vector (*carried)[VECTORS], panel_prefetch ahead) {
    for (int parts = CEIL_DIV(b.count - first, POSITIONS); parts > 0; parts--) {
        const batch part = batch_part(b, first, CEIL_DIV(b.count - first, parts));
        UNROLL (n, POSITIONS)
            if (n + 1 == part.count) add_positions(w, part, n + 1, &carried[first], &ahead);
        first += part.count;
    }
}

/* The lanes are carried unreduced from panel to panel, which keeps the order of summation. */
static TARGET void multiply_block(const matrix *w, batch b) {
    vector widened[MAX_PANEL_COLS / 8][VECTORS],
        carried[BLOCK_ROWS / ROWS][BLOCK_POSITIONS][VECTORS];
    for (int from = 0, cols; from < w->cols; from += cols) {
        cols = w->cols - from <= MAX_PANEL_COLS ? w->cols - from : PANEL_COLS;
        for (int row = 0; row < w->rows; row += ROWS) {
            const panel here = {widened, cols, w->rows - row, from == 0, from + cols == w->cols};
            const batch all = {b.x + from, b.x_stride, b.y + row, b.y_stride, b.count};
            vector(*sums)[VECTORS] = carried[row / ROWS];
            if (here.first) clear_sums(sums, WHILE_WIDENING);
            BY_FORMAT(w->format, add_columns, w, row, from, cols, b, WHILE_WIDENING, sums, widened,
                      UNASKED);
            finish_panel(here, all, WHILE_WIDENING, sums, sums);
            add_panel(here, all, WHILE_WIDENING, sums, next_panel(w, row, from, cols));
        }
    }
}

static TARGET void multiply(const matrix *w, batch b) {
    if (w->cols % (is_plain(w->format) ? 8 : GROUP)) {
        scalar_kernels.multiply(w, b);
        return;
    }
    for (int p = 0; p < b.count; p += BLOCK_POSITIONS) {
        batch part = batch_part(b, p, BLOCK_POSITIONS);
        if (part.count <= 2 * DIRECT_POSITIONS) {
            multiply_directly(w, part);
            continue;
        }
        for (int row = 0; row < w->rows; row += BLOCK_ROWS, part.y += BLOCK_ROWS) {
            matrix block = matrix_rows(*w, row, BLOCK_ROWS);
            multiply_block(&block, part);
        }
    }
}

static TARGET float spin(int rounds) {
    enum { SUMS = SPIN_SUMS / LANES };
    vector sums[SUMS];
    UNROLL (i, SUMS) sums[i] = splat((float)(i + 3));
    UNROLL (i, SUMS) SETTLE(sums[i]); /* or clang sees that they never change, and drops the loop */
    for (int round = 0; round < rounds; round += STACKED)
        UNROLL (i, SUMS) sums[i] = fused(sums[i], splat(0x1p-30f), sums[i]);
    UNROLL (i, SUMS) SETTLE(sums[i]);
    float total;
    store_totals(sums, &total, 1);
    return total;
}
