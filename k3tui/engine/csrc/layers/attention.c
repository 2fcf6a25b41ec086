/* Attention has three passes: score the keys, take a softmax, and gather the values. Mostly one
 * task makes all three for some queries. But a few positions at a long context have too few queries
 * to share out, and every share would read the whole cache. Then each pass is a job, cut its own
 * way. Neither way cuts a sum, so their bits are the same. */
#include "layers/attention.h"

#include <string.h>

enum {
    MAX_QUERIES = 64,     /* that share one pass over the keys */
    MAX_SCORES = 1 << 21, /* in one task, which bounds its memory and its time */
    LONG_CONTEXT = 512    /* from here on, two more barriers cost little */
};

typedef struct {
    sweep *s;
    attention form;
    batch_shape size;
    const view *views; /* for each position */
    rows q;
    rows queries; /* for each thread */
    float *scores;
    size_t scores_per_thread, all_scores, stride; /* the stride is from query to query */

    int positions_per_task, heads_per_task, keys_per_task, columns_per_task;
    int first, positions; /* those in hand, when each pass is a job */
} attention_job;

static attention_job carve(arena *a, attention form, batch_shape size) {
    if (form.window) size.context = MIN(size.context, form.window + MAX_QUERIES);
    attention_job job = {.form = form, .size = size};
    job.queries = arena_rows(a, size.threads, MAX_QUERIES * form.key_width);
    job.stride = row_stride(size.context + (form.sinks != NULL));
    job.scores_per_thread = MAX(job.stride, MIN(MAX_QUERIES * job.stride, (size_t)MAX_SCORES));
    job.all_scores =
        MAX(size.threads * job.scores_per_thread, form.groups * form.heads * job.stride);
    job.scores = arena_take(a, job.all_scores * sizeof(float));
    return job;
}

static view *carve_views(arena *a, batch_shape size) {
    return arena_take(a, (size_t)size.positions * sizeof(view));
}

void attend_measure(arena *a, attention form, batch_shape size) {
    carve_views(a, size);
    carve(a, form, size);
}

static int queries_per_thread(const attention_job *job) {
    return (int)(job->scores_per_thread / job->stride);
}

static int seen_by(const attention_job *job, int position) { return job->views[position].seen; }

/* Some columns of the cache, as far as a position sees. */
static matrix cached(const attention_job *job, int position, int first_column, int width) {
    const view v = job->views[position];
    return matrix_in(columns(rows_after(v.cache, v.skipped), first_column), v.seen, width);
}

static matrix keys_of(const attention_job *job, int position, int group) {
    return cached(job, position, group * job->form.key_width, job->form.key_width);
}

/* A row for each head, from this one on. */
static rows heads_of(const attention_job *job, int position, int head) {
    return (rows){row(job->q, position) + head * job->form.key_width, (size_t)job->form.key_width};
}

/* The heads of one task, which lie within one group. */
typedef struct {
    int group, first, count;
} share;

static int shares(const attention_job *job) {
    return job->form.groups * CEIL_DIV(job->form.heads, job->heads_per_task);
}

static share share_of(const attention_job *job, int index) {
    const int heads = job->form.heads, parts = CEIL_DIV(heads, job->heads_per_task);
    const int group = index / parts, within = index % parts * job->heads_per_task;
    return (share){group, group * heads + within, MIN(job->heads_per_task, heads - within)};
}

/* Turns one head's scores into weights. A sink takes its share in the room after them. */
static void weigh(const attention_job *job, int position, int head, float *scores) {
    const attention *form = &job->form;
    int count = seen_by(job, position);
    if (form->sinks) scores[count++] = form->sinks[head] / form->factor;
    job->s->kernels->softmax(scores, form->factor, count);
}

static void gather(const attention_job *job, int position, share heads, rows scores, int column,
                   int width) {
    const attention *form = &job->form;
    matrix values =
        cached(job, position, form->first_value + heads.group * form->value_width + column,
               MIN(width, form->value_width - column));
    rows gathered = columns(heads_of(job, position, heads.first), column);
    job->s->kernels->combine(&values, batch_of(scores, gathered, heads.count));
}

/* ---- All three passes in one task ---- */

/* Positions with one cache are scored together, against all that any of them sees, and each then
 * uses only the scores of what it sees itself. */
static void attend_together(const attention_job *job, int thread, int first, int count,
                            share heads) {
    const view earliest = job->views[first], latest = job->views[first + count - 1];
    rows queries = {row(job->queries, thread), (size_t)job->form.key_width};
    rows scores = {job->scores + thread * job->scores_per_thread, job->stride};

    for (int i = 0; i < count; i++)
        memcpy(row(queries, i * heads.count), heads_of(job, first + i, heads.first).data,
               (size_t)heads.count * queries.stride * sizeof(float));
    matrix keys = keys_of(job, first, heads.group);
    keys.rows = latest.skipped + latest.seen - earliest.skipped;
    job->s->kernels->multiply(&keys, batch_of(queries, scores, count * heads.count));

    for (int p = first; p < first + count; p++, scores.data = row(scores, heads.count)) {
        const rows own = columns(scores, job->views[p].skipped - earliest.skipped);
        for (int head = 0; head < heads.count; head++)
            weigh(job, p, heads.first + head, row(own, head));
        gather(job, p, heads, own, 0, job->form.value_width);
    }
}

static int stretches(const attention_job *job) {
    return CEIL_DIV(job->size.positions, job->positions_per_task);
}

/* Neighbouring tasks have the same keys, which then stay in the processor's cache. */
static void queries_task(void *argument, int task, int thread) {
    const attention_job *job = argument;
    const view *views = job->views;
    const int first = task % stretches(job) * job->positions_per_task;
    const int end = MIN(first + job->positions_per_task, job->size.positions);
    for (int position = first, count; position < end; position += count) {
        const float *cache = views[position].cache.data;
        for (count = 1; position + count < end && views[position + count].cache.data == cache;)
            count++;
        attend_together(job, thread, position, count, share_of(job, task / stretches(job)));
    }
}

/* A task takes as many queries as it has room for, unless threads would then be idle. */
static void attend_by_queries(attention_job *job) {
    const batch_shape size = job->size;
    const int for_room = CEIL_DIV(job->form.heads, queries_per_thread(job));
    const int for_threads = CEIL_DIV(size.threads, job->form.groups * size.positions);
    job->heads_per_task = CEIL_DIV(job->form.heads, MAX(for_room, for_threads));
    job->positions_per_task = MIN(queries_per_thread(job) / job->heads_per_task,
                                  CEIL_DIV(size.positions, 2 * size.threads));
    parallel(job->s, shares(job) * stretches(job), queries_task, job);
}

/* ---- A job for each pass ---- */

static rows scores_of(const attention_job *job, int position, int head) {
    const int index = (position - job->first) * job->form.groups * job->form.heads + head;
    return (rows){job->scores + index * job->stride, job->stride};
}

/* One block of keys, for every head. */
static void score_task(void *argument, int task, int thread) {
    (void)thread;
    const attention_job *job = argument;
    const int position = job->first + task % job->positions;
    const int first_key = task / job->positions * job->keys_per_task;
    if (first_key >= seen_by(job, position)) return;
    for (int group = 0; group < job->form.groups; group++) {
        const int head = group * job->form.heads;
        matrix keys = matrix_rows(keys_of(job, position, group), first_key, job->keys_per_task);
        rows scores = columns(scores_of(job, position, head), first_key);
        job->s->kernels->multiply(&keys,
                                  batch_of(heads_of(job, position, head), scores, job->form.heads));
    }
}

static void softmax_task(void *argument, int task, int thread) {
    (void)thread;
    const attention_job *job = argument;
    const int position = job->first + task % job->positions, head = task / job->positions;
    weigh(job, position, head, scores_of(job, position, head).data);
}

/* Each column of the values is a sum of its own, down the whole cache. */
static void gather_task(void *argument, int task, int thread) {
    (void)thread;
    const attention_job *job = argument;
    const int position = job->first + task % job->positions, piece = task / job->positions;
    const share heads = share_of(job, piece % shares(job));
    gather(job, position, heads, scores_of(job, position, heads.first),
           piece / shares(job) * job->columns_per_task, job->columns_per_task);
}

static int gather_tasks(const attention_job *job) {
    return job->positions * shares(job) * CEIL_DIV(job->form.value_width, job->columns_per_task);
}

/* Columns are cut first, since tasks with other heads read the same values again. */
static void cut_gathering(attention_job *job) {
    enum { FULL_COLUMNS = 64, FULL_HEADS = 6 }; /* fewer leave some of a kernel's registers idle */
    enum { LINE = CACHE_LINE / sizeof(float), MAX_TERMS = 1 << 29 };
    const batch_shape size = job->size;
    int *heads = &job->heads_per_task, *width = &job->columns_per_task;
    *heads = job->form.heads;
    *width = job->form.value_width;
    while (gather_tasks(job) < 2 * size.threads || *heads * *width > MAX_TERMS / size.context) {
        if (*heads > FULL_HEADS && *width <= FULL_COLUMNS)
            *heads = CEIL_DIV(*heads, 2);
        else if (*width > LINE)
            *width = ROUND_UP(*width / 2, LINE);
        else
            break;
    }
}

/* As many positions at a time as there is room for the scores of. */
static void attend_by_passes(attention_job *job) {
    enum { MIN_KEYS = 32, MAX_KEYS = 1024 };
    sweep *s = job->s;
    const batch_shape size = job->size;
    const int heads = job->form.groups * job->form.heads;
    const int at_once = (int)(job->all_scores / job->stride) / heads;
    job->keys_per_task =
        MIN(ROUND_UP(CEIL_DIV(size.context, 8 * size.threads), MIN_KEYS), MAX_KEYS);
    for (job->first = 0; job->first < size.positions; job->first += job->positions) {
        job->positions = MIN(at_once, size.positions - job->first);
        cut_gathering(job);
        parallel(s, job->positions * CEIL_DIV(size.context, job->keys_per_task), score_task, job);
        parallel(s, job->positions * heads, softmax_task, job);
        parallel(s, gather_tasks(job), gather_task, job);
    }
}

/* Its scratch memory is free again afterwards. */
void attend_to_views(sweep *s, attention form, batch_shape size, const view *views, rows q) {
    arena scratch = s->scratch;
    attention_job job = carve(&scratch, form, size);
    job.s = s;
    job.views = views;
    job.q = q;
    const bool few = size.positions * form.groups < 2 * size.threads;
    const bool cramped = queries_per_thread(&job) < MIN(form.heads, MAX_QUERIES / 4);
    if (job.size.context >= LONG_CONTEXT && (few || cramped))
        attend_by_passes(&job);
    else
        attend_by_queries(&job);
}

view view_of(const sweep *s, attention form, int position) {
    const place at = s->places[position];
    const int end = at.run->position + (form.ahead ? at.run->count : at.index + 1);
    const int seen = form.window ? MIN(end, form.window) : end;
    return (view){{at.run->memory[s->layer], (size_t)form.cache_width}, seen, end - seen};
}

void attend(sweep *s, attention form, rows q) {
    view *views = carve_views(&s->scratch, s->size);
    for (int p = 0; p < s->size.positions; p++) views[p] = view_of(s, form, p);
    attend_to_views(s, form, s->size, views, q);
}
