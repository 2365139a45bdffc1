#include "server/store/spill_log.h"

#include <stdlib.h>

// ---- Files ----

void spill_log_init(spill_log *log, spill_space *space, spill_tier *tier)
{
    *log = (spill_log){space, tier};
    list_init(&log->files);
}

log_file *spill_log_oldest_file(const spill_log *log)
{
    return list_empty(&log->files) ? NULL : CONTAINER_OF(log->files.next, log_file, link);
}

spilled_page *spill_log_oldest_page(const spill_log *log)
{
    const log_file *file = spill_log_oldest_file(log);
    return file && !list_empty(&file->pages) ? CONTAINER_OF(file->pages.next, spilled_page, link)
                                             : NULL;
}

// These two accept NULL.
static log_file *retain_file(log_file *file)
{
    if (file)
        file->references++;
    return file;
}

static void release_file(log_file *file)
{
    if (!file || --file->references > 0)
        return;
    async_close(file->log->tier->loop, file->descriptor);
    free(file);
}

static void resize_file(log_file *file, int64_t bytes)
{
    file->log->bytes += bytes - file->bytes;
    file->log->tier->prefix_bytes += bytes - file->bytes;
    file->bytes = bytes;
}

static bool is_listed(const log_file *file)
{
    return !list_empty(&file->link);
}

// The caller must have a reference.
static void unlist(log_file *file)
{
    if (!is_listed(file))
        return;
    resize_file(file, 0);
    list_remove(&file->link);
    file->log->file_count--;
    file->references--;
}

static void unlist_if_unused(log_file *file)
{
    if (list_empty(&file->pages) && !file->is_being_written)
        unlist(file);
}

void spill_log_drop(log_file *file)
{
    unlist(retain_file(file));
    LIST_EACH (link, &file->pages)
        spilled_page_drop(CONTAINER_OF(link, spilled_page, link));
    release_file(file);
}

// ---- Pages ----

static void leave_file(spilled_page *page)
{
    list_remove(&page->link);
    if (page->file)
        unlist_if_unused(page->file);
}

static void on_drop(prefix_copy *copy)
{
    leave_file(spilled_page_of(copy));
    spilled_page_release(spilled_page_of(copy));
}

spilled_page *spilled_page_create(cached_page *cached, int64_t bytes, quota *memory)
{
    spilled_page *page = quota_allocate(memory, sizeof *page, "a spilled page", &(fault){0});
    if (!page)
        return NULL;
    *page = (spilled_page){{.on_drop = on_drop}, 1, memory, .bytes = bytes};
    list_init(&page->link);
    prefix_add_copy(cached, &page->copy);
    return page;
}

void spilled_page_drop(spilled_page *page)
{
    if (page->copy.of)
        prefix_drop_copy(page->copy.of);
}

void spilled_page_release(spilled_page *page)
{
    if (--page->references > 0)
        return;
    release_file(page->file);
    quota_release(page->memory, sizeof *page);
    free(page);
}

// ---- Batches ----

bool page_batch_add(page_batch *batch, spilled_page *page, int64_t max_bytes)
{
    if (batch->count == MAX_BATCH_PAGES ||
        (batch->count > 0 && batch->bytes + page->bytes > min64(max_bytes, MAX_BATCH_BYTES)))
        return false;
    batch_entry *entries = reserve_array(batch->entries, &batch->capacity, batch->count + 1,
                                         sizeof *entries, "spilled pages", &(fault){0});
    if (!entries)
        return false;
    batch->entries = entries;
    entries[batch->count++] =
        (batch_entry){page, retain_file(page->file), page->offset, page->checksum, batch->bytes};
    page->references++;
    batch->bytes += page->bytes;
    return true;
}

void page_batch_free(page_batch *batch)
{
    for (int64_t i = 0; i < batch->count; i++) {
        release_file(batch->entries[i].file);
        spilled_page_release(batch->entries[i].page);
    }
    free(batch->entries);
    free(batch->records);
    *batch = (page_batch){0};
}

bool page_batch_allocate(page_batch *batch, fault *why)
{
    batch->records = malloc((size_t)batch->bytes);
    return batch->records || NO_MEMORY(why, "spilled pages");
}

static uint64_t checksum_of(const page_batch *batch, const batch_entry *entry)
{
    return kv_checksum(batch->records + entry->at, entry->page->bytes, 0);
}

bool page_batch_read(page_batch *batch, fault *why)
{
    if (!page_batch_allocate(batch, why))
        return false;
    for (; batch->intact < batch->count; batch->intact++) {
        const batch_entry *entry = &batch->entries[batch->intact];
        if (!kv_read_at(entry->file->descriptor, batch->records + entry->at, entry->page->bytes,
                        entry->offset, why))
            return false;
        if (checksum_of(batch, entry) != entry->checksum)
            return FAIL(why, FAULT_SEQUENCE_LOST,
                        "the file is damaged: the page at byte %ld fails its checksum",
                        entry->offset);
    }
    return true;
}

bool page_batch_begin_append(page_batch *batch, spill_log *log, int64_t file_bytes)
{
    log_file *file = CONTAINER_OF(log->files.previous, log_file, link);
    if (list_empty(&log->files) || file->is_sealed || file->bytes >= file_bytes) {
        if (!(file = malloc(sizeof *file)))
            return false;
        *file = (log_file){log, 1, .descriptor = -1};
        list_init(&file->pages);
        list_append(&log->files, &file->link);
        log->file_count++;
    }
    file->is_being_written = true;
    batch->target = retain_file(file);
    batch->target_offset = file->bytes;
    resize_file(file, file->bytes + batch->bytes);
    return true;
}

bool page_batch_append(page_batch *batch, fault *why)
{
    for (batch_entry *entry = batch->entries; entry < batch->entries + batch->count; entry++)
        if (!entry->file)
            entry->checksum = checksum_of(batch, entry);
    log_file *file = batch->target;
    const spill_space *space = file->log->space;
    if (file->descriptor < 0)
        file->descriptor = spill_space_create_file(space, file->log->tier == &space->disk, why);
    return file->descriptor >= 0 &&
           kv_write_at(file->descriptor, batch->records, batch->bytes, batch->target_offset, why);
}

void page_batch_end_append(page_batch *batch, bool written)
{
    log_file *file = batch->target;
    for (const batch_entry *entry = batch->entries; entry < batch->entries + batch->count;
         entry++) {
        spilled_page *page = entry->page;
        if (!written || !is_listed(file))
            spilled_page_drop(page);
        if (!page->copy.of)
            continue;
        leave_file(page);
        release_file(page->file);
        page->file = retain_file(file);
        page->offset = batch->target_offset + entry->at;
        page->checksum = entry->checksum;
        page->copy.is_written = true;
        list_append(&file->pages, &page->link);
    }
    file->is_being_written = false;
    file->is_sealed = !written;
    unlist_if_unused(file);
    release_file(file);
    batch->target = NULL;
}
