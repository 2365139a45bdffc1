#include "client/c/mapped/decode_plan.h"

#include <stdlib.h>
#include <unistd.h>

#include "client/c/local/call.h"

#define MAX_LENGTH ((int64_t)1 << 24)
#define MAX_TABLE_ENTRIES ((int64_t)1 << 27)

static bool check_sizes(int64_t batch_size, int64_t max_length, fault *why)
{
    return ((batch_size >= 1 && batch_size <= CUDA_MAX_NEW_KEYS) ||
            INVALID(why, "batch_size is %ld; it must be from 1 to %d", batch_size,
                    CUDA_MAX_NEW_KEYS)) &&
           ((max_length >= 1 && max_length <= MAX_LENGTH) ||
            INVALID(why, "max_length is %ld; it must be from 1 to 2^24", max_length));
}

static bool create_tables(attnd_decode_plan *plan, fault *why)
{
    static attn_page_table no_pages[KV_MAX_LAYERS];
    const mapped_cache *layout = &plan->layout;
    cuda_decode_shape shape = {plan->batch_size, ceil_div(plan->max_length, layout->page_size),
                               layout->group_count, layout->layer_count, layout->page_size};
    if (shape.groups * shape.rows * shape.width > MAX_TABLE_ENTRIES)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED,
                    "the plan's page tables would have %ld entries; the most is 2^27",
                    shape.groups * shape.rows * shape.width);
    if (!(plan->full = allocate(shape.rows, sizeof *plan->full, "a decode plan", why)) ||
        !(plan->rows = allocate(shape.rows, sizeof *plan->rows, "a decode plan", why)))
        return false;
    for (int64_t i = 0; i < shape.rows; i++)
        plan->full[i] = (kv_view_entry){plan->max_length - 1, 1, .tables = no_pages};
    plan->tables = cuda_decode_tables_create(layout->gpu.local, shape, why);
    return plan->tables != NULL;
}

attnd_decode_plan *decode_plan_create(const Attnd__OpenCache *open, local_gpu gpu,
                                      int64_t batch_size, int64_t max_length, fault *why)
{
    attnd_decode_plan *plan = check_sizes(batch_size, max_length, why)
                                  ? allocate(1, sizeof *plan, "a decode plan", why)
                                  : NULL;
    if (!plan)
        return NULL;
    *plan = (attnd_decode_plan){1, .enqueueing = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
                                .process = getpid(), .batch_size = batch_size,
                                .max_length = max_length};
    if ((mapped_cache_describe(&plan->layout, open, gpu) || NO_MEMORY(why, "a decode plan")) &&
        create_tables(plan, why))
        return plan;
    decode_plan_release(plan);
    return NULL;
}

// The driver does not survive a fork.
void decode_plan_release(attnd_decode_plan *plan)
{
    if (!plan || plan->process != getpid() || --plan->references > 0)
        return;
    cuda_decode_tables_destroy(plan->tables);
    mapped_cache_destroy(&plan->layout);
    free(plan->full);
    free(plan->rows);
    free(plan);
}

// ---- A layer ----

static bool check_tensors(const attn_call *call, fault *why)
{
    if (!call->q || !call->k)
        return INVALID(why, "%s is missing; a decode plan's layer both appends and attends",
                       call->q ? "k" : "q");
    return (call->k->on_device && (!call->v || call->v->on_device)) ||
           FAIL(why, FAULT_UNSUPPORTED, "a decode plan's layer needs its tensors on the GPU");
}

// The plan kernel appends, so to the host this is only a forward pass.
static bool run_batch(attnd_decode_plan *plan, int64_t layer, local_call *local,
                      const attn_batch *batch, fault *why)
{
    cuda_device_pages pages =
        cuda_decode_tables_pages(plan->tables, layer, plan->layout.layers[layer].group);
    const attn_sequence *first = batch->sequences;
    pages.new_keys = (attn_key){first->k, batch->kv.latent ? first->k : first->v};
    pages.new_k_stride = pages.new_keys.k.token_stride;
    pages.new_v_stride = pages.new_keys.v.token_stride;
    local->device_pages = &pages;
    pthread_mutex_lock(&plan->enqueueing);
    bool ok = local_call_run(local, batch, (attn_passes){.forward = true}, why);
    pthread_mutex_unlock(&plan->enqueueing);
    local->device_pages = NULL;
    return ok;
}

bool decode_plan_run_layer(attnd_decode_plan *plan, int64_t layer, const attnd_attention *attention,
                           fault *why)
{
    kv_step_view view = {.layers = plan->layout.layers,
                         .layer_count = plan->layout.layer_count,
                         .page_size = plan->layout.page_size,
                         .entries = plan->full,
                         .count = plan->batch_size,
                         .tokens = plan->batch_size};
    local_call local;
    attn_batch batch = {0};
    bool ok = local_call_init(&local, attention, NULL, why) &&
              local_call_move_to(&local, plan->layout.gpu, why) &&
              check_tensors(&local.call, why) &&
              kv_view_batch(&view, layer, &local.call, &batch, why) &&
              run_batch(plan, layer, &local, &batch, why);
    attn_batch_free(&batch);
    local_call_end(&local);
    return ok;
}

// ---- A step ----

static bool check_fits(const attnd_decode_plan *plan, const kv_step_view *step, fault *why)
{
    if (step->count > plan->batch_size)
        return INVALID(why, "the step has %ld sequences, and the plan's batch_size is %ld",
                       step->count, plan->batch_size);
    for (int64_t i = 0; i < step->count; i++) {
        const kv_view_entry *entry = &step->entries[i];
        if (entry->tokens != 1)
            return INVALID(why, "counts[%ld] is %ld; a decode plan adds 1 token to each sequence",
                           i, entry->tokens);
        if (entry->length >= plan->max_length)
            return INVALID(why,
                           "sequences[%ld] would have %ld tokens, and the plan's max_length is %ld",
                           i, entry->length + 1, plan->max_length);
    }
    return true;
}

bool decode_plan_bind(attnd_decode_plan *plan, const kv_step_view *step, void *stream,
                      attnd_decode_plan **bound, fault *why)
{
    if (!check_fits(plan, step, why) || !cuda_local_check_no_refusal(plan->layout.gpu.local, why))
        return false;
    if (*bound || atomic_exchange(&plan->is_bound, true))
        return INVALID(why, *bound ? "the step has a plan already"
                                   : "the plan's last step has been neither committed nor aborted");
    plan->references++;
    *bound = plan;
    for (int64_t i = 0; i < step->count; i++)
        plan->rows[i] = (cuda_decode_row){step->entries[i].length, step->entries[i].tables};
    return cuda_decode_tables_open(plan->tables, plan->rows, step->count, stream, why);
}

bool decode_plan_unbind(attnd_decode_plan *plan, kv_step_view *step, fault *why)
{
    pthread_mutex_lock(&plan->enqueueing);
    bool ok = cuda_decode_tables_close(plan->tables, step->appended, why);
    pthread_mutex_unlock(&plan->enqueueing);
    plan->is_bound = false;
    decode_plan_release(plan);
    return ok;
}
