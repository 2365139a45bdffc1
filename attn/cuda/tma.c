#include "attn/cuda/tma.h"

#include "attn/backend.h"
#include "attn/cuda/pages.h"

// The limits of cuTensorMapEncodeTiled.
#define STRIDE_UNIT 16
#define MAX_STRIDE ((int64_t)1 << 40)

enum { COLUMNS, HEADS, TOKENS, PAGES, AXES };

typedef struct {
    int64_t extent, stride, box;
} axis;

// A tensor of 16-bit elements. An axis's `box` is how much of it one TMA load moves.
typedef struct {
    const char *data;
    axis axes[AXES];
} tensor;

// Notes the slow path, and returns false.
static bool fall_back(unsigned *slow_paths, attn_slow_path path)
{
    *slow_paths |= 1U << path;
    return false;
}

// The driver's documentation wants each stride to span the axes before it, and within a page the
// token stride does not. If a driver enforces that, the kernel falls back to cp.async.
static bool encode(void *to, const tensor *t, unsigned *slow_paths)
{
    cuuint64_t extents[AXES];
    cuuint64_t strides[AXES];
    cuuint32_t box[AXES];
    if (cuda_address(t->data) % STRIDE_UNIT || t->axes[COLUMNS].stride != sizeof(uint16_t))
        return fall_back(slow_paths, ATTN_SLOW_UNALIGNED);
    for (int i = 0; i < AXES; i++) {
        axis a = t->axes[i];
        int64_t stride = i == COLUMNS || a.extent == 1 ? STRIDE_UNIT : a.stride;
        if (a.extent > INT32_MAX || stride <= 0 || stride >= MAX_STRIDE || stride % STRIDE_UNIT)
            return fall_back(slow_paths, ATTN_SLOW_UNALIGNED);
        extents[i] = (cuuint64_t)a.extent;
        strides[i] = (cuuint64_t)stride;
        box[i] = (cuuint32_t)a.box;
    }
    CUtensorMap map;
    if (cuda_driver.cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, AXES, (void *)t->data, extents, strides + 1, box,
            (cuuint32_t[AXES]){1, 1, 1, 1}, CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        return fall_back(slow_paths, ATTN_SLOW_TENSOR_MAP_REFUSED);
    memcpy(to, &map, sizeof map);
    return true;
}

static tensor tensor_of(const attn_rows *rows, int64_t dims, axis heads, attn_span tokens,
                        int64_t box_tokens)
{
    heads.stride = rows->head_stride;
    return (tensor){attn_row(rows, tokens.begin, 0),
                    {{dims, rows->dim_stride, CUDA_BOX_COLUMNS},
                     heads,
                     {attn_span_length(tokens), rows->token_stride, box_tokens},
                     {1, 0, 1}}};
}

// A box has `box_heads` heads of each of its queries. A group size that does not divide the tile is
// not counted as a slow path, since those rows are loaded once for all the keys.
static cuda_tma_range describe_q_and_d_out(cuda_tensor_map maps[2], const cuda_staging *staging,
                                           const attn_sequence *s, int64_t box_rows,
                                           int64_t box_heads, bool with_d_out, unsigned *slow_paths)
{
    const attn_batch *batch = &staging->batch;
    attn_span queries = staging->device_pages
                            ? (attn_span){0, s->queries}
                            : attn_visible_query_range(batch, s, attn_all_visible_keys(batch, s));
    if (box_rows % box_heads || queries.begin == queries.end)
        return (cuda_tma_range){0};
    // The GPU points these maps at the other sequences too, whose rows `encode` does not see.
    if (staging->device_pages && !staging->aligned) {
        fall_back(slow_paths, ATTN_SLOW_UNALIGNED);
        return (cuda_tma_range){0};
    }
    axis heads = {batch->heads, 0, box_heads};
    tensor q = tensor_of(&s->q, batch->kv.head_dim, heads, queries, box_rows / box_heads);
    tensor d_out = tensor_of(&s->d_out, batch->kv.v_head_dim, heads, queries, box_rows / box_heads);
    return encode(&maps[0], &q, slow_paths) && (!with_d_out || encode(&maps[1], &d_out, slow_paths))
               ? (cuda_tma_range){(int32_t)queries.begin, (int32_t)queries.end}
               : (cuda_tma_range){0};
}

// Adds the axis of pages. Its step is the largest power of two that divides the differences between
// page ids, which in a cache count bytes.
static void add_pages(tensor *t, int64_t page_stride, const int64_t *ids, attn_span read,
                      cuda_tma_range *range)
{
    int64_t differences = 0;
    attn_span id_span = {ids[read.begin], ids[read.begin]};
    for (int64_t i = read.begin; i < read.end; i++) {
        differences |= ids[i] - ids[read.begin];
        id_span = (attn_span){min64(id_span.begin, ids[i]), max64(id_span.end, ids[i])};
    }
    range->first_page = id_span.begin;
    range->page_bits = differences ? __builtin_ctzll((uint64_t)differences) : 0;
    t->data = cuda_offset(t->data, id_span.begin * page_stride);
    t->axes[PAGES].extent = (attn_span_length(id_span) >> range->page_bits) + 1;
    if (__builtin_mul_overflow(page_stride, (int64_t)1 << range->page_bits, &t->axes[PAGES].stride))
        t->axes[PAGES].stride = MAX_STRIDE;
}

static cuda_tma_range describe_k_and_v(cuda_tensor_map maps[2], const cuda_staging *staging,
                                       const attn_sequence *s, int64_t box_keys,
                                       unsigned *slow_paths)
{
    const attn_batch *batch = &staging->batch;
    int64_t page_size = cuda_page_size(batch);
    attn_span keys = cuda_keys_in_use(staging, s);
    const cuda_device_pages *on_device = staging->device_pages;
    if (page_size && on_device && !on_device->page_count) // a cache's pages may be anywhere
        return (cuda_tma_range){0};
    if (page_size && (page_size | s->first_slot) % CUDA_PAGE_BOX_ROWS) {
        fall_back(slow_paths, ATTN_SLOW_UNALIGNED);
        return (cuda_tma_range){0};
    }

    cuda_tma_range range = {(int32_t)keys.begin, (int32_t)keys.end};
    for (int is_v = 0; is_v < 2; is_v++) {
        tensor t =
            tensor_of(is_v ? &s->v : &s->k, is_v ? batch->kv.v_head_dim : batch->kv.head_dim,
                      (axis){batch->kv.heads, 0, 1}, page_size ? (attn_span){0, page_size} : keys,
                      page_size ? CUDA_PAGE_BOX_ROWS : box_keys);
        int64_t page_stride = is_v ? batch->caller_pages.v_stride : batch->caller_pages.k_stride;
        if (page_size && on_device)
            t.axes[PAGES] = (axis){on_device->page_count, page_stride, 1};
        else if (page_size)
            add_pages(&t, page_stride, staging->page_ids, cuda_page_ids_read(staging, s), &range);
        if (!encode(&maps[is_v], &t, slow_paths))
            return (cuda_tma_range){0};
    }
    return range;
}

unsigned cuda_tma_describe(cuda_tma_descriptors *tma, const cuda_staging *staging, int64_t index,
                           cuda_tma_use use, const cuda_launch_config *launch)
{
    const attn_batch *batch = &staging->batch;
    const attn_sequence *s = &staging->sequences[index].base;
    *tma = (cuda_tma_descriptors){0};
    if (attn_span_length(cuda_keys_in_use(staging, s)) == 0)
        return 0;
    unsigned slow_paths = 0;
    if (use == CUDA_TMA_DKV) {
        tma->ranges.stationary =
            describe_k_and_v(tma->stationary, staging, s, launch->tile, &slow_paths);
        tma->ranges.streamed = describe_q_and_d_out(tma->streamed, staging, s, launch->wgmma_block,
                                                    1, true, &slow_paths);
    } else {
        tma->ranges.stationary =
            describe_q_and_d_out(tma->stationary, staging, s, launch->tile, attn_group_size(batch),
                                 use == CUDA_TMA_DQ, &slow_paths);
        tma->ranges.streamed =
            describe_k_and_v(tma->streamed, staging, s, launch->wgmma_block, &slow_paths);
    }
    return slow_paths;
}
