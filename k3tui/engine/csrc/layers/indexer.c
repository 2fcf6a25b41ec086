/* The indexer gives every visible position one number, its index, and picks those with the
 * largest. Their rows are copied side by side, in order, and attention takes the copy for the
 * whole cache. So it costs the same at any context, and only the indexer's scan grows. */
#include "layers/indexer.h"

#include <string.h>

/* ---- Keys ---- */

indexing indexing_carve(arena *a, const k3_indexer *w, batch_shape size) {
    indexing out;
    out.queries = arena_rows(a, size.positions, w->wq_b.rows);
    out.keys = arena_rows(a, size.positions, w->wk.rows);
    out.weights = arena_rows(a, size.positions, w->weights_proj.rows);
    return out;
}

static rows keys_of(const sweep *s, attention form, int position) {
    return columns(view_of(s, form, position).cache, form.cache_width - s->shape->index_dim);
}

typedef struct {
    sweep *s;
    const k3_indexer *w;
    attention form;
    rows keys;
} key_job;

/* A layer norm. */
static void key_task(void *argument, int position, int thread) {
    (void)thread;
    const key_job *job = argument;
    sweep *s = job->s;
    const place at = s->places[position];
    const int dim = s->shape->index_dim;
    float *key = row(job->keys, position), total = 0;
    for (int i = 0; i < dim; i++) total += key[i];
    for (int i = 0; i < dim; i++) key[i] -= total / (float)dim;
    s->kernels->rms(key, key, job->w->k_norm, s->shape->eps, dim);
    s->kernels->add_scaled(key, 1, job->w->k_bias, dim);
    check_finite(s, key, dim); /* now, since it may be long before anything reads it */
    memcpy(row(keys_of(s, job->form, position), at.run->position + at.index), key,
           dim * sizeof *key);
}

void index_positions(sweep *s, const k3_indexer *w, attention form, rows x, rows low_rank,
                     indexing out) {
    multiply_each(s, 3,
                  (product[]){{&w->wq_b, low_rank, out.queries},
                              {&w->wk, x, out.keys},
                              {&w->weights_proj, x, out.weights}});
    parallel(s, s->size.positions, key_task, &(key_job){s, w, form, out.keys});
}

/* ---- The largest indices ---- */

/* Finite floats ascend as these ranks do, with -0 next below 0. */
static float float_of(uint32_t rank) {
    const uint32_t bits = rank >> 31 ? rank & INT32_MAX : ~rank;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int count_from(const float *values, int count, float threshold) {
    int found = 0;
    for (int i = 0; i < count; i++) found += values[i] >= threshold;
    return found;
}

/* The places of the `wanted` largest, ascending. Of those that tie at the cut, the first win. */
static void pick_top_k(const float *values, int count, int wanted, int *picks) {
    uint32_t rank = 0;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1)
        if (count_from(values, count, float_of(rank | bit)) >= wanted) rank |= bit;
    const float cut = float_of(rank);
    int ties = wanted;
    for (int i = 0; i < count; i++) ties -= values[i] > cut;
    for (int i = 0; i < count; i++)
        if (values[i] > cut || (values[i] == cut && ties-- > 0)) *picks++ = i;
}

/* ---- Picking, for a few positions at a time ---- */

enum {
    MAX_AT_ONCE = 8, /* positions, each with its own copy of the rows that it picked */
    SCANNED_KEYS = 1024,
    STRIP_KEYS = 192, /* whose dots with every head stay in the processor's nearest cache */
    COPIED_ROWS = 128
};

typedef struct {
    sweep *s;
    attention form;
    indexing in;
    batch_shape size; /* of the positions in hand, as attention sees them */
    int first;

    rows dots;    /* for each thread */
    rows indices; /* for each position in hand, as are the rest */
    int *picks;
    rows copies;
    view views[MAX_AT_ONCE];
} pick_job;

static pick_job carve(arena *a, attention form, batch_shape size) {
    const int picks = size.shape->index_picks;
    pick_job job = {.form = form, .size = size};
    job.size.positions = MIN(size.positions, MIN(2 * size.threads, MAX_AT_ONCE));
    job.size.context = picks;
    job.dots = arena_rows(a, size.threads, size.shape->index_heads * STRIP_KEYS);
    job.indices = arena_rows(a, job.size.positions, size.context);
    job.picks = arena_take(a, (size_t)job.size.positions * picks * sizeof(int));
    job.copies = arena_rows(a, job.size.positions * picks, form.key_width);
    return job;
}

/* How many positions it has to pick from: 0 if it takes them all. */
static int candidates(const pick_job *job, int n) {
    const int seen = view_of(job->s, job->form, job->first + n).seen;
    return seen > job->s->shape->index_picks ? seen : 0;
}

/* index = the sum over heads, in order, of weight * max(0, query . key) */
static void scan_task(void *argument, int task, int thread) {
    const pick_job *job = argument;
    const sweep *s = job->s;
    const int heads = s->shape->index_heads, dim = s->shape->index_dim;
    const int n = task % job->size.positions, position = job->first + n;
    const int first = task / job->size.positions * SCANNED_KEYS;
    const int end = MIN(first + SCANNED_KEYS, candidates(job, n));
    const rows queries = {row(job->in.queries, position), (size_t)dim};
    const rows dots = {row(job->dots, thread), STRIP_KEYS};

    for (int key = first; key < end; key += STRIP_KEYS) {
        const int count = MIN(STRIP_KEYS, end - key);
        matrix keys = matrix_in(rows_after(keys_of(s, job->form, position), key), count, dim);
        s->kernels->multiply(&keys, batch_of(queries, dots, heads));
        float *index = memset(row(job->indices, n) + key, 0, count * sizeof *index);
        for (int head = 0; head < heads; head++)
            s->kernels->add_rectified(index, row(job->in.weights, position)[head], row(dots, head),
                                      count);
    }
}

static void pick_task(void *argument, int n, int thread) {
    (void)thread;
    pick_job *job = argument;
    const int picks = job->s->shape->index_picks, count = candidates(job, n);
    if (!count) {
        job->views[n] = view_of(job->s, job->form, job->first + n);
    } else if (check_finite(job->s, row(job->indices, n), count)) {
        pick_top_k(row(job->indices, n), count, picks, job->picks + n * picks);
        job->views[n] = (view){rows_after(job->copies, n * picks), picks, 0};
    }
}

static void copy_task(void *argument, int task, int thread) {
    (void)thread;
    const pick_job *job = argument;
    const int picks = job->s->shape->index_picks;
    const int n = task % job->size.positions, first = task / job->size.positions * COPIED_ROWS;
    const rows cache = view_of(job->s, job->form, job->first + n).cache;
    for (int i = first; candidates(job, n) && i < MIN(first + COPIED_ROWS, picks); i++)
        memcpy(row(job->views[n].cache, i), row(cache, job->picks[n * picks + i]),
               job->form.key_width * sizeof(float));
}

static bool picks_all(batch_shape size) {
    return !size.shape->index_picks || size.context <= size.shape->index_picks;
}

void attend_to_picks_measure(arena *a, attention form, batch_shape size) {
    attend_measure(a, form, picks_all(size) ? size : carve(a, form, size).size);
}

void attend_to_picks(sweep *s, attention form, indexing in, rows q) {
    if (picks_all(s->size)) {
        attend(s, form, q);
        return;
    }
    pick_job job = carve(&s->scratch, form, s->size);
    job.s = s;
    job.in = in;
    for (; job.first < s->size.positions; job.first += job.size.positions) {
        const int count = job.size.positions =
            MIN(job.size.positions, s->size.positions - job.first);
        parallel(s, count * CEIL_DIV(s->size.context, SCANNED_KEYS), scan_task, &job);
        parallel(s, count, pick_task, &job);
        parallel(s, count * CEIL_DIV(s->shape->index_picks, COPIED_ROWS), copy_task, &job);
        attend_to_views(s, form, job.size, job.views, rows_after(q, job.first));
    }
}
