#include "server/rpc/decode.h"

#include <stdalign.h>

#include "proto/fields.h"
#include "proto/frame.h"

#define CHUNK_BYTES (8 * KIB)
// A one-byte varint decodes to eight bytes; no well-formed request grows by more.
#define ARENA_BUDGET (9 * FRAME_MAX_MESSAGE_BYTES)

typedef struct arena_chunk {
    struct arena_chunk *older;
    int64_t used, capacity;
    alignas(max_align_t) char data[];
} arena_chunk;

static void *arena_allocate(void *context, size_t size)
{
    arena *memory = context;
    int64_t bytes =
        round_up((int64_t)(size > ARENA_BUDGET ? ARENA_BUDGET + 1 : size), alignof(max_align_t));
    memory->bytes += bytes;
    arena_chunk *chunk = memory->chunks;
    if (!chunk || bytes > chunk->capacity - chunk->used) {
        int64_t capacity = max64(bytes, CHUNK_BYTES);
        fault ignored;
        chunk =
            memory->bytes <= ARENA_BUDGET
                ? block_cache_alloc_dirty(memory->block_cache, (int64_t)sizeof *chunk + capacity,
                                          "a message", &ignored)
                : NULL;
        if (!chunk) {
            memory->exhausted = true;
            return NULL;
        }
        *chunk = (arena_chunk){.older = memory->chunks, .capacity = capacity};
        memory->chunks = chunk;
    }
    chunk->used += bytes;
    return chunk->data + chunk->used - bytes;
}

static void arena_ignore(void *context, void *pointer)
{
    (void)context, (void)pointer;
}

void arena_reset(arena *memory)
{
    for (arena_chunk *chunk = memory->chunks, *older; chunk; chunk = older) {
        older = chunk->older;
        block_cache_release(chunk);
    }
    *memory = (arena){memory->block_cache};
}

Attnd__Request *decode_request(arena *memory, const uint8_t *bytes, int64_t count, fault *why)
{
    ProtobufCAllocator allocator = {arena_allocate, arena_ignore, memory};
    Attnd__Request *request = attnd__request__unpack(&allocator, (size_t)count, bytes);
    if (!request && memory->exhausted)
        fault_set(why, FAULT_RESOURCE_EXHAUSTED,
                  "a message of %ld bytes takes too much memory to decode", count);
    else if (!request)
        fault_set(why, FAULT_PROTOCOL, "a frame's %ld message bytes are not an attnd.Request",
                  count);
    return request;
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the schema, which is not recursive
bool decode_check_known(const ProtobufCMessage *message, fault *why)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;
    if (message->n_unknown_fields > 0)
        return FAIL(why, FAULT_UNSUPPORTED,
                    "%s has a field %u that attnd " ATTND_VERSION " does not know", type->name,
                    message->unknown_fields[0].tag);
    for (unsigned i = 0; i < type->n_fields; i++) {
        if (type->fields[i].type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        field_values values = field_read(message, &type->fields[i]);
        for (size_t j = 0; j < values.count; j++)
            if (!decode_check_known(((const ProtobufCMessage *const *)values.at)[j], why))
                return false;
    }
    return true;
}

bool decode_dtype(Attnd__Dtype wire, const char *what, attn_dtype *dtype, fault *why)
{
    switch (wire) {
    case ATTND__DTYPE__FLOAT32:
        *dtype = ATTN_F32;
        return true;
    case ATTND__DTYPE__FLOAT16:
        *dtype = ATTN_F16;
        return true;
    case ATTND__DTYPE__BFLOAT16:
        *dtype = ATTN_BF16;
        return true;
    case ATTND__DTYPE__BOOL:
        *dtype = ATTN_BOOL;
        return true;
    case ATTND__DTYPE__FLOAT8_E4M3:
        *dtype = ATTN_FP8;
        return true;
    default:
        return INVALID(
            why, "%s has dtype %d; it must be FLOAT32, FLOAT16, BFLOAT16, BOOL or FLOAT8_E4M3",
            what, (int)wire);
    }
}
