/* Trials that find the machine's limits, for the cost model and benchmarks. */
#include "kernels/kernels.h"
#include "system/pool.h"
#include "system/system.h"

#include <string.h>

enum { TASK_BYTES = 1 << 20, TASK_ROUNDS = 1 << 14, TASKS_PER_THREAD = 16 };

typedef struct {
    const kernel_set *kernels;
    const uint8_t *pages;
} trial;

static void read_task(void *job, int task, int thread) {
    (void)thread;
    const trial *t = job;
    const void *words = t->pages + (size_t)task * TASK_BYTES;
    t->kernels->read_memory(words, TASK_BYTES / sizeof(uint64_t));
}

static void spin_task(void *job, int task, int thread) {
    (void)task, (void)thread;
    ((const trial *)job)->kernels->spin(TASK_ROUNDS);
}

static double tasks_per_second(int threads, int tasks, task_fn *run, trial t, double seconds) {
    thread_pool *pool = pool_new(threads);
    if (!pool) return 0;
    int64_t start = clock_ns(), done = 0;
    double spent;
    do {
        pool_run(pool, tasks, run, &t);
        done += tasks;
        spent = (double)(clock_ns() - start) * 1e-9;
    } while (spent < seconds);
    pool_free(pool);
    return (double)done / spent;
}

double k3_memory_speed(int kernels, int threads, int64_t bytes, double seconds) {
    const int tasks = (int)CEIL_DIV(bytes, TASK_BYTES);
    const size_t size = (size_t)tasks * TASK_BYTES;
    uint8_t *pages = pages_new(size);
    if (!pages) return 0;
    memset(pages, 1, size);
    trial t = {kernels_available(kernels), pages};
    double rate = tasks_per_second(threads, tasks, read_task, t, seconds);
    pages_free(pages, size);
    return rate * TASK_BYTES;
}

double k3_arithmetic_speed(int kernels, int threads, double seconds) {
    trial t = {kernels_available(kernels), NULL};
    double rate = tasks_per_second(threads, threads * TASKS_PER_THREAD, spin_task, t, seconds);
    return rate * TASK_ROUNDS * SPIN_OPERATIONS;
}
