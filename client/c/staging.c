#include "client/c/staging.h"

#include <string.h>

#include "base/arith.h"

#define RANK 4
#define ALIGNMENT 64
#define MAX_TENSOR_BYTES ((int64_t)1 << 46)

_Static_assert((int)ATTND_FLOAT32 == ATTND__DTYPE__FLOAT32 &&
                   (int)ATTND_FLOAT16 == ATTND__DTYPE__FLOAT16 &&
                   (int)ATTND_BFLOAT16 == ATTND__DTYPE__BFLOAT16 &&
                   (int)ATTND_BOOL == ATTND__DTYPE__BOOL,
               "dtypes are sent by number");

static int64_t element_size(const attnd_tensor *tensor)
{
    return tensor->dtype == ATTND_FLOAT32 ? 4 : tensor->dtype == ATTND_BOOL ? 1 : 2;
}

static bool is_empty(const attnd_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0)
            return true;
    return false;
}

// Only what copying needs. The daemon judges the rest.
static bool check(const attnd_tensor *tensor, const char *name, fault *why)
{
    if (tensor->rank < 1 || tensor->rank > RANK)
        return INVALID(why, "%s has %d axes; it must have 1 to %d", name, tensor->rank, RANK);
    if (tensor->dtype < ATTND_FLOAT32 || tensor->dtype > ATTND_BOOL)
        return INVALID(why, "%s has dtype %d, which is no attnd_dtype", name, tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0)
            return INVALID(why, "%s has the negative size %ld", name, tensor->shape[axis]);
    return tensor->data || is_empty(tensor) || INVALID(why, "%s has elements but no data", name);
}

// A reference to the block of the heap that holds the whole tensor, if there is one.
static heap_block *find_home(const heap *h, const attnd_tensor *tensor)
{
    int64_t low = 0;
    int64_t high = 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (!add_product(tensor->strides[axis] < 0 ? &low : &high, tensor->strides[axis],
                         tensor->shape[axis] - 1))
            return NULL;
    if (low < -MAX_TENSOR_BYTES || high > MAX_TENSOR_BYTES)
        return NULL;
    const char *data = tensor->data;
    return heap_find(h, data + low * element_size(tensor),
                     data + (high + 1) * element_size(tensor));
}

// The last axis goes innermost, as the kernels like it. The others keep the order that they have in
// memory, so that a transposed tensor is still copied in one piece.
static void order_axes(staged_tensor *t)
{
    const int64_t *strides = t->own.strides;
    for (int i = 0; i < t->own.rank; i++) {
        int axis = t->own.rank - 1 - i;
        int at = i;
        for (; at > 1 && strides[t->order[at - 1]] > strides[axis]; at--)
            t->order[at] = t->order[at - 1];
        t->order[at] = axis;
    }
}

// Gives the copy its strides and its place in the area. A broadcast axis stays one.
static bool lay_out(staged_tensor *t, staging_area *area, const char *name, fault *why)
{
    int64_t elements = is_empty(&t->own) ? 0 : 1;
    order_axes(t);
    for (int i = 0; i < t->own.rank; i++) {
        int axis = t->order[i];
        if (t->own.strides[axis] == 0)
            continue;
        t->sent.strides[axis] = elements;
        if (__builtin_mul_overflow(elements, t->own.shape[axis], &elements) ||
            elements > MAX_TENSOR_BYTES)
            return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "%s is too large to copy", name);
    }
    t->offset = area->bytes;
    area->bytes += round_up(elements * element_size(&t->own), ALIGNMENT);
    return true;
}

bool staging_add(staging *s, heap *h, const attnd_tensor *tensor, const char *name, bool is_output,
                 Attnd__Tensor **wire, fault *why)
{
    *wire = NULL;
    if (tensor->rank == 0 && !tensor->data)
        return true;
    if (!check(tensor, name, why))
        return false;

    staged_tensor *t = &s->tensors[s->count++];
    *t = (staged_tensor){
        .own = *tensor, .sent = *tensor, .is_output = is_output, .wire = ATTND__TENSOR__INIT};
    t->wire.dtype = (Attnd__Dtype)tensor->dtype;
    t->wire.n_shape = t->wire.n_strides = (size_t)tensor->rank;
    t->wire.shape = t->sent.shape;
    t->wire.strides = t->sent.strides;
    *wire = &t->wire;

    t->home = h->shared && !is_empty(tensor) ? find_home(h, tensor) : NULL;
    return t->home || lay_out(t, is_output ? &s->outputs : &s->inputs, name, why);
}

// Strides are in bytes.
typedef struct {
    int64_t count, to, from;
} copy_axis;

static inline void copy_run(char *to, const char *from, copy_axis run, int64_t size)
{
    if (run.to == size && run.from == size) {
        memcpy(to, from, (size_t)(run.count * size));
    } else if (size == 1) {
        for (int64_t i = 0; i < run.count; i++)
            to[i * run.to] = from[i * run.from];
    } else if (size == 2) {
        for (int64_t i = 0; i < run.count; i++)
            memcpy(to + i * run.to, from + i * run.from, 2);
    } else {
        for (int64_t i = 0; i < run.count; i++)
            memcpy(to + i * run.to, from + i * run.from, 4);
    }
}

static void copy_tensor(const attnd_tensor *to, const attnd_tensor *from, const int *order)
{
    // From the innermost out, joining the axes that continue one another in both tensors.
    int64_t size = element_size(to);
    copy_axis axes[RANK] = {{1, size, size}, {1, 0, 0}, {1, 0, 0}, {1, 0, 0}};
    copy_axis *last = axes;
    for (int i = 0; i < to->rank; i++) {
        int axis = order[i];
        if (to->shape[axis] == 1 || to->strides[axis] == 0)
            continue;
        copy_axis next = {to->shape[axis], to->strides[axis] * size, from->strides[axis] * size};
        if (last->count == 1)
            *last = next;
        else if (next.to == last->count * last->to && next.from == last->count * last->from)
            last->count *= next.count;
        else
            *++last = next;
    }

    for (int64_t i = 0; i < axes[3].count; i++)
        for (int64_t j = 0; j < axes[2].count; j++)
            for (int64_t k = 0; k < axes[1].count; k++)
                copy_run((char *)to->data + i * axes[3].to + j * axes[2].to + k * axes[1].to,
                         (char *)from->data + i * axes[3].from + j * axes[2].from +
                             k * axes[1].from,
                         axes[0], size);
}

static heap_block *block_of(const staging *s, const staged_tensor *t)
{
    return t->home ? t->home : t->is_output ? s->outputs.block : s->inputs.block;
}

static bool allocate_area(staging_area *area, heap *h, fault *why)
{
    area->block = area->bytes ? heap_allocate(h, area->bytes, why) : NULL;
    return area->block || !area->bytes;
}

bool staging_copy_in(staging *s, heap *h, fault *why)
{
    if (!allocate_area(&s->inputs, h, why) || !allocate_area(&s->outputs, h, why))
        return false;
    for (staged_tensor *t = s->tensors; t < s->tensors + s->count; t++) {
        if (is_empty(&t->own))
            continue;
        heap_place place = heap_place_of(block_of(s, t));
        if (!t->home)
            t->sent.data = place.memory + t->offset;
        t->wire.region = h->shared ? place.region : 0;
        t->wire.offset =
            (uint64_t)((char *)t->sent.data - place.memory + (h->shared ? place.offset : 0));
        if (!t->home && !t->is_output)
            copy_tensor(&t->sent, &t->own, t->order);
    }
    return true;
}

void staging_copy_out(const staging *s)
{
    for (const staged_tensor *t = s->tensors; t < s->tensors + s->count; t++)
        if (t->is_output && !t->home && !is_empty(&t->own))
            copy_tensor(&t->own, &t->sent, t->order);
}

void staging_explain(const staging *s, fault *why)
{
    for (int i = 0; i < s->count; i++) {
        const staged_tensor *t = &s->tensors[i];
        heap_block *block = block_of(s, t);
        if (block && heap_refusal(block, why))
            return;
    }
}

void staging_release(staging *s)
{
    for (int i = 0; i < s->count; i++)
        heap_release(s->tensors[i].home);
    heap_release(s->inputs.block);
    heap_release(s->outputs.block);
    s->count = 0;
    s->inputs = s->outputs = (staging_area){0};
}
