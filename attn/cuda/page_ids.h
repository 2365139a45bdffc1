// The page ids that the kernels look a batch's keys up in (PagedAttention).
//
// A cache's pages are presented as a client's own paged K and V (caller_pages), with a stride of 1:
// a page's id is its address less CUDA_PAGE_0. Those ids can stay on the GPU (see resident.h), and
// then a batch sends only the ones that have changed. Any others are sent whole.
#pragma once

#include "attn/cuda/resident.h"

// Zero it once, then reuse it: it keeps its memory.
typedef struct {
    const int64_t *host;
    int64_t *origins; // [sequences]: sequence i's page p has the id host[origins[i] + p]

    // Where the device holds the same ids, once `changes` have been copied there from the host. If
    // it is NULL they are not resident, and the first `count` have to be uploaded.
    const int64_t *device;
    cuda_copy_list changes;
    int64_t count;

    int64_t *listed;
    int64_t origin_capacity, listed_capacity;
} cuda_page_ids;

// The pages that hold the sequence's visible keys.
attn_span cuda_pages_read(const attn_batch *batch, const attn_sequence *sequence);

// Sets ids[i] to the id of pages[i]. Returns the range that has changed, which includes any past
// the first `known`.
attn_span cuda_page_ids_update(int64_t *ids, int64_t known, const attn_page *pages, int64_t count);

// Makes the ids of a forward pass resident, unless its pages are not a cache's or are too many. If
// the batch then fails, cuda_resident_forget must follow.
bool cuda_page_ids_keep(cuda_page_ids *ids, cuda_resident *resident, cuda_stream *stream,
                        const attn_batch *batch, fault *why);
// Lists ids that are not resident. It does not call the driver.
bool cuda_page_ids_list(cuda_page_ids *ids, const attn_batch *batch, fault *why);

void cuda_page_ids_free(cuda_page_ids *ids);
