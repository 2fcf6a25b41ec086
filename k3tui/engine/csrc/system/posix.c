/* system.h on Linux and macOS. */
#include "system/system.h"

#ifndef _WIN32

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#ifndef O_DIRECT
#define O_DIRECT 0
#endif
#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

enum { HUGE_PAGE = 2 << 20, STACK_BYTES = 1 << 20, TIME_SLICE_NS = 5000000 };

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return nanoseconds(now);
}

void sleep_ns(int64_t ns) { nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL); }

static size_t whole_pages(size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return ROUND_UP(bytes, page);
}

static uint8_t *map(void *at, size_t bytes, int flags) {
    void *pages = mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | flags, -1, 0);
    if (pages == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(pages, bytes, MADV_HUGEPAGE);
#endif
    return pages;
}

uint8_t *pages_new(size_t bytes) {
    bytes = whole_pages(bytes);
    if (bytes < HUGE_PAGE) return map(NULL, bytes, 0);

    /* Huge pages need an aligned start: map too much, then cut both ends. */
    uint8_t *wide = map(NULL, bytes + HUGE_PAGE, 0);
    if (!wide) return NULL;
    size_t lead = -(uintptr_t)wide % HUGE_PAGE;
    if (lead) munmap(wide, lead);
    munmap(wide + lead + bytes, HUGE_PAGE - lead);
    return wide + lead;
}

void pages_free(uint8_t *pages, size_t bytes) {
    if (pages) munmap(pages, whole_pages(bytes));
}

uint8_t *pages_reserve(size_t bytes) { return pages_new(bytes); }

bool pages_commit(uint8_t *pages, size_t bytes) {
    (void)pages, (void)bytes;
    return true;
}

void pages_trim(uint8_t *pages, size_t keep, size_t bytes) {
    keep = whole_pages(keep);
    if (keep >= bytes) return;
#ifdef __linux__
    madvise(pages + keep, bytes - keep, MADV_DONTNEED);
#else
    map(pages + keep, bytes - keep, MAP_FIXED); /* elsewhere that advice is only a hint */
#endif
}

/* From Linux 6.12, a thread that wakes preempts one that has asked for longer time slices. Before
 * 6.6 it did so anyway, as it does on macOS. */
void thread_defer_to_sleepers(void) {
#ifdef __linux__
    struct { /* the kernel's sched_attr, which few C libraries declare */
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
    attributes.runtime = TIME_SLICE_NS;
    if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
#endif
}

bool thread_start(pthread_t *thread, void *(*body)(void *), void *argument) {
    pthread_attr_t attributes;
    sigset_t all, before;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, &attributes, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error == 0;
}

#ifdef __aarch64__
#ifdef __linux__
#include <sys/auxv.h>
bool cpu_has_crc32(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#else /* every Mac with an ARM processor has it */
bool cpu_has_crc32(void) { return true; }
#endif
#endif

/* ---- Files ---- */

struct system_file {
    int descriptor;
};

system_file *file_open_direct(const char *path, bool *direct) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    *direct = descriptor >= 0 && O_DIRECT != 0;
    if (descriptor < 0) descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return NULL;
#ifdef F_NOCACHE
    *direct = fcntl(descriptor, F_NOCACHE, 1) == 0;
#else
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
#endif
    system_file *file = malloc(sizeof *file);
    if (file)
        file->descriptor = descriptor;
    else
        close(descriptor);
    return file;
}

void file_close(system_file *file) {
    if (file) close(file->descriptor);
    free(file);
}

int64_t file_read(system_file *file, void *buffer, size_t bytes, int64_t offset) {
    return pread(file->descriptor, buffer, bytes, offset);
}

void file_error(char *message, size_t room) { snprintf(message, room, "%s", strerror(errno)); }

void file_stop_direct(system_file *file) {
    fcntl(file->descriptor, F_SETFL, fcntl(file->descriptor, F_GETFL) & ~O_DIRECT);
}

#ifdef __linux__
void file_drop_cached(system_file *file, int64_t start, int64_t bytes) {
    posix_fadvise(file->descriptor, start, bytes, POSIX_FADV_DONTNEED);
}

/* Of a file that is not ours and that we may not write, Linux always says yes. */
bool file_may_be_cached(system_file *file, int64_t offset) {
    unsigned char cached = 1;
    offset -= offset % sysconf(_SC_PAGESIZE);
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, file->descriptor, offset);
    if (page == MAP_FAILED) return true;
    mincore(page, 1, &cached);
    munmap(page, 1);
    return cached & 1;
}
#else /* macOS has neither the advice nor, with F_NOCACHE, the need */
void file_drop_cached(system_file *file, int64_t start, int64_t bytes) {
    (void)file, (void)start, (void)bytes;
}

bool file_may_be_cached(system_file *file, int64_t offset) {
    (void)file, (void)offset;
    return true;
}
#endif

bool file_has_stamp(system_file *file, const k3_stamp *stamp) {
    struct stat status;
    return fstat(file->descriptor, &status) == 0 && status.st_ino == stamp->inode &&
           status.st_size == stamp->size && nanoseconds(status.st_mtim) == stamp->modified_ns &&
           nanoseconds(status.st_ctim) == stamp->changed_ns;
}

#endif
