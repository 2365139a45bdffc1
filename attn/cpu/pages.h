// Single tokens into and out of pages, as layout.h describes them.
#pragma once

#include "attn/attn.h"

// Stores `tokens` of a sequence's new ones, counted from the first new one, for one KV head.
void cpu_append_tokens(const attn_batch *batch, const attn_sequence *sequence, int64_t kv_head,
                       attn_span tokens);

// An attn_key_reader.
void cpu_read_key(const attn_batch *batch, const attn_sequence *sequence, int64_t kv_head,
                  int64_t key, float *k, float *v);
