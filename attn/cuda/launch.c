#include "attn/cuda/launch.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "attn/cuda/device_plan.h"
#include "attn/cuda/pages.h"
#include "attn/dropout.h"

// Split-KV tiles are launched in rounds, whose partial results take about this much workspace.
#define PARTIAL_RESULT_BYTES (256 * MIB)
// Key tiles are launched in rounds too, since a broadcast tensor can have any number of them.
#define KEY_TILES 16384
// An L2 band (see attn_item_order) has at least this many times the CTAs that run at once. With
// fewer, the heaviest CTA would outlast the rest; with more, their keys would not stay in L2. It is
// just under 2, so that 256 CTAs are enough for 132 multiprocessors.
#define BAND_WAVES 1.875
// A persistent CTA exits after about this many scores, an estimated millisecond, so that a
// high-priority stream's CTAs can start.
#define SCORES_PER_CTA 0x1p24
// Copies and sums are cut into pieces of about this size, one for each CTA.
#define PIECE_BYTES (16 * KIB)

// The state of one launch_attention.
typedef struct {
    cuda_launcher *launcher;
    cuda_stream *stream;
    const cuda_staging *staging;
    const attn_batch *batch; // &staging->batch
    cuda_family family;
    const cuda_kernel_set *kernels;
    attn_item_order order;
    cuda_params params;
    fault *why;
    cuda_device_plan *device_plan; // or NULL, and the host plans the batch
} launch_context;

typedef enum { ALL_ITEMS, FORWARD_TILES, DECODE_TILES, TILES_TO_MERGE } item_filter;

// One kernel, and the items of a plan that it runs.
typedef struct {
    const cuda_kernel *kernel;
    item_filter filter;
    int64_t subtasks; // tasks for each item and KV head: rows to merge, or dk and dv
    cuda_tma_use use; // of a wgmma kernel
    attn_span items;  // its range of launcher->items, set by list_items
} kernel_launch;

// ---- From a plan to launches ----

static int64_t partial_index_of(const attn_work_item *item)
{
    return item->first_partial + item->split * attn_span_length(item->rows);
}

// Cascade attention: sequences that share a prefix put their rows into one tile, which reads each
// split of the prefix once. Each row's partial result goes where it would have gone alone, so
// no bit changes.
static bool list_cascade_rows(launch_context *ctx, const attn_work_item *item, cuda_work *work)
{
    cuda_launcher *launcher = ctx->launcher;
    work->stationary = (attn_span){launcher->cascade_count,
                                   launcher->cascade_count + attn_span_length(item->rows)};
    work->splits = item->cascade->splits;
    work->is_cascade = true;
    if (!CUDA_GROW(launcher->cascade_rows, launcher->cascade_capacity, work->stationary.end,
                   "a plan", ctx->why))
        return false;
    int64_t group = attn_group_size(ctx->batch);
    for (const attn_work_item *split = item->cascade; split < item->cascade + item->cascade_count;
         split++) {
        const attn_rows *q =
            &ctx->staging->sequences[split->sequence - ctx->batch->sequences].base.q;
        for (int64_t row = split->rows.begin; row < split->rows.end; row++)
            launcher->cascade_rows[launcher->cascade_count++] =
                (cuda_cascade_row){attn_row(q, row / group, row % group), group * q->head_stride,
                                   partial_index_of(split) + row - split->rows.begin};
    }
    return true;
}

static bool passes_filter(const launch_context *ctx, item_filter filter, const attn_work_item *item)
{
    if (filter == ALL_ITEMS || filter == TILES_TO_MERGE)
        return filter == ALL_ITEMS || (item->splits > 1 && item->split == 0);
    bool is_decode = attn_span_length(item->rows) <= ctx->kernels->decode.launch.tile;
    return is_decode == (filter == DECODE_TILES);
}

static bool list_item(launch_context *ctx, const kernel_launch *launch, const attn_work_item *item,
                      bool keys_stationary)
{
    cuda_launcher *launcher = ctx->launcher;
    if (!passes_filter(ctx, launch->filter, item))
        return true;
    if (!CUDA_GROW(launcher->items, launcher->capacity, launcher->count + 1, "a plan", ctx->why))
        return false;
    cuda_work *work = &launcher->items[launcher->count++];
    *work = (cuda_work){.sequence = item->sequence - ctx->batch->sequences,
                        .stationary = keys_stationary ? item->keys : item->rows,
                        .streamed = keys_stationary ? item->rows : item->keys,
                        .splits = item->splits,
                        .partial_index = partial_index_of(item)};
    return !item->cascade_count || list_cascade_rows(ctx, item, work);
}

static bool list_items(launch_context *ctx, kernel_launch *launch, bool keys_stationary)
{
    cuda_launcher *launcher = ctx->launcher;
    launch->items.begin = launcher->count;
    const attn_plan *plan = &launcher->plan;
    for (const attn_work_item *item = plan->items; item < plan->items + plan->count; item++) {
        // The merge takes a cascade item's sequences one by one.
        bool expand = launch->filter == TILES_TO_MERGE && item->cascade_count;
        for (int64_t i = 0; i < (expand ? item->cascade_count : 1); i++)
            if (!list_item(ctx, launch, expand ? &item->cascade[i] : item, keys_stationary))
                return false;
    }
    launch->items.end = launcher->count;
    return true;
}

// Builds the descriptors of each sequence that has items. For dk and dv, it also converts the
// streamed range from rows to queries: see key_side_by_head.
static bool build_tma_descriptors(launch_context *ctx, const kernel_launch *launch)
{
    cuda_launcher *launcher = ctx->launcher;
    if (!CUDA_GROW(launcher->tma_indices, launcher->tma_index_capacity, ctx->batch->count, "a plan",
                   ctx->why))
        return false;
    int32_t *indices = launcher->tma_indices;
    for (const cuda_work *work = launcher->items; work < launcher->items + launcher->count; work++)
        indices[work->sequence] = -1;

    int64_t group = launch->use == CUDA_TMA_DKV ? attn_group_size(ctx->batch) : 1;
    for (cuda_work *work = launcher->items; work < launcher->items + launcher->count; work++) {
        if (indices[work->sequence] < 0) {
            if (!CUDA_GROW(launcher->tma, launcher->tma_capacity, launcher->tma_count + 1, "a plan",
                           ctx->why))
                return false;
            indices[work->sequence] = (int32_t)launcher->tma_count;
            ctx->stream->group->slow_paths |=
                cuda_tma_describe(&launcher->tma[launcher->tma_count++], ctx->staging,
                                  work->sequence, launch->use, &launch->kernel->launch);
        }
        work->tma_index = indices[work->sequence];
        work->streamed = (attn_span){work->streamed.begin / group, work->streamed.end / group};
    }
    return true;
}

static int64_t task_count(const launch_context *ctx, const kernel_launch *launch)
{
    return attn_span_length(launch->items) * ctx->batch->kv.heads * launch->subtasks;
}

enum { TMA, ITEMS, CASCADE_ROWS, COUNTERS, LISTS };

// Uploads all the lists in one copy, the most strictly aligned first, and returns their device
// addresses.
static bool upload_lists(launch_context *ctx, int64_t counters, char *addresses[LISTS])
{
    static const uint32_t zero;
    const cuda_launcher *launcher = ctx->launcher;
    cuda_copy lists[LISTS] = {
        cuda_flat_copy(launcher->tma, NULL, launcher->tma_count * (int64_t)sizeof *launcher->tma),
        cuda_flat_copy(launcher->items, NULL, launcher->count * (int64_t)sizeof *launcher->items),
        cuda_flat_copy(launcher->cascade_rows, NULL,
                       launcher->cascade_count * (int64_t)sizeof *launcher->cascade_rows),
        {{(char *)&zero}, {NULL, 0, 0, sizeof zero}, 1, 1, counters, sizeof zero}};
    int64_t bytes = 0;
    for (int i = 0; i < LISTS; i++)
        bytes += cuda_copy_bytes(&lists[i]);
    // A step's layers have the same items. Descriptors differ by layer, and kernels write counters.
    cuda_resident *resident = ctx->staging->resident;
    if (resident && ctx->batch->page_size && !counters && cuda_resident_fits(bytes))
        return cuda_resident_upload(&resident->items, ctx->stream,
                                    ctx->batch->sequences->table.pages, lists, COUNTERS, addresses,
                                    ctx->why);
    if (!cuda_stream_reserve(ctx->stream, &ctx->stream->items, bytes, "the work items", ctx->why))
        return false;

    char *next = ctx->stream->items.memory;
    for (int i = 0; i < LISTS; i++) {
        addresses[i] = lists[i].to.data = next;
        next += cuda_copy_bytes(&lists[i]);
    }
    return cuda_stream_upload(ctx->stream, lists, LISTS, ctx->why);
}

static uint32_t tasks_per_cta(const attn_plan *plan)
{
    double heaviest = 1;
    for (const attn_work_item *item = plan->items; item < plan->items + plan->count; item++)
        heaviest = fmax(heaviest, item->cost);
    return (uint32_t)ceil(SCORES_PER_CTA / heaviest);
}

// Launches a kernel over `count` items. Only a persistent one has `counters`.
static bool launch_items(launch_context *ctx, const cuda_kernel *kernel, const cuda_work *items,
                         int64_t count, int64_t subtasks, uint32_t *counters)
{
    cuda_params *params = &ctx->params;
    params->items = items;
    params->item_count = cuda_divisor_of(count);
    params->subtasks = cuda_divisor_of(subtasks);
    int64_t tasks = count * ctx->batch->kv.heads * subtasks;
    return counters ? cuda_stream_launch_persistent(ctx->stream, kernel, params, tasks, counters,
                                                    ctx->why)
                    : cuda_stream_launch(ctx->stream, kernel, params, tasks, ctx->why);
}

// Launches the kernels in order, over the launcher's plan. A wgmma kernel must be the only one.
static bool launch_plan(launch_context *ctx, kernel_launch *launches, int64_t count,
                        bool keys_stationary)
{
    cuda_launcher *launcher = ctx->launcher;
    launcher->count = launcher->cascade_count = launcher->tma_count = 0;
    for (kernel_launch *launch = launches; launch < launches + count; launch++)
        if (!list_items(ctx, launch, keys_stationary))
            return false;
    if (launcher->count == 0)
        return true;

    bool persistent = launches->kernel->launch.wgmma_block != 0; // only wgmma's are persistent
    char *lists[LISTS] = {0};
    if ((persistent && !build_tma_descriptors(ctx, launches)) ||
        !upload_lists(ctx,
                      persistent ? ceil_div(task_count(ctx, launches), CUDA_TASKS_PER_COUNTER) : 0,
                      lists))
        return false;
    cuda_params *params = &ctx->params;
    params->tma = (const cuda_tma_descriptors *)lists[TMA];
    params->cascade_rows = (const cuda_cascade_row *)lists[CASCADE_ROWS];
    params->band_heads = cuda_divisor_of(launcher->plan.band_heads);
    params->tasks_per_cta = persistent ? tasks_per_cta(&launcher->plan) : 0;
    for (const kernel_launch *launch = launches; launch < launches + count; launch++)
        if (!launch_items(ctx, launch->kernel,
                          (const cuda_work *)lists[ITEMS] + launch->items.begin,
                          attn_span_length(launch->items), launch->subtasks,
                          persistent ? (uint32_t *)lists[COUNTERS] : NULL))
            return false;
    return cuda_stream_pause_timing(ctx->stream, ctx->why);
}

// A plan on the GPU writes all its lists at once. So a launch waits for launch_device_plan.
static bool defer(launch_context *ctx, const kernel_launch *launch, cuda_item_list list)
{
    list.by_head = launch->use == CUDA_TMA_DKV && launch->kernel->launch.wgmma_block;
    cuda_device_plan_add(
        ctx->device_plan, list,
        (cuda_list_launch){launch->kernel, launch->subtasks, launch->use, ctx->order.band_blocks});
    return true;
}

static bool launch_device_plan(launch_context *ctx)
{
    cuda_device_plan *plan = ctx->device_plan;
    bool ok = cuda_device_plan_launch(plan, &ctx->params, ctx->why);
    for (int i = 0; i < plan->count && ok; i++) {
        const cuda_list_launch *launch = &plan->launches[i];
        const cuda_item_list *list = &plan->params.lists[i];
        ctx->params.tma = launch->tma;
        ctx->params.band_heads = cuda_divisor_of(launch->band_heads);
        ctx->params.tasks_per_cta = (uint32_t)ceil(SCORES_PER_CTA / launch->tile_cost);
        ok = launch_items(ctx, launch->kernel, list->items, list->count, launch->subtasks,
                          launch->task_counter);
    }
    return ok;
}

void cuda_launcher_free(cuda_launcher *launcher)
{
    attn_plan_free(&launcher->plan);
    free(launcher->items);
    free(launcher->cascade_rows);
    free(launcher->tma);
    free(launcher->tma_indices);
    free(launcher->skipped);
    free(launcher->pieces.at);
    free(launcher->new_key_copies.at);
    free(launcher->new_keys);
    free(launcher->sums);
    *launcher = (cuda_launcher){launcher->table, launcher->invariant};
}

// ---- Tiling ----

// The tile size of a kernel that accumulates `dims` + `more_dims` values for each row or key.
static int64_t tile_size(const launch_context *ctx, const cuda_kernel *kernel, int64_t dims,
                         int64_t more_dims)
{
    int64_t sums = round_up(dims, 4) + round_up(more_dims, 4);
    return ctx->family == CUDA_GENERAL
               ? min64(kernel->launch.tile, round_down(CUDA_GENERAL_ACCUMULATORS / sums, 4))
               : kernel->launch.tile;
}

static bool check_cancel_between_plans(const launch_context *ctx, attn_plan_cursor next)
{
    return next.sequence == ctx->batch->count ||
           attn_cancel_check(ctx->stream->group->cancel, ctx->why);
}

static bool launch_row_tiles(launch_context *ctx, kernel_launch launch, int64_t tile)
{
    if (ctx->device_plan)
        return defer(ctx, &launch, (cuda_item_list){CUDA_ROW_TILES, tile});
    attn_tiling tiling = {tile, .order = ctx->order};
    return attn_plan_build_row_tiles(&ctx->launcher->plan, ctx->batch, &tiling,
                                     &(attn_plan_cursor){0}, ctx->why) &&
           launch_plan(ctx, &launch, 1, /*keys_stationary=*/false);
}

static bool launch_key_tiles(launch_context *ctx, kernel_launch launch, int64_t tile, bool all)
{
    if (ctx->device_plan)
        return defer(ctx, &launch,
                     (cuda_item_list){all ? CUDA_KEY_TILES : CUDA_VISIBLE_KEY_TILES, tile});
    attn_key_tiling tiling = {tile, KEY_TILES, all, ctx->order};
    for (attn_plan_cursor next = {0}; next.sequence < ctx->batch->count;)
        if (!attn_plan_build_key_tiles(&ctx->launcher->plan, ctx->batch, &tiling, &next,
                                       ctx->why) ||
            !launch_plan(ctx, &launch, 1, /*keys_stationary=*/true) ||
            !check_cancel_between_plans(ctx, next))
            return false;
    return true;
}

// ---- Forward ----

static int64_t max_split_rows(const attn_plan *plan)
{
    int64_t rows = 0;
    for (const attn_work_item *item = plan->items; item < plan->items + plan->count; item++) {
        rows = item->splits > 1 ? max64(rows, attn_span_length(item->rows)) : rows;
        for (int64_t i = 0; i < item->cascade_count; i++)
            rows = max64(rows, attn_span_length(item->cascade[i].rows));
    }
    return rows;
}

// The rows of a tile are all loaded with one dim_stride.
static bool can_cascade(const launch_context *ctx)
{
    const cuda_sequence *sequences = ctx->staging->sequences;
    for (int64_t i = 1; i < ctx->batch->count; i++)
        if (sequences[i].base.q.dim_stride != sequences->base.q.dim_stride)
            return false;
    return true;
}

// Forward on the mma or general kernels. A sequence with few rows, as in decode, runs with split-KV
// (flash-decoding), and merge_splits combines the partial results. Splitting changes the rounding,
// so for prefill to match decode bit for bit (`invariant`) every tile is split, which is slower.
static bool launch_forward(launch_context *ctx)
{
    const attn_kv_shape *kv = &ctx->batch->kv;
    attn_plan *plan = &ctx->launcher->plan;
    int64_t partial_bytes = kv->heads * cuda_partial_bytes(kv->v_head_dim);
    attn_tiling tiling = {.tile_rows = tile_size(ctx, &ctx->kernels->forward, kv->v_head_dim, 0),
                          .split_rows = ctx->launcher->invariant ? INT64_MAX : CUDA_SPLIT_ROWS,
                          .max_partials = PARTIAL_RESULT_BYTES / partial_bytes,
                          .order = ctx->order};
    kernel_launch launches[] = {{&ctx->kernels->forward, FORWARD_TILES, 1},
                                {&ctx->kernels->decode, DECODE_TILES, 1},
                                {&ctx->launcher->table->merge_splits, TILES_TO_MERGE}};
    if (ctx->device_plan) {
        static const cuda_tile_kind kinds[] = {CUDA_ROW_TILES, CUDA_DECODE_TILES,
                                               CUDA_TILES_TO_MERGE};
        for (int i = 0; i < COUNT_OF(launches); i++)
            defer(ctx, &launches[i],
                  (cuda_item_list){kinds[i], tiling.tile_rows, ctx->kernels->decode.launch.tile,
                                   tiling.split_rows});
        return true;
    }
    tiling.cascade_rows = can_cascade(ctx) ? tiling.tile_rows : 0;
    for (attn_plan_cursor next = {0}; next.sequence < ctx->batch->count;) {
        if (!attn_plan_build_row_tiles(plan, ctx->batch, &tiling, &next, ctx->why) ||
            !cuda_stream_reserve(ctx->stream, &ctx->stream->partials,
                                 plan->partials * partial_bytes, "split-KV's partial results",
                                 ctx->why))
            return false;
        ctx->params.partials = ctx->stream->partials.memory;
        launches[COUNT_OF(launches) - 1].subtasks = max_split_rows(plan);
        if (!launch_plan(ctx, launches, COUNT_OF(launches), /*keys_stationary=*/false) ||
            !check_cancel_between_plans(ctx, next))
            return false;
    }
    return true;
}

// ---- Backward ----

static int64_t bias_tiles(const attn_grid *grid)
{
    int64_t each = ceil_div(grid->shape[2], CUDA_BIAS_ROWS);
    return each && grid->shape[3]
               ? grid->shape[0] * grid->shape[1] * each * ceil_div(grid->shape[3], CUDA_BIAS_KEYS)
               : 0;
}

static bool launch_backward(launch_context *ctx)
{
    const attn_kv_shape *kv = &ctx->batch->kv;
    const cuda_kernel_set *set = ctx->kernels;
    bool dk_and_dv_apart = ctx->family == CUDA_WGMMA &&
                           max64(kv->head_dim, kv->v_head_dim) > CUDA_WGMMA_FUSED_DKV_DIMS;
    return launch_row_tiles(ctx, (kernel_launch){&set->preprocess, ALL_ITEMS, 1},
                            set->preprocess.launch.tile) &&
           launch_row_tiles(ctx, (kernel_launch){&set->dq, ALL_ITEMS, 1, .use = CUDA_TMA_DQ},
                            tile_size(ctx, &set->dq, kv->head_dim, 0)) &&
           launch_key_tiles(
               ctx, (kernel_launch){&set->dkv, ALL_ITEMS, 1 + dk_and_dv_apart, .use = CUDA_TMA_DKV},
               tile_size(ctx, &set->dkv, kv->head_dim, kv->v_head_dim), !ctx->batch->partial);
}

// These gradients sum over all the sequences.
static bool launch_bias_and_sink_gradients(launch_context *ctx)
{
    const attn_batch *batch = ctx->batch;
    const cuda_kernel_table *table = ctx->launcher->table;
    // With a bias, every sequence has the same family. The batch may be empty.
    cuda_family family = cuda_select_family(table->families, batch,
                                            batch->count ? batch->sequences : &(attn_sequence){0});
    return cuda_stream_launch(ctx->stream, &cuda_kernels_for(table, family, &batch->kv, true)->bias,
                              &ctx->params, bias_tiles(&batch->d_bias), ctx->why) &&
           cuda_stream_launch(ctx->stream, &table->sinks, &ctx->params,
                              batch->d_sinks.data ? batch->heads : 0, ctx->why);
}

// ---- Forward and backward ----

static cuda_params make_params(const cuda_stream *stream, const cuda_staging *staging)
{
    const attn_batch *batch = &staging->batch;
    const attn_options *options = &batch->options;
    return (cuda_params){
        .batch = *batch,
        .sequences = (const cuda_sequence *)stream->tensors.memory,
        .group = cuda_divisor_of(attn_group_size(batch)),
        .page_size = cuda_divisor_of(cuda_page_size(batch)),
        .aligned = staging->aligned,
        .dropout_threshold = dropout_threshold(options),
        .dropout_rescale = (float)dropout_rescale(options),
        .inverse_softcap = options->softcap != 0 ? fminf(1 / options->softcap, FLT_MAX) : 0,
    };
}

// Launches the kernels of one family, for the sequences that select it.
static bool launch_family(launch_context *ctx, cuda_family family, cuda_operation operation,
                          bool masked)
{
    cuda_launcher *launcher = ctx->launcher;
    const attn_batch *batch = ctx->batch;
    bool any = ctx->device_plan && cuda_device_plan_select(ctx->device_plan, family);
    for (int64_t i = 0; i < batch->count && !ctx->device_plan; i++) {
        launcher->skipped[i] =
            cuda_select_family(launcher->table->families, batch, &batch->sequences[i]) != family;
        any |= !launcher->skipped[i];
    }
    if (!any)
        return true;
    ctx->family = family;
    ctx->kernels = cuda_kernels_for(launcher->table, family, &batch->kv, masked);
    cuda_stream_group *group = ctx->stream->group;
    group->families |= 1U << family;
    bool left_tensor_cores =
        batch->kv.callers_fp8 &&
        attn_suits_tensor_cores(&batch->kv, cuda_tensor_core_dims(launcher->table->families));
    if (family == CUDA_GENERAL ? left_tensor_cores : !ctx->staging->aligned)
        group->slow_paths |= 1U << ATTN_SLOW_UNALIGNED;
    // One wgmma CTA fits on a multiprocessor, or two of another family.
    int resident = (family == CUDA_WGMMA ? 1 : 2) * group->gpu->multiprocessors;
    ctx->order = (attn_item_order){launcher->skipped, (int64_t)(BAND_WAVES * resident)};
    if (operation == CUDA_BACKWARD)
        return launch_backward(ctx);
    return family == CUDA_WGMMA
               ? launch_row_tiles(ctx, (kernel_launch){&ctx->kernels->forward, ALL_ITEMS, 1},
                                  ctx->kernels->forward.launch.tile)
               : launch_forward(ctx);
}

static bool launch_attention(cuda_launcher *launcher, cuda_stream *stream,
                             const cuda_staging *staging, cuda_operation operation,
                             int64_t first_sequence, fault *why)
{
    const attn_batch *batch = &staging->batch;
    const cuda_kernel_table *table = launcher->table;
    launch_context ctx = {launcher, stream, staging, batch, .params = make_params(stream, staging),
                          why};
    ctx.params.first_sequence = first_sequence;
    ctx.params.seed = launcher->seed;
    if (operation == CUDA_MERGE_SHARDS)
        return launch_row_tiles(&ctx, (kernel_launch){&table->merge_shards, ALL_ITEMS, 1},
                                table->merge_shards.launch.tile);

    // The masked kernels also handle score modifiers, dropout and unaligned rows.
    bool may_hide_keys = false;
    bool needs_masked =
        !staging->aligned || batch->options.softcap != 0 || batch->options.dropout != 0;
    for (const attn_sequence *s = batch->sequences; s < batch->sequences + batch->count; s++) {
        may_hide_keys |= s->mask.data || s->bias.data;
        needs_masked |= may_hide_keys || s->slopes.data;
    }
    if (!CUDA_GROW(launcher->skipped, launcher->skipped_capacity, batch->count + 1, "a plan", why))
        return false;

    cuda_device_plan device_plan;
    if (staging->device_pages)
        cuda_device_plan_init(ctx.device_plan = &device_plan, stream, table, staging);

    bool ok = !may_hide_keys ||
              launch_key_tiles(&ctx, (kernel_launch){&table->visible_keys, ALL_ITEMS, 1},
                               table->visible_keys.launch.tile, false);
    for (cuda_family family = 0; family < CUDA_FAMILIES && ok; family++)
        ok = launch_family(&ctx, family, operation, needs_masked);
    ok = ok && (!ctx.device_plan || launch_device_plan(&ctx));
    launcher->launched = ctx.params;
    return ok && (operation == CUDA_FORWARD || launch_bias_and_sink_gradients(&ctx)) &&
           (!ctx.device_plan || cuda_device_plan_finish(ctx.device_plan, why));
}

// ---- Copies ----

// Uploads a kernel's list of work, and launches one CTA for each of `tasks`.
static bool launch_list(cuda_stream *stream, const cuda_kernel *kernel, cuda_params params,
                        const void *list, int64_t bytes, int64_t tasks, fault *why)
{
    if (!cuda_stream_reserve(stream, &stream->items, bytes, "the work items", why))
        return false;
    params.items = (const cuda_work *)stream->items.memory; // or another member of its union
    cuda_copy upload = cuda_flat_copy(list, stream->items.memory, bytes);
    return cuda_stream_upload(stream, &upload, bytes > 0, why) &&
           cuda_stream_launch(stream, kernel, &params, tasks, why);
}

bool cuda_launch_copies(cuda_launcher *launcher, cuda_stream *stream, const cuda_copy_list *copies,
                        fault *why)
{
    cuda_copy_list *pieces = &launcher->pieces;
    pieces->count = 0;
    for (int64_t i = 0; i < copies->count; i++)
        for (cuda_copy rest = copies->at[i]; rest.tokens > 0;)
            if (!cuda_copy_list_add(pieces, cuda_copy_take_front(&rest, PIECE_BYTES), why))
                return false;
    return launch_list(stream, &launcher->table->copy, (cuda_params){0}, pieces->at,
                       pieces->count * (int64_t)sizeof *pieces->at, pieces->count, why);
}

bool cuda_launch_sums(cuda_launcher *launcher, cuda_stream *stream, const cuda_sum *sums,
                      int64_t count, fault *why)
{
    int64_t pieces = 0;
    for (const cuda_sum *sum = sums; sum < sums + count; sum++) {
        for (cuda_copy rest = sum->copy; rest.tokens > 0; pieces++) {
            if (!CUDA_GROW(launcher->sums, launcher->sum_capacity, pieces + 1, "sums", why))
                return false;
            launcher->sums[pieces] = *sum;
            launcher->sums[pieces].copy = cuda_copy_take_front(&rest, PIECE_BYTES);
        }
    }
    return launch_list(stream, &launcher->table->sum, (cuda_params){0}, launcher->sums,
                       pieces * (int64_t)sizeof *sums, pieces, why);
}

// Lists a run of new keys for the quantise kernel, or as plain copies.
static bool list_run(cuda_launcher *launcher, const attn_kv_shape *kv, cuda_new_keys run,
                     fault *why)
{
    if (kv->format == ATTN_UNQUANTISED) {
        int64_t size = attn_dtype_size(kv->dtype);
        cuda_copy k = {run.from.k, run.to.first.k, run.to.count, kv->heads, kv->head_dim, size};
        cuda_copy v = {run.from.v, run.to.first.v, run.to.count, kv->heads, kv->v_head_dim, size};
        return cuda_copy_list_add(&launcher->new_key_copies, k, why) &&
               (kv->latent || cuda_copy_list_add(&launcher->new_key_copies, v, why));
    }
    if (!CUDA_GROW(launcher->new_keys, launcher->new_key_capacity, launcher->new_key_count + 1,
                   "new keys", why))
        return false;
    launcher->new_keys[launcher->new_key_count++] = run;
    return true;
}

// Lists the new keys in runs that each lie in one page and suit one CTA.
static bool list_new_keys(cuda_launcher *launcher, const attn_batch *batch,
                          const attn_sequence *sequence, const attn_key *from, fault *why)
{
    for (int64_t token = 0; token < sequence->queries;) {
        int64_t key = sequence->position + token;
        attn_span next = {key, min64(key + launcher->table->quantise.launch.tile, sequence->keys)};
        cuda_new_keys run = {*from, cuda_key_run_at(batch, sequence, next)};
        run.from.k.data = attn_row(&from->k, token, 0);
        run.from.v.data = batch->kv.latent ? NULL : attn_row(&from->v, token, 0);
        if (!list_run(launcher, &batch->kv, run, why))
            return false;
        token += run.to.count;
    }
    return true;
}

// Stores the batch's new keys and values in its pages, quantised if the pages are 8-bit.
static bool launch_append(cuda_launcher *launcher, cuda_stream *stream, const cuda_staging *staging,
                          fault *why)
{
    const attn_batch *batch = &staging->batch;
    launcher->new_key_count = launcher->new_key_copies.count = 0;
    for (int64_t i = 0; i < batch->count; i++)
        if (!list_new_keys(launcher, batch, &batch->sequences[i], &staging->new_keys[i], why))
            return false;
    if (batch->kv.format == ATTN_UNQUANTISED)
        return cuda_launch_copies(launcher, stream, &launcher->new_key_copies, why);
    int64_t runs = launcher->new_key_count;
    // One band of all the KV heads.
    cuda_params params = {.batch.kv = batch->kv, .band_heads = cuda_divisor_of(batch->kv.heads)};
    return launch_list(stream, &launcher->table->quantise, params, launcher->new_keys,
                       runs * (int64_t)sizeof *launcher->new_keys, runs * batch->kv.heads, why);
}

// ---- A whole batch ----

static bool stage(cuda_stream *stream, cuda_staging *staging, const attn_batch *batch,
                  cuda_operation operation, fault *why)
{
    cuda_buffer *buffer = &stream->tensors;
    if (staging->resident && operation != CUDA_APPEND &&
        !cuda_page_ids_keep(&staging->ids, staging->resident, stream, batch, why))
        return false;
    if (!cuda_stage_for_device(staging, batch, operation, buffer->memory, why))
        return false;
    return staging->bytes <= buffer->bytes ||
           (cuda_stream_reserve(stream, buffer, staging->bytes,
                                "the workspace and the copies of host tensors", why) &&
            cuda_stage_for_device(staging, batch, operation, buffer->memory, why));
}

bool cuda_enqueue(cuda_launcher *launcher, cuda_stream *stream, cuda_staging *staging,
                  const attn_batch *batch, cuda_operation operation, int64_t first_sequence,
                  fault *why)
{
    return stage(stream, staging, batch, operation, why) &&
           cuda_stream_upload(stream, staging->inputs.at, staging->inputs.count, why) &&
           cuda_launch_copies(launcher, stream, &staging->device_copies, why) &&
           (!cuda_appends(operation) || launch_append(launcher, stream, staging, why)) &&
           cuda_stream_pause_timing(stream, why) &&
           (operation == CUDA_APPEND ||
            launch_attention(launcher, stream, staging, cuda_last_operation(operation),
                             first_sequence, why)) &&
           cuda_stream_pause_timing(stream, why);
}
