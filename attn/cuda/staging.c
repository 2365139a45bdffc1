#include "attn/cuda/staging.h"

#include <stdlib.h>

#include "attn/backend.h"
#include "attn/cuda/kernel_table.h"
#include "attn/cuda/pages.h"

#define ALIGNMENT 16
#define TOO_MANY_BYTES ((int64_t)1 << 56)

// ---- Each operation's tensors ----

static const struct {
    uint32_t inputs, outputs;
} roles_of[] = {
    [CUDA_APPEND] = {CUDA_KEY_ROLES},
    [CUDA_FORWARD] = {CUDA_ROLE(Q) | CUDA_KEY_ROLES | CUDA_MODIFIER_ROLES,
                      CUDA_ROLE(OUT) | CUDA_ROLE(LSE) | CUDA_ROLE(SAVED)},
    [CUDA_BACKWARD] = {CUDA_ROLE(Q) | CUDA_KEY_ROLES | CUDA_MODIFIER_ROLES | CUDA_ROLE(SAVED) |
                           CUDA_ROLE(D_OUT) | CUDA_ROLE(D_LSE),
                       CUDA_ROLE(DQ) | CUDA_ROLE(DK) | CUDA_ROLE(DV) | CUDA_ROLE(D_BIAS) |
                           CUDA_ROLE(D_SINKS)},
    [CUDA_MERGE_SHARDS] = {CUDA_ROLE(Q) | CUDA_ROLE(SINKS),
                           CUDA_ROLE(OUT) | CUDA_ROLE(LSE) | CUDA_ROLE(SAVED)},
};

// A latent value is stored with its key.
uint32_t cuda_inputs_of(const attn_batch *batch, cuda_operation operation)
{
    return roles_of[operation].inputs & ~(batch->kv.latent ? CUDA_ROLE(V) : 0);
}

uint32_t cuda_outputs_of(cuda_operation operation)
{
    return roles_of[operation].outputs;
}

cuda_copy cuda_shape_of(const attn_batch *batch, attn_role role, int64_t queries, int64_t keys)
{
    const attn_kv_shape *kv = &batch->kv;
    int64_t heads = batch->heads;
    int64_t size = attn_dtype_size(kv->dtype);
    int64_t key_size = kv->callers_fp8 ? 1 : size;
    switch (role) {
    case ATTN_Q:
    case ATTN_DQ:
        return (cuda_copy){.tokens = queries, heads, kv->head_dim, size};
    case ATTN_K:
    case ATTN_DK:
        return (cuda_copy){.tokens = keys, kv->heads, kv->head_dim, key_size};
    case ATTN_V:
    case ATTN_DV:
        return (cuda_copy){.tokens = keys, kv->heads, kv->v_head_dim, key_size};
    case ATTN_OUT:
    case ATTN_D_OUT:
        return (cuda_copy){.tokens = queries, heads, kv->v_head_dim, size};
    case ATTN_SAVED:
        return (cuda_copy){
            .tokens = queries, heads, ATTN_SAVED_OUT + kv->v_head_dim, sizeof(float)};
    case ATTN_MASK:
        return (cuda_copy){.tokens = queries, heads, keys, 1};
    case ATTN_BIAS:
    case ATTN_D_BIAS:
        return (cuda_copy){.tokens = queries, heads, keys, attn_dtype_size(batch->bias_dtype)};
    case ATTN_SINKS:
    case ATTN_D_SINKS:
        return (cuda_copy){.tokens = queries, heads, 1, attn_dtype_size(batch->sinks_dtype)};
    default:
        return (cuda_copy){.tokens = queries, heads, 1, sizeof(float)};
    }
}

// ---- What has to be copied ----

// Which rows of k and v the operation reads.
static attn_span keys_read(const attn_batch *batch, cuda_operation operation,
                           const attn_sequence *sequence)
{
    return operation == CUDA_APPEND ? (attn_span){0, sequence->queries}
                                    : attn_all_visible_keys(batch, sequence);
}

static bool reads_pages(const attn_batch *batch, cuda_operation operation)
{
    return operation != CUDA_APPEND && cuda_page_size(batch);
}

static uint32_t roles_on_device(const attn_batch *batch, cuda_operation operation)
{
    return batch->on_device | (operation != CUDA_APPEND && batch->page_size ? CUDA_KEY_ROLES : 0);
}

// Whether a mask, bias, slopes or sinks is the previous sequence's too. Only sequences of one call
// can share: another call's tensor may begin at the same address with another shape.
static bool shares_with_previous(const attn_sequence *sequence, attn_role role)
{
    return CUDA_MODIFIER_ROLES >> role & 1 && sequence->index == sequence[-1].index + 1 &&
           memcmp(attn_sequence_rows(sequence, role), attn_sequence_rows(sequence - 1, role),
                  sizeof(attn_rows)) == 0;
}

static int64_t staged_bytes(const attn_batch *batch, cuda_operation operation, int64_t index)
{
    const attn_sequence *sequence = &batch->sequences[index];
    uint32_t staged = (cuda_inputs_of(batch, operation) | cuda_outputs_of(operation)) &
                      ~roles_on_device(batch, operation);
    int64_t keys = attn_span_length(keys_read(batch, operation, sequence));
    int64_t bytes = 0;
    for (attn_role role = 0; role < ATTN_D_BIAS; role++) {
        const attn_rows *rows = attn_sequence_rows(sequence, role);
        if (!(staged >> role & 1) || !rows->data ||
            (index > 0 && shares_with_previous(sequence, role)))
            continue;
        int64_t width = CUDA_KEY_ROLES >> role & 1 ? keys : sequence->keys;
        cuda_copy copy =
            cuda_copy_to_dense(cuda_shape_of(batch, role, sequence->queries, width), *rows);
        if (!add_product(&bytes, copy.tokens * copy.heads, copy.dim * copy.size))
            return INT64_MAX;
    }
    return bytes;
}

int64_t cuda_staged_bytes(const attn_batch *batch, cuda_operation operation, int64_t index)
{
    int64_t bytes = staged_bytes(batch, cuda_last_operation(operation), index);
    bool fits = operation != CUDA_APPEND_AND_FORWARD ||
                add_product(&bytes, staged_bytes(batch, CUDA_APPEND, index), 1);
    return fits ? bytes : INT64_MAX;
}

// ---- Laying out the buffer ----

typedef struct {
    cuda_staging *staging;
    const attn_batch *batch;
    cuda_operation operation;
    char *base;
    bool is_output;
    fault *why;
} stager;

// Takes the buffer's next bytes. With overlapping strides a tensor can have more elements than any
// memory, and then staging->bytes saturates.
static void *allocate_staged(const stager *st, int64_t count, int64_t size)
{
    int64_t *bytes = &st->staging->bytes;
    void *start = cuda_offset(st->base, *bytes);
    *bytes = add_product(bytes, count, size) && *bytes < TOO_MANY_BYTES
                 ? round_up(*bytes, ALIGNMENT)
                 : TOO_MANY_BYTES;
    return start;
}

static bool list_copy(const stager *st, cuda_copy_list *list, cuda_copy copy)
{
    return st->staging->bytes < TOO_MANY_BYTES
               ? cuda_copy_list_add(list, copy, st->why)
               : FAIL(st->why, FAULT_RESOURCE_EXHAUSTED, "the tensors are too large to copy");
}

static bool add_copy(const stager *st, cuda_copy copy)
{
    if (!st->is_output)
        return list_copy(st, &st->staging->inputs, copy);
    attn_rows original = copy.from;
    copy.from = copy.to;
    copy.to = original;
    return list_copy(st, &st->staging->outputs, copy);
}

// Lists a dense copy of `rows`, and points `rows` at it.
static bool stage_rows(const stager *st, cuda_copy shape, attn_rows *rows)
{
    cuda_copy copy = cuda_copy_to_dense(shape, *rows);
    copy.to.data = allocate_staged(st, copy.tokens * copy.heads, copy.dim * copy.size);
    *rows = copy.to;
    return add_copy(st, copy);
}

// Gathers the visible keys from a cache's pages, with their values and scales.
static bool stage_records(const stager *st, int64_t index)
{
    const attn_kv_shape *kv = &st->batch->kv;
    const attn_sequence *sequence = &st->batch->sequences[index];
    attn_span keys = attn_all_visible_keys(st->batch, sequence);
    int64_t token_bytes = kv->heads * attn_record_bytes(kv);
    attn_rows *records = &st->staging->sequences[index].base.k;
    *records = (attn_rows){cuda_offset(allocate_staged(st, attn_span_length(keys), token_bytes),
                                       -keys.begin * token_bytes),
                           token_bytes, attn_record_bytes(kv)};
    for (attn_span rest = keys; rest.begin < rest.end;) {
        cuda_key_run run = cuda_key_run_at(st->batch, sequence, rest);
        attn_rows part = *records;
        part.data = cuda_offset(part.data, rest.begin * token_bytes);
        if (!cuda_list_record_copies(&st->staging->inputs, kv, &run, part, true, st->why))
            return false;
        rest.begin += run.count;
    }
    return true;
}

// Gathers the keys that the operation reads, or their values, from a tensor or from pages.
static bool stage_keys(const stager *st, attn_role role, int64_t index)
{
    if (st->batch->page_size && st->operation != CUDA_APPEND)
        return role == ATTN_V || stage_records(st, index);
    const attn_sequence *sequence = &st->batch->sequences[index];
    attn_rows *rows = attn_sequence_rows(&st->staging->sequences[index].base, role);
    attn_span keys = keys_read(st->batch, st->operation, sequence);
    cuda_copy copy = cuda_shape_of(st->batch, role, 0, attn_span_length(keys));
    bool ok = true;
    if (!reads_pages(st->batch, st->operation)) {
        rows->data = attn_row(rows, keys.begin, 0);
        ok = stage_rows(st, copy, rows);
    } else {
        copy = cuda_copy_to_dense(copy, (attn_rows){NULL, 1, 1, 1});
        *rows = copy.to;
        rows->data = allocate_staged(st, copy.tokens * copy.heads, copy.dim * copy.size);
        for (attn_span rest = keys; ok && rest.begin < rest.end; rest.begin += copy.tokens) {
            cuda_key_run run = cuda_key_run_at(st->batch, sequence, rest);
            copy.from = role == ATTN_K ? run.first.k : run.first.v;
            copy.to.data = cuda_offset(rows->data, (rest.begin - keys.begin) * rows->token_stride);
            copy.tokens = run.count;
            ok = add_copy(st, copy);
        }
    }
    rows->data = cuda_offset(rows->data, -keys.begin * rows->token_stride);
    return ok;
}

// Stages sequence *index's part of a tensor, and advances *index past the sequences that share that
// part.
static bool stage_shared_rows(const stager *st, attn_role role, int64_t *index)
{
    const attn_sequence *sequences = st->batch->sequences;
    int64_t first = *index;
    int64_t queries = 0;
    int64_t keys = 0;
    do {
        queries = max64(queries, sequences[*index].queries);
        keys = max64(keys, sequences[*index].keys);
    } while (++*index < st->batch->count && shares_with_previous(&sequences[*index], role));

    attn_rows rows = *attn_sequence_rows(&sequences[first], role);
    if (rows.data && !stage_rows(st, cuda_shape_of(st->batch, role, queries, keys), &rows))
        return false;
    for (int64_t i = first; i < *index; i++)
        *attn_sequence_rows(&st->staging->sequences[i].base, role) = rows;
    return true;
}

static bool stage_bias_gradient(const stager *st)
{
    const attn_grid *original = &st->batch->d_bias;
    attn_grid *staged = &st->staging->batch.d_bias;
    cuda_copy shape = cuda_shape_of(st->batch, ATTN_D_BIAS, original->shape[2], original->shape[3]);
    shape.heads = original->shape[1];
    staged->data = allocate_staged(st, 0, 0);
    for (int64_t i = 0; i < original->shape[0]; i++) {
        attn_rows rows = {original->data + i * original->strides[0], original->strides[2],
                          original->strides[1], original->strides[3]};
        if (!stage_rows(st, shape, &rows))
            return false;
        staged->strides[0] =
            (int64_t)(cuda_address(allocate_staged(st, 0, 0)) - cuda_address(rows.data));
        staged->strides[1] = rows.head_stride;
        staged->strides[2] = rows.token_stride;
        staged->strides[3] = rows.dim_stride;
    }
    return true;
}

static bool stage_role(const stager *st, attn_role role)
{
    attn_batch *staged = &st->staging->batch;
    if (role == ATTN_D_BIAS)
        return !staged->d_bias.data || stage_bias_gradient(st);
    if (role == ATTN_D_SINKS)
        return !staged->d_sinks.data ||
               stage_rows(st, cuda_shape_of(staged, role, 1, 0), &staged->d_sinks);
    bool ok = true;
    for (int64_t i = 0; i < staged->count && ok;)
        ok = CUDA_KEY_ROLES >> role & 1 ? stage_keys(st, role, i++)
                                        : stage_shared_rows(st, role, &i);
    return ok;
}

static bool stage_roles(const stager *st, uint32_t roles)
{
    if (roles & CUDA_KEY_ROLES && st->operation != CUDA_APPEND)
        st->staging->batch.page_size = st->staging->batch.caller_pages.size = 0;
    for (attn_role role = 0; role < ATTN_ROLES; role++)
        if (roles >> role & 1 && !stage_role(st, role))
            return false;
    return true;
}

// A cache's page ids count bytes from page 0: see page_ids.h.
static void start_from_page_0(cuda_staging *staging)
{
    staging->batch.caller_pages.k_stride = staging->batch.caller_pages.v_stride = 1;
    cuda_key_run page_0 = cuda_page_0(&staging->batch);
    for (cuda_sequence *s = staging->sequences; s < staging->sequences + staging->batch.count;
         s++) {
        s->base.k = page_0.first.k;
        s->base.v = page_0.first.v;
        s->scales = page_0.scales;
    }
}

// Changes to resident ids travel in the buffer's upload, and the copy kernel puts them in place.
static bool stage_page_id_changes(const stager *st)
{
    const cuda_copy_list *changes = &st->staging->ids.changes;
    for (int64_t i = 0; i < changes->count; i++) {
        cuda_copy change = changes->at[i];
        if (!stage_rows(st, change, &change.from) ||
            !list_copy(st, &st->staging->device_copies, change))
            return false;
    }
    return true;
}

static bool stage_all_page_ids(const stager *st)
{
    cuda_page_ids *ids = &st->staging->ids;
    if (!cuda_page_ids_list(ids, st->batch, st->why))
        return false;
    int64_t *staged = allocate_staged(st, ids->count, sizeof *staged);
    st->staging->page_ids_on_device = staged;
    return add_copy(st, cuda_flat_copy(ids->host, staged, ids->count * (int64_t)sizeof *staged));
}

static bool stage_pages(const stager *st)
{
    cuda_staging *staging = st->staging;
    if (st->batch->page_size)
        start_from_page_0(staging);
    if (staging->device_pages)
        return true;
    const cuda_page_ids *ids = &staging->ids;
    staging->page_ids_on_device = ids->device;
    if (!(ids->device ? stage_page_id_changes(st) : stage_all_page_ids(st)))
        return false;
    staging->page_ids = ids->host;
    for (int64_t i = 0; i < st->batch->count; i++)
        staging->sequences[i].base.page_ids =
            cuda_offset(staging->page_ids_on_device, ids->origins[i] * (int64_t)sizeof *ids->host);
    return true;
}

attn_span cuda_page_ids_read(const cuda_staging *staging, const attn_sequence *sequence)
{
    attn_span pages = cuda_pages_read(&staging->batch, sequence);
    int64_t bytes =
        (int64_t)(cuda_address(sequence->page_ids) - cuda_address(staging->page_ids_on_device));
    int64_t first = bytes / (int64_t)sizeof(int64_t) + pages.begin;
    return (attn_span){first, first + attn_span_length(pages)};
}

static void add_workspace(const stager *st)
{
    const attn_batch *batch = st->batch;
    for (int64_t i = 0; i < batch->count; i++) {
        cuda_sequence *s = &st->staging->sequences[i];
        attn_span keys = cuda_keys_in_use(st->staging, &s->base);
        int64_t count = attn_span_length(keys);
        if (s->base.mask.data || s->base.bias.data)
            s->key_visible = (attn_rows){
                cuda_offset(allocate_staged(st, batch->kv.heads, count), -keys.begin), 1, count};
        if (st->operation == CUDA_BACKWARD) {
            s->stats = allocate_staged(st, s->base.queries * batch->heads, sizeof *s->stats);
            s->folded_stats =
                allocate_staged(st, s->base.queries * batch->heads, sizeof *s->folded_stats);
        }
    }
}

// Zero if rows of 16-bit floats can be read in aligned 16-byte vectors.
static int64_t misalignment(const attn_rows *rows, int64_t dims)
{
    int64_t offsets = (int64_t)cuda_address(rows->data) | rows->token_stride | rows->head_stride;
    return (offsets | 2 * dims) % ALIGNMENT | (rows->dim_stride ^ 2);
}

// Autograd passes any strides: the gradient of out.sum() is one element, broadcast. Backward reads
// each row many times, so one copy costs far less than gathering it at every read.
static bool make_d_out_contiguous(const stager *st)
{
    const attn_batch *batch = st->batch;
    if (!attn_suits_tensor_cores(&batch->kv, CUDA_MAX_MMA_DIMS) ||
        2 * batch->kv.v_head_dim % ALIGNMENT)
        return true;
    for (int64_t i = 0; i < batch->count; i++) {
        attn_sequence *s = &st->staging->sequences[i].base;
        bool suits_tma = (s->queries < 2 || s->d_out.token_stride > 0) &&
                         (batch->heads < 2 || s->d_out.head_stride > 0);
        if (suits_tma && !misalignment(&s->d_out, batch->kv.v_head_dim))
            continue;
        cuda_copy copy = cuda_copy_to_dense(cuda_shape_of(batch, ATTN_D_OUT, s->queries, 0),
                                            (attn_rows){NULL, 1, 1, 1});
        copy.from = s->d_out;
        copy.to.data = allocate_staged(st, copy.tokens * copy.heads, copy.dim * copy.size);
        s->d_out = copy.to;
        if (!list_copy(st, &st->staging->device_copies, copy))
            return false;
    }
    return true;
}

static bool is_aligned(const cuda_staging *staging, cuda_operation operation)
{
    const attn_batch *batch = &staging->batch;
    const attn_kv_shape *kv = &batch->kv;
    int64_t misaligned =
        batch->caller_pages.size
            ? (batch->caller_pages.k_stride | batch->caller_pages.v_stride) % ALIGNMENT
            : 0;
    for (int64_t i = 0; i < batch->count; i++) {
        const attn_sequence *s = &staging->sequences[i].base;
        if (attn_span_length(attn_all_visible_keys(batch, s)) == 0)
            continue;
        misaligned |= misalignment(&s->q, kv->head_dim);
        if (kv->format == ATTN_UNQUANTISED) // the mma kernels get only aligned 8-bit rows
            misaligned |= misalignment(&s->k, kv->head_dim) | misalignment(&s->v, kv->v_head_dim);
        if (operation == CUDA_BACKWARD)
            misaligned |= misalignment(&s->d_out, kv->v_head_dim);
    }
    return misaligned == 0;
}

static bool begin(const stager *st)
{
    cuda_staging *staging = st->staging;
    if (!CUDA_GROW(staging->sequences, staging->sequence_capacity, st->batch->count + 1, "a batch",
                   st->why))
        return false;
    staging->batch = *st->batch;
    staging->bytes = 0;
    staging->inputs.count = staging->outputs.count = staging->device_copies.count = 0;
    for (int64_t i = 0; i < st->batch->count; i++)
        staging->sequences[i] = (cuda_sequence){st->batch->sequences[i]};
    return true;
}

// Moves k and v to staging->new_keys, since a forward pass points them at the pages.
static bool stage_new_keys(stager st)
{
    cuda_staging *staging = st.staging;
    const attn_batch *batch = st.batch;
    st.operation = CUDA_APPEND;
    if (!CUDA_GROW(staging->new_keys, staging->new_key_capacity, batch->count + 1, "a batch",
                   st.why) ||
        !stage_roles(&st, cuda_inputs_of(batch, CUDA_APPEND) & ~batch->on_device))
        return false;
    for (int64_t i = 0; i < batch->count; i++)
        staging->new_keys[i] =
            (attn_key){staging->sequences[i].base.k, staging->sequences[i].base.v};
    return true;
}

// The plan kernel cuts a packed batch's sequences from the whole, so those only need their room.
static bool stage_sequences(const stager *st)
{
    const cuda_device_pages *pages = st->staging->device_pages;
    bool is_whole = pages && pages->offsets.count;
    int64_t count = is_whole ? cuda_planned_sequences(pages, 0) : st->batch->count;
    int64_t bytes = count * (int64_t)sizeof(cuda_sequence);
    void *staged = allocate_staged(st, bytes, 1);
    return is_whole || add_copy(st, cuda_flat_copy(st->staging->sequences, staged, bytes));
}

static bool stage_signals(const stager *st)
{
    static const cuda_signals cleared = {CUDA_RUN, CUDA_ALL_FINITE};
    cuda_signals **signals = st->staging->signals;
    if (!signals)
        return true;
    *signals = allocate_staged(st, 1, sizeof cleared);
    return add_copy(st, cuda_flat_copy(&cleared, *signals, sizeof cleared));
}

bool cuda_stage_for_device(cuda_staging *staging, const attn_batch *batch, cuda_operation operation,
                           char *base, fault *why) // NOLINT(readability-non-const-parameter)
{
    bool appends = cuda_appends(operation);
    operation = cuda_last_operation(operation);
    stager st = {staging, batch, operation, base, .why = why};
    uint32_t on_host = ~roles_on_device(batch, operation);
    if (!begin(&st))
        return false;
    if (operation == CUDA_APPEND)
        return stage_new_keys(st);

    if (!stage_sequences(&st) || !stage_signals(&st) || (appends && !stage_new_keys(st)) ||
        (reads_pages(batch, operation) && !(on_host & CUDA_KEY_ROLES) && !stage_pages(&st)) ||
        !stage_roles(&st, cuda_inputs_of(batch, operation) & on_host))
        return false;
    st.is_output = true;
    if (!stage_roles(&st, cuda_outputs_of(operation) & on_host))
        return false;
    add_workspace(&st);
    if (operation == CUDA_BACKWARD && !make_d_out_contiguous(&st))
        return false;
    staging->aligned = is_aligned(staging, operation);
    return true;
}

bool cuda_stage_for_host(cuda_staging *staging, const attn_batch *batch, cuda_operation operation,
                         char *base, fault *why) // NOLINT(readability-non-const-parameter)
{
    stager st = {staging, batch, operation, base, .why = why};
    uint32_t roles = cuda_inputs_of(batch, operation) | cuda_outputs_of(operation);
    return begin(&st) && stage_roles(&st, roles & roles_on_device(batch, operation));
}

void cuda_staging_free(cuda_staging *staging)
{
    free(staging->sequences);
    free(staging->new_keys);
    cuda_page_ids_free(&staging->ids);
    free(staging->inputs.at);
    free(staging->outputs.at);
    free(staging->device_copies.at);
    *staging = (cuda_staging){0};
}
