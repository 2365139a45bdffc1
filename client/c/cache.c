// The public API for caches, sequences and steps. The daemon holds these, so each function
// checks its arguments and sends one request. attention.c has attnd_step_layer.
#include <stdio.h>
#include <stdlib.h>

#include "client/c/client.h"
#include "client/c/remote/attention.h"
#include "client/c/remote/handles.h"
#include "proto/fields.h"

// ---- Caches ----

// On a shared daemon two of the choices are the default, which a daemon without mapping knows too.
static Attnd__OpenCache__Mapping wire_mapping(attnd_client *client, attnd_mapping mapping)
{
    bool is_default = (mapping == ATTND_UNMAPPED || mapping == ATTND_MAPPED_IF_PRIVATE) &&
                      !connection_may_be_private(client->daemon);
    return is_default ? ATTND__OPEN_CACHE__MAPPING__UNSTATED : (Attnd__OpenCache__Mapping)mapping;
}

attnd_code attnd_cache_open(attnd_client *client, const attnd_cache_config *config, attnd_id *cache,
                            attnd_call **async)
{
    fault why;
    uuid_text gpu;
    attnd_cache_config copy = ATTND_CACHE_CONFIG_INIT;
    if (!copy_grown_struct(&copy, config, offsetof(attnd_cache_config, mapping), sizeof copy,
                           "attnd_cache_config.size", &why) ||
        !check_struct_size(copy.layer_size, sizeof(attnd_layer), "attnd_cache_config.layer_size",
                           &why) ||
        !check_array(copy.layers, copy.layer_count, "layers", &why) ||
        !((copy.device >= -1 && copy.device < MAX_GPUS) ||
          INVALID(&why, "device is %ld; it must be a GPU's ordinal, or -1", copy.device)) ||
        !connection_gpu_uuid(client->daemon, (int)copy.device, &gpu, &why))
        return client_fail(&why, async);
    size_t count = copy.layer_count;
    Attnd__LayerShape **layers =
        allocate_repeated((int64_t)count, sizeof **layers, "a request", &why);
    if (!layers)
        return client_fail(&why, async);
    for (size_t i = 0; i < count; i++) {
        const attnd_layer *from = &copy.layers[i];
        *layers[i] = (Attnd__LayerShape){PROTOBUF_C_MESSAGE_INIT(&attnd__layer_shape__descriptor),
                                         .kv_heads = from->kv_heads,
                                         .head_dim = from->head_dim,
                                         .v_head_dim = from->v_head_dim,
                                         .window = from->window,
                                         .latent = from->latent};
    }
    Attnd__Request *request = REQUEST(
        open_cache, OPEN_CACHE, .name = (char *)copy.name, .fingerprint = (char *)copy.fingerprint,
        .dtype = (Attnd__Dtype)copy.dtype, .page_size = copy.page_size,
        .max_tokens = copy.max_tokens, .rollback = copy.rollback,
        .format = (Attnd__OpenCache__Format)copy.format, .k_scale = copy.k_scale,
        .v_scale = copy.v_scale, .gpu = gpu.text, .mapping = wire_mapping(client, copy.mapping),
        .model = (char *)copy.model, .n_layers = count, .layers = layers);
    attnd_code code =
        client_request(client, request, (call_spec){REPLY(CACHE), .result = cache}, async);
    free(layers);
    return code;
}

bool attnd_cache_is_mapped(attnd_client *client, attnd_id cache)
{
    return connection_cache_is_mapped(client->daemon, cache);
}

int attnd_cache_device(attnd_client *client, attnd_id cache)
{
    uuid_text gpu = connection_cache_gpu(client->daemon, cache);
    return gpu.text[0] ? gpu_find_in_use(gpu.text) : -1;
}

static bool read_cache_stats(const call_spec *spec, Attnd__Reply **reply, fault *why)
{
    (void)why;
    const Attnd__CacheStats *wire = (*reply)->cache;
    attnd_cache_stats *to = spec->result;
    attnd_cache_stats all = {.size = to->size,
                             .sequences = wire->sequences,
                             .tokens = wire->tokens,
                             .pages_used = wire->pages_used,
                             .pages_evictable = wire->pages_evictable,
                             .pages_free = wire->pages_free,
                             .pages_limit = wire->pages_limit,
                             .bytes_used = wire->bytes_used,
                             .sequences_offloaded = wire->sequences_offloaded,
                             .prefix_tokens = wire->prefix_tokens,
                             .pages_spilled = wire->pages_spilled};
    memcpy(to, &all, all.size < sizeof all ? all.size : sizeof all);
    return true;
}

attnd_code attnd_cache_get_stats(attnd_client *client, attnd_id cache, attnd_cache_stats *stats,
                                 attnd_call **async)
{
    fault why;
    if (stats->size != offsetof(attnd_cache_stats, pages_spilled) && // as released
        !check_struct_size(stats->size, sizeof *stats, "attnd_cache_stats.size", &why))
        return client_fail(&why, async);
    return client_request(client, REQUEST(get_cache_stats, GET_CACHE_STATS, .cache = cache),
                          (call_spec){REPLY(CACHE), read_cache_stats, .result = stats}, async);
}

attnd_code attnd_cache_drop(attnd_client *client, attnd_id cache, attnd_call **async)
{
    return client_request(client, REQUEST(drop_cache, DROP_CACHE, .cache = cache),
                          (call_spec){.target = cache}, async);
}

attnd_code attnd_cache_forget(attnd_client *client, attnd_id cache, const char *salt,
                              attnd_call **async)
{
    Attnd__Request *request =
        REQUEST(forget_prefixes, FORGET_PREFIXES, .cache = cache, .salt = (char *)salt);
    return client_request(client, request, (call_spec){0}, async);
}

attnd_code attnd_cache_save(attnd_client *client, attnd_id cache, attnd_call **async)
{
    Attnd__Request *request =
        REQUEST(save_sequences, SAVE_SEQUENCES, .which_case = ATTND__SAVE_SEQUENCES__WHICH_CACHE,
                .cache = cache);
    return client_request(client, request, (call_spec){0}, async);
}

// ---- Sequences ----

static bool read_length(const call_spec *spec, Attnd__Reply **reply, fault *why)
{
    (void)why;
    *(int64_t *)spec->result = (*reply)->sequence->length;
    return true;
}

static attnd_sequence_info decode_sequence_info(const Attnd__SequenceInfo *wire)
{
    attnd_sequence_info info = {.size = sizeof info,
                                .length = wire->length,
                                .commits = wire->commits,
                                .known_tokens = wire->known_tokens,
                                .pages = wire->pages,
                                .lease_left = (double)wire->lease_left_ms / 1e3,
                                .offloaded = wire->offloaded,
                                .attached = wire->attached};
    snprintf(info.name, sizeof info.name, "%s", wire->name);
    return info;
}

static bool read_info(const call_spec *spec, Attnd__Reply **reply, fault *why)
{
    (void)why;
    *(attnd_sequence_info *)spec->result = decode_sequence_info((*reply)->sequence);
    return true;
}

static bool read_tokens(const call_spec *spec, Attnd__Reply **reply, fault *why)
{
    (void)why;
    // The reply was unpacked with malloc, so its array can be handed over as it is.
    Attnd__SequenceInfo *wire = (*reply)->sequence;
    *(int64_t **)spec->result = wire->tokens;
    *spec->result_count = wire->n_tokens;
    wire->tokens = NULL;
    wire->n_tokens = 0;
    return true;
}

// One allocation holds the pointers, a NULL, and the entries. The pointers let a later
// release make attnd_sequence_info larger.
static bool read_list(const call_spec *spec, Attnd__Reply **reply, fault *why)
{
    const Attnd__SequenceList *wire = (*reply)->sequences;
    size_t count = wire->n_sequences;
    attnd_sequence_info **pointers =
        allocate_repeated((int64_t)count + 1, sizeof **pointers, "the list of sequences", why);
    if (!pointers)
        return false;
    for (size_t i = 0; i < count; i++)
        *pointers[i] = decode_sequence_info(wire->sequences[i]);
    pointers[count] = NULL;
    *(attnd_sequence_info ***)spec->result = pointers;
    return true;
}

// For a request that attaches a sequence to the connection. `length` may be NULL.
static call_spec attach_spec(attnd_id sequence, int64_t *length, call_undo undo)
{
    if (!length)
        return (call_spec){.undo = undo, .target = sequence};
    return (call_spec){REPLY(SEQUENCE), read_length, length, .undo = undo, .target = sequence};
}

static bool copy_sequence_options(attnd_sequence_options *to, const attnd_sequence_options *from,
                                  fault *why)
{
    *to = (attnd_sequence_options)ATTND_SEQUENCE_OPTIONS_INIT;
    return copy_struct(to, from, sizeof *to, "attnd_sequence_options.size", why) &&
           check_array(to->tokens, to->token_count, "tokens", why) &&
           check_seconds(to->lease, "lease", why) &&
           // On the wire, "" means no name, and the sequence would end with its client.
           (!to->name || *to->name || INVALID(why, "name is empty; it must have 1 to 128 bytes"));
}

attnd_code attnd_sequence_open(attnd_client *client, attnd_id cache,
                               const attnd_sequence_options *options, attnd_id *sequence,
                               int64_t *length, attnd_call **async)
{
    *sequence = handles_new_id();
    fault why;
    attnd_sequence_options copy;
    if (!copy_sequence_options(&copy, options, &why))
        return client_fail(&why, async);
    Attnd__Request *request = REQUEST(
        open_sequence, OPEN_SEQUENCE, .sequence = *sequence, .cache = cache,
        .n_tokens = copy.token_count, .tokens = (int64_t *)copy.tokens, .salt = (char *)copy.salt,
        .name = (char *)copy.name, .lease_ms = wire_duration(copy.lease, 1e3));
    return client_request(client, request, attach_spec(*sequence, length, UNDO_CLOSE_SEQUENCE),
                          async);
}

attnd_code attnd_sequence_fork(attnd_client *client, attnd_id source,
                               const attnd_sequence_options *options, attnd_id *sequence,
                               int64_t *length, attnd_call **async)
{
    *sequence = handles_new_id();
    fault why;
    attnd_sequence_options copy;
    if (!copy_sequence_options(&copy, options, &why) ||
        !((copy.token_count == 0 && !copy.salt) ||
          INVALID(&why, "a fork has its source's tokens and salt, so its options must give none")))
        return client_fail(&why, async);
    Attnd__Request *request =
        REQUEST(fork_sequence, FORK_SEQUENCE, .sequence = *sequence, .source = source,
                .name = (char *)copy.name, .lease_ms = wire_duration(copy.lease, 1e3));
    return client_request(client, request, attach_spec(*sequence, length, UNDO_CLOSE_SEQUENCE),
                          async);
}

attnd_code attnd_sequence_length(attnd_client *client, attnd_id sequence, int64_t *length,
                                 attnd_call **async)
{
    return client_request(client, REQUEST(get_sequence, GET_SEQUENCE, .sequence = sequence),
                          (call_spec){REPLY(SEQUENCE), read_length, .result = length}, async);
}

attnd_code attnd_sequence_get_info(attnd_client *client, attnd_id sequence,
                                   attnd_sequence_info *info, attnd_call **async)
{
    fault why;
    if (!check_struct_size(info->size, sizeof *info, "attnd_sequence_info.size", &why))
        return client_fail(&why, async);
    return client_request(client, REQUEST(get_sequence, GET_SEQUENCE, .sequence = sequence),
                          (call_spec){REPLY(SEQUENCE), read_info, .result = info}, async);
}

attnd_code attnd_sequence_get_tokens(attnd_client *client, attnd_id sequence, int64_t **tokens,
                                     size_t *count, attnd_call **async)
{
    *tokens = NULL;
    *count = 0;
    Attnd__Request *request =
        REQUEST(get_sequence, GET_SEQUENCE, .sequence = sequence, .with_tokens = true);
    return client_request(
        client, request,
        (call_spec){REPLY(SEQUENCE), read_tokens, .result = tokens, .result_count = count}, async);
}

attnd_code attnd_sequence_extend(attnd_client *client, attnd_id sequence, int64_t start,
                                 const int64_t *tokens, size_t count, attnd_call **async)
{
    fault why;
    if (!check_array(tokens, count, "tokens", &why))
        return client_fail(&why, async);
    Attnd__Request *request =
        REQUEST(extend_sequence, EXTEND_SEQUENCE, .sequence = sequence, .n_tokens = count,
                .tokens = (int64_t *)tokens, .start = start);
    if (start == ATTND_AFTER_KNOWN_IDS)
        return client_request(client, request, (call_spec){.undo = UNDO_EXTEND, .target = sequence},
                              async);
    request->extend_sequence->position_case = ATTND__EXTEND_SEQUENCE__POSITION_START;
    return client_request(client, request, (call_spec){0}, async);
}

attnd_code attnd_sequence_truncate(attnd_client *client, attnd_id sequence, int64_t length,
                                   bool keep_ids, attnd_call **async)
{
    Attnd__Request *request = REQUEST(truncate_sequence, TRUNCATE_SEQUENCE, .sequence = sequence,
                                      .length = length, .keep_ids = keep_ids);
    return client_request(client, request, (call_spec){0}, async);
}

attnd_code attnd_sequence_reorder(attnd_client *client, const attnd_id *sequences,
                                  const int64_t *sources, size_t count, attnd_call **async)
{
    fault why;
    if (!check_array(sequences, count, "sequences", &why) ||
        !check_array(sources, count, "sources", &why))
        return client_fail(&why, async);
    Attnd__Request *request =
        REQUEST(reorder_sequences, REORDER_SEQUENCES, .n_sequences = count, .n_sources = count,
                .sequences = (uint64_t *)sequences, .sources = (int64_t *)sources);
    return client_request(client, request, (call_spec){0}, async);
}

attnd_code attnd_sequence_reserve(attnd_client *client, attnd_id sequence, int64_t tokens,
                                  attnd_call **async)
{
    Attnd__Request *request =
        REQUEST(reserve_sequence, RESERVE_SEQUENCE, .sequence = sequence, .tokens = tokens);
    return client_request(client, request, (call_spec){0}, async);
}

attnd_code attnd_sequence_offload(attnd_client *client, attnd_id sequence, attnd_call **async)
{
    return client_request(client, REQUEST(offload_sequence, OFFLOAD_SEQUENCE, .sequence = sequence),
                          (call_spec){0}, async);
}

attnd_code attnd_sequence_read(attnd_client *client, attnd_id sequence, int64_t layer,
                               int64_t start, int64_t stop, const attnd_tensor *k,
                               const attnd_tensor *v, void *stream, attnd_call **async)
{
    fault why;
    Attnd__Request *request = REQUEST(read_sequence, READ_SEQUENCE, .sequence = sequence,
                                      .layer = layer, .start = start, .stop = stop);
    return remote_read(client->daemon, request, k, v, stream, async, &why)
               ? ATTND_OK
               : client_fail(&why, async);
}

attnd_code attnd_sequence_close(attnd_client *client, attnd_id sequence, attnd_call **async)
{
    return client_request(client, REQUEST(close_sequence, CLOSE_SEQUENCE, .sequence = sequence),
                          (call_spec){.must_arrive = true}, async);
}

// ---- Named sequences ----

attnd_code attnd_sequence_detach(attnd_client *client, attnd_id sequence, attnd_call **async)
{
    return client_request(client, REQUEST(detach_sequence, DETACH_SEQUENCE, .sequence = sequence),
                          (call_spec){.must_arrive = true}, async);
}

attnd_code attnd_sequence_resume(attnd_client *client, attnd_id cache, const char *name,
                                 bool takeover, attnd_id *sequence, int64_t *length,
                                 attnd_call **async)
{
    *sequence = handles_new_id();
    Attnd__Request *request = REQUEST(resume_sequence, RESUME_SEQUENCE, .sequence = *sequence,
                                      .cache = cache, .name = (char *)name, .takeover = takeover);
    return client_request(client, request, attach_spec(*sequence, length, UNDO_DETACH_SEQUENCE),
                          async);
}

attnd_code attnd_cache_list_sequences(attnd_client *client, attnd_id cache,
                                      attnd_sequence_info ***sequences, attnd_call **async)
{
    *sequences = NULL;
    return client_request(client, REQUEST(list_sequences, LIST_SEQUENCES, .cache = cache),
                          (call_spec){REPLY(SEQUENCES), read_list, .result = sequences}, async);
}

attnd_code attnd_sequence_save(attnd_client *client, attnd_id sequence, attnd_call **async)
{
    Attnd__Request *request =
        REQUEST(save_sequences, SAVE_SEQUENCES, .which_case = ATTND__SAVE_SEQUENCES__WHICH_SEQUENCE,
                .sequence = sequence);
    return client_request(client, request, (call_spec){0}, async);
}

// ---- Steps ----

// With a parent_count of 0, the daemon would see no parents and take the tree for a chain.
static bool check_parents(const attnd_step_options *options, const int64_t *counts, size_t count,
                          fault *why)
{
    for (size_t i = 0; i < count && options->parents && options->parent_count == 0; i++)
        if (counts[i] > 0)
            return INVALID(why, "parents is given, but parent_count is 0");
    return check_array(options->parents, options->parent_count, "parents", why);
}

attnd_code attnd_step_begin(attnd_client *client, attnd_id cache, const attnd_id *sequences,
                            const int64_t *counts, size_t count, const attnd_step_options *options,
                            attnd_id *step, attnd_call **async)
{
    *step = handles_new_id();
    fault why;
    attnd_step_options copy = ATTND_STEP_OPTIONS_INIT;
    if (!copy_grown_struct(&copy, options, offsetof(attnd_step_options, tokens), sizeof copy,
                           "attnd_step_options.size", &why) ||
        !check_array(copy.tokens, copy.token_count, "tokens", &why) ||
        !check_seconds(copy.idle_timeout, "idle_timeout", &why) ||
        !check_array(sequences, count, "sequences", &why) ||
        !check_array(counts, count, "counts", &why) || !check_parents(&copy, counts, count, &why))
        return client_fail(&why, async);
    Attnd__Request *request = REQUEST(
        begin_step, BEGIN_STEP, .step = *step,
        .idle_timeout_us = wire_duration(copy.idle_timeout, 1e6), .n_parents = copy.parent_count,
        .parents = (int64_t *)copy.parents, .n_tokens = copy.token_count,
        .tokens = (int64_t *)copy.tokens, .cache = cache, .n_sequences = count, .n_counts = count,
        .sequences = (uint64_t *)sequences, .counts = (int64_t *)counts);
    return client_request(client, request, (call_spec){.undo = UNDO_ABORT_STEP, .target = *step},
                          async);
}

attnd_code attnd_step_commit(attnd_client *client, attnd_id step, attnd_call **async)
{
    return client_request(client, REQUEST(commit_step, COMMIT_STEP, .step = step),
                          (call_spec){.target = step}, async);
}

attnd_code attnd_step_commit_paths(attnd_client *client, attnd_id step, const attnd_paths *keep,
                                   attnd_call **async)
{
    fault why;
    if (!(keep || INVALID(&why, "keep is NULL")) ||
        !check_struct_size(keep->size, sizeof *keep, "attnd_paths.size", &why) ||
        // On the wire, no counts would mean keeping everything.
        !(keep->sequences > 0 ||
          INVALID(&why, "attnd_paths.sequences is 0; it must be the step's number of sequences")) ||
        !check_array(keep->counts, keep->sequences, "attnd_paths.counts", &why) ||
        !check_array(keep->tokens, keep->token_count, "attnd_paths.tokens", &why))
        return client_fail(&why, async);
    Attnd__Request *request =
        REQUEST(commit_step, COMMIT_STEP, .step = step, .n_keep_counts = keep->sequences,
                .keep_counts = (int64_t *)keep->counts, .n_keep = keep->token_count,
                .keep = (int64_t *)keep->tokens);
    return client_request(client, request, (call_spec){.target = step}, async);
}

attnd_code attnd_step_abort(attnd_client *client, attnd_id step, attnd_call **async)
{
    if (connection_defer_abort(client->daemon, step))
        return client_done(true, NULL, async);
    return client_request(client, REQUEST(abort_step, ABORT_STEP, .step = step),
                          (call_spec){.must_arrive = true}, async);
}
