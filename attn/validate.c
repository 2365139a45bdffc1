#include "attn/validate.h"

#include <float.h>
#include <math.h>

static bool check_range(const char *name, int64_t value, int64_t limit, fault *why)
{
    return (value >= 1 && value <= limit) ||
           INVALID(why, "%s is %ld; it must be from 1 to %ld", name, value, limit);
}

static bool check_dtype(const attn_tensor *tensor, bool ok, const char *expected, fault *why)
{
    return ok || INVALID(why, "%s has dtype %s; it must be %s", tensor->name,
                         attn_dtype_name(tensor->dtype), expected);
}

static bool check_floating(const attn_tensor *tensor, fault *why)
{
    return check_dtype(tensor, tensor->dtype < ATTN_BOOL, "floating, in 16 or 32 bits", why);
}

static bool check_scale(const attn_kv_shape *kv, const char *name, float scale, fault *why)
{
    if (scale != 0 && kv->format == ATTN_UNQUANTISED)
        return INVALID(why, "%s is %g, but only an 8-bit cache has scales", name, (double)scale);
    return scale == 0 || (scale >= FLT_MIN && scale <= FLT_MAX / 448) ||
           INVALID(why, "%s is %g; it must be from 1.2e-38 to 7.5e35, or 0 for %s", name,
                   (double)scale, kv->callers_fp8 ? "1" : "one a token and head");
}

bool attn_check_kv_shape(const attn_kv_shape *kv, fault *why)
{
    if (kv->dtype >= ATTN_BOOL)
        return INVALID(why, "the keys have dtype %s; it must be float32, float16 or bfloat16%s",
                       attn_dtype_name(kv->dtype),
                       kv->dtype == ATTN_FP8 ? ", except in a forward call on the caller's pages"
                                             : "");
    if (kv->latent && kv->v_head_dim > kv->head_dim)
        return INVALID(
            why, "v_head_dim is %ld; in a latent layer it must be at most the head_dim of %ld",
            kv->v_head_dim, kv->head_dim);
    return check_scale(kv, "k_scale", kv->k_scale, why) &&
           check_scale(kv, "v_scale", kv->v_scale, why) &&
           check_range("kv_heads", kv->heads, ATTN_MAX_HEADS, why) &&
           check_range("head_dim", kv->head_dim, ATTN_MAX_HEAD_DIM, why) &&
           check_range("v_head_dim", kv->v_head_dim, ATTN_MAX_HEAD_DIM, why);
}

static bool check_present(const attn_tensor *tensor, const char *name, fault *why)
{
    return tensor || INVALID(why, "%s is missing", name);
}

bool attn_check_rank(const attn_tensor *tensor, const char *name, int rank, fault *why)
{
    if (!check_present(tensor, name, why))
        return false;
    return tensor->rank == rank ||
           INVALID(why, "%s has shape %s; it must be %s", name,
                   attn_dims_format(tensor->shape, tensor->rank).text,
                   rank == ATTN_PACKED ? "[tokens, heads, dim]" : "[batch, tokens, heads, dim]");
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

// Checks that `tensor` has the shape of `model`, but for a last axis of size `dim`.
static bool check_like(const attn_tensor *tensor, const attn_tensor *model, attn_dtype dtype,
                       int64_t dim, const char *like, fault *why)
{
    attn_tensor expected = *model;
    expected.shape[model->rank - 1] = dim;
    return attn_check_tensor(tensor, dtype, model->rank, expected.shape, like, why);
}

static bool check_writable(const attn_tensor *tensor, fault *why)
{
    return !tensor || attn_tensor_is_disjoint(tensor) ||
           INVALID(why, "%s has shape %s and strides %s; an output's elements must not overlap",
                   tensor->name, attn_dims_format(tensor->shape, tensor->rank).text,
                   attn_dims_format(tensor->strides, tensor->rank).text);
}

static bool check_window(const char *name, int64_t size, int64_t *limit, fault *why)
{
    if (size < -1)
        return INVALID(why, "%s is %ld; it must be 0 or more, or -1 for no limit", name, size);
    *limit = size == -1 ? ATTN_UNLIMITED : min64(size, ATTN_UNLIMITED);
    return true;
}

static bool check_options(attn_options *options, const attn_call *call, int64_t head_dim,
                          fault *why)
{
    if (call->has_scale && !isfinite(call->scale))
        return INVALID(why, "the softmax scale is %g; it must be finite", (double)call->scale);
    options->scale = call->has_scale ? call->scale : (float)(1 / sqrt((double)head_dim));

    if (!(call->softcap >= 0 && isfinite(call->softcap)))
        return INVALID(why, "softcap is %g; it must be finite and positive, or 0 for none",
                       (double)call->softcap);
    if (!(call->dropout >= 0 && call->dropout <= 1))
        return INVALID(why, "dropout_p is %g; it must be from 0 to 1", (double)call->dropout);
    options->softcap = call->softcap;
    options->dropout = call->dropout;
    options->seed = call->seed;

    if (!check_window("the left window", call->window_left, &options->left, why) ||
        !check_window("the right window", call->window_right, &options->right, why))
        return false;
    if (call->causal)
        options->right = 0;
    return true;
}

// Checks lse or its gradient.
static bool check_lse(const attn_tensor *tensor, const attn_tensor *q, fault *why)
{
    return !tensor || attn_check_tensor(tensor, ATTN_F32, q->rank - 1, q->shape,
                                        "one float32 for each row of q", why);
}

static bool check_saved(const attn_call *call, int64_t v_head_dim, fault *why)
{
    return check_like(call->saved, call->q, ATTN_F32, ATTN_SAVED_OUT + v_head_dim,
                      "q and the values", why);
}

static bool check_outputs(const attn_call *call, int64_t v_head_dim, fault *why)
{
    return check_present(call->out, "out", why) &&
           check_like(call->out, call->q, call->q->dtype, v_head_dim, "q and the values", why) &&
           check_lse(call->lse, call->q, why) &&
           (!call->saved || check_saved(call, v_head_dim, why)) && check_writable(call->out, why) &&
           check_writable(call->lse, why) && check_writable(call->saved, why);
}

static bool check_gradient(const attn_tensor *gradient, const attn_tensor *of, fault *why)
{
    if (!gradient)
        return true;
    if (!of)
        return INVALID(why, "%s is asked for, but there is nothing for it to be the gradient of",
                       gradient->name);
    return attn_check_tensor(gradient, of->dtype, of->rank, of->shape, of->name, why) &&
           check_writable(gradient, why);
}

static bool check_gradients(const attn_call *call, int64_t v_head_dim, fault *why)
{
    if (call->out || call->lse)
        return INVALID(why, "a backward pass takes saved, not %s", call->out ? "out" : "lse");
    return check_present(call->saved, "saved", why) && check_present(call->d_out, "dout", why) &&
           check_present(call->dq, "dq", why) && check_present(call->dk, "dk", why) &&
           check_present(call->dv, "dv", why) && check_saved(call, v_head_dim, why) &&
           check_like(call->d_out, call->q, call->q->dtype, v_head_dim, "q and the values", why) &&
           check_lse(call->d_lse, call->q, why) && check_gradient(call->dq, call->q, why) &&
           check_gradient(call->dk, call->k, why) && check_gradient(call->dv, call->v, why) &&
           check_gradient(call->d_bias, call->bias, why) &&
           check_gradient(call->d_sinks, call->sinks, why);
}

bool attn_check_queries(attn_batch *batch, const attn_call *call, int rank, fault *why)
{
    const attn_tensor *q = call->q;
    const attn_kv_shape *kv = &batch->kv;
    if (!attn_check_rank(q, "q", rank, why) ||
        !check_like(q, q, kv->dtype, kv->head_dim, "the keys", why))
        return false;

    if ((call->k_scale != 0 || call->v_scale != 0) && !kv->callers_fp8)
        return INVALID(why, "%s is set, but only float8_e4m3fn k and v take a scale from the call",
                       call->k_scale != 0 ? "k_scale" : "v_scale");

    batch->dtype = q->dtype;
    batch->heads = q->shape[rank - 2];
    if (!check_range("the head count of q", batch->heads, ATTN_MAX_HEADS, why))
        return false;
    if (batch->heads % kv->heads != 0)
        return INVALID(why, "q has %ld heads; that must be a multiple of the %ld KV heads",
                       batch->heads, kv->heads);
    return (call->backward ? check_gradients : check_outputs)(call, kv->v_head_dim, why) &&
           check_options(&batch->options, call, kv->head_dim, why);
}

bool attn_check_keys(attn_kv_shape *kv, const attn_call *call, int rank, bool paged, fault *why)
{
    const attn_tensor *k = call->k;
    const attn_tensor *v = call->v;
    if (!attn_check_rank(k, "k", rank, why) || !attn_check_rank(v, "v", rank, why))
        return false;
    *kv = (attn_kv_shape){.dtype = k->dtype,
                          .heads = k->shape[rank - 2],
                          .head_dim = k->shape[rank - 1],
                          .v_head_dim = v->shape[rank - 1]};
    if (paged && k->dtype == ATTN_FP8) {
        if (!check_present(call->q, "q", why) || !check_floating(call->q, why))
            return false;
        kv->dtype = call->q->dtype;
        kv->format = ATTN_FP8_E4M3;
        kv->k_scale = call->k_scale != 0 ? call->k_scale : 1;
        kv->v_scale = call->v_scale != 0 ? call->v_scale : 1;
        kv->callers_fp8 = true;
    }
    return attn_check_kv_shape(kv, why) && check_like(v, k, k->dtype, kv->v_head_dim, "k", why);
}

// Each size must be 1 or that of `full`. From axis `ragged` on it may be larger too.
static bool check_broadcast(const attn_tensor *tensor, int rank, const int64_t *full, int ragged,
                            const char *axes, fault *why)
{
    bool ok = tensor->rank == rank;
    for (int axis = 0; axis < rank && ok; axis++)
        ok = tensor->shape[axis] == 1 || tensor->shape[axis] == full[axis] ||
             (axis >= ragged && tensor->shape[axis] > full[axis]);
    return ok || INVALID(why, "%s has shape %s; it must broadcast to %s, which is %s", tensor->name,
                         attn_dims_format(tensor->shape, tensor->rank).text, axes,
                         attn_dims_format(full, rank).text);
}

bool attn_check_score_inputs(const attn_call *call, const int64_t full[4], fault *why)
{
    const char *axes = "[batch, heads, queries, keys]";
    int ragged = call->q->rank == ATTN_PACKED ? 2 : 4;
    const attn_tensor *mask = call->mask;
    const attn_tensor *bias = call->bias;
    const attn_tensor *slopes = call->slopes;
    const attn_tensor *sinks = call->sinks;
    return (!mask || (check_dtype(mask, mask->dtype == ATTN_BOOL, "bool", why) &&
                      check_broadcast(mask, 4, full, ragged, axes, why))) &&
           (!bias ||
            (check_floating(bias, why) && check_broadcast(bias, 4, full, ragged, axes, why))) &&
           (!slopes || (check_dtype(slopes, slopes->dtype == ATTN_F32, "float32", why) &&
                        check_broadcast(slopes, 2, full, 2, "[batch, heads]", why))) &&
           (!sinks || (check_floating(sinks, why) &&
                       attn_check_tensor(sinks, sinks->dtype, 1, &full[1], "the heads of q", why)));
}
