/* Compute threads. Tasks go in order to whichever thread is free, and a job ends when its tasks
 * do, so a thread that never gets a core holds nothing up. */
#ifndef K3_POOL_H
#define K3_POOL_H

#include <stdint.h>

typedef struct thread_pool thread_pool;

/* `thread` is below the pool's size, and picks that thread's scratch memory. */
typedef void task_fn(void *job, int task, int thread);

/* The caller of pool_run counts as one of the threads. NULL if they cannot be started. */
thread_pool *pool_new(int threads);
void pool_free(thread_pool *pool);
void pool_run(thread_pool *pool, int tasks, task_fn *run, void *job);

/* Any thread. Has one of the pool's own threads sleep for so long, once its task is done. */
void pool_spare_core(thread_pool *pool, int64_t ns);

#endif
