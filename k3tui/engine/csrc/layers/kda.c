/* Kimi Delta Attention: each head keeps a matrix, which a gated delta rule rewrites at every
 * position. A head's state is that matrix, then the recent inputs of its three convolutions.
 *
 * The gated delta net is the case in which a head's channels all decay alike, and several heads
 * share a query and a key. */
#include "layers/sweep.h"

#include <math.h>
#include <string.h>

static const float UNIT_EPS = 1e-6f;

/* What moves one head's state on by one position, before the convolutions. */
typedef struct {
    const float *q, *k, *v, *z, *beta;
} inputs;

static int past_floats(const k3_shape *shape) { return (shape->conv_taps - 1) * shape->kda_dim; }

static size_t head_floats(const k3_shape *shape) {
    return (size_t)shape->kda_dim * shape->kda_dim + 3 * (size_t)past_floats(shape);
}

/* Where a head's query and key start, among those of all heads. */
static int key_offset(const k3_shape *shape, int head) {
    return head / (shape->kda_heads / shape->kda_key_heads) * shape->kda_dim;
}

/* The values of z that each head has: one, or one for each channel. */
static int decay_count(const k3_shape *shape, const k3_kda *w) {
    return w->f_proj.rows / shape->kda_heads;
}

static void scale_to_length(const kernel_set *kernels, float *x, float length, int n) {
    float factor = length / sqrtf(kernels->dot(x, x, n) + UNIT_EPS);
    for (int i = 0; i < n; i++) x[i] *= factor;
}

/* The share of a head's state that each channel keeps. */
static void decay_of(const k3_engine *e, const k3_kda *w, int head, const float *z, float *decay) {
    const k3_shape *shape = &e->model->shape;
    const int count = decay_count(shape, w);
    const float *bias = w->dt_bias + head * count;
    memcpy(decay, z, (size_t)count * sizeof *z);
    if (shape->bounded_gate)
        e->kernels->bounded_decay(decay, bias, w->A_log[head], shape->gate_lower_bound, count);
    else
        e->kernels->softplus_decay(decay, bias, w->A_log[head], count);
    for (int i = count; i < shape->kda_dim; i++) decay[i] = decay[0];
}

/* Moves one head's state on. Its output may take the place of an input. */
static void advance(const k3_engine *e, const k3_kda *w, float *state, int head, inputs in,
                    float *out) {
    const k3_shape *shape = &e->model->shape;
    const kernel_set *kernels = e->kernels;
    const int dim = shape->kda_dim, taps = shape->conv_taps, key = key_offset(shape, head);
    float *past = state + dim * dim, beta = *in.beta, q[dim], k[dim], v[dim], decay[dim];
    memcpy(q, in.q, sizeof q);
    memcpy(k, in.k, sizeof k);
    memcpy(v, in.v, sizeof v);

    kernels->convolve(q, past, w->q_conv1d + key * taps, taps, dim);
    kernels->convolve(k, past + past_floats(shape), w->k_conv1d + key * taps, taps, dim);
    kernels->convolve(v, past + 2 * past_floats(shape), w->v_conv1d + head * dim * taps, taps, dim);
    scale_to_length(kernels, q, 1 / sqrtf((float)dim), dim);
    scale_to_length(kernels, k, 1, dim);
    decay_of(e, w, head, in.z, decay);
    kernels->sigmoid(&beta, 1);
    kernels->delta_rule(state, q, k, v, decay, beta, out, dim);
}

/* ---- The journal of drafts ---- */

static float *journal_entry(const k3_shape *shape, const k3_run *run, int layer, int draft,
                            int head) {
    const size_t index = (size_t)(layer * run->drafts + draft) * shape->kda_heads + head;
    return run->journal + index * (4 * shape->kda_dim + 1);
}

static void write_entry(float *entry, inputs in, int dim, int decays) {
    memcpy(entry, in.q, (size_t)dim * sizeof *entry);
    memcpy(entry + dim, in.k, (size_t)dim * sizeof *entry);
    memcpy(entry + 2 * dim, in.v, (size_t)dim * sizeof *entry);
    memcpy(entry + 3 * dim, in.z, (size_t)decays * sizeof *entry);
    entry[4 * dim] = *in.beta;
}

static inputs read_entry(const float *entry, int dim) {
    return (inputs){entry, entry + dim, entry + 2 * dim, entry + 3 * dim, entry + 4 * dim};
}

typedef struct {
    const k3_engine *engine;
    const k3_run *run;
    int accepted;
} replay_job;

static void replay_task(void *argument, int task, int thread) {
    (void)thread;
    const replay_job *job = argument;
    const k3_shape *shape = &job->engine->model->shape;
    const int layer = task / shape->kda_heads, head = task % shape->kda_heads;
    const k3_kda *w = &job->engine->model->layers[layer].kda;
    for (int draft = 0; w->o_proj.rows && draft < job->accepted; draft++) {
        float *entry = journal_entry(shape, job->run, layer, draft, head);
        advance(job->engine, w, job->run->memory[layer] + head * head_floats(shape), head,
                read_entry(entry, shape->kda_dim), entry);
    }
}

void k3_accept(k3_engine *e, const k3_run *run, int accepted) {
    const k3_shape *shape = &e->model->shape;
    pool_run(e->pool, shape->layers * shape->kda_heads, replay_task,
             &(replay_job){e, run, accepted});
}

/* ---- The layer ---- */

typedef struct {
    sweep *s;
    const k3_kda *w;
    rows q, k, v; /* side by side. The heads' outputs take the place of v */
    rows z, beta, gate, low_z, low_gate;
    rows spares; /* for each run and head. A state cannot be rewound, so a step works on a copy. */
    rows trials; /* for each thread: a copy of that copy, for the drafts */
} kda_job;

static kda_job carve(arena *a, const k3_kda *w, batch_shape size) {
    kda_job job = {.w = w};
    const int keys = size.shape->kda_key_heads * size.shape->kda_dim;
    job.q = arena_rows(a, size.positions, 2 * keys + w->o_proj.cols);
    if (a->base) {
        job.k = columns(job.q, keys);
        job.v = columns(job.q, 2 * keys);
    }
    job.z = arena_rows(a, size.positions, w->f_proj.rows);
    job.gate = arena_rows(a, size.positions, w->g_proj.rows);
    job.beta = arena_rows(a, size.positions, size.shape->kda_heads);
    job.low_z = arena_rows(a, size.positions, w->f_a_proj.rows);
    job.low_gate = arena_rows(a, size.positions, w->g_a_proj.rows);
    job.spares = arena_rows(a, size.runs * size.shape->kda_heads, (int)head_floats(size.shape));
    job.trials = arena_rows(a, size.threads, (int)head_floats(size.shape));
    return job;
}

void kda_measure(arena *a, const k3_kda *w, batch_shape size) { carve(a, w, size); }

/* A task is one head of one run. */
static const k3_run *run_of(const sweep *s, int task) {
    return s->places[s->starts[task / s->shape->kda_heads]].run;
}

static float *state_of(const sweep *s, int task) {
    return run_of(s, task)->memory[s->layer] + task % s->shape->kda_heads * head_floats(s->shape);
}

static void save_snapshots(const sweep *s, const k3_run *run, int count, int head,
                           const float *state) {
    const size_t floats = head_floats(s->shape);
    for (int i = 0; i < run->snapshot_count; i++)
        if (run->snapshots[i].count == count)
            memcpy(run->snapshots[i].memory[s->layer] + head * floats, state,
                   floats * sizeof *state);
}

static void gate_output(const sweep *s, float *out, float *gate) {
    const int dim = s->shape->kda_dim;
    if (s->shape->silu_output) {
        s->kernels->silu(gate, out, dim);
        memcpy(out, gate, (size_t)dim * sizeof *out);
    } else {
        s->kernels->gate(out, gate, dim);
    }
}

static void head_task(void *argument, int task, int thread) {
    const kda_job *job = argument;
    const sweep *s = job->s;
    const k3_run *run = run_of(s, task);
    const int first = s->starts[task / s->shape->kda_heads], head = task % s->shape->kda_heads;
    const int dim = s->shape->kda_dim, key = key_offset(s->shape, head);
    const int decays = decay_count(s->shape, job->w);
    const size_t bytes = head_floats(s->shape) * sizeof(float);

    float *state = memcpy(row(job->spares, task), state_of(s, task), bytes);
    for (int i = 0; i < run->count && !halted(s); i++) {
        const int p = first + i, draft = i - (run->count - run->drafts);
        float *out = row(job->v, p) + head * dim;
        const inputs in = {row(job->q, p) + key, row(job->k, p) + key, out,
                           row(job->z, p) + head * decays, row(job->beta, p) + head};
        if (draft == 0) state = memcpy(row(job->trials, thread), state, bytes);
        if (draft >= 0)
            write_entry(journal_entry(s->shape, run, s->layer, draft, head), in, dim, decays);
        advance(s->engine, job->w, state, head, in, out);
        save_snapshots(s, run, i + 1, head, state);
        s->kernels->rms(out, out, job->w->o_norm, s->shape->eps, dim);
        gate_output(s, out, row(job->gate, p) + head * dim);
    }
}

rows kda(sweep *s, const k3_kda *w, rows x, rows y) {
    kda_job job = carve(&s->scratch, w, s->size);
    job.s = s;
    const product first[] = {{&w->q_proj, x, job.q},
                             {&w->k_proj, x, job.k},
                             {&w->v_proj, x, job.v},
                             {&w->f_a_proj, x, job.low_z}};
    const product second[] = {{&w->f_proj, w->f_a_proj.rows ? job.low_z : x, job.z},
                              {&w->b_proj, x, job.beta},
                              {&w->g_a_proj, x, job.low_gate},
                              {&w->g_proj, x, job.gate}};
    multiply_each(s, 4, first);
    multiply_each(s, w->g_a_proj.rows ? 3 : 4, second);
    if (w->g_a_proj.rows) multiply(s, &w->g_proj, job.low_gate, job.gate);
    parallel(s, s->size.runs * s->shape->kda_heads, head_task, &job);
    multiply(s, &w->o_proj, job.v, y);
    return job.spares;
}

static void commit_task(void *argument, int task, int thread) {
    (void)thread;
    const kda_job *job = argument;
    size_t bytes = head_floats(job->s->shape) * sizeof(float);
    memcpy(state_of(job->s, task), row(job->spares, task), bytes);
}

void kda_commit(sweep *s, rows spares) {
    kda_job job = {.s = s, .spares = spares};
    commit(s, s->size.runs * s->shape->kda_heads, commit_task, &job);
}
