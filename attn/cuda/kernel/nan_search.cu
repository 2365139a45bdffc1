// The search for a NaN's cause (nan_diagnosis.h) as a kernel: see late_report.h.
//
// It is one CTA. So a clean batch pays for the smallest launch, and barriers are all that the steps
// of the search need between them.
#include "attn/cuda/late_report.h"
#include "attn/cuda/ptx/fence.cuh"
#include "attn/cuda/tile/element.cuh"
#include "attn/quantise.h"

namespace
{

constexpr int SEARCH_THREADS = 512;
// Nothing can cancel this kernel, so it gives up once a thread has done this much. A load counts 1.
// It is enough to read 16 GiB of aligned rows.
constexpr int64_t MAX_WORK = 1 << 21;
constexpr int64_t SCAN_WORK = 4; // what a scan counts by itself, however short

struct search_storage {
    cuda_sequence sequence;
    double sums[SEARCH_THREADS];
};

struct searcher {
    const cuda_nan_search_params &params;
    search_storage &smem;
    int64_t work; // this thread's
};

struct stored_key {
    const char *k, *v;
    cuda_scales scales;
};

#define SEARCH_FUNCTION static DEVICE
#define SEARCH_STEP static DEVICE_OUTLINED
#include "attn/nan_diagnosis.h"

SEARCH_FUNCTION bool keep_going(search *s)
{
    return !s->stopped && s->by->work < MAX_WORK;
}

// A barrier, after which all the threads agree on s->stopped.
DEVICE bool has_stopped(search *s)
{
    return s->stopped = ptx::barrier_any(!keep_going(s));
}

// The lowest thread whose `vote` is true, by bisection. There must be one.
DEVICE int first_voter(bool vote)
{
    int first = 0;
    ROLLED
    for (int half = SEARCH_THREADS / 2; half > 0; half /= 2)
        first += ptx::barrier_any(vote && ptx::thread_index() < first + half) ? 0 : half;
    return first;
}

SEARCH_FUNCTION int64_t first_where(search *s, attn_span indices, predicate *holds)
{
    for (int64_t first = indices.begin; !s->stopped; first += SEARCH_THREADS) {
        int64_t index = first + ptx::thread_index();
        bool found = index < indices.end && holds(s, index);
        s->by->work += first == indices.begin ? SCAN_WORK : 1;
        if (ptx::barrier_any(found || !keep_going(s)))
            return has_stopped(s) ? -1 : first + first_voter(found);
        if (first + SEARCH_THREADS >= indices.end)
            break;
    }
    return -1;
}

SEARCH_FUNCTION double sum_of(search *s, attn_span indices, term *of)
{
    double sum = 0;
    for (int64_t i = indices.begin + ptx::thread_index(); i < indices.end && keep_going(s);
         i += SEARCH_THREADS)
        sum += of(s, i);
    s->by->smem.sums[ptx::thread_index()] = sum;
    if (has_stopped(s))
        return 0;
    sum = 0;
    ROLLED
    for (double part : s->by->smem.sums)
        sum += part;
    ptx::barrier();
    return sum;
}

SEARCH_FUNCTION void select_sequence(search *s, int64_t index)
{
    ptx::barrier();
    load_struct<SEARCH_THREADS>(s->by->smem.sequence, s->by->params.sequences + index);
    ptx::barrier();
    s->sequence = &s->by->smem.sequence.base;
}

SEARCH_FUNCTION float read_element(search *s, attn_dtype dtype, const char *element)
{
    s->by->work++;
    return dtype == ATTN_BOOL ? ptx::load<uint8_t>(element) : load_element(dtype, element);
}

// Reads an aligned, contiguous row 16 bytes at a time, with no branch between the loads.
SEARCH_FUNCTION bool is_surely_finite(search *s, const char *row)
{
    struct alignas(16) four_words {
        uint32_t at[4];
    };
    const scanned_tensor &t = s->tensor;
    int64_t bytes = t.dims * attn_dtype_size(t.dtype);
    int64_t loads = bytes / (int64_t)sizeof(four_words);
    if (t.rows->dim_stride != attn_dtype_size(t.dtype) || !is_aligned(row, sizeof(four_words)) ||
        bytes % sizeof(four_words) || loads > MAX_WORK)
        return false;
    s->by->work += loads;
    // Adding 1 to an exponent of all ones carries into the sign's place.
    uint32_t exponents = t.dtype == ATTN_F32   ? 0x7f800000
                         : t.dtype == ATTN_F16 ? 0x7c007c00
                                               : 0x7f807f80;
    uint32_t ones = exponents & ~(exponents << 1);
    uint32_t signs = exponents << 1 & ~exponents;
    uint32_t carries = 0;
    for (int64_t i = 0; i < loads; i++)
        for (uint32_t word : ptx::load<four_words>(row + i * sizeof(four_words)).at)
            carries |= (word & exponents) + ones;
    return !(carries & signs);
}

// A cache's pages look like a caller's, and their ids count bytes.
SEARCH_FUNCTION stored_key find_key(search *s, int64_t kv_head, int64_t key)
{
    const attn_sequence &sequence = *s->sequence;
    int64_t page = 0;
    if (int64_t size = s->by->params.page_size) {
        page = ptx::load<int64_t>(sequence.page_ids + (sequence.first_slot + key) / size);
        key = (sequence.first_slot + key) % size;
    }
    const attn_kv_shape &kv = s->batch->kv;
    const char *scales = attn_row(&s->by->smem.sequence.scales, key, kv_head) + page;
    return {attn_row(&sequence.k, key, kv_head) + page * s->batch->caller_pages.k_stride,
            attn_row(&sequence.v, key, kv_head) + page * s->batch->caller_pages.v_stride,
            kv.format == ATTN_UNQUANTISED || kv.callers_fp8 ? cuda_scales{kv.k_scale, kv.v_scale}
                                                            : ptx::load<cuda_scales>(scales)};
}

SEARCH_FUNCTION float read_key(search *s, const stored_key *key, bool in_v, int64_t dim)
{
    const attn_kv_shape &kv = s->batch->kv;
    const char *at =
        in_v ? key->v + dim * s->sequence->v.dim_stride : key->k + dim * s->sequence->k.dim_stride;
    if (kv.format == ATTN_UNQUANTISED)
        return read_element(s, kv.dtype, at);
    s->by->work++;
    return attn_stored_value(&kv, ptx::load<uint8_t>(at)) *
           (in_v ? key->scales.value : key->scales.key);
}

// ---- The mailbox. One thread calls these. ----

// Call `unlock` whatever it returns. A search that loses the lock is dropped, as if the winner had
// filled the mailbox already.
DEVICE bool lock_empty_mailbox(const cuda_nan_search_params &params)
{
    bool has_lock = ptx::atomic_add(params.lock, 1) == 0;
    ptx::fence_system();
    return has_lock && ptx::load_volatile(&params.mailbox->state) == CUDA_MAILBOX_EMPTY;
}

DEVICE void unlock(const cuda_nan_search_params &params)
{
    ptx::fence_system();
    ptx::atomic_add(params.lock, ~0U);
}

DEVICE void post(cuda_nan_mailbox *mailbox, const attn_nan_findings &findings)
{
    uint32_t words[sizeof findings / sizeof(uint32_t)];
    memcpy(words, &findings, sizeof findings);
    ptx::fence_system();
    for (unsigned i = 0; i < sizeof words / sizeof *words; i++)
        ptx::store_volatile(reinterpret_cast<uint32_t *>(&mailbox->findings) + i, words[i]);
    ptx::fence_system();
    ptx::store_volatile(&mailbox->state, CUDA_MAILBOX_FULL);
}

// With the whole CTA.
DEVICE_OUTLINED void search_and_post(const cuda_nan_search_params &params, uint32_t flagged)
{
    searcher by = {params, ptx::shared_memory<search_storage>(), 0};
    search s = {&by, &params.batch, params.backward};
    bool is_sum = flagged == CUDA_NON_FINITE_SUM;
    s.found.tensor = params.backward ? ATTN_ROLES : ATTN_OUT;
    s.found.place = {is_sum ? -1 : ptx::load<int64_t>(&params.sequences[flagged].base.index), -1,
                     -1};
    bool found = is_sum ? diagnose_sums(&s) : diagnose_sequence(&s, flagged);
    if (s.stopped)
        s.found.cause = ATTN_NAN_UNKNOWN;
    if (ptx::thread_index() == 0 && (found || s.stopped))
        post(params.mailbox, s.found);
}

} // namespace

PTX_EXPORT(cuda_launch_config, nan_search_launch, SEARCH_THREADS, sizeof(search_storage), 1, 0);
PTX_KERNEL(nan_search, SEARCH_THREADS, 1, cuda_nan_search_params)
{
    auto flagged = ptx::load<uint32_t>(&arguments.signals->first_non_finite);
    if (flagged == CUDA_ALL_FINITE)
        return;
    bool is_leader = ptx::thread_index() == 0;
    if (ptx::barrier_any(is_leader && lock_empty_mailbox(arguments)))
        search_and_post(arguments, flagged);
    if (is_leader)
        unlock(arguments);
}
