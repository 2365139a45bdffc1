// The handlers for caches, sequences and steps. The store does the work.
#include <stdlib.h>

#include "base/log.h"
#include "proto/frame.h"
#include "server/rpc/commands.h"
#include "server/rpc/step_tables.h"
#include "server/store/sequences.h"

// ---- Replies ----

void describe_cache(named_cache *cache, Attnd__CacheStats *stats)
{
    kv_usage usage = kv_cache_usage(cache->kv);
    attnd__cache_stats__init(stats);
    stats->id = cache->id;
    stats->name = cache->name;
    stats->model = cache->model;
    stats->tenant = (char *)cache->tenant->name;
    stats->device = (char *)cache->kv->budget->backend->device;
    stats->page_size = cache->kv->config.page_size;
    stats->sequences = cache->kv->sequences;
    stats->tokens = cache->kv->tokens;
    stats->pages_used = usage.pages_used;
    stats->sequences_offloaded = cache->kv->offloaded;
    stats->prefix_tokens = cache->prefixes.hit_tokens;
    stats->pages_evictable = usage.pages_evictable;
    stats->pages_spilled = cache->kv->prefixes.copies;
    stats->pages_free = usage.pages_free;
    stats->pages_limit = usage.pages_limit;
    stats->bytes_used = usage.bytes_used;
    stats->mapped = cache->kv->config.mapped;
    stats->gpu = (char *)cache->mapped_gpu.text;
}

static Attnd__SequenceInfo *describe_sequence(const sequence_handle *handle,
                                              Attnd__SequenceInfo *info)
{
    const kv_sequence *kv = handle->kv;
    attnd__sequence_info__init(info);
    info->length = kv->length;
    info->commits = kv->commits;
    info->known_tokens = kv->ids.count;
    info->pages = kv_sequence_pages(kv);
    info->offloaded = kv->offloaded != NULL;
    info->name = (char *)handle->name;
    info->attached = handle->holder != NULL;
    info->lease_left_ms = (uint64_t)handle_lease_left_ms(handle);
    return info;
}

// Returns false, without a reply, for the NULL of an operation that has failed.
static bool reply_with_sequence(session *client, const request *req, const sequence_handle *handle)
{
    Attnd__SequenceInfo info;
    return handle &&
           session_reply(client, req,
                         REPLY_OF(SEQUENCE, .sequence = describe_sequence(handle, &info)));
}

// The reply describes the request's sequence, or is empty if that is 0, which is never an id. The
// request fails if another client has taken the sequence over meanwhile.
static void on_task_done(void *context, const fault *failure)
{
    session *client = context;
    fault why;
    Attnd__SequenceInfo info;
    if (failure || !client->blocking.object) {
        session_unblock(client, failure, NULL);
        return;
    }
    sequence_handle *handle =
        store_find_sequence(&client->store_client, client->blocking.object, &why);
    session_unblock(client, handle ? NULL : &why,
                    handle ? REPLY_OF(SEQUENCE, .sequence = describe_sequence(handle, &info))
                           : NULL);
}

static task_callback callback_for(session *client)
{
    return (task_callback){on_task_done, client};
}

// Replies now, or through on_task_done when the operation's background task ends.
static bool reply_when_done(session *client, const request *req, task_state state,
                            uint64_t sequence, fault *why)
{
    if (state == TASK_PENDING)
        return session_block(client, req, sequence);
    if (state == TASK_DONE && sequence)
        return reply_with_sequence(client, req,
                                   store_find_sequence(&client->store_client, sequence, why));
    return state == TASK_DONE && session_reply(client, req, NULL);
}

static bool reply_with_cache(session *client, const request *req, named_cache *cache)
{
    Attnd__CacheStats stats;
    describe_cache(cache, &stats);
    return session_reply(client, req, REPLY_OF(CACHE, .cache = &stats));
}

// ---- Caches ----

static bool decode_config(const Attnd__OpenCache *open, kv_config *config,
                          kv_layer_shape layers[KV_MAX_LAYERS], fault *why)
{
    *config = (kv_config){.page_size = open->page_size,
                          .max_tokens = open->max_tokens,
                          .rollback = open->rollback,
                          .layers = layers,
                          .layer_count = (int64_t)open->n_layers,
                          .format = (attn_kv_format)open->format,
                          .k_scale = open->k_scale,
                          .v_scale = open->v_scale};
    if ((unsigned)open->format > ATTN_INT8)
        return INVALID(why, "the cache has format %d; it must be AS_GIVEN, FP8_E4M3 or INT8",
                       (int)open->format);
    if ((unsigned)open->mapping > MAPPING_IF_PRIVATE)
        return INVALID(
            why,
            "the cache has mapping %d; it must be UNSTATED, UNMAPPED, MAPPED or MAPPED_IF_PRIVATE",
            (int)open->mapping);
    // With too many layers, the store refuses the count before it reads `layers`.
    for (int64_t i = 0; i < min64(config->layer_count, KV_MAX_LAYERS); i++) {
        const Attnd__LayerShape *layer = open->layers[i];
        layers[i] = (kv_layer_shape){layer->kv_heads, layer->head_dim, layer->v_head_dim,
                                     layer->window, layer->latent};
    }
    return text_check_name(open->name, "the cache's name", 1, why) &&
           text_check_name(open->fingerprint, "the fingerprint", 0, why) &&
           text_check_name(open->model, "the model's name", 0, why) &&
           decode_dtype(open->dtype, "the cache", &config->dtype, why);
}

bool command_open_cache(session *client, const request *req, fault *why)
{
    const Attnd__OpenCache *open = req->message->open_cache;
    kv_layer_shape layers[KV_MAX_LAYERS];
    kv_config config;
    if (!decode_config(open, &config, layers, why))
        return false;
    // -1 if the client names no GPU, or one that the daemon does not serve. The client's tensors
    // then come through host memory, so any device will do.
    int device = rpc_find_gpu(client->rpc, open->gpu, &(int){0}, &(fault){0});
    named_cache *cache =
        store_open_cache(&client->store_client, open->name, open->fingerprint, config,
                         (mapping_request){(int)open->mapping, client->is_unix}, device, why);
    if (cache && *open->model)
        snprintf(cache->model, sizeof cache->model, "%s", open->model);
    return cache && reply_with_cache(client, req, cache);
}

bool command_get_cache_stats(session *client, const request *req, fault *why)
{
    named_cache *cache =
        store_find_cache(&client->store_client, req->message->get_cache_stats->cache, why);
    return cache && reply_with_cache(client, req, cache);
}

bool command_map_cache(session *client, const request *req, fault *why)
{
    const Attnd__MapCache *map = req->message->map_cache;
    named_cache *cache = store_find_cache(&client->store_client, map->cache, why);
    return cache &&
           store_map_cache(&client->store_client, cache, map->page_layout, req->descriptor, why) &&
           session_reply(client, req, NULL);
}

bool command_drop_cache(session *client, const request *req, fault *why)
{
    task_state state = store_drop_cache(&client->store_client, req->message->drop_cache->cache,
                                        callback_for(client), why);
    return reply_when_done(client, req, state, 0, why);
}

bool command_forget_prefixes(session *client, const request *req, fault *why)
{
    const Attnd__ForgetPrefixes *forget = req->message->forget_prefixes;
    named_cache *cache = store_find_cache(&client->store_client, forget->cache, why);
    return cache && store_forget_prefixes(&client->store_client, cache, forget->salt, why) &&
           session_reply(client, req, NULL);
}

// ---- Sequences ----

bool command_open_sequence(session *client, const request *req, fault *why)
{
    const Attnd__OpenSequence *open = req->message->open_sequence;
    named_cache *cache = store_find_cache(&client->store_client, open->cache, why);
    if (!cache)
        return false;
    open_request sequence = {.id = open->sequence,
                             .cache = cache,
                             .naming = {open->name, open->lease_ms},
                             .salt = open->salt,
                             .token_ids = open->tokens,
                             .count = (int64_t)open->n_tokens,
                             .deadline_ns = req->deadline_ns};
    task_state state =
        store_open_sequence(&client->store_client, &sequence, callback_for(client), why);
    return reply_when_done(client, req, state, open->sequence, why);
}

bool command_fork_sequence(session *client, const request *req, fault *why)
{
    const Attnd__ForkSequence *fork = req->message->fork_sequence;
    sequence_handle *handle =
        store_fork_sequence(&client->store_client, fork->sequence, fork->source,
                            (sequence_naming){fork->name, fork->lease_ms}, why);
    return reply_with_sequence(client, req, handle);
}

bool command_get_sequence(session *client, const request *req, fault *why)
{
    const Attnd__GetSequence *get = req->message->get_sequence;
    sequence_handle *handle = store_find_sequence(&client->store_client, get->sequence, why);
    if (!handle || !get->with_tokens)
        return reply_with_sequence(client, req, handle);

    Attnd__SequenceInfo info;
    Attnd__Reply *reply =
        REPLY_OF(SEQUENCE, .sequence = describe_sequence(handle, &info), .id = req->message->id);
    info.tokens = (int64_t *)handle->kv->ids.at;
    info.n_tokens = (size_t)handle->kv->ids.count;
    if (attnd__reply__get_packed_size(reply) > FRAME_MAX_MESSAGE_BYTES)
        return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "the sequence's %zu ids do not fit in one reply",
                    info.n_tokens);
    return session_reply(client, req, reply);
}

bool command_extend_sequence(session *client, const request *req, fault *why)
{
    const Attnd__ExtendSequence *extend = req->message->extend_sequence;
    sequence_handle *handle = store_find_sequence(&client->store_client, extend->sequence, why);
    if (!handle)
        return false;
    if (extend->position_case == ATTND__EXTEND_SEQUENCE__POSITION_UNDO) {
        if (extend->n_tokens > 0)
            return INVALID(why, "a request that takes ids back cannot give any");
        store_undo_extend(handle, extend->undo);
        return reply_with_sequence(client, req, handle);
    }
    bool has_start = extend->position_case == ATTND__EXTEND_SEQUENCE__POSITION_START;
    return store_extend_sequence(handle, req->message->id, has_start ? &extend->start : NULL,
                                 extend->tokens, (int64_t)extend->n_tokens, why) &&
           reply_with_sequence(client, req, handle);
}

bool command_truncate_sequence(session *client, const request *req, fault *why)
{
    const Attnd__TruncateSequence *truncate = req->message->truncate_sequence;
    sequence_handle *handle = store_find_sequence(&client->store_client, truncate->sequence, why);
    return handle && kv_sequence_truncate(handle->kv, truncate->length, truncate->keep_ids, why) &&
           reply_with_sequence(client, req, handle);
}

bool command_reorder_sequences(session *client, const request *req, fault *why)
{
    const Attnd__ReorderSequences *reorder = req->message->reorder_sequences;
    if (reorder->n_sources != reorder->n_sequences)
        return INVALID(why, "there are %zu sequences and %zu sources; they must be equal",
                       reorder->n_sequences, reorder->n_sources);
    return store_reorder_sequences(&client->store_client, reorder->sequences, reorder->sources,
                                   (int64_t)reorder->n_sequences, why) &&
           session_reply(client, req, NULL);
}

bool command_reserve_sequence(session *client, const request *req, fault *why)
{
    const Attnd__ReserveSequence *reserve = req->message->reserve_sequence;
    task_state state =
        store_reserve_sequence(&client->store_client, reserve->sequence, reserve->tokens,
                               req->deadline_ns, callback_for(client), why);
    return reply_when_done(client, req, state, reserve->sequence, why);
}

bool command_offload_sequence(session *client, const request *req, fault *why)
{
    uint64_t id = req->message->offload_sequence->sequence;
    task_state state = store_offload_sequence(&client->store_client, id, callback_for(client), why);
    return reply_when_done(client, req, state, id, why);
}

bool command_close_sequence(session *client, const request *req, fault *why)
{
    uint64_t id = req->message->close_sequence->sequence;
    task_state state = store_close_sequence(&client->store_client, id, callback_for(client), why);
    return reply_when_done(client, req, state, 0, why);
}

// ---- Named sequences ----

bool command_detach_sequence(session *client, const request *req, fault *why)
{
    return store_detach_sequence(&client->store_client, req->message->detach_sequence->sequence,
                                 why) &&
           session_reply(client, req, NULL);
}

bool command_resume_sequence(session *client, const request *req, fault *why)
{
    const Attnd__ResumeSequence *resume = req->message->resume_sequence;
    named_cache *cache = store_find_cache(&client->store_client, resume->cache, why);
    if (!cache)
        return false;
    sequence_handle *handle = store_resume_sequence(&client->store_client, resume->sequence, cache,
                                                    resume->name, resume->takeover, why);
    return reply_with_sequence(client, req, handle);
}

bool command_list_sequences(session *client, const request *req, fault *why)
{
    named_cache *cache =
        store_find_cache(&client->store_client, req->message->list_sequences->cache, why);
    if (!cache)
        return false;
    int64_t count = cache->named_count;
    Attnd__SequenceList named = ATTND__SEQUENCE_LIST__INIT;
    named.sequences = allocate_repeated(count, sizeof(Attnd__SequenceInfo), "a list", why);
    if (!named.sequences)
        return false;
    named.n_sequences = (size_t)count;
    for (int64_t i = 0; i < count; i++)
        describe_sequence(cache->named[i], named.sequences[i]);
    session_reply(client, req, REPLY_OF(SEQUENCES, .sequences = &named));
    free(named.sequences);
    return true;
}

bool command_save_sequences(session *client, const request *req, fault *why)
{
    const Attnd__SaveSequences *save = req->message->save_sequences;
    task_state state =
        save->which_case == ATTND__SAVE_SEQUENCES__WHICH_SEQUENCE
            ? store_save_sequence(&client->store_client, save->sequence, callback_for(client), why)
            : store_save_cache(&client->store_client, save->cache, callback_for(client), why);
    return reply_when_done(client, req, state, 0, why);
}

// ---- Steps. commands_attention.c runs their layers, unless the worker does. ----

// A step that cannot be handed over runs in the daemon, so its reply is then empty.
static Attnd__Reply *describe_step(session *client, uint64_t id, step_tables *tables)
{
    fault why;
    kv_step *step = id_map_get(&client->store_client.steps, id);
    if (step_tables_build(tables, step, &session_limits(client)[LIMIT_REQUEST_MEMORY], &why) &&
        (tables->wire.version = store_hand_over_step(&client->store_client, step, &why)))
        return &tables->reply;
    log_event(client->was_refused_tables ? LOG_DEBUG : LOG_WARNING,
              "a step on a mapped cache runs in the daemon: %s", why.message);
    client->was_refused_tables = true;
    return NULL;
}

static void on_mapped_step_begun(void *context, const fault *failure)
{
    session *client = context;
    step_tables tables = {.numbers = NULL};
    session_unblock(client, failure,
                    failure ? NULL : describe_step(client, client->blocking.object, &tables));
    step_tables_free(&tables);
}

static bool begin_mapped_step(session *client, const request *req, const step_request *step,
                              fault *why)
{
    const Attnd__BeginStep *begin = req->message->begin_step;
    if (begin->n_known_tables != begin->n_sequences)
        return INVALID(why, "the step has %zu sequences and %zu known_tables; they must be equal",
                       begin->n_sequences, begin->n_known_tables);
    store_check_known_tables(&client->store_client, begin->sequences, begin->known_tables,
                             step->count);
    task_state state = store_begin_step(&client->store_client, step,
                                        (task_callback){on_mapped_step_begun, client}, why);
    if (state != TASK_DONE)
        return state == TASK_PENDING && session_block(client, req, step->id);
    step_tables tables = {.numbers = NULL};
    session_reply(client, req, describe_step(client, step->id, &tables));
    step_tables_free(&tables);
    return true;
}

bool command_begin_step(session *client, const request *req, fault *why)
{
    const Attnd__BeginStep *begin = req->message->begin_step;
    if (begin->n_counts != begin->n_sequences)
        return INVALID(why, "the step has %zu sequences and %zu counts; they must be equal",
                       begin->n_sequences, begin->n_counts);
    step_request step = {.id = begin->step,
                         .cache_id = begin->cache,
                         .count = (int64_t)begin->n_sequences,
                         .sequence_ids = begin->sequences,
                         .new_tokens = begin->counts,
                         .parents = {begin->parents, (int64_t)begin->n_parents},
                         .token_ids = {begin->tokens, (int64_t)begin->n_tokens},
                         .idle_timeout_us = begin->idle_timeout_us,
                         .deadline_ns = req->deadline_ns};
    if (begin->n_known_tables > 0)
        return begin_mapped_step(client, req, &step, why);
    task_state state = store_begin_step(&client->store_client, &step, callback_for(client), why);
    return reply_when_done(client, req, state, 0, why);
}

bool command_touch_step(session *client, const request *req, fault *why)
{
    return store_use_step(&client->store_client, req->message->touch_step->step, why) &&
           session_reply(client, req, NULL);
}

bool command_commit_step(session *client, const request *req, fault *why)
{
    const Attnd__CommitStep *commit = req->message->commit_step;
    attn_offsets keep_counts = {commit->keep_counts, (int64_t)commit->n_keep_counts};
    attn_offsets keep = {commit->keep, (int64_t)commit->n_keep};
    task_state state = store_commit_step(&client->store_client, commit->step,
                                         commit->optional_appended_case ? &commit->appended : NULL,
                                         keep_counts, keep, callback_for(client), why);
    return reply_when_done(client, req, state, 0, why);
}

bool command_abort_step(session *client, const request *req, fault *why)
{
    return store_abort_step(&client->store_client, req->message->abort_step->step, why) &&
           session_reply(client, req, NULL);
}
