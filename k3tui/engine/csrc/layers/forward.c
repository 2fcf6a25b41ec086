/* A sweep, or forward pass: every position through the embedding, each layer and the head, one
 * step at a time. */
#include "layers/forward.h"

#include "layers/draft.h"
#include "layers/residual.h"
#include "layers/router.h"

/* ---- Steps ---- */

static int head_step(const k3_shape *shape) { return 2 * shape->layers + 1; }

bool step_succeeded(sweep *s, rows y, int width) {
    for (int p = 0; p < s->size.positions && !halted(s); p++) check_finite(s, row(y, p), width);
    return !halted(s);
}

bool attention_step(sweep *s, const k3_layer *w, rows x, rows y) {
    const int blocks = blocks_after(s->shape, s->layer);
    const bool is_kda = w->kda.o_proj.rows > 0;
    rows spares = {0};

    residual_read(s, &w->attention, blocks, x);
    if (is_kda)
        spares = kda(s, &w->kda, x, y);
    else if (w->mla.o_proj.rows)
        mla(s, &w->mla, x, y);
    else
        gqa(s, &w->gqa, x, y);
    if (!step_succeeded(s, y, s->shape->hidden)) return false;

    if (is_kda) kda_commit(s, spares);
    bool opens_block = blocks_after(s->shape, s->layer + 1) > blocks;
    residual_add(s, opens_block ? blocks : -1, y);
    return true;
}

bool feed_forward_step(sweep *s, const k3_layer *w, rows x, rows y) {
    residual_read(s, &w->feed_forward, blocks_after(s->shape, s->layer + 1), x);
    if (w->moe.router.rows)
        moe(s, &w->moe, x, y);
    else
        mlp(s, &w->mlp, x, y);
    if (!step_succeeded(s, y, s->shape->hidden)) return false;

    residual_add(s, -1, y);
    return true;
}

/* A draft model reads a layer's hidden state as the next layer does, but before its norm. */
static void save_hidden_states(sweep *s, const k3_model *model, arena scratch) {
    const int next = s->layer + 1;
    const k3_pre_norm *w =
        next < s->shape->layers ? &model->layers[next].attention : &model->output;
    for (int i = 0; model->draft_model && i < model->draft_model->target_layer_count; i++) {
        s->scratch = scratch;
        if (model->draft_model->target_layers[i] == s->layer)
            residual_save_hidden(s, w, blocks_after(s->shape, next), i);
    }
}

static bool logits_step(sweep *s, const k3_model *model, rows x, float *logits) {
    rows y = {logits, (size_t)s->shape->vocabulary};
    residual_read(s, &model->output, blocks_after(s->shape, s->shape->layers), x);
    multiply(s, &model->head, x, y);
    const float divisor = s->shape->logit_divisor;
    if (divisor != 1)
        for (size_t i = 0; i < s->size.positions * y.stride; i++) logits[i] /= divisor;
    return step_succeeded(s, y, s->shape->vocabulary);
}

static bool take_step(sweep *s, int step, rows x, rows y, float *logits) {
    const k3_model *model = s->engine->model;
    if (s->size.positions == 0) return true;
    if (step == 0) {
        embed(s, x);
        return !halted(s);
    }
    if (step == head_step(s->shape)) return logits_step(s, model, x, logits);
    s->layer = (step - 1) / 2;
    const k3_layer *w = &model->layers[s->layer];
    if (step % 2) {
        prefetch_experts(s, LATE, blocks_after(s->shape, s->layer), x);
        return attention_step(s, w, x, y);
    }
    if (!w->moe.router.rows) prefetch_experts(s, LATE, blocks_after(s->shape, s->layer + 1), x);
    const arena scratch = s->scratch;
    if (!feed_forward_step(s, w, x, y)) return false;
    save_hidden_states(s, model, scratch);
    return true;
}

/* ---- Scratch memory ---- */

static frame carve_frame(arena *a, batch_shape size) {
    frame f;
    f.places = arena_take(a, (size_t)size.positions * sizeof *f.places);
    f.starts = arena_take(a, (size_t)(size.runs + 1) * sizeof *f.starts);
    f.x = arena_rows(a, size.positions, size.shape->hidden);
    f.y = arena_rows(a, size.positions, size.shape->hidden);
    return f;
}

size_t frame_bytes(batch_shape size) {
    arena lasting = {0};
    carve_frame(&lasting, size);
    return lasting.used;
}

size_t steps_bytes(const k3_model *model, const k3_layer *layers, batch_shape size) {
    arena lasting = {0}, step = {0};
    prefetch_measure(&lasting, layers, size);
    carve_frame(&lasting, size);
    residual_measure(&lasting, size);
    embed_measure(&step, model, size);
    for (const k3_layer *w = layers; w < layers + size.shape->layers; w++) {
        arena attention = {0}, feed_forward = {0};
        if (w->kda.o_proj.rows)
            kda_measure(&attention, &w->kda, size);
        else if (w->mla.o_proj.rows)
            mla_measure(&attention, &w->mla, size);
        else
            gqa_measure(&attention, &w->gqa, size);
        if (w->moe.router.rows)
            moe_measure(&feed_forward, &w->moe, size);
        else
            mlp_measure(&feed_forward, &w->mlp, size);
        step.used = MAX(step.used, MAX(attention.used, feed_forward.used));
    }
    return lasting.used + step.used;
}

int64_t k3_workspace_bytes(const k3_model *model, int threads, int runs, int positions,
                           int context) {
    batch_shape size = {&model->shape, threads, runs, positions, context};
    return (int64_t)steps_bytes(model, model->layers, size);
}

/* ---- The sweep ---- */

frame size_pass(sweep *s, const k3_run *runs, int run_count, void *workspace) {
    s->size = (batch_shape){.shape = s->shape, .threads = s->engine->threads, .runs = run_count};
    for (const k3_run *run = runs; run < runs + run_count; run++) {
        s->size.positions += run->count;
        s->size.context = MAX(s->size.context, run->position + run->count);
    }
    s->scratch = (arena){workspace, 0};
    frame f = carve_frame(&s->scratch, s->size);
    s->places = f.places;
    s->starts = f.starts;
    return f;
}

void gather(sweep *s, k3_run *runs, int run_count, int step) {
    s->size.runs = s->size.positions = 0;
    for (k3_run *run = runs; run < runs + run_count; run++) {
        if (run->step != step) continue;
        s->starts[s->size.runs++] = s->size.positions;
        int first = step == head_step(s->shape) ? run->count - run->logit_rows : 0;
        for (int i = first; i < run->count; i++) s->places[s->size.positions++] = (place){run, i};
    }
    s->starts[s->size.runs] = s->size.positions;
}

static int first_tile(const k3_model *model, int step) {
    if (step == head_step(&model->shape)) return model->head.first_tile;
    const k3_layer *w = &model->layers[MAX(step - 1, 0) / 2];
    if (step == 0 || step % 2) return w->first_tile;
    return w->moe.router.rows ? w->moe.router.first_tile : w->mlp.gate_proj.first_tile;
}

sweep begin_pass(k3_engine *e, const k3_shape *shape, const tile_range *ranges, int range_count) {
    recover(e);
    ATOMIC_AND(&e->halt, ~HALT_FAILURE);
    stream_begin(e->tiles, ranges, range_count);
    thread_defer_to_sleepers();
    return (sweep){
        .engine = e, .shape = shape, .kernels = e->kernels, .failure = {.status = K3_STOPPED}};
}

k3_result abandon_pass(sweep *s) {
    reader_cancel_all(s->engine->source);
    s->engine->needs_reset = true;
    return s->failure;
}

/* The next sweep is taken to be like this one, with a draft pass between if it drafts. */
static sweep begin_sweep(k3_engine *e, int step, bool with_head) {
    const k3_model *model = e->model;
    const int first = first_tile(model, step);
    const int end = with_head ? head_end(model) : model->head.first_tile;
    tile_range ranges[max_draft_ranges(model) + 2];
    int count = 0;
    ranges[count++] = (tile_range){first, end};
    if (e->drafting && with_head) count += draft_ranges(model, true, true, ranges + count);
    ranges[count++] = (tile_range){0, end};
    ATOMIC_SET(&e->counters.tile, first);
    return begin_pass(e, &model->shape, ranges, count);
}

k3_result k3_sweep(k3_engine *e, k3_run *runs, int run_count, void *workspace, float *logits) {
    const k3_shape *shape = &e->model->shape;
    int step = head_step(shape);
    bool with_head = false;
    for (const k3_run *run = runs; run < runs + run_count; run++) {
        step = MIN(step, run->step);
        with_head |= run->logit_rows > 0;
    }
    sweep s = begin_sweep(e, step, with_head);
    const frame f = size_pass(&s, runs, run_count, workspace);
    const arena lasting = s.scratch;

    const int first_real_step = MAX(step, 1); /* however often it is paused, a sweep gets on */
    for (; step <= head_step(shape); step++) {
        ATOMIC_SET(&e->counters.step, step);
        if (step > first_real_step && ATOMIC_GET(&e->pause))
            return (k3_result){.status = K3_PAUSED};
        gather(&s, runs, run_count, step);
        s.scratch = lasting;
        if (!take_step(&s, step, f.x, f.y, logits)) return abandon_pass(&s);
        for (k3_run *run = runs; run < runs + run_count; run++) run->step += run->step == step;
    }
    return (k3_result){.status = K3_OK};
}
