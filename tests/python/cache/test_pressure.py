"""A full pool evicts, then spills, then refuses. No sequence is ever dropped."""

import contextlib
import resource

import pytest
import torch

import attnd
from decoder import Decoder, pages, states_of, text
from wire import Wire
from workloads import refusal

MODEL = Decoder(head_dim=64, page_size=16)
SMALL = ("--kv-memory", "64KiB")  # 8 of those pages


def offloaded(*sequences):
    return [sequence.info().offloaded for sequence in sequences]


@pytest.fixture(params=["memory", "disk", "mapped"])
def spilling(request, start_daemon, use, tmp_path):
    """A cache of 8 pages, with somewhere to spill to."""
    place = ("--spill-dir", tmp_path) if request.param == "disk" else ("--spill-memory", "1MiB")
    cache = MODEL.cache(use(start_daemon(*SMALL, *place).unix), mapped=request.param == "mapped")
    assert cache.stats().pages_limit == 8
    return cache


def test_the_prefix_that_was_used_least_recently_is_evicted_from_its_end(any_client, request):
    cache = MODEL.cache(any_client, request.node.name, max_tokens=6 * 16)
    old, new = text(33), text(33, 100)
    for ids in (new, old):
        MODEL.prefill(cache, ids).close()
    cache.sequence(new).close()
    assert pages(cache) == (0, 4)

    hog = cache.sequence()
    hog.reserve(3 * 16)
    assert pages(cache) == (3, 3)
    # These fill the cache, so a daemon that has a spill tier cannot bring the page back either.
    matches = [cache.sequence(ids) for ids in (new, old)]
    assert ([each.length for each in matches], pages(cache)) == ([32, 16], (6, 0))


def test_one_caches_prefixes_make_way_for_another(start_daemon, use):
    client = use(start_daemon(*SMALL).unix)
    first, second = MODEL.cache(client, "first"), MODEL.cache(client, "second")
    MODEL.prefill(first, text(128)).close()
    assert pages(first) == (0, 8)
    with MODEL.prefill(second, text(128)):
        assert (pages(first), pages(second)) == ((0, 0), (8, 0))


def test_prefixes_go_first_and_then_the_sequences_that_have_been_idle_longest(spilling):
    texts = [text(30, first) for first in (0, 100, 200)]
    recent, idle, gone = (MODEL.prefill(spilling, ids) for ids in texts)
    MODEL.feed(spilling, recent, text(31))
    gone.close()

    hog = spilling.sequence()
    hog.reserve(4 * 16)
    assert (pages(spilling), offloaded(recent, idle)) == ((8, 0), [False, False])
    hog.reserve(5 * 16)
    assert offloaded(recent, idle) == [False, True]
    assert (idle.length, idle.info().pages, spilling.stats().sequences_offloaded) == (30, 0, 1)

    MODEL.feed(spilling, idle, text(31, 100))
    assert offloaded(recent, idle, hog) == [True, False, False]
    MODEL.feed(spilling, recent, text(32))


def test_steps_and_reservations_are_never_spilled(spilling):
    stepping, reserved, late = (spilling.sequence() for _ in range(3))
    step = spilling.step([stepping], [4 * 16])
    reserved.reserve(3 * 16)
    assert refusal(spilling.step, [late], [17]) == (2, 1, True)
    assert refusal(late.reserve, 9 * 16) == (9, 1, False)
    MODEL.feed(spilling, late, text(16))
    MODEL.feed(spilling, reserved, text(3 * 16))  # the pool is full, but these are its own
    assert offloaded(stepping, reserved, late) == [False] * 3
    step.abort()


def test_forks_that_fit_together_make_others_spill(spilling):
    idle, source = MODEL.prefill(spilling, text(64, 100)), MODEL.prefill(spilling, text(64))
    step = spilling.step([source, source.fork(), source.fork()], [1, 1, 1])
    assert (pages(spilling)[0], offloaded(idle)) == (7, [True])
    step.abort()


def step_together(cache, sequences, ids):
    """Checks one more token of each, and returns the pages that were in use meanwhile."""
    states = states_of(ids)
    step = cache.step(sequences, [1] * len(sequences))
    for out in MODEL.attend(step, states[-1:] * len(sequences))[0]:
        MODEL.layers[0].check(out[None], states)
    used, _ = pages(cache)
    step.commit()
    return used


@pytest.mark.parametrize("one_by_one", [False, True])
def test_forks_that_were_spilled_share_their_pages_again(spilling, one_by_one):
    source = spilling.sequence()  # without ids, so the prefix tree is of no help
    MODEL.feed(spilling, source, text(64))
    forks = [source, source.fork(), source.fork()]
    assert step_together(spilling, forks, text(65)) == 7
    with spilling.sequence() as hog:
        hog.reserve(8 * 16)
    assert offloaded(*forks) == [True] * 3
    for fork in forks if one_by_one else ():
        fork.reserve(0)
    assert step_together(spilling, forks, text(66)) == 7


def test_a_sequence_comes_back_to_what_is_left_of_its_prefix(spilling):
    sequence = MODEL.prefill(spilling, text(70))
    sequence.offload()
    with spilling.sequence() as hog:
        hog.reserve(6 * 16)
    assert pages(spilling) == (0, 2)
    MODEL.feed(spilling, sequence, text(71))
    assert pages(spilling) == (5, 0)


def test_a_page_that_a_spilled_fork_wants_back_is_not_written_to(spilling):
    source = spilling.sequence()
    MODEL.feed(spilling, source, text(32))
    fork = source.fork()
    fork.offload()
    source.truncate(20)
    MODEL.feed(spilling, source, text(20) + text(12, 500))
    MODEL.feed(spilling, fork, text(33))
    assert pages(spilling) == (4, 0)


def test_only_sequences_that_free_a_page_between_them_are_spilled(spilling):
    busy, twin = spilling.sequence(), spilling.sequence()
    MODEL.feed(spilling, busy, text(32))
    useless = busy.fork()
    busy.reserve(16)
    MODEL.feed(spilling, twin, text(32, 100))
    other_twin, hog = twin.fork(), spilling.sequence()
    hog.reserve(5 * 16)
    assert refusal(hog.reserve, 6 * 16) == (1, 0, True)
    assert offloaded(useless, twin, other_twin) == [False, True, True]


def test_more_sequences_than_fit_take_turns(spilling):
    sequences = [spilling.sequence() for _ in range(6)]
    for length in range(20, 101, 20):
        for i, sequence in enumerate(sequences):
            MODEL.feed(spilling, sequence, text(length, 1000 * i))
    assert offloaded(*sequences) == [True] * 5 + [False]


@pytest.mark.parametrize("room", ["9MiB", "64MiB"], ids=["for one copy", "for many"])
def test_steps_that_need_one_sequence_spilled_all_get_their_pages(start_daemon, use, room):
    daemon = start_daemon("--kv-memory", "8MiB", "--spill-memory", room)
    client = use(daemon.unix)
    cache = client.cache("big", layers=1, kv_heads=8, head_dim=128, dtype=torch.float32)
    idle, rows = cache.sequence(), torch.zeros(1024, 8, 128)
    with cache.step([idle], [len(rows)]) as step:
        step.append(0, rows, rows)
    assert cache.stats().pages_free == 0

    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(daemon.unix)) for _ in range(3)]
        cache_id = wires[0].do(get_status={}).status.caches[0].id
        for wire in wires:
            wire.do(open_sequence={"sequence": 1, "cache": cache_id})
        with daemon.frozen():
            for wire in wires:
                wire.send(
                    begin_step={"step": 1, "cache": cache_id, "sequences": [1], "counts": [1]}
                )
        assert [wire.receive().error.message for wire in wires] == [""] * 3
        assert (pages(cache), offloaded(idle)) == ((3, 0), [True])


def test_a_caches_own_limit_never_spills(start_daemon, use):
    cache = MODEL.cache(use(start_daemon("--spill-memory", "1MiB").unix), max_tokens=32)
    idle, late = MODEL.prefill(cache, text(20)), cache.sequence()
    assert refusal(cache.step, [late], [1]) == (1, 0, True)
    idle.offload()
    MODEL.feed(cache, late, text(1))
    assert refusal(cache.step, [idle], [1]) == (2, 1, True)
    late.close()
    MODEL.feed(cache, idle, text(21))


@pytest.mark.parametrize("room", ["none", "too little"])
def test_without_room_to_spill_to_the_step_is_refused(start_daemon, use, tmp_path, room):
    flags = ("--spill-memory", "4KiB", "--spill-dir", tmp_path, "--spill-disk", "4KiB")
    cache = MODEL.cache(use(start_daemon(*SMALL, *(flags if room != "none" else ())).unix))
    idle = MODEL.prefill(cache, text(100))
    with pytest.raises((attnd.ResourceExhausted, attnd.Unsupported), match="--spill-"):
        idle.offload()
    assert refusal(cache.step, [cache.sequence()], [17]) == (2, 1, True)
    MODEL.feed(cache, idle, text(101))


def test_spills_leave_descriptors_for_clients(start_daemon, use):
    daemon = start_daemon(*SMALL, "--spill-memory", "1MiB")
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (64, 64))
    cache = MODEL.cache(use(daemon.unix))
    sequences = [MODEL.prefill(cache, text(1)) for _ in range(16 + 8)]
    assert refusal(cache.step, [cache.sequence()], [1]) == (1, 0, True)
    with pytest.raises(attnd.ResourceExhausted, match="limit on open files"):
        sequences[-1].offload()
    sequences[0].close()
    sequences[-1].offload()
    assert use(daemon.unix).status()["clients"] == 2


def test_a_step_that_spilling_cannot_help_offloads_and_evicts_nothing(spilling):
    MODEL.prefill(spilling, text(16, 100)).close()
    idle = [MODEL.prefill(spilling, text(15, first)) for first in range(3)]
    reserved, late = spilling.sequence(), spilling.sequence()
    reserved.reserve(4 * 16)
    assert refusal(late.reserve, 5 * 16) == (5, 1, True)
    assert (pages(spilling), offloaded(*idle)) == ((7, 1), [False] * 3)


def test_a_step_that_needs_more_than_the_spill_space_offloads_nothing(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*SMALL, "--spill-memory", "30KiB").unix))
    idle = [MODEL.prefill(cache, text(16, first)) for first in range(8)]
    assert refusal(cache.sequence().reserve, 4 * 16) == (4, 0, True)
    assert offloaded(*idle) == [False] * 8
    cache.sequence().reserve(3 * 16)
    assert offloaded(*idle) == [True] * 3 + [False] * 5


def test_forks_that_do_not_all_fit_the_spill_space_stay_and_another_goes(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*SMALL, "--spill-memory", "70KiB").unix))
    source = MODEL.prefill(cache, text(4 * 16))
    forks = [source, source.fork(), source.fork()]
    alone, reserved = MODEL.prefill(cache, text(2 * 16, 100)), cache.sequence()
    reserved.reserve(2 * 16)
    assert refusal(cache.sequence().reserve, 3 * 16) == (3, 0, True)
    assert offloaded(*forks, alone) == [False] * 4
    cache.sequence().reserve(2 * 16)
    assert offloaded(*forks, alone) == [False, False, False, True]


def test_a_fork_is_not_offloaded_for_pages_that_the_step_would_share(spilling):
    source, reserved = MODEL.prefill(spilling, text(4 * 16)), spilling.sequence()
    fork = source.fork()
    source.offload()
    reserved.reserve(4 * 16)
    assert refusal(source.reserve, 16) == (1, 0, True)
    assert offloaded(fork) == [False]
