#include "weights/direct.h"

#include <errno.h>

enum { ATTEMPTS = 3 };

k3_result system_failure(int64_t file, int64_t offset) {
    k3_result result = {K3_READ_FAILED, file, offset, ""};
    file_error(result.message, sizeof result.message);
    return result;
}

size_t aligned_size(k3_span span) {
    return (size_t)ROUND_UP(span.offset % K3_READ_ALIGNMENT + span.bytes, K3_READ_ALIGNMENT);
}

/* ---- The page cache ----
 *
 * It would fill with weights that are gone before their next use, and push out everything else.
 * Some filesystems refuse O_DIRECT, and some accept it and buffer anyway: ext4 where it journals
 * data, and btrfs for each extent that it has compressed. So read-ahead is off, and reads drop
 * their pages, which costs next to nothing when there are none. */

static void mark_buffered(direct_file *f) {
    int not_yet = 0;
    if (ATOMIC_SWAP_IF(&f->buffered, &not_yet, 1)) ATOMIC_ADD(&f->counters->buffered_files, 1);
}

static void give_up_direct(direct_file *f) {
    file_stop_direct(f->file);
    ATOMIC_SET(&f->refuses_direct, 1);
    mark_buffered(f);
}

enum { COMPRESSED_EXTENT = 128 << 10, READS_PER_TRIAL = 64, ROUNDS_PER_TRIAL = 3 };

/* Small reads of a file that seems direct are spared: what they would drop is the samples from
 * which a tiny model is opened. btrfs caches the rest of the extent in which a read ends. */
static void drop_cached_pages(const direct_file *f, int64_t start, size_t room) {
    if (room < COMPRESSED_EXTENT && !ATOMIC_GET(&f->buffered)) return;
    file_drop_cached(f->file, start, (int64_t)room + COMPRESSED_EXTENT);
}

/* So that the user can be told, sees now and then whether a direct read of one block brings it into
 * the cache. Another program might do that once, but hardly several times. */
static void watch_for_buffering(direct_file *f, uint8_t *buffer, int64_t start, size_t room) {
    if (ATOMIC_GET(&f->buffered) || ATOMIC_ADD(&f->reads, 1) % READS_PER_TRIAL != 1) return;
    int64_t middle = start + (int64_t)(room / 2 - room / 2 % K3_READ_ALIGNMENT);
    for (int round = 0; round < ROUNDS_PER_TRIAL; round++) {
        file_drop_cached(f->file, start, (int64_t)room);
        if (file_may_be_cached(f->file, middle)) return;
        if (file_read(f->file, buffer, K3_READ_ALIGNMENT, middle) <= 0) return;
        if (!file_may_be_cached(f->file, middle)) return;
    }
    mark_buffered(f);
}

/* ---- The file ---- */

bool direct_open(direct_file *f, const char *path, k3_counters *counters) {
    bool direct;
    *f = (direct_file){file_open_direct(path, &direct), counters, 0, 0, 0};
    if (!f->file) return false;
    if (!direct) give_up_direct(f);
    return true;
}

void direct_close(direct_file *f) { file_close(f->file); }

k3_result direct_read(direct_file *f, k3_span span, uint8_t *buffer) {
    int64_t lead = span.offset % K3_READ_ALIGNMENT, start = span.offset - lead;
    size_t room = aligned_size(span), needed = (size_t)(lead + span.bytes), done = 0;

    watch_for_buffering(f, buffer, start, room);
    for (int failures = 0; done < needed;) {
        bool direct = !ATOMIC_GET(&f->refuses_direct);
        /* After a short read, a direct one must start on an aligned bound again. */
        size_t from = direct && !failures ? done - done % K3_READ_ALIGNMENT : done;
        int64_t got = file_read(f->file, buffer + from, room - from, start + (int64_t)from);
        if (got > 0 && from + (size_t)got > done) {
            done = from + (size_t)got;
        } else if (got < 0 && errno == EINVAL && direct) {
            give_up_direct(f);
        } else if ((got >= 0 || errno != EINTR) && ++failures == ATTEMPTS) {
            const int64_t at = MAX(span.offset, start + (int64_t)done);
            if (got < 0) return system_failure(span.file, at);
            return (k3_result){K3_READ_FAILED, span.file, at, "the file ends too early"};
        }
    }
    drop_cached_pages(f, start, room);
    return (k3_result){.status = K3_OK};
}
