/* The mixture of experts. Each expert that any position chose is read once, and serves all of
 * them together. Experts are added in ascending id, whatever order their reads finish in. */
#include "layers/sweep.h"

#include <string.h>

typedef struct {
    sweep *s;
    const k3_moe *w;
    rows shares; /* [position][expert]: first the router's logits, then each choice's weight */
    bool *chose; /* [position][expert] */
    int *needed; /* the experts that any position chose */
    rows latent, sum, routed;

    /* The expert in hand, and the positions that chose it. */
    int expert, count, *positions;
    matrix gate_proj, up_proj, down_proj;
    rows input, gate, up, output;
    grid inner, outer;
} moe_job;

static moe_job carve(arena *a, const k3_moe *w, extent size) {
    const size_t positions = (size_t)size.positions, experts = (size_t)w->router.rows;
    moe_job job = {.w = w};
    job.shares = arena_rows(a, size.positions, w->router.rows);
    job.chose = arena_take(a, positions * experts * sizeof(bool));
    job.needed = arena_take(a, experts * sizeof(int));
    job.positions = arena_take(a, positions * sizeof(int));
    rows *narrow[] = {&job.latent, &job.sum, &job.input, &job.output};
    for (size_t i = 0; i < sizeof narrow / sizeof *narrow; i++)
        *narrow[i] = arena_rows(a, size.positions, size.shape->expert_inputs);
    job.gate = arena_rows(a, size.positions, size.shape->expert_width);
    job.up = arena_rows(a, size.positions, size.shape->expert_width);
    job.routed = arena_rows(a, size.positions, size.shape->hidden);
    return job;
}

void moe_measure(arena *a, const k3_moe *w, extent size) {
    carve(a, w, size);
    mlp_measure(a, &w->shared, size);
}

/* ---- Routing ---- */

static bool *choices(const moe_job *job, int position) {
    return job->chose + (size_t)position * job->w->router.rows;
}

static void route_task(void *argument, int position, int thread) {
    (void)thread;
    const moe_job *job = argument;
    const k3_shape *shape = job->s->shape;
    const int experts = job->w->router.rows;
    const float *bias = job->w->bias;
    float *score = row(job->shares, position), total = 0;
    bool *chose = choices(job, position);

    job->s->kernels->sigmoid(score, experts);
    memset(chose, 0, (size_t)experts * sizeof *chose);
    for (int n = 0; n < shape->chosen; n++) {
        int best = -1;
        for (int e = 0; e < experts; e++)
            if (!chose[e] && (best < 0 || score[e] + bias[e] > score[best] + bias[best])) best = e;
        chose[best] = true;
        total += score[best];
    }
    float divisor = shape->renormalise ? total + 1e-20f : 1;
    for (int e = 0; e < experts; e++) score[e] = score[e] / divisor * shape->routed_scale;
    memset(row(job->sum, position), 0, (size_t)shape->expert_inputs * sizeof(float));
}

static int list_positions(moe_job *job, int expert) {
    int count = 0;
    for (int p = 0; p < job->s->size.positions; p++)
        if (choices(job, p)[expert]) job->positions[count++] = p;
    return count;
}

static int list_needed(moe_job *job) {
    int count = 0;
    for (int e = 0; e < job->w->router.rows; e++)
        if (list_positions(job, e)) job->needed[count++] = e;
    return count;
}

/* ---- One expert ---- */

static void inner_task(void *argument, int task, int thread) {
    (void)thread;
    const moe_job *job = argument;
    const sweep *s = job->s;
    multiply_cell(s, &job->gate_proj, batch_of(job->input, job->gate, job->count), job->inner,
                  task);
    cell c = multiply_cell(s, &job->up_proj, batch_of(job->input, job->up, job->count), job->inner,
                           task);
    for (int i = c.first_position; i < c.first_position + c.positions; i++)
        activate(s, row(job->gate, i) + c.first_row, row(job->up, i) + c.first_row, c.rows);
}

static void outer_task(void *argument, int task, int thread) {
    (void)thread;
    const moe_job *job = argument;
    const sweep *s = job->s;
    cell c = multiply_cell(s, &job->down_proj, batch_of(job->gate, job->output, job->count),
                           job->outer, task);
    for (int i = c.first_position; i < c.first_position + c.positions; i++) {
        int position = job->positions[i];
        s->kernels->add_scaled(row(job->sum, position) + c.first_row,
                               row(job->shares, position)[job->expert],
                               row(job->output, i) + c.first_row, c.rows);
    }
}

static bool await_expert(moe_job *job) {
    sweep *s = job->s;
    const expert_slot *slot = experts_next(s->engine->experts);
    if (!slot) {
        fail(s, (k3_result){.status = K3_NO_MEMORY});
        return false;
    }
    for (int i = 0; i < slot->read_count; i++)
        if (!await_read(s, &slot->reads[i], s->size.threads)) return false;
    k3_result inspection = experts_inspect(s->engine->experts);
    if (inspection.status != K3_OK) {
        fail(s, inspection);
        return false;
    }

    const int inputs = s->shape->expert_inputs, width = s->shape->expert_width;
    const k3_format format = job->w->format;
    job->gate_proj = matrix_of(format, width, inputs, slot->values[0], slot->scales[0]);
    job->up_proj = matrix_of(format, width, inputs, slot->values[1], slot->scales[1]);
    job->down_proj = matrix_of(format, inputs, width, slot->values[2], slot->scales[2]);
    return true;
}

static void add_expert(moe_job *job, int expert, rows x) {
    sweep *s = job->s;
    if (!await_expert(job)) return;
    job->expert = expert;
    job->count = list_positions(job, expert);
    for (int i = 0; i < job->count; i++)
        memcpy(row(job->input, i), row(x, job->positions[i]),
               (size_t)job->gate_proj.cols * sizeof(float));
    job->inner = grid_of(&job->gate_proj, job->count, s->size.threads);
    job->outer = grid_of(&job->down_proj, job->count, s->size.threads);
    parallel(s, job->inner.tasks, inner_task, job);
    parallel(s, job->outer.tasks, outer_task, job);
    experts_release(s->engine->experts);
}

/* ---- The layer ---- */

void moe(sweep *s, const k3_moe *w, rows x, rows y) {
    const k3_shape *shape = s->shape;
    const bool latent = w->down_proj.rows > 0;
    moe_job job = carve(&s->scratch, w, s->size);
    job.s = s;

    multiply(s, &w->router, x, job.shares);
    parallel(s, s->size.positions, route_task, &job);
    if (halted(s)) return;
    int needed = list_needed(&job);
    experts_begin(s->engine->experts, s->layer, job.needed, needed);

    mlp(s, &w->shared, x, y); /* while the experts are read */
    if (latent) multiply(s, &w->down_proj, x, job.latent);
    for (int i = 0; i < needed && !halted(s); i++)
        add_expert(&job, job.needed[i], latent ? job.latent : x);
    if (w->norm) normalise(s, job.sum, w->norm, shape->eps, shape->expert_inputs);
    if (latent) multiply(s, &w->up_proj, job.sum, job.routed);
    for (int p = 0; p < s->size.positions && !halted(s); p++)
        s->kernels->add_scaled(row(y, p), 1, row(latent ? job.routed : job.sum, p), shape->hidden);
}
