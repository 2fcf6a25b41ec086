#include "weights/reader.h"

#include "system/system.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* What looks like one drive may be a RAID set or a network volume, which only a deep queue
     * keeps busy. probes.py measures a drive with as many. */
    THREADS_PER_DRIVE = 32,
    PREFETCH_BYTES = 4
        << 20, /* running on a drive: few, since a needed read must wait behind them */
    PIECE_BYTES = 2 << 20,
    LOOK_AHEAD = 32,         /* requests of a queue, among which a mirror may find work */
    SPEED_WINDOW = 64 << 20, /* bytes over which a drive's speed is averaged */
    FORGET_SPEED_SECONDS = 5 /* after which a drive that was left idle is tried again */
};

typedef struct {
    request *first, *last;
} queue;

typedef struct drive drive;

typedef struct worker {
    drive *home;
    pthread_t thread;
    pthread_cond_t given;
    request *request; /* NULL while it is idle */
    k3_span piece;
    struct worker *next_idle;
} worker;

struct drive {
    reader *owner;
    queue queues[PURPOSES]; /* for the originals that are on it */
    worker workers[THREADS_PER_DRIVE], *idle;
    int started, running;
    int64_t running_bytes;

    k3_drive_counters counters;
    int64_t counted_until;          /* the time up to which its reading_ns is right */
    double recent_bytes, recent_ns; /* their ratio is its speed */
};

typedef struct {
    direct_file direct;
    bool lost; /* a copy that is read no more */
} file;

struct reader {
    const k3_model *model;
    k3_counters *counters;
    file *files;
    int opened;
    drive *drives;
    int *places; /* [original][drive]: the file that holds it there, or -1 */

    pthread_mutex_t lock;
    pthread_cond_t ended;
    int running;
    int64_t counted_until;
    bool closing;
};

bool is_missing(const k3_model *model, k3_span span, const uint8_t *data) {
    const k3_range allowed = model->files[span.file].zeros;
    if (allowed.start <= span.offset && span.offset + span.bytes <= allowed.end) return false;
    return data[0] == 0 && memcmp(data, data + 1, (size_t)span.bytes - 1) == 0;
}

/* ---- Choosing a drive ---- */

static int *place(const reader *r, int64_t original, int drive) {
    return &r->places[original * r->model->drive_count + drive];
}

static bool holds(const k3_file *copy, k3_span span) {
    int low = 0, high = copy->range_count; /* finds the first range that starts after the span */
    while (low < high) {
        int middle = (low + high) / 2;
        if (copy->ranges[middle].start <= span.offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 && span.offset + span.bytes <= copy->ranges[low - 1].end;
}

static uint64_t drive_mask_of(const reader *r, k3_span span) {
    uint64_t drive_mask = 0;
    for (int d = 0; d < r->model->drive_count; d++) {
        int index = *place(r, span.file, d);
        if (index == span.file || (index >= 0 && holds(&r->model->files[index], span)))
            drive_mask |= (uint64_t)1 << d;
    }
    return drive_mask;
}

/* An idle drive of unknown speed takes no time, so that it is tried. */
static double time_to_finish(drive *d, int64_t bytes, int64_t now) {
    if (!d->running && (now - d->counted_until) / 1e9 > FORGET_SPEED_SECONDS)
        d->recent_bytes = d->recent_ns = 0;
    if (!d->recent_bytes) return (double)d->running_bytes;
    return (double)(d->running_bytes + bytes) * d->recent_ns / d->recent_bytes;
}

static drive *soonest(reader *r, const request *q, int64_t bytes, int64_t now) {
    drive *best = NULL;
    for (int i = 0; i < r->model->drive_count; i++) {
        drive *d = &r->drives[i];
        if (!(q->drive_mask >> i & 1) || r->files[*place(r, q->span.file, i)].lost) continue;
        if (!best || time_to_finish(d, bytes, now) < time_to_finish(best, bytes, now)) best = d;
    }
    return best;
}

/* ---- Queues. All of this is under the lock. ---- */

static queue *queue_of(reader *r, const request *q) {
    return &r->drives[r->model->files[q->span.file].drive].queues[q->purpose];
}

static void dequeue(reader *r, request *q) {
    queue *from = queue_of(r, q);
    request *before = NULL;
    for (request *at = from->first; at != q; at = at->next) before = at;
    *(before ? &before->next : &from->first) = q->next;
    if (from->last == q) from->last = before;
    q->queued = false;
}

static void count_running(reader *r, drive *d, int change, int64_t bytes, int64_t now) {
    if (r->running) ATOMIC_ADD(&r->counters->reading_ns, now - r->counted_until);
    if (d->running) {
        d->counters.reading_ns += now - d->counted_until;
        d->recent_ns += (double)(now - d->counted_until);
    }
    r->counted_until = d->counted_until = now;
    r->running += change;
    d->running += change;
    d->running_bytes += change * bytes;
}

/* Every piece but the first starts on an aligned bound, so no two write the same memory. */
static k3_span next_piece(const request *q) {
    k3_span piece = {q->span.file, q->span.offset + q->taken, q->span.bytes - q->taken};
    if (piece.bytes > PIECE_BYTES + PIECE_BYTES / 4)
        piece.bytes = PIECE_BYTES - piece.offset % K3_READ_ALIGNMENT;
    return piece;
}

/* False if the best drive for the request's next piece has enough to do. */
static bool start_piece(reader *r, request *q, int64_t now) {
    k3_span piece = next_piece(q);
    drive *d = soonest(r, q, piece.bytes, now);
    if (!d->idle || (q->purpose == FOR_PREFETCH && d->running_bytes >= PREFETCH_BYTES))
        return false;
    worker *w = d->idle;
    d->idle = w->next_idle;
    w->request = q;
    w->piece = piece;
    q->running++;
    q->taken += piece.bytes;
    if (q->taken == q->span.bytes) dequeue(r, q);
    count_running(r, d, 1, piece.bytes, now);
    pthread_cond_signal(&w->given);
    return true;
}

static void dispatch(reader *r) {
    const int64_t now = clock_ns();
    for (int purpose = 0; purpose < PURPOSES && !r->closing; purpose++)
        for (drive *d = r->drives; d < r->drives + r->model->drive_count; d++) {
            request *q = d->queues[purpose].first;
            for (int passed = 0; q && passed < LOOK_AHEAD; q = q->next) {
                while (q->queued && start_piece(r, q, now)) continue;
                passed += q->queued;
            }
        }
}

static void enqueue(reader *r, request *q) {
    queue *to = queue_of(r, q);
    ATOMIC_SET(&q->state, READ_ASKED);
    q->queued = true;
    q->next = NULL;
    *(to->first ? &to->last->next : &to->first) = q;
    to->last = q;
    dispatch(r);
}

/* Gives a request its final state, if it has no piece queued or running. */
static void conclude(reader *r, request *q) {
    if (q->queued || q->running) return;
    const bool whole = q->taken == q->span.bytes, checked = q->purpose == FOR_TILE && whole;
    if (checked && !q->failure.status && is_missing(r->model, q->span, request_data(q)))
        q->failure = (k3_result){K3_ONLY_ZEROS, q->span.file, q->span.offset, ""};
    ATOMIC_SET(&q->state, !whole ? READ_IDLE : q->failure.status ? READ_FAILED : READ_DONE);
    pthread_cond_broadcast(&r->ended);
}

static void cancel(reader *r, request *q) {
    dequeue(r, q);
    conclude(r, q);
}

/* ---- Workers ---- */

/* A write changes a file's stamp before its bytes, so the stamp is checked after the read. */
static k3_result read_unchanged(reader *r, int64_t index, k3_span piece, uint8_t *buffer) {
    direct_file *from = &r->files[index].direct;
    k3_result result = direct_read(from, piece, buffer);
    if (result.status == K3_OK && !file_has_stamp(from->file, &r->model->files[index].stamp))
        result = (k3_result){K3_FILE_CHANGED, piece.file, piece.offset, "it has changed"};
    return result;
}

static void count_piece(reader *r, drive *d, read_purpose purpose, int64_t bytes) {
    const bool expert = purpose == FOR_EXPERT || purpose == FOR_PREFETCH;
    const double kept = 1 - (double)bytes / SPEED_WINDOW;
    ATOMIC_ADD(expert ? &r->counters->expert_bytes : &r->counters->trunk_bytes, bytes);
    d->counters.bytes += bytes;
    d->recent_bytes = (d->recent_bytes + (double)bytes) * kept;
    d->recent_ns *= kept;
}

/* Lets go of the lock while it reads. What a copy fails to give comes from the original. */
static void read_piece(reader *r, const worker *w) {
    request *q = w->request;
    drive *d = w->home;
    const k3_span piece = w->piece;
    const int index = *place(r, piece.file, (int)(d - r->drives));
    const int64_t blocks = piece.offset / K3_READ_ALIGNMENT - q->span.offset / K3_READ_ALIGNMENT;
    uint8_t *buffer = q->buffer + blocks * K3_READ_ALIGNMENT;

    pthread_mutex_unlock(&r->lock);
    k3_result result = read_unchanged(r, index, piece, buffer);
    const bool copy_failed = index != piece.file && result.status != K3_OK;
    if (copy_failed) result = read_unchanged(r, piece.file, piece, buffer);
    pthread_mutex_lock(&r->lock);

    if (copy_failed) r->files[index].lost = d->counters.lost = true;
    count_running(r, d, -1, piece.bytes, clock_ns());
    if (result.status == K3_OK)
        count_piece(r, d, q->purpose, piece.bytes);
    else
        q->failure = result;
    q->running--;
    conclude(r, q);
}

/* The latest to finish is the first to be given more, so mostly no other thread is woken. */
static void mark_idle(worker *w) {
    w->request = NULL;
    w->next_idle = w->home->idle;
    w->home->idle = w;
}

static void *serve(void *argument) {
    worker *w = argument;
    reader *r = w->home->owner;
    pthread_mutex_lock(&r->lock);
    while (!r->closing) {
        if (w->request) {
            read_piece(r, w);
            mark_idle(w);
            dispatch(r);
        } else {
            pthread_cond_wait(&w->given, &r->lock);
        }
    }
    pthread_mutex_unlock(&r->lock);
    return NULL;
}

/* ---- Requests ---- */

void reader_submit(reader *r, request *q) {
    pthread_mutex_lock(&r->lock);
    q->taken = 0;
    q->failure.status = K3_OK;
    q->drive_mask = drive_mask_of(r, q->span);
    enqueue(r, q);
    pthread_mutex_unlock(&r->lock);
}

void reader_cancel(reader *r, request *q) {
    pthread_mutex_lock(&r->lock);
    if (q->queued) cancel(r, q);
    pthread_mutex_unlock(&r->lock);
}

void reader_resume(reader *r, request *q, read_purpose purpose) {
    pthread_mutex_lock(&r->lock);
    if (!q->queued && q->taken < q->span.bytes) {
        q->purpose = purpose;
        enqueue(r, q);
    }
    pthread_mutex_unlock(&r->lock);
}

bool reader_wait(reader *r, const request *q, const int *halt) {
    pthread_mutex_lock(&r->lock);
    while (ATOMIC_GET(&q->state) < READ_DONE && !ATOMIC_GET(halt))
        pthread_cond_wait(&r->ended, &r->lock);
    pthread_mutex_unlock(&r->lock);
    return ATOMIC_GET(&q->state) == READ_DONE;
}

void reader_wake(reader *r) {
    pthread_mutex_lock(&r->lock);
    pthread_cond_broadcast(&r->ended);
    pthread_mutex_unlock(&r->lock);
}

void reader_settle(reader *r, const request *q) {
    pthread_mutex_lock(&r->lock);
    while (q->queued || q->running) pthread_cond_wait(&r->ended, &r->lock);
    pthread_mutex_unlock(&r->lock);
}

void reader_cancel_all(reader *r) {
    pthread_mutex_lock(&r->lock);
    for (drive *d = r->drives; d < r->drives + r->model->drive_count; d++)
        for (queue *from = d->queues; from < d->queues + PURPOSES; from++)
            while (from->first) cancel(r, from->first);
    pthread_mutex_unlock(&r->lock);
}

void reader_drain(reader *r) {
    reader_cancel_all(r);
    pthread_mutex_lock(&r->lock);
    while (r->running) pthread_cond_wait(&r->ended, &r->lock);
    pthread_mutex_unlock(&r->lock);
}

k3_drive_counters reader_count(reader *r, int index) {
    drive *d = &r->drives[index];
    pthread_mutex_lock(&r->lock);
    k3_drive_counters counted = d->counters;
    if (d->running) counted.reading_ns += clock_ns() - d->counted_until;
    pthread_mutex_unlock(&r->lock);
    return counted;
}

/* ---- Opening and closing ---- */

static bool start_drive(reader *r, drive *d) {
    d->owner = r;
    for (; d->started < THREADS_PER_DRIVE; d->started++) {
        worker *w = &d->workers[d->started];
        w->home = d;
        pthread_cond_init(&w->given, NULL);
        mark_idle(w);
        if (!thread_start(&w->thread, serve, w)) return false;
    }
    return true;
}

static k3_result open_files(reader *r) {
    while (r->opened < r->model->file_count) {
        const int index = r->opened++;
        const k3_file *f = &r->model->files[index];
        if (direct_open(&r->files[index].direct, f->path, r->counters))
            *place(r, f->original, f->drive) = index;
        else if (f->original == index)
            return system_failure(index, 0);
        else
            r->drives[f->drive].counters.lost = true;
    }
    return (k3_result){.status = K3_OK};
}

k3_result reader_open(const k3_model *model, k3_counters *counters, reader **opened) {
    const k3_result no_memory = {.status = K3_NO_MEMORY};
    const size_t files = (size_t)model->file_count, drives = (size_t)model->drive_count;
    reader *r = *opened = calloc(1, sizeof *r);
    if (!r) return no_memory;
    pthread_mutex_init(&r->lock, NULL);
    pthread_cond_init(&r->ended, NULL);
    r->model = model;
    r->counters = counters;
    r->files = calloc(files, sizeof *r->files);
    r->drives = calloc(drives, sizeof *r->drives);
    r->places = malloc(files * drives * sizeof *r->places);
    if (!r->files || !r->drives || !r->places) return no_memory;
    for (size_t i = 0; i < files * drives; i++) r->places[i] = -1;
    for (size_t i = 0; i < drives; i++)
        if (!start_drive(r, &r->drives[i])) return no_memory;
    return open_files(r);
}

void reader_close(reader *r) {
    if (!r) return;
    pthread_mutex_lock(&r->lock);
    r->closing = true;
    pthread_mutex_unlock(&r->lock);
    for (int i = 0; r->drives && i < r->model->drive_count; i++)
        for (worker *w = r->drives[i].workers; r->drives[i].started--; w++) {
            pthread_cond_signal(&w->given);
            pthread_join(w->thread, NULL);
            pthread_cond_destroy(&w->given);
        }
    for (int i = 0; i < r->opened; i++) direct_close(&r->files[i].direct);
    pthread_cond_destroy(&r->ended);
    pthread_mutex_destroy(&r->lock);
    free(r->places);
    free(r->drives);
    free(r->files);
    free(r);
}
