#include "server/metrics/metrics.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/metrics/health.h"
#include "server/rpc/session.h"

// ---- Prometheus's text format ----

typedef struct {
    FILE *to;
    const char *name; // of the family that is being written
} exposition;

// Label names and values alternate, and NULL ends the list. A value may be any UTF-8 text.
typedef const char *const *label_list;

#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NO_LABELS ((const char *const[]){NULL})

// Begins a family, whose samples must all follow. `type` is "counter", "gauge" or "histogram".
static void expose_family(exposition *e, const char *name, const char *type, const char *help)
{
    e->name = name;
    fprintf(e->to, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void put_label(FILE *to, char before, const char *name, const char *value)
{
    fprintf(to, "%c%s=\"", before, name);
    for (;; value++) {
        size_t plain = strcspn(value, "\\\"\n");
        fwrite(value, 1, plain, to);
        value += plain;
        if (!*value)
            break;
        fprintf(to, "\\%c", *value == '\n' ? 'n' : *value);
    }
    fputc('"', to);
}

// Writes a sample's line up to its value. `bound` is a bucket's upper bound, or NULL.
static void begin_sample(exposition *e, const char *suffix, label_list labels, const char *bound)
{
    fprintf(e->to, "%s%s", e->name, suffix);
    char before = '{';
    for (; *labels; labels += 2, before = ',')
        put_label(e->to, before, labels[0], labels[1]);
    if (bound)
        put_label(e->to, before, "le", bound);
    fputs(bound || before == ',' ? "} " : " ", e->to);
}

static void put_seconds(FILE *to, int64_t ns)
{
    fprintf(to, "%ld.%09ld\n", ns / NS_PER_S, ns % NS_PER_S);
}

static void expose_count(exposition *e, label_list labels, int64_t count)
{
    begin_sample(e, "", labels, NULL);
    fprintf(e->to, "%ld\n", count);
}

// A family with one sample and no labels.
static void expose_scalar(exposition *e, const char *name, const char *type, const char *help,
                          int64_t count)
{
    expose_family(e, name, type, help);
    expose_count(e, NO_LABELS, count);
}

static void expose_seconds(exposition *e, label_list labels, int64_t ns)
{
    begin_sample(e, "", labels, NULL);
    put_seconds(e->to, ns);
}

static void expose_histogram(exposition *e, label_list labels, const histogram *h)
{
    int64_t cumulative = 0;
    for (int i = 0; i <= HISTOGRAM_BOUNDS; i++) {
        char bound[16] = "+Inf";
        if (i < HISTOGRAM_BOUNDS)
            snprintf(bound, sizeof bound, "%g", (double)histogram_bounds_ns[i] / NS_PER_S);
        cumulative += h->buckets[i];
        begin_sample(e, "_bucket", labels, bound);
        fprintf(e->to, "%ld\n", cumulative);
    }
    begin_sample(e, "_sum", labels, NULL);
    put_seconds(e->to, h->sum_ns);
    begin_sample(e, "_count", labels, NULL);
    fprintf(e->to, "%ld\n", h->count);
}

// ---- The process. Metrics named process_ are the same in every Prometheus client ----

static void write_memory(exposition *e)
{
    char line[128];
    FILE *statm = fopen("/proc/self/statm", "re");
    if (!statm)
        return;
    if (fgets(line, sizeof line, statm)) {
        char *rest;
        int64_t page_bytes = sysconf(_SC_PAGESIZE);
        expose_scalar(e, "process_virtual_memory_bytes", "gauge",
                      "Virtual memory, including the clients' shared regions.",
                      strtol(line, &rest, 10) * page_bytes);
        expose_scalar(e, "process_resident_memory_bytes", "gauge",
                      "Resident memory, including the clients' shared regions.",
                      strtol(rest, NULL, 10) * page_bytes);
    }
    fclose(statm);
}

static void write_descriptors(exposition *e)
{
    struct rlimit files;
    DIR *folder = getrlimit(RLIMIT_NOFILE, &files) == 0 ? opendir("/proc/self/fd") : NULL;
    if (!folder)
        return;
    int64_t count = -1; // leaves out the descriptor of `folder`
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    expose_scalar(e, "process_open_fds", "gauge", "Open file descriptors.", count);
    expose_scalar(e, "process_max_fds", "gauge", "The limit on open file descriptors.",
                  (int64_t)files.rlim_cur);
}

void metrics_write_process(FILE *to, int64_t started_unix_ns)
{
    exposition e = {to};
    expose_family(&e, "attnd_build_info", "gauge",
                  "Always 1. Its label gives the daemon's version.");
    expose_count(&e, LABELS("version", ATTND_VERSION), 1);
    expose_family(&e, "attnd_phase", "gauge", "1 for the phase that the process is in.");
    phase current = health_phase();
    for (phase each = 0; each < PHASES; each++)
        expose_count(&e, LABELS("phase", phase_names[each]), each == current);
    expose_scalar(&e, "attnd_healthy", "gauge", "1 if /healthz passes.",
                  health_is_alive(&(fault){0}));

    expose_family(&e, "process_cpu_seconds_total", "counter", "User and system CPU time.");
    expose_seconds(&e, NO_LABELS, clock_read_ns(CLOCK_PROCESS_CPUTIME_ID));
    expose_family(&e, "process_start_time_seconds", "gauge",
                  "When the process started, in Unix time.");
    expose_seconds(&e, NO_LABELS, started_unix_ns);
    write_memory(&e);
    write_descriptors(&e);
}

// ---- Requests, clients and limits ----

static const char *const code_names[ERROR_CODES] = {
#define X(name, number) [number] = #name,
    FAULT_CODES(X)
#undef X
};

// Counters are exposed from the start, as zeros, or Prometheus would miss their first increase. For
// histograms that would be too many series, so a kind's appears with its first request.
static void write_requests(exposition *e, const request_stats *stats)
{
    expose_family(e, "attnd_requests_total", "counter", "Requests answered, errors included.");
    for (int kind = 0; kind < REQUEST_KINDS; kind++)
        if (request_kind_name(kind))
            expose_count(e, LABELS("kind", request_kind_name(kind)),
                         stats->kinds[kind].latency.count);
    expose_family(e, "attnd_request_errors_total", "counter", "Requests answered with an error.");
    for (int kind = 0; kind < REQUEST_KINDS; kind++)
        for (int code = FAULT_NONE + 1; code < ERROR_CODES && request_kind_name(kind); code++)
            expose_count(e, LABELS("kind", request_kind_name(kind), "code", code_names[code]),
                         stats->kinds[kind].errors[code]);
    expose_family(e, "attnd_request_duration_seconds", "histogram",
                  "Time from reading a request to having its reply.");
    for (int kind = 1; kind < REQUEST_KINDS; kind++)
        if (stats->kinds[kind].latency.count > 0)
            expose_histogram(e, LABELS("kind", request_kind_name(kind)),
                             &stats->kinds[kind].latency);
    expose_scalar(e, "attnd_non_finite_results_total", "counter",
                  "Replies that reported a NaN or an infinity.", stats->non_finite);
}

static void write_clients(exposition *e, const rpc_context *rpc)
{
    int64_t clients = 0;
    int64_t regions = 0;
    int64_t bytes = 0;
    LIST_EACH (link, &rpc->sessions) {
        const session *client = CONTAINER_OF(link, session, link);
        clients++;
        regions += client->regions.count;
        bytes += session_region_bytes(client);
    }
    expose_scalar(e, "attnd_clients", "gauge", "Open client connections.", clients);
    expose_scalar(e, "attnd_regions", "gauge", "Memory regions that clients share with the daemon.",
                  regions);
    expose_scalar(e, "attnd_region_bytes", "gauge",
                  "The size of the memory regions that clients share.", bytes);
}

// A tenant is refused at its part of a limit, long before the whole is used up, so the fullest part
// is reported. Handshakes have no tenant yet.
static const quota *fullest_quota(const cache_store *store, limit_kind kind)
{
    const quota *fullest = &store->limits[kind];
    for (int i = 0; i < store->tenants.count && kind != LIMIT_HANDSHAKES; i++) {
        const quota *part = &store->tenants.at[i].parts[kind];
        fullest = i == 0 || part->used > fullest->used ? part : fullest;
    }
    return fullest;
}

static void write_limits(exposition *e, const cache_store *store)
{
    const quota *limits = store->limits;
    expose_family(e, "attnd_limit_refusals_total", "counter",
                  "Times that a limit or a timeout was enforced.");
    for (const quota *q = limits; q < limits + LIMIT_COUNT; q++)
        expose_count(e, LABELS("limit", q->name), q->refusals);
    expose_family(
        e, "attnd_limit_usage_ratio", "gauge",
        "The fraction of a shared limit in use. With tenants, of the fullest tenant's part.");
    for (limit_kind kind = 0; kind < LIMIT_SHARED_COUNT; kind++) {
        const quota *q = fullest_quota(store, kind);
        begin_sample(e, "", LABELS("limit", q->name), NULL);
        fprintf(e->to, "%g\n", (double)q->used / (double)max64(q->limit, 1));
    }
}

// ---- Devices ----

// NOLINTBEGIN(bugprone-macro-parentheses): `d` is a name being declared
#define EACH_DEVICE(d, rpc) \
    for (const served_device *d = (rpc)->devices; d < (rpc)->devices + (rpc)->device_count; d++)
// NOLINTEND(bugprone-macro-parentheses)
#define DEVICE(d) LABELS("device", (d)->backend->device)

static void write_devices(exposition *e, const rpc_context *rpc)
{
    expose_family(e, "attnd_device_info", "gauge",
                  "Always 1. Its labels give the device and the kernels in use.");
    EACH_DEVICE (d, rpc)
        expose_count(e, LABELS("device", d->backend->device, "kernels", d->backend->kernels), 1);
    expose_family(e, "attnd_kv_bytes", "gauge",
                  "KV memory that caches have taken, including evictable prefixes.");
    EACH_DEVICE (d, rpc)
        expose_count(e, DEVICE(d), page_budget_taken(d->budget));
    expose_family(e, "attnd_kv_limit_bytes", "gauge", "KV memory that caches may take.");
    EACH_DEVICE (d, rpc)
        expose_count(e, DEVICE(d), page_budget_limit(d->budget));
    expose_family(e, "attnd_jobs", "gauge", "Jobs that are queued or running.");
    EACH_DEVICE (d, rpc)
        expose_count(e, DEVICE(d), executor_load(d->executor));
    expose_family(e, "attnd_queue_duration_seconds", "histogram",
                  "Time from accepting a job to launching it, or to its end if it never ran.");
    EACH_DEVICE (d, rpc)
        expose_histogram(e, DEVICE(d), &d->stats.queue_time);
    expose_family(e, "attnd_launches_total", "counter",
                  "Batches launched, each of one job or several.");
    EACH_DEVICE (d, rpc)
        expose_count(e, DEVICE(d), executor_counts(d->executor).launches);
    expose_family(e, "attnd_joined_jobs_total", "counter",
                  "Jobs that ran in one batch with other clients' jobs.");
    EACH_DEVICE (d, rpc)
        expose_count(e, DEVICE(d), executor_counts(d->executor).coalesced_jobs);
    expose_family(e, "attnd_preemptions_total", "counter",
                  "Times that a long job was paused for another job.");
    EACH_DEVICE (d, rpc)
        expose_count(e, DEVICE(d), executor_counts(d->executor).preemptions);
    expose_family(e, "attnd_slow_paths_total", "counter", "Work on a GPU that took a slow path.");
    EACH_DEVICE (d, rpc)
        for (int path = 0; path < SLOW_PATHS && d->backend->gpu_count > 0; path++)
            expose_count(e, LABELS("device", d->backend->device, "path", slow_path_name(path)),
                         d->stats.slow_paths[path]);
}

#define GPU(d, i) LABELS("gpu", (d)->backend->gpus[i].name)

static void write_gpus(exposition *e, const rpc_context *rpc)
{
    expose_family(e, "attnd_gpu_memory_bytes", "gauge", "The size of a GPU's memory.");
    EACH_DEVICE (d, rpc)
        for (int i = 0; i < d->backend->gpu_count; i++)
            expose_count(e, GPU(d, i), d->backend->gpus[i].memory_bytes);
    expose_family(e, "attnd_gpu_kernel_seconds_total", "counter",
                  "Time that attnd's kernels have run on a GPU.");
    EACH_DEVICE (d, rpc)
        for (int i = 0; i < d->backend->gpu_count; i++)
            expose_seconds(e, GPU(d, i), d->backend->gpus[i].kernel_ns);
}

// A group of shards is always its daemon's only device. Other devices have no ranks.
static void write_ranks(exposition *e, const served_device *group)
{
    const attn_gpu *gpus = group->backend->gpus;
    int ranks = group->backend->layout ? group->backend->gpu_count : 0;
    expose_family(e, "attnd_rank_up", "gauge",
                  "0 if this rank caused its group's failure, else 1.");
    for (int i = 0; i < ranks; i++)
        expose_count(e, GPU(group, i), !gpus[i].failed);
    expose_family(
        e, "attnd_rank_silence_seconds", "gauge",
        "Time since the rank last answered the leader. It also grows during a long call.");
    for (int i = 0; i < ranks; i++)
        expose_seconds(e, GPU(group, i), max64(clock_now_ns() - gpus[i].last_reply_ns, 0));
    expose_family(e, "attnd_rank_free_bytes", "gauge",
                  "Free memory on the rank's GPU, as last reported.");
    for (int i = 0; i < ranks; i++)
        expose_count(e, GPU(group, i), gpus[i].free_bytes);
    expose_family(e, "attnd_rank_kv_bytes", "gauge", "The rank's part of attnd_kv_bytes.");
    for (int i = 0; i < ranks; i++)
        expose_count(e, GPU(group, i), group->budget->taken[i]);
    expose_family(e, "attnd_rank_sent_bytes_total", "counter",
                  "Bytes that the rank has sent through NCCL.");
    for (int i = 0; i < ranks; i++)
        expose_count(e, GPU(group, i), gpus[i].sent_bytes);
    expose_family(e, "attnd_rank_received_bytes_total", "counter",
                  "Bytes that the rank has received through NCCL.");
    for (int i = 0; i < ranks; i++)
        expose_count(e, GPU(group, i), gpus[i].received_bytes);
}

// ---- The store: caches, tenants, offloading and snapshots ----

typedef enum {
    BYTES,
    USED,
    EVICTABLE,
    SPILLED,
    SEQUENCES,
    OFFLOADED,
    TOKENS,
    PREFIX_LOOKUPS,
    PREFIX_HITS,
    CACHE_METRICS
} cache_metric;

static const struct {
    const char *name, *type, *help;
} families[CACHE_METRICS] = {
    [BYTES] = {"attnd_cache_bytes", "gauge", "KV memory in the pages that sequences hold."},
    [USED] = {"attnd_cache_used_pages", "gauge", "Pages that sequences hold."},
    [EVICTABLE] = {"attnd_cache_evictable_pages", "gauge", "Pages kept only for prefix caching."},
    [SPILLED] = {"attnd_cache_spilled_pages", "gauge", "Pages of prefixes in the spill tiers."},
    [SEQUENCES] = {"attnd_cache_sequences", "gauge", "Sequences, offloaded or not."},
    [OFFLOADED] = {"attnd_cache_offloaded_sequences", "gauge",
                   "Sequences that are offloaded, and hold no page."},
    [TOKENS] = {"attnd_cache_tokens", "gauge", "Committed tokens in all sequences."},
    [PREFIX_LOOKUPS] = {"attnd_cache_prefix_lookup_tokens_total", "counter",
                        "Tokens that new sequences looked up in the prefix cache."},
    [PREFIX_HITS] = {"attnd_cache_prefix_hit_tokens_total", "counter",
                     "Tokens that new sequences found in the prefix cache."},
};

typedef struct {
    const char *tenant, *cache, *device;
    int64_t values[CACHE_METRICS];
} series;

static void add_cache(series *sum, named_cache *cache)
{
    kv_usage usage = kv_cache_usage(cache->kv);
    sum->values[BYTES] += usage.bytes_used;
    sum->values[USED] += usage.pages_used;
    sum->values[EVICTABLE] += usage.pages_evictable;
    sum->values[SPILLED] += cache->kv->prefixes.copies;
    sum->values[SEQUENCES] += cache->kv->sequences;
    sum->values[OFFLOADED] += cache->kv->offloaded;
    sum->values[TOKENS] += cache->kv->tokens;
}

static series begin_series(const char *owner, const char *cache, const char *device,
                           prefix_counts prefixes)
{
    return (series){
        owner,
        cache,
        device,
        {[PREFIX_LOOKUPS] = prefixes.lookup_tokens, [PREFIX_HITS] = prefixes.hit_tokens}};
}

// The first series sums all the caches that have no labels.
static void write_caches(exposition *e, const cache_store *store, bool with_names)
{
    series all[1 + MAX_LABELLED_CACHES] = {
        begin_series("", "", "", with_names ? store->unlabelled_prefixes : store->all_prefixes)};
    int count = 1;
    ID_MAP_EACH (entry, &store->caches) {
        named_cache *cache = entry->object;
        bool labelled = with_names && cache->labelled;
        if (labelled)
            all[count++] = begin_series(cache->tenant->name, cache->name,
                                        cache->kv->budget->backend->device, cache->prefixes);
        add_cache(&all[labelled ? count - 1 : 0], cache);
    }

    expose_scalar(e, "attnd_caches", "gauge", "The number of KV caches.", store->caches.count);
    for (cache_metric m = 0; m < CACHE_METRICS; m++) {
        expose_family(e, families[m].name, families[m].type, families[m].help);
        for (const series *s = all; s < all + count; s++)
            expose_count(e, LABELS("tenant", s->tenant, "cache", s->cache, "device", s->device),
                         s->values[m]);
    }
}

// --tenant-file bounds the number of tenants, and so of series.
static void write_tenants(exposition *e, const rpc_context *rpc, bool with_names)
{
    const tenant *first = rpc->store->tenants.at;
    int count = with_names ? rpc->store->tenants.count : 0;
    expose_family(e, "attnd_tenant_requests_total", "counter",
                  "A tenant's requests, errors included.");
    for (int i = 0; i < count; i++)
        expose_count(e, LABELS("tenant", first[i].name), rpc->tenant_stats[i].requests);
    expose_family(e, "attnd_tenant_request_errors_total", "counter",
                  "A tenant's requests that were answered with an error.");
    for (int i = 0; i < count; i++)
        expose_count(e, LABELS("tenant", first[i].name), rpc->tenant_stats[i].errors);
    expose_family(e, "attnd_tenant_spill_bytes", "gauge",
                  "Memory and disk taken by a tenant's offloaded sequences.");
    for (int i = 0; i < count; i++)
        expose_count(e, LABELS("tenant", first[i].name),
                     store_tenant_usage(rpc->store, &first[i]).spill_bytes);
    expose_family(e, "attnd_tenant_spilled_prefix_bytes", "gauge",
                  "Memory and disk taken by a tenant's spilled prefixes.");
    for (int i = 0; i < count; i++)
        expose_count(e, LABELS("tenant", first[i].name), spiller_bytes(first[i].spiller));
    expose_family(e, "attnd_tenant_kv_bytes", "gauge",
                  "KV memory that a tenant's caches have taken.");
    for (int i = 0; i < count; i++)
        if (!first[i].is_operator)
            expose_count(e, LABELS("tenant", first[i].name),
                         store_tenant_usage(rpc->store, &first[i]).kv_bytes);
    expose_family(e, "attnd_tenant_kv_limit_bytes", "gauge", "A tenant's quota of KV memory.");
    for (int i = 0; i < count; i++)
        if (!first[i].is_operator)
            expose_count(e, LABELS("tenant", first[i].name),
                         store_tenant_usage(rpc->store, &first[i]).kv_limit);
}

static void expose_tiers(exposition *e, int64_t memory, int64_t disk)
{
    expose_count(e, LABELS("tier", "memory"), memory);
    expose_count(e, LABELS("tier", "disk"), disk);
}

static void write_spills(exposition *e, const spill_space *spills)
{
    expose_family(e, "attnd_spill_bytes", "gauge", "Space that offloaded sequences take.");
    expose_tiers(e, spills->memory.taken, spills->disk.taken);
    expose_family(e, "attnd_spill_limit_bytes", "gauge",
                  "Space that offloaded sequences and spilled prefixes may take.");
    expose_tiers(e, spills->memory.limit, spills->folder ? spills->disk.limit : 0);
    expose_family(e, "attnd_spills_total", "counter", "Sequences written out to be offloaded.");
    expose_tiers(e, spills->memory.written, spills->disk.written);
    expose_family(e, "attnd_spill_failures_total", "counter",
                  "Writes of offloaded sequences that failed.");
    expose_tiers(e, spills->memory.failed, spills->disk.failed);
    expose_family(e, "attnd_spilled_prefix_bytes", "gauge", "Space that spilled prefixes take.");
    expose_tiers(e, spills->memory.prefix_bytes, spills->disk.prefix_bytes);
    expose_family(e, "attnd_prefix_spilled_pages_total", "counter",
                  "Pages of prefixes written to a tier.");
    expose_tiers(e, spills->memory.pages_spilled, spills->disk.pages_spilled);
    expose_family(e, "attnd_prefix_restored_pages_total", "counter",
                  "Pages of prefixes that a match has brought back from a tier.");
    expose_tiers(e, spills->memory.pages_restored, spills->disk.pages_restored);
    expose_family(e, "attnd_prefix_failed_pages_total", "counter",
                  "Pages of prefixes dropped because they could not be written or read back.");
    expose_tiers(e, spills->memory.pages_failed, spills->disk.pages_failed);
}

static void write_snapshots(exposition *e, const snapshot_set *set)
{
    expose_scalar(e, "attnd_snapshots_total", "counter", "Snapshots written.", set->written);
    expose_scalar(e, "attnd_snapshot_failures_total", "counter", "Writes of snapshots that failed.",
                  set->failed);
    expose_scalar(e, "attnd_waiting_snapshot_bytes", "gauge",
                  "The size of the snapshots whose caches have not been opened since the start.",
                  set->waiting_bytes);
    expose_scalar(e, "attnd_refused_snapshots", "gauge",
                  "Snapshot files that the daemon has refused. attnd status lists them.",
                  (int64_t)set->refused_count);
}

void metrics_write_daemon(FILE *to, const rpc_context *rpc, bool with_names)
{
    exposition e = {to};
    write_requests(&e, &rpc->stats);
    write_clients(&e, rpc);
    write_limits(&e, rpc->store);
    write_devices(&e, rpc);
    write_gpus(&e, rpc);
    write_ranks(&e, rpc->devices);
    write_tenants(&e, rpc, with_names);
    write_caches(&e, rpc->store, with_names);
    write_spills(&e, &rpc->store->offloads);
    write_snapshots(&e, &rpc->store->snapshots);
}
