#include "client/c/remote/step_runner.h"

#include "base/clock.h"

static void become_runner(mapped_step *step)
{
    step->is_running = true;
    step->runner = pthread_self();
}

// Waits until no layer of a step runs in this process.
static bool await_layer(channel *ch, const mapped_set *set, attnd_id id, fault *why)
{
    for (const mapped_step *step; (step = mapped_find_step(set, id)) && step->is_running;) {
        if (pthread_equal(step->runner, pthread_self())) // in its runtime's `interrupted`
            return INVALID(why, "this thread is in the middle of a layer of the step");
        pthread_cond_wait(&ch->progress, &ch->lock);
    }
    return true;
}

bool step_runner_begin(channel *ch, mapped_set *set, attnd_id id, mapped_step **step, fault *why)
{
    if (mapped_find_step(set, id))
        channel_look_for_hang_up(ch);
    bool ok;
    while ((ok = await_layer(ch, set, id, why)) && (*step = mapped_find_step(set, id)) &&
           (*step)->awaited &&
           (ok = clock_now_ns() < (*step)->deadline_ns || channel_fail_unanswered(ch, why)))
        channel_await_progress(ch, (*step)->deadline_ns);
    if (!ok)
        *step = NULL;
    else if (*step)
        become_runner(*step);
    return ok;
}

attnd_id step_runner_end(channel *ch, mapped_step *step)
{
    attnd_id aborted = step->aborts_after_layer && step->is_listed ? step->id : 0;
    mapped_step_end_layer(step);
    pthread_cond_broadcast(&ch->progress);
    return aborted;
}

bool step_runner_defer_abort(mapped_set *set, attnd_id id)
{
    mapped_step *step = mapped_find_step(set, id);
    bool defers = step && step->is_running && pthread_equal(step->runner, pthread_self());
    if (defers)
        step->aborts_after_layer = true;
    return defers;
}

bool step_runner_await_kernels(channel *ch, mapped_set *set, attnd_id id, bool commits, fault *why)
{
    if (!await_layer(ch, set, id, why))
        return false;
    mapped_step *step = mapped_find_step(set, id);
    if (!step || !step->fence.event)
        return true;
    become_runner(step);
    pthread_mutex_unlock(&ch->lock);
    bool ok = mapped_step_finish(step, why);
    pthread_mutex_lock(&ch->lock);
    step_runner_end(ch, step);
    return ok || !commits;
}
