#include "server/store/offload.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "attn/cache/offload.h"
#include "base/log.h"

static int create_on_disk(const char *folder, fault *why)
{
    int descriptor = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    char path[PATH_MAX];
    // Not every file system has O_TMPFILE.
    if (descriptor < 0 && snprintf(path, sizeof path, "%s/spill-XXXXXX", folder) < PATH_MAX &&
        (descriptor = mkostemp(path, O_CLOEXEC)) >= 0)
        unlink(path);
    if (descriptor < 0)
        fault_set_errno(why, FAULT_RESOURCE_EXHAUSTED, "cannot create a file in --spill-dir %s",
                        folder);
    return descriptor;
}

int spill_space_create_file(const spill_space *space, bool on_disk, fault *why)
{
    if (on_disk)
        return create_on_disk(space->folder, why);
    int descriptor = memfd_create("attnd-spill", MFD_CLOEXEC);
    if (descriptor < 0)
        fault_set_errno(why, FAULT_RESOURCE_EXHAUSTED, "cannot get memory to spill to");
    return descriptor;
}

void spill_space_init(spill_space *space, uv_loop_t *loop, const tenant_set *tenants,
                      const settings *config)
{
    *space = (spill_space){.memory = {loop, memory_size_bytes(config->spill_memory, 0)},
                           .disk = {loop, memory_size_bytes(config->spill_disk, 0)},
                           .folder = *config->spill_dir ? config->spill_dir : NULL,
                           .tenants = tenants};
    list_init(&space->waiting_for_pages);
}

bool spill_space_check(const spill_space *space, fault *why)
{
    if (!space->folder)
        return true;
    if (mkdir(space->folder, S_IRWXU) != 0 && errno != EEXIST)
        return FAIL_ERRNO(why, FAULT_UNAVAILABLE, "cannot create --spill-dir %s", space->folder);
    int descriptor = create_on_disk(space->folder, why);
    return descriptor >= 0 && close(descriptor) == 0;
}

void spill_space_write_begins(spill_space *space, sequence_handle *handle)
{
    if (handle)
        handle->writes++;
    space->writes++;
}

void spill_space_write_ends(spill_space *space, sequence_handle *handle)
{
    if (handle)
        handle->writes--;
    space->writes--;
    task_wake_all(&space->waiting_for_pages);
}

// Each spill file takes a descriptor, so they get at most a quarter of those that may be open.
int64_t spill_space_file_share(const spill_space *space)
{
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) == 0
               ? tenants_even_part(space->tenants, (int64_t)(files.rlim_cur / 4))
               : INT64_MAX;
}

static bool may_open_file(const spill_space *space, const tenant *owner)
{
    return owner->in_memory.files + owner->on_disk.files < spill_space_file_share(space);
}

int64_t spill_tier_share(const spill_tier *tier, const tenant *owner)
{
    return (int64_t)((double)tier->limit * owner->share);
}

int64_t spill_space_share(const spill_space *space, const tenant *owner)
{
    return spill_tier_share(&space->memory, owner) +
           (space->folder ? spill_tier_share(&space->disk, owner) : 0);
}

static bool fits_in_memory(const spill_space *space, const tenant *owner, int64_t bytes)
{
    return bytes <= spill_tier_share(&space->memory, owner) - owner->in_memory.bytes;
}

static bool fits(const spill_space *space, const tenant *owner, int64_t bytes)
{
    return fits_in_memory(space, owner, bytes) ||
           (space->folder && bytes <= spill_tier_share(&space->disk, owner) - owner->on_disk.bytes);
}

// Accounts for a new file or, with a sign of -1, for one that has gone.
static void count_file(spill_account *account, int64_t bytes, int64_t sign)
{
    account->bytes += sign * bytes;
    account->files += sign;
    account->tier->taken += sign * bytes;
    account->tier->files += sign;
}

static void dispose(const kv_backing *backing)
{
    spill_account *account = backing->owner;
    count_file(account, backing->bytes, -1);
    async_close(account->tier->loop, backing->descriptor);
}

bool offload_begin(offload *op, spill_space *space, sequence_handle *handle, fault *why)
{
    tenant *owner = handle->cache->tenant;
    const char *where = *owner->name ? " in the tenant's share" : "";
    int64_t bytes = kv_file_bytes(handle->kv);
    if (space->memory.limit == 0 && !space->folder)
        return FAIL(why, FAULT_UNSUPPORTED,
                    "the daemon has nowhere to offload to; give it --spill-memory or --spill-dir");
    if (!fits(space, owner, bytes))
        return FAIL(
            why, FAULT_RESOURCE_EXHAUSTED,
            "the sequence takes %ld bytes, and --spill-memory and --spill-disk have no such "
            "room left%s",
            bytes, where);
    if (!may_open_file(space, owner))
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED,
                    "offloaded sequences have a quarter of the files that the daemon may open%s; "
                    "raise its limit on open files",
                    where);

    *op = (offload){.space = space, .to_disk = !fits_in_memory(space, owner, bytes)};
    op->backing = kv_backing_create(-1, handle->kv->cache->group_count, why);
    op->frozen = op->backing ? kv_sequence_freeze(handle->kv, why) : NULL;
    if (!op->frozen) {
        kv_backing_release(op->backing);
        return false;
    }
    spill_account *account = op->to_disk ? &owner->on_disk : &owner->in_memory;
    account->tier = op->to_disk ? &space->disk : &space->memory;
    count_file(account, bytes, 1);
    op->backing->bytes = bytes;
    op->backing->owner = account;
    op->backing->dispose = dispose;
    op->handle = handle_retain(handle);
    spill_space_write_begins(space, handle);
    return true;
}

bool offload_write(offload *op, fault *why)
{
    kv_backing *backing = op->backing;
    backing->descriptor = spill_space_create_file(op->space, op->to_disk, why);
    return backing->descriptor >= 0 && kv_file_write(backing, op->frozen, &(kv_labels){0}, why);
}

bool offload_end(offload *op, bool written, bool even_if_reserved)
{
    spill_tier *tier = op->to_disk ? &op->space->disk : &op->space->memory;
    tier->written += written;
    tier->failed += !written;
    kv_sequence *kv = op->handle->kv;
    bool still_idle = kv && !kv->step && (even_if_reserved || !kv->reserved);
    if (written && still_idle && !kv->offloaded && kv->version == op->frozen->version)
        kv_sequence_offload(kv, kv_backing_retain(op->backing));
    bool released = !kv || kv->offloaded;
    kv_backing_release(op->backing);
    kv_sequence_close(op->frozen);
    spill_space_write_ends(op->space, op->handle);
    handle_release(op->handle);
    return released;
}

// ---- Choosing victims, to make room for a step ----

static bool has_room(const spill_space *space, const tenant *owner, int64_t bytes)
{
    return fits(space, owner, bytes) && may_open_file(space, owner);
}

// Accounts for a sequence's file in a scratch copy of its tenant. Returns whether it fits.
static bool plan_file(const spill_space *space, tenant *planned, const kv_sequence *kv)
{
    int64_t bytes = kv_file_bytes(kv);
    bool fitted = has_room(space, planned, bytes);
    spill_account *account =
        fits_in_memory(space, planned, bytes) ? &planned->in_memory : &planned->on_disk;
    account->bytes += bytes;
    account->files++;
    return fitted;
}

// Drops the victims that free no page. Returns whether the spill space has room for the rest.
static bool keep_victims(const spill_space *space, const tenant *owner, offload_batch *victims)
{
    tenant planned = *owner;
    bool fitted = true;
    int64_t kept = 0;
    for (const offload *victim = victims->at; victim < victims->at + victims->count; victim++)
        if (kv_sequence_frees_pages(victim->handle->kv)) {
            fitted &= plan_file(space, &planned, victim->handle->kv);
            victims->at[kept++] = *victim;
        }
    victims->count = kept;
    return fitted;
}

// Scans the idle sequences in LRU order until the shortage would be over, and lists the victims.
static bool find_victims(spill_space *space, const void *mark, const named_cache *cache,
                         bool exclusive, offload_batch *victims)
{
    page_budget *budget = cache->kv->budget;
    tenant planned = *cache->tenant;
    int64_t capacity = victims->count = 0;
    victim_scan scan;
    victim_scan_begin(&scan, budget, exclusive);
    if (!has_room(space, &planned, 1))
        return false;
    LIST_EACH (link, &budget->idle) {
        const kv_sequence *kv = CONTAINER_OF(link, kv_sequence, queue);
        sequence_handle *handle = kv->owner;
        if (handle->writes > 0 || handle->mark == mark || !fits(space, &planned, kv_file_bytes(kv)))
            continue;
        bool frees_pages = kv_sequence_scan(kv, &scan);
        if (exclusive && !frees_pages)
            continue;
        offload *at = reserve_array(victims->at, &capacity, victims->count + 1, sizeof *at,
                                    "victims", &(fault){0});
        if (!at)
            return false;
        victims->at = at;
        at[victims->count++].handle = handle;
        if (frees_pages && !plan_file(space, &planned, kv))
            return false;
        if (!page_budget_positive(budget, scan.shortage))
            return keep_victims(space, cache->tenant, victims);
    }
    return false;
}

// Sequences with unshared pages are tried first, since forks free the pages that they share only if
// all of them are offloaded.
bool offload_batch_begin(offload_batch *batch, spill_space *space, const named_cache *cache,
                         const void *mark)
{
    *batch = (offload_batch){0};
    bool enough = find_victims(space, mark, cache, true, batch) ||
                  find_victims(space, mark, cache, false, batch);
    int64_t count = enough ? batch->count : 0;
    for (batch->count = 0; batch->count < count; batch->count++) {
        offload *next = &batch->at[batch->count];
        fault why;
        if (!offload_begin(next, space, next->handle, &why)) {
            log_event(LOG_WARNING, "cannot spill a sequence: %s", why.message);
            break;
        }
    }
    if (batch->count == 0)
        free(batch->at);
    return batch->count > 0;
}

bool offload_batch_write(offload_batch *batch, fault *why)
{
    while (batch->written < batch->count && offload_write(&batch->at[batch->written], why))
        batch->written++;
    return batch->written == batch->count;
}

bool offload_batch_end(offload_batch *batch)
{
    bool any = false;
    for (int64_t i = 0; i < batch->count; i++)
        any |= offload_end(&batch->at[i], i < batch->written, false);
    free(batch->at);
    return any;
}
