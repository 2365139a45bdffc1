"""A cache on a group behaves as on one device, and has the memory of all the ranks."""

import contextlib
import math
from functools import partial

import pytest
import torch

import attnd
from daemons import Daemon, joined_results
from decoder import Decoder, pages, states_of, text
from fp8_pages import Fp8Call
from groups import (
    FEW,
    SMALL,
    SMALL_AUTO,
    SMALL_CONTEXT,
    SMALL_HEADS,
    Group,
    group_daemon,
    on,
)
from simulation import TWO_GROUPS, Simulation
from workloads import refusal

pytestmark = pytest.mark.emu

# On three ranks `auto` splits the first and the last by heads, evenly or not, and two by context.
LAYERS = {
    "layers": 4,
    "kv_heads": [3, 2, 1, 4],
    "head_dim": [8, 16, 24, 8],
    "v_head_dim": [8, 8, 16, 8],
    "window": [None, 6, None, 9],
    "latent": [False, False, True, False],
    "rollback": 3,
    "dtype": torch.float16,
}
MODEL = Decoder(**LAYERS)
FORMATS = {
    "fp16": {},
    "fp8": {"kv_dtype": torch.float8_e4m3fn},
    "fixed int8": {"kv_dtype": torch.int8, "k_scale": 1 / 64, "v_scale": 1 / 32},
}
# A page has 32 KiB for each head, so a rank of a small group has room for 32 of those.
PAGE, PAGES_ON_A_RANK = 64, 32


@pytest.fixture
def client(shards, use):
    return use(shards.unix)


def large_pages(kv_heads):
    return Decoder(kv_heads=kv_heads, head_dim=128, page_size=PAGE, dtype=torch.float16)


def taken(daemon):
    return [rank["kv_bytes_taken"] for rank in daemon.device()["ranks"]]


def store(model, cache, sequence, ids):
    """As `feed`, without the cost of attending."""
    states = states_of(ids)[sequence.length :]
    with cache.step([sequence], [len(states)]) as step:
        for index, layer in enumerate(model.layers):
            step.append(index, *layer.inputs(states)[1:])


# ---- Sequences ----


@pytest.mark.parametrize("kind", FORMATS)
@on(*SMALL)
def test_a_hit_a_fork_and_a_spill_change_no_bit(client, kind):
    model = Decoder(**LAYERS, **FORMATS[kind])
    cache = model.cache(client)
    computed = cache.sequence(text(22))
    store(model, cache, computed, text(22))
    hit, fork, spilled = cache.sequence(text(22)), computed.fork(), computed.fork()
    assert hit.length == 20
    store(model, cache, hit, text(22))
    spilled.offload()
    assert spilled.info().offloaded
    expected = model.feed(cache, computed, text(25))
    for sequence in (hit, fork, spilled):
        assert torch.equal(model.feed(cache, sequence, text(25)), expected)


@on(*SMALL)
def test_a_spilled_prefix_comes_back_to_its_ranks(client):
    cache, outputs = MODEL.cache(client, max_tokens=32), []
    with cache.sequence(text(22)) as computed:
        store(MODEL, cache, computed, text(22))
    for _ in range(2):
        with cache.sequence(text(22)) as hit:
            assert hit.length == 20
            outputs.append(MODEL.feed(cache, hit, text(22)))
        with cache.sequence() as hog:
            hog.reserve(32)
        assert pages(cache) == (0, 0)
    assert torch.equal(*outputs)


@on(SMALL_HEADS)
def test_a_cache_on_shards_is_not_mapped(client):
    with pytest.raises(attnd.Unsupported, match=r"a cache on the shards .* cannot be mapped"):
        Decoder(**LAYERS).cache(client, mapped=True)


@on(SMALL_HEADS)
def test_shards_refuse_a_callers_fp8_pages(client):
    with pytest.raises(attnd.Unsupported, match="sharded daemon does not take float8_e4m3fn"):
        Fp8Call([1], [1], torch.bfloat16).attend()


@on(*SMALL)
def test_windows_slide_over_the_ranks_and_free_their_pages(client):
    model = Decoder(**LAYERS | {"window": [3, 6, 6, 3], "page_size": 2})
    cache = model.cache(client)
    sequence, used = cache.sequence(), []
    for length in (9, 10, 11, 12, 13, 14, 15, 29):
        model.feed(cache, sequence, text(length))
        used.append(cache.stats().pages_used)
    assert used[-1] == used[0]
    sequence.truncate(26)
    model.feed(cache, sequence, [*text(26), 70])


@pytest.mark.parametrize("kind", ["fp16", "fp8"])
@on(*SMALL)
def test_a_kept_path_moves_from_rank_to_rank(client, kind):
    """Its nodes lie on the next three pages, and end up on the first two."""
    model = Decoder(**LAYERS, **FORMATS[kind])
    cache = model.cache(client)
    sequence, path = model.prefill(cache, text(6)), [1, 3, 7, 10]
    parents, ids = [-1, -1, 0, 1, 1, 2, 4, 3, 3, 8, 7], []
    for node, parent in enumerate(parents):
        ids.append([*(ids[parent] if parent >= 0 else text(6)), 100 + node])
    states = [states_of(own) for own in ids]
    with cache.step([sequence], [len(parents)], parents=[parents]) as step:
        outputs = model.attend(step, [own[-1] for own in states])
        step.commit(keep=[path])
    for layer, out in zip(model.layers, outputs, strict=True):
        for row, own in zip(out, states, strict=True):
            layer.check(row[None], own)
    model.feed(cache, sequence, [*ids[path[-1]], 7])


@on(*SMALL)
def test_beams_change_places_and_then_part(client):
    cache, texts, sources = MODEL.cache(client), [text(5), text(10, 20), text(2, 40)], [1, 0, 1]
    beams = [cache.sequence() for _ in texts]
    for beam, ids in zip(beams, texts, strict=True):
        store(MODEL, cache, beam, ids)
    cache.reorder(beams, sources)
    for i, (beam, source) in enumerate(zip(beams, sources, strict=True)):
        MODEL.feed(cache, beam, [*texts[source], 90 + i])


@on(*SMALL)
def test_joined_steps_of_several_clients_have_the_bits_that_they_have_alone(shards):
    layer, calls = MODEL.layers[0], []
    with contextlib.ExitStack() as stack:
        texts = [text(2), text(15, 100), text(39, 200)]
        for ids in texts:
            cache = MODEL.cache(stack.enter_context(attnd.connect(shards.unix)))
            sequence = cache.sequence()
            store(MODEL, cache, sequence, ids[:-1])
            step = cache.step([sequence], [1])
            calls.append(partial(step.attend, 0, *layer.inputs(states_of(ids)[-1:])))
        for ids, call, together in zip(texts, calls, joined_results(shards, calls), strict=True):
            layer.check(together, states_of(ids))
            assert torch.equal(together, call())


@on(*SMALL)
def test_random_operations_give_right_outputs_and_exact_page_counts(shards):
    model = Decoder(**LAYERS | {"window": [None, 6, None, 6]})
    simulation = Simulation(shards, model, seed=0, spills=False)
    simulation.run(250)
    simulation.leave()
    assert {"hit", "copied", "restored", "aborted", "kept a path"} <= (+simulation.seen).keys()


@pytest.mark.parametrize(
    ("group", "kv_heads"),
    [(Group("heads", 2, kv_memory="96KiB"), 2), (Group("context", FEW, kv_memory="56KiB"), 1)],
    ids=str,
)
def test_random_operations_evict_spill_and_refuse_only_when_a_rank_is_full(shards, group, kv_heads):
    model = Decoder(**TWO_GROUPS, kv_heads=kv_heads, dtype=torch.float16)
    context_ranks = group.ranks if group.layout == "context" else 1
    simulation = Simulation(shards, model, seed=0, spills=True, context_ranks=context_ranks)
    simulation.run(400)
    simulation.leave()
    assert {"evicted", "spilled", "restored", "refused"} <= (+simulation.seen).keys()


# ---- All or nothing ----


@on(*SMALL)
def test_an_aborted_step_leaves_nothing_on_any_rank(client):
    cache = MODEL.cache(client)
    sequence = MODEL.prefill(cache, text(6))
    fork, before = sequence.fork(), cache.stats()
    with cache.step([sequence], [11]) as step:
        for index, layer in enumerate(MODEL.layers):
            step.append(index, *(math.nan * x for x in layer.inputs(text(11))[1:]))
        step.abort()
    assert (sequence.length, cache.stats()) == (6, before)
    assert torch.equal(MODEL.feed(cache, sequence, text(13)), MODEL.feed(cache, fork, text(13)))


@on(SMALL_CONTEXT, SMALL_AUTO)
def test_one_full_rank_refuses_a_whole_step_that_the_others_have_room_for(shards, client):
    model = large_pages(kv_heads=1)
    cache = model.cache(client)
    old, new = cache.sequence(), cache.sequence()
    store(model, cache, old, text(PAGE))
    hogs = [cache.sequence() for _ in range(PAGES_ON_A_RANK - 1)]
    for hog in hogs:
        hog.reserve(1)
    before = cache.stats(), taken(shards)
    assert before[1] == [1 << 20] + [0] * (FEW - 1)
    assert refusal(cache.step, [old, new], [PAGE, 2 * PAGE]) == (1, 0, True)
    assert (cache.stats(), taken(shards)) == before

    model.feed(cache, old, text(PAGE + 1))
    hogs[0].close()
    model.feed(cache, new, text(1, 100))
    assert pages(cache) == (PAGES_ON_A_RANK + 1, 0)


# ---- Memory ----


@pytest.mark.parametrize(
    ("group", "kv_heads"), [(SMALL_HEADS, FEW), (SMALL_CONTEXT, 1), (SMALL_AUTO, 1)], ids=str
)
def test_a_sequence_may_fill_every_rank_and_no_more(shards, client, kv_heads):
    model, limit = large_pages(kv_heads), FEW * PAGES_ON_A_RANK // kv_heads
    cache = model.cache(client)
    assert cache.stats().pages_limit == limit
    sequence, ids = cache.sequence(), text(limit * PAGE)
    store(model, cache, sequence, ids[:-1])
    model.feed(cache, sequence, ids)
    stats = cache.stats()
    assert (stats.pages_used, stats.pages_free, stats.bytes_used) == (limit, 0, FEW << 20)
    assert taken(shards) == [1 << 20] * FEW
    assert refusal(cache.step, [sequence], [1]) == (1, 0, False)


@pytest.mark.parametrize(("group", "kv_heads"), [(SMALL_HEADS, FEW), (SMALL_CONTEXT, 1)], ids=str)
def test_pressure_spills_an_idle_sequence_from_all_its_ranks(client, kv_heads):
    model = large_pages(kv_heads)
    cache = model.cache(client)
    idle, hog, ids = cache.sequence(), cache.sequence(), text(3 * PAGE + 5)
    store(model, cache, idle, ids[:-1])
    hog.reserve(cache.stats().pages_limit * PAGE)
    assert idle.info().offloaded
    with pytest.raises(attnd.OutOfPages):
        cache.step([idle], [1])
    hog.close()
    model.feed(cache, idle, ids)
    assert pages(cache) == (4, 0)


@on(*SMALL)
def test_dropping_the_caches_gives_every_rank_its_memory_back(shards, client):
    cache = MODEL.cache(client)
    MODEL.prefill(cache, text(13)).close()
    assert min(taken(shards)) > 0
    cache.drop()
    assert taken(shards) == [0] * FEW


# ---- Snapshots ----


def test_a_snapshot_opens_under_another_rank_count_or_layout_and_on_the_cpu(tmp_path):
    route = [(Group("context", FEW), 4), (Group("heads", 2), 16), (None, 2), (Group("auto", 2), 8)]
    models = {kind: Decoder(**LAYERS, **changes) for kind, changes in FORMATS.items()}
    flags = "--snapshot-dir", tmp_path
    for stop, (group, page_size) in enumerate(route):
        serving = group_daemon(tmp_path, group, *flags) if group else Daemon(tmp_path, *flags)
        with serving as daemon, attnd.connect(daemon.unix) as client:
            for kind, model in models.items():
                cache = model.cache(client, kind, page_size=page_size)
                sequence = cache.resume("chat") if stop else cache.sequence(name="chat")
                assert sequence.length == 13 * stop
                store(model, cache, sequence, text(13 * stop + 12))
                model.feed(cache, sequence, text(13 * stop + 13))
