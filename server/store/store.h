// The store: all cache policy. It belongs to the loop thread, and knows nothing of the wire.
//
// This file has the store itself, its clients and its named caches. A front end makes a
// store_client for each of its clients, and acts only through that: here, in sequences.h and in
// steps.h. Reports, such as the metrics, read the store's counts directly.
//
// The other modules are the store's parts: limits, tenants, sequence handles with their leases,
// mappings, offloading, spilled prefixes, and snapshots. Pages, prefix caching and eviction are in
// attn/cache.
#pragma once

#include "server/store/mappings.h"
#include "server/store/prefix_spill.h"
#include "server/store/snapshot_writer.h"

// Clients choose how many caches there are, so at most this many at a time get their own series in
// the metrics. The others are summed under an empty name. A cache never changes between the two,
// or counters would jump.
#define MAX_LABELLED_CACHES 64

typedef struct {
    uv_loop_t *loop;
    quota *limits;            // [LIMIT_COUNT], the daemon's
    block_cache *block_cache; // for what lasts only as long as a request or a step
    page_budget budgets[MAX_GPUS];
    int device_count;

    tenant_set tenants;
    id_map caches; // of named_cache, for all tenants
    list clients;  // of store_client
    list orphans;  // of cache_mapping: those of ended clients that may still be running steps
    bool is_private, forbids_mapping, drops_prefixes;
    handle_set handles;
    deadline_timer step_timer; // for idle steps: see steps.c
    spill_space offloads;
    spiller_set spillers;
    snapshot_writer *writer; // NULL if there is no snapshot folder
    snapshot_set snapshots;  // then all zeros
    prefix_counts all_prefixes, unlabelled_prefixes;
} cache_store;

// `limits`, `blocks`, the back ends and the settings must outlive the store, which must not move.
void store_init(cache_store *store, uv_loop_t *loop, quota *limits, block_cache *blocks,
                attn_backend *const *backends, int device_count, const settings *config);
// Opens the snapshot folder that the settings name, if any. Reading a folder takes a while, so call
// it before listening on `addresses`, with a NULL `bound`. Call it again afterwards, with the
// address of the first listener. The default folder may be settled only then: the previous daemon
// on the address may still create it or hold it, and port 0 is no address.
bool store_open_snapshots(cache_store *store, const settings *config, const endpoint *addresses,
                          const endpoint *bound, fault *why);
// Frees the slabs that are kept for reuse.
void store_trim(cache_store *store);
// The daemon is about to close its listeners and save the named sequences.
void store_begin_stop(cache_store *store);
// Saves all named sequences, once the clients have ended, and runs the loop until that is done. It
// logs its progress and each failure, and calls `on_batch` before it writes each batch of files.
bool store_final_save(cache_store *store, void (*on_batch)(void *context, int64_t bytes),
                      void *context, fault *why);
// Its clients must have ended. The snapshots stay on the disk.
// The tenants stay too: whoever called tenants_adopt destroys them.
void store_destroy(cache_store *store);

typedef struct {
    int64_t kv_bytes, kv_limit; // over all devices
    int64_t spill_bytes, spilled_prefix_bytes, spill_limit;
    int64_t cache_limit;
} tenant_usage;

tenant_usage store_tenant_usage(const cache_store *store, const tenant *owner);

// ---- Clients ----

// One client's state in the store. A front end owns the struct, which must not move.
typedef struct {
    cache_store *store;
    list link;                // in store->clients
    tenant *tenant;           // NULL until it has authenticated; it may start no operation before
    uint8_t token_digest[32]; // SHA-256
    id_map sequences;         // of sequence_handle, by the ids that the client chose
    id_map steps;             // of kv_step, likewise
    list mappings;            // of cache_mapping
    task_runner tasks;
} store_client;

// In a client's `steps`, this replaces a step that was aborted for idling. It is only read.
extern kv_step timed_out_step;

void store_client_begin(store_client *client, cache_store *store);
// Gives the client the token's tenant, and counts it against that tenant's connections. A daemon
// without a --tenant-file accepts any token.
bool store_client_authenticate(store_client *client, const char *token, fault *why);
// After a reload of the --tenant-file: fails if that has revoked the client's token.
bool store_client_check_token(const store_client *client, fault *why);
// Aborts its steps, as far as mappings.h allows, detaches its named sequences and closes the
// others. It must have no pending task and no job.
void store_client_end(store_client *client);

// The scope (see attn/cache/prefix.h) in which the client finds and adds the cache's prefixes.
uint64_t store_prefix_scope(const store_client *client, const named_cache *cache);

static inline sequence_handle *store_find_sequence(const store_client *client, uint64_t id,
                                                   fault *why)
{
    return handle_find(&client->sequences, id, why);
}

// ---- Named caches ----

// Whether a client asks for a mapped cache: see OpenCache in attnd.proto.
typedef struct {
    enum { MAPPING_UNSTATED, MAPPING_OFF, MAPPING_ON, MAPPING_IF_PRIVATE } choice;
    bool is_local; // the client can be passed descriptors
} mapping_request;

// Finds the tenant's cache of this name, which must match, or creates it. `device` may be -1 for
// any. The name and the fingerprint must have passed text_check_name.
named_cache *store_open_cache(store_client *client, const char *name, const char *fingerprint,
                              kv_config config, mapping_request mapping, int device, fault *why);
// The only way from an id to a cache. Another tenant's cache is reported as not existing.
named_cache *store_find_cache(const store_client *client, uint64_t id, fault *why);
// Lets the client run the cache's steps, with kernels that use this layout. `lifeline` stays the
// caller's.
bool store_map_cache(store_client *client, named_cache *cache, const char *page_layout,
                     int lifeline, fault *why);
// Fails while the cache has sequences or steps. It waits while its prefixes are being copied out.
task_state store_drop_cache(store_client *client, uint64_t id, task_callback done, fault *why);
