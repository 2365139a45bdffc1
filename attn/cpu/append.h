// Storing a step's new keys and values in their pages, as layout.h describes.
#pragma once

#include "attn/attn.h"

// Stores `tokens` of a sequence's new ones, counted from the first new one, for one KV head.
void cpu_append_tokens(const attn_batch *batch, const attn_sequence *sequence, int64_t kv_head,
                       attn_span tokens);
