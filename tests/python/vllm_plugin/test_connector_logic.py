"""The connector's two halves against a real daemon, with a small engine in place of vLLM."""

import itertools
import logging
import pickle
import random
import threading
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch

import attnd
from attnd.vllm import _connector_scheduler, _connector_worker
from attnd.vllm._connector_identity import PrefixIds, hash_model
from attnd.vllm._connector_pages import NULL_BLOCK, Pages
from attnd.vllm._connector_scheduler import Prefixes, Settings
from attnd.vllm._connector_store import Shard, Store, configured_store
from attnd.vllm._connector_worker import Transfers
from daemons import PATIENCE, eventually

BLOCK = 16
PROMPT = list(range(100))


def new_request(tokens=PROMPT, ids=itertools.count(), **fields):  # noqa: B008
    defaults = dict.fromkeys(("lora_request", "cache_salt", "prompt_embeds", "prompt_is_token_ids"))
    return SimpleNamespace(
        request_id=str(next(ids)),
        all_token_ids=list(tokens),
        num_tokens=len(tokens),
        num_prompt_tokens=len(tokens),
        num_computed_tokens=0,
        num_in_flight_tokens=0,
        skip_reading_external_kv=False,
        **defaults | {"mm_features": []} | fields,
    )


class Engine:
    """Runs one request at a time, always in the same blocks. A key is a hash of its history."""

    def __init__(self, daemon, weights=("a", "b"), **settings):
        self.weights = list(weights)  # of each rank
        self.adapter = "adapter"
        self.store = Store(daemon.unix, PATIENCE)
        self.caches = [torch.zeros(12, 1, BLOCK, 2, dtype=torch.int64) for _ in weights]
        self.workers = [
            Transfers(self.store, Pages([[cache]], [BLOCK]), str(rank), lambda _: self.adapter)
            for rank, cache in enumerate(self.caches)
        ]
        self.ranks = [worker.rank for worker in self.workers]
        self.table = list(range(1, 12))
        self.prefixes = Prefixes(
            self.store, self, lambda _: (self.table,), Settings([BLOCK], **settings)
        )

    def hash_weights(self):
        return self.weights

    def hash_adapter(self, _):
        return [self.adapter for _ in self.workers]

    def cancel_saves(self):
        for worker in self.workers:
            worker.cancel_saves()

    def keys(self, request, rank):
        model = rank, *self.weights, request.lora_request and self.adapter
        chain = itertools.accumulate(request.all_token_ids, lambda *both: hash(both), initial=model)
        return torch.tensor(list(chain)[1:])

    def slots(self, rank):
        return self.caches[rank][1:].view(-1, 2)[:, 0]

    def step(self, request=None, count=0):
        plan = self.prefixes.plan({request.request_id: count} if count else {}, [], [])
        for rank, worker in enumerate(self.workers):
            worker.before_step(plan)
            if count:
                span = slice(request.num_computed_tokens, request.num_computed_tokens + count)
                self.slots(rank)[span] = self.keys(request, rank)[span]
            worker.load(plan.loads)
            worker.after_step(plan)
        if count:
            request.num_computed_tokens += count

    def load(self, request, local):
        """Returns the tokens that are in the blocks."""
        while (found := self.prefixes.match(request, local)) is None:
            self.step()
        self.prefixes.allocate(request, found)
        if not found:
            return local
        self.step()
        results = []
        while len(results) < len(self.workers):
            results += [
                each for worker in self.workers for each in worker.finished_loads().values()
            ]
        if not all(results):
            request.skip_reading_external_kv = True
            return self.load(request, local)
        self.prefixes.allocate(request, 0)
        for rank in range(len(self.workers)):
            span = slice(local, local + found)
            assert torch.equal(self.slots(rank)[span], self.keys(request, rank)[span])
        return local + found

    def run(self, tokens=PROMPT, answer=(), local=0, wait=True, **fields):
        """Returns how many tokens were loaded, having checked their keys."""
        request = new_request(tokens, **fields)
        cached = request.num_computed_tokens = self.load(request, local)
        self.step(request, len(tokens) - cached)
        for token in answer:
            request.all_token_ids.append(token)
            request.num_tokens += 1
            self.step(request, 1)
        request.num_tokens += 1  # the last one sampled
        self.prefixes.finish(request)
        if wait:
            self.flush()
        return cached - local

    def flush(self):
        self.step()
        for worker in self.workers:
            worker.flush()

    def close(self):
        for half in (*self.workers, self.prefixes):
            half.close()


@pytest.fixture
def start_engine(daemon, monkeypatch):
    monkeypatch.setattr(_connector_worker, "_PIECE_BYTES", 2 * BLOCK * 512)
    engines = []

    def start(daemon=daemon, **options):
        engines.append(Engine(daemon, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


# ---- Sharing ----


def test_another_engine_loads_whole_blocks_but_never_the_last_token(start_engine):
    first, second = start_engine(), start_engine()
    assert first.run(answer=range(30)) == 0
    assert second.run() == 96
    assert second.run(PROMPT[:96]) == 80
    assert second.run([*PROMPT[:40], 7, *PROMPT[41:]]) == 32
    assert second.run([*PROMPT, *range(30)], local=32) == 96


def test_a_consumer_saves_nothing_and_a_producer_loads_nothing(start_engine):
    consumer, producer = start_engine(saves=False), start_engine(loads=False)
    assert [each.run() for each in (consumer, consumer, producer, producer)] == [0] * 4
    assert consumer.run() == 96


def test_a_hit_needs_every_rank_and_a_save_repairs_the_missing_one(start_engine):
    engine = start_engine()
    engine.run()
    engine.store.forget(engine.prefixes._shards(engine.prefixes._model(None))[1:])
    assert engine.run(local=96) == 0
    assert start_engine().run() == 96


def test_a_prefix_that_goes_between_the_lookup_and_the_load_is_recomputed(start_engine):
    engine, request = start_engine(), new_request()
    engine.run()
    eventually(lambda: engine.prefixes.match(request, 0) == 96 or engine.step())
    start_engine().prefixes.reset()
    assert engine.load(request, 0) == 0


def test_a_queued_request_is_looked_up_again(start_engine, monkeypatch):
    monkeypatch.setattr(_connector_scheduler, "_LOOKUP_LIFE", 0)
    engine, request = start_engine(), new_request()
    eventually(lambda: engine.prefixes.match(request, 0) == 0)
    start_engine().run()
    eventually(lambda: engine.prefixes.match(request, 0) == 96)


def test_a_request_that_is_aborted_while_it_loads_saves_nothing(start_engine):
    engine, request = start_engine(), new_request()
    engine.run()
    eventually(lambda: engine.prefixes.match(request, 0) == 96)
    engine.prefixes.allocate(request, 96)
    request.num_computed_tokens = 96
    engine.prefixes.finish(request)
    assert not engine.prefixes.plan({}, [], []).saves_before


@pytest.mark.parametrize(("room", "kept"), [(1 << 20, 96), (2 * BLOCK * 512, 32), (0, 0)])
def test_blocks_that_are_reused_during_a_save_are_copied_or_left_out(
    room, kept, start_engine, monkeypatch
):
    monkeypatch.setattr(_connector_worker, "_MAX_PROTECTED_BYTES", room)
    engine, release = start_engine(), threading.Event()
    for worker in engine.workers:
        worker._saver.submit(release.wait)
    engine.run(wait=False)
    engine.run(PROMPT[::-1], wait=False)
    release.set()
    engine.flush()
    assert start_engine().run() == kept


def test_a_reused_block_that_cannot_be_copied_costs_only_its_save(
    start_engine, monkeypatch, caplog
):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    engine, release = start_engine(), threading.Event()
    for worker in engine.workers:
        worker._saver.submit(release.wait, PATIENCE)
    engine.run(wait=False)
    with monkeypatch.context() as patch:
        patch.setattr(Pages, "read", run_out_of_memory)
        engine.run(PROMPT[::-1], wait=False)
    release.set()
    engine.flush()
    (warning,) = warnings_in(caplog)
    assert "OutOfMemoryError" in warning
    assert [start_engine().run(each) for each in (PROMPT, PROMPT[::-1])] == [0, 96]


def test_racing_saves_and_reuses_never_give_a_wrong_key(start_engine, monkeypatch):
    monkeypatch.setattr(_connector_worker, "_MAX_PROTECTED_BYTES", 4 * BLOCK * 512)
    engines, rng = [start_engine(), start_engine(window=32)], random.Random(0)
    loaded = 0
    for _ in range(150):
        tokens = [token for _ in range(rng.randint(1, 8)) for token in [rng.randrange(2)] * 13]
        loaded += rng.choice(engines).run(tokens, [1] * rng.randrange(20), wait=False)
    assert loaded


# ---- No stale key ----


def test_any_ranks_weights_and_the_count_of_ranks_keep_prefixes_apart(start_engine):
    models = ("a", "b"), ("a", "c"), ("b", "a"), ("a",), ("a", None)
    assert [start_engine(weights=each).run() for each in models] == [0] * 5
    assert [start_engine(weights=each).run() for each in models] == [96] * 4 + [0]


def test_keys_of_earlier_weights_are_never_saved_under_the_new_ones(start_engine):
    engine, request = start_engine(), new_request()
    engine.load(request, 0)
    engine.step(request, 40)
    engine.weights[1] = "c"
    engine.prefixes.weights_may_have_changed()
    engine.step(request, 60)
    engine.prefixes.finish(request)
    engine.run(local=32)  # as vLLM's own prefix cache would have it
    assert start_engine(weights=("a", "c"), saves=False).run() == 0
    assert start_engine(saves=False).run() == 32
    assert [engine.run(), engine.run()] == [0, 96]


def test_a_call_that_leaves_the_weights_alone_changes_nothing(start_engine):
    engine = start_engine()
    engine.run(PROMPT[:40])
    engine.prefixes.weights_may_have_changed()
    engine.run(local=32)
    assert start_engine().run() == 96


def test_an_adapter_that_is_reloaded_unannounced_shares_nothing_until_it_is_asked_for(start_engine):
    engine = start_engine()
    lora = {"lora_request": SimpleNamespace(lora_int_id=1, load_inplace=False)}
    assert [engine.run(), engine.run(**lora), engine.run(**lora)] == [0, 0, 96]
    engine.adapter = "another"
    assert [engine.run(**lora), engine.run(PROMPT[::-1], **lora)] == [0, 0]
    assert start_engine().run(PROMPT[::-1], **lora) == 0
    engine.prefixes.adapters_may_have_changed()
    assert [engine.run(**lora), engine.run(**lora), engine.run()] == [0, 96, 96]


def test_a_reset_forgets_every_salt_of_its_own_model_only(start_engine):
    engine, other = start_engine(), start_engine(weights=("c", "d"))
    other.run()
    engine.run(cache_salt="a")
    engine.run(wait=False)
    engine.prefixes.reset()
    assert [engine.run(), engine.run(cache_salt="a"), other.run()] == [0, 0, 96]


class Fields(UserDict):
    def get_data(self):
        return self.data


def image(offset=40, identifier="uuid", **fields):
    return {
        "mm_features": [
            SimpleNamespace(
                data=Fields(fields or {"pixels": torch.ones(3, 4)}),
                modality="image",
                identifier=identifier,
                is_metadata_only=False,
                mm_position=SimpleNamespace(offset=offset, length=20, is_embed=None),
            )
        ]
    }


def embeddings(changed_row):
    rows = torch.zeros(100, 4, dtype=torch.bfloat16)
    rows[changed_row] = 1
    return {"prompt_embeds": rows}


@pytest.mark.parametrize(
    ("one", "other", "lookahead", "shared"),
    [
        ({}, {"cache_salt": ""}, 0, 0),
        ({"cache_salt": "\ud800"}, {"cache_salt": "\0"}, 0, 0),
        (image(), image(), 0, 96),
        (image(), {}, 0, 32),
        (image(), image(pixels=torch.ones(4, 3)), 0, 32),
        (image(), image(pixels=torch.zeros(3, 4)), 0, 32),
        (image(), image(identifier="another"), 0, 32),
        (image(), image(offset=41), 0, 32),
        (image(48), {}, 0, 48),
        (image(48), {}, 1, 32),
        (embeddings(70), embeddings(70), 0, 96),
        (embeddings(70), embeddings(71), 0, 64),
        (embeddings(64), embeddings(99), 1, 48),
        (embeddings(0), embeddings(0) | {"prompt_is_token_ids": [True] * 100}, 0, 0),
        ({}, {"tokens": [*PROMPT[:48], 0, *PROMPT[49:]]}, 0, 48),
        ({}, {"tokens": [*PROMPT[:48], 0, *PROMPT[49:]]}, 1, 32),
    ],
)
def test_ids_differ_from_the_first_page_whose_keys_differ(one, other, lookahead, shared):
    at_once, by_page = (PrefixIds(new_request(**each), None, lookahead) for each in (one, other))
    ids = at_once.first(96)
    assert max(n for n in range(0, 97, 16) if by_page.first(n) == ids[:n]) == shared


@pytest.mark.parametrize("fields", [{"address": 4096}, {"pixels": None}, {"pixels": object()}])
def test_sharing_stops_before_an_image_that_cannot_be_read(fields):
    assert PrefixIds(new_request(**image(**fields)), None, 0).limit(100) == 40


def test_a_models_hash_covers_buffers_and_weights_that_a_cpu_kernel_has_packed():
    def model(weight, scale=1.0, kernel=True):
        layer = torch.nn.Module()
        layer.register_buffer("_k_scale", torch.tensor(scale), persistent=False)
        layer.weight, layer.input_size = torch.nn.Parameter(torch.empty(0)), 8
        if kernel:
            layer.cpu_linear = lambda rows, *_: rows @ weight.T
        return torch.nn.Sequential(layer)

    weight = torch.randn(4, 8)
    changed = weight.index_put((torch.tensor(3), torch.tensor(7)), torch.tensor(5.0))
    hashes = [hash_model(model(*each)) for each in ([weight], [weight], [changed], [weight, 2.0])]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
    with pytest.raises(attnd.Unsupported, match=r"'0\.weight' cannot be read"):
        hash_model(model(weight, kernel=False))
    with pytest.raises(attnd.Unsupported, match="not in memory"):
        hash_model(torch.nn.Linear(2, 2, device="meta"))


def test_a_model_whose_rope_depends_on_the_length_has_no_hash():
    rope = torch.nn.Module()
    rope.rope_type = "dynamic"
    with pytest.raises(attnd.Unsupported, match="dynamic RoPE"):
        hash_model(torch.nn.Sequential(rope))


# ---- Pages ----


def test_any_bits_in_any_layout_come_back_unchanged(daemon):
    """Two groups of other block sizes, split into kernel blocks, and a window's null blocks."""

    def caches():
        noise = [torch.empty(12, 16, 3, 8, dtype=torch.uint8).random_() for _ in range(3)]
        first = noise[0].view(torch.float8_e4m3fn).transpose(1, 2)
        return [
            [first, noise[1].view(12, 1, 16, 24).view(torch.bfloat16)],
            [noise[2].view(12, 3, 16, 8)],
        ]

    old, new = caches(), caches()
    expected = [[each.view(torch.uint8).clone() for each in group] for group in new]
    source, target = Pages(old, [16, 32]), Pages(new, [16, 32])
    store, shard = Store(daemon.unix, PATIENCE), Shard("salt", source.row_bytes)

    def read(position, rows):
        source.read(source.blocks(([5, 1, 7, 2], [4, 3]), position, position + 32), rows)
        return rows

    def write(position, rows):
        target.write(target.blocks(([8, 9, 3, 4], [NULL_BLOCK, 1]), position, position + 32), rows)

    store.save(shard, range(64), 32, read)
    assert store.load(shard, range(64), 0, 32, write)
    store.close()
    for group, (to, of) in enumerate([([8, 9, 3, 4], [5, 1, 7, 2]), ([2, 3], [6, 7])]):
        for wanted, was, now in zip(expected[group], old[group], new[group], strict=True):
            wanted[to] = was.view(torch.uint8)[of]
            assert torch.equal(now.view(torch.uint8), wanted)


@pytest.mark.parametrize("shape", [(4, 16, 8), (4, 1, 12, 8), (4, 1, 16, 3)])
def test_other_pages_are_refused(shape):
    with pytest.raises(attnd.Unsupported, match=r"needs pages of \[blocks, kv_heads, 16"):
        Pages([[torch.zeros(shape, dtype=torch.float16)]], [16])


# ---- A daemon that fails ----


def test_an_absent_daemon_costs_one_warning_and_is_used_once_it_is_back(
    start_engine, start_daemon, tmp_path, caplog
):
    engine = start_engine(SimpleNamespace(unix=f"unix:{tmp_path}/attnd.sock"))
    engine.store.open()
    assert [engine.run(), engine.run()] == [0, 0]
    for _ in range(2):
        daemon = start_daemon(folder=tmp_path)
        eventually(lambda: engine.run() == 96)
        daemon.kill()
    (warning,) = warnings_in(caplog)
    assert "recomputes" in warning


def test_a_frozen_daemon_is_waited_for_once_and_does_a_missed_reset_later(
    start_engine, start_daemon, caplog
):
    daemon = start_daemon()
    start_engine(daemon).run()
    engine = start_engine(daemon, saves=False)
    engine.store.timeout = 0.3
    with daemon.frozen():
        assert engine.run() == 0
        assert engine.store.is_stalled
        assert engine.prefixes.match(new_request(), 0) == 0
        engine.prefixes.reset()
    assert len(warnings_in(caplog)) == 1
    start_engine(daemon, loads=False).run()
    eventually(lambda: not engine.store.is_stalled)
    assert engine.run() == 0
    start_engine(daemon).run()
    eventually(lambda: engine.run() == 96)


def test_a_full_daemon_costs_one_warning(start_engine, start_daemon, caplog):
    daemon = start_daemon("--kv-memory", "1MiB")
    engine = start_engine(daemon)
    with attnd.connect(daemon.unix) as client:
        cache = client.cache("hog", layers=1, kv_heads=1, head_dim=64, dtype=torch.float32)
        with cache.sequence() as hog:
            hog.reserve(16 * cache.stats().pages_free)
            assert [engine.run(), engine.run()] == [0, 0]
    eventually(lambda: engine.run() == 96)
    (warning,) = warnings_in(caplog)
    assert "attnd is full" in warning


# ---- Options ----


def test_the_address_comes_from_the_options_or_else_the_environment(monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", "unix:a")
    assert configured_store({}).address == "unix:a"
    copy = pickle.loads(pickle.dumps(configured_store({"address": "unix:b", "timeout": 2})))
    assert (copy.address, copy.timeout) == ("unix:b", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"set \$ATTND_ADDRESS"),
        ({"adress": "unix:a"}, "no option 'adress'"),
        ({"address": 7700}, "address is 7700"),
        ({"address": "nonsense"}, "nonsense"),
        ({"address": "unix:a", "timeout": "1"}, "timeout is '1'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(attnd.InvalidArgument, match=message):
        configured_store(options).open()
