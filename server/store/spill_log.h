// Where spilled prefixes are kept. A tenant has a log in each spill tier: a few nameless files, to
// the newest of which pages are appended as they are evicted. So a log is in LRU order.
//
//   oldest  [a . c .] [. . g h] [i j      newest        a dot is a page that has left
//
// A file's bytes never change. It is closed when its last page has left, or is dropped whole. Only
// records (see attn/backend.h) are in it: the index and the checksums are in memory. All of this
// belongs to the loop thread, except where it says otherwise.
#pragma once

#include "server/store/offload.h"

typedef struct {
    spill_space *space;
    spill_tier *tier;
    list files; // of log_file, the oldest first
    int64_t bytes, file_count;
} spill_log;

typedef struct {
    spill_log *log;
    int64_t references;
    list link;      // in the log, until the file is dropped
    list pages;     // of spilled_page, in order
    int descriptor; // -1 until its first write
    int64_t bytes;
    bool is_being_written, is_sealed;
} log_file;

typedef struct {
    prefix_copy copy;
    int64_t references; // the prefix tree has one. With another it can be read after it is dropped.
    quota *memory;      // that this struct counts against
    log_file *file;     // NULL until it is written
    list link;          // in that file
    int64_t offset, bytes;
    uint64_t checksum;
} spilled_page;

void spill_log_init(spill_log *log, spill_space *space, spill_tier *tier);
// Each is NULL if there is none.
log_file *spill_log_oldest_file(const spill_log *log);
spilled_page *spill_log_oldest_page(const spill_log *log);
// Drops the file and all its pages.
void spill_log_drop(log_file *file);

// Gives a cached page a copy, which is yet to be written. NULL if memory is short.
spilled_page *spilled_page_create(cached_page *cached, int64_t bytes, quota *memory);
// Takes it out of the prefix tree, if it is still there.
void spilled_page_drop(spilled_page *page);
void spilled_page_release(spilled_page *page);

static inline spilled_page *spilled_page_of(prefix_copy *copy)
{
    return CONTAINER_OF(copy, spilled_page, copy);
}

// ---- Batches: pages on their way between the device, files and other files ----

// The most that a batch has, unless one page is larger.
#define MAX_BATCH_BYTES (8 * MIB)
#define MAX_BATCH_PAGES 4096

// A batch has a reference to each page, and to the file that it was in when it was added.
typedef struct {
    spilled_page *page;
    log_file *file;
    int64_t offset;
    uint64_t checksum;
    int64_t at; // in the batch's `records`: at first the pages lie end to end
} batch_entry;

typedef struct {
    batch_entry *entries;
    int64_t count, capacity, bytes;
    char *records;
    int64_t intact;   // the first entries, which a read has verified
    log_file *target; // while it is being appended
    int64_t target_offset;
} page_batch;

// False if the batch is full at `max_bytes`, or memory is short. Zero a batch to start.
bool page_batch_add(page_batch *batch, spilled_page *page, int64_t max_bytes);
void page_batch_free(page_batch *batch);

// For any thread. The first allocates `records`, and the second does so and fills them in.
bool page_batch_allocate(page_batch *batch, fault *why);
bool page_batch_read(page_batch *batch, fault *why);

// Takes room at the end of the log, in a new file if the newest has `file_bytes` already.
bool page_batch_begin_append(page_batch *batch, spill_log *log, int64_t file_bytes);
// For any thread.
bool page_batch_append(page_batch *batch, fault *why);
// The pages are now in that file or, after a failure, dropped.
void page_batch_end_append(page_batch *batch, bool written);
