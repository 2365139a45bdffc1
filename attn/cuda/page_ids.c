#include "attn/cuda/page_ids.h"

#include <stdlib.h>

#include "attn/cuda/device_pages.h"
#include "attn/cuda/pages.h"

#define ID_BYTES ((int64_t)sizeof(int64_t))

attn_span cuda_pages_read(const attn_batch *batch, const attn_sequence *sequence)
{
    attn_span keys = attn_all_visible_keys(batch, sequence);
    int64_t size = cuda_page_size(batch);
    return keys.begin == keys.end ? (attn_span){0}
                                  : (attn_span){(sequence->first_slot + keys.begin) / size,
                                                ceil_div(sequence->first_slot + keys.end, size)};
}

static int64_t id_of(attn_page page)
{
    return (int64_t)cuda_address(page.memory) - CUDA_PAGE_0;
}

attn_span cuda_page_ids_update(int64_t *ids, int64_t known, const attn_page *pages, int64_t count)
{
    attn_span changed = {0, count};
    while (changed.begin < min64(known, count) && ids[changed.begin] == id_of(pages[changed.begin]))
        changed.begin++;
    while (changed.end > changed.begin && changed.end <= known &&
           ids[changed.end - 1] == id_of(pages[changed.end - 1]))
        changed.end--;
    for (int64_t i = changed.begin; i < changed.end; i++)
        ids[i] = id_of(pages[i]);
    return changed;
}

static bool reserve_origins(cuda_page_ids *ids, const attn_batch *batch, fault *why)
{
    return CUDA_GROW(ids->origins, ids->origin_capacity, batch->count + 1, "page tables", why);
}

// ---- Resident ids ----

// A resident list starts where its table does, so it serves calls with any window.
static int64_t entries_used(const attn_batch *batch, const attn_sequence *sequence)
{
    int64_t end = cuda_pages_read(batch, sequence).end;
    return end ? end - sequence->table.first : 0;
}

static bool update_list(cuda_page_ids *ids, cuda_resident_buffer *buffer, const attn_batch *batch,
                        int64_t index, fault *why)
{
    const attn_page_table *table = &batch->sequences[index].table;
    int64_t count = entries_used(batch, &batch->sequences[index]);
    ids->origins[index] = 0;
    if (count == 0)
        return true;
    cuda_resident_list *list = cuda_resident_place(buffer, table->pages, count * ID_BYTES);
    ids->origins[index] = list->offset / ID_BYTES - table->first;
    attn_span changed = cuda_page_ids_update((int64_t *)(buffer->host + list->offset),
                                             list->bytes / ID_BYTES, table->pages, count);
    list->bytes = max64(list->bytes, count * ID_BYTES);

    // Each id is a token of two words, so that the copy kernel can cut a long list into pieces.
    int64_t offset = list->offset + changed.begin * ID_BYTES;
    int64_t word = sizeof(int32_t);
    cuda_copy change = {{buffer->host + offset, ID_BYTES, ID_BYTES, word},
                        {buffer->device + offset, ID_BYTES, ID_BYTES, word},
                        attn_span_length(changed),
                        1,
                        ID_BYTES / word,
                        word};
    return cuda_copy_list_add(&ids->changes, change, why);
}

bool cuda_page_ids_keep(cuda_page_ids *ids, cuda_resident *resident, cuda_stream *stream,
                        const attn_batch *batch, fault *why)
{
    cuda_resident_buffer *buffer = &resident->page_ids;
    ids->device = NULL;
    ids->changes.count = 0;
    int64_t growth = 0;
    int64_t all = 0;
    for (int64_t i = 0; i < batch->count && batch->page_size; i++) {
        const attn_sequence *sequence = &batch->sequences[i];
        int64_t bytes = entries_used(batch, sequence) * ID_BYTES;
        growth += cuda_resident_growth(buffer, sequence->table.pages, bytes);
        all += cuda_resident_room_for(bytes);
    }
    if (all == 0 || all > CUDA_MAX_RESIDENT_BYTES)
        return true;
    if (!reserve_origins(ids, batch, why) ||
        !cuda_resident_reserve(buffer, stream, growth, all, why))
        return false;
    for (int64_t i = 0; i < batch->count; i++)
        if (!update_list(ids, buffer, batch, i, why))
            return false;
    ids->host = (const int64_t *)buffer->host;
    ids->device = (const int64_t *)buffer->device;
    return true;
}

// ---- Ids that are sent whole ----

bool cuda_page_ids_list(cuda_page_ids *ids, const attn_batch *batch, fault *why)
{
    if (!reserve_origins(ids, batch, why))
        return false;
    ids->count = 0;
    for (int64_t i = 0; i < batch->count; i++) {
        attn_span pages = cuda_pages_read(batch, &batch->sequences[i]);
        ids->origins[i] = ids->count - pages.begin;
        ids->count += attn_span_length(pages);
    }
    if (!CUDA_GROW(ids->listed, ids->listed_capacity, ids->count + 1, "page tables", why))
        return false;
    ids->host = ids->listed;
    for (int64_t i = 0; i < batch->count; i++) {
        const attn_sequence *s = &batch->sequences[i];
        attn_span pages = cuda_pages_read(batch, s);
        int64_t *to = ids->listed + (ids->origins[i] + pages.begin);
        int64_t count = attn_span_length(pages);
        if (count > 0 && batch->page_size)
            cuda_page_ids_update(to, 0, s->table.pages + (pages.begin - s->table.first), count);
        else if (count > 0)
            memcpy(to, s->page_ids + pages.begin, (size_t)count * sizeof *to);
    }
    return true;
}

void cuda_page_ids_free(cuda_page_ids *ids)
{
    free(ids->origins);
    free(ids->changes.at);
    free(ids->listed);
    *ids = (cuda_page_ids){0};
}
