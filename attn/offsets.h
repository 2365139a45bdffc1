// The rules for a packed batch's offsets (cu_seqlens), for the checks on the host and on a GPU.
#pragma once

#include "attn/attn.h"

// The sequences that follow a packed batch's own: the queries before its first offset and after its
// last, and then the keys likewise.
#define ATTN_PADDING_SEQUENCES 4

typedef enum {
    ATTN_OFFSET_OK,
    ATTN_OFFSET_NEGATIVE,
    ATTN_OFFSET_DECREASES,
    ATTN_OFFSET_PAST_ROWS
} attn_offset_fault;

// `previous` is 0 for the first offset.
HOST_DEVICE attn_offset_fault attn_check_offset(int64_t offset, int64_t previous, bool is_last,
                                                int64_t rows)
{
    return offset < 0                 ? ATTN_OFFSET_NEGATIVE
           : offset < previous        ? ATTN_OFFSET_DECREASES
           : is_last && offset > rows ? ATTN_OFFSET_PAST_ROWS
                                      : ATTN_OFFSET_OK;
}
