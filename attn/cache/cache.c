#include "attn/cache/cache.h"

#include <stdio.h>
#include <stdlib.h>

#include "attn/cache/token_ids.h"

static bool create_groups(kv_cache *cache, fault *why)
{
    const kv_config *config = &cache->config;
    int64_t page_bytes[KV_MAX_LAYERS] = {0};
    cache->group_count = kv_place_layers(config, cache->budget->backend, cache->layers, page_bytes);
    cache->prefixes =
        (prefix_tree){config->page_size, cache->group_count, cache->budget->table_memory};
    int64_t placements = cache->budget->backend->placements;
    cache->free_lists =
        allocate(cache->group_count * placements, sizeof *cache->free_lists, "a cache", why);
    if (cache->free_lists)
        cache->groups = allocate(cache->group_count, sizeof *cache->groups, "a cache", why);
    if (!cache->groups)
        return false;

    int64_t max_pages =
        config->max_tokens ? ceil_div(config->max_tokens, config->page_size) : INT64_MAX;
    for (int64_t layer = 0; layer < config->layer_count; layer++) {
        int64_t index = cache->layers[layer].group;
        kv_group *group = &cache->groups[index];
        group->layers++;
        if (cache->layers[layer].offset == 0) { // its first layer
            group->cache = cache;
            group->kv = cache->layers[layer].kv;
            group->window = config->layers[layer].window;
            page_pool_init(&group->pool, cache->budget, &group->kv, page_bytes[index], max_pages,
                           cache->free_lists + index * placements);
            group->pool.segments = config->mapped ? &cache->segments : NULL;
        }
    }
    return true;
}

kv_cache *kv_cache_create(page_budget *budget, const kv_config *config, fault *why)
{
    if (!kv_config_check(config, why))
        return NULL;
    kv_cache *cache = allocate(1, sizeof *cache, "a cache", why);
    if (!cache)
        return NULL;

    kv_layer_shape *shapes = allocate(config->layer_count, sizeof *shapes, "a cache", why);
    cache->budget = budget;
    cache->segments.backend = budget->backend;
    list_init(&cache->members);
    list_init(&cache->readers);
    cache->reader_changes = 1;
    cache->ids_left = KV_MAX_CACHE_IDS;
    cache->config = *config;
    cache->config.layers = shapes;
    cache->layers = allocate(config->layer_count, sizeof *cache->layers, "a cache", why);
    if (shapes && cache->layers) {
        memcpy(shapes, config->layers, (size_t)config->layer_count * sizeof *shapes);
        if (create_groups(cache, why))
            return cache;
    }
    kv_cache_destroy(cache);
    return NULL;
}

void kv_cache_destroy(kv_cache *cache)
{
    if (cache->groups) {
        prefix_forget_all(&cache->prefixes);
        for (int64_t group = 0; group < cache->group_count; group++)
            page_pool_destroy(&cache->groups[group].pool);
    }
    kv_segments_destroy(&cache->segments);
    free((void *)cache->config.layers);
    free(cache->layers);
    free(cache->groups);
    free(cache->free_lists);
    free(cache);
}

static bool same(const char *where, const char *name, int64_t has, int64_t wanted, fault *why)
{
    return has == wanted ||
           INVALID(why, "the cache exists with %s %ld%s, not %ld", name, has, where, wanted);
}

bool kv_cache_matches(const kv_cache *cache, const kv_config *config, fault *why)
{
    const kv_config *own = &cache->config;
    if (own->dtype != config->dtype)
        return INVALID(why, "the cache exists with dtype %s, not %s", attn_dtype_name(own->dtype),
                       attn_dtype_name(config->dtype));
    if (own->mapped != config->mapped)
        return INVALID(why, "the cache exists %s; all who open it must ask alike",
                       own->mapped ? "mapped, and this client does not ask for mapping"
                                   : "unmapped, and this client asks for mapping");
    static const char *const formats[] = {"its dtype", "float8_e4m3fn", "int8"};
    if (own->format != config->format)
        return INVALID(why, "the cache exists with its keys stored as %s, not %s",
                       formats[own->format], formats[config->format]);
    if (own->k_scale != config->k_scale || own->v_scale != config->v_scale)
        return INVALID(why, "the cache exists with k_scale %g and v_scale %g, not %g and %g",
                       (double)own->k_scale, (double)own->v_scale, (double)config->k_scale,
                       (double)config->v_scale);
    if (!same("", "layers", own->layer_count, config->layer_count, why) ||
        !same("", "page_size", own->page_size, config->page_size, why) ||
        !same("", "max_tokens", own->max_tokens, config->max_tokens, why) ||
        !same("", "rollback", own->rollback, config->rollback, why))
        return false;

    for (int64_t layer = 0; layer < own->layer_count; layer++) {
        const kv_layer_shape *has = &own->layers[layer];
        const kv_layer_shape *wanted = &config->layers[layer];
        char where[32];
        snprintf(where, sizeof where, " in layer %ld", layer);
        if (!same(where, "kv_heads", has->kv_heads, wanted->kv_heads, why) ||
            !same(where, "head_dim", has->head_dim, wanted->head_dim, why) ||
            !same(where, "v_head_dim", has->v_head_dim, wanted->v_head_dim, why) ||
            !same(where, "latent", has->latent, wanted->latent, why) ||
            !same(where, "window", has->window, wanted->window, why))
            return false;
    }
    return true;
}

int64_t kv_cache_page_bytes(const kv_cache *cache)
{
    int64_t bytes = 0;
    for (int64_t group = 0; group < cache->group_count; group++)
        bytes += cache->groups[group].pool.page_bytes;
    return max64(bytes, 1);
}

static placement_set set_of(int placement)
{
    return placement == ATTN_EVERY_PLACEMENT ? ALL_PLACEMENTS : 1UL << placement;
}

// Whether each group could take `pages` more: all in one placement or, with ATTN_EVERY_PLACEMENT,
// spread as a new sequence's would be.
static bool has_room(kv_cache *cache, int placement, int64_t pages, bool if_empty)
{
    page_need need = {0};
    for (int64_t group = 0; group < cache->group_count; group++) {
        page_tally tally;
        page_tally_begin(&tally, &cache->groups[group].pool);
        if (placement == ATTN_EVERY_PLACEMENT)
            page_tally_add(&tally, (attn_span){0, pages});
        else
            tally.pages[page_pool_free_list_in(tally.pool, placement)] = pages;
        page_need_add(&need, &tally);
    }
    return page_budget_has_room(cache->budget, &need, set_of(placement), if_empty);
}

// The most pages that the cache could take in equal shares for its groups, by bisection.
static int64_t max_pages_that_fit(kv_cache *cache, int placement, bool if_empty)
{
    int64_t fits = 0;
    int64_t too_many = page_budget_limit(cache->budget) / kv_cache_page_bytes(cache) + 1;
    while (too_many - fits > 1) {
        int64_t share = fits + (too_many - fits) / 2;
        if (has_room(cache, placement, share, if_empty))
            fits = share;
        else
            too_many = share;
    }
    return fits * cache->group_count;
}

kv_usage kv_cache_usage_in(kv_cache *cache, int placement)
{
    kv_usage usage = {.pages_free = max_pages_that_fit(cache, placement, false),
                      .pages_limit = max_pages_that_fit(cache, placement, true)};
    EACH_FREE_LIST (free_list, cache) {
        int parts = __builtin_popcountl(free_list->placements & set_of(placement));
        usage.pages_used += parts ? free_list->used : 0;
        usage.pages_evictable += parts ? free_list->evictable : 0;
        usage.bytes_used += parts * free_list->used * group->pool.page_bytes;
    }
    return usage;
}
