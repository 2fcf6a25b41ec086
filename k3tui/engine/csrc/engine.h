/* What an engine is made of. Only the engine's own files see this. */
#ifndef K3_ENGINE_H
#define K3_ENGINE_H

#include "k3.h"
#include "kernels/kernels.h"
#include "system/pool.h"
#include "weights/experts.h"
#include "weights/stream.h"

/* The bits of k3_engine.halt. */
enum { HALT_STOP = 1, HALT_FAILURE = 2 };

struct k3_engine {
    const k3_model *model;
    const kernel_set *kernels;
    int threads;
    thread_pool *pool;
    reader *source;
    tile_stream *tiles;
    expert_loader *experts;
    bool *checked; /* for each tile: whether it has matched its CRC */

    bool drafting;    /* a pass of the draft model is expected after each sweep */
    bool needs_reset; /* the last pass left a step unfinished, perhaps with reads running */
    int halt, pause;  /* atomic */

    char apart[128];      /* every task reads the fields above, so they share no line with these */
    k3_counters counters; /* atomic, field by field */
};

/* Forgets the reads of a step that was left unfinished, if one was. */
void recover(k3_engine *e);

/* Where the tiles of the trunk and the head end. */
static inline int head_end(const k3_model *model) {
    return model->draft_model ? model->draft_model->fc.first_tile : model->tile_count;
}

#endif
