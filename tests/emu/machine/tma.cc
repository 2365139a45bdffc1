// The instructions of ptx/tma.cuh.
//
// A tensor map lies in global memory at a multiple of 64 bytes. acquire_tensor_map comes before its
// use, in that thread or in one ordered before it. A box begins at a multiple of 16 bytes in its
// row, and lands at a multiple of 128. Elements outside the tensor are zeros, and the others must
// lie in an allocation. Touching the destination without being ordered after the wait for its phase
// faults, as does the block's exit.
#include "tests/emu/machine/tma.h"

#include <cinttypes>
#include <cstring>

#include "tests/emu/machine/access.h"
#include "tests/emu/machine/descriptors.h"
#include "tests/emu/machine/tensor_map.h"

namespace emu
{
namespace
{

constexpr int axes = 4;
constexpr uint32_t box_alignment = 128;

const Region &check_readable(const char *what, uintptr_t from, size_t bytes, Site site)
{
    const Region *region = address_space.find(from);
    if (!region || !region->holds(from, bytes) ||
        !(region->readers >> Block::running->launch->device & 1))
        fail_global(what, from, bytes, site, 1);
    return *region;
}

TensorMap read_map(uintptr_t address, Site site)
{
    TensorMap map;
    if (address % TensorMap::alignment != 0)
        fail_global("a tensor map", address, sizeof map, site, TensorMap::alignment);
    check_readable("a tensor map", address, sizeof map, site).read(address, &map, sizeof map);
    return map;
}

bool has_acquired(Roles &roles, uintptr_t map)
{
    const std::vector<Moment> &moments = roles.acquired_maps[map];
    return std::any_of(moments.begin(), moments.end(), [&](Moment moment) {
        return roles.ordering.is_before(moment, Block::thread().index);
    });
}

// The piece whose first element has these coordinates. A negative one is far outside as unsigned.
Box::Piece piece_at(const TensorMap &map, const int64_t (&x)[axes], uint32_t to)
{
    uintptr_t from = map.base;
    for (int axis = 0; axis < axes; axis++) {
        if (static_cast<uint64_t>(x[axis]) >= map.sizes[axis])
            return {to, 0, 0};
        from += x[axis] * map.strides[axis];
    }
    uint64_t rest_of_row = (map.sizes[0] - x[0]) * map.strides[0];
    return {to, static_cast<uint32_t>(std::min<uint64_t>(16, rest_of_row)), from};
}

Box cut_box(const TensorMap &map, Words corner, uint32_t to, Site site)
{
    Box box = {{}, Block::thread().index, site};
    auto start = [&](int axis) { return int64_t{static_cast<int32_t>(corner[axis])}; };
    auto elements = static_cast<int64_t>(16 / map.strides[0]);
    if (start(0) % elements != 0)
        Block::fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, site,
                    "a box begins at element %" PRId64 " of a row, which is not at a multiple of "
                    "16 bytes",
                    start(0));
    int64_t x[axes];
    for (x[3] = start(3); x[3] < start(3) + map.box[3]; x[3]++)
        for (x[2] = start(2); x[2] < start(2) + map.box[2]; x[2]++)
            for (x[1] = start(1); x[1] < start(1) + map.box[1]; x[1]++)
                for (x[0] = start(0); x[0] < start(0) + map.box[0]; x[0] += elements, to += 16)
                    box.pieces.push_back(piece_at(
                        map, x, check_shared("a box", swizzle(to, map.swizzle_span), site)));
    return box;
}

} // namespace

void acquire_tensor_map(uintptr_t map, Site site)
{
    Roles &roles = hopper_roles("a tensor map", site);
    read_map(map, site);
    if (!has_acquired(roles, map))
        roles.acquired_maps[map].push_back(roles.ordering.now(Block::thread().index));
}

void tma_load(uint32_t to, uintptr_t map_address, Words corner, uint32_t done, Site site)
{
    Roles &roles = hopper_roles("cp.async.bulk.tensor", site);
    TensorMap map = read_map(map_address, site);
    if (map.mark != TensorMap::magic || map.rank != axes)
        Block::fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, site,
                    "there is no tensor map with four axes at %#" PRIxPTR, map_address);
    if (map.base % 16 != 0) // tensormap.replace has put it there: the driver would have refused
        Block::fail(CUDA_ERROR_MISALIGNED_ADDRESS, site,
                    "a tensor map's address %#" PRIx64 " is not aligned to 16 bytes", map.base);
    if (!has_acquired(roles, map_address))
        Block::fail(CUDA_ERROR_LAUNCH_FAILED, site, "uses a tensor map before acquire_tensor_map");
    check_shared("a box", to, site);
    if (to % box_alignment != 0)
        Block::fail(CUDA_ERROR_MISALIGNED_ADDRESS, site,
                    "a box at offset %u of shared memory is not aligned to %u bytes",
                    to - shared_origin, box_alignment);

    Mbarrier &barrier = find_mbarrier(done, site);
    Box box = cut_box(map, corner, to, site);
    for (const Box::Piece &piece : box.pieces) {
        if (piece.bytes > 0)
            check_readable("a box's read", piece.from, piece.bytes, site);
        if (Race race = roles.races.write_box(piece.to, Block::thread().index, barrier.number,
                                              barrier.phase + 1))
            fail_race("a box", piece.to, race, site);
        std::fill_n(reinterpret_cast<uint16_t *>(Block::running->shared + piece.to), 8, poison);
    }
    count_box(barrier, std::move(box));
}

void land(const Box &box)
{
    Block &block = *Block::running;
    for (const auto &[to, bytes, from] : box.pieces) {
        memset(block.shared + to, 0, 16);
        if (bytes == 0)
            continue;
        check_readable("a box's read", from, bytes, box.site).read(from, block.shared + to, bytes);
        block.launch->counts->global_bytes_read += bytes;
        for (Watch &watch : counters.watches)
            watch.count(from, bytes);
    }
}

} // namespace emu
