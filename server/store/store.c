#include "server/store/store.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"

kv_step timed_out_step = {.timed_out = true};

void store_init(cache_store *store, uv_loop_t *loop, quota *limits, block_cache *blocks,
                attn_backend *const *backends, int device_count, const settings *config)
{
    *store = (cache_store){.loop = loop,
                           .limits = limits,
                           .block_cache = blocks,
                           .device_count = device_count,
                           .is_private = config->is_private,
                           .forbids_mapping = config->forbid_mapping,
                           .drops_prefixes = config->drop_prefixes,
                           .caches = {.kind = "cache", .quota = &limits[LIMIT_CACHES]}};
    for (int i = 0; i < device_count; i++)
        store->budgets[i] = (page_budget){
            backends[i], memory_size_bytes(config->kv_memory, backends[i]->memory_bytes),
            .table_memory = &limits[LIMIT_TABLE_MEMORY]};
    tenants_init(&store->tenants, limits, store->budgets, device_count);
    list_init(&store->clients);
    list_init(&store->orphans);
    handle_set_init(&store->handles, loop);
    deadline_timer_init(&store->step_timer, loop);
    spill_space_init(&store->offloads, loop, &store->tenants, config);
    store->spillers = (spiller_set){&store->offloads, blocks};
    spiller_set_init(&store->spillers);
}

bool store_open_snapshots(cache_store *store, const settings *config, const endpoint *addresses,
                          const endpoint *bound, fault *why)
{
    if (store->writer || !(*config->snapshot_dir || config->snapshot_dir_auto))
        return true;
    const char *path = config->snapshot_dir;
    char default_path[PATH_MAX];
    if (config->snapshot_dir_auto) {
        endpoint fixed[MAX_LISTENERS];
        int count = 0;
        for (int i = 0; i < config->listen.count; i++)
            if (snapshot_address_is_fixed(&addresses[i]))
                fixed[count++] = addresses[i];
        if (count == 0 && bound)
            fixed[count++] = *bound;
        snapshot_default_path(default_path, fixed, count);
        path = default_path;
        if (!bound && (access(path, F_OK) != 0 || snapshot_dir_is_in_use(path)))
            return true;
    }
    snapshot_context context = {store->loop, &store->handles, store->device_count,
                                store->budgets->backend};
    store->writer = snapshot_writer_open(&store->snapshots, context, &store->offloads, path,
                                         config->snapshot_dir_auto, why);
    return store->writer != NULL;
}

tenant_usage store_tenant_usage(const cache_store *store, const tenant *owner)
{
    tenant_usage usage = {.spill_bytes = owner->in_memory.bytes + owner->on_disk.bytes,
                          .spilled_prefix_bytes = spiller_bytes(owner->spiller),
                          .spill_limit = spill_space_share(&store->offloads, owner),
                          .cache_limit =
                              tenants_even_part(&store->tenants, store->caches.quota->limit)};
    for (int device = 0; device < store->device_count; device++) {
        usage.kv_bytes += page_budget_taken(&owner->budgets[device]);
        usage.kv_limit += page_budget_limit(&owner->budgets[device]);
    }
    return usage;
}

void store_trim(cache_store *store)
{
    ID_MAP_EACH (entry, &store->caches)
        page_budget_free_spares(((named_cache *)entry->object)->kv->budget);
}

// ---- Stopping ----

void store_begin_stop(cache_store *store)
{
    store->handles.stopping = true;
    if (store->writer)
        snapshot_dir_mark_stopping(&store->snapshots.dir, store->handles.named > 0);
}

bool store_final_save(cache_store *store, void (*on_batch)(void *context, int64_t bytes),
                      void *context, fault *why)
{
    bool saved = !store->writer || snapshot_writer_save_all(store->writer, on_batch, context, why);
    spiller_set_drain(&store->spillers);
    return saved;
}

static void destroy_cache(void *object)
{
    named_cache *cache = object;
    cache->tenant->caches--;
    kv_cache_destroy(cache->kv);
    free(cache->named);
    free(cache);
}

void store_destroy(cache_store *store)
{
    mappings_abandon(&store->orphans);
    store->handles.on_close = NULL; // so that no snapshot is deleted
    ID_MAP_EACH (entry, &store->caches) {
        named_cache *cache = entry->object;
        while (cache->named_count > 0) // from the end, so that no name moves
            handle_close(&store->handles, cache->named[cache->named_count - 1]);
    }
    id_map_destroy(&store->caches, destroy_cache);
    spiller_set_destroy(&store->spillers);
    snapshot_writer_close(store->writer);
}

// ---- Clients ----

void store_client_begin(store_client *client, cache_store *store)
{
    *client = (store_client){.store = store,
                             .sequences = {"sequence", &store->limits[LIMIT_CLIENT_SEQUENCES]},
                             .steps = {"step", &store->limits[LIMIT_CLIENT_STEPS]},
                             .tasks = {store->loop, store->block_cache}};
    list_init(&client->mappings);
    list_append(&store->clients, &client->link);
}

bool store_client_authenticate(store_client *client, const char *token, fault *why)
{
    tenant_set *tenants = &client->store->tenants;
    int index =
        tenants->file ? tenant_file_find(tenants->file, token, client->token_digest, why) : 0;
    if (index < 0) {
        log_event(LOG_WARNING, "refused a client: %s", why->message);
        return false;
    }
    tenant *owner = tenants->file ? &tenants->at[index] : &tenants->everyone;
    quota *clients = &owner->limits[LIMIT_CONNECTIONS];
    if (clients->used >= clients->limit)
        return REFUSE(clients, why, FAULT_RESOURCE_EXHAUSTED,
                      "%s --max-connections of %ld is used up", quota_owner_text(clients),
                      quota_root(clients)->limit);
    quota_add(clients, 1);
    client->tenant = owner;
    client->tasks.memory = &owner->limits[LIMIT_REQUEST_MEMORY];
    return true;
}

bool store_client_check_token(const store_client *client, fault *why)
{
    const tenant_file *file = client->store->tenants.file;
    return !client->tenant ||
           tenant_file_find_digest(file, client->token_digest) == client->tenant->index ||
           FAIL(why, FAULT_PERMISSION_DENIED, "the client's token for tenant %s has been withdrawn",
                client->tenant->name);
}

// Without a fingerprint, nothing says that two clients run the same model.
uint64_t store_prefix_scope(const store_client *client, const named_cache *cache)
{
    return *cache->fingerprint ? 0 : (uintptr_t)client;
}

void store_client_end(store_client *client)
{
    ID_MAP_EACH (entry, &client->steps)
        if (entry->object != &timed_out_step)
            mappings_leave_step(&client->mappings, entry->object);
    id_map_destroy(&client->steps, NULL);
    handle_drop_holder(&client->store->handles, &client->sequences);
    // Its private prefixes must go, since the next client may have the same address.
    ID_MAP_EACH (entry, &client->store->caches) {
        const named_cache *cache = entry->object;
        if (!*cache->fingerprint)
            prefix_forget(
                prefix_scope(&cache->kv->prefixes, store_prefix_scope(client, cache), false));
    }
    list_remove(&client->link);
    if (!client->tenant)
        return;
    quota *connections = &client->tenant->limits[LIMIT_CONNECTIONS];
    quota_release(connections, 1);
    mappings_leave(&client->mappings, &client->store->orphans, client->store->loop, connections);
}

// ---- Named caches ----

// For a new cache: the device that its snapshots were saved from, or else the one with the fewest
// of the tenant's caches.
static int choose_device(const cache_store *store, const tenant *owner, const char *name)
{
    int saved_from = snapshots_device_for(&store->snapshots, owner, name);
    if (saved_from >= 0)
        return saved_from;
    int caches[MAX_GPUS] = {0};
    ID_MAP_EACH (entry, &store->caches) {
        const named_cache *cache = entry->object;
        caches[cache->device] += cache->tenant == owner;
    }
    int best = 0;
    for (int device = 1; device < store->device_count; device++)
        best = caches[device] < caches[best] ? device : best;
    return best;
}

static bool check_cache_count(const cache_store *store, const tenant *owner, fault *why)
{
    quota *all = store->caches.quota;
    int64_t limit = tenants_even_part(&store->tenants, all->limit);
    return store->tenants.non_operators == 1 || owner->caches < limit ||
           REFUSE(all, why, FAULT_RESOURCE_EXHAUSTED,
                  "the tenant has %ld caches, which is its part of the daemon's %ld", limit,
                  all->limit);
}

static bool can_label_cache(const cache_store *store)
{
    int64_t labelled = 0;
    ID_MAP_EACH (entry, &store->caches)
        labelled += ((const named_cache *)entry->object)->labelled;
    return labelled < MAX_LABELLED_CACHES;
}

static named_cache *create_cache(cache_store *store, tenant *owner, const char *name,
                                 const char *fingerprint, const kv_config *config, int device,
                                 fault *why)
{
    uint64_t id = owner->last_cache_id + 1;
    if (!check_cache_count(store, owner, why) || !id_map_reserve(&store->caches, id, why) ||
        (!store->drops_prefixes && !spiller_set_add(&store->spillers, owner, why)))
        return NULL;
    named_cache *cache = allocate(1, sizeof *cache, "a cache", why);
    kv_cache *kv = cache ? kv_cache_create(&owner->budgets[device], config, why) : NULL;
    if (!kv) {
        free(cache);
        return NULL;
    }
    kv->block_cache = store->block_cache;
    *cache =
        (named_cache){id, owner, .kv = kv, .device = device, .labelled = can_label_cache(store)};
    snprintf(cache->name, sizeof cache->name, "%s", name);
    snprintf(cache->fingerprint, sizeof cache->fingerprint, "%s", fingerprint);
    id_map_add(&store->caches, id, cache);
    owner->last_cache_id = id;
    owner->caches++;
    snapshots_restore(&store->snapshots, cache);
    return cache;
}

static bool check_match(const named_cache *cache, const char *fingerprint, const kv_config *config,
                        fault *why)
{
    if (strcmp(cache->fingerprint, fingerprint) != 0)
        return INVALID(why, "the cache exists with the fingerprint '%s', not '%s'",
                       cache->fingerprint, fingerprint);
    return kv_cache_matches(cache->kv, config, why);
}

static bool check_can_map(const cache_store *store, int device, mapping_request mapping, fault *why)
{
    const attn_backend *backend = store->budgets[device].backend;
    if (store->forbids_mapping)
        return FAIL(why, FAULT_UNSUPPORTED,
                    "the daemon has --forbid-mapping, so no cache is mapped");
    if (!backend->segments)
        return FAIL(
            why, FAULT_UNSUPPORTED,
            "a cache on the shards %s cannot be mapped; only one on the CPU or on one GPU can",
            backend->device);
    return mapping.is_local ||
           FAIL(why, FAULT_UNSUPPORTED, "a cache can be mapped only over a Unix socket");
}

static named_cache *find_by_name(const cache_store *store, const tenant *owner, const char *name,
                                 int device)
{
    ID_MAP_EACH (entry, &store->caches) {
        named_cache *cache = entry->object;
        if (cache->tenant == owner && strcmp(cache->name, name) == 0 &&
            (device < 0 || cache->device == device))
            return cache;
    }
    return NULL;
}

named_cache *store_open_cache(store_client *client, const char *name, const char *fingerprint,
                              kv_config config, mapping_request mapping, int device, fault *why)
{
    cache_store *store = client->store;
    named_cache *cache = find_by_name(store, client->tenant, name, device);
    if (device < 0)
        device = cache ? cache->device : choose_device(store, client->tenant, name);
    config.mapped = mapping.choice == MAPPING_ON;
    if (config.mapped && !check_can_map(store, device, mapping, why))
        return NULL;
    // A private daemon's clients are one program, which trusts itself.
    if (store->is_private && !config.mapped && mapping.choice != MAPPING_OFF)
        config.mapped = cache ? cache->kv->config.mapped
                              : mapping.choice == MAPPING_IF_PRIVATE &&
                                    check_can_map(store, device, mapping, &(fault){0});
    if (cache)
        return check_match(cache, fingerprint, &config, why) ? cache : NULL;
    cache = create_cache(store, client->tenant, name, fingerprint, &config, device, why);
    const attn_backend *backend = store->budgets[device].backend;
    if (cache && config.mapped && backend->gpu_count > 0)
        cache->mapped_gpu = uuid_format(backend->gpus->uuid);
    return cache;
}

named_cache *store_find_cache(const store_client *client, uint64_t id, fault *why)
{
    named_cache *cache = id_map_find(&client->store->caches, id, why);
    if (cache && cache->tenant == client->tenant)
        return cache;
    id_map_not_found(&client->store->caches, id, why);
    return NULL;
}

static void on_segment_freed(void *owner, const kv_segments *segments, int64_t address)
{
    cache_store *store = owner;
    const kv_cache *cache = CONTAINER_OF(segments, kv_cache, segments);
    LIST_EACH (link, &store->clients)
        mapping_send_freed(mapping_find(&CONTAINER_OF(link, store_client, link)->mappings, cache),
                           address);
}

bool store_map_cache(store_client *client, named_cache *cache, const char *page_layout,
                     int lifeline, fault *why)
{
    if (!cache->kv->config.mapped)
        return INVALID(why, "the cache '%s' is not a mapped one", cache->name);
    const char *own = cache->kv->budget->backend->segments->page_layout;
    if (strcmp(page_layout, own) != 0)
        return FAIL(why, FAULT_UNSUPPORTED, "page_layout is not the device's, which is %s", own);
    cache->kv->segments.on_freed = on_segment_freed;
    cache->kv->segments.owner = client->store;
    return mapping_add(&client->mappings, cache->kv, lifeline, client->store->limits, why);
}

static bool check_unused(const named_cache *cache, fault *why)
{
    if (cache->kv->sequences > 0 || cache->kv->steps > 0)
        return INVALID(why, "the cache '%s' still has %ld sequences and %ld open steps",
                       cache->name, cache->kv->sequences, cache->kv->steps);
    return cache->kv->background_uses == 0 ||
           INVALID(why,
                   "the cache '%s' is still writing out a sequence, or moving pages; try again",
                   cache->name);
}

typedef struct {
    background_task task;
    store_client *client;
    uint64_t id;
} drop_task;

static task_state try_to_drop(background_task *task)
{
    const drop_task *op = (drop_task *)task;
    cache_store *store = op->client->store;
    named_cache *cache = store_find_cache(op->client, op->id, &task->why);
    if (!cache)
        return TASK_FAILED;
    // Any other cache's step can be evicting its prefixes, which the caller cannot know.
    prefix_spiller *spiller = cache->tenant->spiller;
    if (cache->kv->background_uses > 0 && spiller && spiller->holds_pages)
        return task_wait(task, &spiller->waiting, try_to_drop);
    if (!check_unused(cache, &task->why))
        return TASK_FAILED;
    LIST_EACH (link, &store->clients)
        mapping_close(mapping_find(&CONTAINER_OF(link, store_client, link)->mappings, cache->kv));
    id_map_remove(&store->caches, cache->id);
    destroy_cache(cache);
    return TASK_DONE;
}

task_state store_drop_cache(store_client *client, uint64_t id, task_callback done, fault *why)
{
    drop_task *op = task_create(&client->tasks, sizeof *op, done, why);
    if (!op)
        return TASK_FAILED;
    op->client = client;
    op->id = id;
    return task_start(&op->task, try_to_drop(&op->task), why);
}
