#include "attn/batch.h"

#include <stddef.h>

#include "attn/offsets.h"

void attn_batch_free(attn_batch *batch)
{
    block_cache_release(batch->sequences);
    block_cache_release(batch->caller_pages.ids);
    *batch = (attn_batch){0};
}

attn_rows *attn_sequence_rows(const attn_sequence *sequence, attn_role role)
{
#define AT(field) offsetof(attn_sequence, field)
    static const size_t offsets[ATTN_D_BIAS] = {
        AT(q),      AT(k),     AT(v),     AT(out),   AT(lse), AT(saved), AT(mask), AT(bias),
        AT(slopes), AT(sinks), AT(d_out), AT(d_lse), AT(dq),  AT(dk),    AT(dv)};
#undef AT
    return (attn_rows *)((char *)sequence + offsets[role]);
}

static int64_t stride_bytes(const attn_tensor *tensor, int axis)
{
    return tensor->strides[axis] * attn_dtype_size(tensor->dtype);
}

// A sequence without rows may start one past the end, where no address should be formed. An axis
// of size 1 has the stride 0, so this broadcasts too.
static char *entry_of(const attn_tensor *tensor, int64_t index)
{
    return tensor->data + (index < tensor->shape[0] ? index * stride_bytes(tensor, 0) : 0);
}

// `has_dim` is false for lse, which ends at its head axis.
static attn_rows rows_of(const attn_tensor *tensor, int64_t first, bool has_dim)
{
    if (!tensor)
        return (attn_rows){0};
    int tokens = tensor->rank - (has_dim ? 3 : 2);
    return (attn_rows){.data = entry_of(tensor, first),
                       .token_stride = stride_bytes(tensor, tokens),
                       .head_stride = stride_bytes(tensor, tokens + 1),
                       .dim_stride = has_dim ? stride_bytes(tensor, tokens + 2) : 0};
}

attn_sequence *attn_batch_add(attn_batch *batch, const attn_call *call, attn_extent queries,
                              attn_extent keys)
{
    attn_sequence *sequence = &batch->sequences[batch->count];
    *sequence = (attn_sequence){
        .queries = queries.length,
        .keys = keys.length,
        .position = call->top_left ? 0 : keys.length - queries.length,
        .index = batch->count++,
        .q = rows_of(call->q, queries.first, true),
        .out = rows_of(call->out, queries.first, true),
        .lse = rows_of(call->lse, queries.first, false),
        .saved = rows_of(call->saved, queries.first, true),
        .k = rows_of(call->k, keys.first, true),
        .v = rows_of(call->v, keys.first, true),
        .d_out = rows_of(call->d_out, queries.first, true),
        .d_lse = rows_of(call->d_lse, queries.first, false),
        .dq = rows_of(call->dq, queries.first, true),
        .dk = rows_of(call->dk, keys.first, true),
        .dv = rows_of(call->dv, keys.first, true),
    };
    return sequence;
}

// One sequence's part of a [batch, heads, queries, keys].
static attn_rows scores_of(const attn_tensor *tensor, int64_t index)
{
    return tensor ? (attn_rows){entry_of(tensor, index), stride_bytes(tensor, 2),
                                stride_bytes(tensor, 1), stride_bytes(tensor, 3)}
                  : (attn_rows){0};
}

// One sequence's part of a [batch, heads], or all of a [heads].
static attn_rows heads_of(const attn_tensor *tensor, int64_t index)
{
    return tensor ? (attn_rows){.data = entry_of(tensor, tensor->rank == 2 ? index : 0),
                                .head_stride = stride_bytes(tensor, tensor->rank - 1)}
                  : (attn_rows){0};
}

// `full` is the [batch, heads, queries, keys] that a mask must cover. The batch's sequences raise
// it, unless the batch is one that stands for the `whole` of its tensors.
static bool finish(attn_batch *batch, const attn_call *call, int64_t full[4], bool whole,
                   fault *why)
{
    batch->bias_dtype = call->bias ? call->bias->dtype : ATTN_F32;
    batch->sinks_dtype = call->sinks ? call->sinks->dtype : ATTN_F32;
    if (!call->mask && !call->bias && !call->slopes && !call->sinks)
        return true;

    for (int64_t i = 0; i < full[0] && !whole; i++) {
        full[2] = max64(full[2], batch->sequences[i].queries);
        full[3] = max64(full[3], batch->sequences[i].keys);
    }
    if (!attn_check_score_inputs(call, full, why))
        return false;

    for (int64_t i = 0; i < min64(full[0], batch->count); i++) {
        batch->sequences[i].mask = scores_of(call->mask, i);
        batch->sequences[i].bias = scores_of(call->bias, i);
        batch->sequences[i].slopes = heads_of(call->slopes, i);
    }
    for (int64_t i = 0; i < batch->count; i++) // padding sees no key, but has its sink
        batch->sequences[i].sinks = heads_of(call->sinks, 0);
    batch->d_sinks = heads_of(call->d_sinks, 0);
    for (int axis = 0; axis < 4 && call->d_bias; axis++) {
        batch->d_bias.data = call->d_bias->data;
        batch->d_bias.shape[axis] = call->d_bias->shape[axis];
        batch->d_bias.strides[axis] = stride_bytes(call->d_bias, axis);
    }
    return true;
}

bool attn_batch_finish(attn_batch *batch, const attn_call *call, int64_t count, fault *why)
{
    return finish(batch, call, (int64_t[4]){count, batch->heads}, /*whole=*/false, why);
}

static bool check_count(int64_t sequences, fault *why)
{
    return sequences <= ATTN_MAX_SEQUENCES ||
           INVALID(why, "the batch has %ld sequences; the most is %ld", sequences,
                   ATTN_MAX_SEQUENCES);
}

bool attn_batch_begin(attn_batch *batch, const attn_call *call, int64_t sequences, fault *why)
{
    const attn_tensor *tensors[ATTN_ROLES] = {
        call->q,    call->k,    call->v,      call->out,    call->lse,    call->saved,
        call->mask, call->bias, call->slopes, call->sinks,  call->d_out,  call->d_lse,
        call->dq,   call->dk,   call->dv,     call->d_bias, call->d_sinks};
    for (int role = 0; role < ATTN_ROLES; role++) {
        if (!tensors[role] || !tensors[role]->on_device)
            continue;
        batch->on_device |= 1U << role;
        batch->gpu = tensors[role]->gpu;
    }

    if (!check_count(sequences, why))
        return false;
    int64_t bytes = (sequences + ATTN_PADDING_SEQUENCES) * (int64_t)sizeof *batch->sequences;
    batch->sequences = block_cache_alloc_dirty(call->block_cache, bytes, "a batch", why);
    return batch->sequences != NULL;
}

static int64_t sequences_in(const attn_tensor *tensor, attn_offsets offsets)
{
    return offsets.count ? offsets.count - 1 : tensor->shape[0];
}

static attn_extent extent_of(const attn_tensor *tensor, attn_offsets offsets, int64_t i)
{
    return offsets.count ? (attn_extent){offsets.at[i], offsets.at[i + 1] - offsets.at[i]}
                         : (attn_extent){i, tensor->shape[1]};
}

// Rows outside the offsets become sequences with only queries or only keys. So their outputs and
// gradients are written like any others.
static void add_padding(attn_batch *batch, const attn_call *call, attn_offsets offsets,
                        bool queries)
{
    if (offsets.count == 0)
        return;
    int64_t last = offsets.at[offsets.count - 1];
    attn_extent outside[] = {{0, offsets.at[0]},
                             {last, (queries ? call->q : call->k)->shape[0] - last}};
    for (int i = 0; i < COUNT_OF(outside); i++)
        attn_batch_add(batch, call, queries ? outside[i] : (attn_extent){0},
                       queries ? (attn_extent){0} : outside[i]);
}

static bool check_offsets(attn_offsets offsets, const char *name, const attn_tensor *tensor,
                          fault *why)
{
    for (int64_t i = 0; i < offsets.count; i++) {
        int64_t offset = offsets.at[i];
        int64_t previous = i > 0 ? offsets.at[i - 1] : 0;
        switch (attn_check_offset(offset, previous, i == offsets.count - 1, tensor->shape[0])) {
        case ATTN_OFFSET_NEGATIVE:
            return INVALID(why, "%s[%ld] is %ld; offsets must not be negative", name, i, offset);
        case ATTN_OFFSET_DECREASES:
            return INVALID(why, "%s[%ld] is %ld, after %ld; offsets must not decrease", name, i,
                           offset, previous);
        case ATTN_OFFSET_PAST_ROWS:
            return INVALID(why, "%s[%ld] is %ld, but %s has only %ld rows", name, i, offset,
                           tensor->name, tensor->shape[0]);
        case ATTN_OFFSET_OK:
            break;
        }
    }
    return true;
}

static bool check_call(attn_batch *batch, const attn_call *call, int rank, fault *why)
{
    return attn_check_rank(call->q, "q", rank, why) &&
           attn_check_keys(&batch->kv, call, rank, /*paged=*/false, why) &&
           attn_check_queries(batch, call, rank, why);
}

bool attn_batch_from_call(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                          attn_offsets cu_k, fault *why)
{
    *batch = (attn_batch){0};
    if (cu_q.count != cu_k.count)
        return INVALID(why, "cu_seqlens_q has %ld entries and cu_seqlens_k %ld; they must be equal",
                       cu_q.count, cu_k.count);
    int rank = cu_q.count ? ATTN_PACKED : ATTN_DENSE;
    if (!check_call(batch, call, rank, why) || !check_offsets(cu_q, "cu_seqlens_q", call->q, why) ||
        !check_offsets(cu_k, "cu_seqlens_k", call->k, why))
        return false;

    int64_t count = sequences_in(call->q, cu_q);
    if (sequences_in(call->k, cu_k) != count)
        return INVALID(why, "q has a batch of %ld and k of %ld; they must be equal", count,
                       call->k->shape[0]);
    if (!attn_batch_begin(batch, call, count, why))
        return false;
    for (int64_t i = 0; i < count; i++)
        attn_batch_add(batch, call, extent_of(call->q, cu_q, i), extent_of(call->k, cu_k, i));
    add_padding(batch, call, cu_q, true);
    add_padding(batch, call, cu_k, false);

    int64_t full[4] = {count, batch->heads};
    if (rank == ATTN_DENSE) { // its lengths hold even if it has no sequences
        full[2] = call->q->shape[1];
        full[3] = call->k->shape[1];
    }
    return finish(batch, call, full, /*whole=*/false, why);
}

static bool add_whole(attn_batch *batch, const attn_call *call, int64_t sequences, int64_t keys,
                      fault *why)
{
    if (!check_count(sequences, why) || !attn_batch_begin(batch, call, 1, why))
        return false;
    attn_batch_add(batch, call, (attn_extent){0, call->q->shape[0]}, (attn_extent){0, keys});
    return finish(batch, call, (int64_t[4]){sequences, batch->heads}, /*whole=*/true, why);
}

bool attn_batch_from_whole(attn_batch *batch, const attn_call *call, int64_t sequences, fault *why)
{
    *batch = (attn_batch){0};
    return check_call(batch, call, ATTN_PACKED, why) &&
           add_whole(batch, call, sequences, call->k->shape[0], why);
}

// Only the pages that hold keys are looked at: callers pad their tables with anything.
static bool check_pages(const attn_key_pages *pages, int64_t i, int64_t width, const attn_tensor *k,
                        fault *why)
{
    attn_span slots = {pages->begins.at[i], pages->ends.at[i]};
    int64_t size = k->shape[1];
    int64_t capacity = 0;
    if (!add_product(&capacity, width, size) || capacity > ATTN_MAX_TOKENS)
        capacity = ATTN_MAX_TOKENS;
    if (slots.begin < 0 || slots.end < slots.begin || slots.end > capacity)
        return INVALID(why,
                       "sequence %ld has its keys in slots %ld to %ld; its %ld pages of %ld hold "
                       "slots 0 to %ld",
                       i, slots.begin, slots.end, width, size, capacity);
    if (slots.begin == slots.end)
        return true;
    for (int64_t page = slots.begin / size; page < ceil_div(slots.end, size); page++) {
        int64_t id = pages->table.at[i * width + page];
        if (id < 0 || id >= k->shape[0])
            return INVALID(why, "block_table[%ld, %ld] is %ld, but k has %ld pages", i, page, id,
                           k->shape[0]);
    }
    return true;
}

// The batch outlives the request's message, so it takes a copy of the table.
static bool copy_page_table(attn_batch *batch, const attn_call *call, attn_offsets table,
                            fault *why)
{
    int64_t bytes = table.count * (int64_t)sizeof *table.at;
    batch->caller_pages.ids =
        block_cache_alloc_dirty(call->block_cache, bytes, "a page table", why);
    if (batch->caller_pages.ids && bytes > 0)
        memcpy(batch->caller_pages.ids, table.at, (size_t)bytes);
    return batch->caller_pages.ids != NULL;
}

static bool check_paged_call(attn_batch *batch, const attn_call *call, bool packed, fault *why)
{
    *batch = (attn_batch){0};
    if (call->saved)
        return FAIL(why, FAULT_UNSUPPORTED, "paged keys have no backward pass to save for");
    if (!attn_check_keys(&batch->kv, call, ATTN_DENSE, /*paged=*/true, why) ||
        !attn_check_queries(batch, call, packed ? ATTN_PACKED : ATTN_DENSE, why))
        return false;
    batch->caller_pages.size = call->k->shape[1];
    batch->caller_pages.k_stride = stride_bytes(call->k, 0);
    batch->caller_pages.v_stride = stride_bytes(call->v, 0);
    return true;
}

bool attn_batch_from_full_pages(attn_batch *batch, const attn_call *call, int64_t offsets,
                                int64_t width, fault *why)
{
    int64_t slots = 0;
    if (!check_paged_call(batch, call, offsets > 0, why))
        return false;
    if (width < 0 || !add_product(&slots, width, call->k->shape[1]) || slots > ATTN_MAX_TOKENS)
        return INVALID(why,
                       "the page table has %ld pages of %ld for a sequence; the most is %ld slots",
                       width, call->k->shape[1], ATTN_MAX_TOKENS);
    if (offsets > 0)
        return add_whole(batch, call, offsets - 1, slots, why);
    int64_t count = call->q->shape[0];
    if (!attn_batch_begin(batch, call, count, why))
        return false;
    for (int64_t i = 0; i < count; i++)
        attn_batch_add(batch, call, extent_of(call->q, (attn_offsets){0}, i),
                       (attn_extent){0, slots});
    return attn_batch_finish(batch, call, count, why);
}

bool attn_batch_from_pages(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                           const attn_key_pages *pages, fault *why)
{
    if (!check_paged_call(batch, call, cu_q.count > 0, why) ||
        !check_offsets(cu_q, "cu_seqlens_q", call->q, why))
        return false;

    int64_t count = sequences_in(call->q, cu_q);
    int64_t width = count ? pages->table.count / count : 0;
    if (pages->begins.count != count || pages->ends.count != count ||
        pages->table.count != count * width)
        return INVALID(why,
                       "q has %ld sequences, but there are %ld key begins, %ld key ends and %ld "
                       "entries in the page table",
                       count, pages->begins.count, pages->ends.count, pages->table.count);
    if (!attn_batch_begin(batch, call, count, why) ||
        !copy_page_table(batch, call, pages->table, why))
        return false;

    for (int64_t i = 0; i < count; i++) {
        if (!check_pages(pages, i, width, call->k, why))
            return false;
        attn_sequence *sequence =
            attn_batch_add(batch, call, extent_of(call->q, cu_q, i),
                           (attn_extent){0, pages->ends.at[i] - pages->begins.at[i]});
        sequence->page_ids = batch->caller_pages.ids + i * width;
        sequence->first_slot = pages->begins.at[i];
    }
    add_padding(batch, call, cu_q, true);
    return attn_batch_finish(batch, call, count, why);
}
