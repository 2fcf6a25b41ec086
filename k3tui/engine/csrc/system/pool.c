#include "system/pool.h"

#include "system/system.h"

#include <sched.h>
#include <stdlib.h>

/* Jobs follow each other within microseconds and waking a thread takes tens of them, so a thread
 * lingers this long, yielding its core to anyone who wants it, before it sleeps. */
enum { LINGER_NS = 60000 };

struct thread_pool {
    task_fn *run;
    void *job;
    int tasks;
    int unclaimed, unfinished, closing, enrolled; /* atomic */

    pthread_mutex_t lock;
    pthread_cond_t job_posted, job_finished;
    int started;
    pthread_t workers[];
};

static bool has_work(thread_pool *pool) {
    return ATOMIC_GET(&pool->unclaimed) > 0 || ATOMIC_GET(&pool->closing);
}

static bool is_finished(thread_pool *pool) { return ATOMIC_GET(&pool->unfinished) == 0; }

static void await(thread_pool *pool, bool (*ready)(thread_pool *), pthread_cond_t *change) {
    for (int64_t until = clock_ns() + LINGER_NS; clock_ns() < until; sched_yield())
        if (ready(pool)) return;
    pthread_mutex_lock(&pool->lock);
    while (!ready(pool)) pthread_cond_wait(change, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void announce(thread_pool *pool, pthread_cond_t *change) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(change);
    pthread_mutex_unlock(&pool->lock);
}

/* The job's fields are read only after a claim, and a job with a claimed task cannot end. */
static void work(thread_pool *pool, int thread) {
    for (int left; (left = ATOMIC_GET(&pool->unclaimed)) > 0;) {
        if (!ATOMIC_SWAP_IF(&pool->unclaimed, &left, left - 1)) continue;
        pool->run(pool->job, pool->tasks - left, thread);
        if (ATOMIC_ADD(&pool->unfinished, -1) == 0) announce(pool, &pool->job_finished);
    }
}

static void *worker(void *argument) {
    thread_pool *pool = argument;
    int thread = ATOMIC_ADD(&pool->enrolled, 1);
    thread_give_way();
    while (!ATOMIC_GET(&pool->closing)) {
        await(pool, has_work, &pool->job_posted);
        work(pool, thread);
    }
    return NULL;
}

void pool_run(thread_pool *pool, int tasks, task_fn *run, void *job) {
    if (tasks == 1) {
        run(job, 0, 0);
        return;
    }
    pool->run = run;
    pool->job = job;
    pool->tasks = tasks;
    ATOMIC_SET(&pool->unfinished, tasks);
    ATOMIC_SET(&pool->unclaimed, tasks);
    announce(pool, &pool->job_posted);
    work(pool, 0);
    await(pool, is_finished, &pool->job_finished);
}

thread_pool *pool_new(int threads) {
    thread_pool *pool = calloc(1, sizeof *pool + (size_t)threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->job_posted, NULL);
    pthread_cond_init(&pool->job_finished, NULL);
    for (; pool->started < threads - 1; pool->started++) {
        if (!thread_start(&pool->workers[pool->started], worker, pool)) {
            pool_free(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_free(thread_pool *pool) {
    if (!pool) return;
    ATOMIC_SET(&pool->closing, 1);
    announce(pool, &pool->job_posted);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i], NULL);
    pthread_cond_destroy(&pool->job_finished);
    pthread_cond_destroy(&pool->job_posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
