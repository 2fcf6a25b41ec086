/* The tiles of the trunk, the head and any draft model, in order of use.
 *
 * A pinned tile is read once, into a place of its own. The others pass through a ring, which is
 * kept full across the ends of layers and of sweeps. A tile's user cannot tell which is which. */
#ifndef K3_STREAM_H
#define K3_STREAM_H

#include "weights/reader.h"

typedef struct tile_stream tile_stream;

tile_stream *stream_new(const k3_model *model, reader *source);
void stream_free(tile_stream *s);

/* Forgets what was read ahead, and drains the reader. */
void stream_reset(tile_stream *s);

/* False if memory ran out; the stream then needs another plan before it is used. */
bool stream_set_plan(tile_stream *s, const k3_plan *plan);

/* Reads about so many bytes of the pinned tiles that are still empty. False if it filled none. */
bool stream_preload(tile_stream *s, int64_t bytes);

typedef struct {
    int first, end;
} tile_range;

/* Announces the tiles that a pass will use, in order, and after them those likely to be used next.
 * No tile occurs in them more than MAX_USES times. */
enum { MAX_USES = 3 };
void stream_begin(tile_stream *s, const tile_range *ranges, int range_count);

/* The read that brings a tile. Await it, then use its data until the tile is released. */
const request *stream_tile(tile_stream *s, int index);

/* Whether the tile is pinned and has been read, so that it may be used out of turn. */
bool stream_is_filled(const tile_stream *s, int index);

/* Any thread. The tile's room is reused after `users` such calls. */
void stream_release(tile_stream *s, int index, int users);

#endif
