// Building a batch: validates a call and turns it into a batch, or says which rule it breaks.
// The caller frees the batch with attn_batch_free, also after a failure.
#pragma once

#include "attn/validate.h"

// An array of integers that the request owns, such as cu_seqlens.
typedef struct {
    const int64_t *at;
    int64_t count;
} attn_offsets;

// A batch over the call's k and v. With offsets it is packed (varlen): they say where each sequence
// starts, and where the last one ends. Without offsets it is dense.
bool attn_batch_from_call(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                          attn_offsets cu_k, fault *why);

// For a packed call of this many sequences, whose offsets only a GPU can read. The batch has one
// sequence, which is the whole of each tensor, with sequence 0's mask, bias and slopes.
bool attn_batch_from_whole(attn_batch *batch, const attn_call *call, int64_t sequences, fault *why);

// Pages that the caller manages: k and v are [pages, page size, kv_heads, dim]. The slots of the
// pages in row i of the table, laid end to end, hold sequence i's keys from begins[i] to ends[i].
typedef struct {
    attn_offsets table; // [sequences, width]
    attn_offsets begins, ends;
} attn_key_pages;

// A forward batch over such pages. q is packed if there are offsets, else dense.
bool attn_batch_from_pages(attn_batch *batch, const attn_call *call, attn_offsets cu_q,
                           const attn_key_pages *pages, fault *why);

// A forward batch over such pages, for a table of `width` that only a GPU can read. Every sequence
// has all its slots, and no page ids. If q is packed, with `offsets`, it is whole as above.
bool attn_batch_from_full_pages(attn_batch *batch, const attn_call *call, int64_t offsets,
                                int64_t width, fault *why);

// ---- The pieces of those, which cache/step_view.h uses too ----

// Allocates the sequences, and records which of the call's tensors are in device memory.
bool attn_batch_begin(attn_batch *batch, const attn_call *call, int64_t sequences, fault *why);

// A sequence's queries or keys. `first` is a dense tensor's batch entry, or a packed one's token.
typedef struct {
    int64_t first, length;
} attn_extent;

// Adds the next sequence, pointed at its rows of the call's tensors.
attn_sequence *attn_batch_add(attn_batch *batch, const attn_call *call, attn_extent queries,
                              attn_extent keys);

// Checks and binds the mask, bias, slopes and sinks, once the sequences are there. The first
// `count` sequences are the caller's; the rest are padding.
bool attn_batch_finish(attn_batch *batch, const attn_call *call, int64_t count, fault *why);
