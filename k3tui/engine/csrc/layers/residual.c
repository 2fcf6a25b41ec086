#include "layers/residual.h"

#include "layers/lookup.h"

#include <string.h>

int blocks_after(const k3_shape *shape, int layers) {
    return shape->block_size ? CEIL_DIV(layers, shape->block_size) : 0;
}

static int sum_slot(const k3_shape *shape) { return blocks_after(shape, shape->layers); }

static float *residual(const sweep *s, int position, int slot) {
    place at = s->places[position];
    return at.run->residuals +
           ((size_t)at.index * (sum_slot(s->shape) + 1) + slot) * s->shape->hidden;
}

/* ---- The embedding ---- */

static int32_t *carve_ids(arena *a, batch_shape size) {
    return arena_take(a, (size_t)size.positions * sizeof(int32_t));
}

void embed_measure(arena *a, const k3_model *model, batch_shape size) {
    carve_ids(a, size);
    look_up_measure(a, &model->embedding, size);
}

/* A tied head that is pinned saves the wait for the disk. False if it lacks some row. */
static bool look_up_in_head(sweep *s, const int32_t *ids, rows x) {
    for (int position = 0; position < s->size.positions; position++) {
        matrix values = pinned_rows(s, &s->engine->model->head, ids[position]);
        if (!values.rows) return false;
        widen_row(&values, row(x, position));
    }
    return true;
}

void embed(sweep *s, rows x) {
    const k3_model *model = s->engine->model;
    int32_t *ids = carve_ids(&s->scratch, s->size);
    for (int p = 0; p < s->size.positions; p++) ids[p] = s->places[p].run->ids[s->places[p].index];
    if (!(model->tied && look_up_in_head(s, ids, x))) look_up(s, &model->embedding, ids, x);
    for (int p = 0; p < s->size.positions && !halted(s); p++) {
        const place at = s->places[p];
        const float *features = at.run->features ? at.run->features[at.index] : NULL;
        const float *embedding = features ? features : row(x, p);
        float *sum = residual(s, p, sum_slot(s->shape));
        for (int i = 0; i < s->shape->hidden; i++)
            sum[i] = s->shape->embedding_scale * embedding[i];
    }
}

/* ---- Mixing ---- */

typedef struct {
    sweep *s;
    const k3_pre_norm *w;
    int block; /* how many to read, or which to write */
    rows vectors, scores;
    int target; /* which of the draft model's target layers this is */
} residual_job;

static rows carve_scores(arena *a, batch_shape size) {
    return arena_rows(a, size.threads, sum_slot(size.shape) + 1);
}

void residual_measure(arena *a, batch_shape size) { carve_scores(a, size); }

/* mix(blocks + [sum]): in x, unless that is the sum itself. */
static const float *mix(const residual_job *job, int position, int thread, float *x) {
    const sweep *s = job->s;
    const kernel_set *kernels = s->kernels;
    const int hidden = s->shape->hidden, blocks = job->block;
    const float *sum = residual(s, position, sum_slot(s->shape));
    float *score = row(job->scores, thread);
    if (blocks == 0) return sum;

    for (int i = 0; i <= blocks; i++) {
        kernels->rms(x, i < blocks ? residual(s, position, i) : sum, job->w->res_norm,
                     s->shape->eps, hidden);
        score[i] = kernels->dot(x, job->w->res_proj, hidden);
    }
    kernels->softmax(score, 1, blocks + 1);
    memset(x, 0, (size_t)hidden * sizeof *x);
    for (int i = 0; i <= blocks; i++)
        kernels->add_scaled(x, score[i], i < blocks ? residual(s, position, i) : sum, hidden);
    return x;
}

static void read_task(void *argument, int position, int thread) {
    const residual_job *job = argument;
    const k3_shape *shape = job->s->shape;
    float *x = row(job->vectors, position);
    job->s->kernels->rms(x, mix(job, position, thread, x), job->w->norm, shape->eps, shape->hidden);
}

void residual_read(sweep *s, const k3_pre_norm *w, int blocks, rows x) {
    residual_job job = {s, w, blocks, x, carve_scores(&s->scratch, s->size), 0};
    parallel(s, s->size.positions, read_task, &job);
}

static void save_hidden_task(void *argument, int position, int thread) {
    const residual_job *job = argument;
    const place at = job->s->places[position];
    const size_t hidden = (size_t)job->s->shape->hidden;
    const size_t target_layer_count =
        (size_t)job->s->engine->model->draft_model->target_layer_count;
    if (!at.run->hidden_states) return;
    float *saved = at.run->hidden_states + (at.index * target_layer_count + job->target) * hidden;
    memmove(saved, mix(job, position, thread, saved), hidden * sizeof *saved);
}

void residual_save_hidden(sweep *s, const k3_pre_norm *w, int blocks, int target) {
    residual_job job = {s, w, blocks, {0}, carve_scores(&s->scratch, s->size), target};
    commit(s, s->size.positions, save_hidden_task, &job);
}

static void add_task(void *argument, int position, int thread) {
    (void)thread;
    const residual_job *job = argument;
    const sweep *s = job->s;
    const size_t bytes = (size_t)s->shape->hidden * sizeof(float);
    float *sum = residual(s, position, sum_slot(s->shape));
    if (job->block >= 0) {
        memcpy(residual(s, position, job->block), sum, bytes);
        memset(sum, 0, bytes);
    }
    s->kernels->add_scaled(sum, s->shape->residual_scale, row(job->vectors, position),
                           s->shape->hidden);
}

void residual_add(sweep *s, int block, rows y) {
    residual_job job = {.s = s, .block = block, .vectors = y};
    commit(s, s->size.positions, add_task, &job);
}
