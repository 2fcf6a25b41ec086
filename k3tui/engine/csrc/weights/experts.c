#include "weights/experts.h"

#include "system/system.h"

#include <stdlib.h>
#include <string.h>

/* A wrong prefetch costs only some memory bandwidth, so a low hit rate still pays. Below that rate,
 * experts are predicted now and then but not read, to see whether the rate has changed. */
static const float MIN_HIT_RATE = 0.2f, EMA_WEIGHT = 0.125f;
enum { SWEEPS_PER_TRIAL = 8 };

typedef struct {
    expert_slot **slots; /* by expert; NULL for one that is only on disk */
    int experts, cached, quota;
    float hit_rate; /* of its recent prefetches */
    int sweeps;
} layer_cache;

struct expert_cache {
    const k3_model *model;
    reader *source;
    k3_counters *counters;
    layer_cache *layers;
    expert_slot *spares;
    int in_flight, max_in_flight;
    int64_t clock; /* a slot that the list in hand names was last used now */

    /* The layer being served: ids[used..asked) are cached or on their way. */
    int layer, count, used, asked;
    const int *ids;
    int *predicted, predicted_count; /* for prefetch, and not yet scored */
};

/* ---- Slots ---- */

static expert_slot *take_slot(expert_cache *c) {
    expert_slot *slot = c->spares;
    if (slot) {
        c->spares = slot->next_spare;
        return slot;
    }
    slot = calloc(1, sizeof *slot);
    if (slot && (slot->pages = pages_new((size_t)c->model->expert_slot_bytes))) return slot;
    free(slot);
    return NULL;
}

static void drop(expert_cache *c, layer_cache *layer, int id) {
    expert_slot *slot = layer->slots[id];
    layer->slots[id] = NULL;
    *(slot->cached ? &layer->cached : &c->in_flight) -= 1;
    ATOMIC_ADD(&c->counters->cached_experts, -(int)slot->cached);
    slot->cached = false;
    slot->next_spare = c->spares;
    c->spares = slot;
}

static void free_spares(expert_cache *c, int keep) {
    expert_slot **link = &c->spares;
    for (; *link && keep > 0; keep--) link = &(*link)->next_spare;
    for (expert_slot *slot; (slot = *link); free(slot)) {
        *link = slot->next_spare;
        pages_free(slot->pages, (size_t)c->model->expert_slot_bytes);
    }
}

/* The cached expert that has gone unused longest, if its last use was before `time`; or -1. */
static int least_recently_used(const layer_cache *layer, int64_t time) {
    int found = -1;
    for (int id = 0; id < layer->experts; id++) {
        const expert_slot *slot = layer->slots[id];
        if (slot && slot->cached && slot->last_used < time) {
            time = slot->last_used;
            found = id;
        }
    }
    return found;
}

/* ---- Reading ---- */

typedef struct {
    k3_span span;
    const uint8_t **data;
} piece;

static int in_file_order(const void *left, const void *right) {
    const k3_span *a = &((const piece *)left)->span, *b = &((const piece *)right)->span;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static const k3_span *spans_of(const k3_moe *w, int id) {
    return w->experts + (size_t)id * w->expert_spans;
}

static void read_expert(expert_cache *c, expert_slot *slot, int id, read_purpose purpose) {
    const k3_moe *w = &c->model->layers[c->layer].moe;
    const k3_span *spans = spans_of(w, id);
    piece pieces[K3_MAX_EXPERT_SPANS];
    size_t count = 0;
    memset(slot->data, 0, sizeof slot->data);
    for (int i = 0; i < w->expert_spans; i++)
        if (spans[i].bytes) pieces[count++] = (piece){spans[i], &slot->data[i]};
    qsort(pieces, count, sizeof *pieces, in_file_order);

    request *read = NULL;
    slot->read_count = 0;
    for (size_t i = 0; i < count; i++) {
        k3_span span = pieces[i].span;
        if (read && read->span.file == span.file &&
            read->span.offset + read->span.bytes == span.offset) {
            read->span.bytes += span.bytes;
        } else {
            uint8_t *buffer = read ? read->buffer + aligned_size(read->span) : slot->pages;
            read = &slot->reads[slot->read_count++];
            *read = (request){.span = span, .purpose = purpose, .buffer = buffer};
        }
        *pieces[i].data = request_data(read) + (span.offset - read->span.offset);
    }
    for (int i = 0; i < slot->read_count; i++) reader_submit(c->source, &slot->reads[i]);
}

static bool all_reads(const expert_slot *slot, bool (*test)(int state)) {
    for (int i = 0; i < slot->read_count; i++)
        if (!test(ATOMIC_GET(&slot->reads[i].state))) return false;
    return true;
}

static bool is_done(int state) { return state == READ_DONE; }
static bool is_not_pending(int state) { return state != READ_ASKED; }

/* Frees the slot of a wrongly prefetched expert, if the disk has finished with one. */
static void drop_wrong_prefetch(expert_cache *c) {
    layer_cache *layer = &c->layers[c->layer];
    for (int id = 0; id < layer->experts; id++) {
        const expert_slot *slot = layer->slots[id];
        if (slot && !slot->cached && slot->last_used < c->clock &&
            all_reads(slot, is_not_pending)) {
            drop(c, layer, id);
            return;
        }
    }
}

/* False if the expert has no slot, and `limit` are already in flight. */
static bool ask(expert_cache *c, int id, read_purpose purpose, int limit) {
    expert_slot **slot = &c->layers[c->layer].slots[id];
    if (*slot) {
        for (int i = 0; i < (*slot)->read_count && !(*slot)->cached; i++)
            reader_resume(c->source, &(*slot)->reads[i], purpose);
        return true;
    }
    if (c->in_flight >= limit) drop_wrong_prefetch(c);
    if (c->in_flight >= limit || !(*slot = take_slot(c))) return false;
    c->in_flight++;
    (*slot)->last_used = c->clock;
    read_expert(c, *slot, id, purpose);
    return true;
}

static void read_ahead(expert_cache *c) {
    while (c->asked < c->count && ask(c, c->ids[c->asked], FOR_EXPERT, c->max_in_flight))
        c->asked++;
}

/* Stops reading earlier prefetches, and shields these experts from being dropped. */
static void switch_layer(expert_cache *c, int index, const int *ids, int count) {
    layer_cache *layer = &c->layers[c->layer];
    for (int id = 0; id < layer->experts && c->in_flight; id++) {
        expert_slot *slot = layer->slots[id];
        for (int i = 0; slot && !slot->cached && i < slot->read_count; i++)
            reader_cancel(c->source, &slot->reads[i]);
    }
    if (index != c->layer) experts_reset(c);
    c->layer = index;
    c->clock++;
    for (int i = 0; i < count; i++) {
        expert_slot *slot = c->layers[index].slots[ids[i]];
        if (slot) slot->last_used = c->clock;
    }
}

/* ---- Prefetch ---- */

static bool is_cached(const layer_cache *layer, int id) {
    return layer->slots[id] && layer->slots[id]->cached;
}

/* The other slots are kept for the experts that were not prefetched. */
static int prefetch_slots(const expert_cache *c) {
    return c->max_in_flight - MAX(c->max_in_flight / 3, 2);
}

bool experts_want_prefetch(expert_cache *c, int index) {
    layer_cache *layer = &c->layers[index];
    if (layer->quota >= layer->experts || prefetch_slots(c) < 1) return false;
    return layer->hit_rate >= MIN_HIT_RATE || ++layer->sweeps % SWEEPS_PER_TRIAL == 0;
}

void experts_prefetch(expert_cache *c, int index, const int *ids, int count) {
    const layer_cache *layer = &c->layers[index];
    const int limit = prefetch_slots(c);
    int kept = 0;
    for (int i = 0; i < count && kept < limit; i++)
        if (!is_cached(layer, ids[i])) c->predicted[kept++] = ids[i];
    switch_layer(c, index, c->predicted, kept);
    c->predicted_count = kept;
    for (int i = 0; i < kept && layer->hit_rate >= MIN_HIT_RATE; i++)
        ask(c, c->predicted[i], FOR_PREFETCH, limit);
}

static void score_prefetches(expert_cache *c) {
    int hits = 0;
    for (int i = 0; i < c->predicted_count; i++)
        for (int j = 0; j < c->count; j++) hits += c->predicted[i] == c->ids[j];
    float *rate = &c->layers[c->layer].hit_rate;
    *rate += EMA_WEIGHT * ((float)hits / (float)c->predicted_count - *rate);
    ATOMIC_ADD(&c->counters->prefetches, c->predicted_count);
    ATOMIC_ADD(&c->counters->prefetch_hits, hits);
    c->predicted_count = 0;
}

/* ---- Serving a layer ---- */

void experts_begin(expert_cache *c, int layer, const int *ids, int count) {
    switch_layer(c, layer, ids, count);
    c->ids = ids;
    c->count = count;
    c->used = c->asked = 0;
    read_ahead(c);
    if (c->predicted_count) score_prefetches(c);
    for (int i = 0; i < count; i++) {
        bool hit = is_cached(&c->layers[layer], ids[i]);
        ATOMIC_ADD(hit ? &c->counters->expert_hits : &c->counters->expert_misses, 1);
    }
}

const expert_slot *experts_ahead(expert_cache *c, int n) {
    return c->used + n < c->asked ? c->layers[c->layer].slots[c->ids[c->used + n]] : NULL;
}

bool experts_may_join(expert_cache *c, int n) {
    const expert_slot *slot = experts_ahead(c, n);
    int held = 0;
    for (int i = 0; slot && i <= n; i++) held += !experts_ahead(c, i)->cached;
    const bool more_to_ask = c->asked < c->count;
    return slot && all_reads(slot, is_done) && !(more_to_ask && held > c->max_in_flight / 3);
}

static k3_result damage(k3_status status, k3_span span) {
    return (k3_result){status, span.file, span.offset, ""};
}

k3_result experts_inspect(expert_cache *c, int n) {
    const expert_slot *slot = experts_ahead(c, n);
    if (!slot) return (k3_result){.status = K3_NO_MEMORY};
    const k3_moe *w = &c->model->layers[c->layer].moe;
    const k3_span *spans = spans_of(w, c->ids[c->used + n]);
    for (int i = 0; i < K3_EXPERT_BIASES && !slot->cached; i++) { /* a bias may be all zeros */
        if (!spans[i].bytes) continue;
        if (is_missing(c->model, spans[i], slot->data[i])) return damage(K3_ONLY_ZEROS, spans[i]);
        const bool exponents = w->format == K3_MXFP4 && i >= K3_EXPERT_SCALES;
        if (exponents && memchr(slot->data[i], 255, (size_t)spans[i].bytes))
            return damage(K3_NAN_SCALE, spans[i]);
    }
    return (k3_result){.status = K3_OK};
}

/* Into the cache, unless all that is there was wanted just now too. */
static void keep_or_drop(expert_cache *c, layer_cache *layer, int id) {
    int victim = layer->cached == layer->quota ? least_recently_used(layer, c->clock) : -1;
    if (victim >= 0) drop(c, layer, victim);
    if (layer->cached == layer->quota) {
        drop(c, layer, id);
        return;
    }
    layer->slots[id]->cached = true;
    layer->cached++;
    c->in_flight--;
    ATOMIC_ADD(&c->counters->cached_experts, 1);
}

void experts_release(expert_cache *c, int count) {
    layer_cache *layer = &c->layers[c->layer];
    for (; count--; c->used++)
        if (!is_cached(layer, c->ids[c->used])) keep_or_drop(c, layer, c->ids[c->used]);
    read_ahead(c);
}

/* ---- Plans ---- */

void experts_reset(expert_cache *c) {
    layer_cache *layer = &c->layers[c->layer];
    for (int id = 0; id < layer->experts && c->in_flight; id++) {
        const expert_slot *slot = layer->slots[id];
        if (!slot || slot->cached) continue;
        for (int i = 0; i < slot->read_count; i++) reader_settle(c->source, &slot->reads[i]);
        drop(c, layer, id);
    }
    c->predicted_count = 0;
}

static void set_quota(expert_cache *c, layer_cache *layer, int quota) {
    layer->quota = quota;
    while (layer->cached > quota) drop(c, layer, least_recently_used(layer, INT64_MAX));
}

void experts_set_plan(expert_cache *c, const k3_plan *plan) {
    experts_reset(c);
    c->max_in_flight = plan->experts_in_flight;
    for (int i = 0; i < c->model->shape.layers; i++)
        set_quota(c, &c->layers[i], plan->cached_experts[i]);
    free_spares(c, c->max_in_flight);
}

expert_cache *experts_new(const k3_model *model, reader *source, k3_counters *counters) {
    expert_cache *c = calloc(1, sizeof *c);
    if (!c) return NULL;
    *c = (expert_cache){.model = model, .source = source, .counters = counters};
    if (!(c->layers = calloc((size_t)model->shape.layers, sizeof *c->layers))) {
        free(c);
        return NULL;
    }
    int max_experts = 1;
    for (int i = 0; i < model->shape.layers; i++) {
        int experts = model->layers[i].moe.router.rows;
        if (experts && !(c->layers[i].slots = calloc((size_t)experts, sizeof(expert_slot *)))) {
            experts_free(c);
            return NULL;
        }
        c->layers[i].experts = experts;
        c->layers[i].hit_rate = 0.5f;
        max_experts = MAX(max_experts, experts);
    }
    if ((c->predicted = calloc((size_t)max_experts, sizeof *c->predicted))) return c;
    experts_free(c);
    return NULL;
}

void experts_free(expert_cache *c) {
    if (!c) return;
    experts_reset(c);
    for (int i = 0; i < c->model->shape.layers; i++) {
        set_quota(c, &c->layers[i], 0);
        free(c->layers[i].slots);
    }
    free_spares(c, 0);
    free(c->predicted);
    free(c->layers);
    free(c);
}
