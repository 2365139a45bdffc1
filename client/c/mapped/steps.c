#include "client/c/mapped/steps.h"

#include <stdlib.h>
#include <unistd.h>

#include "attn/cache/draft_tree.h"
#include "attn/cuda/local_resident.h"
#include "base/clock.h"

#define MAX_IDLE_RESIDENTS 4

typedef struct mapping {
    list link;
    uint64_t id;        // of the cache; 0 once no new step may use it
    int64_t references; // by its steps, and by its id
    mapped_cache cache;
    id_map sequences; // of mapped_tables
    // On a GPU, a step borrows one of these, and so finds the page tables that earlier steps sent.
    struct cuda_resident *idle_residents[MAX_IDLE_RESIDENTS];
    int idle_count;
} mapping;

// ---- Mappings ----

static void release_tables(void *tables)
{
    mapped_tables_release(tables);
}

static struct cuda_resident *borrow_resident(mapping *m)
{
    if (!m->cache.gpu.local)
        return NULL;
    return m->idle_count > 0 ? m->idle_residents[--m->idle_count] : cuda_local_resident_create();
}

static void return_resident(mapping *m, struct cuda_resident *resident)
{
    if (resident && m->idle_count < MAX_IDLE_RESIDENTS)
        m->idle_residents[m->idle_count++] = resident;
    else
        cuda_local_resident_destroy(m->cache.gpu.local, resident);
}

static void destroy_idle_residents(mapping *m)
{
    while (m->idle_count > 0)
        cuda_local_resident_destroy(m->cache.gpu.local, m->idle_residents[--m->idle_count]);
}

static void release_mapping(mapping *m)
{
    if (--m->references > 0)
        return;
    list_remove(&m->link);
    id_map_destroy(&m->sequences, release_tables);
    destroy_idle_residents(m);
    mapped_cache_destroy(&m->cache);
    free(m);
}

static void retire(mapping *m)
{
    if (m->id) {
        m->id = 0;
        release_mapping(m);
    }
}

static mapping *find_mapping(mapped_set *set, uint64_t cache)
{
    LIST_EACH (link, &set->mappings)
        if (cache && CONTAINER_OF(link, mapping, link)->id == cache)
            return CONTAINER_OF(link, mapping, link);
    return NULL;
}

bool mapped_set_has(mapped_set *set, uint64_t cache)
{
    return find_mapping(set, cache) != NULL;
}

int mapped_set_add(mapped_set *set, uint64_t cache, const Attnd__OpenCache *open, local_gpu gpu)
{
    mapping *m = malloc(sizeof *m);
    if (!m)
        return -1;
    *m = (mapping){.id = cache, .references = 1, .sequences = {"sequence", &set->unlimited}};
    int daemons_end = mapped_cache_init(&m->cache, open, gpu);
    if (daemons_end >= 0)
        list_append(&set->mappings, &m->link);
    else
        free(m);
    return daemons_end;
}

void mapped_set_sweep(mapped_set *set)
{
    LIST_EACH (link, &set->mappings)
        if (mapped_cache_has_ended(&CONTAINER_OF(link, mapping, link)->cache))
            retire(CONTAINER_OF(link, mapping, link));
}

void mapped_set_trim(mapped_set *set)
{
    LIST_EACH (link, &set->mappings) {
        mapping *m = CONTAINER_OF(link, mapping, link);
        if (m->cache.gpu.local)
            mapped_cache_update(&m->cache);
        if (m->sequences.count == 0)
            destroy_idle_residents(m);
    }
}

void mapped_set_disown(mapped_set *set)
{
    LIST_EACH (link, &set->mappings)
        close(CONTAINER_OF(link, mapping, link)->cache.lifeline);
}

// ---- Sequences' tables ----

static mapped_tables *retain_tables(mapping *m, uint64_t sequence)
{
    fault ignored;
    mapped_tables *tables = id_map_get(&m->sequences, sequence);
    if (!tables && id_map_reserve(&m->sequences, sequence, &ignored) &&
        (tables = mapped_tables_create(m->cache.group_count)))
        id_map_add(&m->sequences, sequence, tables);
    if (tables)
        tables->references++;
    return tables;
}

static void forget_tables(mapped_set *set, uint64_t sequence)
{
    LIST_EACH (link, &set->mappings) {
        id_map *sequences = &CONTAINER_OF(link, mapping, link)->sequences;
        mapped_tables *tables = id_map_get(sequences, sequence);
        if (tables)
            id_map_remove(sequences, sequence);
        mapped_tables_release(tables);
    }
}

// ---- Steps ----

mapped_step *mapped_find_step(const mapped_set *set, uint64_t id)
{
    return id_map_get(&set->steps, id);
}

bool mapped_step_bind(mapped_step *step, attnd_decode_plan *plan, void *stream, fault *why)
{
    cuda_local *gpu = step->gpu.local;
    if (!cuda_fence_begin(gpu, &step->fence, stream, why))
        return false;
    bool ok = decode_plan_bind(plan, &step->view, stream, &step->plan, why);
    fault later;
    return cuda_fence_end(gpu, &step->fence, stream, ok ? why : &later) && ok;
}

bool mapped_step_finish(mapped_step *step, fault *why)
{
    bool ok = cuda_fence_wait(step->gpu.local, &step->fence, why);
    fault later;
    if (step->plan)
        ok &= decode_plan_unbind(step->plan, &step->view, ok ? why : &later);
    step->plan = NULL;
    if (!ok) // so that a second commit fails too
        memset(step->view.appended, 0, sizeof step->view.appended);
    return ok;
}

static void free_if_unused(mapped_step *step)
{
    if (step->is_listed || step->is_running)
        return;
    mapped_step_finish(step, &(fault){0});
    for (int64_t i = 0; i < step->view.count; i++)
        mapped_tables_release(step->tables[i]);
    kv_view_release(&step->view);
    return_resident(step->mapping, step->resident);
    release_mapping(step->mapping);
    block_cache_release(step);
}

static void remove_step(mapped_set *set, mapped_step *step)
{
    if (!step)
        return;
    id_map_remove(&set->steps, step->id);
    step->is_listed = false;
    free_if_unused(step);
}

void mapped_step_end_layer(mapped_step *step)
{
    step->is_running = false;
    free_if_unused(step);
}

// Its arrays lie after it. The daemon has yet to check the counts and the parents.
static mapped_step *create_step(mapped_set *set, mapping *m, const Attnd__BeginStep *begin)
{
    size_t count = begin->n_sequences;
    size_t bytes = sizeof(mapped_step) + begin->n_parents * sizeof(int64_t) +
                   count * (sizeof(kv_view_entry) + sizeof(int64_t) + sizeof(void *));
    fault ignored;
    mapped_step *step = id_map_reserve(&set->steps, begin->step, &ignored)
                            ? block_cache_alloc(set->block_cache, (int64_t)bytes, "", &ignored)
                            : NULL;
    if (!step)
        return NULL;
    kv_view_entry *entries = (kv_view_entry *)(step + 1);
    step->id = begin->step;
    step->cache = m->id;
    step->mapping = m;
    step->gpu = m->cache.gpu;
    step->resident = borrow_resident(m);
    step->is_listed = true;
    step->view = (kv_step_view){.layers = m->cache.layers,
                                .layer_count = m->cache.layer_count,
                                .page_size = m->cache.page_size,
                                .entries = entries,
                                .count = (int64_t)count,
                                .has_parents = begin->n_parents > 0};
    step->tables = (mapped_tables **)(entries + count);
    step->versions = (int64_t *)(step->tables + count);
    if (step->view.has_parents)
        memcpy(step->versions + count, begin->parents, begin->n_parents * sizeof(int64_t));
    for (size_t i = 0; i < count; i++)
        entries[i].tokens = begin->counts[i];
    m->references++;
    id_map_add(&set->steps, step->id, step);
    return step;
}

static mapped_step *begin_step(mapped_set *set, Attnd__BeginStep *begin)
{
    mapping *m = find_mapping(set, begin->cache);
    mapped_step *step =
        m && begin->n_sequences <= ATTN_MAX_SEQUENCES ? create_step(set, m, begin) : NULL;
    if (!step)
        return NULL;
    for (size_t i = 0; i < begin->n_sequences; i++) {
        if (!(step->tables[i] = retain_tables(m, begin->sequences[i]))) {
            remove_step(set, step);
            return NULL;
        }
        step->versions[i] = step->tables[i]->version;
    }
    begin->known_tables = step->versions;
    begin->n_known_tables = begin->n_sequences;
    step->touched_ns = clock_now_ns();
    return step;
}

// The daemon has let a sequence into a new step, so its earlier one has ended or timed out. Only a
// layer that is running can still need the tables as they are.
static bool take_tables(mapped_set *set, mapped_tables *tables, uint64_t step)
{
    mapped_step *earlier = mapped_find_step(set, tables->step);
    if (tables->step == step || (earlier && earlier->is_running))
        return false;
    remove_step(set, earlier);
    tables->step = step;
    return true;
}

static bool read_tables(mapped_set *set, mapped_step *step, const Attnd__StepTables *wire)
{
    kv_step_view *view = &step->view;
    mapped_cache *cache = &step->mapping->cache;
    if (wire->n_lengths != (size_t)view->count || wire->n_unchanged != wire->n_firsts ||
        wire->n_firsts != (size_t)(view->count * cache->group_count))
        return false;
    const int64_t *parents = step->versions + view->count;
    size_t next_page = 0;
    for (int64_t i = 0; i < view->count; i++) {
        kv_view_entry *entry = &view->entries[i];
        if (!take_tables(set, step->tables[i], step->id) ||
            !mapped_tables_update(step->tables[i], cache, wire, i, entry->tokens, &next_page))
            return false;
        entry->length = wire->lengths[i];
        entry->tables = step->tables[i]->views;
        if (view->has_parents && !draft_tree_is_chain(parents + view->tokens, entry->tokens))
            entry->parents = parents + view->tokens;
        view->branches |= entry->parents != NULL;
        view->tokens += entry->tokens;
    }
    step->touch_interval_ns = (int64_t)(wire->idle_timeout_us * NS_PER_US / 4);
    return true;
}

static mapped_step *commit_step(mapped_set *set, Attnd__CommitStep *commit)
{
    mapped_step *step = mapped_find_step(set, commit->step);
    if (!step)
        return NULL;
    commit->optional_appended_case = ATTND__COMMIT_STEP__OPTIONAL_APPENDED_APPENDED;
    commit->appended = 0;
    while (commit->appended < step->view.layer_count && step->view.appended[commit->appended])
        commit->appended++;
    return step;
}

void mapped_on_request(mapped_set *set, Attnd__Request *request, int64_t deadline_ns)
{
    mapped_step *awaits = NULL;
    if (request->body_case == ATTND__REQUEST__BODY_BEGIN_STEP)
        awaits = begin_step(set, request->begin_step);
    else if (request->body_case == ATTND__REQUEST__BODY_COMMIT_STEP)
        awaits = commit_step(set, request->commit_step);
    else if (request->body_case == ATTND__REQUEST__BODY_ABORT_STEP)
        remove_step(set, mapped_find_step(set, request->abort_step->step));
    else if (request->body_case == ATTND__REQUEST__BODY_CLOSE_SEQUENCE)
        forget_tables(set, request->close_sequence->sequence);
    else if (request->body_case == ATTND__REQUEST__BODY_DETACH_SEQUENCE)
        forget_tables(set, request->detach_sequence->sequence);
    if (awaits) {
        awaits->awaited++;
        awaits->deadline_ns = deadline_ns;
    }
}

void mapped_on_reply(mapped_set *set, uint64_t id, Attnd__Request__BodyCase kind,
                     const Attnd__Reply *reply)
{
    mapped_step *step = mapped_find_step(set, id);
    if (!step)
        return;
    bool stays;
    if (kind == ATTND__REQUEST__BODY_BEGIN_STEP) {
        stays = reply && reply->body_case == ATTND__REPLY__BODY_TABLES &&
                read_tables(set, step, reply->tables);
    } else {
        stays = !reply || reply->body_case == ATTND__REPLY__BODY_ERROR;
        // Some refusals abort the step, so the next layer must ask.
        step->touched_ns = clock_now_ns() - step->touch_interval_ns;
    }
    step->awaited--;
    if (!stays)
        remove_step(set, step);
}

// ---- The set ----

void mapped_set_init(mapped_set *set, block_cache *blocks)
{
    *set =
        (mapped_set){blocks, .steps = {"step", &set->unlimited}, .unlimited = {.limit = INT64_MAX}};
    list_init(&set->mappings);
}

void mapped_set_clear(mapped_set *set)
{
    for (const id_entry *last; (last = id_map_last(&set->steps));)
        remove_step(set, last->object);
    id_map_destroy(&set->steps, NULL);
    set->steps = (id_map){"step", &set->unlimited};
    LIST_EACH (link, &set->mappings)
        retire(CONTAINER_OF(link, mapping, link));
}
