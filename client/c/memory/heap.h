// A client's heap: a best-fit allocator of blocks, carved from regions that the daemon maps too.
//
// Blocks outlive their heap, so that a result stays valid after its client closes. A call holds a
// reference to each block it uses, so none is reused while the daemon may still be writing to it.
// The heap does no I/O: it queues region updates, which the connection sends before each request.
//
// Device memory is stream-ordered, as in PyTorch's caching allocator: a region belongs to one
// stream. A block may be freed while kernels on that stream still use it, because its next user
// works on the same stream, and a call synchronizes its stream before the request is sent.
// Unmapping a device region waits for the whole device, and a training step empties and refills its
// regions every time. So an empty one is kept while it is usable, until a trim, or until a new
// region leaves more memory idle than the peak in use.
//
// After a fork, each process has its own contents of every block on the host. A region with little
// in it is copied for the child, and so is one that a call is using. Any other becomes private,
// copy-on-write memory in both processes, and is detached from the heap.
//
// Every function is safe from any thread, and in a forked child.
#pragma once

#include "base/fault.h"
#include "base/list.h"
#include "base/treap.h"
#include "client/c/memory/gpu.h"

typedef struct heap_block heap_block;

typedef struct {
    bool shared; // with the daemon; else the regions are private, and there are no updates
    bool closed;
    list regions, updates;
    treap free_blocks; // by size, of the regions that may be allocated from
    uint64_t last_id;
    // The bytes of the device regions that hold a block, and their peak since the last trim.
    int64_t device_busy, device_peak;
} heap;

// Where a block lies: its address in this process, and its region and offset for the daemon.
typedef struct {
    char *memory;
    uint64_t region;
    int64_t offset;
    location where;
} heap_address;

void heap_init(heap *h, bool shared);
// Stops using every region, because the socket has ended and a job from it may still write there. A
// region is freed with its last block. Until then, calls copy its blocks like any other memory.
void heap_detach_regions(heap *h);
// heap_detach_regions, after which allocations fail.
void heap_close(heap *h);

// Frees the regions that hold no block.
void heap_trim(heap *h);

typedef enum {
    FOR_USER,   // who frees it with heap_free
    FOR_STAGING // heap_find never returns it, and in steady state it takes nothing from malloc
} block_use;

heap_block *heap_allocate(heap *h, block_use use, location where, int64_t bytes, fault *why);
// A new reference to the heap's block that holds all of [begin, end), or NULL.
heap_block *heap_find(const heap *h, const char *begin, const char *end);
// Releases a staging block, or a reference from heap_find. Accepts NULL.
void heap_release(heap_block *block);
// Drops the user's reference to the block, of whichever heap, that starts at `memory`.
void heap_free(const void *memory);

heap_address heap_locate(const heap_block *block);

// What the daemon must be told: AddRegion, or with a descriptor of -1, DropRegion.
typedef struct {
    uint64_t region;
    int descriptor;
    location where;
    int64_t bytes;
    list link; // in the heap's queue
} region_update;

// Takes the oldest update, if there is one. The caller closes its descriptor. Dropped regions may
// be taken ahead of added ones.
bool heap_take_update(heap *h, bool only_dropped, region_update *update);

// Records that the daemon refused a region. Nothing more is allocated there.
void heap_mark_refused(heap *h, uint64_t id, const fault *why);
// Whether the block's region was refused, and if so why.
bool heap_is_refused(const heap_block *block, fault *why);

// For pthread_atfork.
void heap_before_fork(void);
void heap_after_fork(bool in_child);
