// The tiles of a sequence's score matrix, for the planners on the host and on a GPU: see plan.h.
#pragma once

#include "attn/attn.h"

typedef struct {
    attn_span rows, keys;
} attn_tile;

// Up to `size` rows from `first` on, with the keys that they see.
HOST_DEVICE attn_tile attn_row_tile(const attn_batch *batch, const attn_sequence *sequence,
                                    int64_t first, int64_t size)
{
    int64_t group = batch->heads / batch->kv.heads;
    attn_span rows = {first, min64(first + size, sequence->queries * group)};
    attn_span queries = {rows.begin / group, ceil_div(rows.end, group)};
    return (attn_tile){rows, attn_visible_key_range(batch, sequence, queries)};
}

// `keys`, which must not be empty, with the rows that may see them.
HOST_DEVICE attn_tile attn_key_tile(const attn_batch *batch, const attn_sequence *sequence,
                                    attn_span keys)
{
    int64_t group = batch->heads / batch->kv.heads;
    attn_span queries = attn_visible_query_range(batch, sequence, keys);
    return (attn_tile){{queries.begin * group, queries.end * group}, keys};
}
