// Flash attention forward: the one kernel for packed batches, prefill and decode.
//
//   for each split of the item's keys
//       for each block of the split                  packed once, or read straight from its pages
//           for each strip of the item's rows        scores = q K; softmax; out += weights V
//       merge the split into the total
//   divide by the sum, and store
//
// This file is compiled once for each instruction set; see vec.h.
#include "attn/cpu/pack.h"
#include "attn/cpu/softmax.h"
#include "attn/cpu/tile.h"

// With so few rows, converting keys at each use costs less than converting them ahead.
#define MAX_ROWS_FROM_PAGES (2 * (int64_t)TILE_ROWS)
#define TILE_COLUMNS ((int64_t)TILE_VECS * LANES)

// One item of work for one KV head.
typedef struct {
    const attn_batch *batch;
    const attn_sequence *sequence;
    const attn_work *work;
    const cpu_scratch *scratch;
    int64_t kv_head;
    int64_t rows;
    int64_t q_pitch, dims, state_pitch; // head_dim and v_head_dim padded to 16; state_floats
} task;

// Some of a task's rows, against one block.
typedef struct {
    const key_block *block;
    int64_t rows;
    const float *q;
    float *states, *scores;
    attn_span visible[STRIP_ROWS]; // relative to the block
} strip;

// Walks a task's rows without dividing for each.
typedef struct {
    int64_t query, head;
} row_cursor;

static row_cursor first_row(const task *t)
{
    int64_t group = attn_group_size(t->batch);
    int64_t row = t->work->rows.begin;
    return (row_cursor){row / group, t->kv_head * group + row % group};
}

static inline void next_row(const task *t, int64_t group, row_cursor *at)
{
    if (++at->head == (t->kv_head + 1) * group)
        *at = (row_cursor){at->query + 1, at->head - group};
}

static void load_queries(const task *t)
{
    int64_t group = attn_group_size(t->batch);
    row_cursor at = first_row(t);
    for (int64_t row = 0; row < t->rows; row++, next_row(t, group, &at)) {
        widen(t->batch->dtype, t->scratch->q + row * t->q_pitch, PANEL,
              row_at(&t->sequence->q, at.query, at.head, t->batch->kv.head_dim));
        t->scratch->visible[row] = attn_visible_keys(t->batch, t->sequence, at.query);
    }
}

static void store_results(const task *t, float *states)
{
    const attn_sequence *sequence = t->sequence;
    int64_t group = attn_group_size(t->batch);
    row_cursor at = first_row(t);
    for (int64_t row = 0; row < t->rows; row++, next_row(t, group, &at)) {
        float *state = states + row * t->state_pitch;
        float sum = state_normalise(state, t->dims);
        narrow(t->batch->dtype, row_at(&sequence->out, at.query, at.head, t->batch->kv.v_head_dim),
               state);
        if (sequence->lse.data)
            attn_store(ATTN_F32, attn_row(&sequence->lse, at.query, at.head),
                       *state_max(state, t->dims) + logf(sum));
    }
}

// Readies `keys`, which all lie in one block.
static void load_block(const task *t, attn_span keys, key_block *block)
{
    static const panel_home pages_of[] = {
        [ATTN_F32] = IN_F32_PAGES, [ATTN_F16] = IN_F16_PAGES, [ATTN_BF16] = IN_BF16_PAGES};
    const attn_batch *batch = t->batch;
    bool in_place = page_has_panels(batch->page_size) && t->rows <= MAX_ROWS_FROM_PAGES;
    block->home = in_place ? pages_of[batch->kv.dtype] : IN_SCRATCH;
    block->values_offset = panel_values_offset(&batch->kv);

    for (int64_t key = round_down(keys.begin, PANEL); key < keys.end; key += PANEL) {
        int64_t index = key % BLOCK_KEYS / PANEL;
        if (in_place) {
            int64_t ahead = key + BLOCK_KEYS < t->work->keys.end ? key + BLOCK_KEYS : key;
            block->panels[index] = page_slot(batch, t->sequence, t->kv_head, key);
            block->upcoming[index] = page_slot(batch, t->sequence, t->kv_head, ahead);
        } else {
            float *panel = t->scratch->panels + index * panel_elements(&batch->kv);
            pack_panel(panel, batch, t->sequence, t->kv_head,
                       attn_span_clip((attn_span){key, key + PANEL}, keys), t->scratch->rows);
            block->panels[index] = block->upcoming[index] = (const char *)panel;
        }
    }
}

// The keys that any row sees of the register tile that starts at `row`.
static inline attn_span tile_keys(const strip *s, int64_t row)
{
    return (attn_span){s->visible[row].begin, s->visible[min64(row + TILE_ROWS, s->rows) - 1].end};
}

// The same, in whole vectors: the columns that get scores.
static inline attn_span tile_columns(const strip *s, int64_t row)
{
    attn_span keys = tile_keys(s, row);
    return keys.begin < keys.end
               ? (attn_span){round_down(keys.begin, LANES), round_up(keys.end, LANES)}
               : (attn_span){0};
}

// In both products the rows are the inner loop, so that a piece of the block stays in L1.
static void compute_scores(const task *t, const strip *s)
{
    tile_operands op = {.block = s->block,
                        .left_pitch = t->q_pitch,
                        .result_pitch = BLOCK_KEYS,
                        .depth = {0, t->batch->kv.head_dim},
                        .scale = t->batch->options.scale};
    for (int64_t key = 0; key < BLOCK_KEYS; key += TILE_COLUMNS) {
        for (int64_t row = 0; row < s->rows; row += TILE_ROWS) {
            attn_span columns =
                attn_span_clip(tile_columns(s, row), (attn_span){key, key + TILE_COLUMNS});
            if (columns.begin == columns.end)
                continue;
            op.left = s->q + row * t->q_pitch;
            op.result = s->scores + row * BLOCK_KEYS;
            op.column = columns.begin;
            multiply_scores(&op, min64(TILE_ROWS, s->rows - row),
                            attn_span_length(columns) / LANES);
        }
    }
}

static void compute_weights(const task *t, const strip *s)
{
    for (int64_t row = 0; row < s->rows; row++) {
        float *state = s->states + row * t->state_pitch;
        float *scores = s->scores + row * BLOCK_KEYS;
        if (attn_span_length(s->visible[row]) == BLOCK_KEYS) { // the usual case, unrolled
            state_absorb(state, t->dims, scores, (attn_span){0, BLOCK_KEYS});
            continue;
        }
        attn_span columns = tile_columns(s, round_down(row, TILE_ROWS));
        if (columns.begin < columns.end) {
            hide_scores(scores, columns, s->visible[row]);
            state_absorb(state, t->dims, scores, columns);
        }
    }
}

static void add_values(const task *t, const strip *s)
{
    int64_t dims = round_up(t->batch->kv.v_head_dim, LANES);
    tile_operands op = {.block = s->block, .result_pitch = t->state_pitch};
    for (op.column = 0; op.column < dims; op.column += TILE_COLUMNS) {
        for (int64_t row = 0; row < s->rows; row += TILE_ROWS) {
            op.left = s->scores + row * BLOCK_KEYS;
            op.result = s->states + row * t->state_pitch;
            op.depth = tile_keys(s, row);
            if (op.depth.begin < op.depth.end)
                multiply_values(&op, min64(TILE_ROWS, s->rows - row),
                                min64(TILE_COLUMNS, dims - op.column) / LANES);
        }
    }
}

static void attend_block(const task *t, attn_span keys, float *states)
{
    key_block block;
    load_block(t, keys, &block);
    int64_t origin = round_down(keys.begin, BLOCK_KEYS);

    strip s;
    s.block = &block;
    s.scores = t->scratch->scores;
    for (int64_t first = 0; first < t->rows; first += STRIP_ROWS) {
        s.rows = min64(STRIP_ROWS, t->rows - first);
        s.q = t->scratch->q + first * t->q_pitch;
        s.states = states + first * t->state_pitch;
        for (int64_t row = 0; row < s.rows; row++) {
            attn_span seen = attn_span_clip(t->scratch->visible[first + row], keys);
            s.visible[row] = (attn_span){seen.begin - origin, seen.end - origin};
        }
        compute_scores(t, &s);
        compute_weights(t, &s);
        add_values(t, &s);
    }
}

// Computes the rows' states over `keys`, which all lie in one split.
static void attend_split(const task *t, attn_span keys, float *states)
{
    for (int64_t row = 0; row < t->rows; row++)
        state_clear(states + row * t->state_pitch, t->dims);
    for (int64_t key = keys.begin; key < keys.end;) {
        int64_t end = min64(round_down(key, BLOCK_KEYS) + BLOCK_KEYS, keys.end);
        attend_block(t, (attn_span){key, end}, states);
        key = end;
    }
}

static void merge_states(const task *t, float *total, float *part)
{
    for (int64_t row = 0; row < t->rows; row++)
        state_merge(total + row * t->state_pitch, part + row * t->state_pitch, t->dims);
}

static bool attend_whole_tile(const task *t, const attn_stop *stop)
{
    attn_span keys = t->work->keys;
    attend_split(t, attn_split(keys, 0), t->scratch->total);
    for (int64_t part = 1; part < attn_split_count(keys); part++) {
        if (attn_stop_reason(stop))
            return false;
        attend_split(t, attn_split(keys, part), t->scratch->split);
        merge_states(t, t->scratch->total, t->scratch->split);
    }
    store_results(t, t->scratch->total);
    return true;
}

// Whoever finishes a tile's last part merges them all, so no worker waits for another.
static void attend_part_of_tile(const task *t, const cpu_pass *pass)
{
    const attn_work *work = t->work;
    int64_t part_floats = t->rows * t->state_pitch;
    float *parts =
        pass->states + (t->kv_head * pass->plan->states + work->first_state) * t->state_pitch;
    attend_split(t, work->keys, parts + work->part * part_floats);

    atomic_long *done = &pass->parts_done[t->kv_head * pass->plan->split_tiles + work->split_tile];
    if (atomic_fetch_add_explicit(done, 1, memory_order_acq_rel) + 1 < work->parts)
        return;
    for (int64_t part = 1; part < work->parts; part++)
        merge_states(t, parts, parts + part * part_floats);
    store_results(t, parts);
}

static bool forward(const cpu_pass *pass, const attn_work *work, int64_t kv_head,
                    const cpu_scratch *scratch)
{
    if (attn_stop_reason(pass->stop))
        return false;
    const attn_kv_shape *kv = &pass->batch->kv;
    task t = {.batch = pass->batch,
              .sequence = work->sequence,
              .work = work,
              .scratch = scratch,
              .kv_head = kv_head,
              .rows = attn_span_length(work->rows),
              .q_pitch = round_up(kv->head_dim, PANEL),
              .dims = round_up(kv->v_head_dim, PANEL),
              .state_pitch = state_floats(kv)};
    load_queries(&t);
    if (work->parts == 1)
        return attend_whole_tile(&t, pass->stop);
    attend_part_of_tile(&t, pass);
    return true;
}

const cpu_kernels ISA_KERNELS = {.name = ISA_NAME, .forward = forward};
