// What the back end asks of the kernels, which are built once for each instruction set.
#pragma once

#include "attn/backend.h"
#include "attn/cpu/layout.h"
#include "attn/plan.h"

// The softmax is brought up to date once per block of keys. Blocks sit at multiples of this.
#define BLOCK_KEYS ((int64_t)128)
#define BLOCK_PANELS (BLOCK_KEYS / PANEL)
// Rows whose scores for one block are held together. A multiple of every TILE_ROWS.
#define STRIP_ROWS ((int64_t)48)

_Static_assert(ATTN_SPLIT_KEYS % BLOCK_KEYS == 0, "a block must lie within one split");

// A row's softmax state, in floats:
//
//   [v_head_dim, padded to 16]   the output, not yet divided by the sum
//   [16]                         the sum of the weights, lane by lane
//   [16]                         the largest score, in the first
static inline int64_t state_floats(const attn_kv_shape *kv)
{
    return round_up(kv->v_head_dim, PANEL) + 2 * PANEL;
}

// One worker's memory, for tiles of up to plan->tile_rows rows.
typedef struct {
    float *q;           // [rows, head_dim padded to 16]
    float *total;       // [rows] states, over all the keys so far
    float *split;       // [rows] states, over the current split
    attn_span *visible; // [rows]
    float *scores;      // [STRIP_ROWS, BLOCK_KEYS]
    float *panels;      // [BLOCK_PANELS] panels in fp32
    float *rows;        // [16, either dim padded to 16]: keys on their way into a panel
} cpu_scratch;

// One forward pass, shared by its workers.
typedef struct {
    const attn_batch *batch;
    const attn_plan *plan;
    const attn_stop *stop;
    float *states;           // [kv_heads, plan->states] states, of the split tiles' parts
    atomic_long *parts_done; // [kv_heads, plan->split_tiles]
} cpu_pass;

typedef struct {
    const char *name;
    // Does one item for one KV head. False if it was told to stop.
    bool (*forward)(const cpu_pass *pass, const attn_work *work, int64_t kv_head,
                    const cpu_scratch *scratch);
} cpu_kernels;

extern const cpu_kernels cpu_kernels_avx512, cpu_kernels_avx2, cpu_kernels_neon,
    cpu_kernels_portable;

// By the name of an instruction set that this CPU runs, or "auto" for the best.
const cpu_kernels *cpu_kernels_find(const char *isa, fault *why);
