/* What the engine needs from the compiler and the operating system. posix.c implements it for
 * Linux and macOS, and windows.c for Windows, where MinGW supplies pthreads. */
#ifndef K3_SYSTEM_H
#define K3_SYSTEM_H

#include "k3.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* C99 has no atomics; these are GCC's and Clang's, all sequentially consistent. */
#define ATOMIC_GET(at) __atomic_load_n(at, __ATOMIC_SEQ_CST)
#define ATOMIC_SET(at, value) __atomic_store_n(at, value, __ATOMIC_SEQ_CST)
#define ATOMIC_ADD(at, value) __atomic_add_fetch(at, value, __ATOMIC_SEQ_CST)
#define ATOMIC_OR(at, bits) __atomic_fetch_or(at, bits, __ATOMIC_SEQ_CST)
#define ATOMIC_AND(at, bits) __atomic_fetch_and(at, bits, __ATOMIC_SEQ_CST)
#define ATOMIC_SWAP_IF(at, expected, value)                                                        \
    __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

int64_t clock_ns(void);
void sleep_ns(int64_t ns);

/* Memory straight from the system, in huge pages where it has them. It becomes resident as it is
 * touched, and freeing it really lowers RSS. NULL when there is none. */
uint8_t *pages_new(size_t bytes);
void pages_free(uint8_t *pages, size_t bytes);

/* As pages_new, but none of it may be used until it is committed. Windows charges all committed
 * memory against its limit, touched or not. */
uint8_t *pages_reserve(size_t bytes);
bool pages_commit(uint8_t *pages, size_t bytes);

/* Returns all but the first `keep` bytes to the system, until they are committed again. */
void pages_trim(uint8_t *pages, size_t keep, size_t bytes);

/* For a thread that computes: lets the process's other threads have its core the moment they wake.
 * A reader that waits for a core leaves the disk idle, and typing lags too. Its share of the cores
 * stays as it is: with a lower priority, any busy program would starve it. */
void thread_defer_to_sleepers(void);

/* Starts a thread that leaves every signal to the caller's threads. */
bool thread_start(pthread_t *thread, void *(*body)(void *), void *argument);

#if defined(__x86_64__)
bool cpu_has_avx2(void);   /* with FMA, F16C and PCLMULQDQ */
bool cpu_has_avx512(void); /* all of that, and the F, BW and DQ subsets */
#elif defined(__aarch64__)
bool cpu_has_crc32(void);
#endif

/* A file that any number of threads may read at once. */
typedef struct system_file system_file;

/* Opens a file to read, with no read-ahead, and sets `direct` if its reads bypass the page cache.
 * NULL if it cannot be opened. On Windows the path is UTF-8, of any length. */
system_file *file_open_direct(const char *path, bool *direct);
void file_close(system_file *file);

/* The bytes read, which are 0 at the end of the file, or -1. Then errno is EINVAL if the
 * filesystem refuses direct reads, and EINTR if a signal came. */
int64_t file_read(system_file *file, void *buffer, size_t bytes, int64_t offset);

/* Describes why this thread's last file_open_direct or file_read failed. */
void file_error(char *message, size_t room);

/* Makes later reads go through the page cache. */
void file_stop_direct(system_file *file);

/* Drops a range from the page cache, where the system has such advice. */
void file_drop_cached(system_file *file, int64_t start, int64_t bytes);

/* False only if the page at `offset` is known not to be in the page cache. */
bool file_may_be_cached(system_file *file, int64_t offset);

/* False if the file has changed since it had this stamp, or if its drive has gone. */
bool file_has_stamp(system_file *file, const k3_stamp *stamp);

#endif
