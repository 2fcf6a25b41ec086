#include "layers/sweep.h"

#include "kernels/floats.h"
#include "kernels/packed.h"

#include <math.h>

/* ---- Scratch memory ---- */

void *arena_take(arena *a, size_t bytes) {
    void *taken = a->base ? a->base + a->used : NULL;
    a->used += ROUND_UP(bytes, CACHE_LINE);
    return taken;
}

/* An odd number of cache lines to a row spreads the rows over all the sets of a cache. */
size_t row_stride(int width) {
    return (CEIL_DIV((size_t)width * sizeof(float), CACHE_LINE) | 1) * CACHE_LINE / sizeof(float);
}

rows arena_rows(arena *a, int count, int width) {
    const size_t stride = row_stride(width);
    return (rows){arena_take(a, (size_t)count * stride * sizeof(float)), stride};
}

/* ---- Halting and waiting ---- */

bool halted(const sweep *s) { return ATOMIC_GET(&s->engine->halt) != 0; }

void fail(sweep *s, k3_result failure) {
    if (!(ATOMIC_OR(&s->engine->halt, HALT_FAILURE) & HALT_FAILURE)) s->failure = failure;
    reader_wake(s->engine->source);
}

bool check_finite(sweep *s, const float *values, int count) {
    int finite = 1;
    for (int i = 0; i < count; i++) finite &= isfinite(values[i]) != 0;
    if (!finite) fail(s, (k3_result){.status = K3_NOT_FINITE});
    return finite;
}

bool await_read(sweep *s, const request *read, int waiters) {
    k3_engine *e = s->engine;
    if (ATOMIC_GET(&read->state) == READ_DONE) return true;
    int64_t start = clock_ns();
    bool done = reader_wait(e->source, read, &e->halt);
    ATOMIC_ADD(&e->counters.disk_wait_ns, (clock_ns() - start) * waiters / e->threads);
    if (ATOMIC_GET(&read->state) == READ_FAILED) fail(s, read->failure);
    return done;
}

typedef struct {
    sweep *s;
    task_fn *run;
    void *job;
} guarded_job;

static void run_unless_halted(void *job, int task, int thread) {
    guarded_job *guarded = job;
    if (!halted(guarded->s)) guarded->run(guarded->job, task, thread);
}

void commit(sweep *s, int tasks, task_fn *run, void *job) {
    if (tasks > 1) ATOMIC_ADD(&s->engine->counters.barriers, 1);
    pool_run(s->engine->pool, tasks, run, job);
}

void parallel(sweep *s, int tasks, task_fn *run, void *job) {
    if (!halted(s)) commit(s, tasks, run_unless_halted, &(guarded_job){s, run, job});
}

/* ---- Products ---- */

enum {
    TASK_WEIGHTS = 1 << 19, /* enough that claiming a task costs nothing beside doing it */
    TASK_POSITIONS = 192,   /* few enough that a stop never waits long for a task */
    FEW_ROWS = 8,
    BLOCK_ROWS = 32 /* many positions need this many rows to pay for loading them */
};

grid grid_of(const matrix *w, int positions, int threads) {
    int unit = positions > 2 ? BLOCK_ROWS : FEW_ROWS;
    int worthwhile = CEIL_DIV(TASK_WEIGHTS, w->cols), fair = CEIL_DIV(w->rows, threads);
    grid g = {.rows = ROUND_UP(MIN(worthwhile, MAX(fair, worthwhile / 8)), unit),
              .positions = TASK_POSITIONS};
    g.row_tasks = CEIL_DIV(w->rows, g.rows);
    g.tasks = g.row_tasks * CEIL_DIV(positions, g.positions);
    return g;
}

static void add_bias(const matrix *w, batch b) {
    for (int r = 0; r < w->rows; r++) {
        const float bias = float_at(w->vector_format, w->bias, (size_t)(w->first_row + r));
        for (int p = 0; p < b.count; p++) b.y[p * b.y_stride + r] += bias;
    }
}

cell multiply_cell(const sweep *s, const matrix *w, batch b, grid g, int task) {
    int first_position = task / g.row_tasks * g.positions, first_row = task % g.row_tasks * g.rows;
    if (first_row >= w->rows) return (cell){0}; /* a last tile is short of the grid */
    matrix part = matrix_rows(*w, first_row, g.rows);
    b = batch_part(b, first_position, g.positions);
    b.y += first_row;
    s->kernels->multiply(&part, b);
    if (part.bias) add_bias(&part, b);
    return (cell){first_position, b.count, first_row, part.rows};
}

static matrix tile_of(const sweep *s, const k3_matrix *w, int index, const request *read) {
    const int first_row = index * w->tile_rows, height = MIN(w->tile_rows, w->rows - first_row);
    matrix tile = s->engine->model->packed[w->first_tile + index]
                      ? packed_matrix(height, w->cols, request_data(read), read->span.bytes)
                      : matrix_of(w->format, height, w->cols, request_data(read), w->scales);
    tile.bias = (const uint8_t *)w->bias;
    tile.vector_format = K3_F32;
    tile.first_row = first_row;
    return tile;
}

/* One of a tile's users does this. The others need not wait, since a failure drops the step. */
static void check_tile(sweep *s, int tile, const request *read) {
    k3_engine *e = s->engine;
    if (!e->model->crcs || e->checked[tile]) return;
    if (s->kernels->crc32(request_data(read), (size_t)read->span.bytes) == e->model->crcs[tile])
        e->checked[tile] = true;
    else
        fail(s, (k3_result){K3_WRONG_CRC, read->span.file, read->span.offset, ""});
}

enum { MAX_PRODUCTS = 4 };

typedef struct {
    sweep *s;
    const product *products;
    cell_fn *then;
    void *argument;
    grid grids[MAX_PRODUCTS]; /* of one tile */
    int tasks[MAX_PRODUCTS];
} product_job;

/* Each task awaits its own tile, so no thread waits for another between tiles. */
static void multiply_task(void *argument, int task, int thread) {
    (void)thread;
    const product_job *job = argument;
    sweep *s = job->s;
    int which = 0;
    while (task >= job->tasks[which]) task -= job->tasks[which++];
    const product p = job->products[which];
    const grid g = job->grids[which];
    const int index = task / g.tasks, tile = p.w->first_tile + index;

    const request *read = stream_tile(s->engine->tiles, tile);
    if (task % g.tasks == 0) ATOMIC_SET(&s->engine->counters.tile, tile);
    if (!await_read(s, read, 1)) return;
    if (task % g.tasks == 0) check_tile(s, tile, read);
    matrix w = tile_of(s, p.w, index, read);
    batch b = batch_of(p.x, columns(p.y, index * p.w->tile_rows), s->size.positions);
    cell done = multiply_cell(s, &w, b, g, task % g.tasks);
    stream_release(s->engine->tiles, tile, g.tasks);
    done.first_row += index * p.w->tile_rows;
    if (job->then && done.rows) job->then(job->argument, done);
}

void multiply_then(sweep *s, int count, const product *products, cell_fn *then, void *argument) {
    product_job job = {.s = s, .products = products, .then = then, .argument = argument};
    int tasks = 0, first_tile = 0;
    for (int i = 0; i < count; i++) {
        const k3_matrix *w = products[i].w;
        if (w->rows == 0) continue;
        if (tasks == 0) first_tile = w->first_tile;
        const int tiles = CEIL_DIV(w->rows, w->tile_rows);
        matrix full_tile = matrix_of(w->format, MIN(w->tile_rows, w->rows), w->cols, NULL, NULL);
        job.grids[i] = grid_of(&full_tile, s->size.positions, CEIL_DIV(s->size.threads, tiles));
        tasks += job.tasks[i] = tiles * job.grids[i].tasks;
    }
    /* The first wait is every thread's, even when there are too few tasks to go round. */
    if (tasks && await_read(s, stream_tile(s->engine->tiles, first_tile), s->size.threads))
        parallel(s, tasks, multiply_task, &job);
}

void multiply_each(sweep *s, int count, const product *products) {
    multiply_then(s, count, products, NULL, NULL);
}

void multiply(sweep *s, const k3_matrix *w, rows x, rows y) {
    multiply_each(s, 1, &(product){w, x, y});
}

matrix pinned_rows(const sweep *s, const k3_matrix *w, int first_row) {
    const k3_engine *e = s->engine;
    const int index = first_row / w->tile_rows, tile = w->first_tile + index;
    if (!stream_is_filled(e->tiles, tile) || (e->model->crcs && !e->checked[tile]))
        return (matrix){0};
    matrix whole = tile_of(s, w, index, stream_tile(e->tiles, tile));
    return matrix_rows(whole, first_row % w->tile_rows, whole.rows);
}

bool hold(sweep *s, const k3_matrix *w, matrix *held) {
    const request *read = stream_tile(s->engine->tiles, w->first_tile);
    if (halted(s) || !await_read(s, read, s->size.threads)) return false;
    check_tile(s, w->first_tile, read);
    *held = tile_of(s, w, 0, read);
    return true;
}

void release(sweep *s, const k3_matrix *w) { stream_release(s->engine->tiles, w->first_tile, 1); }

/* ---- Norms ---- */

typedef struct {
    sweep *s;
    rows x;
    const float *weight;
    float eps;
    int width;
} norm_job;

static void normalise_task(void *job, int position, int thread) {
    (void)thread;
    norm_job *n = job;
    n->s->kernels->rms(row(n->x, position), row(n->x, position), n->weight, n->eps, n->width);
}

void normalise(sweep *s, rows x, const float *weight, float eps, int width) {
    parallel(s, s->size.positions, normalise_task, &(norm_job){s, x, weight, eps, width});
}
