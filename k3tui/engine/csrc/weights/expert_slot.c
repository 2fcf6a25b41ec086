#include "weights/expert_slot.h"

#include "system/system.h"

#include <stdlib.h>
#include <string.h>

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

void slot_read(expert_slot *slot, reader *source, const k3_moe *w, int id, read_purpose purpose) {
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
    for (int i = 0; i < slot->read_count; i++) reader_submit(source, &slot->reads[i]);
}

void slot_cancel(expert_slot *slot, reader *source) {
    for (int i = 0; i < slot->read_count; i++) reader_cancel(source, &slot->reads[i]);
}

void slot_resume(expert_slot *slot, reader *source, read_purpose purpose) {
    for (int i = 0; i < slot->read_count; i++) reader_resume(source, &slot->reads[i], purpose);
}

void slot_settle(const expert_slot *slot, reader *source) {
    for (int i = 0; i < slot->read_count; i++) reader_settle(source, &slot->reads[i]);
}

static int reads_in_state(const expert_slot *slot, int state) {
    int count = 0;
    for (int i = 0; i < slot->read_count; i++) count += ATOMIC_GET(&slot->reads[i].state) == state;
    return count;
}

bool slot_is_busy(const expert_slot *slot) { return reads_in_state(slot, READ_ASKED) > 0; }

bool slot_is_read(const expert_slot *slot) {
    return reads_in_state(slot, READ_DONE) == slot->read_count;
}

static k3_result damage(k3_status status, k3_span span) {
    return (k3_result){status, span.file, span.offset, ""};
}

k3_result slot_inspect(const expert_slot *slot, const k3_model *model, const k3_moe *w, int id) {
    const k3_span *spans = spans_of(w, id);
    for (int i = 0; i < K3_EXPERT_BIASES; i++) { /* a bias may be all zeros */
        if (!spans[i].bytes) continue;
        if (is_missing(model, spans[i], slot->data[i])) return damage(K3_ONLY_ZEROS, spans[i]);
        const bool exponents = w->format == K3_MXFP4 && i >= K3_EXPERT_SCALES;
        if (exponents && memchr(slot->data[i], 255, (size_t)spans[i].bytes))
            return damage(K3_NAN_SCALE, spans[i]);
    }
    return (k3_result){.status = K3_OK};
}
