// The layout of a KV cache's pages on the GPU (PagedAttention), and the address of any key.
//
// One layer of a page has up to three planes, each [kv_heads, page_size, row]: the keys, the values
// unless they are latent, and in an 8-bit format the scales. So what one CTA reads of a plane is
// contiguous. Unused slots may hold anything, and kernels never load them. Workers that map a cache
// share this layout, so change CUDA_PAGE_LAYOUT with it.
#pragma once

#include "attn/cuda/copy.h"

int64_t cuda_layer_bytes(const attn_kv_shape *kv, int64_t page_size);

// The tokens in a page, whether a cache's or the caller's; 0 if the keys are not paged.
static inline int64_t cuda_page_size(const attn_batch *batch)
{
    return batch->page_size ? batch->page_size : batch->caller_pages.size;
}

// The addresses of `slots` in one layer of a page. The layer begins at `layer`.
cuda_key_run cuda_key_run_in(const attn_kv_shape *kv, int64_t page_size, char *layer,
                             attn_span slots);
// The batch's layer of the page whose id is 0, in a cache: see CUDA_PAGE_0.
cuda_key_run cuda_page_0(const attn_batch *batch);
// The longest prefix of `keys` that lies at one stride. It only computes addresses.
cuda_key_run cuda_key_run_at(const attn_batch *batch, const attn_sequence *sequence,
                             attn_span keys);

// Lists the copies that `gather` a run of a cache's page into records (see attn_record_bytes), or
// else scatter the records into the page.
bool cuda_list_record_copies(cuda_copy_list *copies, const attn_kv_shape *kv,
                             const cuda_key_run *run, attn_rows records, bool gather, fault *why);
