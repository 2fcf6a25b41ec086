/* Threads that read spans of files: a set for each drive, so that all the drives work at once.
 *
 * A request is read in pieces. Each stays in a queue until a drive is ready for it, and then goes
 * to the one that will finish it soonest, of those that have a copy. */
#ifndef K3_READER_H
#define K3_READER_H

#include "weights/direct.h"

typedef struct reader reader;

typedef enum { READ_IDLE, READ_ASKED, READ_DONE, READ_FAILED } read_state;

/* The most urgent first. Compute is waiting for rows of the embedding and for experts; tiles are
 * read ahead of it; and prefetched experts get only a drive that would be idle. */
typedef enum { FOR_EMBEDDING, FOR_EXPERT, FOR_TILE, FOR_PREFETCH, PURPOSES } read_purpose;

/* Belongs to the caller, who must not move or free it while its state is READ_ASKED. */
typedef struct request {
    k3_span span;
    read_purpose purpose;
    uint8_t *buffer; /* aligned, with room for aligned_size(span) */
    int state;       /* an atomic read_state */
    k3_result failure;

    /* The reader's own. */
    int64_t taken;       /* bytes of the span that drives have been given */
    int running;         /* pieces */
    uint64_t drive_mask; /* a bit for each drive that has the span */
    bool queued;
    struct request *next;
} request;

static inline const uint8_t *request_data(const request *r) {
    return r->buffer + r->span.offset % K3_READ_ALIGNMENT;
}

/* Whether a span's data is all zeros where its file allows none, as in an unfinished download. */
bool is_missing(const k3_model *model, k3_span span, const uint8_t *data);

k3_result reader_open(const k3_model *model, k3_counters *counters, reader **opened);
void reader_close(reader *r);

void reader_submit(reader *r, request *q);

/* Takes a prefetch out of its queue. It becomes idle once its running pieces end. */
void reader_cancel(reader *r, request *q);

/* Queues what is left of a request, if it was cancelled. */
void reader_resume(reader *r, request *q, read_purpose purpose);

/* Sleeps until the request ends or the atomic `*halt` is set; true if it is done. Whoever sets
 * `*halt` calls reader_wake. */
bool reader_wait(reader *r, const request *q, const int *halt);
void reader_wake(reader *r);

/* Sleeps until no piece of a request is queued or running. */
void reader_settle(reader *r, const request *q);

/* Cancels every request. */
void reader_cancel_all(reader *r);

/* Cancels every request, then waits until no piece is running. */
void reader_drain(reader *r);

/* Any thread. Reads one drive's counters. */
k3_drive_counters reader_count(reader *r, int drive);

#endif
