// The CPU back end's table: plans a batch, finds it workspace, and sets the team on it.
#include <math.h>
#include <stdlib.h>

#include "attn/cpu/append.h"
#include "attn/cpu/cpu.h"
#include "attn/cpu/kernel.h"
#include "attn/cpu/team.h"
#include "base/mapping.h"

// A tile's queries and states are to stay in L2 beside one block of keys.
#define TILE_BYTES (448 * KIB)
#define MAX_TILE_ROWS (16 * STRIP_ROWS)
#define SPLIT_WORKSPACE_BYTES (64 * MIB)
// Waking a helper takes some 20 microseconds. These are worth about twice that.
#define MIN_MULTIPLIES_PER_WORKER 2e6
#define MIN_APPEND_ELEMENTS_PER_WORKER 65536

typedef struct {
    attn_backend table;
    const cpu_kernels *kernels;
    cpu_team *team;
    // Kept between batches, so that a steady stream of them allocates nothing.
    attn_plan plan;
    char *workspace;
    int64_t workspace_bytes;
    cpu_scratch scratch[]; // [threads]
} cpu_backend;

static bool supports(const attn_backend *backend, const attn_batch *batch, fault *why)
{
    (void)backend, (void)batch, (void)why;
    return true; // whatever passes the gate
}

static int64_t layer_bytes(const attn_backend *backend, const attn_kv_shape *kv, int64_t page_size)
{
    (void)backend;
    return round_up(kv->heads * page_size * page_slot_bytes(kv, page_size), CACHE_LINE);
}

static int place(const attn_backend *backend, int64_t page)
{
    (void)backend, (void)page;
    return 0;
}

static void *allocate_pages(attn_backend *backend, int placement, int64_t bytes)
{
    (void)backend, (void)placement;
    return mapping_create(bytes);
}

static void release_pages(attn_backend *backend, int placement, void *memory, int64_t bytes)
{
    (void)backend, (void)placement;
    mapping_destroy(memory, bytes);
}

// How many workers are worth waking for this many shares of work.
static int width_for(const cpu_backend *cpu, double shares)
{
    return (int)fmax(1, fmin(shares, cpu->table.threads));
}

typedef struct {
    const attn_batch *batch;
    atomic_long next;
} append_job;

// Tickets number the (sequence, run of tokens, KV head) triples. Runs end where blocks do, so no
// two workers write to one panel.
static void append_tickets(void *context, int worker)
{
    (void)worker;
    append_job *job = context;
    const attn_batch *batch = job->batch;
    int64_t heads = batch->kv.heads;
    int64_t ticket = atomic_fetch_add_explicit(&job->next, 1, memory_order_relaxed);
    for (int64_t i = 0, first = 0; i < batch->count; i++) {
        const attn_sequence *sequence = &batch->sequences[i];
        int64_t lead = sequence->position % BLOCK_KEYS;
        int64_t end = first + ceil_div(lead + sequence->queries, BLOCK_KEYS) * heads;
        while (ticket < end) {
            int64_t token = (ticket - first) / heads * BLOCK_KEYS - lead;
            cpu_append_tokens(batch, sequence, ticket % heads,
                              attn_span_clip((attn_span){token, token + BLOCK_KEYS},
                                             (attn_span){0, sequence->queries}));
            ticket = atomic_fetch_add_explicit(&job->next, 1, memory_order_relaxed);
        }
        first = end;
    }
}

static void append(attn_backend *backend, const attn_batch *batch)
{
    cpu_backend *cpu = (cpu_backend *)backend;
    int64_t tokens = 0;
    for (int64_t i = 0; i < batch->count; i++)
        tokens += batch->sequences[i].queries;
    int64_t elements = tokens * batch->kv.heads * (batch->kv.head_dim + batch->kv.v_head_dim);
    append_job job = {.batch = batch};
    cpu_team_run(cpu->team, width_for(cpu, (double)elements / MIN_APPEND_ELEMENTS_PER_WORKER),
                 append_tickets, &job);
}

typedef struct {
    cpu_backend *cpu;
    cpu_pass pass;
    atomic_long next;
    atomic_bool stopped;
} forward_job;

// Tickets number the (item, KV head) pairs.
static void forward_tickets(void *context, int worker)
{
    forward_job *job = context;
    const cpu_pass *pass = &job->pass;
    int64_t heads = pass->batch->kv.heads;
    for (;;) {
        int64_t ticket = atomic_fetch_add_explicit(&job->next, 1, memory_order_relaxed);
        if (ticket >= pass->plan->count * heads)
            return;
        if (!job->cpu->kernels->forward(pass, &pass->plan->items[ticket / heads], ticket % heads,
                                        &job->cpu->scratch[worker])) {
            atomic_store(&job->stopped, true);
            return;
        }
    }
}

// Hands out the workspace piece by piece. Past its end it only counts.
typedef struct {
    const cpu_backend *cpu;
    int64_t used;
} carver;

static void *carve(carver *c, int64_t count, int64_t size)
{
    int64_t start = c->used;
    c->used += round_up(count * size, CACHE_LINE);
    return start < c->cpu->workspace_bytes ? c->cpu->workspace + start : NULL;
}

// Lays the pass and each worker's scratch out in the workspace, and returns the bytes they take.
static int64_t carve_workspace(cpu_backend *cpu, cpu_pass *pass, int width)
{
    const attn_kv_shape *kv = &pass->batch->kv;
    int64_t rows = cpu->plan.tile_rows;
    int64_t q_pitch = round_up(kv->head_dim, PANEL);
    carver c = {.cpu = cpu};
    pass->parts_done = carve(&c, kv->heads * cpu->plan.split_tiles, sizeof(atomic_long));
    pass->states = carve(&c, kv->heads * cpu->plan.states * state_floats(kv), sizeof(float));
    for (int worker = 0; worker < width; worker++) {
        cpu_scratch *scratch = &cpu->scratch[worker];
        scratch->q = carve(&c, rows * q_pitch, sizeof(float));
        scratch->total = carve(&c, rows * state_floats(kv), sizeof(float));
        scratch->split = carve(&c, rows * state_floats(kv), sizeof(float));
        scratch->visible = carve(&c, rows, sizeof(attn_span));
        scratch->scores = carve(&c, STRIP_ROWS * BLOCK_KEYS, sizeof(float));
        scratch->panels = carve(&c, BLOCK_PANELS * panel_elements(kv), sizeof(float));
        scratch->rows = carve(&c, PANEL * q_pitch, sizeof(float));
    }
    return c.used;
}

static bool prepare_workspace(cpu_backend *cpu, cpu_pass *pass, int width, fault *why)
{
    int64_t bytes = carve_workspace(cpu, pass, width);
    if (bytes > cpu->workspace_bytes) {
        mapping_destroy(cpu->workspace, cpu->workspace_bytes);
        bytes = round_up(bytes, 2 * MIB);
        cpu->workspace = mapping_create(bytes);
        cpu->workspace_bytes = cpu->workspace ? bytes : 0;
        if (!cpu->workspace)
            return NO_MEMORY(why, "the kernels' workspace");
        carve_workspace(cpu, pass, width);
    }
    for (int64_t i = 0; i < pass->batch->kv.heads * cpu->plan.split_tiles; i++)
        atomic_init(&pass->parts_done[i], 0);
    return true;
}

static attn_plan_limits limits_for(const cpu_backend *cpu, const attn_kv_shape *kv)
{
    int64_t state_bytes = state_floats(kv) * (int64_t)sizeof(float);
    int64_t row_bytes = state_bytes + round_up(kv->head_dim, PANEL) * (int64_t)sizeof(float);
    int64_t rows = STRIP_ROWS;
    while (rows < MAX_TILE_ROWS && 2 * rows * row_bytes <= TILE_BYTES)
        rows *= 2;
    return (attn_plan_limits){
        .workers = cpu->table.threads,
        .max_tile_rows = rows,
        .min_tile_rows = STRIP_ROWS,
        .max_states = SPLIT_WORKSPACE_BYTES / state_bytes / kv->heads,
        .min_cost = MIN_MULTIPLIES_PER_WORKER / (double)(kv->head_dim + kv->v_head_dim),
    };
}

static bool forward(attn_backend *backend, const attn_batch *batch, const attn_stop *stop,
                    fault *why)
{
    cpu_backend *cpu = (cpu_backend *)backend;
    attn_plan_limits limits = limits_for(cpu, &batch->kv);
    if (!attn_plan_build(&cpu->plan, batch, &limits, why))
        return false;

    forward_job job = {.cpu = cpu, .pass = {.batch = batch, .plan = &cpu->plan, .stop = stop}};
    int width = width_for(
        cpu, fmin(cpu->plan.cost / limits.min_cost, (double)(cpu->plan.count * batch->kv.heads)));
    if (!prepare_workspace(cpu, &job.pass, width, why))
        return false;
    cpu_team_run(cpu->team, width, forward_tickets, &job);
    return !atomic_load(&job.stopped) || attn_stop_check(stop, why);
}

static void destroy(attn_backend *backend)
{
    cpu_backend *cpu = (cpu_backend *)backend;
    cpu_team_destroy(cpu->team);
    attn_plan_free(&cpu->plan);
    mapping_destroy(cpu->workspace, cpu->workspace_bytes);
    free(cpu);
}

attn_backend *cpu_backend_create(const char *isa, int threads, fault *why)
{
    const cpu_kernels *kernels = cpu_kernels_find(isa, why);
    int64_t bytes = (int64_t)sizeof(cpu_backend) + threads * (int64_t)sizeof(cpu_scratch);
    cpu_backend *cpu = kernels ? allocate(1, bytes, "a back end", why) : NULL;
    if (!cpu)
        return NULL;
    cpu->kernels = kernels;
    cpu->team = cpu_team_create(threads, why);
    if (!cpu->team) {
        free(cpu);
        return NULL;
    }
    cpu->table = (attn_backend){.device = "cpu",
                                .kernels = kernels->name,
                                .threads = threads,
                                .placements = 1,
                                .supports = supports,
                                .layer_bytes = layer_bytes,
                                .place = place,
                                .allocate = allocate_pages,
                                .release = release_pages,
                                .append = append,
                                .forward = forward,
                                .destroy = destroy};
    return &cpu->table;
}
