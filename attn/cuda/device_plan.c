#include "attn/cuda/device_plan.h"

#include <math.h>

#include "attn/cuda/pages.h"
#include "attn/split.h"

_Static_assert(sizeof(cuda_new_keys) <= 2 * sizeof(cuda_copy), "they share their workspace");
_Static_assert(sizeof(cuda_plan_params) <= 4 * KIB, "a longer argument makes each launch slower");

// With pages, or in invariant mode, the bounds can be far more than the tokens need. Past this, the
// caller had better plan on the host, if it can.
#define MAX_WORKSPACE_BYTES GIB
// Sizes stop growing here, where every allocator fails and no sum has overflowed yet.
#define SATURATED_BYTES ((int64_t)1 << 62)
// A packed batch's split tiles may have few rows or many, and mostly are absent. So unless its
// sequences are short on average, the merge has only this many CTAs for each.
#define MERGE_CTAS 4

static const char *obstacle(const attn_batch *batch, const cuda_device_pages *pages, bool waits)
{
    const attn_sequence *full = batch->sequences;
    if (waits)
        return "a call that waits, or has tensors on the host";
    if (batch->count == 0 || full->queries == 0 || full->keys == 0)
        return "empty tensors";
    if (!pages->offsets.k && (full->mask.data || full->bias.data))
        return "pages and a mask or a bias";
    // Past that, more than a sequence's rows decide its family.
    if (full->keys > CUDA_WGMMA_MAX_LENGTH)
        return pages->offsets.k ? "over 2^24 keys" : "a page table of over 2^24 slots";
    if (full->queries * attn_group_size(batch) > CUDA_WGMMA_MAX_LENGTH)
        return "over 2^24 rows for a KV head";
    return NULL;
}

bool cuda_device_plan_supports(const attn_batch *batch, const cuda_device_pages *pages, bool waits,
                               fault *why)
{
    const char *found = obstacle(batch, pages, waits);
    int64_t added = batch->count * pages->added;
    return (!found ||
            FAIL(why, FAULT_UNSUPPORTED, "a plan on the GPU does not work with %s", found)) &&
           (added <= CUDA_MAX_NEW_KEYS ||
            FAIL(why, FAULT_UNSUPPORTED, "a plan on the GPU takes at most %d new keys, not %ld",
                 CUDA_MAX_NEW_KEYS, added));
}

// A batch's part of a tensor. The sequences of a dense one lie at one stride.
static cuda_output output_of(const attn_batch *batch, attn_role role)
{
    const attn_sequence *first = batch->sequences;
    const attn_rows *rows = attn_sequence_rows(first, role);
    const char *next = attn_sequence_rows(first + (batch->count > 1), role)->data;
    cuda_copy shape = cuda_shape_of(batch, role, first->queries, first->keys);
    return (cuda_output){{rows->data,
                          {batch->count, shape.tokens, shape.heads, shape.dim},
                          {(int64_t)(cuda_address(next) - cuda_address(rows->data)),
                           rows->token_stride, rows->head_stride, rows->dim_stride}},
                         role == ATTN_LSE || role == ATTN_SAVED ? ATTN_F32 : batch->dtype};
}

void cuda_device_plan_init(cuda_device_plan *plan, cuda_stream *stream,
                           const cuda_kernel_table *table, const cuda_staging *staging)
{
    const attn_batch *batch = &staging->batch;
    const cuda_device_pages *pages = staging->device_pages;
    const attn_sequence *first = batch->sequences;
    *plan = (cuda_device_plan){
        stream,
        table,
        staging,
        {0, INT64_MAX},
        .is_proportional = pages->offsets.k,
        .params = {*batch, *pages, staging->sequences[0],
                   batch->page_size ? cuda_page_0(batch) : (cuda_key_run){{first->k, first->v}},
                   .sequences = (cuda_sequence *)stream->tensors.memory,
                   .refusal = stream->group->refusal_on_device}};
    if (pages->offsets.count)
        plan->params.batch.count = pages->offsets.count - 1;
    static const attn_role outputs[2][3] = {{ATTN_OUT, ATTN_LSE, ATTN_SAVED},
                                            {ATTN_DQ, ATTN_DK, ATTN_DV}};
    for (int i = 0; i < COUNT_OF(plan->params.outputs); i++)
        plan->params.outputs[i] = output_of(batch, outputs[first->dq.data != NULL][i]);
}

// A sequence's family can differ from the longest's only by its having few rows.
bool cuda_device_plan_select(cuda_device_plan *plan, cuda_family family)
{
    const attn_batch *batch = &plan->staging->batch;
    attn_sequence s = batch->sequences[0];
    bool has_long = cuda_select_family(plan->table->families, batch, &s) == family;
    if (plan->params.pages.offsets.count)
        s.queries = 0;
    bool has_short = cuda_select_family(plan->table->families, batch, &s) == family;
    plan->rows = (attn_span){has_short ? 0 : CUDA_SPLIT_ROWS + 1,
                             has_long ? INT64_MAX : CUDA_SPLIT_ROWS + 1};
    return has_short || has_long;
}

// ---- Bounds on the work, whatever the lengths ----

typedef struct {
    int64_t each, all; // the most of one sequence, and of all together
} amount;

// Of some of a batch's sequences.
typedef struct {
    int64_t sequences;
    amount rows, keys;
} bounds;

static amount amount_of(int64_t sequences, int64_t each, int64_t all)
{
    return (amount){each, min64(all, sequences * each)};
}

// The caller's sequences whose number of rows can be in this range.
static bounds bounds_of(const cuda_device_plan *plan, attn_span range)
{
    const cuda_plan_params *p = &plan->params;
    const cuda_device_offsets *offsets = &p->pages.offsets;
    int64_t group = attn_group_size(&p->batch);
    int64_t count = p->batch.count;
    int64_t rows = p->first.base.queries * group;
    int64_t keys = p->first.base.keys;
    if (!offsets->count)
        return range.begin <= rows && rows < range.end
                   ? (bounds){count, {rows, count * rows}, {keys, count * keys}}
                   : (bounds){0};
    if (range.begin >= range.end)
        return (bounds){0};
    count = range.begin ? min64(count, rows / range.begin) : count;
    int64_t most_rows = min64(rows, range.end - 1);
    int64_t most_keys = offsets->k == offsets->q ? min64(keys, most_rows / group) : keys;
    return (bounds){count, amount_of(count, most_rows, rows),
                    amount_of(count, most_keys, offsets->k ? keys : INT64_MAX)};
}

static int64_t most_tiles(int64_t sequences, amount length, int64_t tile)
{
    return min64(sequences * ceil_div(length.each, tile),
                 min64(length.all, (length.all + sequences * (tile - 1)) / tile));
}

// The splits that the sequences have beyond their first.
static int64_t most_further_splits(bounds b)
{
    return min64(b.sequences * max64(attn_split_count((attn_span){0, b.keys.each}) - 1, 0),
                 b.keys.all / ATTN_SPLIT_KEYS);
}

static bounds bounds_if_split(const cuda_device_plan *plan, const cuda_item_list *list,
                              int64_t min_rows)
{
    return bounds_of(plan, (attn_span){max64(list->rows.begin, min_rows),
                                       min64(list->rows.end - 1, list->split_rows) + 1});
}

static int64_t most_items(const cuda_device_plan *plan, const cuda_item_list *list)
{
    const cuda_plan_params *p = &plan->params;
    bool is_packed = p->pages.offsets.count;
    bool has_keys = list->kind == CUDA_KEY_TILES || list->kind == CUDA_VISIBLE_KEY_TILES;
    int64_t min_rows = has_keys ? 0 : list->kind == CUDA_ROW_TILES ? list->decode_rows + 1 : 1;
    bounds b = bounds_of(plan, (attn_span){max64(list->rows.begin, min_rows), list->rows.end});
    if (is_packed && list->rows.end == INT64_MAX) { // each side has two sequences of padding
        int64_t rows = p->first.base.queries * attn_group_size(&p->batch);
        b = (bounds){b.sequences + 2, {rows, rows}, {p->first.base.keys, p->first.base.keys}};
    }
    if (has_keys)
        return most_tiles(b.sequences, b.keys, list->tile);

    bounds split = bounds_if_split(plan, list, min_rows);
    int64_t further = most_further_splits(split);
    if (list->kind == CUDA_TILES_TO_MERGE)
        return most_tiles(min64(split.sequences, further), split.rows, list->tile);
    if (list->kind == CUDA_DECODE_TILES) { // only a sequence's last tile can be one
        int64_t shortest = is_packed ? 1 : (b.rows.each - 1) % list->tile + 1;
        return shortest <= list->decode_rows ? b.sequences + further : 0;
    }
    b.rows.each = max64(b.rows.each - list->decode_rows, 0);
    return most_tiles(b.sequences, b.rows, list->tile) +
           further * ceil_div(max64(split.rows.each - list->decode_rows, 0), list->tile);
}

// A sequence that is split has at most twice as many splits as further ones.
static double most_partials(bounds split)
{
    double splits = (double)attn_split_count((attn_span){0, split.keys.each});
    return fmin((double)split.rows.all * splits,
                (double)split.rows.each * 2 * (double)most_further_splits(split));
}

void cuda_device_plan_add(cuda_device_plan *plan, cuda_item_list list, cuda_list_launch launch)
{
    list.rows = plan->rows;
    if (!(list.count = most_items(plan, &list)))
        return;
    bounds all = bounds_of(plan, (attn_span){0, INT64_MAX});
    int64_t rows = ceil_div(all.rows.all, max64(all.sequences, 1));
    int64_t keys = ceil_div(all.keys.all, max64(all.sequences, 1));
    if (list.kind == CUDA_TILES_TO_MERGE) {
        bounds split = bounds_if_split(plan, &list, 1);
        plan->partials = most_partials(split);
        plan->is_proportional &= list.split_rows <= CUDA_SPLIT_ROWS;
        bool mostly_split = rows <= list.split_rows;
        launch.subtasks =
            min64(min64(split.rows.each, list.tile), mostly_split ? rows : MERGE_CTAS);
    }
    bool has_keys = list.kind == CUDA_KEY_TILES || list.kind == CUDA_VISIBLE_KEY_TILES;
    launch.band_heads =
        attn_band_heads(plan->params.batch.kv.heads, launch.band_blocks,
                        launch.band_blocks ? ceil_div(has_keys ? keys : rows, list.tile) : 0);
    launch.tile_cost = (double)list.tile * (double)max64(has_keys ? rows : keys, 1);
    plan->params.lists[plan->count] = list;
    plan->launches[plan->count++] = launch;
}

// ---- Launches ----

static int64_t planned_sequences(const cuda_device_plan *plan)
{
    return cuda_planned_sequences(&plan->params.pages, plan->params.batch.count);
}

// Takes the next bytes of the workspace at `base`.
static void *take(const char *base, int64_t *used, int64_t count, size_t size)
{
    void *start = cuda_offset(base, *used);
    if (!add_product(used, count, (int64_t)size) || *used > SATURATED_BYTES)
        *used = SATURATED_BYTES;
    *used = round_up(*used, sizeof(cuda_tensor_map));
    return start;
}

// Returns the bytes that the lists need.
static int64_t lay_out(cuda_device_plan *plan, const char *base)
{
    cuda_plan_params *p = &plan->params;
    int64_t used = 0;
    int64_t width = p->pages.step.is_open ? 0 : p->pages.width; // a step's ids are not copied
    p->page_ids = take(base, &used, p->batch.count * width, sizeof *p->page_ids);
    p->copies = take(base, &used, 2 * p->batch.count * p->pages.added, sizeof *p->copies);
    for (int i = 0; i < plan->count; i++) {
        cuda_list_launch *launch = &plan->launches[i];
        p->lists[i].items = take(base, &used, p->lists[i].count, sizeof(cuda_work));
        if (!launch->kernel->launch.wgmma_block)
            continue;
        launch->tma = take(base, &used, planned_sequences(plan) + 1, sizeof *launch->tma);
        launch->task_counter = take(base, &used, 1, sizeof *launch->task_counter);
    }
    return used;
}

// The plan kernel counts a sequence's items in 32 bits, and a wgmma kernel has one task counter.
// Other kernels' tasks are cut into as many grids as they need.
static bool check_tiles(const cuda_device_plan *plan, fault *why)
{
    for (int i = 0; i < plan->count; i++) {
        const cuda_list_launch *launch = &plan->launches[i];
        int64_t each =
            launch->kernel->launch.wgmma_block ? plan->params.batch.kv.heads * launch->subtasks : 1;
        if (plan->params.lists[i].count > CUDA_TASKS_PER_COUNTER / each)
            return FAIL(why, FAULT_UNSUPPORTED, "a plan on the GPU takes at most 2^30 tiles");
    }
    return true;
}

// The host cannot plan a decode plan's layer or a captured call, so those take what they need.
static bool check_workspace(const cuda_device_plan *plan, double bytes, fault *why)
{
    if (bytes <= MAX_WORKSPACE_BYTES || plan->is_proportional || plan->params.pages.step.is_open)
        return true;
    CUstreamCaptureStatus capture;
    return CUDA(why, cuStreamIsCapturing, plan->stream->handle, &capture) &&
           (capture != CU_STREAM_CAPTURE_STATUS_NONE ||
            FAIL(why, FAULT_UNSUPPORTED,
                 "a plan on the GPU for any lengths of this call needs %.0f MiB; outside a CUDA "
                 "graph the most is %ld",
                 bytes / MIB, MAX_WORKSPACE_BYTES / MIB));
}

static bool reserve_workspace(cuda_device_plan *plan, fault *why)
{
    const attn_kv_shape *kv = &plan->params.batch.kv;
    double partials = fmin(
        plan->partials * (double)(kv->heads * cuda_partial_bytes(kv->v_head_dim)), SATURATED_BYTES);
    int64_t lists = lay_out(plan, NULL);
    if (!check_tiles(plan, why) || !check_workspace(plan, partials + (double)lists, why))
        return false;
    cuda_stream *stream = plan->stream;
    if (!cuda_stream_reserve(stream, &stream->items, lists, "the work items", why) ||
        !cuda_stream_reserve(stream, &stream->partials, (int64_t)partials,
                             "split-KV's partial results", why))
        return false;
    lay_out(plan, stream->items.memory);
    return true;
}

static bool launch_append(const cuda_device_plan *plan, fault *why)
{
    const cuda_plan_params *p = &plan->params;
    const attn_kv_shape *kv = &p->batch.kv;
    int64_t keys = p->batch.count * p->pages.added;
    if (kv->format == ATTN_UNQUANTISED)
        return cuda_stream_launch(plan->stream, &plan->table->copy,
                                  &(cuda_params){.copies = p->copies}, 2 * keys, why);
    cuda_params params = {
        .batch.kv = *kv, .new_keys = p->new_keys, .band_heads = cuda_divisor_of(kv->heads)};
    return cuda_stream_launch(plan->stream, &plan->table->quantise, &params, keys * kv->heads, why);
}

static bool launch_tma_plan(const cuda_device_plan *plan, const cuda_list_launch *launch,
                            const cuda_params *attention, fault *why)
{
    cuda_tma_plan_params params = {.batch = attention->batch,
                                   attention->sequences,
                                   launch->use == CUDA_TMA_DKV,
                                   launch->use != CUDA_TMA_FORWARD,
                                   launch->tma,
                                   launch->task_counter};
    plan->stream->group->slow_paths |=
        cuda_tma_describe(&params.whole, plan->staging, 0, launch->use, &launch->kernel->launch);
    const cuda_kernel *kernel = &plan->table->plan_tma;
    return cuda_stream_launch_with(plan->stream, kernel, &params,
                                   ceil_div(params.batch.count + 1, kernel->launch.tile), why);
}

bool cuda_device_plan_launch(cuda_device_plan *plan, cuda_params *params, fault *why)
{
    bool ok = reserve_workspace(plan, why) &&
              cuda_stream_launch_with(plan->stream, &plan->table->plan_call, &plan->params,
                                      1 + plan->count, why) &&
              launch_append(plan, why);
    params->batch.count = planned_sequences(plan);
    params->partials = plan->stream->partials.memory;
    for (int i = 0; i < plan->count && ok; i++)
        ok = !plan->launches[i].tma || launch_tma_plan(plan, &plan->launches[i], params, why);
    return ok;
}

bool cuda_device_plan_finish(cuda_device_plan *plan, fault *why)
{
    cuda_plan_params *p = &plan->params;
    const attn_rows *d_sinks = &p->batch.d_sinks;
    if (!p->batch.d_bias.data && !d_sinks->data)
        return true;
    p->sequences = NULL;
    p->outputs[0] = (cuda_output){p->batch.d_bias, p->batch.bias_dtype};
    p->outputs[1] = (cuda_output){
        {d_sinks->data, {p->batch.heads, 1, 1, 1}, {d_sinks->head_stride}}, p->batch.sinks_dtype};
    p->outputs[2] = (cuda_output){0};
    return cuda_stream_launch_with(plan->stream, &plan->table->plan_call, p, 1, why);
}

// ---- Refusals ----

#define REFUSED "an earlier call on %s was refused, and its outputs are NaN: "

static bool explain_offset(cuda_refusal refusal, const char *device, fault *why)
{
    static const char *const rules[] = {
        [ATTN_OFFSET_NEGATIVE] = "offsets must not be negative",
        [ATTN_OFFSET_DECREASES] = "offsets must not decrease",
        [CUDA_PAST_MASK] = "it ends a sequence that is longer than the mask or the bias"};
    bool is_k = refusal.reason >= CUDA_BAD_K_OFFSET;
    int broken = refusal.reason - (is_k ? CUDA_BAD_K_OFFSET : CUDA_BAD_Q_OFFSET);
    char side = is_k ? 'k' : 'q';
    if (broken == ATTN_OFFSET_PAST_ROWS)
        return INVALID(why, REFUSED "cu_seqlens_%c[%d] is %ld, but %c has only %d rows", device,
                       side, refusal.sequence, refusal.value, side, refusal.rows);
    return INVALID(why, REFUSED "cu_seqlens_%c[%d] is %ld; %s", device, side, refusal.sequence,
                   refusal.value, rules[broken]);
}

bool cuda_explain_refusal(cuda_refusal refusal, const char *device, fault *why)
{
    if (refusal.reason >= CUDA_BAD_Q_OFFSET)
        return explain_offset(refusal, device, why);
    if (refusal.reason == CUDA_NO_STEP)
        return INVALID(why,
                       "an earlier call or replay on %s was refused, and its outputs are NaN: a "
                       "decode plan's layer ran outside a step of that plan",
                       device);
    static const struct {
        const char *field, *rule;
    } reasons[] = {
        [CUDA_BAD_BEGIN] = {"begins or cache_leftpad", "it must be from 0 to the keys' end"},
        [CUDA_BAD_END] = {"ends or cache_seqlens",
                          "it must not be negative, and the keys, new ones too, must fit in the "
                          "sequence's pages"},
        [CUDA_BAD_LENGTH] =
            {"ends or the difference of cu_seqlens_k",
             "it must not be negative, and the keys must fit in the sequence's pages"},
        [CUDA_PAST_MAX_END] = {"ends or cache_seqlens",
                               "that is past max_end, or needs more positions than rotary_cos has"},
        [CUDA_BAD_PAGE] = {"cache_batch_idx or block_table", "the cache has no such entry"},
        [CUDA_SHARED_SLOT] = {"cache_batch_idx or block_table",
                              "that sends two new keys to one slot"}};
    return INVALID(why, REFUSED "%s has %ld for sequence %d; %s", device,
                   reasons[refusal.reason].field, refusal.value, refusal.sequence,
                   reasons[refusal.reason].rule);
}
