/* Which experts the positions choose, and prefetch of those that they are likely to. */
#ifndef K3_ROUTER_H
#define K3_ROUTER_H

#include "layers/sweep.h"

typedef struct {
    sweep *s;
    const k3_moe *w;
    rows shares; /* [position][expert]: first the router's logits, then each choice's weight */
    bool *chose; /* [position][expert] */
    int *ranked; /* [position][chosen]: the best first */
    int *users;  /* for each expert, how many positions chose it */
    int *experts, count; /* those that any position chose */
} routing;

routing routing_carve(arena *a, const k3_moe *w, batch_shape size);

/* Lists the experts in ascending id, and starts reading them. */
void route(sweep *s, routing *r, rows x);

static inline bool has_chosen(const routing *r, int position, int expert) {
    return r->chose[(size_t)position * r->w->router.rows + expert];
}

/* Starts reading the experts that the next router is likely to choose, by trying it on the
 * residuals so far, with so many blocks. At the EARLY stage, this layer's router has already
 * chosen. It overwrites x, and changes no result. */
void prefetch_experts(sweep *s, prefetch_stage stage, int blocks, rows x);
void prefetch_measure(arena *a, const k3_layer *layers, batch_shape size);

#endif
