// The shard back end's attn_backend. Each clone has its own pass, and all share the group.
#include <stdio.h>
#include <stdlib.h>

#include "attn/cuda/gpu.h"
#include "attn/cuda/kernel_table.h"
#include "attn/cuda/nan_search.h"
#include "attn/cuda/pages.h"
#include "attn/shard/leader/pass.h"
#include "attn/token_runs.h"
#include "base/device_memory.h"

// The most workspace that a token mover keeps on each rank between moves.
#define IDLE_MOVER_BYTES (128 * MIB)

typedef struct {
    pthread_mutex_t lock;
    shard_builder builder;
} token_mover;

typedef struct {
    shard_group group;
    char name[32];
    cuda_families_text kernels;
    // The local ranks' CUDA ordinals, for mapping regions.
    int ordinals[SHARD_MAX_RANKS];
    // Two, because a step waits for its page copies, and must not wait behind a snapshot's.
    token_mover page_to_page, page_and_host;
} shared_group;

typedef struct {
    attn_backend base;
    shared_group *shared;
    shard_pass pass;
} shard_backend;

static shard_group *group_of(const attn_backend *backend)
{
    return &((const shard_backend *)backend)->shared->group;
}

static shard_partition partition_of(const attn_backend *backend, const attn_kv_shape *kv)
{
    const shard_group *group = group_of(backend);
    return shard_partition_for(&group->options, group->ranks, kv);
}

// ---- Calls that never wait for a rank ----

static bool supports(const attn_backend *backend, const attn_batch *batch, fault *why)
{
    const shard_group *group = group_of(backend);
    shard_partition partition = partition_of(backend, &batch->kv);
    if (batch->kv.callers_fp8)
        return FAIL(why, FAULT_UNSUPPORTED, "a sharded daemon does not take float8_e4m3fn pages");
    return cuda_check_supported(backend, group->options.families, batch, why) &&
           shard_check_query_limits(batch, &partition, why) &&
           attn_check_healthy(group->backend, why);
}

static int64_t layer_bytes(const attn_backend *backend, const attn_kv_shape *kv, int64_t page_size)
{
    shard_partition partition = partition_of(backend, kv);
    attn_kv_shape largest = shard_kv_shape(&partition, 0);
    return cuda_layer_bytes(&largest, page_size);
}

static int place(const attn_backend *backend, const attn_kv_shape *kv, int64_t page)
{
    return partition_of(backend, kv).context_parallel ? (int)(page % backend->placements)
                                                      : ATTN_EVERY_PLACEMENT;
}

static void *allocate_pages(attn_backend *backend, int placement, int64_t bytes, fault *why)
{
    void *memory = shard_slabs_allocate(&group_of(backend)->slabs, placement, bytes);
    if (!memory)
        (void)NO_MEMORY(why, "KV pages");
    return memory;
}

static void release_pages(attn_backend *backend, int placement, void *memory, int64_t bytes)
{
    (void)placement, (void)bytes;
    shard_slabs_release(&group_of(backend)->slabs, memory);
}

// ---- Regions ----

// Mapping memory can deadlock with an exchange: it holds the driver while it waits for the GPU's
// kernels, and an NCCL kernel may be waiting for another rank of this process, which needs the
// driver. So this locks the group until leave_gpu.
static bool enter_gpu(attn_backend *backend, int ordinal, CUdevice *device, fault *why)
{
    CUcontext context;
    shard_group_lock(group_of(backend));
    if (attn_check_healthy(group_of(backend)->backend, why) &&
        CUDA(why, cuDeviceGet, device, ordinal) &&
        CUDA(why, cuDevicePrimaryCtxRetain, &context, *device)) {
        if (CUDA(why, cuCtxPushCurrent, context))
            return true;
        cuda_driver.cuDevicePrimaryCtxRelease(*device);
    }
    shard_group_unlock(group_of(backend));
    return false;
}

// If these calls fail, the context has failed, and its rank will report that.
static void leave_gpu(attn_backend *backend, CUdevice device)
{
    cuda_gpu_leave(&(fault){0});
    cuda_driver.cuDevicePrimaryCtxRelease(device);
    shard_group_unlock(group_of(backend));
}

static void *map_region(attn_backend *backend, int gpu, int descriptor, int64_t bytes, fault *why)
{
    int ordinal = ((shard_backend *)backend)->shared->ordinals[gpu];
    CUdevice device;
    if (!enter_gpu(backend, ordinal, &device, why))
        return NULL;
    void *memory = device_memory_import(ordinal, descriptor, bytes, why);
    leave_gpu(backend, device);
    return memory;
}

static void unmap_region(attn_backend *backend, int gpu, void *memory, int64_t bytes)
{
    CUdevice device;
    if (!enter_gpu(backend, ((shard_backend *)backend)->shared->ordinals[gpu], &device,
                   &(fault){0}))
        return;
    device_memory_unmap(memory, bytes);
    leave_gpu(backend, device);
}

// ---- Token moves: copy-on-write, offloading and snapshots. Host records pass through rank 0 ----

typedef struct {
    shard_builder *builder;
    const attn_token_move *move;
    attn_span layers;
    shard_partition partition;
    int64_t token_bytes; // of one token's records
    cuda_copy_list from, to;
    fault *why;
} move_state;

static int rank_holding(const attn_token_run *run, int rank)
{
    int space = shard_buffer_of(run->page).space;
    return space == SHARD_SPACE_ALL_RANKS ? rank : space;
}

// Lists the copies between a rank's shard of a run and the records.
// NOLINTNEXTLINE(readability-non-const-parameter)
static bool list_run(move_state *state, const attn_token_run *run, int rank, char *records,
                     bool gather)
{
    int64_t page_size = state->move->format->page_size;
    attn_kv_shape kv = shard_kv_shape(&state->partition, rank);
    int64_t record_bytes = attn_record_bytes(&kv);
    records += shard_kv_heads(&state->partition, rank).begin * record_bytes;
    cuda_copy_list *copies = gather ? &state->from : &state->to;
    copies->count = 0;
    for (int64_t layer = state->layers.begin; layer < state->layers.end; layer++) {
        cuda_key_run paged =
            cuda_key_run_in(&kv, page_size, run->page + layer * cuda_layer_bytes(&kv, page_size),
                            (attn_span){run->slot, run->slot + run->count});
        attn_rows packed = {records, state->token_bytes, record_bytes};
        if (!cuda_list_record_copies(copies, &kv, &paged, packed, gather, state->why))
            return false;
        records += state->partition.kv.heads * record_bytes;
    }
    return true;
}

// Between pages, the records are only placeholders: each copy takes its source from one list and
// its destination from the other.
static bool move_run(move_state *state, int64_t index, int rank, char *records)
{
    const attn_token_run *from = state->move->from ? &state->move->from[index] : NULL;
    const attn_token_run *to = state->move->to ? &state->move->to[index] : NULL;
    if ((from && !list_run(state, from, rank, records, true)) ||
        (to && !list_run(state, to, rank, records, false)))
        return false;
    shard_location source =
        from ? (shard_location){rank_holding(from, rank)} : (shard_location){0, true};
    shard_location target =
        to ? (shard_location){rank_holding(to, rank)} : (shard_location){0, true};
    for (int64_t i = 0; i < (from ? state->from : state->to).count; i++) {
        cuda_copy copy = (from ? state->from : state->to).at[i];
        if (to)
            copy.to = state->to.at[i].to;
        shard_builder_move(state->builder, source, target, copy);
    }
    return true;
}

static bool run_move(shard_builder *builder, attn_token_move move, fault *why)
{
    const attn_kv_shape *kv = &move.format->kv;
    attn_span layers = {move.format->first_layer, move.format->first_layer + move.format->layers};
    move_state state = {builder,
                        &move,
                        layers,
                        shard_partition_for(&builder->group->options, builder->ranks, kv),
                        attn_span_length(layers) * kv->heads * attn_record_bytes(kv),
                        .why = why};
    const attn_token_run *runs = move.from ? move.from : move.to;
    // A move between pages is a single tick, so that everything is read before anything is written.
    int64_t flush_bytes = move.records ? builder->group->options.chunk_bytes : INT64_MAX;
    char *records =
        move.records ? move.records : shard_builder_buffer(builder, SHARD_BUFFER_STAGING);
    int shards = state.partition.context_parallel ? 1 : builder->ranks;
    bool ok = true;
    for (int64_t i = 0, done = 0, flushed = 0; i < move.count && ok; i++) {
        for (int rank = 0; rank < shards && ok; rank++)
            ok = move_run(&state, i, rank, records + done);
        done += runs[i].count * state.token_bytes;
        if (ok && (done - flushed >= flush_bytes || i + 1 == move.count)) {
            ok = shard_builder_flush(builder, why);
            flushed = done;
        }
    }
    free(state.from.at);
    free(state.to.at);
    return ok;
}

static bool move_tokens(attn_backend *backend, attn_token_move move, fault *why)
{
    shared_group *shared = ((shard_backend *)backend)->shared;
    token_mover *m = move.from && move.to ? &shared->page_to_page : &shared->page_and_host;
    pthread_mutex_lock(&m->lock);
    shard_builder_begin(&m->builder);
    bool ok = run_move(&m->builder, move, why);
    shard_builder_end(&m->builder, IDLE_MOVER_BYTES);
    pthread_mutex_unlock(&m->lock);
    return ok;
}

// ---- The NaN report ----

// Downloads those of the caller's tensors that are on a GPU, and points `staging` at the copies.
static bool fetch_tensors(shard_pass *pass, attn_batch batch, cuda_staging *staging,
                          char **host_copy, fault *why)
{
    if (batch.page_size)
        batch.on_device &= ~CUDA_KEY_ROLES;
    batch.page_size = 0;
    if (!cuda_stage_for_host(staging, &batch, pass->operation, NULL, why) ||
        !(*host_copy = cuda_nan_search_allocate(staging->bytes, why)) ||
        !cuda_stage_for_host(staging, &batch, pass->operation, *host_copy, why))
        return false;
    shard_builder *builder = &pass->builder;
    int64_t limit = builder->group->options.chunk_bytes;
    for (int64_t i = 0, bytes = 0; i < staging->inputs.count; i++) {
        for (cuda_copy rest = staging->inputs.at[i]; rest.tokens > 0;) {
            cuda_copy copy = cuda_copy_take_front(&rest, limit);
            bytes += cuda_copy_bytes(&copy);
            shard_builder_move(builder, (shard_location){pass->root},
                               (shard_location){pass->root, true}, copy);
            if (bytes >= limit && !shard_builder_flush(builder, why))
                return false;
            bytes = bytes >= limit ? 0 : bytes;
        }
    }
    return shard_builder_flush(builder, why);
}

// Downloads the cached keys that the sequence's queries can see, as records.
static bool fetch_records(shard_pass *pass, attn_sequence *sequence, char **records, fault *why)
{
    const attn_batch *batch = pass->batch;
    int64_t size = batch->page_size;
    attn_span keys = attn_all_visible_keys(batch, sequence);
    int64_t token_bytes = batch->kv.heads * attn_record_bytes(&batch->kv);
    int64_t max_runs = attn_table_max_runs(size, attn_span_length(keys));
    attn_token_run *runs = allocate(max_runs, sizeof *runs, "keys", why);
    *records = runs ? cuda_nan_search_allocate(attn_span_length(keys) * token_bytes, why) : NULL;
    attn_page_format layer = {batch->kv, size, 1, shard_pass_layer(pass)};
    attn_token_move move = {&layer, runs, .records = *records};
    if (*records)
        move.count = attn_table_runs(&sequence->table, size, keys, runs);
    bool ok = *records && run_move(&pass->builder, move, why);
    free(runs);
    sequence->k = (attn_rows){cuda_offset(*records, -keys.begin * token_bytes), token_bytes,
                              attn_record_bytes(&batch->kv)};
    return ok;
}

// Fetches the first sequence with a non-finite result to the host, and searches it as the
// single-GPU back end does. If there is not enough memory for that, the report says so.
static bool find_nan_cause(shard_pass *pass, const attn_cancel_token *cancel,
                           attn_nan_report *report, fault *why)
{
    attn_batch suspects = cuda_nan_search_suspects(pass->batch, pass->builder.first_non_finite);
    cuda_staging staging = {0};
    char *host_copy = NULL;
    char *records = NULL;
    fault cause;
    shard_builder_begin(&pass->builder);
    bool ok =
        fetch_tensors(pass, suspects, &staging, &host_copy, &cause) &&
        (!suspects.page_size || fetch_records(pass, &staging.sequences->base, &records, &cause)) &&
        cuda_nan_search_on_host(&staging, pass->operation, suspects.page_size, cancel, report,
                                &cause);
    shard_builder_end(&pass->builder, 0);
    free(records);
    free(host_copy);
    cuda_staging_free(&staging);
    return ok || cuda_nan_search_failed(&suspects, pass->operation, report, &cause, why);
}

// ---- Append, forward and backward ----

static bool run(attn_backend *backend, const attn_batch *batch, cuda_operation operation,
                const attn_cancel_token *cancel, attn_nan_report *report, fault *why)
{
    shard_pass *pass = &((shard_backend *)backend)->pass;
    report->tensor = NULL;
    return supports(backend, batch, why) && shard_pass_run(pass, batch, operation, cancel, why) &&
           (pass->builder.first_non_finite == CUDA_ALL_FINITE ||
            find_nan_cause(pass, cancel, report, why));
}

static bool append(attn_backend *backend, const attn_batch *batch, const attn_cancel_token *cancel,
                   fault *why)
{
    return run(backend, batch, CUDA_APPEND, cancel, &(attn_nan_report){0}, why);
}

static bool forward(attn_backend *backend, const attn_batch *batch, const attn_cancel_token *cancel,
                    attn_nan_report *report, fault *why)
{
    return run(backend, batch, CUDA_FORWARD, cancel, report, why);
}

static bool backward(attn_backend *backend, const attn_batch *batch,
                     const attn_cancel_token *cancel, attn_nan_report *report, fault *why)
{
    return run(backend, batch, CUDA_BACKWARD, cancel, report, why);
}

static void trim_mover(token_mover *m)
{
    pthread_mutex_lock(&m->lock);
    shard_builder_trim(&m->builder);
    pthread_mutex_unlock(&m->lock);
}

static void trim(attn_backend *backend, bool idle)
{
    shard_backend *shards = (shard_backend *)backend;
    shard_builder_trim(&shards->pass.builder);
    if (!idle)
        return;
    trim_mover(&shards->shared->page_to_page);
    trim_mover(&shards->shared->page_and_host);
    shard_group_trim(group_of(backend));
}

// ---- Lifetime ----

static void destroy(attn_backend *backend)
{
    shard_backend *shards = (shard_backend *)backend;
    shared_group *shared = shards->shared;
    shard_pass_free(&shards->pass);
    if (backend == shared->group.backend) {
        shard_builder_close(&shared->page_to_page.builder);
        shard_builder_close(&shared->page_and_host.builder);
        shard_group_close(&shared->group);
        free(shared);
    }
    free(shards);
}

static attn_backend *clone_backend(attn_backend *backend, bool urgent, fault *why);

// The group need not be open yet.
static void init_backend(shard_backend *shards, shared_group *shared, const shard_options *options,
                         int ranks)
{
    static const char *const layouts[] = {"auto", "heads", "context"};
    shards->shared = shared;
    shards->base = (attn_backend){.device = shared->name,
                                  .kernels = shared->kernels.text,
                                  .threads = 1,
                                  .tensor_core_dims = cuda_tensor_core_dims(options->families),
                                  .gpus = shared->group.control.gpus,
                                  .gpu_count = ranks,
                                  .layout = layouts[options->layout],
                                  .placements = ranks,
                                  .supports = supports,
                                  .estimate_ns = cuda_estimate_ns,
                                  .estimate_memory = cuda_estimate_memory,
                                  .layer_bytes = layer_bytes,
                                  .place = place,
                                  .allocate = allocate_pages,
                                  .release = release_pages,
                                  .map_region = map_region,
                                  .unmap_region = unmap_region,
                                  .move_tokens = move_tokens,
                                  .clone = clone_backend,
                                  .append = append,
                                  .forward = forward,
                                  .backward = backward,
                                  .trim = trim,
                                  .destroy = destroy};
}

// Clones get the group's lock in FIFO order, one command list at a time, so none has priority.
static attn_backend *clone_backend(attn_backend *backend, bool urgent, fault *why)
{
    (void)urgent;
    shard_group *group = group_of(backend);
    shard_backend *shards = allocate(1, sizeof *shards, "a back end", why);
    if (!shards)
        return NULL;
    init_backend(shards, ((shard_backend *)backend)->shared, &group->options, group->ranks);
    shards->base.memory_bytes = backend->memory_bytes;
    if (shard_builder_open(&shards->pass.builder, group, why))
        return &shards->base;
    destroy(&shards->base);
    return NULL;
}

attn_backend *shard_backend_create(const shard_options *options, const shard_member *members,
                                   int count, fault *why)
{
    shared_group *shared = allocate(1, sizeof *shared, "a group", why);
    shard_backend *shards = shared ? allocate(1, sizeof *shards, "a back end", why) : NULL;
    if (!shards) {
        for (int rank = 0; rank < count; rank++)
            members[rank].link->destroy(members[rank].link);
        free(shared);
        return NULL;
    }
    snprintf(shared->name, sizeof shared->name, "%d rank%s", count, count == 1 ? "" : "s");
    shared->kernels = cuda_families_format(options->families);
    for (int rank = 0; rank < count; rank++)
        shared->ordinals[rank] = members[rank].ordinal;
    pthread_mutex_init(&shared->page_to_page.lock, NULL);
    pthread_mutex_init(&shared->page_and_host.lock, NULL);
    init_backend(shards, shared, options, count);

    shard_group *group = &shared->group;
    if (shard_group_open(group, options, members, count, &shards->base, why) &&
        shard_builder_open(&shared->page_to_page.builder, group, why) &&
        shard_builder_open(&shared->page_and_host.builder, group, why) &&
        shard_builder_open(&shards->pass.builder, group, why))
        return &shards->base;
    destroy(&shards->base);
    return NULL;
}
