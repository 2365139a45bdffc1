#include "client/c/mapped/cache.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "attn/cpu/pages.h"
#include "base/mapping.h"
#include "proto/lifeline.h"

bool mapped_cache_describe(mapped_cache *cache, const Attnd__OpenCache *open, local_gpu gpu)
{
    *cache = (mapped_cache){.lifeline = -1, .gpu = gpu};
    fault ignored;
    int64_t count = (int64_t)open->n_layers;
    kv_layer_shape *shapes = allocate(count, sizeof *shapes, "a cache", &ignored);
    cache->layers = allocate(count, sizeof *cache->layers, "a cache", &ignored);
    cache->page_bytes = allocate(count, sizeof *cache->page_bytes, "a cache", &ignored);
    bool ok = shapes && cache->layers && cache->page_bytes;
    for (int64_t i = 0; i < count && ok; i++) {
        const Attnd__LayerShape *layer = open->layers[i];
        shapes[i] = (kv_layer_shape){layer->kv_heads, layer->head_dim, layer->v_head_dim,
                                     layer->window, layer->latent};
    }
    kv_config config = {.dtype = (attn_dtype)(ATTN_F32 + open->dtype - ATTND__DTYPE__FLOAT32),
                        .page_size = cache->page_size = open->page_size,
                        .layers = shapes,
                        .layer_count = cache->layer_count = count,
                        .format = (attn_kv_format)open->format,
                        .k_scale = open->k_scale,
                        .v_scale = open->v_scale};
    attn_backend layout = {.layer_bytes =
                               cache->gpu.local ? cuda_backend_layer_bytes : cpu_layer_bytes};
    if (ok)
        cache->group_count = kv_place_layers(&config, &layout, cache->layers, cache->page_bytes);
    free(shapes);
    return ok;
}

int mapped_cache_init(mapped_cache *cache, const Attnd__OpenCache *open, local_gpu gpu)
{
    int ends[2];
    if (!mapped_cache_describe(cache, open, gpu) ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        mapped_cache_destroy(cache);
        return -1;
    }
    cache->lifeline = ends[0];
    return ends[1];
}

static void unmap(const mapped_cache *cache, const attn_segment *segment)
{
    if (!segment->memory)
        close(segment->descriptor);
    else if (cache->gpu.local)
        cuda_local_unmap(cache->gpu.local, segment->memory, segment->bytes);
    else
        mapping_destroy(segment->memory, segment->bytes);
}

void mapped_cache_destroy(mapped_cache *cache)
{
    for (int64_t i = 0; i < cache->segment_count; i++)
        unmap(cache, &cache->segments[i].shared);
    if (cache->lifeline >= 0) {
        if (cache->gpu.local)
            lifeline_send_release(cache->lifeline);
        // A child that was made without fork's handlers may still have the descriptor.
        shutdown(cache->lifeline, SHUT_RDWR);
        close(cache->lifeline);
    }
    free(cache->segments);
    free(cache->layers);
    free(cache->page_bytes);
}

bool mapped_cache_has_ended(const mapped_cache *cache)
{
    return poll(&(struct pollfd){cache->lifeline, POLLRDHUP}, 1, 0) > 0;
}

static char *map(const mapped_cache *cache, int descriptor, int64_t bytes)
{
    if (cache->gpu.local)
        return cuda_local_map(cache->gpu.local, descriptor, bytes, &(fault){0});
    struct stat file;
    return fstat(descriptor, &file) == 0 && file.st_size >= bytes ? mapping_share(descriptor, bytes)
                                                                  : NULL;
}

// Returns whether it is mapped. If not it keeps its descriptor, since the shortage may pass.
static bool ensure_mapped(const mapped_cache *cache, attn_segment *segment)
{
    if (!segment->memory && (segment->memory = map(cache, segment->descriptor, segment->bytes))) {
        close(segment->descriptor);
        segment->descriptor = -1;
    }
    return segment->memory != NULL;
}

// It takes the descriptor. There must be room for the segment.
static void add_segment(mapped_cache *cache, segment_notice notice, int descriptor)
{
    if (notice.address < 0 || notice.bytes <= 0 || notice.bytes % HUGE_PAGE_BYTES != 0) {
        close(descriptor);
        return;
    }
    kv_segment *added = &cache->segments[cache->segment_count++];
    *added = (kv_segment){{NULL, notice.bytes, descriptor}, notice.address};
    ensure_mapped(cache, &added->shared);
}

// The daemon frees no page of a step that may be running, so no kernel uses it.
static void unmap_segment(mapped_cache *cache, int64_t address)
{
    int64_t kept = 0;
    for (int64_t i = 0; i < cache->segment_count; i++) {
        if (cache->segments[i].address == address)
            unmap(cache, &cache->segments[i].shared);
        else
            cache->segments[kept++] = cache->segments[i];
    }
    cache->segment_count = kept;
}

// Returns whether there was one, even if it could not be mapped.
static bool receive_segment(mapped_cache *cache)
{
    kv_segment *room = reserve_array(cache->segments, &cache->segment_capacity,
                                     cache->segment_count + 1, sizeof *room, "", &(fault){0});
    if (!room)
        return false;
    cache->segments = room;
    segment_notice notice;
    int descriptor;
    if (!lifeline_receive(cache->lifeline, &notice, &descriptor))
        return false;
    if (descriptor >= 0)
        add_segment(cache, notice, descriptor);
    else if (notice.bytes == 0)
        unmap_segment(cache, notice.address);
    return true;
}

void mapped_cache_update(mapped_cache *cache)
{
    while (receive_segment(cache))
        continue;
}

char *mapped_cache_page(mapped_cache *cache, int64_t group, int64_t address)
{
    if (address % CACHE_LINE != 0)
        return NULL;
    do {
        for (int64_t i = cache->segment_count - 1; i >= 0; i--) {
            kv_segment *segment = &cache->segments[i];
            if (address >= segment->address &&
                address - segment->address <= segment->shared.bytes - cache->page_bytes[group])
                return ensure_mapped(cache, &segment->shared)
                           ? segment->shared.memory + (address - segment->address)
                           : NULL;
        }
    } while (receive_segment(cache));
    return NULL;
}
