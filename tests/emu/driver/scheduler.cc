#include "tests/emu/driver/scheduler.h"

#include <set>

#include "tests/emu/driver/pool.h"
#include "tests/emu/machine/random.h"
#include "tests/emu/machine/report.h"

namespace emu
{
namespace
{

using namespace std::chrono_literals;

// A poll lasts this many slices, or fewer if another thread wants to make a call.
constexpr auto slice = 500us;
constexpr int slices_per_poll = 6;

auto &streams = *new std::map<uint64_t, Stream>;
std::chrono::steady_clock::time_point last_progress;

bool has_reached(const Stream &stream, const Frontier &frontier)
{
    auto wanted = frontier.find(stream.id);
    return wanted == frontier.end() || stream.done >= wanted->second;
}

// A fault ends all the work of its context.
void abandon(Context &context, CUresult error)
{
    context.error = error;
    for (auto &[id, stream] : streams)
        if (stream.context == &context) {
            stream.done += stream.pending.size();
            stream.pending.clear();
        }
}

// Runs the streams that `is_wanted` picks, until none can go on or the slice is over. Returns
// whether any did go on.
template <class Predicate> bool run_slice(Predicate is_wanted)
{
    static Random random(settings().seed);
    Deadline deadline = std::chrono::steady_clock::now() + slice;
    std::vector<Stream *> ready;
    std::set<const Stream *> blocked;
    bool progressed = false;
    do {
        ready.clear();
        for (auto &[id, stream] : streams)
            if (!stream.pending.empty() && is_wanted(stream) && !blocked.count(&stream) &&
                is_reached(stream.pending.front().after))
                ready.push_back(&stream);
        if (ready.empty())
            break;
        auto count = static_cast<uint32_t>(ready.size());
        Stream &stream = *ready[count > 1 ? random.below(count) : 0];
        CUresult result = stream.pending.front().work(deadline);
        if (result == work_is_blocked) {
            blocked.insert(&stream);
            continue;
        }
        blocked.clear();
        progressed = true;
        if (result == CUDA_SUCCESS) {
            stream.pending.pop_front();
            stream.done++;
        } else if (result != CUDA_ERROR_NOT_READY) {
            abandon(*stream.context, result);
        }
    } while (!has_passed(deadline));
    if (progressed)
        last_progress = std::chrono::steady_clock::now();
    return progressed;
}

// A share of the wait so far, so that a short wait ends promptly and a long one costs little.
std::chrono::nanoseconds time_to_sleep()
{
    auto waited = std::chrono::steady_clock::now() - last_progress;
    return std::clamp<std::chrono::nanoseconds>(waited / 8, 10us, 1ms);
}

void forget_finished_streams()
{
    for (auto each = streams.begin(); each != streams.end();) {
        const Stream &stream = each->second;
        bool unreachable = stream.destroyed || stream.context->references == 0;
        each = unreachable && stream.pending.empty() ? streams.erase(each) : std::next(each);
    }
}

// The legacy stream and the blocking ones wait for each other.
bool wait_for_each_other(const Stream &a, const Stream &b)
{
    return a.context == b.context && a.kind != b.kind && a.kind != Stream::Kind::non_blocking &&
           b.kind != Stream::Kind::non_blocking;
}

bool would_overlap(const Stream &stream)
{
    return std::any_of(streams.begin(), streams.end(), [&](const auto &entry) {
        const Stream &other = entry.second;
        auto ordered = stream.frontier.find(other.id);
        return other.context == stream.context && other.busy_until > other.done &&
               (ordered == stream.frontier.end() || ordered->second < other.busy_until);
    });
}

} // namespace

thread_local uint64_t host_waits_of_this_thread;

void count_host_wait()
{
    counters.driver.host_waits++;
    host_waits_of_this_thread++;
    trace("wait");
}

Stream &create_stream(Context &context, Stream::Kind kind)
{
    static uint64_t last_id;
    forget_finished_streams();
    last_id++;
    return streams.emplace(last_id, Stream{last_id, &context, kind}).first->second;
}

Stream &legacy_stream(Context &context)
{
    for (auto &[id, stream] : streams)
        if (stream.context == &context && stream.kind == Stream::Kind::legacy)
            return stream;
    return create_stream(context, Stream::Kind::legacy);
}

void order_after(Stream &stream, const Frontier &frontier)
{
    for (auto [id, count] : frontier)
        if (streams.count(id))
            stream.frontier[id] = std::max(stream.frontier[id], count);
}

void submit(Stream &stream, Load load, Work work)
{
    for (auto &[id, other] : streams)
        if (wait_for_each_other(stream, other))
            order_after(stream, other.frontier);
    stream.pending.push_back({stream.frontier, std::move(work)});
    uint64_t count = ++stream.frontier[stream.id];
    if (load == Load::occupies_device) {
        counters.driver.overlaps += would_overlap(stream) ? 1 : 0;
        stream.busy_until = count;
    }
}

void submit_fault(Stream &stream, const std::string &why)
{
    submit(stream, Load::occupies_device, [why](Deadline) {
        report("%s", why.c_str());
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    });
}

bool is_reached(const Frontier &frontier)
{
    return std::all_of(streams.begin(), streams.end(),
                       [&](const auto &entry) { return has_reached(entry.second, frontier); });
}

CUresult advance(const Call &call, Context &context, const Frontier &target)
{
    auto before = last_progress;
    for (int i = 0; i < slices_per_poll; i++) {
        bool progressed =
            run_slice([&](const Stream &stream) { return !has_reached(stream, target); });
        if (context.error != CUDA_SUCCESS || is_reached(target))
            return context.error;
        if (!progressed || Call::others_are_waiting())
            break;
    }
    run_slice([&](const Stream &stream) { return has_reached(stream, target); });
    if (last_progress == before)
        call.let_others_in(time_to_sleep());
    return context.error != CUDA_SUCCESS ? context.error : CUDA_ERROR_NOT_READY;
}

CUresult query(const Call &call, Context &context, const Frontier &target)
{
    if (!is_reached(target))
        count_host_wait();
    return advance(call, context, target);
}

// The target is a copy, since its owner may go while others are let in.
CUresult finish(const Call &call, Context &context, Frontier target) // NOLINT(performance-*)
{
    count_host_wait();
    CUresult result;
    while ((result = advance(call, context, target)) == CUDA_ERROR_NOT_READY)
        call.let_others_in();
    trim_pools();
    return result;
}

CUresult finish_all(const Call &call, Context &context)
{
    counters.driver.device_syncs++;
    Frontier everything;
    for (auto &[id, stream] : streams)
        if (stream.context == &context)
            for (auto [other, count] : stream.frontier)
                everything[other] = std::max(everything[other], count);
    return finish(call, context, everything);
}

} // namespace emu
