// The handler for GetStatus. A tenant sees only its own part of the status, and an operator all.
#include <stdlib.h>
#include <unistd.h>

#include "proto/uuid.h"
#include "server/rpc/commands.h"

// Keeps a status well within a frame.
#define MAX_CLIENT_ROWS 8192

// Storage for the parts of a status that have a fixed maximum count. At most one device has ranks.
typedef struct {
    Attnd__DeviceStatus devices[MAX_GPUS], *device_list[MAX_GPUS];
    Attnd__RankStatus ranks[SHARD_MAX_RANKS], *rank_list[SHARD_MAX_RANKS];
    uuid_text device_uuids[MAX_GPUS], rank_uuids[SHARD_MAX_RANKS];
    Attnd__KindActivity kinds[REQUEST_KINDS], *kind_list[REQUEST_KINDS];
} status_report;

static bool can_see(const session *viewer, const session *other)
{
    return tenant_sees(session_tenant(viewer), session_tenant(other));
}

static const request_stats *visible_stats(const session *viewer)
{
    return tenant_sees_all(session_tenant(viewer)) ? &viewer->rpc->stats : viewer->tenant_stats;
}

// ---- Devices ----

static Attnd__RankStatus *describe_rank(status_report *report, const page_budget *budget, int index)
{
    const attn_gpu *gpu = &budget->backend->gpus[index];
    Attnd__RankStatus *rank = &report->ranks[index];
    attnd__rank_status__init(rank);
    report->rank_uuids[index] = uuid_format(gpu->uuid);
    rank->name = (char *)gpu->name;
    rank->uuid = report->rank_uuids[index].text;
    rank->health = gpu->failed ? "failed" : "ok";
    rank->silent_ms = max64(clock_now_ns() - gpu->last_reply_ns, 0) / NS_PER_MS;
    rank->memory_bytes = gpu->memory_bytes;
    rank->free_bytes = gpu->free_bytes;
    rank->kv_bytes_limit = budget->limit;
    rank->kv_bytes_taken = budget->taken[index];
    rank->sent_bytes = gpu->sent_bytes;
    rank->received_bytes = gpu->received_bytes;
    rank->kernel_ns = gpu->kernel_ns;
    return rank;
}

static Attnd__DeviceStatus *describe_device(status_report *report, const session *client, int index)
{
    const rpc_context *rpc = client->rpc;
    const page_budget *budget = &session_tenant(client)->budgets[index];
    const served_device *served = &rpc->devices[index];
    const attn_backend *backend = served->backend;
    Attnd__DeviceStatus *device = &report->devices[index];
    attnd__device_status__init(device);
    device->name = (char *)backend->device;
    device->kernels = (char *)backend->kernels;
    device->threads = backend->threads;
    device->jobs = executor_load(served->executor);
    device->kv_bytes_limit = page_budget_limit(budget);
    device->kv_bytes_taken = page_budget_taken(budget);
    scheduler_counts counts = executor_counts(served->executor);
    device->launches = counts.launches;
    device->joined_jobs = counts.coalesced_jobs;
    device->preemptions = counts.preemptions;
    device->slow_host_tensors = served->stats.slow_paths[SLOW_HOST_TENSORS];
    device->slow_unaligned = served->stats.slow_paths[ATTN_SLOW_UNALIGNED];
    device->slow_tensor_map_refused = served->stats.slow_paths[ATTN_SLOW_TENSOR_MAP_REFUSED];

    if (backend->gpu_count) {
        report->device_uuids[index] = uuid_format(backend->gpus->uuid);
        device->uuid = report->device_uuids[index].text;
    }
    for (int i = 0; i < backend->gpu_count; i++) {
        device->memory_bytes += backend->gpus[i].memory_bytes;
        device->kernel_ns += backend->gpus[i].kernel_ns;
        if (backend->layout)
            report->rank_list[device->n_ranks++] = describe_rank(report, budget, i);
    }
    device->ranks = report->rank_list;
    device->layout = backend->layout         ? (char *)backend->layout
                     : rpc->device_count > 1 ? "none"
                                             : "";
    return device;
}

// ---- The daemon, its tenants and its caches ----

static Attnd__Status describe_daemon(const session *viewer)
{
    const rpc_context *rpc = viewer->rpc;
    Attnd__Status status = ATTND__STATUS__INIT;
    status.version = ATTND_VERSION;
    status.pid = getpid();
    status.uptime_seconds = (clock_now_ns() - rpc->started_ns) / NS_PER_S;
    status.requests = visible_stats(viewer)->requests;
    status.errors = visible_stats(viewer)->errors;
    if (tenant_sees_all(session_tenant(viewer))) {
        status.refused_snapshots = rpc->store->snapshots.refused;
        status.n_refused_snapshots = rpc->store->snapshots.refused_count;
    }
    LIST_EACH (link, &rpc->sessions) {
        const session *other = CONTAINER_OF(link, session, link);
        if (!can_see(viewer, other))
            continue;
        status.clients++;
        status.regions += other->regions.count;
        status.region_bytes += session_region_bytes(other);
    }
    return status;
}

static void describe_tenant(const rpc_context *rpc, const tenant *owner, Attnd__TenantStatus *row)
{
    attnd__tenant_status__init(row);
    row->name = (char *)owner->name;
    LIST_EACH (link, &rpc->sessions)
        row->clients += session_tenant(CONTAINER_OF(link, session, link)) == owner;
    row->caches = owner->caches;
    tenant_usage usage = store_tenant_usage(rpc->store, owner);
    row->caches_limit = usage.cache_limit;
    row->kv_bytes_taken = usage.kv_bytes;
    row->kv_bytes_limit = usage.kv_limit;
    row->spill_bytes_taken = usage.spill_bytes;
    row->spilled_prefix_bytes = usage.spilled_prefix_bytes;
    row->spill_bytes_limit = usage.spill_limit;
}

static bool list_tenants(const session *viewer, Attnd__Status *status, fault *why)
{
    const tenant_set *tenants = &viewer->rpc->store->tenants;
    status->tenants = allocate_repeated(tenants->count, sizeof **status->tenants, "a status", why);
    if (!status->tenants)
        return false;
    for (int i = 0; i < tenants->count; i++)
        if (!tenants->at[i].is_operator && tenant_sees(session_tenant(viewer), &tenants->at[i]))
            describe_tenant(viewer->rpc, &tenants->at[i], status->tenants[status->n_tenants++]);
    return true;
}

static bool list_caches(const session *viewer, Attnd__Status *status, fault *why)
{
    const id_map *caches = &viewer->rpc->store->caches;
    status->caches = allocate_repeated(caches->count, sizeof **status->caches, "a status", why);
    if (!status->caches)
        return false;
    ID_MAP_EACH (entry, caches) {
        named_cache *cache = entry->object;
        if (tenant_sees(session_tenant(viewer), cache->tenant))
            describe_cache(cache, status->caches[status->n_caches++]);
    }
    return true;
}

// ---- Activity, for a live view: the requests by kind, and a row for each client ----

static void describe_kind(Attnd__KindActivity *row, const char *name, const kind_stats *counts)
{
    attnd__kind_activity__init(row);
    row->kind = (char *)name;
    row->requests = counts->latency.count;
    for (int code = 0; code < ERROR_CODES; code++)
        row->errors += counts->errors[code];
    row->latency_ns = counts->latency.sum_ns;
    row->latency_counts = (int64_t *)counts->latency.buckets;
    row->n_latency_counts = COUNT_OF(counts->latency.buckets);
}

static void describe_client(Attnd__ClientActivity *row, const session *client)
{
    attnd__client_activity__init(row);
    row->peer = (char *)client->peer;
    row->tenant = session_tenant(client) ? (char *)session_tenant(client)->name : "";
    row->connected_ns = client->began_ns - client->rpc->started_ns;
    row->requests = client->replies;
    row->errors = client->errors;
    row->jobs = client->in_flight;
    row->sequences = client->store_client.sequences.count;
    row->region_bytes = session_region_bytes(client);
}

static bool describe_activity(status_report *report, const session *viewer, int64_t clients,
                              Attnd__Activity *activity, fault *why)
{
    activity->uptime_ns = clock_now_ns() - viewer->rpc->started_ns;
    activity->latency_bounds_ns = (int64_t *)histogram_bounds_ns;
    activity->n_latency_bounds_ns = HISTOGRAM_BOUNDS;

    const request_stats *stats = visible_stats(viewer);
    activity->kinds = report->kind_list;
    for (int kind = 0; kind < REQUEST_KINDS; kind++)
        if (stats->kinds[kind].latency.count > 0)
            describe_kind(activity->kinds[activity->n_kinds++] = &report->kinds[kind],
                          request_kind_name(kind), &stats->kinds[kind]);

    int64_t rows = min64(clients, MAX_CLIENT_ROWS);
    activity->clients = allocate_repeated(rows, sizeof **activity->clients, "a status", why);
    if (!activity->clients)
        return false;
    LIST_EACH (link, &viewer->rpc->sessions) {
        const session *other = CONTAINER_OF(link, session, link);
        if ((int64_t)activity->n_clients < rows && can_see(viewer, other))
            describe_client(activity->clients[activity->n_clients++], other);
    }
    return true;
}

// ---- The handler ----

bool command_get_status(session *client, const request *req, fault *why)
{
    status_report *report = allocate(1, sizeof *report, "a status", why);
    if (!report)
        return false;
    Attnd__Status status = describe_daemon(client);
    status.devices = report->device_list;
    for (int i = 0; i < client->rpc->device_count; i++)
        status.devices[status.n_devices++] = describe_device(report, client, i);
    Attnd__Activity activity = ATTND__ACTIVITY__INIT;
    status.activity = req->message->get_status->with_activity ? &activity : NULL;

    bool ok =
        list_caches(client, &status, why) && list_tenants(client, &status, why) &&
        (!status.activity || describe_activity(report, client, status.clients, &activity, why)) &&
        session_reply(client, req, REPLY_OF(STATUS, .status = &status));
    free(activity.clients);
    free(status.tenants);
    free(status.caches);
    free(report);
    return ok;
}
