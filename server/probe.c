#include "server/probe.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdalign.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "attn/cpu/cpu.h"
#include "base/clock.h"
#include "server/metrics/http.h"

// ---- Running work in child processes ----

typedef bool isolated_work(void *state, fault *why);

// A process that is stuck in a driver may not die even of SIGKILL.
#define KILL_WAIT_SECONDS 10

// Lives in memory that the parent and the child share.
typedef struct {
    enum { RUNNING, SUCCEEDED, FAILED } outcome;
    fault why;
    alignas(max_align_t) char state[];
} child_result;

_Noreturn static void run_child(isolated_work *work, child_result *result, pid_t parent)
{
    http_after_fork_in_child();
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
        result->outcome = work(result->state, &result->why) ? SUCCEEDED : FAILED;
    _exit(0);
}

typedef struct {
    child_result *result; // or NULL
    pid_t pid;            // positive once it has been started
    int pipe_end;         // nothing is written to the pipe: it closes when the child ends
} child;

static bool wait_for_close(int pipe_end, int64_t deadline_ns)
{
    int ready;
    do
        ready = poll(&(struct pollfd){pipe_end, POLLIN}, 1, clock_ms_until(deadline_ns));
    while (ready <= 0 && clock_now_ns() < deadline_ns);
    return ready > 0;
}

static bool wait_for_child(const child *c, int64_t deadline_ns, double seconds, fault *why)
{
    const child_result *result = c->result;
    bool in_time = wait_for_close(c->pipe_end, deadline_ns);
    if (!in_time)
        kill(c->pid, SIGKILL);
    int status = 0;
    if (in_time || wait_for_close(c->pipe_end, clock_after(KILL_WAIT_SECONDS, NS_PER_S)))
        waitpid(c->pid, &status, 0);
    close(c->pipe_end);

    if (!in_time)
        return FAIL(why, FAULT_DEADLINE_EXCEEDED, "it did not finish in %g s", seconds);
    if (WIFSIGNALED(status))
        return FAIL(why, FAULT_UNAVAILABLE, "it crashed: %s", strsignal(WTERMSIG(status)));
    if (result->outcome == RUNNING)
        return FAIL(why, FAULT_UNAVAILABLE, "it exited with status %d", WEXITSTATUS(status));
    *why = result->outcome == SUCCEEDED ? (fault){FAULT_NONE} : result->why;
    return result->outcome == SUCCEEDED;
}

static bool start_child(child *c, isolated_work *work, const void *state, size_t state_bytes,
                        fault *why)
{
    child_result *result = mmap(NULL, sizeof *result + state_bytes, PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (result == MAP_FAILED)
        return NO_MEMORY(why, "a child process");
    c->result = result;
    memcpy(result->state, state, state_bytes);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot make a pipe");
    fflush(NULL); // or a library that calls exit() in the child would print it all again
    pid_t parent = getpid();
    c->pid = fork();
    if (c->pid == 0)
        run_child(work, result, parent);
    bool ok = c->pid > 0 || FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot start a process");
    c->pipe_end = ends[0];
    close(ends[1]);
    if (!ok)
        close(ends[0]);
    return ok;
}

// Runs `count` children in parallel. Each gets a copy of its element of `states`, which is copied
// back however the child ended.
static bool run_in_children(isolated_work *work, void *states, int64_t state_bytes, int count,
                            double seconds, fault *why)
{
    child children[MAX_GPUS] = {0};
    size_t bytes = (size_t)state_bytes;
    bool ok = true;
    http_before_fork();
    for (int i = 0; i < count; i++)
        ok &= start_child(&children[i], work, (char *)states + i * state_bytes, bytes, &why[i]);
    http_after_fork_in_parent();

    int64_t deadline_ns = clock_now_ns() + (int64_t)(seconds * NS_PER_S);
    for (int i = 0; i < count; i++) {
        const child *c = &children[i];
        if (c->pid > 0)
            ok &= wait_for_child(c, deadline_ns, seconds, &why[i]);
        if (c->result) {
            memcpy((char *)states + i * state_bytes, c->result->state, bytes);
            munmap(c->result, sizeof(child_result) + bytes);
        }
    }
    return ok;
}

// ---- The probes ----

static bool describe_gpu(void *state, fault *why)
{
    probed_gpu *gpu = state;
    int count = gpu->count = cuda_device_count(why);
    if (count == 0)
        return false;
    if (gpu->ordinal >= count)
        return FAIL(why, FAULT_UNAVAILABLE, "there is no such device; the last is cuda:%d",
                    count - 1);
    return cuda_describe(gpu->ordinal, &gpu->device, why);
}

bool probe_gpus(const settings *config, const int *ordinals, int count, probed_gpu *found,
                fault *why)
{
    for (int i = 0; i < count; i++)
        found[i] = (probed_gpu){ordinals[i]};
    return run_in_children(describe_gpu, found, sizeof *found, count, config->check_timeout, why);
}

unsigned probe_families(const settings *config, const cuda_device *device, fault *why)
{
    unsigned runnable = device->families & config->cuda_families;
    unsigned families = cuda_families_for(runnable, config->invariant);
    if (runnable && !families)
        fault_set(why, FAULT_UNSUPPORTED,
                  "--invariant cannot use the wgmma kernels, and --cuda-kernels names no others");
    if (!runnable)
        fault_set(why, FAULT_UNSUPPORTED, "%s is sm_%d, which %s", device->name, device->capability,
                  device->families ? "does not run the family that --cuda-kernels names"
                                   : "is too old for attnd's kernels");
    return families;
}

typedef struct {
    const settings *config;
    kernel_set kernels;
    check_depth depth;
    check_progress progress;
} test_task;

static bool run_self_test(void *state, fault *why)
{
    test_task *task = state;
    const kernel_set *kernels = &task->kernels;
    cuda_options options = {kernels->ordinal, 1U << kernels->family, task->config->invariant,
                            task->config->hang_timeout};
    const char *verdict = task->config->verdict; // NULL in `attnd serve`
    if (!kernels->isa && verdict && *verdict) {  // only a worker plans calls on the GPU
        snprintf(task->progress.running, sizeof task->progress.running, "a plan on the GPU");
        if (!cuda_check_device_plan(&options, why))
            return false;
        *task->progress.running = '\0';
    }
    attn_backend *backend = kernels->isa
                                ? cpu_backend_create(kernels->isa, task->config->threads, why)
                                : cuda_backend_create(&options, why);
    if (!backend)
        return false;
    bool ok = check_backend(backend, task->depth, &task->progress, why);
    backend->destroy(backend);
    return ok;
}

bool probe_kernels(const settings *config, const kernel_set *kernels, int count, check_depth depth,
                   check_progress *progress, fault *why)
{
    test_task tasks[MAX_GPUS] = {0};
    for (int i = 0; i < count; i++)
        tasks[i] = (test_task){config, kernels[i], depth};
    bool ok =
        run_in_children(run_self_test, tasks, sizeof *tasks, count, config->check_timeout, why);
    for (int i = 0; i < count; i++) {
        progress[i] = tasks[i].progress;
        const char *running = progress[i].running;
        fault cause = why[i];
        if (cause.code)
            fault_set(&why[i],
                      cause.code == FAULT_RESOURCE_EXHAUSTED ? cause.code : FAULT_UNAVAILABLE,
                      "%s%s%s", running, *running ? ": " : "", cause.message);
    }
    return ok;
}
