"""An evicted prefix goes to host memory, then to the disk, and a match brings it back."""

import ctypes
import os
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import attnd
from attnd import _library as lib
from daemons import cuda_environment, eventually
from decoder import Decoder, pages, text
from fuse import MNT_DETACH
from scraper import TOKENS, watched, write_tenants
from snapshots import LIBC, traced

MODEL = Decoder(head_dim=64, page_size=16, fingerprint="weights")
PAGE_BYTES = 8 << 10
SMALL = ("--kv-memory", "64KiB", "--threads", "1")  # 8 of those pages
IN_MEMORY = (*SMALL, "--spill-memory", "1MiB")


def prompt(number, length=4):
    """Its match is `length` pages."""
    return text(16 * length + 1, 1000 * number)


def remember(cache, ids, model=MODEL, **options):
    model.prefill(cache, ids, **options).close()


def evict_all(cache):
    stats = cache.stats()
    with cache.sequence() as hog:
        hog.reserve((stats.pages_limit - stats.pages_used) * stats.page_size)
    assert pages(cache)[1] == 0


def match(cache, ids, model=MODEL, salt=""):
    """The tokens that are found. Their keys are checked, and the rest are computed."""
    with cache.sequence(ids, salt=salt) as sequence:
        length = sequence.length
        model.feed(cache, sequence, ids, salt)
    return length


def spill_files(daemon, folder=None):
    """Those in the folder or, with none, in memory."""
    start = f"{folder}/" if folder else "/memfd:attnd-spill"
    found = []
    for path in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        try:
            found += [path] if os.readlink(path).startswith(start) else []
        except FileNotFoundError:
            continue
    return found


def size_of(files):
    return sum(path.stat().st_size for path in files)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "spills"


# ---- Matching ----

LAYERS = {"layers": 3, "kv_heads": [1, 2, 1], "window": [None, 7, None], "rollback": 3}
KINDS = {
    "plain": {},
    "groups": LAYERS | {"dtype": torch.bfloat16},
    "only a window": {"window": 10},
    "latent fp8": {"head_dim": 24, "v_head_dim": 16, "latent": True}
    | {"kv_dtype": torch.float8_e4m3fn},
    "int8": LAYERS | {"kv_dtype": torch.int8},
    "mapped": LAYERS | {"mapped": True},
}


@pytest.mark.parametrize(
    ("tier", "device"),
    [("memory", "cpu"), ("disk", "cpu"), pytest.param("memory", "cuda", marks=pytest.mark.emu)],
)
def test_a_spilled_prefix_comes_back_with_the_same_bits(start_daemon, use, folder, tier, device):
    place = ("--spill-memory", "1MiB" if tier == "memory" else "0", "--spill-dir", folder)
    popen = {"env": cuda_environment()} if device == "cuda" else {}
    client = use(start_daemon("--device", device, "--kv-memory", "64MiB", *place, **popen).unix)
    length, limit = (148, 256) if device == "cpu" else (20, 32)  # the emulator is slow
    for kind, arguments in KINDS.items():
        model, ids = Decoder(**arguments, max_tokens=limit), text(length + 2)
        cache = model.cache(client, kind)
        remember(cache, ids[:-1], model)

        def observe(cache=cache, model=model, ids=ids):
            with cache.sequence(ids) as sequence:
                assert sequence.length == length
                starts = [length + 1 - each.window if each.window else 0 for each in model.layers]
                kept = [sequence.read(layer, start) for layer, start in enumerate(starts)]
                sequence.truncate(length - model.arguments.get("rollback", 0), keep_ids=True)
                return [*(x for pair in kept for x in pair), model.feed(cache, sequence, ids)]

        before = observe()
        with cache.sequence() as hog:
            hog.reserve(limit)
        assert pages(cache) == (0, 0)
        assert all(map(torch.equal, observe(), before)), kind


def test_a_match_goes_through_pages_and_both_tiers(start_daemon, use, folder, tmp_path):
    flags = (*SMALL, "--spill-memory", "16KiB", "--spill-dir", folder)
    daemon, scraper = watched(start_daemon, tmp_path, *flags)
    cache = MODEL.cache(use(daemon.unix))
    remember(cache, prompt(1, 7))
    with cache.sequence() as hog:
        hog.reserve(6 * 16)
    assert (pages(cache), cache.stats().pages_spilled) == ((0, 2), 5)
    metrics = scraper.metrics()
    assert metrics("attnd_cache_spilled_pages") == 5
    assert metrics("attnd_spilled_prefix_bytes", tier="memory") == 2 * PAGE_BYTES
    assert metrics("attnd_spilled_prefix_bytes", tier="disk") == 3 * PAGE_BYTES

    assert match(cache, prompt(1, 7)) == 7 * 16
    assert (cache.stats().pages_spilled, cache.stats().prefix_tokens) == (0, 7 * 16)
    metrics, tiers = scraper.metrics(), ("memory", "disk")
    assert [metrics("attnd_prefix_spilled_pages_total", tier=tier) for tier in tiers] == [5, 3]
    assert [metrics("attnd_prefix_restored_pages_total", tier=tier) for tier in tiers] == [2, 3]
    assert metrics("attnd_spilled_prefix_bytes") == metrics("attnd_prefix_failed_pages_total") == 0


@pytest.mark.parametrize(("memory", "disk"), [(10, 0), (0, 10), (4, 6)])
def test_full_tiers_drop_the_least_recently_used_from_its_end(
    start_daemon, use, folder, memory, disk
):
    flags = ("--spill-memory", f"{8 * memory}KiB")
    flags += ("--spill-dir", folder, "--spill-disk", f"{8 * disk}KiB") if disk else ()
    cache = MODEL.cache(use(start_daemon(*SMALL, *flags).unix))
    for number in (1, 2, 3, 1):
        match(cache, prompt(number))
    evict_all(cache)
    assert cache.stats().pages_spilled == 10
    assert cache.sequence(prompt(2)).length == 2 * 16
    assert cache.sequence(prompt(3)).length == 4 * 16


def test_a_match_outlives_being_pushed_out_by_the_room_that_it_needs(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*SMALL, "--spill-memory", "32KiB").unix))
    remember(cache, prompt(1))
    remember(cache, prompt(2, 7))
    assert match(cache, prompt(1)) == 4 * 16


@pytest.mark.parametrize("window", [None, 33])
def test_a_match_that_lacks_pages_is_shorter(start_daemon, use, window):
    model = Decoder(head_dim=64, page_size=16, window=window)
    cache = model.cache(use(start_daemon(*IN_MEMORY).unix))
    remember(cache, prompt(1, 6), model)
    evict_all(cache)
    with cache.sequence() as hog:
        hog.reserve(7 * 16)
        with cache.sequence(prompt(1, 6)) as sequence:
            assert sequence.length == 16
            assert pages(cache) == (8, 0)
    assert match(cache, prompt(1, 6), model) == 6 * 16


def test_a_match_offloads_an_idle_sequence_as_a_step_would(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*IN_MEMORY).unix))
    remember(cache, prompt(1))
    idle = MODEL.prefill(cache, text(8 * 16 - 1))
    assert match(cache, prompt(1)) == 4 * 16
    assert idle.info().offloaded
    MODEL.feed(cache, idle, text(8 * 16))


def test_an_open_that_is_refused_restores_nothing(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*IN_MEMORY).unix))
    remember(cache, prompt(1))
    idle = MODEL.prefill(cache, text(8 * 16 - 1), name="taken")
    before = cache.stats()
    with pytest.raises(attnd.InvalidArgument, match="already has a sequence named 'taken'"):
        cache.sequence(prompt(1), name="taken")
    assert (cache.stats(), idle.info().offloaded) == (before, False)


def test_without_a_tier_an_evicted_prefix_is_dropped(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*SMALL).unix))
    remember(cache, prompt(1))
    evict_all(cache)
    assert (cache.stats().pages_spilled, match(cache, prompt(1))) == (0, 0)


def test_a_program_built_before_the_count_existed_still_gets_its_statistics(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*SMALL).unix))
    stats = lib.CacheStats()
    stats.size, stats.pages_spilled = lib.CacheStats.pages_spilled.offset, -1
    lib.run(lib.cache_get_stats, cache._connection.handle, cache._id, ctypes.byref(stats))
    assert (stats.size, stats.pages_limit, stats.pages_spilled) == (80, 8, -1)


def test_many_pages_take_few_files_and_little_table_memory(start_daemon, use, folder):
    flags = ("--kv-memory", "256KiB", "--max-table-memory", "4MiB", "--spill-memory", "64KiB")
    daemon = start_daemon(*flags, "--spill-dir", folder, "--spill-disk", "1MiB")
    cache = Decoder(page_size=1).cache(use(daemon.unix))
    rows = torch.ones(500, 1, 8)
    for number in range(40):  # an index of them all would stop the prefix tree from growing
        with cache.sequence(text(500, 500 * number)) as new, cache.step([new], [500]) as step:
            step.append(0, rows, rows)
    assert cache.stats().pages_spilled > 1000
    assert len(spill_files(daemon) + spill_files(daemon, folder)) <= 2 * 34
    evict_all(cache)
    assert cache.sequence(text(501, 500 * 39)).length == 500


def test_clients_that_spill_and_restore_at_once_get_their_own_keys(start_daemon, folder):
    """Two caches evict each other's prefixes, and the one with small pages gets compacted."""
    shape = {"layers": 2, "window": [None, 20], "fingerprint": "weights"}
    models = Decoder(**shape, head_dim=64, page_size=16), Decoder(**shape, head_dim=32)
    flags = ("--kv-memory", "512KiB", "--spill-memory", "128KiB", "--spill-disk", "512KiB")
    daemon = start_daemon(*flags, "--spill-dir", folder, "--threads", "1")

    def work(seed):
        rng, hits = random.Random(seed), 0
        with attnd.connect(daemon.unix) as client:
            model = models[seed % 2]
            cache = model.cache(client, f"model {seed % 2}")
            for _ in range(60):
                salt = rng.choice(("", "", "salt"))
                hits += match(cache, prompt(rng.randrange(12), rng.randint(1, 5)), model, salt) > 0
                if rng.random() < 0.1:
                    cache.forget("salt")
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(work, range(4))) > 0
    daemon.drop_caches()
    eventually(lambda: not spill_files(daemon) + spill_files(daemon, folder))


# ---- No stale key ----


def test_a_spilled_prefix_serves_only_its_salt_until_that_is_forgotten(start_daemon, use):
    cache = MODEL.cache(use(start_daemon(*IN_MEMORY).unix))
    for salt in ("old", "new"):
        remember(cache, prompt(1), salt=salt)
    evict_all(cache)
    assert cache.sequence(prompt(1)).length == 0
    cache.forget("old")
    assert cache.stats().pages_spilled == 4
    assert [match(cache, prompt(1), salt=salt) for salt in ("old", "new")] == [0, 4 * 16]


@pytest.mark.parametrize("end", ["drop", "disconnect"])
def test_spilled_prefixes_end_with_their_cache_or_their_connection(start_daemon, use, end):
    daemon = start_daemon(*IN_MEMORY)
    client = use(daemon.unix)
    cache = MODEL.cache(client, fingerprint="")
    remember(cache, prompt(1))
    evict_all(cache)
    assert size_of(spill_files(daemon)) == 4 * PAGE_BYTES
    assert MODEL.cache(use(daemon.unix), fingerprint="").sequence(prompt(1)).length == 0
    eventually(lambda: cache.stats().sequences == 0)
    cache.drop() if end == "drop" else client.close()
    eventually(lambda: not spill_files(daemon))
    assert match(MODEL.cache(use(daemon.unix), fingerprint=""), prompt(1)) == 0


def test_a_cache_can_be_dropped_while_another_evicts_its_prefixes(start_daemon, use):
    daemon = start_daemon("--kv-memory", "8MiB", "--spill-memory", "1GiB", "--threads", "1")
    clients = use(daemon.unix), use(daemon.unix)
    shape = {"layers": 1, "kv_heads": 8, "head_dim": 256, "dtype": torch.float32}
    rows = torch.ones(512, 8, 256)  # as keys and values, all of the memory
    with ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            old, new = (each.cache(name, **shape) for each, name in zip(clients, "ab", strict=True))
            with old.sequence(text(512)) as sequence, old.step([sequence], [512]) as step:
                step.append(0, rows, rows)
            with new.sequence() as hog:
                evicting = pool.submit(hog.reserve, 512)
                while old.stats().pages_used == 0 and not evicting.done():
                    pass  # until pages are held, to be copied
                old.drop()
                evicting.result()


@pytest.mark.parametrize("harm", ["overwritten", "cut short"])
def test_a_damaged_file_is_a_shorter_match(start_daemon, use, folder, harm):
    daemon = start_daemon(*SMALL, "--spill-dir", folder)
    cache = MODEL.cache(use(daemon.unix))
    remember(cache, prompt(1))
    evict_all(cache)
    (path,) = spill_files(daemon, folder)
    with path.open("r+b") as file:  # a prefix is evicted from its end
        if harm == "overwritten":
            file.seek(PAGE_BYTES + 100)
            file.write(b"damage")
        else:
            file.truncate(4 * PAGE_BYTES - 1)
    assert match(cache, prompt(1)) == (2 * 16 if harm == "overwritten" else 0)
    evict_all(cache)
    assert match(cache, prompt(1)) == 4 * 16


# ---- Prefixes give way ----


@pytest.mark.parametrize("on_request", [True, False])
@pytest.mark.parametrize("has_disk", [True, False])
def test_prefixes_give_way_to_an_offloaded_sequence(
    start_daemon, use, folder, has_disk, on_request
):
    flags = ("--spill-dir", folder) if has_disk else ()
    daemon = start_daemon(*SMALL, "--spill-memory", "48KiB", *flags)
    cache = MODEL.cache(use(daemon.unix))
    remember(cache, prompt(1, 6))
    evict_all(cache)
    idle = cache.sequence()
    MODEL.feed(cache, idle, text(3 * 16))  # with its header, it leaves room for two pages
    with cache.sequence() as hog:
        idle.offload() if on_request else hog.reserve(8 * 16)
    assert idle.info().offloaded
    eventually(lambda: len(spill_files(daemon)) == 3)
    assert 5 * PAGE_BYTES < size_of(spill_files(daemon)) <= 6 * PAGE_BYTES
    assert match(cache, prompt(1, 6)) == (6 if has_disk else 2) * 16
    MODEL.feed(cache, idle, text(3 * 16 + 1))


def test_prefixes_leave_a_small_disk_to_sequences(start_daemon, use, folder, request):
    folder.mkdir()
    if LIBC.mount(b"small", bytes(folder), b"tmpfs", 0, b"size=256k"):
        pytest.skip("no file system can be mounted here")
    request.addfinalizer(lambda: LIBC.umount2(bytes(folder), MNT_DETACH))
    cache = MODEL.cache(use(start_daemon(*SMALL, "--spill-dir", folder).unix))
    for number in range(20):
        remember(cache, prompt(number))
    assert 8 <= cache.stats().pages_spilled <= 17
    sequences = [cache.sequence() for _ in range(4)]
    for sequence in sequences:
        MODEL.feed(cache, sequence, text(6 * 16))
        sequence.offload()
    MODEL.feed(cache, sequences[0], text(6 * 16 + 1))


def test_a_tenant_spills_only_into_its_own_share(start_daemon, tmp_path):
    flags = ("--kv-memory", "256KiB", "--spill-memory", "128KiB")
    daemon = start_daemon(*flags, "--tenant-file", write_tenants(tmp_path))
    with (
        attnd.connect(daemon.unix, token=TOKENS["alpha"]) as alpha,
        attnd.connect(daemon.unix, token=TOKENS["beta"]) as beta,
    ):
        ours, theirs = MODEL.cache(alpha), MODEL.cache(beta)
        remember(ours, prompt(1, 6))
        evict_all(ours)
        assert [match(theirs, prompt(number)) for number in range(1, 20)] == [0] * 19
        for client, share in ((alpha, 4), (beta, 12)):
            (row,) = client.status()["tenants"]
            assert row["spilled_prefix_bytes"] == row["spill_bytes_limit"] == share * PAGE_BYTES
        assert match(ours, prompt(1, 6)) == 4 * 16


# ---- A disk that is broken or has stalled ----


@pytest.mark.parametrize("memory", [0, 2])
def test_a_broken_disk_costs_only_its_prefixes(start_daemon, use, folder, tmp_path, memory):
    flags = (*SMALL, "--spill-memory", f"{8 * memory}KiB", "--spill-dir", folder)
    daemon, scraper = watched(start_daemon, tmp_path, *flags)
    cache = MODEL.cache(use(daemon.unix))
    folder.rmdir()
    remember(cache, prompt(1))
    evict_all(cache)
    assert scraper.metrics()("attnd_prefix_failed_pages_total", tier="disk") > 0
    assert match(cache, prompt(1)) == memory * 16

    folder.mkdir()
    eventually(lambda: evict_all(cache) or match(cache, prompt(1)) == 4 * 16)


def test_a_write_that_is_cut_short_leaves_the_earlier_pages(start_daemon, use, folder):
    daemon = start_daemon(*SMALL, "--spill-dir", folder)
    cache = MODEL.cache(use(daemon.unix))
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4 * PAGE_BYTES + 100,) * 2)
    for number in (1, 2):
        remember(cache, prompt(number))
    evict_all(cache)
    assert [match(cache, prompt(number)) for number in (1, 2)] == [4 * 16, 0]


@pytest.mark.parametrize("call", ["pwrite64", "pread64"])
def test_a_stalled_disk_holds_up_no_step(start_daemon, use, folder, call):
    daemon = start_daemon(*SMALL, "--spill-dir", folder)
    cache = MODEL.cache(use(daemon.unix))
    remember(cache, prompt(1))
    if call == "pread64":
        evict_all(cache)
    with traced(daemon, "-e", f"inject={call}:delay_enter=600s", "-o", os.devnull):
        for _ in range(3):
            if call == "pwrite64":
                evict_all(cache)
            with cache.sequence(prompt(1)) as sequence:
                assert sequence.length == 0
                sequence.reserve(8 * 16)
        cache.drop()
    eventually(lambda: not spill_files(daemon, folder))


def test_a_match_at_max_tokens_does_not_wait_for_a_stalled_save(start_daemon, use, folder):
    daemon = start_daemon("--spill-memory", "1MiB", "--snapshot-dir", folder)
    saver, matcher = (MODEL.cache(use(daemon.unix, timeout=20), max_tokens=8 * 16) for _ in "ab")
    remember(saver, prompt(1))
    named = MODEL.prefill(saver, text(8 * 16 - 1), name="named")
    files = len(spill_files(daemon, folder))
    with ThreadPoolExecutor(1) as pool:
        with traced(daemon, "-e", "inject=pwrite64:delay_enter=600s", "-o", os.devnull):
            saving = pool.submit(named.save)
            eventually(lambda: len(spill_files(daemon, folder)) > files)
            assert matcher.sequence(prompt(1)).length == 0
        saving.result()


@pytest.mark.parametrize(("flags", "found"), [((), 64), (("--drop-prefixes",), 0)])
def test_an_operator_can_leave_the_tiers_to_sequences(start_daemon, use, flags, found):
    cache = MODEL.cache(use(start_daemon(*IN_MEMORY, *flags).unix))
    remember(cache, prompt(1))
    evict_all(cache)
    assert match(cache, prompt(1)) == found
    with MODEL.prefill(cache, prompt(2)) as sequence:
        sequence.offload()
        assert sequence.info().offloaded
