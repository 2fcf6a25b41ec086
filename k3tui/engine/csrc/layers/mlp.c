/* down(act(gate(x), up(x))): the dense feed-forward, and the shared experts. */
#include "layers/sweep.h"

#include <math.h>
#include <string.h>

enum { STRETCH = 256 }; /* units that are activated together */

typedef struct {
    sweep *s;
    int width, stretches;
    float limit;
    rows gate, up;
    int *arrived; /* [a cell's first position][stretch], atomic: the units of gate and up so far */
} mlp_job;

static size_t tally_bytes(const mlp_job *job, batch_shape size) {
    return (size_t)size.positions * job->stretches * sizeof *job->arrived;
}

static mlp_job carve(arena *a, const k3_mlp *w, batch_shape size) {
    mlp_job job = {.width = w->gate_proj.rows, .stretches = CEIL_DIV(w->gate_proj.rows, STRETCH)};
    job.gate = arena_rows(a, size.positions, job.width);
    job.up = arena_rows(a, size.positions, job.width);
    job.arrived = arena_take(a, tally_bytes(&job, size));
    return job;
}

void mlp_measure(arena *a, const k3_mlp *w, batch_shape size) { carve(a, w, size); }

/* A NaN passes, so that the step is found to have failed. */
static float within(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

static void limited_silu(const sweep *s, float *gate, const float *up, float limit, int width) {
    float sigmoids[STRETCH];
    for (; width > 0; width -= STRETCH) {
        const int count = MIN(width, STRETCH);
        s->kernels->sigmoid(memcpy(sigmoids, gate, (size_t)count * sizeof *gate), count);
        for (int i = 0; i < count; i++, gate++, up++)
            *gate = within(*gate * sigmoids[i], -INFINITY, limit) * within(*up, -limit, limit);
    }
}

void activate(const sweep *s, float *gate, const float *up, float limit, int width) {
    if (s->shape->activation == K3_SITU)
        s->kernels->situ(gate, up, s->shape->situ_beta, s->shape->situ_linear_beta, width);
    else if (s->shape->activation == K3_CLAMPED_SWIGLU)
        s->kernels->clamped_swiglu(gate, up, limit, width);
    else if (limit > 0)
        limited_silu(s, gate, up, limit, width);
    else
        s->kernels->silu(gate, up, width);
}

/* The gate's tiles all come before up's, so no task has both. Whichever completes a stretch
 * activates it. */
static void activate_completed(void *argument, cell c) {
    const mlp_job *job = argument;
    int *arrived = job->arrived + (size_t)c.first_position * job->stretches;
    const int end = c.first_row + c.rows;
    for (int first = c.first_row / STRETCH * STRETCH; first < end; first += STRETCH) {
        const int width = MIN(STRETCH, job->width - first);
        const int brought = MIN(end, first + width) - MAX(c.first_row, first);
        if (ATOMIC_ADD(&arrived[first / STRETCH], brought) < 2 * width) continue;
        for (int p = c.first_position; p < c.first_position + c.positions; p++)
            activate(job->s, row(job->gate, p) + first, row(job->up, p) + first, job->limit, width);
    }
}

void mlp(sweep *s, const k3_mlp *w, rows x, rows y) {
    if (w->gate_proj.rows == 0) { /* a mixture with no shared experts */
        memset(y.data, 0, (size_t)s->size.positions * y.stride * sizeof(float));
        return;
    }
    mlp_job job = carve(&s->scratch, w, s->size);
    job.s = s;
    job.limit = w->limit;
    memset(job.arrived, 0, tally_bytes(&job, s->size));
    multiply_then(s, 2, (product[]){{&w->gate_proj, x, job.gate}, {&w->up_proj, x, job.up}},
                  activate_completed, &job);
    multiply(s, &w->down_proj, job.gate, y);
}
