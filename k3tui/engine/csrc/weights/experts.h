/* Brings each layer the routed experts that it has chosen, and prefetches those of the next. */
#ifndef K3_EXPERTS_H
#define K3_EXPERTS_H

#include "weights/expert_slot.h"

typedef struct expert_loader expert_loader;

expert_loader *experts_new(const k3_model *model, reader *source, k3_counters *counters);
void experts_free(expert_loader *l);

/* Both forget the experts that were on their way. */
void experts_reset(expert_loader *l);
void experts_set_plan(expert_loader *l, const k3_plan *plan);

/* As k3_expert_usage. */
float *experts_usage(expert_loader *l);

/* Fills about so many bytes of free cache with the most used experts. False if it read none. */
bool experts_preload(expert_loader *l, int64_t bytes);

/* ---- Prefetch ---- */

/* A layer's experts are predicted while those of the layer before are computed, and again, better,
 * from the hidden state that those leave. */
typedef enum { EARLY, LATE, STAGES } prefetch_stage;

/* Whether predicting a layer's experts would be of use now. */
bool experts_want_prefetch(expert_loader *l, int layer, prefetch_stage stage);

/* Reads the first few of these while the disk is idle, if such predictions have been paying. It
 * replaces any earlier prediction. */
void experts_prefetch(expert_loader *l, int layer, prefetch_stage stage, const int *ids, int count);

/* ---- The layer in hand. Its experts are known by their place n in `ids`. ---- */

/* Starts reading the experts that `positions` have chosen, in the order given. `users` says how
 * many chose each expert of the layer. `ids` must last until all have been released. */
void experts_begin(expert_loader *l, int layer, const int *ids, int count, const int *users,
                   int positions);

/* The first of the unreleased experts, to be awaited; or NULL if there is no memory for it. */
const expert_slot *experts_need(expert_loader *l, int n);

/* An unreleased expert, if it is in memory and can be held with the others that have been taken
 * without idling the disk; or else NULL. */
const expert_slot *experts_take(expert_loader *l, int n);

/* Looks for damage in an expert that has been taken. */
k3_result experts_inspect(expert_loader *l, int n);

void experts_release(expert_loader *l, int n);

#endif
