#include "attn/validate.h"

#include <math.h>
#include <stdlib.h>

enum { PACKED = 3, DENSE = 4 }; // the rank of q, k, v and out

void attn_batch_free(attn_batch *batch)
{
    free(batch->sequences);
    *batch = (attn_batch){0};
}

static bool check_range(const char *name, int64_t value, int64_t most, fault *why)
{
    return (value >= 1 && value <= most) ||
           INVALID(why, "%s is %ld; it must be from 1 to %ld", name, value, most);
}

bool attn_check_kv_shape(const attn_kv_shape *kv, fault *why)
{
    return check_range("kv_heads", kv->heads, ATTN_MAX_HEADS, why) &&
           check_range("head_dim", kv->head_dim, ATTN_MAX_HEAD_DIM, why) &&
           check_range("v_head_dim", kv->v_head_dim, ATTN_MAX_HEAD_DIM, why);
}

static bool check_rank(const attn_tensor *tensor, const char *name, int rank, fault *why)
{
    if (!tensor)
        return INVALID(why, "%s is missing", name);
    return tensor->rank == rank ||
           INVALID(why, "%s has shape %s; it must be %s", name,
                   attn_dims_format(tensor->shape, tensor->rank).text,
                   rank == PACKED ? "[tokens, heads, dim]" : "[batch, tokens, heads, dim]");
}

bool attn_check_tensor(const attn_tensor *tensor, attn_dtype dtype, int rank, const int64_t *shape,
                       const char *like, fault *why)
{
    if (tensor->dtype != dtype)
        return INVALID(why, "%s has dtype %s; to match %s it must be %s", tensor->name,
                       attn_dtype_name(tensor->dtype), like, attn_dtype_name(dtype));
    if (tensor->rank != rank || memcmp(tensor->shape, shape, (size_t)rank * sizeof *shape) != 0)
        return INVALID(why, "%s has shape %s; to match %s it must be %s", tensor->name,
                       attn_dims_format(tensor->shape, tensor->rank).text, like,
                       attn_dims_format(shape, rank).text);
    return true;
}

// Checks `tensor` against `model` with another last axis.
static bool check_like(const attn_tensor *tensor, const attn_tensor *model, attn_dtype dtype,
                       int64_t dim, const char *like, fault *why)
{
    attn_tensor expected = *model;
    expected.shape[model->rank - 1] = dim;
    return attn_check_tensor(tensor, dtype, model->rank, expected.shape, like, why);
}

static bool check_writable(const attn_tensor *tensor, fault *why)
{
    return attn_tensor_is_disjoint(tensor) ||
           INVALID(why, "%s has shape %s and strides %s; an output's elements must not overlap",
                   tensor->name, attn_dims_format(tensor->shape, tensor->rank).text,
                   attn_dims_format(tensor->strides, tensor->rank).text);
}

static bool check_window(const char *name, int64_t side, int64_t *limit, fault *why)
{
    if (side < -1)
        return INVALID(why, "%s is %ld; it must be 0 or more, or -1 for no limit", name, side);
    *limit = side == -1 ? ATTN_UNLIMITED : min64(side, ATTN_UNLIMITED);
    return true;
}

static bool check_options(attn_options *options, const attn_call *call, int64_t head_dim,
                          fault *why)
{
    if (call->has_scale && !isfinite(call->scale))
        return INVALID(why, "the softmax scale is %g; it must be finite", (double)call->scale);
    options->scale = call->has_scale ? call->scale : (float)(1 / sqrt((double)head_dim));

    if (!check_window("the left window", call->window_left, &options->left, why) ||
        !check_window("the right window", call->window_right, &options->right, why))
        return false;
    if (call->causal)
        options->right = 0;
    return true;
}

bool attn_check_queries(attn_batch *batch, const attn_call *call, int rank, fault *why)
{
    const attn_tensor *q = call->q;
    const attn_kv_shape *kv = &batch->kv;
    if (!check_rank(q, "q", rank, why) ||
        !check_like(q, q, kv->dtype, kv->head_dim, "the keys", why))
        return false;

    batch->dtype = q->dtype;
    batch->heads = q->shape[rank - 2];
    if (!check_range("the head count of q", batch->heads, ATTN_MAX_HEADS, why))
        return false;
    if (batch->heads % kv->heads != 0)
        return INVALID(why, "q has %ld heads; that must be a multiple of the %ld KV heads",
                       batch->heads, kv->heads);

    if (!check_rank(call->out, "out", rank, why) ||
        !check_like(call->out, q, q->dtype, kv->v_head_dim, "q and the values", why) ||
        !check_writable(call->out, why))
        return false;
    if (call->lse && !(attn_check_tensor(call->lse, ATTN_F32, rank - 1, q->shape,
                                         "one float32 for each row of q", why) &&
                       check_writable(call->lse, why)))
        return false;
    return check_options(&batch->options, call, kv->head_dim, why);
}

static bool check_keys(attn_kv_shape *kv, const attn_call *call, int rank, fault *why)
{
    const attn_tensor *k = call->k;
    const attn_tensor *v = call->v;
    if (!check_rank(k, "k", rank, why) || !check_rank(v, "v", rank, why))
        return false;
    *kv = (attn_kv_shape){.dtype = k->dtype,
                          .heads = k->shape[rank - 2],
                          .head_dim = k->shape[rank - 1],
                          .v_head_dim = v->shape[rank - 1]};
    return attn_check_kv_shape(kv, why) && check_like(v, k, k->dtype, kv->v_head_dim, "k", why);
}

static bool check_offsets(attn_offsets offsets, const char *name, const attn_tensor *tensor,
                          fault *why)
{
    for (int64_t i = 0; i < offsets.count; i++) {
        int64_t offset = offsets.at[i];
        if (offset < 0)
            return INVALID(why, "%s[%ld] is %ld; offsets must not be negative", name, i, offset);
        if (i > 0 && offset < offsets.at[i - 1])
            return INVALID(why, "%s[%ld] is %ld, after %ld; offsets must not decrease", name, i,
                           offset, offsets.at[i - 1]);
    }
    int64_t last = offsets.count - 1;
    return offsets.at[last] <= tensor->shape[0] ||
           INVALID(why, "%s[%ld] is %ld, but %s has only %ld rows", name, last, offsets.at[last],
                   tensor->name, tensor->shape[0]);
}

// `has_dim` is false for lse, which ends at its head axis.
static attn_rows rows_of(const attn_tensor *tensor, int64_t first, bool has_dim)
{
    if (!tensor)
        return (attn_rows){0};
    int64_t size = attn_dtype_size(tensor->dtype);
    const int64_t *stride = &tensor->strides[tensor->rank - (has_dim ? 3 : 2)];
    // A sequence without rows may start one past the end, where no address should be formed.
    int64_t start = first < tensor->shape[0] ? first * tensor->strides[0] : 0;
    return (attn_rows){.data = tensor->data + start * size,
                       .token_stride = stride[0] * size,
                       .head_stride = stride[1] * size,
                       .dim_stride = has_dim ? stride[2] * size : 0};
}

void attn_sequence_bind(attn_sequence *sequence, const attn_call *call, int64_t first_query,
                        int64_t first_key)
{
    sequence->q = rows_of(call->q, first_query, true);
    sequence->out = rows_of(call->out, first_query, true);
    sequence->lse = rows_of(call->lse, first_query, false);
    sequence->k = rows_of(call->k, first_key, true);
    sequence->v = rows_of(call->v, first_key, true);
}

static bool make_room(attn_batch *batch, int64_t sequences, int64_t extra, fault *why)
{
    if (sequences > ATTN_MAX_SEQUENCES)
        return INVALID(why, "the batch has %ld sequences; the most is %ld", sequences,
                       ATTN_MAX_SEQUENCES);
    batch->sequences = allocate(sequences + extra, sizeof *batch->sequences, "a batch", why);
    return batch->sequences != NULL;
}

// The last query is aligned with the last key.
static void add_sequence(attn_batch *batch, const attn_call *call, int64_t first_query,
                         int64_t queries, int64_t first_key, int64_t keys)
{
    attn_sequence *sequence = &batch->sequences[batch->count++];
    *sequence = (attn_sequence){.queries = queries, .keys = keys, .position = keys - queries};
    attn_sequence_bind(sequence, call, first_query, first_key);
}

static bool add_dense(attn_batch *batch, const attn_call *call, fault *why)
{
    int64_t count = call->q->shape[0];
    if (call->k->shape[0] != count)
        return INVALID(why, "q has a batch of %ld and k of %ld; they must be equal", count,
                       call->k->shape[0]);
    if (!make_room(batch, count, 0, why))
        return false;
    for (int64_t i = 0; i < count; i++)
        add_sequence(batch, call, i, call->q->shape[1], i, call->k->shape[1]);
    return true;
}

static bool add_packed(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                       attn_offsets cu_k, fault *why)
{
    if (cu_q.count != cu_k.count)
        return INVALID(why, "cu_seqlens_q has %ld entries and cu_seqlens_k %ld; they must be equal",
                       cu_q.count, cu_k.count);
    int64_t count = cu_q.count - 1;
    if (!check_offsets(cu_q, "cu_seqlens_q", call->q, why) ||
        !check_offsets(cu_k, "cu_seqlens_k", call->k, why) || !make_room(batch, count, 2, why))
        return false;
    for (int64_t i = 0; i < count; i++)
        add_sequence(batch, call, cu_q.at[i], cu_q.at[i + 1] - cu_q.at[i], cu_k.at[i],
                     cu_k.at[i + 1] - cu_k.at[i]);

    // Rows outside the offsets are sequences without keys, so they are written like any other.
    add_sequence(batch, call, 0, cu_q.at[0], 0, 0);
    add_sequence(batch, call, cu_q.at[count], call->q->shape[0] - cu_q.at[count], 0, 0);
    return true;
}

bool attn_batch_from_call(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                          attn_offsets cu_k, fault *why)
{
    *batch = (attn_batch){0};
    int rank = cu_q.count > 0 || cu_k.count > 0 ? PACKED : DENSE;
    if (!check_rank(call->q, "q", rank, why) || !check_keys(&batch->kv, call, rank, why) ||
        !attn_check_queries(batch, call, rank, why))
        return false;
    return rank == PACKED ? add_packed(batch, call, cu_q, cu_k, why) : add_dense(batch, call, why);
}
