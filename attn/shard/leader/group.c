#include "attn/shard/leader/group.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define HEARTBEAT_SECONDS 1

void shard_group_lock(shard_group *group)
{
    pthread_mutex_lock(&group->mutex);
    for (uint64_t ticket = group->next_ticket++; group->turn != ticket;)
        pthread_cond_wait(&group->turn_changed, &group->mutex);
    pthread_mutex_unlock(&group->mutex);
}

void shard_group_unlock(shard_group *group)
{
    pthread_mutex_lock(&group->mutex);
    group->turn++;
    pthread_mutex_unlock(&group->mutex);
    pthread_cond_broadcast(&group->turn_changed);
}

// Marks the back end as broken, and makes the ranks leave. Returns false.
static bool abort_group(shard_group *group, const fault *why)
{
    group->backend->failure = *why;
    atomic_store(&group->backend->broken, true);
    shard_control_abort(&group->control, why);
    return false;
}

// ---- Command lists ----

static void clear_lists(const shard_group *group, shard_message *lists)
{
    for (int rank = 0; rank < group->ranks; rank++)
        lists[rank].count = 0;
}

static bool fill_empty_lists(const shard_group *group, shard_message *lists, shard_opcode opcode,
                             fault *why)
{
    for (int rank = 0; rank < group->ranks; rank++)
        if (lists[rank].count == 0 && !shard_command_add(&lists[rank], opcode, 0, why))
            return false;
    return true;
}

// A rank that gets no message for long concludes that the leader has stalled. So while some ranks
// execute a long list, the idle ones get a ping that carries the same extra time.
static bool execute(shard_group *group, shard_message *lists, int64_t extra_time_ns,
                    uint32_t *first_non_finite, fault *why)
{
    if (extra_time_ns > NS_PER_S && !fill_empty_lists(group, lists, SHARD_CMD_PING, why))
        return false;
    for (int rank = 0; rank < group->ranks; rank++)
        if (lists[rank].count > 0)
            ((shard_command_list_header *)lists[rank].bytes)->extra_time_ns = extra_time_ns;
    int64_t limit_ns = group->options.timeout_ns + extra_time_ns;
    return shard_control_call(&group->control, lists, limit_ns, first_non_finite, why) ||
           (fault_is_fatal(why) && abort_group(group, why));
}

// For a command without arguments. The caller holds the group's lock.
static void execute_on_all(shard_group *group, shard_opcode opcode)
{
    shard_message *lists = group->scratch_lists;
    fault ignored;
    clear_lists(group, lists);
    if (attn_check_healthy(group->backend, &ignored) &&
        fill_empty_lists(group, lists, opcode, &ignored))
        execute(group, lists, 0, &(uint32_t){0}, &ignored);
}

static bool send_slab_updates(shard_group *group, fault *why)
{
    shard_message *lists = group->scratch_lists;
    clear_lists(group, lists);
    if (!attn_check_healthy(group->backend, why) ||
        !shard_slabs_add_updates(&group->slabs, lists, group->ranks, why))
        return false;
    bool ok = execute(group, lists, 0, &(uint32_t){0}, why);
    if (!ok)
        shard_slabs_mark_all_dirty(&group->slabs);
    return ok;
}

bool shard_group_run(shard_group *group, shard_message *lists, int64_t extra_time_ns,
                     uint32_t *first_non_finite, fault *why)
{
    shard_group_lock(group);
    bool ok = send_slab_updates(group, why) &&
              execute(group, lists, extra_time_ns, first_non_finite, why);
    shard_group_unlock(group);
    clear_lists(group, lists);
    return ok;
}

bool shard_group_resize(shard_group *group, shard_message *lists, fault *why)
{
    shard_group_lock(group);
    bool ok =
        attn_check_healthy(group->backend, why) && execute(group, lists, 0, &(uint32_t){0}, why);
    shard_group_unlock(group);
    clear_lists(group, lists);
    return ok;
}

void shard_group_trim(shard_group *group)
{
    shard_group_lock(group);
    execute_on_all(group, SHARD_CMD_TRIM);
    shard_group_unlock(group);
}

// ---- The heartbeat ----

// False once the group is closing.
static bool sleep_until_heartbeat(shard_group *group)
{
    int64_t due_ns = clock_after(HEARTBEAT_SECONDS, NS_PER_S);
    pthread_mutex_lock(&group->mutex);
    while (!group->is_closing && clock_cond_wait(&group->closing, &group->mutex, due_ns))
        continue;
    bool is_open = !group->is_closing;
    pthread_mutex_unlock(&group->mutex);
    return is_open;
}

// Pings the ranks, so that an idle group notices a failed rank, and ranks notice a stalled leader.
static void *run_heartbeat(void *argument)
{
    shard_group *group = argument;
    pthread_setname_np(pthread_self(), "attnd-watchdog");
    while (sleep_until_heartbeat(group)) {
        shard_group_lock(group);
        send_slab_updates(group, &(fault){0});
        execute_on_all(group, SHARD_CMD_PING);
        shard_group_unlock(group);
    }
    return NULL;
}

// ---- Lifetime ----

static bool start(shard_group *group, fault *why)
{
    const shard_options *options = &group->options;
    int64_t limit_ns = options->timeout_ns + SHARD_START_NS;
    shard_init common = {.ranks = group->ranks, .timeout_ns = options->timeout_ns};
    if (!shard_load_nccl(&(int){0}, why) ||
        !shard_control_receive_hellos(&group->control, clock_now_ns() + limit_ns, why) ||
        !NCCL(why, ncclGetUniqueId, &common.id))
        return false;
    int64_t smallest = INT64_MAX;
    for (int rank = 0; rank < group->ranks; rank++)
        smallest = min64(smallest, group->control.gpus[rank].memory_bytes);
    group->backend->memory_bytes = smallest;
    common.kv_bytes = options->kv_bytes(options->context, smallest);

    shard_init inits[SHARD_MAX_RANKS];
    shard_message messages[SHARD_MAX_RANKS];
    for (int rank = 0; rank < group->ranks; rank++) {
        inits[rank] = common;
        inits[rank].rank = rank;
        messages[rank] = (shard_message){(char *)&inits[rank], sizeof common};
    }
    if (!shard_control_call(&group->control, messages, limit_ns, &(uint32_t){0}, why))
        return false;
    errno = pthread_create(&group->heartbeat, NULL, run_heartbeat, group);
    group->has_heartbeat = errno == 0;
    return group->has_heartbeat ||
           FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot start a thread");
}

bool shard_group_open(shard_group *group, const shard_options *options, const shard_member *members,
                      int count, attn_backend *backend, fault *why)
{
    group->options = *options;
    group->ranks = group->control.count = count;
    group->backend = backend;
    pthread_mutex_init(&group->mutex, NULL);
    pthread_mutex_init(&group->slabs.lock, NULL);
    pthread_cond_init(&group->turn_changed, NULL);
    clock_cond_init(&group->closing);
    for (int rank = 0; rank < count; rank++) {
        attn_gpu *gpu = &group->control.gpus[rank];
        group->control.links[rank] = members[rank].link;
        snprintf(gpu->name, sizeof gpu->name, "%s", members[rank].name);
        gpu->local = members[rank].ordinal >= 0;
    }
    return start(group, why) || abort_group(group, why);
}

// The ranks do not answer SHARD_CMD_EXIT.
static void dismiss(shard_group *group)
{
    shard_message *commands = group->scratch_lists;
    fault why;
    commands->count = 0;
    if (!shard_command_add(commands, SHARD_CMD_EXIT, 0, &why)) {
        abort_group(group, &why);
        return;
    }
    int64_t deadline_ns = clock_now_ns() + group->options.timeout_ns;
    for (shard_link **link = group->control.links; link < group->control.links + group->ranks;
         link++)
        (*link)->send(*link, commands->bytes, commands->count, deadline_ns, &why);
}

void shard_group_close(shard_group *group)
{
    pthread_mutex_lock(&group->mutex);
    group->is_closing = true;
    pthread_cond_signal(&group->closing);
    pthread_mutex_unlock(&group->mutex);
    if (group->has_heartbeat)
        pthread_join(group->heartbeat, NULL);
    if (!atomic_load(&group->backend->broken))
        dismiss(group);
    shard_control_free(&group->control);
    shard_slabs_free(&group->slabs);
    for (int rank = 0; rank < group->ranks; rank++)
        free(group->scratch_lists[rank].bytes);
}
