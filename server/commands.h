// The handlers of requests, one for each member of Request.body. session.c has their table.
//
// A handler that returns true has replied, or started a job that will. One that returns false has
// changed nothing, and the fault becomes the reply.
#pragma once

#include "attn/cache/step.h"
#include "server/decode.h"
#include "server/session.h"

typedef bool command(session *client, const request *asked, fault *why);

// commands_session.c
command command_hello, command_get_status, command_add_region, command_drop_region;

// commands_cache.c
command command_open_cache, command_get_cache_stats, command_drop_cache;
command command_open_sequence, command_get_sequence, command_truncate_sequence,
    command_close_sequence;
command command_begin_step, command_commit_step, command_abort_step;

// commands_attention.c
command command_forward, command_backward, command_run_layer, command_cancel;

bool step_has_jobs(const session *client, uint64_t id);

// Sends `reply` under the request's id, or an empty one if it is NULL. Returns true.
bool command_reply(session *client, const request *asked, Attnd__Reply *reply);

typedef struct {
    uint64_t id;
    char name[MAX_NAME_BYTES + 1], fingerprint[MAX_NAME_BYTES + 1];
    kv_cache *kv;
} named_cache;

void named_cache_describe(named_cache *cache, Attnd__CacheStats *stats);
void named_cache_destroy(named_cache *cache);
