#include "weights/stream.h"

#include "system/system.h"

#include <stdlib.h>

typedef struct {
    request read;
    bool pinned, in_window, released;
    int users_done;    /* atomic */
    size_t ring_bytes; /* its room in the ring, with any gap skipped to reach it */
} tile;

/* The place of one layer's pinned tiles, the head's or the draft model's. */
typedef struct {
    int first_tile, tiles, pinned_tiles;
    uint8_t *pages;
    size_t bytes;
} layer_tiles;

struct tile_stream {
    reader *source;
    tile *tiles;
    layer_tiles *layers;
    int tile_count, layer_count;

    /* The window is the tiles of `order` from `oldest` up to `next`. Each has been asked for or is
     * already pinned. It holds no tile twice, so a tile needs only one request. */
    pthread_mutex_t lock;
    int *order;
    int oldest, next, end;

    uint8_t *ring;
    size_t ring_bytes, ring_used, ring_next;
};

/* ---- The window ---- */

static bool take_ring_room(tile_stream *s, tile *t) {
    if (s->ring_used == 0) s->ring_next = 0;
    size_t room = aligned_size(t->read.span);
    bool wraps = s->ring_next + room > s->ring_bytes;
    t->ring_bytes = room + (wraps ? s->ring_bytes - s->ring_next : 0);
    if (s->ring_used + t->ring_bytes > s->ring_bytes) return false;
    if (wraps) s->ring_next = 0;
    t->read.buffer = s->ring + s->ring_next;
    s->ring_next += room;
    s->ring_used += t->ring_bytes;
    return true;
}

static void read_ahead(tile_stream *s) {
    for (; s->next < s->end; s->next++) {
        tile *t = &s->tiles[s->order[s->next]];
        if (t->in_window || (!t->pinned && !take_ring_room(s, t))) return;
        t->in_window = true;
        if (ATOMIC_GET(&t->read.state) == READ_IDLE) reader_submit(s->source, &t->read);
    }
}

static void retire(tile *t) {
    if (!t->pinned || ATOMIC_GET(&t->read.state) != READ_DONE)
        ATOMIC_SET(&t->read.state, READ_IDLE);
    ATOMIC_SET(&t->users_done, 0);
    t->in_window = t->released = false;
}

void stream_reset(tile_stream *s) {
    reader_drain(s->source);
    for (int i = 0; i < s->tile_count; i++) retire(&s->tiles[i]);
    s->next = s->oldest;
    s->ring_used = 0;
}

/* What has been read ahead is kept if the new order begins with it. */
void stream_begin(tile_stream *s, const tile_range *ranges, int range_count) {
    const int ahead = s->next - s->oldest;
    int kept = 0;
    s->end = 0;
    for (const tile_range *range = ranges; range < ranges + range_count; range++) {
        for (int index = range->first; index < range->end; index++) {
            kept += s->end < ahead && s->order[s->oldest + s->end] == index;
            s->order[s->end++] = index;
        }
    }
    s->oldest = 0;
    s->next = ahead;
    if (kept < ahead) stream_reset(s);
    read_ahead(s);
}

/* Threads take tiles in order but finish them in any, so this one may still be waiting for room
 * that an earlier one holds. Its request is then idle, and awaiting it covers that wait too. */
const request *stream_tile(tile_stream *s, int index) { return &s->tiles[index].read; }

bool stream_is_filled(const tile_stream *s, int index) {
    const tile *t = &s->tiles[index];
    return ATOMIC_GET(&t->pinned) && ATOMIC_GET(&t->read.state) == READ_DONE;
}

void stream_release(tile_stream *s, int index, int users) {
    if (ATOMIC_ADD(&s->tiles[index].users_done, 1) < users) return;
    pthread_mutex_lock(&s->lock);
    s->tiles[index].released = true;
    for (; s->oldest < s->next && s->tiles[s->order[s->oldest]].released; s->oldest++) {
        tile *t = &s->tiles[s->order[s->oldest]];
        if (!t->pinned) s->ring_used -= t->ring_bytes;
        retire(t);
    }
    read_ahead(s);
    pthread_mutex_unlock(&s->lock);
}

/* ---- Pinning ---- */

static bool make_room(const tile_stream *s, layer_tiles *h, int count) {
    size_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += aligned_size(s->tiles[h->first_tile + i].read.span);
    if (!h->pages) h->pages = pages_reserve(h->bytes);
    return h->pages && pages_commit(h->pages, bytes);
}

static bool pin(tile_stream *s, layer_tiles *h, int count) {
    if (count && !make_room(s, h, MIN(count, h->tiles))) return false;
    size_t kept = 0;
    for (int i = 0; i < h->tiles; i++) {
        tile *t = &s->tiles[h->first_tile + i];
        ATOMIC_SET(&t->pinned, i < count);
        retire(t);
        if (t->pinned) {
            t->read.buffer = h->pages + kept;
            kept += aligned_size(t->read.span);
        }
    }
    if (count == 0) {
        pages_free(h->pages, h->bytes);
        h->pages = NULL;
    } else if (count < h->pinned_tiles) {
        pages_trim(h->pages, kept, h->bytes);
    }
    h->pinned_tiles = count;
    return true;
}

bool stream_set_plan(tile_stream *s, const k3_plan *plan) {
    stream_reset(s);
    if (s->ring_bytes != (size_t)plan->ring_bytes) {
        pages_free(s->ring, s->ring_bytes);
        s->ring = plan->ring_bytes ? pages_new((size_t)plan->ring_bytes) : NULL;
        s->ring_bytes = s->ring ? (size_t)plan->ring_bytes : 0;
    }
    bool whole = s->ring_bytes == (size_t)plan->ring_bytes;
    for (int i = 0; i < s->layer_count; i++) whole &= pin(s, &s->layers[i], plan->pinned_tiles[i]);
    return whole;
}

/* A tile that cannot be read is left empty, for a sweep to try again and report. */
bool stream_preload(tile_stream *s, int64_t bytes) {
    int end = 0, filled = 0;
    for (; end < s->tile_count && bytes > 0; end++) {
        tile *t = &s->tiles[end];
        if (!t->pinned || ATOMIC_GET(&t->read.state) != READ_IDLE) continue;
        reader_submit(s->source, &t->read);
        bytes -= t->read.span.bytes;
        filled++;
    }
    for (tile *t = s->tiles; t < s->tiles + end; t++) {
        if (!t->pinned || t->in_window) continue;
        reader_settle(s->source, &t->read);
        if (ATOMIC_GET(&t->read.state) == READ_DONE) continue;
        ATOMIC_SET(&t->read.state, READ_IDLE);
        filled--;
    }
    return filled > 0;
}

/* ---- Making and freeing ---- */

tile_stream *stream_new(const k3_model *model, reader *source) {
    tile_stream *s = calloc(1, sizeof *s);
    if (!s) return NULL;
    pthread_mutex_init(&s->lock, NULL);
    s->source = source;
    const int count = model->shape.layers;
    s->tiles = calloc((size_t)model->tile_count, sizeof *s->tiles);
    s->order = calloc(MAX_USES * (size_t)model->tile_count, sizeof *s->order);
    s->layers = calloc((size_t)count + 2, sizeof *s->layers);
    if (!s->tiles || !s->order || !s->layers) {
        stream_free(s);
        return NULL;
    }
    s->tile_count = model->tile_count;
    for (int i = 0; i < count; i++)
        s->layers[s->layer_count++].first_tile = model->layers[i].first_tile;
    s->layers[s->layer_count++].first_tile = model->head.first_tile;
    if (model->draft_model)
        s->layers[s->layer_count++].first_tile = model->draft_model->fc.first_tile;
    for (int i = s->layer_count - 1, end = s->tile_count; i >= 0; i--) {
        layer_tiles *h = &s->layers[i];
        h->tiles = end - h->first_tile;
        for (; end > h->first_tile; end--) {
            s->tiles[end - 1].read = (request){.span = model->tiles[end - 1], .purpose = FOR_TILE};
            h->bytes += aligned_size(model->tiles[end - 1]);
        }
    }
    return s;
}

void stream_free(tile_stream *s) {
    if (!s) return;
    for (int i = 0; i < s->layer_count; i++) pages_free(s->layers[i].pages, s->layers[i].bytes);
    pages_free(s->ring, s->ring_bytes);
    pthread_mutex_destroy(&s->lock);
    free(s->layers);
    free(s->order);
    free(s->tiles);
    free(s);
}
