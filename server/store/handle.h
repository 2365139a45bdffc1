// Sequence handles: the daemon's record of each cached sequence, with its holder and its lease.
// They belong to the loop thread.
//
// A sequence without a name ends with the client that holds it. A named one is detached instead,
// and another client can resume it until its lease expires.
#pragma once

#include <limits.h>

#include "attn/cache/file.h"
#include "base/id_map.h"
#include "base/text.h"
#include "proto/uuid.h"
#include "server/store/deadline_timer.h"
#include "server/store/tenants.h"
#include "server/store/tombstones.h"

// Prefix caching's hit rate: the token ids that new sequences came with, and those found cached.
typedef struct {
    int64_t lookup_tokens, hit_tokens;
} prefix_counts;

// A KV cache, as clients open it. store.c creates and destroys it.
typedef struct {
    uint64_t id;
    tenant *tenant;
    char name[MAX_NAME_BYTES + 1], fingerprint[MAX_NAME_BYTES + 1];
    char model[MAX_NAME_BYTES + 1]; // only a label
    kv_cache *kv;
    int device;           // its index among the daemon's
    uuid_text mapped_gpu; // empty unless it is mapped on a GPU
    prefix_counts prefixes;
    bool labelled;                  // see MAX_LABELLED_CACHES
    struct sequence_handle **named; // its named sequences, sorted by name
    int64_t named_count, named_capacity;
} named_cache;

// The file of a named sequence's snapshot.
typedef struct {
    char name[NAME_MAX + 1]; // empty if there is no file
    int device;              // the index in the file's name
    int64_t version, at_ns;  // of the sequence when it was saved
    file_stamp stamp;
    bool is_intact;      // as far as is known, the file is on the disk and has that stamp
    kv_backing *backing; // if the sequence was restored without a descriptor, and so needs the name
    snapshot_key key;    // set when the sequence is closed
} saved_file;

// A sequence's latest extend, for store_undo_extend.
typedef struct {
    uint64_t serial;
    int64_t known_ids; // the count of the sequence's token ids before it
    bool needs_start;  // an earlier extend could not be undone, so the next must give its `start`
} extend_record;

typedef struct sequence_handle {
    kv_sequence *kv; // NULL once the sequence has been closed
    named_cache *cache;
    id_map *holder;     // the sequences of the client that holds it; NULL while it is detached
    uint64_t id;        // its key there
    int64_t references; // by background work; they keep this struct alive after a close
    const void *mark;   // a visited flag: the reordering or victim search that is using it, or NULL
    int64_t writes;     // offloads and saves under way
    extend_record last_extend;

    // If it is named.
    int64_t lease_ms;
    list link;            // in handle_set.detached while it is detached
    priority_node expiry; // then in handle_set.expiries too; the key is when the lease ends
    saved_file saved;
    bool is_closing; // its snapshot is being deleted
    char name[];     // or empty
} sequence_handle;

// The state that all handles share.
typedef struct {
    list detached;
    priority_queue expiries;
    deadline_timer lease_timer;
    atomic_long named; // the count of named sequences; any thread may read it
    bool stopping; // no lease expires: nobody can resume a sequence, and it is about to be saved
    // If set, this is called as each handle closes, and takes over its `saved` file.
    void (*on_close)(void *observer, sequence_handle *handle);
    void *observer;
} handle_set;

void handle_set_init(handle_set *set, uv_loop_t *loop);

typedef struct {
    const char *name;  // or empty
    uint64_t lease_ms; // 0 for the default
} sequence_naming;

// Whether handle_create would accept this name and id now.
bool handle_check_new(named_cache *cache, sequence_naming naming, id_map *holder, uint64_t id,
                      fault *why);

// Takes ownership of `kv`, also on failure. `kv` may be the NULL of a call that has failed. With no
// `holder` the sequence starts detached.
sequence_handle *handle_create(handle_set *set, named_cache *cache, kv_sequence *kv,
                               sequence_naming naming, id_map *holder, uint64_t id, fault *why);

// FAULT_SEQUENCE_LOST if there is none.
sequence_handle *handle_find(const id_map *holder, uint64_t id, fault *why);
sequence_handle *handle_find_named(const named_cache *cache, const char *name, fault *why);

// If the sequence is in a step, fences that step, so that it cannot commit, and goes on with a fork
// of the committed tokens. The step may still be running, and nobody has to wait for it.
bool handle_fence_step(sequence_handle *handle, fault *why);
// Gives it to a new holder. The old holder's id for it becomes lost: a use of that id then fails.
bool handle_take_over(handle_set *set, sequence_handle *handle, id_map *holder, uint64_t id,
                      fault *why);
// If the id is that of a sequence which was taken over, removes it and returns true.
bool handle_forget_lost(id_map *holder, uint64_t id);

// These two remove it from its holder's map.
void handle_detach(handle_set *set, sequence_handle *handle);
void handle_close(handle_set *set, sequence_handle *handle);
// Detaches a client's named sequences, closes the others, and frees the map.
void handle_drop_holder(handle_set *set, id_map *holder);

// Closes its sequence and puts `kv` in its place. The count of commits carries over.
void handle_replace(sequence_handle *handle, kv_sequence *kv);

sequence_handle *handle_retain(sequence_handle *handle);
void handle_release(sequence_handle *handle);

// The whole lease while it is attached, and 0 if it has no name.
int64_t handle_lease_left_ms(const sequence_handle *handle);

// Forgets a file that has been deleted or replaced.
void saved_file_clear(saved_file *saved);
