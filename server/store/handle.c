#include "server/store/handle.h"

#include <stdlib.h>

#include "base/log.h"

#define DEFAULT_LEASE_MS 3600000
#define MAX_LEASE_MS ((uint64_t)1 << 42) // over a century
// In one cache, so that a list of them fits in one reply.
#define MAX_NAMED 65536

// In a client's map, its address replaces a sequence that another client has taken over.
static char lost;

// ---- Names ----

// The index of the first sequence whose name does not sort before this one.
static int64_t position_of(const named_cache *cache, const char *name)
{
    attn_span range = {0, cache->named_count};
    while (range.begin < range.end) {
        int64_t middle = (range.begin + range.end) / 2;
        if (strcmp(cache->named[middle]->name, name) < 0)
            range.begin = middle + 1;
        else
            range.end = middle;
    }
    return range.begin;
}

sequence_handle *handle_find_named(const named_cache *cache, const char *name, fault *why)
{
    int64_t at = position_of(cache, name);
    if (at < cache->named_count && strcmp(cache->named[at]->name, name) == 0)
        return cache->named[at];
    fault_set(why, FAULT_SEQUENCE_LOST, "the cache '%s' has no sequence named '%s'", cache->name,
              name);
    return NULL;
}

static bool reserve_name(named_cache *cache, sequence_naming naming, fault *why)
{
    if (!text_check_name(naming.name, "the sequence's name", 0, why))
        return false;
    if (!*naming.name)
        return naming.lease_ms == 0 || INVALID(why, "only a named sequence has a lease");
    if (handle_find_named(cache, naming.name, why))
        return INVALID(why, "the cache '%s' already has a sequence named '%s'; resume that",
                       cache->name, naming.name);
    if (cache->named_count == MAX_NAMED)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "a cache can have at most %d named sequences",
                    MAX_NAMED);
    sequence_handle **room = reserve_array(cache->named, &cache->named_capacity,
                                           cache->named_count + 1, sizeof(void *), "a name", why);
    if (room)
        cache->named = room;
    return room != NULL;
}

static void add_name(sequence_handle *handle)
{
    named_cache *cache = handle->cache;
    int64_t at = position_of(cache, handle->name);
    memmove(cache->named + at + 1, cache->named + at,
            (size_t)(cache->named_count++ - at) * sizeof(void *));
    cache->named[at] = handle;
}

static void remove_name(const sequence_handle *handle)
{
    named_cache *cache = handle->cache;
    int64_t at = position_of(cache, handle->name);
    memmove(cache->named + at, cache->named + at + 1,
            (size_t)(--cache->named_count - at) * sizeof(void *));
}

// ---- Leases ----

void handle_set_init(handle_set *set, uv_loop_t *loop)
{
    list_init(&set->detached);
    deadline_timer_init(&set->lease_timer, loop);
}

static void expire_leases(deadline_timer *timer, int64_t now_ns)
{
    handle_set *set = CONTAINER_OF(timer, handle_set, lease_timer);
    for (priority_node *next; !set->stopping && (next = set->expiries.first);) {
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): handle_close takes it out of the queue
        if (next->key > now_ns) {
            deadline_timer_arm(timer, next->key, expire_leases);
            return;
        }
        sequence_handle *handle = CONTAINER_OF(next, sequence_handle, expiry);
        log_event(LOG_INFO, "the lease of '%s' in '%s' has run out", handle->name,
                  handle->cache->name);
        handle_close(set, handle);
    }
}

static void start_lease(handle_set *set, sequence_handle *handle)
{
    handle->holder = NULL;
    priority_add(&set->expiries, &handle->expiry,
                 clock_after((uint64_t)handle->lease_ms, NS_PER_MS), 0);
    list_append(&set->detached, &handle->link);
    deadline_timer_arm(&set->lease_timer, handle->expiry.key, expire_leases);
}

static void end_lease(handle_set *set, sequence_handle *handle)
{
    if (!list_empty(&handle->link))
        priority_remove(&set->expiries, &handle->expiry);
    list_remove(&handle->link);
}

// ---- Holders ----

static void attach(handle_set *set, sequence_handle *handle, id_map *holder, uint64_t id)
{
    end_lease(set, handle);
    handle->holder = holder;
    handle->id = id;
    id_map_add(holder, id, handle);
}

void handle_replace(sequence_handle *handle, kv_sequence *kv)
{
    if (handle->kv)
        kv->commits = handle->kv->commits;
    kv_sequence_close(handle->kv);
    handle->kv = kv;
    kv->owner = handle;
    handle->last_extend = (extend_record){0};
}

bool handle_check_new(named_cache *cache, sequence_naming naming, id_map *holder, uint64_t id,
                      fault *why)
{
    return reserve_name(cache, naming, why) && (!holder || id_map_reserve(holder, id, why));
}

sequence_handle *handle_create(handle_set *set, named_cache *cache, kv_sequence *kv,
                               sequence_naming naming, id_map *holder, uint64_t id, fault *why)
{
    size_t name_bytes = strlen(naming.name) + 1;
    sequence_handle *handle =
        kv && handle_check_new(cache, naming, holder, id, why)
            ? allocate(1, (int64_t)(sizeof *handle + name_bytes), "a sequence", why)
            : NULL;
    if (!handle) {
        kv_sequence_close(kv);
        return NULL;
    }
    quota_add(cache->kv->budget->table_memory, sizeof *handle); // unchecked: `kv` had room
    handle->cache = cache;
    memcpy(handle->name, naming.name, name_bytes);
    uint64_t lease_ms = naming.lease_ms < MAX_LEASE_MS ? naming.lease_ms : MAX_LEASE_MS;
    handle->lease_ms = lease_ms ? (int64_t)lease_ms : DEFAULT_LEASE_MS;
    list_init(&handle->link);
    handle_replace(handle, kv);
    handle->saved.device = cache->device;
    set->named += *handle->name != 0;
    if (*handle->name)
        add_name(handle);
    if (holder)
        attach(set, handle, holder, id);
    else
        start_lease(set, handle);
    return handle;
}

sequence_handle *handle_find(const id_map *holder, uint64_t id, fault *why)
{
    void *found = id_map_find(holder, id, why);
    if (found == &lost)
        fault_set(why, FAULT_SEQUENCE_LOST, "another client has taken the sequence over");
    else if (!found)
        why->code = FAULT_SEQUENCE_LOST;
    return found == &lost ? NULL : found;
}

bool handle_forget_lost(id_map *holder, uint64_t id)
{
    fault unknown;
    bool is_lost = id_map_find(holder, id, &unknown) == &lost;
    if (is_lost)
        id_map_remove(holder, id);
    return is_lost;
}

bool handle_fence_step(sequence_handle *handle, fault *why)
{
    if (!handle->kv->step)
        return true;
    kv_sequence *fork = kv_sequence_fork(handle->kv, why);
    if (!fork)
        return false;
    handle->kv->taken_over = true;
    handle_replace(handle, fork);
    return true;
}

bool handle_take_over(handle_set *set, sequence_handle *handle, id_map *holder, uint64_t id,
                      fault *why)
{
    if (handle->is_closing)
        return FAIL(why, FAULT_SEQUENCE_LOST, "the sequence '%s' is being closed", handle->name);
    if (!id_map_reserve(holder, id, why) || !handle_fence_step(handle, why))
        return false;
    kv_sequence_end_reservation(handle->kv);
    if (handle->holder)
        id_map_replace(handle->holder, handle->id, &lost);
    attach(set, handle, holder, id);
    return true;
}

void handle_detach(handle_set *set, sequence_handle *handle)
{
    id_map_remove(handle->holder, handle->id);
    kv_sequence_end_reservation(handle->kv);
    start_lease(set, handle);
}

void handle_close(handle_set *set, sequence_handle *handle)
{
    if (handle->holder)
        id_map_remove(handle->holder, handle->id);
    if (*handle->name)
        remove_name(handle);
    set->named -= *handle->name != 0;
    end_lease(set, handle);
    if (set->on_close)
        set->on_close(set->observer, handle);
    else
        saved_file_clear(&handle->saved);
    kv_sequence_close(handle->kv);
    handle->kv = NULL;
    quota_release(handle->cache->kv->budget->table_memory, sizeof *handle);
    if (handle->references == 0)
        free(handle);
}

void handle_drop_holder(handle_set *set, id_map *holder)
{
    for (const id_entry *last; (last = id_map_last(holder));) {
        sequence_handle *handle = last->object;
        if (!handle_forget_lost(holder, last->id))
            (*handle->name ? handle_detach : handle_close)(set, handle);
    }
    id_map_destroy(holder, NULL);
}

sequence_handle *handle_retain(sequence_handle *handle)
{
    handle->references++;
    return handle;
}

void handle_release(sequence_handle *handle)
{
    if (--handle->references == 0 && !handle->kv)
        free(handle);
}

int64_t handle_lease_left_ms(const sequence_handle *handle)
{
    if (!*handle->name)
        return 0;
    return handle->holder ? handle->lease_ms
                          : max64(handle->expiry.key - clock_now_ns(), 0) / NS_PER_MS;
}

void saved_file_clear(saved_file *saved)
{
    kv_backing_release(saved->backing);
    saved->backing = NULL;
    *saved->name = 0;
    saved->is_intact = false;
}
