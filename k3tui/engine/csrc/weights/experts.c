#include "weights/experts.h"

#include "system/system.h"
#include "weights/expert_cache.h"

#include <stdlib.h>

/* A wrong prefetch costs only some memory bandwidth, so a low hit rate still pays. Below that rate,
 * experts are predicted now and then but not read, to see whether the rate has changed. A layer
 * that hardly ever misses the cache is not worth predicting. */
static const float MIN_HIT_RATE = 0.2f, MIN_MISSES = 0.05f, EMA_WEIGHT = 0.125f;
enum { SWEEPS_PER_TRIAL = 8, NONE = -1 };

/* Moving averages over a layer's sweeps. */
typedef struct {
    float misses;
    float hit_rates[STAGES]; /* of predicted experts that were not cached */
    int unpredicted[STAGES];
} layer_history;

/* Some experts of one layer. The first `asked` are cached or on their way. */
typedef struct {
    int layer, count, asked;
    const int *ids;
} expert_list;

struct expert_loader {
    expert_cache cache;
    layer_history *history;
    int max_in_flight;

    expert_list chosen;
    int in_flight, taken; /* of the chosen that were not cached, and are not yet released */

    expert_list prefetching;                         /* its layer is NONE once that has chosen */
    int *predicted[STAGES], predicted_count[STAGES]; /* the uncached, for the same layer */
};

static int index_of(const expert_loader *l, const expert_list *list, int n) {
    return l->cache.first[list->layer] + list->ids[n];
}

static cache_entry *entry_of(const expert_loader *l, const expert_list *list, int n) {
    return &l->cache.entries[index_of(l, list, n)];
}

static const k3_moe *moe_of(const expert_loader *l, int layer) {
    return &l->cache.model->layers[layer].moe;
}

static void move_average(float *average, float value) {
    *average += EMA_WEIGHT * (value - *average);
}

/* ---- Reading ---- */

/* Has the list's next expert read. False if there is no slot for it. */
static bool ask(expert_loader *l, expert_list *list, read_purpose purpose, bool urgent) {
    const int n = list->asked;
    cache_entry *e = entry_of(l, list, n);
    if (!e->slot) {
        if (!cache_admit(&l->cache, index_of(l, list, n), urgent)) return false;
        slot_read(e->slot, l->cache.source, moe_of(l, list->layer), list->ids[n], purpose);
    } else if (!e->cached) {
        slot_resume(e->slot, l->cache.source, purpose);
    }
    list->asked++;
    return true;
}

static bool ask_chosen(expert_loader *l, bool urgent) {
    cache_entry *e = entry_of(l, &l->chosen, l->chosen.asked);
    if (!e->slot && l->in_flight >= l->max_in_flight) return false;
    if (!ask(l, &l->chosen, FOR_EXPERT, urgent)) return false;
    e->claim = IN_USE;
    l->in_flight += !e->cached;
    return true;
}

static void read_ahead(expert_loader *l) {
    while (l->chosen.asked < l->chosen.count)
        if (!ask_chosen(l, false)) return;
    while (l->prefetching.asked < l->prefetching.count)
        if (!ask(l, &l->prefetching, FOR_PREFETCH, false)) return;
}

/* Gives up a layer's claims, and stops reading the experts that it has on their way. */
static void stop_reading(expert_loader *l, int layer) {
    for (int index = l->cache.first[layer]; index < l->cache.first[layer + 1]; index++) {
        cache_entry *e = &l->cache.entries[index];
        e->claim = UNCLAIMED;
        if (e->slot && !e->cached) slot_cancel(e->slot, l->cache.source);
    }
}

static void forget_unclaimed(expert_loader *l, int layer) {
    for (int index = l->cache.first[layer]; index < l->cache.first[layer + 1]; index++) {
        const cache_entry *e = &l->cache.entries[index];
        if (e->slot && !e->cached && e->claim == UNCLAIMED) cache_forget(&l->cache, index);
    }
}

/* ---- Prefetch ---- */

/* Stops the prefetch in hand. What it has read, and what it predicted, last if it was for `layer`.
 */
static void stop_prefetch(expert_loader *l, int layer) {
    const int before = l->prefetching.layer;
    if (before != NONE) stop_reading(l, before);
    if (before != NONE && before != layer) forget_unclaimed(l, before);
    if (before != layer) l->predicted_count[EARLY] = l->predicted_count[LATE] = 0;
    l->prefetching = (expert_list){.layer = layer};
}

/* The other slots are kept for the experts that were not prefetched. */
static int prefetch_slots(const expert_loader *l) {
    return l->max_in_flight - MAX(l->max_in_flight / 3, 2);
}

bool experts_want_prefetch(expert_loader *l, int layer, prefetch_stage stage) {
    layer_history *h = &l->history[layer];
    if (h->misses < MIN_MISSES || prefetch_slots(l) < 1) return false;
    return h->hit_rates[stage] >= MIN_HIT_RATE || ++h->unpredicted[stage] % SWEEPS_PER_TRIAL == 0;
}

void experts_prefetch(expert_loader *l, int layer, prefetch_stage stage, const int *ids,
                      int count) {
    stop_prefetch(l, layer);
    const expert_list all = {layer, count, 0, ids};
    int uncached = 0;
    for (int n = 0; n < count && uncached < prefetch_slots(l); n++) {
        cache_entry *e = entry_of(l, &all, n);
        e->claim = WANTED;
        if (!e->cached) l->predicted[stage][uncached++] = ids[n];
    }
    l->predicted_count[stage] = uncached;
    const bool pays = l->history[layer].hit_rates[stage] >= MIN_HIT_RATE;
    l->prefetching = (expert_list){layer, pays ? uncached : 0, 0, l->predicted[stage]};
    read_ahead(l);
}

/* The counters take the last prediction. */
static void score_predictions(expert_loader *l, int layer, const int *users) {
    int predicted = 0, hits = 0;
    for (int stage = 0; stage < STAGES; stage++) {
        if (!l->predicted_count[stage]) continue;
        predicted = l->predicted_count[stage];
        hits = 0;
        for (int n = 0; n < predicted; n++) hits += users[l->predicted[stage][n]] > 0;
        move_average(&l->history[layer].hit_rates[stage], (float)hits / (float)predicted);
    }
    ATOMIC_ADD(&l->cache.counters->prefetches, predicted);
    ATOMIC_ADD(&l->cache.counters->prefetch_hits, hits);
}

/* ---- The layer in hand ---- */

void experts_begin(expert_loader *l, int layer, const int *ids, int count, const int *users,
                   int positions) {
    stop_prefetch(l, layer);
    l->prefetching.layer = NONE;
    l->chosen = (expert_list){layer, count, 0, ids};
    int misses = 0;
    for (int n = 0; n < count; n++) {
        cache_entry *e = entry_of(l, &l->chosen, n);
        e->claim = WANTED;
        misses += !e->cached;
    }
    forget_unclaimed(l, layer);
    cache_count(&l->cache, layer, users, positions);
    read_ahead(l);

    score_predictions(l, layer, users);
    move_average(&l->history[layer].misses, (float)misses);
    ATOMIC_ADD(&l->cache.counters->expert_hits, count - misses);
    ATOMIC_ADD(&l->cache.counters->expert_misses, misses);
}

const expert_slot *experts_need(expert_loader *l, int n) {
    if (n == l->chosen.asked && ask_chosen(l, true)) read_ahead(l);
    return n < l->chosen.asked ? entry_of(l, &l->chosen, n)->slot : NULL;
}

const expert_slot *experts_take(expert_loader *l, int n) {
    if (n >= l->chosen.asked) return NULL;
    const cache_entry *e = entry_of(l, &l->chosen, n);
    if (e->cached) return e->slot;
    const bool more_to_ask = l->chosen.asked < l->chosen.count;
    if (more_to_ask && l->taken >= MAX(l->max_in_flight / 3, 1)) return NULL;
    if (!slot_is_read(e->slot)) return NULL;
    l->taken++;
    return e->slot;
}

static k3_result inspect(expert_loader *l, int layer, int id) {
    const cache_entry *e = &l->cache.entries[l->cache.first[layer] + id];
    if (e->cached) return (k3_result){.status = K3_OK};
    return slot_inspect(e->slot, l->cache.model, moe_of(l, layer), id);
}

k3_result experts_inspect(expert_loader *l, int n) {
    return inspect(l, l->chosen.layer, l->chosen.ids[n]);
}

void experts_release(expert_loader *l, int n) {
    cache_entry *e = entry_of(l, &l->chosen, n);
    e->claim = UNCLAIMED;
    if (e->cached) return;
    l->in_flight--;
    l->taken--;
    cache_keep(&l->cache, index_of(l, &l->chosen, n));
    read_ahead(l);
}

/* ---- Between sweeps ---- */

void experts_reset(expert_loader *l) {
    stop_prefetch(l, NONE);
    stop_reading(l, l->chosen.layer);
    forget_unclaimed(l, l->chosen.layer);
    l->chosen = (expert_list){0};
    l->in_flight = l->taken = 0;
}

void experts_set_plan(expert_loader *l, const k3_plan *plan) {
    experts_reset(l);
    l->max_in_flight = plan->experts_in_flight;
    cache_resize(&l->cache, plan);
}

float *experts_usage(expert_loader *l) { return l->cache.usage; }

static int layer_of(const expert_cache *c, int index) {
    int layer = 0;
    while (c->first[layer + 1] <= index) layer++;
    return layer;
}

/* An expert that cannot be read is left for a sweep to report. */
bool experts_preload(expert_loader *l, int64_t bytes) {
    enum { MAX_AT_ONCE = 32 };
    expert_cache *c = &l->cache;
    int indices[MAX_AT_ONCE], count = 0;
    for (; count < MAX_AT_ONCE && bytes > 0; bytes -= c->model->expert_slot_bytes) {
        const int index = cache_best_absent(c);
        if (index < 0 || !cache_admit(c, index, false)) break;
        const int layer = layer_of(c, index);
        slot_read(c->entries[index].slot, c->source, moe_of(l, layer), index - c->first[layer],
                  FOR_EXPERT);
        indices[count++] = index;
    }
    bool sound = true;
    for (const int *index = indices; index < indices + count; index++) {
        const expert_slot *slot = c->entries[*index].slot;
        const int layer = layer_of(c, *index);
        slot_settle(slot, c->source);
        sound &= slot_is_read(slot) && inspect(l, layer, *index - c->first[layer]).status == K3_OK;
        if (sound)
            cache_keep(c, *index);
        else
            cache_forget(c, *index);
    }
    return count > 0 && sound;
}

/* ---- Making and freeing ---- */

expert_loader *experts_new(const k3_model *model, reader *source, k3_counters *counters) {
    expert_loader *l = calloc(1, sizeof *l);
    if (!l) return NULL;
    l->prefetching.layer = NONE;
    int max_experts = 1;
    for (int i = 0; i < model->shape.layers; i++)
        max_experts = MAX(max_experts, model->layers[i].moe.router.rows);
    for (int stage = 0; stage < STAGES; stage++)
        l->predicted[stage] = calloc((size_t)max_experts, sizeof(int));
    l->history = calloc((size_t)model->shape.layers, sizeof *l->history);
    if (!cache_init(&l->cache, model, source, counters) || !l->history || !l->predicted[EARLY] ||
        !l->predicted[LATE]) {
        experts_free(l);
        return NULL;
    }
    for (int i = 0; i < model->shape.layers; i++)
        l->history[i] = (layer_history){.misses = 1, .hit_rates = {0.5f, 0.5f}};
    return l;
}

void experts_free(expert_loader *l) {
    if (!l) return;
    cache_free(&l->cache);
    free(l->predicted[EARLY]);
    free(l->predicted[LATE]);
    free(l->history);
    free(l);
}
