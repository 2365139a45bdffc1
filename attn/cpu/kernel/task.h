// A task: some rows of one sequence that share a KV head, in one worker's scratch.
#pragma once

#include "attn/cpu/kernel/pack.h"

typedef struct {
    cpu_pass *pass;
    const attn_batch *batch;
    const attn_sequence *sequence;
    const cpu_scratch *scratch;
    int64_t kv_head;
    int64_t rows;
    int64_t dims, v_dims; // padded to 16
} task;

// Loads `rows` of the (query, head) pairs that go through `heads` for each query in turn.
static task task_begin(cpu_pass *pass, const attn_sequence *sequence, attn_span heads,
                       attn_span rows, const cpu_scratch *scratch)
{
    const attn_batch *batch = pass->batch;
    task t = {.pass = pass,
              .batch = batch,
              .sequence = sequence,
              .scratch = scratch,
              .kv_head = heads.begin / attn_group_size(batch),
              .rows = attn_span_length(rows),
              .dims = round_up(batch->kv.head_dim, PANEL),
              .v_dims = round_up(batch->kv.v_head_dim, PANEL)};

    int64_t query = rows.begin / attn_span_length(heads);
    int64_t head = heads.begin + rows.begin % attn_span_length(heads);
    for (int64_t row = 0; row < t.rows; row++) {
        scratch->rows[row] = (row_info){query, head, attn_visible_keys(batch, sequence, query)};
        prefetch_row(row_at(&sequence->q, query, head, batch->kv.head_dim));
        if (++head == heads.end) {
            head = heads.begin;
            query++;
        }
    }
    for (const row_info *row = scratch->rows; row < scratch->rows + t.rows; row++)
        widen(batch->dtype, scratch->q + (row - scratch->rows) * t.dims, PANEL,
              row_at(&sequence->q, row->query, row->head, batch->kv.head_dim));
    return t;
}

static inline const attn_work *work_of(const cpu_pass *pass, int64_t ticket)
{
    return &pass->plan->items[ticket / pass->batch->kv.heads];
}

static task task_begin_planned(cpu_pass *pass, int64_t ticket, const cpu_scratch *scratch)
{
    const attn_work *work = work_of(pass, ticket);
    int64_t group = attn_group_size(pass->batch);
    int64_t first_head = ticket % pass->batch->kv.heads * group;
    return task_begin(pass, work->sequence, (attn_span){first_head, first_head + group}, work->rows,
                      scratch);
}

// The task's part of a tensor that is shaped like q, with `dims` in a row.
static void prefetch_rows(const task *t, const attn_rows *rows, int64_t dims)
{
    for (int64_t i = 0; i < t->rows && rows->data; i++)
        prefetch_row(row_at(rows, t->scratch->rows[i].query, t->scratch->rows[i].head, dims));
}

// One of the plan's counters, for the task's KV head.
static inline atomic_long *counter_of(const task *t, int64_t counter)
{
    return &t->pass->counters[t->kv_head * t->pass->plan->counters + counter];
}

// Every result goes out through here, so that none that is not finite goes unexplained.
static inline void store_result(cpu_pass *pass, attn_dtype dtype, row_view row, const float *from)
{
    if (!narrow(dtype, row, from))
        atomic_store_explicit(&pass->not_finite, true, memory_order_relaxed);
}

static inline attn_span block_at(int64_t origin)
{
    return (attn_span){origin, origin + BLOCK_KEYS};
}
