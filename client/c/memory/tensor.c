#include "client/c/memory/tensor.h"

#include "base/arith.h"

// ---- Checks ----

bool tensor_is_empty(const attnd_tensor *tensor)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0)
            return true;
    return false;
}

static bool check_tensor(const attnd_tensor *tensor, const char *name, fault *why)
{
    if (tensor->rank < 1 || tensor->rank > MAX_RANK)
        return INVALID(why, "%s has %d axes; it must have 1 to %d", name, tensor->rank, MAX_RANK);
    if (tensor->dtype < ATTND_FLOAT32 || tensor->dtype > ATTND_FLOAT8_E4M3)
        return INVALID(why, "%s has dtype %d, which is no attnd_dtype", name, tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0)
            return INVALID(why, "%s has the negative size %ld", name, tensor->shape[axis]);
    return tensor->data || tensor_is_empty(tensor) ||
           INVALID(why, "%s has elements but no data", name);
}

static tensor_span span_of(const attnd_tensor *tensor)
{
    int64_t low = 0;
    int64_t high = 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (!add_product(tensor->strides[axis] < 0 ? &low : &high, tensor->strides[axis],
                         tensor->shape[axis] - 1))
            return (tensor_span){0};
    if (low < -MAX_TENSOR_BYTES || high > MAX_TENSOR_BYTES)
        return (tensor_span){0};
    const char *data = tensor->data;
    return (tensor_span){data + low * element_size(tensor->dtype),
                         data + (high + 1) * element_size(tensor->dtype)};
}

double tensor_bytes(const attnd_tensor *tensor)
{
    double bytes = (double)element_size(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++)
        bytes *= (double)tensor->shape[axis];
    return bytes;
}

// Whether two outputs are sure to overlap. Overlapping spans are not proof: slices of a fused
// gradient interleave.
static bool must_overlap(const call_tensor *a, const call_tensor *b)
{
    if (!tensor_spans_overlap(a->span, b->span))
        return false;
    const char *begin = a->span.begin < b->span.begin ? a->span.begin : b->span.begin;
    const char *end = a->span.end > b->span.end ? a->span.end : b->span.end;
    return a->view.data == b->view.data ||
           tensor_bytes(&a->view) + tensor_bytes(&b->view) > (double)(end - begin);
}

static bool check_output(const tensor_list *tensors, const call_tensor *t, fault *why)
{
    if (t->span.begin && tensor_bytes(&t->view) > (double)(t->span.end - t->span.begin))
        return INVALID(why,
                       "%s has more elements than its strides have room for; an output's elements "
                       "must not overlap",
                       t->name);
    for (const call_tensor *other = tensors->at; other < t; other++)
        if (other->is_output && must_overlap(t, other))
            return INVALID(why, "%s and %s overlap; outputs must not", other->name, t->name);
    return true;
}

const call_tensor *tensor_list_add(tensor_list *tensors, tensor_role role,
                                   const attnd_tensor *tensor, const char *name, fault *why)
{
    if (!check_tensor(tensor, name, why))
        return NULL;
    call_tensor *t = &tensors->at[tensors->count++];
    *t = (call_tensor){name, *tensor, tensor_is_empty(tensor) ? (tensor_span){0} : span_of(tensor),
                       role == TENSOR_OUTPUT};
    return !t->is_output || check_output(tensors, t, why) ? t : NULL;
}

// ---- Copies ----

// The axes of a copy, from the innermost out. The last axis goes innermost, where the kernels are
// fastest. The others keep the order that they have in memory, so that a transposed tensor is still
// copied in one piece.
static void order_axes(const attnd_tensor *tensor, int *order)
{
    for (int i = 0; i < tensor->rank; i++) {
        int axis = tensor->rank - 1 - i;
        int at = i;
        for (; at > 1 && tensor->strides[order[at - 1]] > tensor->strides[axis]; at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

bool tensor_plan_copy(const call_tensor *original, attnd_tensor *copy, int64_t *bytes, fault *why)
{
    int order[MAX_RANK];
    int64_t elements = 1;
    *copy = original->view;
    order_axes(copy, order);
    for (int i = 0; i < copy->rank; i++) {
        int axis = order[i];
        if (copy->strides[axis] == 0)
            continue;
        copy->strides[axis] = elements;
        if (__builtin_mul_overflow(elements, copy->shape[axis], &elements) ||
            elements > MAX_TENSOR_BYTES)
            return FAIL(why, FAULT_RESOURCE_EXHAUSTED, "%s is too large to copy", original->name);
    }
    *bytes = elements * element_size(copy->dtype);
    return true;
}

// Strides are in bytes.
typedef struct {
    int64_t count, to, from; // the size, and the strides in the destination and the source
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

void tensor_copy(const attnd_tensor *to, const attnd_tensor *from)
{
    int order[MAX_RANK];
    order_axes(to, order);
    // From the innermost out, joining the axes that continue one another in both tensors.
    int64_t size = element_size(to->dtype);
    copy_axis axes[MAX_RANK] = {{1, size, size}, {1, 0, 0}, {1, 0, 0}, {1, 0, 0}};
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
