// The public API for the calls that carry tensors. Each checks its arguments, and then takes the
// local route or the remote one. Shapes and option values are checked by the engine (attn/).
#include "client/c/remote/attention.h"
#include "client/c/client.h"
#include "client/c/local/call.h"
#include "client/c/local/gpu.h"
#include "client/c/local/stateless.h"
#include "client/c/remote/mapped_layer.h"

static bool check_runtime(const attnd_runtime *runtime, fault *why)
{
    return check_struct_size(runtime->size, sizeof *runtime, "attnd_runtime.size", why) &&
           (runtime->threads >= 0 ||
            INVALID(why, "threads is %d; it must not be negative", runtime->threads)) &&
           (!runtime->allocate == !runtime->release ||
            INVALID(why, "allocate and release come together")) &&
           (runtime->has_device || runtime->device == 0 ||
            INVALID(why, "device is %d, but has_device is not set", runtime->device));
}

static bool copy_attention(attnd_attention *to, const attnd_attention *from, fault *why)
{
    *to = ATTND_ATTENTION_INIT;
    return copy_grown_struct(to, from, offsetof(attnd_attention, runtime), sizeof *to,
                             "attnd_attention.size", why) &&
           (!to->runtime || check_runtime(to->runtime, why)) &&
           (to->has_scale || to->scale == 0 ||
            INVALID(why, "scale is %g, but has_scale is not set", (double)to->scale)) &&
           (!to->report ||
            check_struct_size(to->report->size, sizeof *to->report, "attnd_report.size", why));
}

static bool check_offsets(batch_layout batch, fault *why)
{
    if (batch.offsets == 0 && (batch.cu_seqlens_q || batch.cu_seqlens_k))
        return INVALID(why, "%s is given, but offsets is 0; a dense batch takes NULL",
                       batch.cu_seqlens_q ? "cu_seqlens_q" : "cu_seqlens_k");
    return check_array(batch.cu_seqlens_q, batch.offsets, "cu_seqlens_q", why) &&
           check_array(batch.cu_seqlens_k, batch.offsets, "cu_seqlens_k", why);
}

static bool check_pages(const attnd_pages *pages, fault *why)
{
    if (!pages)
        return INVALID(why, "pages is NULL");
    if (!check_struct_size(pages->size, sizeof *pages, "attnd_pages.size", why))
        return false;
    size_t entries;
    if (__builtin_mul_overflow(pages->sequences, pages->width, &entries))
        entries = SIZE_MAX;
    return check_array(pages->table, entries, "the page table", why) &&
           check_array(pages->begins, pages->sequences, "begins", why) &&
           check_array(pages->ends, pages->sequences, "ends", why);
}

static attnd_code forward(attnd_client *client, const attnd_attention *attention,
                          batch_layout batch, attnd_call **async)
{
    fault why;
    attnd_attention copy;
    bool ok = copy_attention(&copy, attention, &why);
    if (!client)
        return client_done(ok && local_attend(&copy, NULL, batch, &why), &why, async);
    ok = ok && remote_forward(client->daemon, &copy, batch, async, &why);
    return ok ? ATTND_OK : client_fail(&why, async);
}

attnd_code attnd_forward(attnd_client *client, const attnd_attention *attention,
                         const int64_t *cu_seqlens_q, const int64_t *cu_seqlens_k, size_t offsets,
                         attnd_call **async)
{
    fault why;
    batch_layout batch = {cu_seqlens_q, cu_seqlens_k, offsets};
    return check_offsets(batch, &why) ? forward(client, attention, batch, async)
                                      : client_fail(&why, async);
}

attnd_code attnd_forward_paged(attnd_client *client, const attnd_attention *attention,
                               const int64_t *cu_seqlens_q, const attnd_pages *pages,
                               attnd_call **async)
{
    fault why;
    if (!check_pages(pages, &why))
        return client_fail(&why, async);
    batch_layout batch = {cu_seqlens_q, NULL, cu_seqlens_q ? pages->sequences + 1 : 0, pages};
    return forward(client, attention, batch, async);
}

static bool check_device_offsets(const attnd_device_offsets *offsets, bool paged, fault *why)
{
    if (!offsets)
        return INVALID(why, "offsets is NULL");
    if (!check_struct_size(offsets->size, sizeof *offsets, "attnd_device_offsets.size", why))
        return false;
    if (offsets->count == 0 || offsets->count > INT64_MAX)
        return INVALID(why, "count is %zu; it must be one more than there are sequences",
                       offsets->count);
    if (paged && offsets->cu_seqlens_k)
        return INVALID(why,
                       "cu_seqlens_k is given, but with pages `begins` and `ends` place the keys");
    return (offsets->cu_seqlens_q || INVALID(why, "cu_seqlens_q is NULL")) &&
           (paged || offsets->cu_seqlens_k || INVALID(why, "cu_seqlens_k is NULL"));
}

static bool attend_on_device(const attnd_attention *attention, const attnd_gradients *gradients,
                             device_layout layout, fault *why)
{
    attnd_attention copy;
    return (!layout.pages || check_struct_size(layout.pages->size, sizeof *layout.pages,
                                               "attnd_device_pages.size", why)) &&
           copy_attention(&copy, attention, why) &&
           local_attend_on_device(&copy, gradients, layout, why);
}

attnd_code attnd_forward_device_pages(const attnd_attention *attention,
                                      const attnd_device_pages *pages, const attnd_tensor *new_k,
                                      const attnd_tensor *new_v)
{
    fault why;
    bool ok = (pages || INVALID(&why, "pages is NULL")) &&
              attend_on_device(attention, NULL, (device_layout){NULL, pages, new_k, new_v}, &why);
    return client_done(ok, &why, NULL);
}

attnd_code attnd_forward_device_offsets(const attnd_attention *attention,
                                        const attnd_device_offsets *offsets,
                                        const attnd_device_pages *pages)
{
    fault why;
    bool ok = check_device_offsets(offsets, pages, &why) &&
              attend_on_device(attention, NULL, (device_layout){offsets, pages}, &why);
    return client_done(ok, &why, NULL);
}

static bool check_gradients(const attnd_gradients *gradients, fault *why)
{
    return (gradients || INVALID(why, "gradients is NULL")) &&
           check_struct_size(gradients->size, sizeof *gradients, "attnd_gradients.size", why);
}

attnd_code attnd_backward_device_offsets(const attnd_attention *attention,
                                         const attnd_gradients *gradients,
                                         const attnd_device_offsets *offsets)
{
    fault why;
    bool ok = check_gradients(gradients, &why) && check_device_offsets(offsets, false, &why) &&
              attend_on_device(attention, gradients, (device_layout){offsets}, &why);
    return client_done(ok, &why, NULL);
}

attnd_code attnd_backward(attnd_client *client, const attnd_attention *attention,
                          const attnd_gradients *gradients, const int64_t *cu_seqlens_q,
                          const int64_t *cu_seqlens_k, size_t offsets, attnd_call **async)
{
    fault why;
    attnd_attention copy;
    batch_layout batch = {cu_seqlens_q, cu_seqlens_k, offsets};
    bool ok = check_gradients(gradients, &why) && check_offsets(batch, &why) &&
              copy_attention(&copy, attention, &why);
    if (!client)
        return client_done(ok && local_attend(&copy, gradients, batch, &why), &why, async);
    ok = ok && remote_backward(client->daemon, &copy, gradients, batch, async, &why);
    return ok ? ATTND_OK : client_fail(&why, async);
}

attnd_code attnd_synchronize(attnd_report *report)
{
    fault why;
    attn_nan_report late = {0};
    bool ok =
        (!report || check_struct_size(report->size, sizeof *report, "attnd_report.size", &why)) &&
        local_gpu_synchronize(report ? &late : NULL, &why);
    if (ok && report)
        local_publish_nan_report(&late, report);
    return client_done(ok, &why, NULL);
}

attnd_code attnd_step_layer(attnd_client *client, attnd_id step, int64_t layer,
                            const attnd_attention *attention, attnd_call **async)
{
    fault why;
    attnd_attention copy;
    mapped_step *mapped = NULL;
    bool ok = copy_attention(&copy, attention, &why) &&
              connection_begin_layer(client->daemon, step, &mapped, &why);
    if (mapped)
        return client_done(mapped_layer_run(client->daemon, mapped, layer, &copy, &why), &why,
                           async);
    ok = ok && remote_step_layer(client->daemon, step, layer, &copy, async, &why);
    return ok ? ATTND_OK : client_fail(&why, async);
}

attnd_code attnd_decode_plan_layer(const attnd_decode_plan *plan, int64_t layer,
                                   const attnd_attention *attention)
{
    fault why;
    attnd_attention copy;
    attnd_runtime runtime;
    if (!(plan || INVALID(&why, "plan is NULL")) || !copy_attention(&copy, attention, &why))
        return client_fail(&why, NULL);
    if (copy.runtime) { // only the host could look for a NaN's cause, and it lacks the lengths
        runtime = *copy.runtime;
        runtime.wait = false;
        copy.runtime = &runtime;
    }
    return client_done(decode_plan_run_layer((attnd_decode_plan *)plan, layer, &copy, &why), &why,
                       NULL);
}
