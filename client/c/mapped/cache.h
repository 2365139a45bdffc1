// A cache's memory as this process has mapped it, and its lifeline: see MapCache in attnd.proto.
#pragma once

#include "attn/cache/config.h"
#include "attn/cache/segments.h"
#include "client/c/local/gpu.h"
#include "proto/attnd.pb-c.h"

typedef struct {
    int lifeline;
    local_gpu gpu; // that its pages are on, if any
    // [segment_count], in order of address. One that could not be mapped yet has a descriptor
    // instead of memory.
    kv_segment *segments;
    int64_t segment_count, segment_capacity;
    kv_layer *layers;    // [layer_count]
    int64_t *page_bytes; // [group_count]
    int64_t layer_count, group_count, page_size;
} mapped_cache;

// For a cache that the daemon has opened with this request: only its layout, with no lifeline.
// Destroy it after a failure too.
bool mapped_cache_describe(mapped_cache *cache, const Attnd__OpenCache *open, local_gpu gpu);
// Likewise, with one. Returns the daemon's end of the
// lifeline, which the caller sends and closes, or -1.
int mapped_cache_init(mapped_cache *cache, const Attnd__OpenCache *open, local_gpu gpu);
// No kernel may be using its memory.
void mapped_cache_destroy(mapped_cache *cache);

// Whether the daemon has dropped the cache, or has refused the mapping.
bool mapped_cache_has_ended(const mapped_cache *cache);
// Maps the segments that have arrived, and unmaps those that the daemon has freed.
void mapped_cache_update(mapped_cache *cache);
// A page of this group, in a segment that it maps now if need be. NULL unless all of it is in one.
char *mapped_cache_page(mapped_cache *cache, int64_t group, int64_t address);
