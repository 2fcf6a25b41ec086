#include "system/pool.h"

#include "system/system.h"

#include <sched.h>
#include <stdlib.h>

/* Jobs follow each other within microseconds and waking a thread takes tens of them, so a thread
 * lingers this long, yielding its core to anyone who wants it, before it sleeps. It outlasts
 * another thread's last task, but not a wait for the disk. */
enum { LINGER_NS = 200000 };

/* At first it does not yield, since a busy program would keep the core for a whole time slice. */
enum { SPIN_NS = 50000 };

/* A thread that shares its core with another of the pool only slows it, whether it lingers or is
 * woken for each job. So one that is displaced keeps away, for longer as that happens again. */
enum { DISPLACED_NS = 10000, MIN_SLEEP_NS = 100000, MAX_SLEEP_NS = 10000000 };

enum { APART = 128 }; /* a pair of cache lines, which processors fetch together */

/* Where threads sleep until some condition holds. */
typedef struct {
    int sleepers; /* atomic */
    pthread_cond_t change;
} wait_queue;

struct thread_pool {
    task_fn *run;
    void *job;
    int tasks;
    unsigned posted;       /* atomic: the jobs so far */
    int closing, enrolled; /* atomic */
    int64_t spare_until;   /* atomic: until then, one thread takes no task */

    /* Each claim writes the first, and each thread the second once a job. Both are atomic. */
    char before[APART];
    int unclaimed; /* below zero once threads have asked in vain */
    char between[APART];
    int unfinished;
    char after[APART];

    pthread_mutex_t lock;
    wait_queue for_work, for_the_end;
    int started;
    pthread_t workers[];
};

static bool has_work(thread_pool *pool) {
    return ATOMIC_GET(&pool->unclaimed) > 0 || ATOMIC_GET(&pool->closing);
}

static bool is_finished(thread_pool *pool) { return ATOMIC_GET(&pool->unfinished) == 0; }

/* A sleeper counts itself before it looks, and a waker looks after its change: none is missed. */
static void sleep_until(thread_pool *pool, bool (*ready)(thread_pool *), wait_queue *b) {
    pthread_mutex_lock(&pool->lock);
    ATOMIC_ADD(&b->sleepers, 1);
    while (!ready(pool)) pthread_cond_wait(&b->change, &pool->lock);
    ATOMIC_ADD(&b->sleepers, -1);
    pthread_mutex_unlock(&pool->lock);
}

static bool spin_until(thread_pool *pool, bool (*ready)(thread_pool *)) {
    for (int64_t until = clock_ns() + SPIN_NS; clock_ns() < until;)
        if (ready(pool)) return true;
    return false;
}

static void await_the_end(thread_pool *pool) {
    if (spin_until(pool, is_finished)) return;
    for (int64_t until = clock_ns() + LINGER_NS; !is_finished(pool); sched_yield())
        if (clock_ns() > until) sleep_until(pool, is_finished, &pool->for_the_end);
}

/* False if the thread was displaced: it had no core while a job came and went. */
static bool await_work(thread_pool *pool) {
    if (spin_until(pool, has_work)) return true;
    for (int64_t now = clock_ns(), until = now + LINGER_NS; now < until;) {
        if (has_work(pool)) return true;
        const unsigned posted = ATOMIC_GET(&pool->posted);
        const int64_t before = now;
        sched_yield();
        now = clock_ns();
        if (now - before > DISPLACED_NS && ATOMIC_GET(&pool->posted) != posted)
            return has_work(pool);
    }
    sleep_until(pool, has_work, &pool->for_work);
    return true;
}

static void wake(thread_pool *pool, wait_queue *b, int count) {
    if (ATOMIC_GET(&b->sleepers) == 0) return;
    pthread_mutex_lock(&pool->lock); /* a sleeper that has looked is by now waiting */
    pthread_mutex_unlock(&pool->lock);
    while (count-- > 0) pthread_cond_signal(&b->change);
}

void pool_spare_core(thread_pool *pool, int64_t ns) {
    ATOMIC_SET(&pool->spare_until, clock_ns() + ns);
}

static bool is_spared(thread_pool *pool, int thread) {
    return thread == 1 && clock_ns() < ATOMIC_GET(&pool->spare_until);
}

/* The job's fields are read only after a claim, and a job cannot end before its tasks are reported.
 * Each thread that joins a job wakes two more while tasks are left, so the cost of waking is
 * shared, and a short job leaves most threads asleep. */
static void work(thread_pool *pool, int thread) {
    int done = 0;
    for (int left; !is_spared(pool, thread) && (left = ATOMIC_ADD(&pool->unclaimed, -1)) >= 0;
         done++) {
        if (done == 0 && left > 0) wake(pool, &pool->for_work, MIN(left, 2));
        pool->run(pool->job, pool->tasks - 1 - left, thread);
    }
    if (done && ATOMIC_ADD(&pool->unfinished, -done) == 0) wake(pool, &pool->for_the_end, 1);
}

static void *worker(void *argument) {
    thread_pool *pool = argument;
    int thread = ATOMIC_ADD(&pool->enrolled, 1);
    thread_defer_to_sleepers();
    for (int64_t nap_ns = MIN_SLEEP_NS; !ATOMIC_GET(&pool->closing); work(pool, thread)) {
        if (is_spared(pool, thread)) {
            sleep_ns(MAX_SLEEP_NS);
        } else if (await_work(pool)) {
            nap_ns = MAX(nap_ns - nap_ns / 16, MIN_SLEEP_NS);
        } else {
            sleep_ns(nap_ns);
            nap_ns = MIN(2 * nap_ns, MAX_SLEEP_NS);
        }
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
    ATOMIC_ADD(&pool->posted, 1);
    ATOMIC_SET(&pool->unfinished, tasks);
    ATOMIC_SET(&pool->unclaimed, tasks);
    work(pool, 0);
    await_the_end(pool);
}

thread_pool *pool_new(int threads) {
    thread_pool *pool = calloc(1, sizeof *pool + (size_t)threads * sizeof(pthread_t));
    if (!pool) return NULL;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->for_work.change, NULL);
    pthread_cond_init(&pool->for_the_end.change, NULL);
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
    wake(pool, &pool->for_work, pool->started);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i], NULL);
    pthread_cond_destroy(&pool->for_the_end.change);
    pthread_cond_destroy(&pool->for_work.change);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
