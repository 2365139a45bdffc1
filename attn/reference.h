// Attention as plain loops in fp64: the specification, and the oracle of the tests. It never
// serves.
#pragma once

#include "attn/attn.h"

typedef struct {
    double out[ATTN_MAX_HEAD_DIM]; // [v_head_dim]; zeros if the row sees no key
    double lse;                    // -inf if it sees none
    // The two magnitudes in which a kernel's error is bounded.
    double largest_score; // of |scale| * |q|.|k|
    double largest_out;   // of P|V|
} attn_reference_row;

// One query head's result for one query of an unpaged batch.
void attn_reference(const attn_batch *batch, const attn_sequence *sequence, int64_t query,
                    int64_t head, attn_reference_row *row);
