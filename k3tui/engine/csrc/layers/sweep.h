/* What the layers share while a sweep runs: its positions, its scratch memory, and operations on
 * all positions at once.
 *
 * Once a sweep is halted, by a stop or a failure, every operation does nothing. So the layers read
 * straight through with no checks, and the step is dropped at its end instead of committed. */
#ifndef K3_SWEEP_H
#define K3_SWEEP_H

#include "engine.h"
#include "system/system.h"

/* ---- Scratch memory ---- */

enum { CACHE_LINE = 64 };

/* With no base, an arena only adds up what is asked of it. */
typedef struct {
    uint8_t *base;
    size_t used;
} arena;

void *arena_take(arena *a, size_t bytes);

/* Vectors of one width, a row for each position. */
typedef struct {
    float *data;
    size_t stride;
} rows;

size_t row_stride(int width);
rows arena_rows(arena *a, int count, int width);

static inline float *row(rows r, int index) { return r.data + (size_t)index * r.stride; }

static inline batch batch_of(rows x, rows y, int count) {
    return (batch){x.data, x.stride, y.data, y.stride, count};
}

/* The rows from column `first` on. */
static inline rows columns(rows r, int first) { return (rows){r.data + first, r.stride}; }

static inline rows rows_after(rows r, int skipped) { return (rows){row(r, skipped), r.stride}; }

/* The first `count` rows and `width` columns, to multiply by. */
static inline matrix matrix_in(rows r, int count, int width) {
    matrix m = matrix_of(K3_F32, count, (int)r.stride, r.data, NULL);
    m.cols = width;
    return m;
}

/* ---- The sweep ---- */

typedef struct {
    k3_run *run;
    int index; /* within the run */
} place;

/* All that decides how much scratch memory a step needs. */
typedef struct {
    const k3_shape *shape;
    int threads, runs, positions, context;
} batch_shape;

typedef struct {
    k3_engine *engine;
    const k3_shape *shape;
    const kernel_set *kernels;
    k3_result failure;

    /* The step in hand. Each run that takes part has a stretch of the positions. */
    int layer;
    batch_shape size;
    place *places; /* for each position */
    int *starts;   /* for each run, its first position */
    arena scratch;
} sweep;

bool halted(const sweep *s);

/* Any thread. The first failure is the one reported. */
void fail(sweep *s, k3_result failure);

/* Any thread. Fails, and returns false, unless all of them are numbers. */
bool check_finite(sweep *s, const float *values, int count);

/* Awaits a read that `waiters` of the threads need. False if the sweep was halted. */
bool await_read(sweep *s, const request *read, int waiters);

/* Runs tasks on all threads, skipping those that would start after a halt. */
void parallel(sweep *s, int tasks, task_fn *run, void *job);

/* As `parallel`, for tasks that change a State: no halt interrupts them. */
void commit(sweep *s, int tasks, task_fn *run, void *job);

/* ---- Operations on every position ---- */

/* How a product is cut into tasks. Threads split outputs, never a sum. */
typedef struct {
    int rows, positions;  /* in one task */
    int row_tasks, tasks; /* in the whole */
} grid;

grid grid_of(const matrix *w, int positions, int threads);

/* One task's part of a product. */
typedef struct {
    int first_position, positions, first_row, rows;
} cell;

/* Computes a task's part of the product, and returns which part that was. */
cell multiply_cell(const sweep *s, const matrix *w, batch b, grid g, int task);

/* y = w x + any bias, whether w is pinned or streamed. */
void multiply(sweep *s, const k3_matrix *w, rows x, rows y);

typedef struct {
    const k3_matrix *w;
    rows x, y;
} product;

/* As `multiply`, for up to four matrices that follow one another, in one job. None may read what
 * another writes. A matrix with no rows is passed over. */
void multiply_each(sweep *s, int count, const product *products);

/* As `multiply_each`, and each task then calls `then` with the cell that it computed. */
typedef void cell_fn(void *job, cell done);
void multiply_then(sweep *s, int count, const product *products, cell_fn *then, void *job);

/* The rest of a row's tile, if that is pinned and has been read; or else no rows. */
matrix pinned_rows(const sweep *s, const k3_matrix *w, int first_row);

/* The whole of a matrix of one tile, until it is released. False if the sweep was halted. */
bool hold(sweep *s, const k3_matrix *w, matrix *held);
void release(sweep *s, const k3_matrix *w);

/* x = rms(x, weight) */
void normalise(sweep *s, rows x, const float *weight, float eps, int width);

/* gate = act(gate, up), for one position. */
void activate(const sweep *s, float *gate, const float *up, float limit, int width);

/* ---- Layers. Each turns x into y, and measures its scratch memory on an arena. ---- */

void mlp(sweep *s, const k3_mlp *w, rows x, rows y);
void mlp_measure(arena *a, const k3_mlp *w, batch_shape size);

/* Leaves the runs' new states in the returned spares, for kda_commit. */
rows kda(sweep *s, const k3_kda *w, rows x, rows y);
void kda_commit(sweep *s, rows spares);
void kda_measure(arena *a, const k3_kda *w, batch_shape size);

void mla(sweep *s, const k3_mla *w, rows x, rows y);
void mla_measure(arena *a, const k3_mla *w, batch_shape size);

void gqa(sweep *s, const k3_gqa *w, rows x, rows y);
void gqa_measure(arena *a, const k3_gqa *w, batch_shape size);

/* Only caches the keys and values of x, for later positions to attend to. */
void gqa_cache(sweep *s, const k3_gqa *w, rows x);
void gqa_cache_measure(arena *a, const k3_gqa *w, batch_shape size);

void moe(sweep *s, const k3_moe *w, rows x, rows y);
void moe_measure(arena *a, const k3_moe *w, batch_shape size);

#endif
