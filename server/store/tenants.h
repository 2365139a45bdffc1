// Tenants: who owns each cache, and how much of the daemon each may use. They belong to the loop
// thread.
//
// KV memory is partitioned. A tenant's caches draw on its own page budget on each device, so
// eviction, offloading and page counts never involve another tenant. A quota is thus both a
// guarantee and a limit.
//
//   --kv-memory   [ a: 8GiB | b: 25% | c: half of the rest | d: the other half ]
//
// Spill space is divided in the same proportions, and the daemon-wide limits evenly.
//
// Prefixes, named sequences and snapshots belong to a cache, and all else to a connection. So to
// isolate tenants it is enough that none can find another's cache.
#pragma once

#include "attn/cache/pool.h"
#include "server/config/tenant_file.h"
#include "server/store/limits.h"

// What a tenant uses of one tier of the spill space.
typedef struct {
    struct spill_tier *tier;
    int64_t bytes, files;
} spill_account;

typedef struct {
    const char *name; // empty in a daemon without tokens
    bool is_operator; // sees every tenant's status, and can do nothing else
    int index;        // in the --tenant-file
    // [device_count]: what its caches draw on. For an operator, and in a daemon without tokens,
    // these are the devices' whole budgets.
    page_budget *budgets;
    quota *limits; // [LIMIT_SHARED_COUNT]: `parts`, or the daemon's if it has no tokens
    quota parts[LIMIT_SHARED_COUNT];
    double share;                     // of all tenants' KV memory, and so of the spill space
    spill_account in_memory, on_disk; // by its offloaded sequences
    struct prefix_spiller *spiller;   // from its first cache on, if the daemon has a spill tier
    int64_t caches;
    uint64_t last_cache_id;
} tenant;

typedef struct {
    tenant everyone; // has the whole daemon; without a --tenant-file, every client is this tenant
    int device_count;
    const tenant_file *file; // or NULL
    tenant *at;              // [count], as in the file
    int count;
    int non_operators; // the tenants that can have caches, and so divide the limits
} tenant_set;

// `limits` and `budgets` are the daemon's.
void tenants_init(tenant_set *tenants, quota *limits, page_budget *budgets, int device_count);
// Divides them among the file's tenants. The file must outlive the set.
bool tenants_adopt(tenant_set *tenants, const tenant_file *file, fault *why);
// Their caches must be gone, and so must everything that is charged to their quotas.
void tenants_destroy(tenant_set *tenants);

// One tenant's equal part of a daemon-wide limit, such as that on caches.
static inline int64_t tenants_even_part(const tenant_set *tenants, int64_t whole)
{
    return max64(whole / max64(tenants->non_operators, 1), 1);
}

static inline bool tenant_sees_all(const tenant *viewer)
{
    return viewer->is_operator || !*viewer->name;
}

// `owner` is NULL for a client that has not authenticated yet.
static inline bool tenant_sees(const tenant *viewer, const tenant *owner)
{
    return viewer == owner || tenant_sees_all(viewer);
}
