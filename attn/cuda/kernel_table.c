#include "attn/cuda/kernel_table.h"

#include <stdio.h>

#include "attn/cuda/images.h"
#include "base/cuda_absent.h"

static const char *const dtype_names[] = {"f16", "bf16"};

typedef struct {
    cuda_kernel_table *table;
    CUstream stream;
    const char *prefix; // of the names to find
    char suffix[16];
    fault *why;
} loader;

// Loads the image NAME_SUFFIX.
static bool load(const loader *l, const char *name)
{
    char full_name[32];
    snprintf(full_name, sizeof full_name, "%s%s", name, l->suffix);
    const char *image = attnd_kernels_cuda_image(full_name);
    if (!image)
        return FAIL(l->why, FAULT_UNSUPPORTED,
                    "this attnd was built for other GPUs, without %s; " CUDA_REBUILD, full_name);
    cuda_kernel_table *table = l->table;
    bool ok = CUDA(l->why, cuModuleLoadData, &table->modules[table->module_count], image);
    table->module_count += ok;
    return ok;
}

// Finds the kernel called kernel->name, and reads its launch configuration.
static bool load_kernel(cuda_kernel *kernel, CUmodule module, CUstream stream, fault *why)
{
    char launch_name[sizeof kernel->name + 8];
    snprintf(launch_name, sizeof launch_name, "%s_launch", kernel->name);
    CUdeviceptr launch;
    size_t bytes;
    return CUDA(why, cuModuleGetFunction, &kernel->function, module, kernel->name) &&
           CUDA(why, cuModuleGetGlobal, &launch, &bytes, module, launch_name) &&
           CUDA(why, cuMemcpyDtoHAsync, &kernel->launch, launch, sizeof kernel->launch, stream) &&
           CUDA(why, cuStreamSynchronize, stream) &&
           CUDA(why, cuFuncSetAttribute, kernel->function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->launch.shared_bytes);
}

// Finds PREFIX_KIND_SUFFIX in the image that was loaded last.
static bool find(const loader *l, const char *kind, cuda_kernel *kernel)
{
    snprintf(kernel->name, sizeof kernel->name, "%s_%s%s", l->prefix, kind, l->suffix);
    return load_kernel(kernel, l->table->modules[l->table->module_count - 1], l->stream, l->why);
}

static bool find_main_kernels(const loader *l, cuda_kernel_set *set)
{
    return find(l, "forward", &set->forward) && find(l, "dq", &set->dq) &&
           find(l, "dkv", &set->dkv);
}

static bool find_auxiliary_kernels(const loader *l, cuda_kernel_set *set)
{
    return find(l, "preprocess", &set->preprocess) && find(l, "bias", &set->bias);
}

// The kernels for an 8-bit cache, which has no backward. Only decode has a plain variant.
static bool find_kv8_kernels(const loader *plain, const loader *masked, cuda_kernel_set sets[2])
{
    if (!find(masked, "kv8", &sets[true].forward))
        return false;
    sets[false] = sets[true];
    return find(plain, "kv8", &sets[false].decode);
}

// The loader's suffix names one dtype and head class. `auxiliary` has that dtype's preprocess and
// bias kernels.
static bool load_mma(loader plain, int dtype, int head_class, const cuda_kernel_set *auxiliary)
{
    cuda_kernel_set *sets = plain.table->mma[dtype][head_class][false];
    cuda_kernel_set *kv8 = plain.table->mma[dtype][head_class][true];
    sets[false] = sets[true] = *auxiliary;
    loader masked = plain;
    plain.prefix = "mma_plain";
    masked.prefix = "mma_masked";
    return load(&plain, "mma") && find_main_kernels(&plain, &sets[false]) &&
           find(&plain, "decode", &sets[false].decode) && find_main_kernels(&masked, &sets[true]) &&
           find_kv8_kernels(&plain, &masked, kv8);
}

static bool load_wgmma(loader l, int dtype, int head_class, const cuda_kernel_set *auxiliary)
{
    cuda_kernel_set *set = &l.table->wgmma[dtype][head_class];
    *set = *auxiliary;
    l.prefix = "wgmma";
    return load(&l, "wgmma") && find_main_kernels(&l, set);
}

static bool load_tensor_core_kernels(cuda_kernel_table *table, CUstream stream, fault *why)
{
    cuda_kernel_set auxiliary[2] = {0};
    loader l = {table, stream, "mma", .why = why};
    bool ok = load(&l, "mma_auxiliary");
    for (int dtype = 0; dtype < 2 && ok; dtype++) {
        snprintf(l.suffix, sizeof l.suffix, "_%s", dtype_names[dtype]);
        ok = find_auxiliary_kernels(&l, &auxiliary[dtype]);
    }

    for (int i = 0; i < 2 * CUDA_HEAD_CLASSES && ok; i++) {
        int dtype = i / CUDA_HEAD_CLASSES;
        int head_class = i % CUDA_HEAD_CLASSES;
        snprintf(l.suffix, sizeof l.suffix, "_%s_%d", dtype_names[dtype],
                 cuda_head_class_dims(head_class));
        ok = (!(table->families >> CUDA_MMA & 1) ||
              load_mma(l, dtype, head_class, &auxiliary[dtype])) &&
             (!(table->families >> CUDA_WGMMA & 1) ||
              load_wgmma(l, dtype, head_class, &auxiliary[dtype]));
    }
    return ok;
}

bool cuda_kernel_table_load(cuda_kernel_table *table, unsigned families, CUstream stream,
                            fault *why)
{
    table->families = families;
    loader common = {table, stream, "common", .why = why};
    bool has_wgmma = families >> CUDA_WGMMA & 1;
    loader write = {table, stream, has_wgmma ? "hopper" : "common", .why = why};
    loader plan = {table, stream, "plan", .why = why};
    loader search = {table, stream, "nan", .why = why};
    loader general = {table, stream, "general", .why = why};
    return load(&common, "common") && find(&common, "copy", &table->copy) &&
           find(&common, "quantise", &table->quantise) &&
           find(&common, "visible_keys", &table->visible_keys) &&
           find(&common, "merge_splits", &table->merge_splits) &&
           find(&common, "merge_shards", &table->merge_shards) &&
           find(&common, "sum", &table->sum) && find(&common, "sinks", &table->sinks) &&
           (!has_wgmma || load(&write, "hopper_write")) &&
           find(&write, "short_write", &table->short_write) &&
           find(&write, "long_write", &table->long_write) && load(&plan, "plan") &&
           find(&plan, "call", &table->plan_call) &&
           (!has_wgmma || (load(&plan, "plan_tma") && find(&plan, "tma", &table->plan_tma))) &&
           load(&search, "nan_search") && find(&search, "search", &table->nan_search) &&
           (!(families >> CUDA_GENERAL & 1) ||
            (load(&general, "general") && find_main_kernels(&general, &table->general) &&
             find_auxiliary_kernels(&general, &table->general))) &&
           (!(families & CUDA_TENSOR_CORE_FAMILIES) ||
            load_tensor_core_kernels(table, stream, why));
}

bool cuda_kernel_table_unload(cuda_kernel_table *table, fault *why)
{
    while (table->module_count > 0)
        if (!CUDA(why, cuModuleUnload, table->modules[--table->module_count]))
            return false;
    return true;
}

bool cuda_kernel_table_replace(cuda_kernel_table *table, CUmodule module, const char *name,
                               CUstream stream, fault *why)
{
    for (int i = 0; i < 2 * CUDA_HEAD_CLASSES; i++) {
        cuda_kernel_set *mma = &table->mma[i % 2][i / 2][false][false];
        cuda_kernel_set *wgmma = &table->wgmma[i % 2][i / 2];
        cuda_kernel *kernels[] = {&mma->forward,   &mma->decode, &mma->dq,   &mma->dkv,
                                  &wgmma->forward, &wgmma->dq,   &wgmma->dkv};
        for (int k = 0; k < COUNT_OF(kernels); k++)
            if (strcmp(kernels[k]->name, name) == 0)
                return load_kernel(kernels[k], module, stream, why);
    }
    return FAIL(why, FAULT_UNSUPPORTED, "no kernel in use is called %s", name);
}

const cuda_kernel_set *cuda_kernels_for(const cuda_kernel_table *table, cuda_family family,
                                        const attn_kv_shape *kv, bool masked)
{
    if (family == CUDA_GENERAL)
        return &table->general;
    int dtype = kv->dtype == ATTN_BF16;
    int head_class = 0;
    while (head_class < CUDA_HEAD_CLASSES - 1 &&
           max64(kv->head_dim, kv->v_head_dim) > cuda_head_class_dims(head_class))
        head_class++;
    return family == CUDA_WGMMA
               ? &table->wgmma[dtype][head_class]
               : &table->mma[dtype][head_class][kv->format != ATTN_UNQUANTISED][masked];
}

// ---- Selection ----

int64_t cuda_tensor_core_dims(unsigned families)
{
    return families & CUDA_TENSOR_CORE_FAMILIES ? CUDA_MAX_MMA_DIMS : 0;
}

// What keeps a sequence from the wgmma kernels, apart from its dtype and head sizes; or NULL.
static const char *wgmma_obstacle(const attn_batch *batch, const attn_sequence *s)
{
    if (batch->kv.format != ATTN_UNQUANTISED)
        return "an 8-bit cache";
    if (s->mask.data || s->bias.data || s->slopes.data || batch->options.dropout != 0)
        return "a mask, a bias, ALiBi or dropout";
    if (max64(s->queries * attn_group_size(batch), s->keys) > CUDA_WGMMA_MAX_LENGTH)
        return "a sequence of over 2^24 rows or keys";
    return NULL;
}

// The wgmma kernels have no split-KV, and only one warp to gather rows that are not aligned.
static bool is_faster_on_mma(const attn_batch *batch, const attn_sequence *s)
{
    return s->queries * attn_group_size(batch) <= CUDA_SPLIT_ROWS ||
           (batch->kv.head_dim | batch->kv.v_head_dim) % 8 != 0;
}

// The mma kernels read 8-bit rows only in aligned vectors of 16 bytes. Rows from the host get a
// dense copy.
static bool has_unaligned_fp8(const attn_batch *batch, const attn_sequence *s)
{
    if (!batch->kv.callers_fp8)
        return false;
    int64_t offsets = batch->kv.head_dim | batch->kv.v_head_dim;
    for (attn_role role = ATTN_K; role <= ATTN_V && batch->on_device >> role & 1; role++) {
        const attn_rows *rows = attn_sequence_rows(s, role);
        offsets |= (int64_t)(uintptr_t)rows->data | rows->token_stride | rows->head_stride |
                   batch->caller_pages.k_stride | batch->caller_pages.v_stride |
                   (rows->dim_stride != 1);
    }
    return offsets % 16 != 0;
}

cuda_family cuda_select_family(unsigned families, const attn_batch *batch,
                               const attn_sequence *sequence)
{
    if (sequence->families)
        families &= sequence->families;
    if (attn_suits_tensor_cores(&batch->kv, CUDA_MAX_MMA_DIMS) &&
        !has_unaligned_fp8(batch, sequence)) {
        bool has_mma = families >> CUDA_MMA & 1;
        if (families >> CUDA_WGMMA & 1 && !wgmma_obstacle(batch, sequence) &&
            !(has_mma && is_faster_on_mma(batch, sequence)))
            return CUDA_WGMMA;
        if (has_mma)
            return CUDA_MMA;
    }
    return families >> CUDA_GENERAL & 1 ? CUDA_GENERAL : CUDA_FAMILIES;
}

bool cuda_check_supported(const attn_backend *backend, unsigned families, const attn_batch *batch,
                          fault *why)
{
    const attn_kv_shape *kv = &batch->kv;
    if (families >> CUDA_GENERAL & 1)
        return true;
    if (!attn_suits_tensor_cores(kv, CUDA_MAX_MMA_DIMS))
        return FAIL(why, FAULT_UNSUPPORTED,
                    "%s with head sizes %ld and %ld needs the general kernels, and %s serves only "
                    "with %s",
                    attn_dtype_name(kv->dtype), kv->head_dim, kv->v_head_dim, backend->device,
                    backend->kernels);
    if (batch->count > 0 && has_unaligned_fp8(batch, batch->sequences))
        return FAIL(why, FAULT_UNSUPPORTED,
                    "fp8 rows that are not aligned vectors of 16 bytes need the general kernels, "
                    "and %s serves only with %s",
                    backend->device, backend->kernels);
    if (families >> CUDA_MMA & 1)
        return true;
    // A cache is opened with a batch of no sequences.
    const char *found = wgmma_obstacle(batch, &(attn_sequence){0});
    for (int64_t i = 0; i < batch->count && !found; i++)
        found = wgmma_obstacle(batch, &batch->sequences[i]);
    return !found || FAIL(why, FAULT_UNSUPPORTED,
                          "%s needs the mma or the general kernels, and %s serves only with %s",
                          found, backend->device, backend->kernels);
}
