// Gives each sequence that plan.cu has written its TMA descriptors, for one wgmma kernel.
//
// The host has described the whole tensors. A thread copies those tensor maps, and narrows them to
// its sequence's visible tokens, so the result is what tma.c would have built. Paged keys keep the
// map of all the pages.
#include "attn/cuda/device_pages.h"
#include "attn/cuda/ptx/tensor_map.cuh"
#include "attn/cuda/tile/cta.cuh"

namespace
{

constexpr int TOKEN_AXIS = 2; // see cuda_tma_range

DEVICE void copy_map(cuda_tensor_map *to, const cuda_tensor_map &from)
{
    UNROLL
    for (int i = 0; i < COUNT_OF(from.opaque); i++)
        ptx::store(&to->opaque[i], from.opaque[i]);
}

// `rows` is in global memory.
DEVICE void narrow(cuda_tensor_map *map, const attn_rows *rows, attn_span tokens)
{
    ptx::replace_address(map, ptx::load<char *>(&rows->data) +
                                  tokens.begin * ptx::load<int64_t>(&rows->token_stride));
    ptx::replace_extent<TOKEN_AXIS>(map, (uint32_t)attn_span_length(tokens));
}

DEVICE void store_range(cuda_tma_range *to, attn_span tokens)
{
    ptx::store(&to->begin, (int32_t)tokens.begin);
    ptx::store(&to->end, (int32_t)tokens.end);
    ptx::store(&to->page_bits, (int32_t)0);
    ptx::store(&to->first_page, (int64_t)0);
}

DEVICE void describe_side(const cuda_tma_plan_params &params, int64_t index, bool is_keys,
                          attn_span tokens)
{
    const cuda_tma_descriptors &whole = params.whole;
    cuda_tma_descriptors *tma = params.tma + index;
    bool is_stationary = is_keys == params.keys_stationary;
    const cuda_tma_range &range = is_stationary ? whole.ranges.stationary : whole.ranges.streamed;
    const attn_sequence *s = &params.sequences[index].base;
    bool paged = is_keys && params.batch.caller_pages.size;
    bool described = range.begin < range.end && tokens.begin < tokens.end &&
                     !(paged && ptx::load<int64_t>(&s->first_slot) % CUDA_PAGE_BOX_ROWS);
    store_range(is_stationary ? &tma->ranges.stationary : &tma->ranges.streamed,
                described ? tokens : attn_span{});
    for (int second = 0; described && second <= (is_keys || params.with_d_out); second++) {
        cuda_tensor_map *map = (is_stationary ? tma->stationary : tma->streamed) + second;
        copy_map(map, (is_stationary ? whole.stationary : whole.streamed)[second]);
        if (!paged)
            narrow(map, is_keys ? (second ? &s->v : &s->k) : (second ? &s->d_out : &s->q), tokens);
    }
}

DEVICE void describe(const cuda_tma_plan_params &params, int64_t index)
{
    attn_span queries = {}, keys = {};
    if (index < params.batch.count) {
        const attn_sequence *from = &params.sequences[index].base;
        attn_sequence s = {ptx::load<int64_t>(&from->queries), ptx::load<int64_t>(&from->keys),
                           ptx::load<int64_t>(&from->position)};
        keys = attn_visible_key_range(&params.batch, &s, {0, s.queries});
        if (keys.begin < keys.end)
            queries = attn_visible_query_range(&params.batch, &s, keys);
    } else {
        ptx::store(params.task_counter, (uint32_t)0);
    }
    describe_side(params, index, false, queries);
    describe_side(params, index, true, keys);
    ptx::release_tensor_maps();
}

} // namespace

PTX_EXPORT(cuda_launch_config, plan_tma_launch, THREADS, 0, THREADS, 0);
PTX_KERNEL(plan_tma, THREADS, 1, cuda_tma_plan_params)
{
    if (int64_t i = ptx::block_index() * THREADS + ptx::thread_index(); i <= arguments.batch.count)
        describe(arguments, i);
}
