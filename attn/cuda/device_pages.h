// Offsets, lengths and a page table that are in device memory, and so are checked and planned by a
// kernel (kernel/plan.cu). This is what the host and that kernel agree on.
//
// The host's batch knows only the tensors' shapes. In a dense one every sequence fills its row of
// the page table. A packed one has a single sequence, which is the whole of each tensor. From those
// sizes the host bounds the work items of each attention kernel, and launches that many. The plan
// kernel writes the real sequences and their items, and leaves the spare items empty. So the
// launches do not depend on the lengths, and a CUDA graph that has captured them serves any. The
// items are those that the host would have planned, and give the same bits.
#pragma once

#include "attn/cuda/params.h"
#include "attn/offsets.h"

// A mapped cache's page has as its id its address less this, and a stride of 1. It is not 0, so
// that page 0's rows do not look absent.
#define CUDA_PAGE_0 4096

// What takes the place of `table` in a mapped cache's decode step: see decode_tables.h. The host
// has checked its pages and lengths. An end of -1 marks a row of padding, which has no keys.
typedef struct {
    const int32_t *is_open;  // while that is 0, nothing else may be touched
    int32_t *has_run;        // the kernel sets it
    const int64_t *page_ids; // [sequences, width]
} cuda_step_pages;

// A packed batch's cu_seqlens.
typedef struct {
    const char *q, *k; // [count]; k is NULL if the keys are paged
    int64_t count;     // one more than there are sequences; 0 if the batch is dense
    bool is_int64;     // else int32
    int64_t mask_stride, bias_stride, slopes_stride; // from sequence to sequence, in bytes
    int64_t max_queries, max_keys;                   // that the mask and the bias cover
} cuda_device_offsets;

// If the keys are not paged, only `top_left` and `offsets` are set.
typedef struct {
    const int32_t *table;  // [sequences, width]; or NULL, and sequence i has the one page i
    const int32_t *begins; // [sequences]: the first slot of each; or NULL for 0
    const int32_t *ends;   // [sequences], before the new keys; or NULL for all the slots
    int64_t width, page_count, max_end;
    bool top_left;

    // Each sequence has this many new keys, which are stored from its end on before it attends.
    int64_t added;
    attn_key new_keys;                  // of sequence 0
    int64_t new_k_stride, new_v_stride; // from sequence to sequence, in bytes

    cuda_step_pages step; // zeros, unless the pages are a cache's
    cuda_device_offsets offsets;
} cuda_device_pages;

// The kernel compares all the new keys' slots in shared memory.
#define CUDA_MAX_NEW_KEYS 4096

typedef enum {
    CUDA_BAD_BEGIN = 1,
    CUDA_BAD_END,
    CUDA_PAST_MAX_END,
    CUDA_BAD_PAGE,
    CUDA_SHARED_SLOT, // its value is the page
    CUDA_NO_STEP,
    CUDA_BAD_LENGTH, // CUDA_BAD_END in a packed batch
    // To these add an attn_offset_fault, or CUDA_PAST_MASK. Their `sequence` indexes the offsets.
    CUDA_BAD_Q_OFFSET = 16,
    CUDA_BAD_K_OFFSET = 32
} cuda_refusal_reason;

// The offset ends a sequence that is longer than the mask or the bias.
#define CUDA_PAST_MASK (ATTN_OFFSET_PAST_ROWS + 1)

// Why the kernel refused a call. It stores all of it at once. The second word is 0 if it has not.
typedef struct __attribute__((aligned(16))) {
    int64_t value;
    uint32_t sequence : 24, reason : 8;
    int32_t rows; // of a bad offset's tensor
} cuda_refusal;

typedef enum {
    CUDA_ROW_TILES,
    CUDA_DECODE_TILES,
    CUDA_TILES_TO_MERGE,
    CUDA_KEY_TILES,
    CUDA_VISIBLE_KEY_TILES // only of the keys that some query sees
} cuda_tile_kind;

// The work items of one launch of one kernel.
typedef struct {
    cuda_tile_kind kind;
    int64_t tile;        // rows or keys
    int64_t decode_rows; // a row tile of no more than these is a decode tile instead
    int64_t split_rows;  // as in attn_tiling
    bool by_head;        // see key_side_by_head
    // It takes the sequences whose number of rows is in this range. Padding has the most.
    attn_span rows;

    cuda_work *items;
    int64_t count;
} cuda_item_list;

// The visible keys, and backward's three kernels in each of two families.
#define CUDA_MAX_ITEM_LISTS 7

// A tensor that is filled with NaN if the call is refused.
typedef struct {
    attn_grid grid;
    attn_dtype dtype;
} cuda_output;

// The plan kernel's argument. CTA 0 writes the sequences, and CTA i + 1 writes list i.
typedef struct {
    attn_batch batch; // its count is of the caller's sequences
    cuda_device_pages pages;
    cuda_sequence first; // of the host's batch
    cuda_key_run page_0;
    cuda_output outputs[3];
    cuda_item_list lists[CUDA_MAX_ITEM_LISTS];

    // What CTA 0 writes. If `sequences` is NULL, the kernel only fills the outputs.
    cuda_sequence *sequences; // in a dense batch, only their lengths, position and pages
    int64_t *page_ids;        // [sequences, width]
    union {
        cuda_copy *copies;       // [sequences, added, 2]: of each new key and its value
        cuda_new_keys *new_keys; // [sequences], to quantise
    };
    cuda_refusal *refusal; // in mapped host memory
} cuda_plan_params;

// The sequences that the kernels see, padding included.
HOST_DEVICE int64_t cuda_planned_sequences(const cuda_device_pages *pages, int64_t dense_count)
{
    return pages->offsets.count ? pages->offsets.count - 1 + ATTN_PADDING_SEQUENCES : dense_count;
}

// The argument of kernel/plan_tma.cu, which follows the plan kernel for each list of a wgmma
// kernel.
typedef struct {
    cuda_tma_descriptors whole; // see cuda_tma_describe
    attn_batch batch;           // its count is cuda_planned_sequences
    const cuda_sequence *sequences;
    bool keys_stationary, with_d_out;

    // What it writes.
    cuda_tma_descriptors *tma; // [sequences + 1]: the last has no maps, and is the empty items'
    uint32_t *task_counter;
} cuda_tma_plan_params;
