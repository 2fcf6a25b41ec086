/* The memory of one routed expert, and the reads that fill it. */
#ifndef K3_EXPERT_SLOT_H
#define K3_EXPERT_SLOT_H

#include "weights/reader.h"

typedef struct expert_slot {
    const uint8_t *data[K3_MAX_EXPERT_SPANS]; /* NULL for a span that the expert lacks */
    request reads[K3_MAX_EXPERT_SPANS];       /* spans that adjoin on disk share one */
    int read_count;
    uint8_t *pages;
    struct expert_slot *next_spare;
} expert_slot;

/* Starts reading an expert into a slot that is not busy. */
void slot_read(expert_slot *slot, reader *source, const k3_moe *w, int id, read_purpose purpose);

/* Takes its reads out of their queues, and puts what is left of them back. */
void slot_cancel(expert_slot *slot, reader *source);
void slot_resume(expert_slot *slot, reader *source, read_purpose purpose);

/* Sleeps until it is not busy. */
void slot_settle(const expert_slot *slot, reader *source);

/* Whether some read is queued or running. */
bool slot_is_busy(const expert_slot *slot);
bool slot_is_read(const expert_slot *slot);

/* Looks for damage in an expert that has been read. */
k3_result slot_inspect(const expert_slot *slot, const k3_model *model, const k3_moe *w, int id);

#endif
