/* The mixture of experts. Each expert that any position chose is read once, and serves all of
 * them together. Experts are added in ascending id, whatever order their reads finish in.
 *
 * They go in waves: the next expert, with those after it that are in memory too. A wave takes two
 * jobs, however many experts it has. */
#include "layers/router.h"

#include <string.h>

enum { WAVE_EXPERTS = 64, WAVE_ROWS = 128, OUTER_TASKS_PER_THREAD = 8 };

/* An expert of a wave. It has a row of the wave's for each position that chose it. */
typedef struct {
    int id, first_row, count;
    matrix gate_proj, up_proj, down_proj; /* if interleaved, up_proj has the gate's rows too */
    grid inner;
} member;

typedef struct {
    sweep *s;
    routing routed;
    rows latent, sum, lifted, shared_gate;

    member members[WAVE_EXPERTS];
    int size, capacity;
    int *positions;        /* of each row */
    rows narrow, gate, up; /* `narrow` holds the experts' inputs, and then their outputs */
    grid outer;
} moe_job;

static void carve(moe_job *job, arena *a, const k3_moe *w, batch_shape size) {
    const k3_shape *shape = size.shape;
    job->routed = routing_carve(a, w, size);
    job->latent = arena_rows(a, size.positions, shape->expert_inputs);
    job->sum = arena_rows(a, size.positions, shape->expert_inputs);
    job->lifted = arena_rows(a, size.positions, shape->hidden);
    job->shared_gate = arena_rows(a, size.positions, w->shared_gate.rows);
    job->capacity = MAX(size.positions, MIN(size.positions * shape->chosen, WAVE_ROWS));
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

/* One stretch of the sums' columns, through every expert in order. */
static void outer_task(void *argument, int stretch, int thread) {
    (void)thread;
    const moe_job *job = argument;
    const sweep *s = job->s;
    const grid g = job->outer;
    for (const member *m = job->members; m < job->members + job->size; m++)
        for (int block = 0; block * g.positions < m->count; block++) {
            cell c = multiply_cell(s, &m->down_proj, rows_of(m, job->gate, job->narrow), g,
                                   block * g.row_tasks + stretch);
            for (int i = m->first_row + c.first_position; c.positions--; i++)
                s->kernels->add_scaled(row(job->sum, job->positions[i]) + c.first_row,
                                       row(job->routed.shares, job->positions[i])[m->id],
                                       row(job->narrow, i) + c.first_row, c.rows);
        }
}

static void add_wave(moe_job *job) {
    sweep *s = job->s;
    int tasks = 0, max_count = 0;
    for (member *m = job->members; m < job->members + job->size; m++) {
        m->inner = grid_of(&m->up_proj, m->count, CEIL_DIV(s->size.threads, job->size));
        tasks += m->inner.tasks;
        max_count = MAX(max_count, m->count);
    }
    job->outer =
        grid_of(&job->members->down_proj, max_count, s->size.threads * OUTER_TASKS_PER_THREAD);
    parallel(s, tasks, inner_task, job);
    parallel(s, job->outer.row_tasks, outer_task, job);
}

/* ---- Gathering a wave ---- */

enum { GATE, UP, DOWN };

static matrix expert_matrix(const k3_moe *w, const expert_slot *slot, int which, int height,
                            int width) {
    matrix m = matrix_of(w->format, height, width, slot->data[K3_EXPERT_VALUES + which],
                         slot->data[K3_EXPERT_SCALES + which]);
    m.bias = slot->data[K3_EXPERT_BIASES + which];
    m.vector_format = w->vector_format;
    return m;
}

/* Awaits the wave's next expert, and gives it its inputs. False if the sweep was halted. */
static bool join_wave(moe_job *job, int id, int first_row, rows x) {
    sweep *s = job->s;
    const expert_slot *slot = experts_ahead(s->engine->experts, job->size);
    for (int i = 0; slot && i < slot->read_count; i++)
        if (!await_read(s, &slot->reads[i], s->size.threads)) return false;
    k3_result inspection = experts_inspect(s->engine->experts, job->size);
    if (inspection.status != K3_OK) {
        fail(s, inspection);
        return false;
    }

    const int inputs = s->shape->expert_inputs, width = s->shape->expert_width;
    const k3_moe *w = job->routed.w;
    job->members[job->size++] = (member){
        .id = id,
        .first_row = first_row,
        .count = job->routed.users[id],
        .gate_proj = expert_matrix(w, slot, GATE, width, inputs),
        .up_proj = s->shape->interleaved ? expert_matrix(w, slot, GATE, 2 * width, inputs)
                                         : expert_matrix(w, slot, UP, width, inputs),
        .down_proj = expert_matrix(w, slot, DOWN, inputs, width),
    };
    for (int position = 0, i = first_row; position < s->size.positions; position++) {
        if (!has_chosen(&job->routed, position, id)) continue;
        memcpy(row(job->narrow, i), row(x, position), (size_t)inputs * sizeof(float));
        job->positions[i++] = position;
    }
    return true;
}

/* From the first of `left` ids. False if the sweep was halted. */
static bool gather_wave(moe_job *job, const int *ids, int left, rows x) {
    int used = job->size = 0;
    do {
        if (!join_wave(job, *ids, used, x)) return false;
        used += job->routed.users[*ids++];
    } while (job->size < MIN(left, WAVE_EXPERTS) &&
             used + job->routed.users[*ids] <= job->capacity &&
             experts_may_join(job->s->engine->experts, job->size));
    return true;
}

/* ---- The layer ---- */

static void sum_experts(moe_job *job, rows x) {
    sweep *s = job->s;
    const routing *r = &job->routed;
    memset(job->sum.data, 0, (size_t)s->size.positions * job->sum.stride * sizeof(float));
    for (int done = 0; done < r->count && !halted(s); done += job->size) {
        if (!gather_wave(job, r->experts + done, r->count - done, x)) return;
        add_wave(job);
        experts_release(s->engine->experts, job->size);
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
    shared_experts(&job, w, x, y); /* while the experts are read */
    if (latent) multiply(s, &w->down_proj, x, job.latent);
    sum_experts(&job, latent ? job.latent : x);
    if (w->norm) normalise(s, job.sum, w->norm, shape->eps, shape->expert_inputs);
    if (latent) multiply(s, &w->up_proj, job.sum, job.lifted);
    for (int p = 0; p < s->size.positions && !halted(s); p++)
        s->kernels->add_scaled(row(y, p), 1, row(latent ? job.lifted : job.sum, p), shape->hidden);
}
