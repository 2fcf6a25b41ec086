/* Which routed experts are in memory. All layers share one pool of slots, and a new expert takes
 * the slot of the one that has been chosen least of late.
 *
 * Evicting by last use would never hit until the pool held a whole token's experts, and any long
 * prompt would flush it. Here an expert that is seldom chosen gives way to the next such one. */
#ifndef K3_EXPERT_CACHE_H
#define K3_EXPERT_CACHE_H

#include "weights/expert_slot.h"

typedef enum {
    UNCLAIMED,
    WANTED, /* chosen or predicted: evicted only if a sweep cannot go on otherwise */
    IN_USE  /* never evicted */
} claim;

typedef struct {
    expert_slot *slot; /* NULL if it is only on disk */
    float recent;      /* the share of the last few tokens that chose it */
    uint8_t claim;
    bool cached; /* it is whole and sound, and no longer on its way */
} cache_entry;

typedef struct {
    const k3_model *model;
    reader *source;
    k3_counters *counters;

    int *first;            /* for each layer, and one more: the index of its expert 0 */
    cache_entry *entries;  /* by index */
    float *usage;          /* by index: the share of tokens that chose it, over a long time */
    int *held, held_count; /* the indices that have a slot */
    expert_slot *spares;
    int slots, max_slots;
    int cached, quota; /* a quota of 0 keeps nothing, and any other lends it the idle slots too */
} expert_cache;

/* False if there is no memory. Free it in any case. */
bool cache_init(expert_cache *c, const k3_model *model, reader *source, k3_counters *counters);
void cache_free(expert_cache *c);

/* Evicts the least chosen until the pool fits the plan. No expert may be claimed. */
void cache_resize(expert_cache *c, const k3_plan *plan);

/* Takes note of how many of so many positions chose each of a layer's experts. */
void cache_count(expert_cache *c, int layer, const int *users, int positions);

/* Gives an expert a slot to be read into. False if none is free and none can be taken at once. If
 * `urgent` it takes a wanted or busy one, and then false means that there is no memory. */
bool cache_admit(expert_cache *c, int index, bool urgent);

/* Marks an expert that has been read as cached, or forgets it if the plan keeps none. */
void cache_keep(expert_cache *c, int index);

/* Cancels an expert's reads, and takes its slot back. */
void cache_forget(expert_cache *c, int index);

/* The most used expert that has no slot, if it was ever chosen and the quota has room; or -1. */
int cache_best_absent(const expert_cache *c);

#endif
