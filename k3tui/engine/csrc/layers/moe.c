/* The mixture of experts. Each expert that any position chose is read once, and serves all of
 * them together. Experts are added in ascending id, whatever order their reads finish in.
 *
 * They go in groups, of as many as there is room for the outputs of. A group is computed in waves:
 * those of its experts that are in memory, while the others are read. A wave takes two jobs,
 * however many experts it has. */
#include "layers/residual.h"
#include "layers/router.h"

#include <string.h>

enum { GROUP_EXPERTS = 64, GROUP_ROWS = 128, OUTER_TASKS_PER_THREAD = 8 };

/* An expert of a group. It has a row of the group's for each position that chose it. */
typedef struct {
    int id, first_row, count;
    enum { WAITING, IN_WAVE, COMPUTED } status;
    matrix gate_proj, up_proj, down_proj; /* if interleaved, up_proj has the gate's rows too */
    grid inner;                           /* with no tasks unless it is in the wave */
} member;

typedef struct {
    sweep *s;
    routing routed;
    rows latent, sum, lifted, shared_gate;

    member members[GROUP_EXPERTS];
    int first, size, capacity; /* the group starts at routed.experts[first] */
    int added, addable;        /* the members that are in the sums, before and after this wave */
    int *positions;            /* of each row */
    rows narrow, gate, up;     /* `narrow` holds the experts' inputs, and then their outputs */
    grid outer;
} moe_job;

static void carve(moe_job *job, arena *a, const k3_moe *w, batch_shape size) {
    const k3_shape *shape = size.shape;
    job->routed = routing_carve(a, w, size);
    job->latent = arena_rows(a, size.positions, shape->expert_inputs);
    job->sum = arena_rows(a, size.positions, shape->expert_inputs);
    job->lifted = arena_rows(a, size.positions, shape->hidden);
    job->shared_gate = arena_rows(a, size.positions, w->shared_gate.rows);
    job->capacity = MAX(size.positions, MIN(size.positions * shape->chosen, GROUP_ROWS));
    job->positions = arena_take(a, (size_t)job->capacity * sizeof(int));
    job->narrow = arena_rows(a, job->capacity, shape->expert_inputs);
    job->gate = arena_rows(a, job->capacity, shape->expert_width);
    job->up = arena_rows(a, job->capacity, (shape->interleaved ? 2 : 1) * shape->expert_width);
}

void moe_measure(arena *a, const k3_moe *w, batch_shape size) {
    moe_job job;
    carve(&job, a, w, size);
    mlp_measure(a, &w->shared, size);
}

/* ---- A wave's two jobs ---- */

static batch rows_of(const member *m, rows x, rows y) {
    return batch_part(batch_of(x, y, m->first_row + m->count), m->first_row, m->count);
}

/* Multiplies interleaved rows, and then parts the gate's outputs from up's. */
static cell multiply_interleaved(const moe_job *job, const member *m, int task) {
    cell c = multiply_cell(job->s, &m->up_proj, rows_of(m, job->narrow, job->up), m->inner, task);
    for (int i = 0; i < c.positions; i++) {
        float *gate = row(job->gate, m->first_row + c.first_position + i) + c.first_row / 2;
        float *both = row(job->up, m->first_row + c.first_position + i) + c.first_row;
        for (int unit = 0; unit < c.rows / 2; unit++) {
            gate[unit] = both[2 * unit];
            both[unit] = both[2 * unit + 1];
        }
    }
    return c;
}

static cell multiply_apart(const moe_job *job, const member *m, int task) {
    multiply_cell(job->s, &m->gate_proj, rows_of(m, job->narrow, job->gate), m->inner, task);
    return multiply_cell(job->s, &m->up_proj, rows_of(m, job->narrow, job->up), m->inner, task);
}

static void inner_task(void *argument, int task, int thread) {
    (void)thread;
    const moe_job *job = argument;
    const sweep *s = job->s;
    const member *m = job->members;
    for (; task >= m->inner.tasks; m++) task -= m->inner.tasks;
    const int rows_per_unit = s->shape->interleaved ? 2 : 1;
    cell c =
        s->shape->interleaved ? multiply_interleaved(job, m, task) : multiply_apart(job, m, task);
    for (int i = m->first_row + c.first_position; c.positions--; i++)
        activate(s, row(job->gate, i) + c.first_row / rows_per_unit, row(job->up, i) + c.first_row,
                 job->routed.w->limit, c.rows / rows_per_unit);
}

static void add_outputs(const moe_job *job, const member *m, int first_column, int width) {
    for (int i = m->first_row; i < m->first_row + m->count; i++)
        job->s->kernels->add_scaled(row(job->sum, job->positions[i]) + first_column,
                                    row(job->routed.shares, job->positions[i])[m->id],
                                    row(job->narrow, i) + first_column, width);
}

/* One stretch of the outputs' columns: the wave's experts compute it, and all whose turn has come
 * add it to the sums. */
static void outer_task(void *argument, int stretch, int thread) {
    (void)thread;
    const moe_job *job = argument;
    const grid g = job->outer;
    const int first = stretch * g.rows, width = MIN(g.rows, job->s->shape->expert_inputs - first);
    for (int n = job->added; n < job->size; n++) {
        const member *m = &job->members[n];
        for (int block = 0; m->status == IN_WAVE && block * g.positions < m->count; block++)
            multiply_cell(job->s, &m->down_proj, rows_of(m, job->gate, job->narrow), g,
                          block * g.row_tasks + stretch);
        if (n < job->addable) add_outputs(job, m, first, width);
    }
}

static void compute_wave(moe_job *job, int experts) {
    sweep *s = job->s;
    const member *busiest = NULL;
    int tasks = 0;
    for (member *m = job->members; m < job->members + job->size; m++) {
        m->inner = (grid){0};
        if (m->status != IN_WAVE) continue;
        m->inner = grid_of(&m->up_proj, m->count, CEIL_DIV(s->size.threads, experts));
        tasks += m->inner.tasks;
        if (!busiest || m->count > busiest->count) busiest = m;
    }
    job->outer =
        grid_of(&busiest->down_proj, busiest->count, s->size.threads * OUTER_TASKS_PER_THREAD);
    while (job->addable < job->size && job->members[job->addable].status != WAITING) job->addable++;
    parallel(s, tasks, inner_task, job);
    parallel(s, job->outer.row_tasks, outer_task, job);
    job->added = job->addable;
}

/* ---- Groups and waves ---- */

enum { GATE, UP, DOWN };

static matrix expert_matrix(const k3_moe *w, const expert_slot *slot, int which, int height,
                            int width) {
    matrix m = matrix_of(w->format, height, width, slot->data[K3_EXPERT_VALUES + which],
                         slot->data[K3_EXPERT_SCALES + which]);
    m.bias = slot->data[K3_EXPERT_BIASES + which];
    m.vector_format = w->vector_format;
    return m;
}

static void join_wave(moe_job *job, int n, const expert_slot *slot) {
    sweep *s = job->s;
    const k3_result inspection = experts_inspect(s->engine->experts, job->first + n);
    if (inspection.status != K3_OK) fail(s, inspection);

    const int inputs = s->shape->expert_inputs, width = s->shape->expert_width;
    const k3_moe *w = job->routed.w;
    member *m = &job->members[n];
    m->status = IN_WAVE;
    m->gate_proj = expert_matrix(w, slot, GATE, width, inputs);
    m->up_proj = s->shape->interleaved ? expert_matrix(w, slot, GATE, 2 * width, inputs)
                                       : expert_matrix(w, slot, UP, width, inputs);
    m->down_proj = expert_matrix(w, slot, DOWN, inputs, width);
}

/* Returns how many experts have joined. */
static int gather_wave(moe_job *job) {
    int joined = 0;
    for (int n = job->added; n < job->size; n++) {
        if (job->members[n].status != WAITING) continue;
        const expert_slot *slot = experts_take(job->s->engine->experts, job->first + n);
        if (!slot) continue;
        join_wave(job, n, slot);
        joined++;
    }
    return joined;
}

static void release_wave(moe_job *job) {
    for (int n = 0; n < job->size; n++) {
        if (job->members[n].status != IN_WAVE) continue;
        job->members[n].status = COMPUTED;
        experts_release(job->s->engine->experts, job->first + n);
    }
}

static void await_next_expert(moe_job *job) {
    sweep *s = job->s;
    const expert_slot *slot = experts_need(s->engine->experts, job->first + job->added);
    if (!slot) fail(s, (k3_result){.status = K3_NO_MEMORY});
    for (int i = 0; !halted(s) && i < slot->read_count; i++)
        await_read(s, &slot->reads[i], s->size.threads);
}

/* Takes as many experts as fit, from `first` on, and gives each its inputs. */
static void form_group(moe_job *job, rows x) {
    const sweep *s = job->s;
    const routing *r = &job->routed;
    int used = 0;
    job->size = job->added = job->addable = 0;
    for (int n = job->first; n < r->count && job->size < GROUP_EXPERTS; n++) {
        const int id = r->experts[n];
        if (used + r->users[id] > job->capacity) break;
        job->members[job->size++] = (member){.id = id, .first_row = used, .count = r->users[id]};
        for (int position = 0; position < s->size.positions; position++) {
            if (!has_chosen(r, position, id)) continue;
            memcpy(row(job->narrow, used), row(x, position),
                   (size_t)s->shape->expert_inputs * sizeof(float));
            job->positions[used++] = position;
        }
    }
}

static void compute_group(moe_job *job) {
    while (job->added < job->size && !halted(job->s)) {
        const int experts = gather_wave(job);
        if (experts == 0) {
            await_next_expert(job);
            continue;
        }
        compute_wave(job, experts);
        if (!halted(job->s)) release_wave(job); /* or a damaged expert would be cached */
    }
}

/* ---- The layer ---- */

static void sum_experts(moe_job *job, rows x) {
    sweep *s = job->s;
    memset(job->sum.data, 0, (size_t)s->size.positions * job->sum.stride * sizeof(float));
    for (job->first = 0; job->first < job->routed.count && !halted(s); job->first += job->size) {
        form_group(job, x);
        compute_group(job);
    }
}

static void shared_experts(moe_job *job, const k3_moe *w, rows x, rows y) {
    sweep *s = job->s;
    multiply(s, &w->shared_gate, x, job->shared_gate);
    mlp(s, &w->shared, x, y);
    if (w->shared_gate.rows == 0) return;
    for (int p = 0; p < s->size.positions && !halted(s); p++) {
        float weight = *row(job->shared_gate, p);
        s->kernels->sigmoid(&weight, 1);
        for (int i = 0; i < s->shape->hidden; i++) row(y, p)[i] *= weight;
    }
}

void moe(sweep *s, const k3_moe *w, rows x, rows y) {
    const k3_shape *shape = s->shape;
    const bool latent = w->down_proj.rows > 0;
    moe_job job = {.s = s};
    carve(&job, &s->scratch, w, s->size);

    route(s, &job.routed, x);
    prefetch_experts(s, EARLY, blocks_after(shape, s->layer + 1), y);
    shared_experts(&job, w, x, y); /* while the experts are read */
    if (latent) multiply(s, &w->down_proj, x, job.latent);
    sum_experts(&job, latent ? job.latent : x);
    if (w->norm) normalise(s, job.sum, w->norm, shape->eps, shape->expert_inputs);
    if (latent) multiply(s, &w->up_proj, job.sum, job.lifted);
    for (int p = 0; p < s->size.positions && !halted(s); p++)
        s->kernels->add_scaled(row(y, p), 1, row(latent ? job.lifted : job.sum, p), shape->hidden);
}
