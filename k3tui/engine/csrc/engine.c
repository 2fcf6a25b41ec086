/* The engine's life: opening, plans, signals and counters. Sweeps are in layers/forward.c. */
#include "engine.h"

#include "system/system.h"

#include <stdlib.h>

const char *k3_kernels(int index) {
    const kernel_set *set = kernels_available(index);
    return set ? set->name : NULL;
}

k3_result k3_open(const k3_model *model, int kernels, int threads, k3_engine **engine) {
    k3_engine *e = *engine = calloc(1, sizeof *e);
    if (!e) return (k3_result){.status = K3_NO_MEMORY};
    *e = (k3_engine){.model = model, .kernels = kernels_available(kernels), .threads = threads};

    k3_result result = reader_open(model, &e->counters, &e->source);
    if (result.status == K3_OK) {
        e->pool = pool_new(threads);
        e->tiles = stream_new(model, e->source);
        e->experts = experts_new(model, e->source, &e->counters);
        e->checked = calloc((size_t)model->tile_count, sizeof *e->checked);
        if (!e->pool || !e->tiles || !e->experts || !e->checked) result.status = K3_NO_MEMORY;
    }
    if (result.status != K3_OK) {
        k3_close(e);
        *engine = NULL;
        return result;
    }
    for (int tile = head_end(model); tile < model->tile_count; tile++) e->checked[tile] = true;
    return result;
}

void k3_close(k3_engine *e) {
    if (!e) return;
    if (e->experts) reader_drain(e->source); /* first: its reads land in the others' memory */
    experts_free(e->experts);
    reader_close(e->source);
    stream_free(e->tiles);
    pool_free(e->pool);
    free(e->checked);
    free(e);
}

k3_result k3_set_plan(k3_engine *e, const k3_plan *plan) {
    bool whole = stream_set_plan(e->tiles, plan);
    experts_set_plan(e->experts, plan);
    return (k3_result){.status = whole ? K3_OK : K3_NO_MEMORY};
}

void recover(k3_engine *e) {
    if (!e->needs_reset) return;
    stream_reset(e->tiles);
    experts_reset(e->experts);
    e->needs_reset = false;
}

bool k3_preload(k3_engine *e, int64_t bytes) {
    recover(e);
    return stream_preload(e->tiles, bytes) || experts_preload(e->experts, bytes);
}

float *k3_expert_usage(k3_engine *e) { return experts_usage(e->experts); }

void k3_expect_drafts(k3_engine *e, bool expected) { e->drafting = expected; }

void k3_stop(k3_engine *e, bool set) {
    if (set) {
        ATOMIC_OR(&e->halt, HALT_STOP);
        reader_wake(e->source);
    } else {
        ATOMIC_AND(&e->halt, ~HALT_STOP);
    }
}

void k3_pause(k3_engine *e, bool set) { ATOMIC_SET(&e->pause, set); }

void k3_spare_core(k3_engine *e, double seconds) {
    pool_spare_core(e->pool, (int64_t)(seconds * 1e9));
}

k3_counters k3_count(const k3_engine *e) {
    const k3_counters *live = &e->counters;
    return (k3_counters){
        .trunk_bytes = ATOMIC_GET(&live->trunk_bytes),
        .expert_bytes = ATOMIC_GET(&live->expert_bytes),
        .disk_wait_ns = ATOMIC_GET(&live->disk_wait_ns),
        .reading_ns = ATOMIC_GET(&live->reading_ns),
        .expert_hits = ATOMIC_GET(&live->expert_hits),
        .expert_misses = ATOMIC_GET(&live->expert_misses),
        .prefetches = ATOMIC_GET(&live->prefetches),
        .prefetch_hits = ATOMIC_GET(&live->prefetch_hits),
        .cached_experts = ATOMIC_GET(&live->cached_experts),
        .buffered_files = ATOMIC_GET(&live->buffered_files),
        .barriers = ATOMIC_GET(&live->barriers),
        .step = ATOMIC_GET(&live->step),
        .tile = ATOMIC_GET(&live->tile),
    };
}

k3_drive_counters k3_count_drive(const k3_engine *e, int drive) {
    return reader_count(e->source, drive);
}

int k3_count_filled(const k3_engine *e, int first, int end) {
    int tile = first;
    while (tile < end && stream_is_filled(e->tiles, tile)) tile++;
    return tile - first;
}

void k3_softmax(float *values, int count) { kernels_available(0)->softmax(values, 1, count); }
