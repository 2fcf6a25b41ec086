#include "layers/router.h"

#include "layers/residual.h"

#include <math.h>
#include <string.h>

routing routing_carve(arena *a, const k3_moe *w, batch_shape size) {
    const size_t positions = (size_t)size.positions, experts = (size_t)w->router.rows;
    routing r = {.w = w};
    r.shares = arena_rows(a, size.positions, w->router.rows);
    r.chose = arena_take(a, positions * experts * sizeof(bool));
    r.ranked = arena_take(a, positions * (size_t)size.shape->chosen * sizeof(int));
    r.users = arena_take(a, experts * sizeof(int));
    r.experts = arena_take(a, experts * sizeof(int));
    return r;
}

/* ---- Choosing ---- */

static float biased(const routing *r, const float *score, int expert) {
    return r->w->bias ? score[expert] + r->w->bias[expert] : score[expert];
}

/* The sum of the two largest biased scores of a group. */
static float worth_of(const routing *r, const float *score, int group, int size) {
    float first = -INFINITY, second = -INFINITY;
    for (int e = group * size; e < (group + 1) * size; e++) {
        second = MAX(second, MIN(first, biased(r, score, e)));
        first = MAX(first, biased(r, score, e));
    }
    return first + second;
}

/* A tie goes to the earlier group. */
static void keep_groups(const routing *r, const float *score, bool *kept) {
    const k3_shape *shape = r->s->shape;
    const int groups = shape->expert_groups, size = r->w->router.rows / groups;
    float worth[groups];
    for (int g = 0; g < groups; g++) {
        worth[g] = worth_of(r, score, g, size);
        kept[g] = false;
    }
    for (int n = 0; n < shape->kept_groups; n++) {
        int best = -1;
        for (int g = 0; g < groups; g++)
            if (!kept[g] && (best < 0 || worth[g] > worth[best])) best = g;
        kept[best] = true;
    }
}

/* Both turn the scores of the chosen experts into their weights. */
static void weigh_by_softmax(const sweep *s, float *score, const int *ranked) {
    const int chosen = s->shape->chosen;
    float weights[chosen];
    for (int n = 0; n < chosen; n++) weights[n] = score[ranked[n]];
    s->kernels->softmax(weights, 1, chosen);
    for (int n = 0; n < chosen; n++) score[ranked[n]] = weights[n];
}

static void weigh_by_share(const k3_shape *shape, float *score, const int *ranked) {
    float total = 0;
    for (int n = 0; n < shape->chosen; n++) total += score[ranked[n]];
    const float divisor = shape->renormalise ? total + 1e-20f : 1;
    for (int n = 0; n < shape->chosen; n++)
        score[ranked[n]] = score[ranked[n]] / divisor * shape->routed_scale;
}

static void choose_task(void *argument, int position, int thread) {
    (void)thread;
    const routing *r = argument;
    const k3_shape *shape = r->s->shape;
    const int experts = r->w->router.rows, size = experts / shape->expert_groups;
    float *score = row(r->shares, position);
    int *ranked = r->ranked + position * shape->chosen;
    bool *chose = r->chose + (size_t)position * experts, kept[shape->expert_groups];

    if (!shape->softmax_router) r->s->kernels->sigmoid(score, experts);
    keep_groups(r, score, kept);
    memset(chose, 0, (size_t)experts * sizeof *chose);
    for (int n = 0; n < shape->chosen; n++) {
        int best = -1;
        for (int g = 0; g < shape->expert_groups; g++)
            for (int e = g * size; kept[g] && e < (g + 1) * size; e++)
                if (!chose[e] && (best < 0 || biased(r, score, e) > biased(r, score, best)))
                    best = e;
        chose[best] = true;
        ranked[n] = best;
    }
    if (shape->softmax_router)
        weigh_by_softmax(r->s, score, ranked);
    else
        weigh_by_share(shape, score, ranked);
}

/* From the logits in `shares`. Lists every position's first choice, then their second, and so on.
 * False if the sweep was halted. */
static bool choose(sweep *s, routing *r) {
    r->s = s;
    parallel(s, s->size.positions, choose_task, r);
    if (halted(s)) return false;
    memset(r->users, 0, (size_t)r->w->router.rows * sizeof *r->users);
    for (int n = 0; n < s->shape->chosen; n++)
        for (int position = 0; position < s->size.positions; position++) {
            int expert = r->ranked[position * s->shape->chosen + n];
            if (r->users[expert]++ == 0) r->experts[r->count++] = expert;
        }
    return true;
}

static void record(const sweep *s, const routing *r) {
    const int chosen = s->shape->chosen;
    for (int position = 0; position < s->size.positions; position++) {
        const place at = s->places[position];
        float *route =
            at.run->routes + ((size_t)at.index * s->shape->layers + s->layer) * chosen * 2;
        for (int n = 0; n < chosen; n++) {
            const int expert = r->ranked[position * chosen + n];
            *route++ = (float)expert;
            *route++ = row(r->shares, position)[expert];
        }
    }
}

void route(sweep *s, routing *r, rows x) {
    multiply(s, &r->w->router, x, r->shares);
    if (!choose(s, r)) return;
    for (int expert = 0, n = 0; n < r->count; expert++)
        if (r->users[expert]) r->experts[n++] = expert;
    experts_begin(s->engine->experts, s->layer, r->experts, r->count, r->users, s->size.positions);
    record(s, r);
}

/* ---- Prefetch ---- */

typedef struct {
    const sweep *s;
    const k3_matrix *router;
    rows x, y;
    grid each; /* of one tile */
} early_job;

static void early_task(void *argument, int task, int thread) {
    (void)thread;
    const early_job *job = argument;
    const int first = task / job->each.tasks * job->router->tile_rows;
    const matrix tile = pinned_rows(job->s, job->router, first);
    const batch b = batch_of(job->x, columns(job->y, first), job->s->size.positions);
    multiply_cell(job->s, &tile, b, job->each, task % job->each.tasks);
}

static bool is_pinned(const sweep *s, const k3_matrix *w) {
    for (int first = 0; first < w->rows; first += w->tile_rows)
        if (!pinned_rows(s, w, first).rows) return false;
    return true;
}

/* A product out of turn, which only a pinned matrix allows. */
static void multiply_early(sweep *s, const k3_matrix *w, rows x, rows y) {
    const int tiles = CEIL_DIV(w->rows, w->tile_rows);
    const matrix first = pinned_rows(s, w, 0);
    early_job job = {s, w, x, y,
                     grid_of(&first, s->size.positions, CEIL_DIV(s->size.threads, tiles))};
    parallel(s, tiles * job.each.tasks, early_task, &job);
}

/* With twice as many choices as experts, 86% of the experts are chosen. */
static bool needs_most(const sweep *s, const k3_moe *w) {
    return s->size.positions * s->shape->chosen >= 2 * w->router.rows;
}

void prefetch_measure(arena *a, const k3_layer *layers, batch_shape size) {
    const k3_moe *widest = &layers->moe;
    for (const k3_layer *w = layers; w < layers + size.shape->layers; w++)
        if (w->moe.router.rows > widest->router.rows) widest = &w->moe;
    routing_carve(a, widest, size);
    residual_measure(a, size);
}

void prefetch_experts(sweep *s, prefetch_stage stage, int blocks, rows x) {
    int layer = stage == EARLY ? s->layer + 1 : s->layer;
    const k3_layer *w = &s->engine->model->layers[layer];
    for (; layer < s->shape->layers && !w->moe.router.rows; w++) layer++;
    expert_loader *loader = s->engine->experts;
    if (halted(s) || layer == s->shape->layers) return;
    if (!experts_want_prefetch(loader, layer, stage)) return;

    const arena before = s->scratch;
    routing r = routing_carve(&s->scratch, &w->moe, s->size);
    if (needs_most(s, &w->moe)) { /* prefetch those that are used first */
        for (; r.count < w->moe.router.rows; r.count++) r.experts[r.count] = r.count;
        experts_prefetch(loader, layer, stage, r.experts, r.count);
    } else if (is_pinned(s, &w->moe.router)) {
        residual_read(s, &w->feed_forward, blocks, x);
        multiply_early(s, &w->moe.router, x, r.shares);
        if (choose(s, &r)) experts_prefetch(loader, layer, stage, r.experts, r.count);
    }
    s->scratch = before;
}
