/* Grouped-query attention with rotary positions. A position's row of the cache is the keys of all
 * kv_heads, already rotated, then their values. Each serves a group of consecutive query heads. */
#include "layers/attention.h"

#include <string.h>

typedef struct {
    sweep *s;
    const k3_gqa *w;
    rows q; /* first the queries, then what they gathered */
    rows k, v, gates;
} gqa_job;

static attention form_of(const k3_shape *shape, const k3_gqa *w) {
    const int keys = shape->kv_heads * shape->gqa_dim;
    return (attention){.groups = shape->kv_heads,
                       .heads = shape->gqa_heads / shape->kv_heads,
                       .key_width = shape->gqa_dim,
                       .value_width = shape->gqa_dim,
                       .cache_width = 2 * keys,
                       .first_value = keys,
                       .factor = shape->score_scale,
                       .ahead = shape->sees_ahead,
                       .window = w->window,
                       .sinks = w->sinks};
}

static gqa_job carve_keys(arena *a, const k3_gqa *w, batch_shape size) {
    gqa_job job = {.w = w};
    job.k = arena_rows(a, size.positions, w->k_proj.rows);
    job.v = arena_rows(a, size.positions, w->v_proj.rows);
    return job;
}

static gqa_job carve(arena *a, const k3_gqa *w, batch_shape size) {
    gqa_job job = carve_keys(a, w, size);
    job.q = arena_rows(a, size.positions, w->q_proj.rows);
    if (size.shape->gated) job.gates = arena_rows(a, size.positions, w->o_proj.cols);
    return job;
}

void gqa_cache_measure(arena *a, const k3_gqa *w, batch_shape size) { carve_keys(a, w, size); }

void gqa_measure(arena *a, const k3_gqa *w, batch_shape size) {
    carve(a, w, size);
    attend_measure(a, form_of(size.shape, w), size);
}

static void rotate_heads(const sweep *s, float *x, int heads, const float *norm,
                         const float *phases) {
    const int dim = s->shape->gqa_dim, pairs = s->shape->rope_pairs;
    for (; heads--; x += dim) {
        if (norm) s->kernels->rms(x, x, norm, s->shape->eps, dim);
        s->kernels->rotate(x, phases, phases + pairs, pairs);
    }
}

/* Leaves only the queries in q, side by side. */
static void split_gates(const k3_shape *shape, float *q, float *gates) {
    const size_t dim = (size_t)shape->gqa_dim;
    for (int head = 0; head < shape->gqa_heads; head++) {
        memcpy(gates + head * dim, q + (2 * head + 1) * dim, dim * sizeof *q);
        memmove(q + head * dim, q + 2 * head * dim, dim * sizeof *q);
    }
}

static void gate_task(void *argument, int position, int thread) {
    (void)thread;
    const gqa_job *job = argument;
    job->s->kernels->gate(row(job->q, position), row(job->gates, position), job->w->o_proj.cols);
}

/* Rows past a run's finished positions mean nothing yet, so writing them needs no undoing. */
static void cache_task(void *argument, int position, int thread) {
    (void)thread;
    const gqa_job *job = argument;
    const sweep *s = job->s;
    const k3_shape *shape = s->shape;
    const place at = s->places[position];
    const int pairs = shape->rope_pairs, absolute = at.run->position + at.index;
    const size_t width = (size_t)job->w->k_proj.rows;

    float phases[2 * pairs];
    s->kernels->phases(phases, phases + pairs, shape->rope_rates, shape->rope_scale, absolute,
                       pairs);
    if (job->gates.data) split_gates(shape, row(job->q, position), row(job->gates, position));
    if (job->q.data)
        rotate_heads(s, row(job->q, position), shape->gqa_heads, job->w->q_norm, phases);
    rotate_heads(s, row(job->k, position), shape->kv_heads, job->w->k_norm, phases);
    float *cached = at.run->memory[s->layer] + (size_t)absolute * 2 * width;
    memcpy(cached, row(job->k, position), width * sizeof *cached);
    memcpy(cached + width, row(job->v, position), width * sizeof *cached);
}

void gqa_cache(sweep *s, const k3_gqa *w, rows x) {
    gqa_job job = carve_keys(&s->scratch, w, s->size);
    job.s = s;
    multiply_each(s, 2, (product[]){{&w->k_proj, x, job.k}, {&w->v_proj, x, job.v}});
    parallel(s, s->size.positions, cache_task, &job);
}

void gqa(sweep *s, const k3_gqa *w, rows x, rows y) {
    gqa_job job = carve(&s->scratch, w, s->size);
    job.s = s;
    multiply_each(
        s, 3, (product[]){{&w->q_proj, x, job.q}, {&w->k_proj, x, job.k}, {&w->v_proj, x, job.v}});
    parallel(s, s->size.positions, cache_task, &job);
    attend(s, form_of(s->shape, w), job.q);
    if (s->shape->gated) parallel(s, s->size.positions, gate_task, &job);
    multiply(s, &w->o_proj, job.q, y);
}
