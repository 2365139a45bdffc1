// A step: a transaction that adds tokens to some sequences of one cache.
//
// It takes all the pages it needs at the start, or none. Each layer then appends the new keys and
// values and attends to them. They lie past the sequences' committed lengths, where no one else
// looks, so a commit only moves the lengths and an abort only returns the pages.
#pragma once

#include "attn/batch.h"
#include "attn/cache/sequence.h"

typedef struct kv_step kv_step;

typedef struct {
    kv_sequence *sequence;
    int64_t tokens;
} kv_step_entry;

kv_step *kv_step_begin(kv_cache *cache, const kv_step_entry *entries, int64_t count, fault *why);

// The batch for one layer. The call's tensors are packed in the order of the entries. It has k and
// v to append, or q and out to attend, or all four. The batch is valid until the step ends.
// Free it with attn_batch_free, also after a failure.
bool kv_step_batch(const kv_step *step, int64_t layer, const attn_call *call, attn_batch *batch,
                   fault *why);

// Which layers hold the step's keys. Only whoever runs its batches knows, so these two are theirs,
// on any thread. A layer must pass the check before it is attended to: its slots would otherwise
// hold whatever the pages' last owner left there.
void kv_step_set_appended(kv_step *step, int64_t layer, bool appended);
bool kv_step_check_appended(const kv_step *step, int64_t layer, fault *why);

// Either ends the step and frees it, and none of its batches may still be running. A commit is
// refused, leaving the step open, until every layer has been appended.
bool kv_step_commit(kv_step *step, fault *why);
void kv_step_abort(kv_step *step);
