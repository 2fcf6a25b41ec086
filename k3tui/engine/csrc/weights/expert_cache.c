#include "weights/expert_cache.h"

#include "system/system.h"

#include <stdlib.h>

/* What each token leaves of the two averages, and the long one's share of a score. They were chosen
 * with tools/replay.py, and the hit rate is flat around them. */
static const float RECENT_DECAY = 0.93f, USAGE_DECAY = 0.998f, USAGE_SHARE = 0.3f;

/* A sweep counts as no more tokens than this. So a prompt brings in the experts that it chose most,
 * and leaves those that decoding has been choosing. */
enum { MAX_TOKENS_A_SWEEP = 16 };

static int expert_count(const expert_cache *c) { return c->first[c->model->shape.layers]; }

/* ---- Scores ---- */

/* An average that has all but vanished becomes 0, since subnormal numbers are slow. */
static float moved_towards(float average, float value, float kept) {
    average = kept * average + (1 - kept) * value;
    return average < 1e-12f ? 0 : average;
}

void cache_count(expert_cache *c, int layer, const int *users, int positions) {
    float recent_kept = 1, usage_kept = 1;
    for (int i = 0; i < MIN(positions, MAX_TOKENS_A_SWEEP); i++) {
        recent_kept *= RECENT_DECAY;
        usage_kept *= USAGE_DECAY;
    }
    for (int index = c->first[layer]; index < c->first[layer + 1]; index++) {
        const float share = (float)*users++ / (float)positions;
        c->entries[index].recent = moved_towards(c->entries[index].recent, share, recent_kept);
        c->usage[index] = moved_towards(c->usage[index], share, usage_kept);
    }
}

/* Scores are shares, from 0 to 1. Wanted experts rank above them all, and wrong prefetches below.
 */
static float worth_of(const expert_cache *c, int index) {
    const cache_entry *e = &c->entries[index];
    const float score = (1 - USAGE_SHARE) * e->recent + USAGE_SHARE * c->usage[index];
    if (e->claim == WANTED) return 2 + score;
    return e->cached ? score : -1;
}

/* The expert that is best evicted, or -1. */
static int victim_of(const expert_cache *c, bool urgent) {
    int victim = -1;
    float least = 0;
    for (int i = 0; i < c->held_count; i++) {
        const cache_entry *e = &c->entries[c->held[i]];
        const float worth = worth_of(c, c->held[i]);
        if (e->claim == IN_USE || (victim >= 0 && worth >= least)) continue;
        if (!urgent && (e->claim == WANTED || (!e->cached && slot_is_busy(e->slot)))) continue;
        victim = c->held[i];
        least = worth;
    }
    return victim;
}

int cache_best_absent(const expert_cache *c) {
    if (c->held_count >= c->quota) return -1;
    int best = -1;
    for (int index = 0; index < expert_count(c); index++)
        if (!c->entries[index].slot && c->usage[index] > (best < 0 ? 0 : c->usage[best]))
            best = index;
    return best;
}

/* ---- Slots ---- */

static void set_cached(expert_cache *c, cache_entry *e, bool cached) {
    c->cached += cached - e->cached;
    e->cached = cached;
    ATOMIC_SET(&c->counters->cached_experts, MIN(c->cached, c->quota));
}

void cache_forget(expert_cache *c, int index) {
    cache_entry *e = &c->entries[index];
    if (!e->cached) slot_cancel(e->slot, c->source);
    set_cached(c, e, false);
    e->slot->next_spare = c->spares;
    c->spares = e->slot;
    e->slot = NULL;
    int at = c->held_count - 1;
    while (c->held[at] != index) at--;
    c->held[at] = c->held[--c->held_count];
}

void cache_keep(expert_cache *c, int index) {
    if (c->quota)
        set_cached(c, &c->entries[index], true);
    else
        cache_forget(c, index);
}

/* A spare is busy until the last pieces of its cancelled reads have arrived. */
static expert_slot *take_spare(expert_cache *c, bool wait) {
    for (expert_slot **link = &c->spares, *slot; (slot = *link); link = &slot->next_spare) {
        if (!wait && slot_is_busy(slot)) continue;
        slot_settle(slot, c->source);
        *link = slot->next_spare;
        return slot;
    }
    return NULL;
}

static expert_slot *new_slot(expert_cache *c) {
    expert_slot *slot = c->slots < c->max_slots ? calloc(1, sizeof *slot) : NULL;
    if (slot && (slot->pages = pages_new((size_t)c->model->expert_slot_bytes))) {
        c->slots++;
        return slot;
    }
    free(slot);
    return NULL;
}

static expert_slot *evict(expert_cache *c, bool urgent) {
    const int victim = victim_of(c, urgent);
    if (victim < 0) return NULL;
    cache_forget(c, victim);
    return take_spare(c, true);
}

bool cache_admit(expert_cache *c, int index, bool urgent) {
    expert_slot *slot = take_spare(c, false);
    if (!slot) slot = new_slot(c);
    if (!slot) slot = evict(c, false);
    if (!slot && urgent) slot = take_spare(c, true);
    if (!slot && urgent) slot = evict(c, true);
    if (slot) c->held[c->held_count++] = index;
    return (c->entries[index].slot = slot) != NULL;
}

static void shrink(expert_cache *c, int cached, int slots) {
    while (c->held_count > cached) cache_forget(c, victim_of(c, true));
    for (; c->slots > slots; c->slots--) {
        expert_slot *slot = take_spare(c, true);
        pages_free(slot->pages, (size_t)c->model->expert_slot_bytes);
        free(slot);
    }
}

void cache_resize(expert_cache *c, const k3_plan *plan) {
    c->quota = plan->cached_experts;
    c->max_slots = plan->cached_experts + plan->experts_in_flight;
    shrink(c, c->quota ? c->max_slots : 0, c->max_slots);
    ATOMIC_SET(&c->counters->cached_experts, MIN(c->cached, c->quota));
}

/* ---- Making and freeing ---- */

bool cache_init(expert_cache *c, const k3_model *model, reader *source, k3_counters *counters) {
    *c = (expert_cache){.model = model, .source = source, .counters = counters};
    if (!(c->first = calloc((size_t)model->shape.layers + 1, sizeof *c->first))) return false;
    for (int layer = 0; layer < model->shape.layers; layer++)
        c->first[layer + 1] = c->first[layer] + model->layers[layer].moe.router.rows;
    const size_t room = (size_t)expert_count(c) + 1;
    c->entries = calloc(room, sizeof *c->entries);
    c->usage = calloc(room, sizeof *c->usage);
    c->held = calloc(room, sizeof *c->held);
    return c->entries && c->usage && c->held;
}

void cache_free(expert_cache *c) {
    while (c->held_count) cache_forget(c, c->held[c->held_count - 1]);
    shrink(c, 0, 0);
    free(c->held);
    free(c->usage);
    free(c->entries);
    free(c->first);
}
