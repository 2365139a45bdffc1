#include "attn/cache/file.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef __clang_analyzer__ // which would take minutes over the library's code
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include "attn/cache/offload.h"
#include "attn/token_runs.h"

_Static_assert(XXH_VERSION_NUMBER >= 800,
               "files hold XXH3's values, which are fixed from 0.8.0 on");

// Part of the format: a chunk has as many whole tokens as fit in this, and at least one.
#define CHUNK_BYTES (4 * MIB)
#define CHECKSUM_BYTES ((int64_t)sizeof(uint64_t))
#define MAGIC "attnd-kv"
#define VERSION 1
#define LABEL_BYTES 136

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the header is written in host byte order");
_Static_assert(ATTN_F32 == 0 && ATTN_F16 == 1 && ATTN_BF16 == 2 && ATTN_UNQUANTISED == 0 &&
                   ATTN_FP8_E4M3 == 1 && ATTN_INT8 == 2,
               "files hold these numbers");
_Static_assert(KV_MAX_LABEL_BYTES < LABEL_BYTES, "a label ends with a 0");

uint64_t kv_checksum(const void *data, int64_t bytes, uint64_t seed)
{
    return XXH3_64bits_withSeed(data, (size_t)bytes, seed);
}

bool kv_read_at(int descriptor, void *to, int64_t bytes, int64_t offset, fault *why)
{
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pread(descriptor, (char *)to + done, (size_t)(bytes - done), offset + done);
        if (count == 0)
            return FAIL(why, FAULT_SEQUENCE_LOST, "the file ends early, at byte %ld",
                        offset + done);
        if (count < 0 && errno != EINTR)
            return FAIL_ERRNO(why, FAULT_SEQUENCE_LOST, "cannot read the file");
        done += max64(count, 0);
    }
    return true;
}

bool kv_write_at(int descriptor, const void *from, int64_t bytes, int64_t offset, fault *why)
{
    for (int64_t done = 0; done < bytes;) {
        ssize_t count =
            pwrite(descriptor, (const char *)from + done, (size_t)(bytes - done), offset + done);
        if (count < 0 && errno != EINTR)
            return FAIL_ERRNO(why, FAULT_RESOURCE_EXHAUSTED, "cannot write the file");
        done += max64(count, 0);
    }
    return true;
}

// ---- Chunks ----

static int64_t chunk_tokens(const kv_cache *cache, int64_t group)
{
    return max64(CHUNK_BYTES / kv_cache_token_bytes(cache, group), 1);
}

int64_t kv_file_group_bytes(const kv_cache *cache, int64_t group, int64_t tokens)
{
    int64_t bytes = ceil_div(tokens, chunk_tokens(cache, group)) * CHECKSUM_BYTES;
    return add_product(&bytes, tokens, kv_cache_token_bytes(cache, group)) ? bytes : INT64_MAX;
}

typedef struct {
    const kv_cache *cache;
    int64_t group;
    attn_span tokens;
    char *records; // with room for a whole chunk and its checksum
    attn_token_run *runs;
    int source; // the descriptor of the file that is read
} chunk;

// The chunk's bytes in the file. After a truncation the file may have more tokens than `c`.
static attn_span place_in(const kv_backing *backing, const chunk *c)
{
    int64_t offset = backing->offset;
    for (int64_t group = 0; group < c->group; group++)
        offset += kv_file_group_bytes(c->cache, group, backing->length - backing->first[group]);
    offset += kv_file_group_bytes(c->cache, c->group, c->tokens.begin - backing->first[c->group]);
    int64_t tokens = min64(chunk_tokens(c->cache, c->group), backing->length - c->tokens.begin);
    return (attn_span){offset, offset + tokens * kv_cache_token_bytes(c->cache, c->group)};
}

static uint64_t chunk_checksum(const kv_backing *backing, attn_span place, const chunk *c)
{
    return kv_checksum(c->records, attn_span_length(place), backing->seed + (uint64_t)place.begin);
}

static bool fail_checksum(attn_span place, fault *why)
{
    return FAIL(why, FAULT_SEQUENCE_LOST,
                "the file is damaged: bytes %ld to %ld fail their checksum", place.begin,
                place.end);
}

static bool read_chunk(const kv_backing *backing, const chunk *c, fault *why)
{
    attn_span place = place_in(backing, c);
    int64_t bytes = attn_span_length(place);
    if (!kv_read_at(c->source, c->records, bytes + CHECKSUM_BYTES, place.begin, why))
        return false;
    uint64_t sum = chunk_checksum(backing, place, c);
    return memcmp(&sum, c->records + bytes, sizeof sum) == 0 || fail_checksum(place, why);
}

static bool write_chunk(const kv_backing *backing, const chunk *c, fault *why)
{
    attn_span place = place_in(backing, c);
    int64_t bytes = attn_span_length(place);
    uint64_t sum = chunk_checksum(backing, place, c);
    memcpy(c->records + bytes, &sum, sizeof sum);
    return kv_write_at(backing->descriptor, c->records, bytes + CHECKSUM_BYTES, place.begin, why);
}

static bool read_pages(const kv_sequence *sequence, const chunk *c, fault *why)
{
    attn_backend *backend = c->cache->budget->backend;
    attn_page_format format = kv_cache_page_format(c->cache, c->group);
    int64_t count =
        attn_table_runs(&sequence->tables[c->group].view, format.page_size, c->tokens, c->runs);
    return attn_read_tokens(backend, &format, c->runs, count, c->records, why);
}

// The first of the chunk's tokens from `token` on whose page is, or is not, reused; or their end.
static int64_t next_token(const kv_sequence *sequence, const chunk *c, int64_t token, bool reused)
{
    const kv_table *table = &sequence->tables[c->group];
    int64_t size = c->cache->config.page_size;
    while (token < c->tokens.end && table->reused[token / size - table->view.first] != reused)
        token = round_down(token, size) + size;
    return min64(token, c->tokens.end);
}

// Others may be reading the reused pages, so those are left alone.
static bool load_chunk(const kv_sequence *sequence, const chunk *c, fault *why)
{
    attn_backend *backend = c->cache->budget->backend;
    attn_page_format format = kv_cache_page_format(c->cache, c->group);
    attn_span part = {next_token(sequence, c, c->tokens.begin, false)};
    bool ok = part.begin == c->tokens.end || read_chunk(sequence->offloaded, c, why);
    for (; ok && part.begin < c->tokens.end;
         part.begin = next_token(sequence, c, part.end, false)) {
        part.end = next_token(sequence, c, part.begin, true);
        int64_t count =
            attn_table_runs(&sequence->tables[c->group].view, format.page_size, part, c->runs);
        int64_t skipped = (part.begin - c->tokens.begin) * kv_cache_token_bytes(c->cache, c->group);
        ok = attn_write_tokens(backend, &format, c->runs, count, c->records + skipped, why);
    }
    return ok;
}

// A copy of the first `length` tokens. They come from a file or, if `from` is NULL, the sequence's
// pages. They go to a file or, if `to` is NULL, the pages. With no sequence they are only verified.
typedef struct {
    const kv_cache *cache;
    const kv_backing *from, *to;
    const kv_sequence *sequence;
    int64_t length;
} transfer;

static bool transfer_group(const transfer *t, int source, int64_t group, fault *why)
{
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): one end is always a file
    int64_t first = (t->from ? t->from : t->to)->first[group];
    int64_t stored = (t->from ? t->from->length : t->length) - first;
    int64_t stride = chunk_tokens(t->cache, group);
    int64_t max_tokens = min64(stride, stored);
    chunk c = {t->cache, group, .source = source};
    c.records = allocate(max_tokens * kv_cache_token_bytes(t->cache, group) + CHECKSUM_BYTES, 1,
                         "a chunk", why);
    c.runs = allocate(attn_table_max_runs(t->cache->config.page_size, max_tokens), sizeof *c.runs,
                      "a chunk", why);
    bool ok = c.records && c.runs;
    for (int64_t token = first; token < t->length && ok; token += stride) {
        c.tokens = (attn_span){token, min64(token + stride, t->length)};
        if (t->sequence && !t->to)
            ok = load_chunk(t->sequence, &c, why);
        else
            ok = (t->from ? read_chunk(t->from, &c, why) : read_pages(t->sequence, &c, why)) &&
                 (!t->to || write_chunk(t->to, &c, why));
    }
    free(c.records);
    free(c.runs);
    return ok;
}

static bool run_transfer(transfer t, fault *why)
{
    bool opens = t.from && t.from->open;
    int source = t.from ? t.from->descriptor : -1;
    if (opens && (source = t.from->open(t.from, why)) < 0)
        return false;
    bool ok = true;
    for (int64_t group = 0; group < t.cache->group_count && ok; group++)
        ok = transfer_group(&t, source, group, why);
    if (opens)
        close(source);
    return ok;
}

bool kv_file_load(const kv_sequence *sequence, fault *why)
{
    return run_transfer(
        (transfer){sequence->cache, sequence->offloaded, NULL, sequence, sequence->length}, why);
}

// ---- Reading one layer ----

// With less of a token in each layer, a system call for each token costs more than the whole chunk.
#define MIN_GATHERED_BYTES KIB

static bool gathers_layers(const kv_cache *cache, int64_t group)
{
    int64_t layers = cache->groups[group].layers;
    return layers > 1 && kv_cache_token_bytes(cache, group) / layers >= MIN_GATHERED_BYTES;
}

// layer_checksums is [groups that gather, their chunks, their layers]. 0 means not yet known.
static int64_t checksums_before(const kv_backing *backing, const kv_cache *cache, int64_t end)
{
    int64_t count = 0;
    for (int64_t group = 0; group < end; group++)
        if (gathers_layers(cache, group))
            count += cache->groups[group].layers *
                     ceil_div(backing->length - backing->first[group], chunk_tokens(cache, group));
    return count;
}

bool kv_file_prepare_layer(const kv_sequence *sequence, int64_t layer, int64_t *buffer_bytes,
                           fault *why)
{
    const kv_cache *cache = sequence->cache;
    kv_backing *backing = sequence->offloaded;
    int64_t group = cache->layers[layer].group;
    int64_t tokens = min64(chunk_tokens(cache, group), backing->length - backing->first[group]);
    *buffer_bytes = tokens * kv_cache_token_bytes(cache, group) + CHECKSUM_BYTES;
    if (!backing->layer_checksums)
        backing->layer_checksums = allocate(checksums_before(backing, cache, cache->group_count),
                                            CHECKSUM_BYTES, "checksums", why);
    return backing->layer_checksums != NULL;
}

static uint64_t layer_checksum(const chunk *c, int64_t index)
{
    int64_t pitch = kv_cache_token_bytes(c->cache, c->group);
    int64_t bytes = pitch / c->cache->groups[c->group].layers;
    uint64_t sum = 0;
    for (int64_t i = 0; i < attn_span_length(c->tokens); i++)
        sum = kv_checksum(c->records + i * pitch + index * bytes, bytes, sum);
    return sum;
}

// Like read_chunk, but only the group's layer `index` need be filled in.
static bool read_layer_of_chunk(const kv_backing *backing, const chunk *c, int64_t index,
                                fault *why)
{
    if (!gathers_layers(c->cache, c->group))
        return read_chunk(backing, c, why);
    int64_t layers = c->cache->groups[c->group].layers;
    int64_t number =
        (c->tokens.begin - backing->first[c->group]) / chunk_tokens(c->cache, c->group);
    _Atomic uint64_t *sums =
        backing->layer_checksums + checksums_before(backing, c->cache, c->group) + number * layers;
    uint64_t known = sums[index];
    if (!known) {
        bool ok = read_chunk(backing, c, why);
        for (int64_t each = 0; each < layers && ok; each++)
            sums[each] = layer_checksum(c, each);
        return ok;
    }
    attn_span place = place_in(backing, c);
    int64_t pitch = kv_cache_token_bytes(c->cache, c->group);
    for (int64_t at = index * (pitch / layers); at < attn_span_length(place); at += pitch)
        if (!kv_read_at(c->source, c->records + at, pitch / layers, place.begin + at, why))
            return false;
    return layer_checksum(c, index) == known || fail_checksum(place, why);
}

bool kv_file_read_layer(const kv_sequence *sequence, int64_t layer, attn_span *tokens, char *buffer,
                        attn_rows *records, fault *why)
{
    const kv_cache *cache = sequence->cache;
    const kv_backing *backing = sequence->offloaded;
    kv_layer at = cache->layers[layer];
    int64_t stride = chunk_tokens(cache, at.group);
    int64_t skipped = (tokens->begin - backing->first[at.group]) % stride;
    chunk c = {cache, at.group};
    c.records = buffer;
    c.tokens.begin = tokens->begin - skipped;
    c.tokens.end = min64(c.tokens.begin + stride, backing->length);
    tokens->end = min64(tokens->end, c.tokens.end);

    const attn_kv_shape *kv = &cache->groups[at.group].kv;
    int64_t pitch = kv_cache_token_bytes(cache, at.group);
    *records = (attn_rows){buffer + skipped * pitch + at.index * kv->heads * attn_record_bytes(kv),
                           pitch, attn_record_bytes(kv)};

    c.source = backing->open ? backing->open(backing, why) : backing->descriptor;
    bool ok = c.source >= 0 && read_layer_of_chunk(backing, &c, at.index, why);
    if (backing->open && c.source >= 0)
        close(c.source);
    return ok;
}

// ---- The header ----

enum { KV_HEADS, HEAD_DIM, V_HEAD_DIM, WINDOW, LATENT, LAYER_WORDS };

typedef struct kv_header {
    char magic[8];
    int64_t version;
    int64_t layers, groups, ids;
    int64_t dtype, format;
    float k_scale, v_scale;
    int64_t length, commits, lease_ms, saved_at_ns;
    char tenant[LABEL_BYTES], cache[LABEL_BYTES], fingerprint[LABEL_BYTES];
    char name[LABEL_BYTES], salt[LABEL_BYTES];
    // [layers, LAYER_WORDS]; each group's first token; the ids; the checksum of all before it.
    int64_t words[];
} kv_header;

_Static_assert(sizeof(kv_header) == 776, "the format has no padding");

static int64_t firsts_at(const kv_header *h)
{
    return h->layers * LAYER_WORDS;
}

static int64_t ids_at(const kv_header *h)
{
    return firsts_at(h) + h->groups;
}

static int64_t checksum_at(const kv_header *h)
{
    return ids_at(h) + h->ids;
}

static int64_t header_bytes(const kv_header *h)
{
    return (int64_t)sizeof *h + (checksum_at(h) + 1) * (int64_t)sizeof *h->words;
}

static uint64_t checksum_of(const kv_header *h)
{
    return kv_checksum(h, header_bytes(h) - (int64_t)sizeof *h->words, 0);
}

static void describe_backing(kv_backing *backing, const kv_header *h)
{
    backing->offset = header_bytes(h);
    backing->seed = (uint64_t)h->words[checksum_at(h)];
    backing->length = h->length;
    memcpy(backing->first, h->words + firsts_at(h), (size_t)h->groups * sizeof *backing->first);
}

static int64_t saturating_sum(int64_t a, int64_t b)
{
    return a + min64(b, INT64_MAX - a);
}

// ---- Writing ----

static kv_header fixed_header(const kv_sequence *sequence)
{
    const kv_config *config = &sequence->cache->config;
    return (kv_header){.magic = MAGIC,
                       .version = VERSION,
                       .layers = config->layer_count,
                       .groups = sequence->cache->group_count,
                       .ids = sequence->ids.count,
                       .dtype = config->dtype,
                       .format = config->format,
                       .k_scale = config->k_scale,
                       .v_scale = config->v_scale,
                       .length = sequence->length,
                       .commits = sequence->commits};
}

int64_t kv_file_bytes(const kv_sequence *sequence)
{
    kv_header h = fixed_header(sequence);
    int64_t bytes = header_bytes(&h);
    for (int64_t group = 0; group < h.groups; group++)
        bytes = saturating_sum(bytes,
                               kv_file_group_bytes(sequence->cache, group,
                                                   h.length - sequence->tables[group].first_token));
    return bytes;
}

static void encode_layer(int64_t *words, const kv_layer_shape *layer)
{
    words[KV_HEADS] = layer->kv_heads;
    words[HEAD_DIM] = layer->head_dim;
    words[V_HEAD_DIM] = layer->v_head_dim;
    words[WINDOW] = layer->window;
    words[LATENT] = layer->latent;
}

static void copy_label(char *to, const char *from)
{
    size_t bytes = strnlen(from, KV_MAX_LABEL_BYTES);
    memcpy(to, from, bytes);
    to[bytes] = 0;
}

bool kv_file_write(kv_backing *backing, const kv_sequence *sequence, const kv_labels *labels,
                   fault *why)
{
    kv_header fixed = fixed_header(sequence);
    kv_header *h = allocate(1, header_bytes(&fixed), "a file's header", why);
    if (!h)
        return false;
    *h = fixed;
    h->lease_ms = labels->lease_ms;
    h->saved_at_ns = labels->saved_at_ns;
    copy_label(h->tenant, labels->tenant);
    copy_label(h->cache, labels->cache);
    copy_label(h->fingerprint, labels->fingerprint);
    copy_label(h->name, labels->name);
    copy_label(h->salt, sequence->salt);
    for (int64_t layer = 0; layer < h->layers; layer++)
        encode_layer(h->words + layer * LAYER_WORDS, &sequence->cache->config.layers[layer]);
    for (int64_t group = 0; group < h->groups; group++)
        h->words[firsts_at(h) + group] = sequence->tables[group].first_token;
    if (h->ids > 0)
        memcpy(h->words + ids_at(h), sequence->ids.at, (size_t)h->ids * sizeof *h->words);
    h->words[checksum_at(h)] = (int64_t)checksum_of(h);

    describe_backing(backing, h);
    bool ok = kv_write_at(backing->descriptor, h, header_bytes(h), 0, why);
    free(h);
    transfer data = {sequence->cache, sequence->offloaded, backing, sequence, backing->length};
    return ok && run_transfer(data, why);
}

// ---- Reading ----

static bool within(int64_t value, int64_t low, int64_t high)
{
    return value >= low && value <= high;
}

static bool read_header(kv_file *file, int descriptor, int64_t file_bytes, fault *why)
{
    kv_header fixed = {0};
    if (!kv_read_at(descriptor, &fixed, min64(file_bytes, sizeof fixed), 0, why))
        return false;
    if (memcmp(fixed.magic, MAGIC, sizeof fixed.magic) != 0)
        return INVALID(why, "it is not an attnd snapshot");
    if (fixed.version > VERSION)
        return INVALID(why, "it has format version %ld, and attnd " ATTND_VERSION " reads up to %d",
                       fixed.version, VERSION);
    if (fixed.version < 1 || !within(fixed.layers, 1, KV_MAX_LAYERS) ||
        !within(fixed.groups, 1, fixed.layers) || !within(fixed.ids, 0, KV_MAX_TOKEN_IDS) ||
        header_bytes(&fixed) > file_bytes)
        return INVALID(why, "its header is damaged or cut short");

    kv_header *h = file->header = allocate(1, header_bytes(&fixed), "a file's header", why);
    if (!h)
        return false;
    *h = fixed;
    if (!kv_read_at(descriptor, h->words, header_bytes(h) - (int64_t)sizeof *h, sizeof *h, why))
        return false;
    return (uint64_t)h->words[checksum_at(h)] == checksum_of(h) ||
           INVALID(why, "its header is damaged: it fails its checksum");
}

// A temporary cache with the header's shapes. Creating it validates those, and groups the layers.
static kv_cache *temporary_cache(const kv_header *h, page_budget *budget, fault *why)
{
    if (!within(h->dtype, ATTN_F32, ATTN_BF16) || !within(h->format, ATTN_UNQUANTISED, ATTN_INT8)) {
        fault_set(why, FAULT_INVALID_ARGUMENT, "its dtype or format is unknown");
        return NULL;
    }
    kv_layer_shape layers[KV_MAX_LAYERS];
    for (int64_t layer = 0; layer < h->layers; layer++) {
        const int64_t *w = h->words + layer * LAYER_WORDS;
        layers[layer] =
            (kv_layer_shape){w[KV_HEADS], w[HEAD_DIM], w[V_HEAD_DIM], w[WINDOW], w[LATENT] != 0};
    }
    return kv_cache_create(budget,
                           &(kv_config){.dtype = (attn_dtype)h->dtype,
                                        .page_size = 1,
                                        .layers = layers,
                                        .layer_count = h->layers,
                                        .format = (attn_kv_format)h->format,
                                        .k_scale = h->k_scale,
                                        .v_scale = h->v_scale},
                           why);
}

// A valid checksum does not make these numbers safe, and kernels will trust them.
static bool check_extent(const kv_header *h, const kv_cache *cache, int64_t file_bytes, fault *why)
{
    bool valid = h->groups == cache->group_count && within(h->length, 0, ATTN_MAX_TOKENS) &&
                 within(h->commits, 0, INT64_MAX / 2) && h->lease_ms > 0;
    int64_t bytes = header_bytes(h);
    for (int64_t group = 0; group < h->groups && valid; group++) {
        int64_t first = h->words[firsts_at(h) + group];
        valid = within(first, 0, kv_cache_first_needed(cache, group, h->length));
        if (valid)
            bytes = saturating_sum(bytes, kv_file_group_bytes(cache, group, h->length - first));
    }
    if (!valid)
        return INVALID(why, "its header contradicts itself");
    return bytes == file_bytes ||
           INVALID(why, "it has %ld bytes, where its header calls for %ld", file_bytes, bytes);
}

static bool check_contents(kv_file *file, attn_backend *backend, int64_t file_bytes, fault *why)
{
    const kv_header *h = file->header;
    page_budget budget = {.backend = backend};
    kv_cache *cache = temporary_cache(h, &budget, why);
    if (!cache)
        return false;
    describe_backing(file->backing, h);
    file->shape = kv_file_shape(cache);
    bool ok = check_extent(h, cache, file_bytes, why) &&
              run_transfer((transfer){cache, file->backing, .length = h->length}, why);
    kv_cache_destroy(cache);
    return ok;
}

bool kv_file_open(kv_file *file, int descriptor, attn_backend *backend, fault *why)
{
    *file = (kv_file){0};
    struct stat status;
    bool ok = (fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode)) ||
              INVALID(why, "it is not a regular file");
    if (ok && read_header(file, descriptor, status.st_size, why))
        file->backing = kv_backing_create(descriptor, file->header->groups, why);
    else
        close(descriptor);
    if (!file->backing || !check_contents(file, backend, status.st_size, why)) {
        kv_file_close(file);
        return false;
    }
    close(descriptor);
    file->backing->descriptor = -1;
    const kv_header *h = file->header;
    file->labels = (kv_labels){.lease_ms = h->lease_ms, .saved_at_ns = h->saved_at_ns};
    copy_label(file->labels.tenant, h->tenant);
    copy_label(file->labels.cache, h->cache);
    copy_label(file->labels.fingerprint, h->fingerprint);
    copy_label(file->labels.name, h->name);
    return true;
}

void kv_file_close(kv_file *file)
{
    free(file->header);
    kv_backing_release(file->backing);
    *file = (kv_file){0};
}

bool kv_file_matches(const kv_file *file, const kv_cache *cache)
{
    const kv_header *h = file->header;
    const kv_config *config = &cache->config;
    bool fits = h->layers == config->layer_count && h->dtype == config->dtype &&
                h->format == config->format && h->k_scale == config->k_scale &&
                h->v_scale == config->v_scale;
    for (int64_t layer = 0; layer < h->layers && fits; layer++) {
        int64_t words[LAYER_WORDS];
        encode_layer(words, &config->layers[layer]);
        fits = memcmp(words, h->words + layer * LAYER_WORDS, sizeof words) == 0;
    }
    return fits;
}

uint64_t kv_file_shape(const kv_cache *cache)
{
    const kv_config *config = &cache->config;
    float scales[] = {config->k_scale + 0.0F, config->v_scale + 0.0F}; // so that -0 hashes as 0
    uint64_t hash =
        kv_checksum(scales, sizeof scales, (uint64_t)config->dtype << 8 | config->format);
    for (int64_t layer = 0; layer < config->layer_count; layer++) {
        int64_t words[LAYER_WORDS];
        encode_layer(words, &config->layers[layer]);
        hash = kv_checksum(words, sizeof words, hash);
    }
    return hash;
}

kv_sequence *kv_file_create_sequence(const kv_file *file, kv_cache *cache, fault *why)
{
    const kv_header *h = file->header;
    kv_sequence *sequence = kv_sequence_create(cache, why);
    if (!sequence || !kv_sequence_extend(sequence, 0, h->words + ids_at(h), h->ids, why)) {
        kv_sequence_close(sequence);
        return NULL;
    }
    copy_label(sequence->salt, h->salt);
    sequence->commits = h->commits;
    if (h->length > 0)
        kv_sequence_offload(sequence, kv_backing_retain(file->backing));
    return sequence;
}
