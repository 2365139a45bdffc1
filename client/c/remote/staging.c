#include "client/c/remote/staging.h"

#include <stdlib.h>
#include <string.h>

#include "attn/cuda/gather.h"
#include "base/arith.h"
#include "client/c/memory/region_memory.h"

#define HOST_ALIGNMENT 64
#define DEVICE_ALIGNMENT 256
#define VECTOR_BYTES 16 // the kernels' fast loads need rows that are aligned to this
// A GPU copies this much in less time than the driver takes to queue one more piece.
#define MAX_GAP_BYTES MIB
// Less than the 2 MiB in which a GPU maps memory, so a range whose ends are mapped has no hole.
#define MAX_GATHERED_BYTES MIB
#define SMALLEST_PAGE_BYTES 4096
// An output that spans more than this many times its size is not touched: its gaps would cost more.
#define MAX_TOUCHED_SPAN_RATIO 4

_Static_assert((int)ATTND_FLOAT32 == ATTND__DTYPE__FLOAT32 &&
                   (int)ATTND_FLOAT16 == ATTND__DTYPE__FLOAT16 &&
                   (int)ATTND_BFLOAT16 == ATTND__DTYPE__BFLOAT16 &&
                   (int)ATTND_BOOL == ATTND__DTYPE__BOOL &&
                   (int)ATTND_FLOAT8_E4M3 == ATTND__DTYPE__FLOAT8_E4M3,
               "dtypes are sent by number");

// ---- Copies within a GPU ----

// The driver copies ranges of bytes, not strided tensors. So a copy keeps its tensor's strides, and
// an input is copied with its gaps, which makes nearly every tensor a single range. Inputs whose
// ranges overlap or adjoin, as the slices of a fused QKV projection do, share one copy. A tensor is
// split into pieces only at huge gaps, or at an output's gaps, which must not be written.

// Lists the axes that are neither broadcast nor of size 1, by ascending stride. Returns the count.
static int sort_axes(const attnd_tensor *tensor, int *order)
{
    int count = 0;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 1 || tensor->strides[axis] == 0)
            continue;
        int at = count++;
        for (; at > 0 && labs(tensor->strides[order[at - 1]]) > labs(tensor->strides[axis]); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
    return count;
}

// Returns false if the tensor or its copy is larger than any GPU's memory.
static bool plan_device_copy(attnd_tensor *tensor, device_copy *t)
{
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] > 1 &&
            (tensor->strides[axis] < -MAX_TENSOR_BYTES || tensor->strides[axis] > MAX_TENSOR_BYTES))
            return false;
    int64_t size = element_size(tensor->dtype);
    int order[MAX_RANK];
    int axes = sort_axes(tensor, order);
    for (int i = 0; i < axes; i++) {
        int64_t count = tensor->shape[order[i]];
        int64_t stride = tensor->strides[order[i]] * size;
        if (count > MAX_TENSOR_BYTES / max64(labs(stride), t->pieces * t->bytes))
            return false;
        if (t->outer_axes == 0 && labs(stride) - t->bytes <= (t->is_output ? 0 : MAX_GAP_BYTES)) {
            t->begin += min64(stride, 0) * (count - 1);
            t->bytes += labs(stride) * (count - 1);
        } else {
            tensor->strides[order[i]] = t->pieces * t->bytes / size;
            t->pieces *= count;
            t->counts[t->outer_axes] = count;
            t->strides[t->outer_axes++] = stride;
        }
    }
    return true;
}

// Whether `second` starts where `first` ends, and would be as well aligned in their one copy.
static bool adjoins(const device_copy *first, const device_copy *second)
{
    return (uintptr_t)first->begin + (uintptr_t)first->bytes == (uintptr_t)second->begin &&
           first->bytes % VECTOR_BYTES == 0 && gpu_is_one_allocation(first->begin, second->begin);
}

// Widens `into` to cover `t` too, if both are inputs in one piece and they overlap or adjoin.
static bool merge_copies(device_copy *into, const device_copy *t)
{
    if (into->is_output || t->is_output || into->outer_axes > 0 || t->outer_axes > 0)
        return false;
    int64_t ahead = (int64_t)((uintptr_t)t->begin - (uintptr_t)into->begin);
    if ((ahead >= into->bytes || -ahead >= t->bytes) && !adjoins(into, t) && !adjoins(t, into))
        return false;
    into->bytes = max64(into->bytes, ahead + t->bytes) - min64(ahead, 0);
    into->begin += min64(ahead, 0);
    return true;
}

// Plans the copy of a tensor that is not empty, and rewrites its strides to be the copy's.
static device_copy *add_device_copy(staging *s, attnd_tensor *tensor, const char *name,
                                    bool is_output, fault *why)
{
    device_copy planned = {.begin = tensor->data,
                           .bytes = element_size(tensor->dtype),
                           .pieces = 1,
                           .is_output = is_output};
    if (!plan_device_copy(tensor, &planned)) {
        fault_set(why, FAULT_RESOURCE_EXHAUSTED, "%s is too large to copy", name);
        return NULL;
    }
    for (device_copy *t = s->gpu_copies; t < s->gpu_copies + s->gpu_copy_count; t++)
        if (merge_copies(t, &planned))
            return t;
    s->gpu_copies[s->gpu_copy_count] = planned;
    return &s->gpu_copies[s->gpu_copy_count++];
}

static heap_block *block_of_device_copies(const staging *s)
{
    return s->via_host ? s->outputs.block : s->on_gpu.block;
}

// The address in the block of the copy of the tensor that starts at `data`.
static char *address_of_copy(const staging *s, const device_copy *t, const void *data)
{
    return heap_locate(block_of_device_copies(s)).memory + t->offset +
           ((const char *)data - t->begin);
}

static char *find_piece(const device_copy *t, int64_t index)
{
    char *piece = t->begin;
    for (int axis = 0; axis < t->outer_axes; axis++) {
        piece += index % t->counts[axis] * t->strides[axis];
        index /= t->counts[axis];
    }
    return piece;
}

// The driver would refuse to copy a tensor that leaves its allocation, and a kernel would fault.
static bool can_gather(const device_copy *t)
{
    return !t->is_output && t->pieces == 1 && t->bytes <= MAX_GATHERED_BYTES &&
           ((uintptr_t)t->begin | (uintptr_t)t->bytes) % sizeof(cuda_word) == 0 &&
           gpu_is_one_allocation(t->begin, t->begin + t->bytes - 1);
}

// Queues the small inputs as one launch, if there are several. Returns them, with bit i for copy i.
static uint32_t gather_inputs(const staging *s)
{
    cuda_gather gather = {.count = 0};
    uint32_t gathered = 0;
    for (int i = 0; i < s->gpu_copy_count && gather.count < CUDA_GATHER_RANGES; i++) {
        const device_copy *t = &s->gpu_copies[i];
        if (!can_gather(t))
            continue;
        gathered |= 1U << i;
        gather.ranges[gather.count++] = (cuda_gather_range){
            (const cuda_word *)t->begin, (cuda_word *)address_of_copy(s, t, t->begin),
            (int32_t)(t->bytes / (int64_t)sizeof(cuda_word))};
    }
    return gather.count > 1 && cuda_gather_launch(s->where.device, s->where.stream, &gather)
               ? gathered
               : 0;
}

static bool queue_copies(const staging *s, bool outputs, fault *why)
{
    uint32_t gathered = outputs || s->gpu_copy_count < 2 ? 0 : gather_inputs(s);
    for (const device_copy *t = s->gpu_copies; t < s->gpu_copies + s->gpu_copy_count; t++) {
        if (t->is_output != outputs || gathered >> (t - s->gpu_copies) & 1)
            continue;
        for (int64_t i = 0; i < t->pieces; i++) {
            char *original = find_piece(t, i);
            char *copy = address_of_copy(s, t, t->begin) + i * t->bytes;
            if (!(s->via_host ? gpu_upload : gpu_copy)(s->where, outputs ? original : copy,
                                                       outputs ? copy : original, t->bytes, why))
                return false;
        }
    }
    return true;
}

// ---- Planning ----

// A reference to the heap block that holds the whole tensor, if the tensor can be used in place. An
// output that overlaps an input cannot: the daemon would overwrite what it has yet to read.
static heap_block *find_in_heap(const staging *s, const staged_tensor *t)
{
    for (const staged_tensor *other = s->tensors; other < t && t->original->is_output; other++)
        if (!other->original->is_output && other->in_place &&
            tensor_spans_overlap(t->original->span, other->original->span))
            return NULL;
    return s->heap->shared && t->original->span.begin
               ? heap_find(s->heap, t->original->span.begin, t->original->span.end)
               : NULL;
}

// Gives the copy its strides and its offset in the area.
static bool plan_host_copy(staged_tensor *t, staging_area *area, fault *why)
{
    int64_t bytes;
    if (!tensor_plan_copy(t->original, &t->sent, &bytes, why))
        return false;
    t->offset = area->bytes;
    area->bytes += round_up(bytes, HOST_ALIGNMENT);
    return true;
}

// For a tensor that is not empty: finds its location, and plans its copy if it needs one.
static bool plan_tensor(staging *s, staged_tensor *t, fault *why)
{
    location found;
    t->in_place = find_in_heap(s, t);
    if (t->in_place)
        found = heap_locate(t->in_place).where;
    else if (!gpu_locate(t->original->view.data, &found, why))
        return false;
    if (!found.on_gpu)
        return t->in_place ||
               plan_host_copy(t, t->original->is_output ? &s->outputs : &s->inputs, why);

    if (!location_add(&s->where, found, t->original->name, why))
        return false;
    if (s->via_host) {
        heap_release(t->in_place);
        t->in_place = NULL;
    }
    if (!t->in_place)
        t->gpu_copy = add_device_copy(s, &t->sent, t->original->name, t->original->is_output, why);
    if (t->gpu_copy && s->via_host) {
        t->gpu_copy->offset = s->outputs.bytes;
        s->outputs.bytes += round_up(t->gpu_copy->pieces * t->gpu_copy->bytes, HOST_ALIGNMENT);
    }
    return t->in_place || t->gpu_copy;
}

bool staging_add(staging *s, tensor_role role, const attnd_tensor *tensor, const char *name,
                 Attnd__Tensor **wire, fault *why)
{
    *wire = NULL;
    if (tensor_is_absent(tensor))
        return true;
    const call_tensor *original = tensor_list_add(&s->originals, role, tensor, name, why);
    if (!original)
        return false;

    staged_tensor *t = &s->tensors[s->count++];
    *t = (staged_tensor){.original = original, .sent = *tensor, .wire = ATTND__TENSOR__INIT};
    t->wire.dtype = (Attnd__Dtype)tensor->dtype;
    t->wire.n_shape = t->wire.n_strides = (size_t)tensor->rank;
    t->wire.shape = t->sent.shape;
    t->wire.strides = t->sent.strides;
    *wire = &t->wire;

    return tensor_is_empty(tensor) || plan_tensor(s, t, why);
}

// ---- Copying ----

static heap_block *block_of(const staging *s, const staged_tensor *t)
{
    if (t->in_place)
        return t->in_place;
    return t->gpu_copy              ? block_of_device_copies(s)
           : t->original->is_output ? s->outputs.block
                                    : s->inputs.block;
}

static bool allocate_area(staging *s, staging_area *area, fault *why)
{
    location where = area == &s->on_gpu ? s->where : ON_HOST;
    if (area->bytes && !area->block)
        area->block = heap_allocate(s->heap, FOR_STAGING, where, area->bytes, why);
    return area->block || !area->bytes;
}

static bool is_written_in_place_on_host(const staged_tensor *t)
{
    return t->original->is_output && t->in_place && !heap_locate(t->in_place).where.on_gpu;
}

// The bytes of host memory that the call will write, which count against the process's cgroup.
static int64_t bytes_written(const staging *s)
{
    int64_t bytes = s->inputs.bytes + s->outputs.bytes;
    for (const staged_tensor *t = s->tensors; t < s->tensors + s->count; t++)
        if (is_written_in_place_on_host(t))
            bytes += (int64_t)tensor_bytes(&t->original->view);
    return bytes;
}

bool staging_allocate(staging *s, fault *why)
{
    s->on_gpu.bytes = 0;
    for (device_copy *t = s->gpu_copies; !s->via_host && t < s->gpu_copies + s->gpu_copy_count;
         t++) {
        t->offset = s->on_gpu.bytes;
        s->on_gpu.bytes += round_up(t->pieces * t->bytes, DEVICE_ALIGNMENT);
    }
    return host_memory_check_fits(bytes_written(s), why) && allocate_area(s, &s->inputs, why) &&
           allocate_area(s, &s->outputs, why) && allocate_area(s, &s->on_gpu, why);
}

static bool is_copied_on_host(const staged_tensor *t)
{
    return !t->in_place && !t->gpu_copy && !tensor_is_empty(&t->original->view);
}

bool staging_copy_in(staging *s, fault *why)
{
    const heap *h = s->heap;
    for (staged_tensor *t = s->tensors; t < s->tensors + s->count; t++) {
        if (tensor_is_empty(&t->original->view))
            continue;
        heap_address place = heap_locate(block_of(s, t));
        if (t->gpu_copy)
            t->sent.data = address_of_copy(s, t->gpu_copy, t->original->view.data);
        else if (!t->in_place)
            t->sent.data = place.memory + t->offset;
        t->wire.region = h->shared ? place.region : 0;
        t->wire.offset =
            (uint64_t)((char *)t->sent.data - place.memory + (h->shared ? place.offset : 0));
        if (!t->original->is_output && is_copied_on_host(t))
            tensor_copy(&t->sent, &t->original->view);
    }
    return !s->where.on_gpu || (queue_copies(s, false, why) && gpu_synchronize(s->where, why));
}

// Reading a page of shared memory allocates it.
static void touch(const volatile char *begin, int64_t bytes)
{
    for (int64_t at = 0; at < bytes; at += SMALLEST_PAGE_BYTES)
        (void)begin[at];
    (void)begin[bytes - 1];
}

void staging_touch_outputs(const staging *s)
{
    if (s->outputs.block)
        touch(heap_locate(s->outputs.block).memory, s->outputs.bytes);
    for (const staged_tensor *t = s->tensors; t < s->tensors + s->count; t++) {
        int64_t bytes = t->original->span.end - t->original->span.begin;
        if (is_written_in_place_on_host(t) &&
            (double)bytes <= MAX_TOUCHED_SPAN_RATIO * tensor_bytes(&t->original->view))
            touch(t->original->span.begin, bytes);
    }
}

bool staging_copy_out(const staging *s, fault *why)
{
    for (const staged_tensor *t = s->tensors; t < s->tensors + s->count; t++)
        if (t->original->is_output && is_copied_on_host(t))
            tensor_copy(&t->original->view, &t->sent);
    return queue_copies(s, true, why);
}

void staging_blame_refused_region(const staging *s, fault *why)
{
    for (int i = 0; i < s->count; i++) {
        heap_block *block = block_of(s, &s->tensors[i]);
        if (block && heap_is_refused(block, why))
            return;
    }
}

void staging_release(staging *s)
{
    for (int i = 0; i < s->count; i++)
        heap_release(s->tensors[i].in_place);
    heap_release(s->inputs.block);
    heap_release(s->outputs.block);
    heap_release(s->on_gpu.block);
    s->count = s->originals.count = s->gpu_copy_count = 0;
    s->inputs = s->outputs = s->on_gpu = (staging_area){0};
}
