// The NaN report: where a result is NaN or infinite, and which input or overflow caused it.
//
// Kernels only raise a flag as they store. The search (nan_diagnosis.h) runs after that, and takes
// time in proportion to the tensors, not to the attention.
#pragma once

#include "attn/cancel.h"
#include "attn/nan_findings.h"

typedef struct {
    const char *tensor; // "out", "dq", "dk", "dv", "dbias" or "dsinks"; NULL if all are finite
    int64_t sequence, head, row; // a KV head and a key, for dk and dv
    bool overflow;
    // An input that was already not finite or, with `overflow`, what overflowed: "q.k", "score",
    // "P.V", "dout.v", or the tensor itself.
    const char *culprit;
    char message[400];
    bool late; // it is about an earlier call
} attn_nan_report;

// Reads a key and its value from wherever they are kept, into k [head_dim] and v [v_head_dim].
typedef void attn_key_reader(const attn_batch *batch, const attn_sequence *sequence,
                             int64_t kv_head, int64_t key, float *k, float *v);

// The reader for keys in the caller's memory, paged or not.
attn_key_reader attn_read_key;

// Searches on this thread. Returns false if it was cancelled, and the report is then undefined.
bool attn_diagnose_nan(const attn_batch *batch, bool backward, attn_key_reader *read,
                       const attn_cancel_token *cancel, attn_nan_report *report);

// The message begins with `prefix`.
void attn_describe_nan(const attn_nan_findings *found, const char *prefix, attn_nan_report *report);
