/* Routed experts on their way from disk, and a least-recently-used cache of them for each layer.
 * (One cache for all layers would never hit until it held a whole token's experts.) */
#ifndef K3_EXPERTS_H
#define K3_EXPERTS_H

#include "weights/reader.h"

typedef struct expert_cache expert_cache;

/* One expert in memory, once all its reads are done. Tensors that adjoin on disk share a read. */
typedef struct expert_slot {
    const uint8_t *data[K3_MAX_EXPERT_SPANS]; /* NULL for a span that it lacks */
    request reads[K3_MAX_EXPERT_SPANS];
    int read_count;

    uint8_t *pages;
    int64_t last_used;
    bool cached;
    struct expert_slot *next_spare;
} expert_slot;

expert_cache *experts_new(const k3_model *model, reader *source, k3_counters *counters);
void experts_free(expert_cache *c);

/* These two need a drained reader. The first forgets the experts that were on their way. */
void experts_reset(expert_cache *c);
void experts_set_plan(expert_cache *c, const k3_plan *plan);

/* Whether prefetching a layer's experts would be of use now. */
bool experts_want_prefetch(expert_cache *c, int layer);

/* Reads the first few of these while the disk is idle, if the layer's prefetches have been paying.
 * It replaces any earlier prefetch. */
void experts_prefetch(expert_cache *c, int layer, const int *ids, int count);

/* Starts reading the experts that a layer will use, in the order given. `ids` must last until the
 * final experts_release. */
void experts_begin(expert_cache *c, int layer, const int *ids, int count);

/* Number n of the layer's unreleased experts; or NULL if there is no memory for it. */
const expert_slot *experts_ahead(expert_cache *c, int n);

/* Whether expert n is in memory, and can be held with those before it without idling the disk. */
bool experts_may_join(expert_cache *c, int n);

/* Looks for damage in expert n, once its reads are done. */
k3_result experts_inspect(expert_cache *c, int n);

void experts_release(expert_cache *c, int count);

#endif
