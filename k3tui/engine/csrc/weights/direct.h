/* One file, read past the page cache. */
#ifndef K3_DIRECT_H
#define K3_DIRECT_H

#include "system/system.h"

typedef struct {
    system_file *file;
    k3_counters *counters;
    int refuses_direct, buffered; /* atomic flags */
    unsigned reads;               /* atomic */
} direct_file;

/* The size of a span once it is widened to aligned bounds. */
size_t aligned_size(k3_span span);

/* False if it cannot be opened, as system_failure then says. */
bool direct_open(direct_file *f, const char *path, k3_counters *counters);
void direct_close(direct_file *f);

/* Any thread. The buffer is aligned, and takes the widened span. */
k3_result direct_read(direct_file *f, k3_span span, uint8_t *buffer);

/* The result for an open or a read that has just failed on this thread. */
k3_result system_failure(int64_t file, int64_t offset);

#endif
