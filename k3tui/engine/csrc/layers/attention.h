/* Softmax attention over a cache, for heads in groups that share their keys and values. */
#ifndef K3_ATTENTION_H
#define K3_ATTENTION_H

#include "layers/sweep.h"

typedef struct {
    int groups, heads; /* heads in each group */
    int key_width, value_width;
    /* A position's row of the cache holds each group's key from its start, and each group's value
     * from `first_value` on. The two may overlap. */
    int cache_width, first_value;
    float factor;       /* of the scores */
    bool ahead;         /* a position sees all of its run, and not only its past */
    int window;         /* the positions that one sees, with its own; 0 for all */
    const float *sinks; /* NULL, or for each head: a score that brings no value */
} attention;

/* A row of q is each head's query, key_width apart. What the head gathers takes its place. The
 * caches are the runs' memory for this layer, and already hold these positions. */
void attend(sweep *s, attention form, rows q);
void attend_measure(arena *a, attention form, batch_shape size);

/* The rows that one position attends to: `seen` of them, after those that it has left behind. */
typedef struct {
    rows cache;
    int seen, skipped;
} view;

view view_of(const sweep *s, attention form, int position);

/* As `attend`, for `size.positions` rows of q, whose views see no more than `size.context`. */
void attend_to_views(sweep *s, attention form, batch_shape size, const view *views, rows q);

#endif
