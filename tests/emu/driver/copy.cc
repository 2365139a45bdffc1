#include "tests/emu/driver/copy.h"

#include <cinttypes>
#include <cstring>

#include "tests/emu/driver/capture.h"
#include "tests/emu/driver/stream.h"
#include "tests/emu/machine/address_space.h"
#include "tests/emu/machine/report.h"

using namespace emu;

namespace
{

// Calls visit(region, address, bytes) for each part of a range, which may span adjacent mappings.
// Returns false if a part is in no region, or as soon as `visit` does.
template <class Visit> bool for_each_part(uintptr_t address, size_t size, Visit visit)
{
    while (size > 0) {
        const Region *region = address_space.find(address);
        if (!region)
            return false;
        size_t bytes = std::min(size, region->address + region->size - address);
        if ((bytes < size && region->kind != Region::Kind::mapped) ||
            !visit(*region, address, bytes))
            return false;
        address += bytes;
        size -= bytes;
    }
    return true;
}

// At the call, a pool's memory may be waiting for its stream to reach the allocation.
bool is_allocated(uintptr_t address, size_t size, uint32_t Region::*rights)
{
    return for_each_part(address, size, [&](const Region &region, uintptr_t, size_t) {
        return region.kind == Region::Kind::pooled ? !region.freeing : region.*rights != 0;
    });
}

constexpr size_t piece_bytes = 64 << 10;

// Moves a piece at a time by move(offset, bytes), so that a long copy can be interrupted.
template <class Move>
CUresult issue_in_pieces(const Call &call, Stream &stream, const char *what, uintptr_t address,
                         size_t size, Move move)
{
    Work work = [=, done = size_t{0}](Deadline deadline) mutable {
        while (done < size) {
            size_t bytes = std::min(piece_bytes, size - done);
            if (!move(done, bytes)) {
                report("%s of %zu bytes at %#" PRIxPTR
                       " runs after its memory was freed, or before it is allocated",
                       what, size, address);
                return CUDA_ERROR_ILLEGAL_ADDRESS;
            }
            done += bytes;
            if (done < size && has_passed(deadline))
                return CUDA_ERROR_NOT_READY;
        }
        return CUDA_SUCCESS;
    };
    return issue_or_capture(
        call, stream, [work](Stream &target) { submit(target, Load::occupies_device, work); });
}

enum class HostMemory { invalid, pinned, pageable };

HostMemory classify(const void *pointer, size_t size)
{
    uintptr_t address = to_address(pointer);
    if (!pointer || address_space.is_device_address(address))
        return HostMemory::invalid;
    if (const Region *region = address_space.find(address))
        return region->holds(address, size) ? HostMemory::pinned : HostMemory::invalid;
    counters.driver.pageable_copies++;
    return HostMemory::pageable;
}

// Returns a test of whether the host memory is still there. Only pinned memory can tell.
auto watch_host_memory(const void *pointer)
{
    const Region *pinned = address_space.find(to_address(pointer));
    std::weak_ptr<char> bytes = pinned ? pinned->bytes : nullptr;
    return [bytes, pageable = !pinned] { return pageable || !bytes.expired(); };
}

} // namespace

bool emu::is_memory_of(int device, uintptr_t address, size_t size, Use use)
{
    return for_each_part(address, size, [&](const Region &region, uintptr_t, size_t) {
        if (region.kind == Region::Kind::pinned || region.device != device)
            return false;
        uint32_t permitted = use == Use::read ? region.readers : region.writers;
        return region.kind == Region::Kind::pooled ? !region.freeing
                                                   : (permitted >> device & 1) != 0;
    });
}

bool emu::read_memory(uintptr_t from, char *to, size_t size)
{
    return for_each_part(from, size, [&](const Region &region, uintptr_t part, size_t bytes) {
        region.read(part, to + (part - from), bytes);
        return region.readers != 0;
    });
}

bool emu::write_memory(uintptr_t to, const char *from, size_t size)
{
    return for_each_part(to, size, [&](const Region &region, uintptr_t part, size_t bytes) {
        region.write(part, from + (part - to), bytes);
        return region.writers != 0;
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream handle)
{
    ENTER(Needs::healthy_context);
    Stream *stream = find_stream(handle, *call.context);
    REQUIRE(stream, CUDA_ERROR_INVALID_HANDLE);
    if (size == 0)
        return CUDA_SUCCESS;
    REQUIRE_VALID(is_allocated(to, size, &Region::writers));
    HostMemory host = classify(from, size);
    REQUIRE_VALID(host != HostMemory::invalid);

    // Pageable memory is staged before the call returns.
    const char *source = static_cast<const char *>(from);
    std::shared_ptr<std::vector<char>> staged;
    if (host == HostMemory::pageable && !capture_of(*stream))
        staged = std::make_shared<std::vector<char>>(source, source + size);
    auto is_there = watch_host_memory(from);
    auto move = [=](size_t offset, size_t bytes) {
        return is_there() &&
               write_memory(to + offset, (staged ? staged->data() : source) + offset, bytes);
    };
    trace("upload", size);
    return issue_in_pieces(call, *stream, "a copy to the device", to, size, move);
}

// A copy to pageable memory only "might be synchronous", so it counts as a host wait, and yet is
// as late as any other.
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream handle)
{
    ENTER(Needs::healthy_context);
    Stream *stream = find_stream(handle, *call.context);
    REQUIRE(stream, CUDA_ERROR_INVALID_HANDLE);
    if (size == 0)
        return CUDA_SUCCESS;
    REQUIRE_VALID(is_allocated(from, size, &Region::readers));
    HostMemory host = classify(to, size);
    REQUIRE_VALID(host != HostMemory::invalid);
    if (host == HostMemory::pageable && !capture_of(*stream))
        count_host_wait();
    auto is_there = watch_host_memory(to);
    auto move = [=](size_t offset, size_t bytes) {
        return is_there() && read_memory(from + offset, static_cast<char *>(to) + offset, bytes);
    };
    trace("download", size);
    return issue_in_pieces(call, *stream, "a copy to the host", from, size, move);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    ENTER(Needs::healthy_context);
    Stream *stream = find_stream(handle, *call.context);
    REQUIRE(stream, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE_VALID(is_allocated(to, size, &Region::writers));
    REQUIRE_VALID(is_allocated(from, size, &Region::readers));
    REQUIRE_VALID(to + size <= from || from + size <= to);
    auto move = [=](size_t offset, size_t bytes) {
        static char piece[piece_bytes];
        return read_memory(from + offset, piece, bytes) && write_memory(to + offset, piece, bytes);
    };
    trace("copy", size);
    return issue_in_pieces(call, *stream, "a copy on the device", to, size, move);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream handle)
{
    ENTER(Needs::healthy_context);
    Stream *stream = find_stream(handle, *call.context);
    REQUIRE(stream, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE_VALID(to % 4 == 0 && count <= SIZE_MAX / 4);
    REQUIRE_VALID(is_allocated(to, 4 * count, &Region::writers));
    auto move = [=](size_t offset, size_t bytes) {
        static uint32_t piece[piece_bytes / 4];
        std::fill_n(piece, bytes / 4, value);
        return write_memory(to + offset, reinterpret_cast<const char *>(piece), bytes);
    };
    return issue_in_pieces(call, *stream, "a memset", to, 4 * count, move);
}
