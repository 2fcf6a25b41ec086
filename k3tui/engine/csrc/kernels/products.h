/* The matrix product, for any width of vector. The file that includes this one defines:
 *
 *   vector, STACKED   a vector holds the lanes of STACKED rows' dot products
 *   VECTORS           how many are multiplied side by side
 *   POSITIONS         by so many positions, whose sums all stay in registers
 *   DIRECT_POSITIONS  or by so many, where weights are widened in the same loop
 *   fused, load_lanes, load_table, widen_8, widen_32, store_totals
 */

enum { ROWS = STACKED * VECTORS, CACHE_LINE = 64 };

/* ROWS rows of a matrix. Past its end the last row repeats, and its results are dropped. */
typedef struct {
    cursor rows[VECTORS][STACKED];
    const codebook *codes;
    vector table;
} row_group;

INLINE row_group rows_from(k3_format format, const matrix *w, int first) {
    row_group group = {.codes = &w->codes};
    if (format == K3_PACKED) group.table = load_table(w->codes.table);
    UNROLLED for (int r = 0; r < ROWS; r++) {
        size_t row = (size_t)MIN(first + r, w->rows - 1);
        cursor *start = &group.rows[r / STACKED][r % STACKED];
        start->values = w->values + row * w->stride;
        if (format == K3_MXFP4) start->scales = w->scales + row * (w->cols / GROUP);
    }
    return group;
}

typedef struct {
    cursor at[STACKED];
} stack;

INLINE stack stack_at(k3_format format, const row_group *group, int v, size_t col) {
    stack s;
    UNROLLED for (int r = 0; r < STACKED; r++) {
        s.at[r] = group->rows[v][r];
        s.at[r].values += bytes_of(format, col);
        if (format == K3_MXFP4) s.at[r].scales += col / GROUP;
    }
    return s;
}

/* Columns `col` to `col + 32` of the rows in vector v. */
INLINE void widen(k3_format format, const row_group *group, int v, size_t col, vector out[4]) {
    widen_32(format, stack_at(format, group, v, col).at, group->codes, group->table, out);
}

/* ---- A few positions: bound by memory, so weights go straight into the multiply ---- */

INLINE void add_product(k3_format format, vector *sum, vector weights, const float *x) {
    *sum = fused(weights, load_lanes(x), *sum);
    /* Or else the compiler gathers these after the last row's decoding, and spills its results. */
    if (!is_plain(format)) __asm__ volatile("" : "+v"(*sum));
}

INLINE void multiply_group(k3_format format, const matrix *w, int first, batch b, int count) {
    const size_t lead = ROUND_UP(4096, ROWS * w->stride); /* whole groups of rows ahead */
    const row_group group = rows_from(format, w, first);
    vector sums[DIRECT_POSITIONS][VECTORS] = {{{0}}};
    size_t col = 0;
    for (; col + 32 <= (size_t)w->cols; col += 32) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            UNROLLED for (int r = 0; r < STACKED; r++)
                __builtin_prefetch(stack_at(format, &group, v, col).at[r].values + lead, 0, 2);
            vector weights[4];
            widen(format, &group, v, col, weights);
            UNROLLED for (int i = 0; i < 4; i++) UNROLLED for (int p = 0; p < count; p++)
                add_product(format, &sums[p][v], weights[i], b.x + p * b.x_stride + col + 8 * i);
        }
    }
    for (; is_plain(format) && col < (size_t)w->cols; col += 8) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vector weights = widen_8(format, stack_at(format, &group, v, col).at);
            UNROLLED for (int p = 0; p < count; p++)
                add_product(format, &sums[p][v], weights, b.x + p * b.x_stride + col);
        }
    }
    UNROLLED for (int p = 0; p < count; p++)
        store_totals(sums[p], b.y + p * b.y_stride + first, w->rows - first);
}

/* Positions that the registers do not hold take a second pass, while the rows are in the cache. */
static TARGET void multiply_directly(const matrix *w, batch b) {
    const int at_once = b.count > DIRECT_POSITIONS ? CEIL_DIV(b.count, 2) : b.count;
    for (int first = 0; first < w->rows; first += ROWS) {
        for (int p = 0; p < b.count; p += at_once) {
            batch part = batch_part(b, p, at_once);
            UNROLLED for (int count = 1; count <= DIRECT_POSITIONS;
                          count++) if (count == part.count)
                BY_FORMAT(w->format, multiply_group, w, first, part, count);
        }
    }
}

/* ---- Many positions: bound by arithmetic, so a panel of weights is widened once for all ---- */

enum { PANEL_COLS = 512, BLOCK_ROWS = 32, BLOCK_POSITIONS = 96 };

INLINE void widen_panel(k3_format format, const matrix *w, int first, int from, int cols,
                        vector (*panel)[VECTORS]) {
    const row_group group = rows_from(format, w, first);
    int col = 0;
    for (; col + 32 <= cols; col += 32) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vector weights[4];
            widen(format, &group, v, from + col, weights);
            UNROLLED for (int i = 0; i < 4; i++) panel[col / 8 + i][v] = weights[i];
        }
    }
    for (; is_plain(format) && col < cols; col += 8)
        for (int v = 0; v < VECTORS; v++)
            panel[col / 8][v] = widen_8(format, stack_at(format, &group, v, from + col).at);
}

/* The weights of a later panel. They are asked for a line at a time between the multiplies: all at
 * once, they would stall the core until memory answered. */
typedef struct {
    const uint8_t *first;
    size_t stride;
    unsigned done, lines; /* in all ROWS rows */
} errand;

/* For the same rows, or past their end for those of the next block. */
INLINE errand next_panel(const matrix *w, int row, int from) {
    const bool wraps = from + PANEL_COLS >= w->cols;
    size_t offset = wraps ? BLOCK_ROWS * w->stride : bytes_of(w->format, from + PANEL_COLS);
    unsigned lines = ROWS * (unsigned)(bytes_of(w->format, PANEL_COLS) / CACHE_LINE);
    return (errand){w->values + row * w->stride + offset, w->stride, 0, lines};
}

INLINE void add_panel(vector (*panel)[VECTORS], int cols, const float *x, size_t x_stride,
                      int count, vector (*carried)[VECTORS], errand *ahead) {
    vector sums[POSITIONS][VECTORS];
    UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[p][v] =
        carried[p][v];
    for (int step = 0; step < cols / 8; step++) {
        if (ahead && ahead->done < ahead->lines) {
            unsigned line = ahead->done++;
            __builtin_prefetch(
                ahead->first + line % ROWS * ahead->stride + line / ROWS * CACHE_LINE, 0, 2);
        }
        vector xs[POSITIONS];
        UNROLLED for (int p = 0; p < count; p++) xs[p] = load_lanes(x + p * x_stride + 8 * step);
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            vector weights = panel[step][v];
            __asm__("" : "+v"(weights)); /* one load, not one inside each multiply */
            UNROLLED for (int p = 0; p < count; p++) sums[p][v] = fused(weights, xs[p], sums[p][v]);
        }
    }
    UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int v = 0; v < VECTORS; v++)
        carried[p][v] = sums[p][v];
}

/* The lanes are carried unreduced from panel to panel, which keeps the order of summation. */
static TARGET void multiply_block(const matrix *w, batch b) {
    vector panel[PANEL_COLS / 8][VECTORS], sums[BLOCK_ROWS / ROWS][BLOCK_POSITIONS][VECTORS];
    const int groups = CEIL_DIV(w->rows, ROWS);
    for (int g = 0; g < groups; g++) memset(sums[g], 0, (size_t)b.count * sizeof sums[g][0]);

    for (int from = 0; from < w->cols; from += PANEL_COLS) {
        int cols = MIN(PANEL_COLS, w->cols - from);
        for (int g = 0; g < groups; g++) {
            BY_FORMAT(w->format, widen_panel, w, g * ROWS, from, cols, panel);
            errand ahead = next_panel(w, g * ROWS, from);
            for (int p = 0; p < b.count; p += POSITIONS) {
                const batch part = batch_part(b, p, POSITIONS);
                UNROLLED for (int count = 1; count <= POSITIONS; count++) {
                    if (count != part.count) continue;
                    if (ahead.done < ahead.lines)
                        add_panel(panel, cols, part.x + from, b.x_stride, count, &sums[g][p],
                                  &ahead);
                    else
                        add_panel(panel, cols, part.x + from, b.x_stride, count, &sums[g][p], NULL);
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
    } else if (b.count <= 2 * DIRECT_POSITIONS) {
        multiply_directly(w, b);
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

static TARGET float spin(int rounds) {
    enum { SUMS = SPIN_SUMS / LANES };
    const vector zero = {0};
    vector sums[SUMS], total = zero;
    UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = zero + (float)(i + 3);
    for (int round = 0; round < rounds; round += STACKED)
        UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = fused(sums[i], zero + 0.5f, zero + 1);
    UNROLLED for (int i = 0; i < SUMS; i++) total += sums[i];
    return total[0];
}
