#include "client/c/memory/heap.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arith.h"
#include "client/c/memory/region_memory.h"

#define MAX_BLOCK_BYTES ((int64_t)1 << 46)
// The limit on resident memory in empty host regions. A new page costs both processes a page fault.
#define MAX_IDLE_HOST_BYTES GIB
// The limit on what a fork copies so that the parent's blocks stay shared. It takes about 20 ms.
#define MAX_FORK_COPY_BYTES (32 * MIB)

typedef struct {
    int64_t alignment;
    int64_t region_unit;
    int64_t growth; // a new region is at least 1 / growth of those in use, so that they stay few
} size_policy;

// A host region costs memory only where it has been touched, so it can be generous.
static size_policy size_policy_of(location where)
{
    return where.on_gpu ? (size_policy){256, 16 * MIB, 16} : (size_policy){64, 64 * MIB, 4};
}

typedef struct {
    heap *heap; // NULL once the region is detached
    list link;  // in its heap's regions, or in to_unmap
    uint64_t id;
    location where;
    // NULL unless shared. Its AddRegion is reused as its DropRegion, so that a drop cannot fail.
    region_update *update;
    region_memory memory;
    int64_t touched;     // the high-water mark of its blocks
    uint64_t peers;      // a bit for each other GPU that has been given access
    list blocks;         // free and used, by address
    list unused_structs; // unused heap_block structs
    int64_t used_bytes;
    int64_t call_references; // that calls hold to its blocks
    list shared_link;        // in shared_host_regions
    fault refusal;           // why the daemon refused it, if it did
} heap_region;

struct heap_block {
    heap_region *region;
    location where; // the region's
    list link;
    treap_node node; // in its heap's free_blocks, or in user_blocks
    char *begin, *end;
    int64_t references; // 0 if free
    bool for_user;      // allocated FOR_USER, and so in user_blocks
};

// One lock for all heaps, since a block may be freed after its heap has gone.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static treap user_blocks;                                                       // by address
static list shared_host_regions = {&shared_host_regions, &shared_host_regions}; // detached too
static list to_unmap = {&to_unmap, &to_unmap}; // device regions; empty whenever the lock is free

static void free_region(heap_region *region)
{
    region_memory_destroy(&region->memory);
    free(region);
}

// Unmapping waits for the device, so it is done outside the lock.
static void unlock_and_unmap(void)
{
    list pending;
    list_init(&pending);
    for (list *link; (link = list_take(&to_unmap));)
        list_append(&pending, link);
    pthread_mutex_unlock(&lock);
    for (list *link; (link = list_take(&pending));)
        free_region(CONTAINER_OF(link, heap_region, link));
}

static int64_t size_of(const heap_block *block)
{
    return block->end - block->begin;
}

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int compare_locations(location a, location b)
{
    int order = compare(a.on_gpu, b.on_gpu);
    order = order ? order : compare(a.device, b.device);
    return order ? order : compare((uintptr_t)a.stream, (uintptr_t)b.stream);
}

static heap_block *block_of(const treap_node *node)
{
    return node ? CONTAINER_OF(node, heap_block, node) : NULL;
}

static int compare_sizes(const treap_node *first, const treap_node *second)
{
    const heap_block *a = CONTAINER_OF(first, heap_block, node);
    const heap_block *b = CONTAINER_OF(second, heap_block, node);
    int order = compare_locations(a->where, b->where);
    order = order ? order : compare(size_of(a), size_of(b));
    return order ? order : compare((uintptr_t)a->begin, (uintptr_t)b->begin);
}

// Ranges that overlap are equal.
static int compare_ranges(const treap_node *first, const treap_node *second)
{
    const heap_block *a = CONTAINER_OF(first, heap_block, node);
    const heap_block *b = CONTAINER_OF(second, heap_block, node);
    return ((uintptr_t)a->begin >= (uintptr_t)b->end) - ((uintptr_t)a->end <= (uintptr_t)b->begin);
}

static heap_block *block_at(const char *address)
{
    heap_block probe = {.begin = (char *)address, .end = (char *)address + 1};
    const treap_node *next = treap_lower_bound(&user_blocks, &probe.node, compare_ranges);
    return next && compare_ranges(next, &probe.node) == 0 ? block_of(next) : NULL;
}

static bool is_usable(const heap_region *region)
{
    return region->heap && region->refusal.code == FAULT_NONE;
}

static bool can_allocate_from(const heap_region *region, location where)
{
    return is_usable(region) && compare_locations(region->where, where) == 0;
}

// ---- Blocks and regions ----

// Makes a free block available, if its region is usable. It must keep its size while it is indexed.
static void index_free_block(heap_block *block)
{
    if (is_usable(block->region))
        treap_insert(&block->region->heap->free_blocks, &block->node, compare_sizes);
}

static void unindex_free_block(heap_block *block)
{
    if (is_usable(block->region))
        treap_remove(&block->node);
}

// For a region that is about to become unusable.
static void unindex_free_blocks(heap_region *region)
{
    LIST_EACH (link, &region->blocks) {
        heap_block *block = CONTAINER_OF(link, heap_block, link);
        if (block->references == 0)
            unindex_free_block(block);
    }
}

// Creates a free block.
static heap_block *create_block(heap_region *region, char *begin, int64_t bytes, list *before,
                                fault *why)
{
    list *spare = list_take(&region->unused_structs);
    heap_block *block =
        spare ? CONTAINER_OF(spare, heap_block, link) : allocate(1, sizeof *block, "a block", why);
    if (block) {
        *block = (heap_block){.region = region, .where = region->where};
        block->begin = begin;
        block->end = begin + bytes;
        list_append(before, &block->link);
        index_free_block(block);
    }
    return block;
}

// Takes a region out of its heap. Queues its DropRegion, or cancels an AddRegion that is unsent.
static void detach_region(heap_region *region)
{
    unindex_free_blocks(region);
    list_remove(&region->link);
    region_update *update = region->update;
    if (update && update->descriptor >= 0) {
        close(update->descriptor);
        list_remove(&update->link);
        free(update);
    } else if (update) {
        list_append(&region->heap->updates, &update->link);
    }
    region->update = NULL;
    region->heap = NULL;
}

static void free_block_structs(list *blocks)
{
    for (list *link; (link = list_take(blocks));)
        free(CONTAINER_OF(link, heap_block, link));
}

// It must have no block in use. The caller ends with unlock_and_unmap.
static void destroy_region(heap_region *region)
{
    detach_region(region);
    list_remove(&region->shared_link);
    free_block_structs(&region->blocks);
    free_block_structs(&region->unused_structs);
    if (region->where.on_gpu)
        list_append(&to_unmap, &region->link);
    else
        free_region(region);
}

// Turns a region of shared_host_regions into ordinary memory, unless the daemon may be using it.
static bool make_private(heap_region *region)
{
    if (region->call_references > 0)
        return false;
    int64_t in_use = 0;
    LIST_EACH (link, &region->blocks) {
        const heap_block *block = CONTAINER_OF(link, heap_block, link);
        if (block->references == 0)
            region_memory_discard(&region->memory, block->begin, block->end);
        else
            in_use++;
    }
    if (!region_memory_unshare(&region->memory, in_use > 1))
        return false;
    list_remove(&region->shared_link);
    detach_region(region);
    return true;
}

static bool is_idle_on_gpu(const heap_region *region)
{
    return region->used_bytes == 0 && region->where.on_gpu;
}

// Tensors that keep growing, or moving to new streams, would leave behind regions that no later
// allocation can use. This frees the oldest.
static void evict_idle_device_regions(heap *h)
{
    int64_t idle = 0;
    LIST_EACH (link, &h->regions) {
        const heap_region *region = CONTAINER_OF(link, heap_region, link);
        idle += is_idle_on_gpu(region) ? region->memory.bytes : 0;
    }
    LIST_EACH (link, &h->regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, link);
        if (is_idle_on_gpu(region) && idle > h->device_peak) {
            idle -= region->memory.bytes;
            destroy_region(region);
        }
    }
}

static heap_region *create_region(heap *h, location where, int64_t bytes, fault *why)
{
    int descriptor;
    heap_region *region = allocate(1, sizeof *region, "a region", why);
    if (!region)
        return NULL;
    region_update *update = h->shared ? allocate(1, sizeof *update, "a region", why) : NULL;
    *region = (heap_region){.heap = h, .where = where, .update = update};
    if ((h->shared && !update) ||
        !region_memory_create(&region->memory, where, bytes, h->shared, &descriptor, why)) {
        free(update);
        free(region);
        return NULL;
    }
    region->id = ++h->last_id;
    list_init(&region->blocks);
    list_init(&region->unused_structs);
    list_init(&region->shared_link);
    list_append(&h->regions, &region->link);
    if (update) {
        *update = (region_update){region->id, descriptor, where, region->memory.bytes};
        list_append(&h->updates, &update->link);
    }
    if (h->shared && !where.on_gpu)
        list_append(&shared_host_regions, &region->shared_link);
    return region;
}

// Returns the one free block of a new region.
static heap_block *grow(heap *h, location where, int64_t bytes, fault *why)
{
    int64_t total = 0;
    LIST_EACH (link, &h->regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, link);
        bool outgrown = can_allocate_from(region, where) && !where.on_gpu;
        if (region->used_bytes == 0 && (outgrown || !is_usable(region)))
            destroy_region(region);
        else if (region->used_bytes > 0 && can_allocate_from(region, where))
            total += region->memory.bytes;
    }

    size_policy sizes = size_policy_of(where);
    bytes = round_up(max64(bytes, total / sizes.growth), sizes.region_unit);
    heap_region *region = create_region(h, where, bytes, why);
    return region ? create_block(region, region->memory.base, region->memory.bytes, &region->blocks,
                                 why)
                  : NULL;
}

// ---- Taking and releasing ----

// The best fit, which leaves the untouched end of a region for last.
static heap_block *find_free(heap *h, location where, int64_t bytes)
{
    heap_block probe = {.where = where, .end = (char *)bytes}; // NOLINT(performance-no-int-to-ptr)
    heap_block *best = block_of(treap_lower_bound(&h->free_blocks, &probe.node, compare_sizes));
    return best && compare_locations(best->where, where) == 0 ? best : NULL;
}

static heap_block *allocate_block(heap *h, location where, int64_t bytes, bool for_user, fault *why)
{
    heap_block *block = find_free(h, where, bytes);
    bool grows = !block;
    if (grows)
        block = grow(h, where, bytes, why);
    if (!block)
        return NULL;
    heap_region *region = block->region;
    if (size_of(block) > bytes &&
        !create_block(region, block->begin + bytes, size_of(block) - bytes, block->link.next, why))
        return NULL;
    unindex_free_block(block);
    block->end = block->begin + bytes;
    block->references = 1;
    block->for_user = for_user;
    if (for_user)
        treap_insert(&user_blocks, &block->node, compare_ranges);
    else
        region->call_references++;
    region->touched = max64(region->touched, block->end - region->memory.base);
    region->used_bytes += bytes;
    if (region->used_bytes == bytes && where.on_gpu) {
        h->device_busy += region->memory.bytes;
        h->device_peak = max64(h->device_peak, h->device_busy);
    }
    if (grows && where.on_gpu)
        evict_idle_device_regions(h);
    return block;
}

// Merges the neighbouring block at `link` into this one, if that neighbour is free.
static void merge_neighbour(heap_block *block, list *link)
{
    if (link == &block->region->blocks)
        return;
    heap_block *neighbour = CONTAINER_OF(link, heap_block, link);
    if (neighbour->references > 0)
        return;
    unindex_free_block(neighbour);
    if (neighbour->begin < block->begin)
        block->begin = neighbour->begin;
    else
        block->end = neighbour->end;
    list_remove(link);
    list_append(&block->region->unused_structs, link);
}

static bool exceeds_idle_host_limit(const heap *h)
{
    int64_t bytes = 0;
    LIST_EACH (link, &h->regions) {
        const heap_region *region = CONTAINER_OF(link, heap_region, link);
        bytes += region->used_bytes == 0 && !region->where.on_gpu ? region->touched : 0;
    }
    return bytes > MAX_IDLE_HOST_BYTES;
}

// Discards the pages that became wholly free when [begin, end) was merged into this free block.
static void discard_around(const heap_block *block, const char *begin, const char *end)
{
    int64_t page = sysconf(_SC_PAGESIZE);
    region_memory_discard(&block->region->memory, begin - min64(begin - block->begin, page),
                          end + min64(block->end - end, page));
}

static void release(heap_block *block)
{
    if (!block || --block->references > 0)
        return;
    if (block->for_user)
        treap_remove(&block->node);
    block->for_user = false;
    heap_region *region = block->region;
    region->used_bytes -= size_of(block);
    const char *begin = block->begin;
    const char *end = block->end;
    merge_neighbour(block, block->link.previous);
    merge_neighbour(block, block->link.next);
    index_free_block(block);
    if (!region->heap && !region->where.on_gpu) // nothing will use the space again
        discard_around(block, begin, end);

    if (region->used_bytes > 0)
        return;
    if (region->heap && region->where.on_gpu)
        region->heap->device_busy -= region->memory.bytes;
    if (!is_usable(region) || (!region->where.on_gpu && exceeds_idle_host_limit(region->heap)))
        destroy_region(region);
}

// ---- The interface, which takes the lock ----

void heap_init(heap *h, bool shared)
{
    *h = (heap){.shared = shared};
    list_init(&h->regions);
    list_init(&h->updates);
}

static bool take_update(heap *h, bool only_dropped, region_update *update)
{
    LIST_EACH (link, &h->updates) {
        region_update *queued = CONTAINER_OF(link, region_update, link);
        if (only_dropped && queued->descriptor >= 0)
            continue;
        list_remove(link);
        *update = *queued;
        queued->descriptor = -1;
        if (update->descriptor < 0)
            free(queued);
        return true;
    }
    return false;
}

void heap_detach_regions(heap *h)
{
    pthread_mutex_lock(&lock);
    h->device_busy = h->device_peak = 0;
    LIST_EACH (link, &h->regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, link);
        (region->used_bytes > 0 ? detach_region : destroy_region)(region);
    }
    for (region_update drop; take_update(h, true, &drop);)
        ;
    unlock_and_unmap();
}

void heap_close(heap *h)
{
    pthread_mutex_lock(&lock);
    h->closed = true;
    pthread_mutex_unlock(&lock);
    heap_detach_regions(h);

    // A shared region holds a descriptor, and the small results of many clients would use those up.
    // A large one stays as it is, since the change would cost time or memory in proportion.
    pthread_mutex_lock(&lock);
    LIST_EACH (link, &shared_host_regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, shared_link);
        if (!region->heap && region->used_bytes <= MAX_FORK_COPY_BYTES)
            make_private(region);
    }
    pthread_mutex_unlock(&lock);
}

void heap_trim(heap *h)
{
    pthread_mutex_lock(&lock);
    LIST_EACH (link, &h->regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, link);
        if (region->used_bytes == 0)
            destroy_region(region);
    }
    h->device_peak = h->device_busy;
    unlock_and_unmap();
}

heap_block *heap_allocate(heap *h, block_use use, location where, int64_t bytes, fault *why)
{
    if (!where.on_gpu && !host_memory_check_fits(bytes, why))
        return NULL;
    heap_block *block = NULL;
    pthread_mutex_lock(&lock);
    if (h->closed)
        fault_set(why, FAULT_UNAVAILABLE, "the client is closed");
    else if (bytes < 0 || bytes > MAX_BLOCK_BYTES)
        fault_set(why, FAULT_RESOURCE_EXHAUSTED, "cannot get %lu bytes for tensors",
                  (uint64_t)bytes);
    else
        block = allocate_block(h, where, round_up(max64(bytes, 1), size_policy_of(where).alignment),
                               use == FOR_USER, why);
    // A framework assumes that every GPU it uses has peer access to its tensors. It may have begun
    // to use a GPU since the region was made, so each allocation checks again.
    if (block && where.on_gpu)
        gpu_enable_peer_access(where.device, block->region->memory.base,
                               block->region->memory.bytes, &block->region->peers);
    unlock_and_unmap();
    return block;
}

heap_block *heap_find(const heap *h, const char *begin, const char *end)
{
    pthread_mutex_lock(&lock);
    heap_block *block = block_at(begin);
    if (block && block->region->heap == h && block->region->refusal.code == FAULT_NONE &&
        (uintptr_t)end <= (uintptr_t)block->end) {
        block->references++;
        block->region->call_references++;
    } else {
        block = NULL;
    }
    pthread_mutex_unlock(&lock);
    return block;
}

void heap_release(heap_block *block)
{
    if (!block)
        return;
    pthread_mutex_lock(&lock);
    block->region->call_references--;
    release(block);
    unlock_and_unmap();
}

void heap_free(const void *memory)
{
    pthread_mutex_lock(&lock);
    heap_block *block = block_at(memory);
    release(block && block->begin == memory ? block : NULL);
    unlock_and_unmap();
}

heap_address heap_locate(const heap_block *block)
{
    const heap_region *region = block->region;
    return (heap_address){block->begin, region->id, block->begin - region->memory.base,
                          region->where};
}

bool heap_take_update(heap *h, bool only_dropped, region_update *update)
{
    pthread_mutex_lock(&lock);
    bool any = take_update(h, only_dropped, update);
    pthread_mutex_unlock(&lock);
    return any;
}

void heap_mark_refused(heap *h, uint64_t id, const fault *why)
{
    pthread_mutex_lock(&lock);
    LIST_EACH (link, &h->regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, link);
        if (region->id != id)
            continue;
        unindex_free_blocks(region);
        region->refusal = *why;
    }
    pthread_mutex_unlock(&lock);
}

bool heap_is_refused(const heap_block *block, fault *why)
{
    pthread_mutex_lock(&lock);
    bool refused = block->region->refusal.code != FAULT_NONE;
    if (refused)
        *why = block->region->refusal;
    pthread_mutex_unlock(&lock);
    return refused;
}

// ---- Forks ----

static bool copy_for_child(heap_region *region)
{
    if (!region_memory_copy_begin(&region->memory))
        return false;
    LIST_EACH (link, &region->blocks) {
        const heap_block *block = CONTAINER_OF(link, heap_block, link);
        if (block->for_user)
            region_memory_copy_part(&region->memory, block->begin, block->end);
    }
    return true;
}

void heap_before_fork(void)
{
    pthread_mutex_lock(&lock);
    int64_t budget = MAX_FORK_COPY_BYTES;
    LIST_EACH (link, &shared_host_regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, shared_link);
        if (region->used_bytes == 0)
            continue;
        int64_t bytes = min64(region->used_bytes, region_memory_touched_bytes(&region->memory));
        if (bytes <= budget && copy_for_child(region))
            budget -= bytes;
        else if (!make_private(region))
            copy_for_child(region);
    }
}

void heap_after_fork(bool in_child)
{
    LIST_EACH (link, &shared_host_regions) {
        heap_region *region = CONTAINER_OF(link, heap_region, shared_link);
        region_memory_copy_end(&region->memory, in_child);
        if (in_child)
            list_remove(link);
    }
    pthread_mutex_unlock(&lock);
}
