// What the search for a NaN's cause finds, as numbers, so that a GPU can write them. nan_report.h
// puts them into words.
#pragma once

#include "attn/attn.h"

typedef enum {
    ATTN_NAN_UNKNOWN, // the search has not come that far
    ATTN_NAN_INPUT,   // an input was already not finite
    // What overflowed.
    ATTN_NAN_Q_K,
    ATTN_NAN_SCORE,
    ATTN_NAN_DOUT_V,
    ATTN_NAN_P_V,
    ATTN_NAN_RESULT
} attn_nan_cause;

typedef struct {
    int64_t sequence, head, row; // a KV head and a key, in a tensor of keys or values
} attn_nan_place;

typedef struct {
    attn_role tensor; // the result that is not finite; ATTN_ROLES for a gradient not yet located
    attn_dtype dtype;
    attn_nan_place place; // -1 for what is not known

    attn_nan_cause cause;
    attn_role input; // of ATTN_NAN_INPUT
    attn_nan_place cause_place;
    int64_t key;  // of an overflow in one score
    double value; // the input's, or the one that overflowed
} attn_nan_findings;
