#include "client/c/local/stateless.h"

#include "attn/batch.h"
#include "client/c/local/call.h"

static bool build_batch(attn_batch *batch, const attn_call *call, batch_layout layout, fault *why)
{
    attn_offsets cu_q = {layout.cu_seqlens_q, (int64_t)layout.offsets};
    const attnd_pages *given = layout.pages;
    if (!given)
        return attn_batch_from_call(batch, call, cu_q,
                                    (attn_offsets){layout.cu_seqlens_k, cu_q.count}, why);
    int64_t sequences = (int64_t)given->sequences;
    attn_key_pages pages = {{given->table, sequences * (int64_t)given->width},
                            {given->begins, sequences},
                            {given->ends, sequences}};
    return attn_batch_from_pages(batch, call, cu_q, &pages, why);
}

bool local_attend(const attnd_attention *attention, const attnd_gradients *gradients,
                  batch_layout layout, fault *why)
{
    local_call local;
    attn_batch batch = {0};
    attn_passes passes = {.forward = !gradients, .backward = gradients};
    bool ok = local_call_init(&local, attention, gradients, why) &&
              build_batch(&batch, &local.call, layout, why) &&
              local_call_run(&local, &batch, passes, why);
    attn_batch_free(&batch);
    local_call_end(&local);
    return ok;
}

// ---- With offsets, lengths or a page table on the GPU ----

static bool add_arrays(local_call *local, const attnd_device_pages *pages, fault *why)
{
    return (pages->table || pages->width == 1 ||
            INVALID(why, "width is %zu, but there is no table", pages->width)) &&
           local_call_add_device_array(local, pages->table, sizeof(int32_t), "table", why) &&
           local_call_add_device_array(local, pages->begins, sizeof(int32_t), "begins", why) &&
           local_call_add_device_array(local, pages->ends, sizeof(int32_t), "ends", why);
}

static int64_t sequence_stride(const attn_tensor *tensor)
{
    return tensor ? tensor->strides[0] * attn_dtype_size(tensor->dtype) : 0;
}

// The longest sequence that a mask or a bias covers along an axis.
static int64_t covered(const attn_tensor *scores, int axis)
{
    return scores && scores->shape[axis] != 1 ? scores->shape[axis] : INT64_MAX;
}

static bool add_offsets(local_call *local, const attnd_device_offsets *given,
                        cuda_device_offsets *to, fault *why)
{
    const attn_call *call = &local->call;
    *to = (cuda_device_offsets){given->cu_seqlens_q,
                                given->cu_seqlens_k,
                                (int64_t)given->count,
                                given->is_int64,
                                sequence_stride(call->mask),
                                sequence_stride(call->bias),
                                sequence_stride(call->slopes),
                                min64(covered(call->mask, 2), covered(call->bias, 2)),
                                min64(covered(call->mask, 3), covered(call->bias, 3))};
    size_t size = given->is_int64 ? sizeof(int64_t) : sizeof(int32_t);
    return local_call_add_device_array(local, to->q, size, "cu_seqlens_q", why) &&
           local_call_add_device_array(local, to->k, size, "cu_seqlens_k", why);
}

// `cache` is the call's k or v, which has been checked.
static bool add_new_rows(local_call *local, const attnd_tensor *given, const char *name,
                         const attn_tensor *cache, int64_t tokens, attn_rows *rows, int64_t *stride,
                         fault *why)
{
    const attn_tensor *t = NULL;
    int64_t shape[] = {local->call.q->shape[0], tokens, cache->shape[2], cache->shape[3]};
    if (!local_call_add_input(local, given, name, &t, why) ||
        !attn_check_rank(t, name, ATTN_DENSE, why) ||
        !attn_check_tensor(t, cache->dtype, ATTN_DENSE, shape, "q, new_k and the pages", why))
        return false;
    int64_t size = attn_dtype_size(t->dtype);
    *rows = (attn_rows){t->data, t->strides[1] * size, t->strides[2] * size, t->strides[3] * size};
    *stride = sequence_stride(t);
    return (t->on_device || tensor_is_empty(given) || INVALID(why, "%s is not on the GPU", name)) &&
           (attn_tensor_is_disjoint(cache) ||
            INVALID(why, "the elements of %s overlap, so it cannot take new keys", cache->name));
}

static bool add_new_keys(local_call *local, const attnd_tensor *new_k, const attnd_tensor *new_v,
                         cuda_device_pages *to, fault *why)
{
    if (!new_k || !new_v)
        return (!new_k && !new_v) || INVALID(why, "new_k and new_v come together");
    if (local->call.k->dtype == ATTN_FP8)
        return INVALID(why, "float8_e4m3fn pages take no new keys; store them before the call");
    to->added = new_k->shape[1];
    return (to->ends || INVALID(why, "new keys need ends, to say where they go")) &&
           add_new_rows(local, new_k, "new_k", local->call.k, to->added, &to->new_keys.k,
                        &to->new_k_stride, why) &&
           add_new_rows(local, new_v, "new_v", local->call.v, to->added, &to->new_keys.v,
                        &to->new_v_stride, why);
}

static bool build_full_batch(attn_batch *batch, local_call *local, const device_layout *given,
                             cuda_device_pages *to, fault *why)
{
    const attnd_device_pages *pages = given->pages;
    int64_t offsets = given->offsets ? (int64_t)given->offsets->count : 0;
    if (!pages)
        return attn_batch_from_whole(batch, &local->call, offsets - 1, why);
    *to = (cuda_device_pages){pages->table,
                              pages->begins,
                              pages->ends,
                              (int64_t)pages->width,
                              local->attention->k.shape[0],
                              pages->max_end};
    return attn_batch_from_full_pages(batch, &local->call, offsets, to->width, why) &&
           add_arrays(local, pages, why);
}

bool local_attend_on_device(const attnd_attention *attention, const attnd_gradients *gradients,
                            device_layout layout, fault *why)
{
    local_call local;
    attn_batch batch = {0};
    cuda_device_pages on_device = {0};
    attn_passes passes = {.forward = !gradients, .backward = gradients};
    bool ok = local_call_init(&local, attention, gradients, why) &&
              build_full_batch(&batch, &local, &layout, &on_device, why) &&
              (!layout.offsets || add_offsets(&local, layout.offsets, &on_device.offsets, why)) &&
              (local.where.on_gpu ||
               FAIL(why, FAULT_UNSUPPORTED, "a plan on the GPU needs tensors on a GPU")) &&
              add_new_keys(&local, layout.new_k, layout.new_v, &on_device, why);
    on_device.top_left = attention->top_left;
    local.device_pages = &on_device;
    ok = ok && local_call_run(&local, &batch, passes, why);
    attn_batch_free(&batch);
    local_call_end(&local);
    return ok;
}
