#include "server/store/snapshot_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/log.h"

#ifndef FUSE_SUPER_MAGIC // in the headers of Linux 5.17
#define FUSE_SUPER_MAGIC 0x65735546
#endif

// A batch ends at this many files or bytes. Its sequences keep their pages in use, and take their
// space on the disk twice. It costs two syncs: of its files, and of the directory.
#define MAX_BATCH 1024
#define BATCH_BYTES (64 * MIB)
// Up to this many files are synced one by one, which does not wait for other programs' writes.
#define FEW_FILES 8
// The most times that a save writes a file that then goes missing.
#define MAX_ROUNDS 3
// The memory that writing one file needs: a chunk, a header and the allocator's overhead.
#define HEADROOM_BYTES (16 * MIB)
#define SAVE_LOG_INTERVAL_NS (2 * NS_PER_S)

// One sequence on its way to the disk.
typedef struct {
    int64_t index; // in its operation's `sequences`
    kv_sequence *frozen;
    int64_t saved_at_ns;
    bool old_has_readers; // see snapshot_has_readers
    enum { UNWRITTEN, WRITTEN, IN_PLACE, DURABLE } state;
    char file[sizeof(file_name)];
    file_stamp stamp;
} batch_entry;

struct snapshot_writer {
    snapshot_set *snapshots;
    spill_space *offloads;
    list queue;               // of snapshot_op; the first is running
    _Atomic(void *) headroom; // memory that a save frees when it finds no other; or NULL

    list expired;      // of sequence_handle, retained: closed, and their files are to be deleted
    snapshot_op sweep; // the operation that deletes them
    bool is_sweeping;

    // These belong to the running operation.
    list deleting; // taken from `expired`
    int batch_count;
    batch_entry batch[MAX_BATCH];
};

// Without saved_at_ns.
static kv_labels labels_of(const sequence_handle *handle)
{
    kv_labels labels = {.lease_ms = handle->lease_ms};
    snprintf(labels.tenant, sizeof labels.tenant, "%s", handle->cache->tenant->name);
    memcpy(labels.cache, handle->cache->name, sizeof labels.cache);
    memcpy(labels.fingerprint, handle->cache->fingerprint, sizeof labels.fingerprint);
    snprintf(labels.name, sizeof labels.name, "%s", handle->name);
    return labels;
}

// ---- The queue ----

typedef struct snapshot_stage {
    void (*begin)(snapshot_op *op); // on the loop thread
    void (*work)(snapshot_op *op);  // on the thread pool
    // On the loop thread. Returns the next stage, or NULL if the operation is done.
    const struct snapshot_stage *(*end)(snapshot_op *op);
} snapshot_stage;

static void begin_stage(snapshot_op *op);

static void enqueue(snapshot_op *op, const snapshot_stage *stage)
{
    bool is_first = list_empty(&op->writer->queue);
    op->stage = stage;
    list_append(&op->writer->queue, &op->link);
    if (is_first)
        begin_stage(op);
}

static void run_stage(uv_work_t *work)
{
    snapshot_op *op = CONTAINER_OF(work, snapshot_op, work);
    op->stage->work(op);
}

static void end_stage(uv_work_t *work, int status)
{
    (void)status; // work is never cancelled
    snapshot_op *op = CONTAINER_OF(work, snapshot_op, work);
    list *queue = &op->writer->queue;
    const snapshot_stage *next = op->stage->end(op);
    list_remove(&op->link);
    if (!list_empty(queue))
        begin_stage(CONTAINER_OF(queue->next, snapshot_op, link));
    if (next)
        enqueue(op, next);
    else if (op->done)
        op->done(op);
}

static void begin_stage(snapshot_op *op)
{
    op->stage->begin(op);
    uv_queue_work(op->snapshots->context.loop, &op->work, run_stage, end_stage); // cannot fail
}

static void start_op(snapshot_writer *writer, snapshot_op *op, const snapshot_stage *first)
{
    op->writer = writer;
    op->snapshots = writer->snapshots;
    enqueue(op, first);
}

// ---- Saving ----
//
//   write a batch of the sequences that have changed, sync it, rename it into place ...
//        └── check that every file is still as it was left ──(some are not)── write those ...

// The headroom is never touched, so it takes only address space, whose lack is what fails malloc.
static void take_headroom(snapshot_writer *writer)
{
    if (writer->headroom)
        return;
    void *memory =
        mmap(NULL, HEADROOM_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    writer->headroom = memory == MAP_FAILED ? NULL : memory;
}

static void release_headroom(snapshot_writer *writer)
{
    void *memory = atomic_exchange(&writer->headroom, NULL);
    if (memory)
        munmap(memory, HEADROOM_BYTES);
}

// The operation goes on: one sequence's failure is no reason to leave the others unsaved.
static void note_failure(snapshot_op *op, int64_t index, const fault *cause)
{
    fault why;
    fault_set(&why, cause->code, "cannot save '%s': %.250s", op->sequences[index]->name,
              cause->message);
    if (op->progress)
        log_event(LOG_ERROR, "%s", why.message);
    if (op->failures++ == 0)
        op->why = why;
}

static void drop_failed(snapshot_op *op, int64_t index)
{
    op->snapshots->failed++;
    handle_release(op->sequences[index]);
    op->sequences[index] = NULL;
}

// ---- A batch, on the thread pool ----

static file_name temporary_name(const batch_entry *entry)
{
    file_name name;
    snprintf(name.text, sizeof name.text, TEMPORARY_PREFIX "%016lx" TEMPORARY_SUFFIX,
             entry->saved_at_ns);
    return name;
}

static bool cannot_write(fault *why)
{
    return FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot write the file");
}

static bool write_temporary(snapshot_op *op, batch_entry *entry, fault *why)
{
    int directory = op->snapshots->dir.descriptor;
    kv_labels labels = labels_of(op->sequences[entry->index]);
    labels.saved_at_ns = entry->saved_at_ns = snapshots_next_time(op->snapshots);
    int descriptor = openat(directory, temporary_name(entry).text,
                            O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (descriptor < 0)
        return FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot create the file");
    kv_backing *backing = kv_backing_create(descriptor, entry->frozen->cache->group_count, why);
    bool ok = backing && kv_file_write(backing, entry->frozen, &labels, why);
    if (backing) {
        // The kernel's own times may be too coarse to show a write that follows at once.
        struct timespec saved = {entry->saved_at_ns / NS_PER_S, entry->saved_at_ns % NS_PER_S};
        futimens(descriptor, (struct timespec[]){saved, saved});
        backing->descriptor = -1;
        ok = (close(descriptor) == 0 || cannot_write(why)) && ok; // NFS reports errors here
        kv_backing_release(backing);
    }
    if (!ok)
        unlinkat(directory, temporary_name(entry).text, 0);
    return ok;
}

// FUSE ignores syncfs.
static bool sync_file_system(int directory)
{
    struct statfs system;
    return fstatfs(directory, &system) == 0 && system.f_type != FUSE_SUPER_MAGIC &&
           syncfs(directory) == 0;
}

static bool sync_temporary(int directory, const batch_entry *entry, fault *why)
{
    int descriptor = openat(directory, temporary_name(entry).text, O_WRONLY | O_CLOEXEC);
    bool ok = (descriptor >= 0 && fsync(descriptor) == 0) || cannot_write(why);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

// The new file first replaces the old one under the old name, so that a crash leaves exactly one of
// the two. A file's name never contains a name that a client chose.
static bool put_in_place(snapshot_op *op, batch_entry *entry, fault *why)
{
    int directory = op->snapshots->dir.descriptor;
    const saved_file *old = &op->sequences[entry->index]->saved;
    char tag[24] = "";
    if (old->device > 0)
        snprintf(tag, sizeof tag, SNAPSHOT_DEVICE_TAG "%d", old->device);
    snprintf(entry->file, sizeof entry->file, "%016lx%s" SNAPSHOT_SUFFIX, entry->saved_at_ns, tag);

    file_name temporary = temporary_name(entry);
    bool replaced = *old->name && !entry->old_has_readers &&
                    renameat(directory, temporary.text, directory, old->name) == 0;
    if (renameat(directory, replaced ? old->name : temporary.text, directory, entry->file) != 0)
        return FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot rename the file");
    if (*old->name && !replaced && !snapshots_retire(op->snapshots, old, entry->old_has_readers))
        op->snapshots->has_orphans = true;
    entry->stamp = file_stamp_at(directory, entry->file);
    return true;
}

// Makes the files that have been written among these entries durable.
static void make_durable(snapshot_op *op, batch_entry *first, const batch_entry *end)
{
    const snapshot_dir *dir = &op->snapshots->dir;
    bool all_synced = end - first > FEW_FILES && sync_file_system(dir->descriptor);
    bool any = false;
    fault why = {0};
    for (batch_entry *entry = first; entry < end; entry++) {
        if (entry->state != WRITTEN)
            continue;
        if ((all_synced || sync_temporary(dir->descriptor, entry, &why)) &&
            put_in_place(op, entry, &why)) {
            entry->state = IN_PLACE;
            any = true;
        } else {
            unlinkat(dir->descriptor, temporary_name(entry).text, 0);
            note_failure(op, entry->index, &why);
        }
    }
    bool synced = any && snapshot_dir_sync(dir, &why);
    for (batch_entry *entry = first; entry < end; entry++) {
        if (entry->state == IN_PLACE && synced)
            entry->state = DURABLE;
        else if (entry->state == IN_PLACE)
            note_failure(op, entry->index, &why);
    }
}

static void write_batch(snapshot_op *op)
{
    snapshot_writer *writer = op->writer;
    batch_entry *pending = writer->batch;
    const batch_entry *end = writer->batch + writer->batch_count;
    fault why;
    bool has_folder = pending == end || snapshot_dir_reopen(&op->snapshots->dir, &why);
    for (batch_entry *entry = pending; entry < end; entry++) {
        bool written = has_folder && write_temporary(op, entry, &why);
        // Retry with the headroom, and the disk space of the files that the earlier ones replace.
        if (has_folder && !written && why.code == FAULT_RESOURCE_EXHAUSTED) {
            make_durable(op, pending, entry);
            pending = entry;
            release_headroom(writer);
            written = write_temporary(op, entry, &why);
        }
        if (written)
            entry->state = WRITTEN;
        else
            note_failure(op, entry->index, &why);
    }
    make_durable(op, pending, end);
}

// ---- A batch, on the loop thread ----

static kv_sequence *freeze(const kv_sequence *kv, fault *why)
{
    bool is_on_device = kv->length > 0 && !kv->offloaded;
    if (is_on_device && kv->cache->budget->backend->broken) {
        fault_set(why, FAULT_UNAVAILABLE, "its keys are on the device that has failed");
        return NULL;
    }
    return kv_sequence_freeze(kv, why);
}

static void begin_batch(snapshot_op *op)
{
    snapshot_writer *writer = op->writer;
    int64_t bytes = 0;
    writer->batch_count = 0;
    for (; op->next < op->count && writer->batch_count < MAX_BATCH && bytes < BATCH_BYTES;
         op->next++) {
        sequence_handle *handle = op->sequences[op->next];
        if (!handle || !handle->kv ||
            (handle->saved.is_intact && handle->saved.version == handle->kv->version))
            continue;
        fault why;
        batch_entry entry = {op->next, .old_has_readers = snapshot_has_readers(&handle->saved)};
        entry.frozen = freeze(handle->kv, &why);
        if (entry.frozen) {
            writer->batch[writer->batch_count++] = entry;
            spill_space_write_begins(writer->offloads, handle);
            bytes += min64(kv_file_bytes(entry.frozen), INT64_MAX / 2);
        } else if (why.code == FAULT_RESOURCE_EXHAUSTED && writer->batch_count > 0) {
            break; // there may be room once these are written
        } else {
            note_failure(op, op->next, &why);
            drop_failed(op, op->next);
        }
    }
    if (op->progress)
        op->progress(op, bytes);
}

static const snapshot_stage batch_stage, check_stage;

static const snapshot_stage *end_batch(snapshot_op *op)
{
    snapshot_writer *writer = op->writer;
    snapshot_set *set = op->snapshots;
    for (batch_entry *entry = writer->batch; entry < writer->batch + writer->batch_count; entry++) {
        sequence_handle *handle = op->sequences[entry->index];
        saved_file *saved = &handle->saved;
        if (entry->state >= IN_PLACE) {
            saved_file_clear(saved);
            memcpy(saved->name, entry->file, sizeof entry->file);
            saved->version = entry->frozen->version;
            saved->at_ns = entry->saved_at_ns;
            saved->stamp = entry->stamp;
            saved->is_intact = entry->state == DURABLE;
        }
        kv_sequence_close(entry->frozen);
        spill_space_write_ends(writer->offloads, handle);
        if (entry->state == DURABLE)
            set->written++;
        else
            drop_failed(op, entry->index);
    }
    if (!set->context.handles->stopping)
        take_headroom(writer);
    return op->next < op->count ? &batch_stage : &check_stage;
}

static const snapshot_stage batch_stage = {begin_batch, write_batch, end_batch};

// ---- Checking the files after a save ----

// Some file systems change a new file's times or inode number by themselves, and no save would ever
// pass. So a file that had to be written again is compared only by its size.
static bool is_intact(const snapshot_op *op, const saved_file *saved)
{
    file_stamp now = file_stamp_at(op->snapshots->dir.descriptor, saved->name);
    return op->rounds > 0 && saved->at_ns > op->began_ns
               ? now.bytes == saved->stamp.bytes
               : memcmp(&now, &saved->stamp, sizeof now) == 0;
}

static void check_files(snapshot_op *op)
{
    snapshot_set *set = op->snapshots;
    snapshot_dir *dir = &set->dir;
    bool has_folder = (set->tombstones.count > 0 || snapshot_dir_exists(dir)) &&
                      snapshot_dir_reopen(dir, &op->cause);
    for (int64_t i = 0; i < op->count; i++) {
        saved_file *saved = op->sequences[i] ? &op->sequences[i]->saved : NULL;
        if (saved && saved->is_intact)
            saved->is_intact = has_folder && is_intact(op, saved);
    }
    // A backup that has replaced the folder may hold sequences that have been closed.
    op->dir_ok =
        !has_folder || tombstones_are_written(&set->tombstones, dir->descriptor) ||
        (snapshots_write_tombstones(set, &op->cause) && snapshot_dir_sync(dir, &op->cause));
}

static void begin_check(snapshot_op *op)
{
    if (op->rounds == 0)
        op->began_ns = op->snapshots->latest_ns;
}

static const snapshot_stage *end_check(snapshot_op *op)
{
    bool may_repeat = ++op->rounds < MAX_ROUNDS;
    for (int64_t i = 0; i < op->count; i++) {
        const sequence_handle *handle = op->sequences[i];
        if (!handle || !handle->kv || handle->saved.is_intact)
            continue;
        if (may_repeat) {
            op->next = i;
            return &batch_stage;
        }
        note_failure(op, i,
                     &(fault){FAULT_RESOURCE_EXHAUSTED,
                              .message = "something keeps deleting or changing its file"});
        drop_failed(op, i);
    }
    for (int64_t i = 0; i < op->count; i++)
        if (op->sequences[i])
            handle_release(op->sequences[i]);
    if (!op->dir_ok && op->failures == 0) {
        op->failures = 1;
        op->why = op->cause;
    }
    return NULL;
}

static const snapshot_stage check_stage = {begin_check, check_files, end_check};

void snapshot_writer_save(snapshot_writer *writer, snapshot_op *op)
{
    for (int64_t i = 0; i < op->count; i++)
        handle_retain(op->sequences[i]);
    start_op(writer, op, &batch_stage);
}

// ---- The final save ----

typedef struct {
    snapshot_op op;
    void (*on_batch)(void *context, int64_t bytes);
    void *context;
    int64_t begun, logged_ns;
} final_save;

static void report_batch(snapshot_op *op, int64_t bytes)
{
    final_save *save = CONTAINER_OF(op, final_save, op);
    save->on_batch(save->context, bytes);
    if (clock_now_ns() - save->logged_ns >= SAVE_LOG_INTERVAL_NS) {
        log_event(LOG_INFO, "saving: %ld of %ld named sequences are done", save->begun, op->count);
        save->logged_ns = clock_now_ns();
    }
    save->begun = op->next;
}

bool snapshot_writer_save_all(snapshot_writer *writer,
                              void (*on_batch)(void *context, int64_t bytes), void *context,
                              fault *why)
{
    const handle_set *handles = writer->snapshots->context.handles;
    release_headroom(writer);
    int64_t began_ns = clock_now_ns();
    sequence_handle **sequences = allocate(handles->named, sizeof(void *), "a list", why);
    bool ok = sequences != NULL;
    final_save save = {{sequences, .progress = report_batch}, on_batch, context, 0, began_ns};
    snapshot_op *op = &save.op;
    LIST_EACH (link, &handles->detached) {
        sequence_handle *handle = CONTAINER_OF(link, sequence_handle, link);
        // Saving takes forks, which the limit on table memory must not refuse now.
        handle->cache->kv->budget->table_memory->limit = INT64_MAX;
        if (ok)
            sequences[op->count++] = handle;
    }
    if (op->count > 0)
        log_event(LOG_INFO, "saving %ld named sequences", op->count);
    snapshot_writer_save(writer, op);
    while (!list_empty(&writer->queue))
        uv_run(writer->snapshots->context.loop, UV_RUN_ONCE);
    free(sequences);

    if (op->count > 0)
        log_event(LOG_INFO, "saved %ld of %ld named sequences in %.1f s", op->count - op->failures,
                  op->count, (double)(clock_now_ns() - began_ns) / NS_PER_S);
    fault loss;
    bool is_kept = snapshots_preserve_waiting(writer->snapshots, &loss);
    if (op->failures > 1)
        return FAIL(why, FAULT_UNAVAILABLE, "%ld named sequences could not be saved", op->failures);
    return ok && (op->failures == 0 || FAIL(why, FAULT_UNAVAILABLE, "%s", op->why.message)) &&
           (is_kept || FAIL(why, FAULT_UNAVAILABLE, "%s", loss.message));
}

// ---- Deleting the snapshot of a sequence that a client closes ----

static snapshot_key key_of(const sequence_handle *handle)
{
    kv_labels labels = labels_of(handle);
    return snapshot_key_of(&labels, kv_file_shape(handle->cache->kv), handle->saved.device);
}

// A sweep may have yet to delete the file of an earlier sequence of this name.
bool snapshot_writer_must_delete(const snapshot_writer *writer, const sequence_handle *handle)
{
    return writer && *handle->name &&
           (*handle->saved.name || handle->writes > 0 || writer->snapshots->has_orphans ||
            writer->is_sweeping);
}

// If the folder has no other copy, either the tombstone or the deletion is enough. So a sequence
// can be closed to make room on a full disk, and its tombstone is then written with the next one.
// If its file is missing, a backup with an older copy may have replaced the folder.
static bool delete_durably(snapshot_op *op, fault *why)
{
    snapshot_set *set = op->snapshots;
    const saved_file *saved = &(*op->sequences)->saved;
    if (!snapshot_dir_reopen(&set->dir, why))
        return false;
    bool is_missing =
        *saved->name && file_stamp_at(set->dir.descriptor, saved->name).inode != saved->stamp.inode;
    bool may_have_copy = is_missing || set->has_orphans || op->precedes_sweep;
    bool is_added = *saved->name || may_have_copy;
    op->tombstone.at_ns = snapshots_next_time(set);
    if (is_added && !tombstones_add(&set->tombstones, op->tombstone, why))
        return false;
    bool is_recorded = is_added && snapshots_write_tombstones(set, why);
    bool is_deleted = (is_recorded || !may_have_copy) &&
                      (!*saved->name || snapshots_retire(set, saved, op->old_has_readers) ||
                       FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot delete its snapshot"));
    if (!is_recorded && !is_deleted) {
        set->tombstones.count -= is_added;
        return false;
    }
    if (!is_deleted)
        set->has_orphans = true;
    if (!is_recorded)
        snapshots_write_tombstones(set, &(fault){0});
    // If this fails the sequence stays open, and the next save writes it anew.
    (*op->sequences)->saved.is_intact = false;
    return snapshot_dir_sync(&set->dir, why);
}

static void begin_close(snapshot_op *op)
{
    op->old_has_readers = snapshot_has_readers(&(*op->sequences)->saved);
    op->precedes_sweep = !list_empty(&op->writer->expired);
}

static void close_on_disk(snapshot_op *op)
{
    op->dir_ok = delete_durably(op, &op->cause);
}

static const snapshot_stage *end_close(snapshot_op *op)
{
    sequence_handle *handle = *op->sequences;
    handle->is_closing = false;
    if (op->dir_ok) {
        saved_file_clear(&handle->saved);
        handle_close(op->snapshots->context.handles, handle);
    } else {
        op->failures = 1;
        fault_set(&op->why, op->cause.code, "'%s' stays open: %.250s", handle->name,
                  op->cause.message);
    }
    handle_release(handle);
    return NULL;
}

void snapshot_writer_delete(snapshot_writer *writer, snapshot_op *op)
{
    static const snapshot_stage stage = {begin_close, close_on_disk, end_close};
    op->tombstone.key = key_of(*op->sequences);
    handle_retain(*op->sequences)->is_closing = true;
    start_op(writer, op, &stage);
}

// ---- Sweeping: deleting the snapshots of sequences whose leases have expired ----

static sequence_handle *handle_of(list *link)
{
    return CONTAINER_OF(link, sequence_handle, link);
}

static void begin_sweep(snapshot_op *op)
{
    snapshot_writer *writer = op->writer;
    for (list *link; (link = list_take(&writer->expired));)
        list_append(&writer->deleting, link);
}

// It is acceptable for a backup to bring back an expired sequence. So that gets a tombstone only if
// an orphaned file in the folder could bring it back.
static void sweep(snapshot_op *op)
{
    snapshot_writer *writer = op->writer;
    snapshot_set *set = op->snapshots;
    fault why;
    bool has_folder = snapshot_dir_exists(&set->dir) && snapshot_dir_reopen(&set->dir, &why);
    LIST_EACH (link, &writer->deleting) {
        const sequence_handle *handle = handle_of(link);
        const saved_file *saved = &handle->saved;
        if (!*saved->name)
            continue;
        if (!has_folder || !snapshots_retire(set, saved, saved->backing != NULL)) {
            log_event(LOG_WARNING, "cannot delete the snapshot of '%s': %s", handle->name,
                      strerror(errno));
            set->has_orphans = true;
        }
        if (set->has_orphans)
            tombstones_add(&set->tombstones, (tombstone){saved->key, saved->at_ns}, &why);
    }
    if (has_folder && snapshots_write_tombstones(set, &why))
        snapshot_dir_sync(&set->dir, &why);
}

static const snapshot_stage *end_sweep(snapshot_op *op)
{
    snapshot_writer *writer = op->writer;
    for (list *link; (link = list_take(&writer->deleting));) {
        saved_file_clear(&handle_of(link)->saved);
        handle_release(handle_of(link));
    }
    writer->is_sweeping = !list_empty(&writer->expired);
    return writer->is_sweeping ? op->stage : NULL;
}

static void on_handle_closed(void *observer, sequence_handle *handle)
{
    static const snapshot_stage stage = {begin_sweep, sweep, end_sweep};
    snapshot_writer *writer = observer;
    if (!*handle->name || !(*handle->saved.name || handle->writes > 0))
        return;
    handle->saved.key = key_of(handle);
    list_append(&writer->expired, &handle_retain(handle)->link);
    if (writer->is_sweeping)
        return;
    writer->is_sweeping = true;
    start_op(writer, &writer->sweep, &stage);
}

// ---- Opening and closing ----

snapshot_writer *snapshot_writer_open(snapshot_set *set, snapshot_context context,
                                      spill_space *offloads, const char *path, bool is_default,
                                      fault *why)
{
    snapshot_writer *writer = allocate(1, sizeof *writer, "the snapshots", why);
    if (!writer)
        return NULL;
    writer->snapshots = set;
    writer->offloads = offloads;
    list_init(&writer->queue);
    list_init(&writer->expired);
    list_init(&writer->deleting);
    take_headroom(writer);
    if (!snapshots_open(writer->snapshots, context, path, is_default, why)) {
        snapshot_writer_close(writer);
        return NULL;
    }
    context.handles->on_close = on_handle_closed;
    context.handles->observer = writer;
    return writer;
}

void snapshot_writer_close(snapshot_writer *writer)
{
    if (!writer)
        return;
    release_headroom(writer);
    snapshots_close(writer->snapshots);
    free(writer);
}
