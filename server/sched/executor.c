#include "server/sched/executor.h"

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

#define SWEEP_MS 10
// Limits on the number of runners. On the CPU each has a thread pool, and all the pools together
// stay within MAX_THREADS unless that leaves fewer than MIN_RUNNERS. Beside a GPU each has pinned
// memory, and the limit is MIN_RUNNERS.
#define MAX_THREADS 4096
#define MIN_RUNNERS 32
// The largest workspace that a permanent runner keeps for its next job, as a fraction of the limit.
#define KEPT_WORKSPACE (1.0 / 32)
// A short launch has overrun once other clients have waited for it for OVERRUN_NS plus
// OVERRUN_FACTOR times its estimate.
#define OVERRUN_NS (2 * SHORT_NS)
#define OVERRUN_FACTOR 8

typedef struct {
    executor *owner;
    int index;
    attn_backend *backend; // its clone; beyond the permanent runners, NULL while it is idle
    attn_batch coalesced;  // workspace for launch_run
    pthread_t thread;
    pthread_cond_t wake;       // wakes the thread, and the compute threads of its paused job
    atomic_long slice_ends_ns; // a lock-free copy of the scheduler's; 0 unless it is active
    int64_t trim_ns;           // when to free its workspace, or NO_DEADLINE if it has done so
    bool trimming;
} runner;

struct executor {
    attn_backend *backend;
    runner runners[MAX_RUNNERS]; // the first schedule.runner_count have a thread
    uv_async_t wake_loop;
    uv_timer_t sweep_timer;  // runs while a job may be waiting or paused
    uv_idle_t inline_handle; // runs while an inline launch is pending
    int64_t inline_ns;
    int64_t load;          // see executor_load; only the loop thread uses it
    atomic_bool contended; // a client is waiting for the short launch

    pthread_mutex_t lock; // guards the rest
    scheduler schedule;
    list done;      // of job: finished, and not yet reported on the loop thread
    bool is_inline; // the loop will run the short launch, so its runner must not
    bool stopping;
};

// ---- Time slicing ----

static void update_contended(executor *e)
{
    const scheduler *s = &e->schedule;
    atomic_store_explicit(&e->contended, s->queue_count > s->launches[SHORT_RUNNER].count,
                          memory_order_relaxed);
}

// Under the lock. Returns the runner that has just become active, or NULL. Wake it after unlocking,
// or it would wake only to wait for the lock.
static runner *reschedule(executor *e)
{
    scheduler *s = &e->schedule;
    int before = s->active;
    scheduler_pick(s, clock_now_ns());
    update_contended(e);
    if (before != NO_RUNNER && before != s->active)
        atomic_store_explicit(&e->runners[before].slice_ends_ns, 0, memory_order_relaxed);
    if (s->active == NO_RUNNER)
        return NULL;
    runner *running = &e->runners[s->active];
    atomic_store_explicit(&running->slice_ends_ns, s->slice_ends_ns, memory_order_relaxed);
    return s->active == before ? NULL : running;
}

static void wake(runner *r)
{
    if (r)
        pthread_cond_broadcast(&r->wake);
}

// The preemption point: each compute thread of a long job calls this between pieces of work. The
// next runner starts at once, and does not wait for all of them to pause.
static fault_code yield_if_preempted(void *context)
{
    runner *r = context;
    executor *e = r->owner;
    int64_t ends_ns = atomic_load_explicit(&r->slice_ends_ns, memory_order_relaxed);
    if (ends_ns == NO_DEADLINE || clock_now_ns() < ends_ns)
        return FAULT_NONE;
    const attn_cancel_token *cancel = &e->schedule.launches[r->index].jobs[0]->cancel;
    pthread_mutex_lock(&e->lock);
    wake(reschedule(e));
    while (e->schedule.active != r->index && !attn_cancel_reason(cancel))
        pthread_cond_wait(&r->wake, &e->lock);
    pthread_mutex_unlock(&e->lock);
    return attn_cancel_reason(cancel);
}

// ---- Running a launch ----

// Counts down the time for which a short launch may keep other clients waiting. Estimates cannot
// foresee what a NaN search or a client's strides will cost.
typedef struct {
    const executor *owner;
    atomic_long left_ns, counted_ns;
} overrun_watch;

// A long gap between calls counts as only SLICE_NS, since the process may not have been running.
static fault_code cancel_if_overrun(void *context)
{
    overrun_watch *watch = context;
    if (atomic_load_explicit(&watch->owner->contended, memory_order_relaxed)) {
        int64_t now_ns = clock_now_ns();
        int64_t before_ns = atomic_load(&watch->counted_ns);
        if (now_ns - before_ns >= NS_PER_MS &&
            atomic_compare_exchange_strong(&watch->counted_ns, &before_ns, now_ns))
            atomic_fetch_sub(&watch->left_ns, min64(now_ns - before_ns, SLICE_NS));
    }
    return atomic_load(&watch->left_ns) < 0 ? FAULT_CANCELLED : FAULT_NONE;
}

static void mark_for_retry(job *work)
{
    work->result.code = FAULT_NONE;
    work->retry = true;
}

// On the CPU, the jobs of a launch that overruns restart as long jobs. A GPU's short launches are
// not watched, since other processes on the GPU can delay them for any time.
static void run_short(runner *r, const launch *l)
{
    int64_t allowed_ns = OVERRUN_NS + (int64_t)(OVERRUN_FACTOR * launch_estimate_ns(l));
    overrun_watch watch = {r->owner, allowed_ns};
    attn_cancel_token cancel = {
        .deadline_ns = NO_DEADLINE, .poll = cancel_if_overrun, .context = &watch};
    launch_run(r->backend, l, r->backend->gpu_count ? &attn_never_cancel : &cancel, &r->coalesced);
    for (int i = 0; i < l->count && watch.left_ns < 0; i++) {
        job *work = l->jobs[i];
        if (work->result.code == FAULT_CANCELLED && !attn_cancel_reason(&work->cancel)) {
            work->estimate_ns = (double)allowed_ns;
            mark_for_retry(work);
        }
    }
}

static void run_long(runner *r, const launch *l)
{
    attn_backend *original = r->owner->backend;
    attn_cancel_token pausing = {
        .deadline_ns = NO_DEADLINE, .poll = yield_if_preempted, .context = r};
    if (r->backend || (r->backend = original->clone(original, false, &l->jobs[0]->result)))
        launch_run(r->backend, l, &pausing, &r->coalesced);
}

// Under the lock. A long job that ran out of memory beside others restarts once there are fewer. It
// fails only if it has had the device to itself.
static void retry_if_out_of_memory(runner *r, job *work)
{
    if (work->result.code != FAULT_RESOURCE_EXHAUSTED || work->concurrency_limit == 1)
        return;
    int others = scheduler_long_jobs(&r->owner->schedule) - 1;
    if (others == 0 && r->index == SHORT_RUNNER + 1)
        return;
    work->concurrency_limit = (int)clamp64(
        others, 1, work->concurrency_limit ? work->concurrency_limit - 1 : MAX_RUNNERS);
    mark_for_retry(work);
}

static bool keeps_workspace(const runner *r, const launch *l)
{
    double workspace = 0;
    for (int i = 0; i < l->count; i++)
        workspace += l->jobs[i]->workspace;
    return r->index < PERMANENT_RUNNERS && workspace <= KEPT_WORKSPACE;
}

// ---- A runner's thread: each of these begins and ends under the lock ----

static void run_launch(runner *r)
{
    executor *e = r->owner;
    const launch *l = &e->schedule.launches[r->index];
    if (r->index == SHORT_RUNNER) {
        scheduler_coalesce(&e->schedule);
        update_contended(e);
    }
    pthread_mutex_unlock(&e->lock);
    (r->index == SHORT_RUNNER ? run_short : run_long)(r, l);
    if (r->backend && !keeps_workspace(r, l))
        r->backend->trim(r->backend, false);

    pthread_mutex_lock(&e->lock);
    if (r->index != SHORT_RUNNER)
        retry_if_out_of_memory(r, l->jobs[0]);
    int64_t now_ns = clock_now_ns();
    r->trim_ns = now_ns + IDLE_TRIM_NS;
    atomic_store_explicit(&r->slice_ends_ns, 0, memory_order_relaxed);
    scheduler_finish(&e->schedule, r->index, now_ns, &e->done);
    runner *next = reschedule(e);
    pthread_mutex_unlock(&e->lock);
    uv_async_send(&e->wake_loop);
    wake(next);
    pthread_mutex_lock(&e->lock);
}

// Destroying a GPU's clone waits for all running kernels, so a busy GPU is trimmed again later.
static void trim_runner(runner *r)
{
    executor *e = r->owner;
    bool idle = e->schedule.queue_count == 0;
    bool may_destroy = idle || e->backend->gpu_count == 0;
    r->trim_ns = may_destroy ? NO_DEADLINE : clock_now_ns() + IDLE_TRIM_NS;
    r->trimming = true;
    pthread_mutex_unlock(&e->lock);
    free(r->coalesced.sequences);
    r->coalesced = (attn_batch){0};
    if (r->backend)
        r->backend->trim(r->backend, idle);
    if (r->backend && r->index >= PERMANENT_RUNNERS && may_destroy) {
        r->backend->destroy(r->backend);
        r->backend = NULL;
    }
    if (idle)
        malloc_trim(0);
    pthread_mutex_lock(&e->lock);
    r->trimming = false;
}

static void *runner_main(void *argument)
{
    runner *r = argument;
    executor *e = r->owner;
    pthread_setname_np(pthread_self(), r->index == SHORT_RUNNER ? "attnd-short" : "attnd-long");
    pthread_mutex_lock(&e->lock);
    while (!e->stopping) {
        bool taken_inline = r->index == SHORT_RUNNER && e->is_inline;
        int64_t now_ns = clock_now_ns();
        if (taken_inline)
            r->trim_ns = now_ns + IDLE_TRIM_NS;
        if (e->schedule.launches[r->index].count > 0 && !taken_inline)
            run_launch(r);
        else if (r->trim_ns <= now_ns)
            trim_runner(r);
        else
            clock_cond_wait(&r->wake, &e->lock, r->trim_ns);
    }
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

// Under the lock, on the loop thread: a new thread inherits its creator's CPU affinity, and compute
// threads are pinned. On success the runner owns `clone`, which may be NULL.
static bool add_runner(executor *e, attn_backend *clone, fault *why)
{
    runner *r = &e->runners[e->schedule.runner_count];
    *r = (runner){e, e->schedule.runner_count, clone, .trim_ns = NO_DEADLINE};
    clock_cond_init(&r->wake);
    errno = pthread_create(&r->thread, NULL, runner_main, r);
    if (errno == 0) {
        e->schedule.runner_count++;
        return true;
    }
    fault_set_errno(why, FAULT_RESOURCE_EXHAUSTED, "cannot start the executor");
    pthread_cond_destroy(&r->wake);
    return false;
}

// If no thread can be started, the job waits, and the next sweep tries again.
static void add_runner_if_needed(executor *e)
{
    if (scheduler_needs_runner(&e->schedule))
        add_runner(e, NULL, &(fault){0});
}

// ---- The loop thread ----

// libuv may fold several wake-ups into one.
static void finish_jobs(uv_async_t *handle)
{
    executor *e = handle->data;
    for (;;) {
        pthread_mutex_lock(&e->lock);
        list *link = list_take(&e->done);
        pthread_mutex_unlock(&e->lock);
        if (!link)
            return;
        e->load--;
        job *work = CONTAINER_OF(link, job, link);
        work->finished(work);
    }
}

// Under the lock. An inline launch must be the only launch on a CPU device, be estimated at under
// inline_ns of one thread, and at worst stall the loop for a millisecond more.
static bool can_run_inline(const executor *e)
{
    const scheduler *s = &e->schedule;
    if (e->backend->gpu_count > 0 || s->active != SHORT_RUNNER || s->busy_end > SHORT_RUNNER + 1 ||
        e->runners[SHORT_RUNNER].trimming)
        return false;
    const launch *l = &s->launches[SHORT_RUNNER];
    if (launch_estimate_ns(l) * e->backend->threads >= (double)e->inline_ns)
        return false;
    double stall_ms = 0;
    for (int i = 0; i < l->count; i++)
        stall_ms += e->backend->worst_stall_ms(&l->jobs[i]->batch, l->jobs[i]->passes);
    return stall_ms <= 1;
}

static void run_inline(uv_idle_t *inline_handle);

// Under the lock. As reschedule, but a launch that can run inline is left to run_inline. Its runner
// is then woken only if it has to start a timed wait for trim_ns.
static runner *reschedule_or_inline(executor *e)
{
    runner *next = reschedule(e);
    if (!next || !can_run_inline(e))
        return next;
    e->is_inline = true;
    uv_idle_start(&e->inline_handle, run_inline);
    bool has_timeout = next->trim_ns != NO_DEADLINE;
    next->trim_ns = e->schedule.charged_ns + IDLE_TRIM_NS;
    return has_timeout ? NULL : next;
}

// Runs one launch in each iteration of the loop. By then the loop has read all the requests that
// have arrived, so they can coalesce. If the launch has grown too large, it goes to its runner.
static void run_inline(uv_idle_t *inline_handle)
{
    executor *e = inline_handle->data;
    runner *next = &e->runners[SHORT_RUNNER];
    uv_idle_stop(inline_handle);
    pthread_mutex_lock(&e->lock);
    scheduler_coalesce(&e->schedule);
    update_contended(e);
    if (can_run_inline(e)) {
        pthread_mutex_unlock(&e->lock);
        run_short(next, &e->schedule.launches[SHORT_RUNNER]);
        pthread_mutex_lock(&e->lock);
        scheduler_finish(&e->schedule, SHORT_RUNNER, clock_now_ns(), &e->done);
        e->is_inline = false;
        next = reschedule_or_inline(e);
    } else {
        e->is_inline = false;
    }
    pthread_mutex_unlock(&e->lock);
    wake(next);
    finish_jobs(&e->wake_loop);
}

// A running job polls its own cancel token. This polls those of the queued and paused jobs.
static void sweep(uv_timer_t *timer)
{
    executor *e = timer->data;
    pthread_mutex_lock(&e->lock);
    scheduler_sweep(&e->schedule, &e->done);
    add_runner_if_needed(e);
    wake(reschedule(e));
    for (int i = 0; i < e->schedule.busy_end; i++) {
        const launch *l = &e->schedule.launches[i];
        if (l->count > 0 && attn_cancel_reason(&l->jobs[0]->cancel))
            wake(&e->runners[i]);
    }
    pthread_mutex_unlock(&e->lock);
    finish_jobs(&e->wake_loop);
    if (e->load <= 1)
        uv_timer_stop(timer);
}

void executor_submit(executor *e, job_queue *queue, job *work)
{
    if (++e->load > 1 && !uv_is_active((uv_handle_t *)&e->sweep_timer))
        uv_timer_start(&e->sweep_timer, sweep, SWEEP_MS, SWEEP_MS);
    work->estimate_ns = e->backend->estimate_ns(e->backend, &work->batch, work->passes);
    pthread_mutex_lock(&e->lock);
    scheduler_add(&e->schedule, queue, work, clock_now_ns());
    add_runner_if_needed(e);
    runner *next = reschedule_or_inline(e);
    pthread_mutex_unlock(&e->lock);
    wake(next);
}

void executor_trim(executor *e)
{
    if (e->backend->gpu_count == 0)
        return;
    runner *r = &e->runners[SHORT_RUNNER];
    pthread_mutex_lock(&e->lock);
    if (r->trim_ns == NO_DEADLINE)
        r->trim_ns = 0;
    pthread_mutex_unlock(&e->lock);
    wake(r);
}

int64_t executor_load(const executor *e)
{
    return e->load;
}

scheduler_counts executor_counts(executor *e)
{
    pthread_mutex_lock(&e->lock);
    scheduler_counts counts = e->schedule.counts;
    pthread_mutex_unlock(&e->lock);
    return counts;
}

// ---- Starting and stopping ----

static bool add_permanent_runner(executor *e, fault *why)
{
    attn_backend *clone =
        e->backend->clone(e->backend, e->schedule.runner_count == SHORT_RUNNER, why);
    if (!clone)
        return false;
    pthread_mutex_lock(&e->lock);
    bool ok = add_runner(e, clone, why);
    pthread_mutex_unlock(&e->lock);
    if (!ok)
        clone->destroy(clone);
    return ok;
}

executor *executor_start(uv_loop_t *loop, attn_backend *backend, int64_t inline_ns, fault *why)
{
    executor *e = allocate(1, sizeof *e, "an executor", why);
    if (!e)
        return NULL;
    errno = -uv_async_init(loop, &e->wake_loop, finish_jobs);
    if (errno) {
        fault_set_errno(why, FAULT_RESOURCE_EXHAUSTED, "cannot start the executor");
        free(e);
        return NULL;
    }
    uv_timer_init(loop, &e->sweep_timer);
    uv_idle_init(loop, &e->inline_handle);
    e->wake_loop.data = e->sweep_timer.data = e->inline_handle.data = e;
    e->inline_ns = inline_ns;
    e->backend = backend;
    int64_t max_runners = backend->gpu_count ? MIN_RUNNERS : MAX_THREADS / backend->threads;
    scheduler_init(&e->schedule, 0, (int)clamp64(max_runners, MIN_RUNNERS, MAX_RUNNERS));
    list_init(&e->done);
    pthread_mutex_init(&e->lock, NULL);

    bool ok = true;
    for (int i = 0; i < PERMANENT_RUNNERS && ok; i++)
        ok = add_permanent_runner(e, why);
    if (ok)
        return e;
    executor_stop(e);
    return NULL;
}

static void on_handle_closed(uv_handle_t *handle)
{
    executor *e = handle->data;
    handle->data = NULL;
    if (e->sweep_timer.data || e->inline_handle.data || e->wake_loop.data)
        return;
    for (int i = 0; i < e->schedule.runner_count; i++)
        pthread_cond_destroy(&e->runners[i].wake);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

void executor_stop(executor *e)
{
    pthread_mutex_lock(&e->lock);
    e->stopping = true;
    pthread_mutex_unlock(&e->lock);
    for (runner *r = e->runners; r < e->runners + e->schedule.runner_count; r++) {
        wake(r);
        pthread_join(r->thread, NULL);
        if (r->backend)
            r->backend->destroy(r->backend);
        free(r->coalesced.sequences);
    }
    uv_close((uv_handle_t *)&e->inline_handle, on_handle_closed);
    uv_close((uv_handle_t *)&e->sweep_timer, on_handle_closed);
    uv_close((uv_handle_t *)&e->wake_loop, on_handle_closed);
}
