"""A named generation outlives its worker, and a successor ends it with the same tokens."""

import functools
import json
import shutil
import uuid

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import attnd
import attnd.hf
from daemons import DATA, eventually
from tiny_models import (
    assert_close,
    assert_same_generation,
    batch,
    build,
    generate,
    generate_shared,
    twins,
)

pytestmark = pytest.mark.usefixtures("client")

PROMPT = "..xxxxxxxxx"
TOKENS = 12


class Crash(BaseException):
    pass


class Streamer(BaseStreamer):
    """Keeps what it is given, and calls `then` as token number `at` arrives."""

    def __init__(self, at=None, then=None):
        self.pieces, self.at, self.then = [], at, then

    def put(self, value):
        self.pieces.append(value.tolist())
        if len(self.pieces) - 1 == self.at:
            self.then()

    def end(self):
        self.pieces.append("end")


def crash():
    raise Crash


@pytest.fixture
def named(start_daemon, use):
    """`generate_shared` with a name, on a daemon where what it leaves behind disturbs nobody."""
    use(start_daemon().unix)
    return functools.partial(generate_shared, model_id="m", name="story", max_new_tokens=TOKENS)


def interrupt(call, *arguments, at, **options):
    with pytest.raises(Crash):
        call(*arguments, streamer=Streamer(at, crash), **options)


@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampled"])
@pytest.mark.parametrize("at", [1, 6, TOKENS])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_successor_computes_only_what_is_left(named, family, at, do_sample):
    (model, eager), inputs = twins(family), batch(PROMPT)
    options = {"do_sample": do_sample, "repetition_penalty": 1.3}
    whole, stream = Streamer(), Streamer()
    expected = generate(eager, inputs, max_new_tokens=TOKENS, streamer=whole, **options)
    interrupt(named, model, inputs, at=at, rollback=0, **options)

    actual, fed = named(model, inputs, streamer=stream, rollback=0, **options)
    assert fed == [1] * (TOKENS - at + 1)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits[at - 1 :]))
    assert stream.pieces == whole.pieces
    assert actual.cache.stats().sequences == 0


@pytest.mark.parametrize(("passes", "first"), [(0, 9), (2, 5), (6, 1)])
def test_a_worker_may_die_within_a_pass(named, passes, first):
    (model, eager), inputs = twins("llama"), batch(PROMPT)
    calls = iter(range(passes, -1, -1))
    hook = model.lm_head.register_forward_hook(lambda *_: None if next(calls) else crash())
    with hook, pytest.raises(Crash):
        named(model, inputs, prefill_chunk_size=3)
    actual, fed = named(model, inputs)
    assert fed[0] == first
    assert actual.sequences.equal(generate(eager, inputs, max_new_tokens=TOKENS).sequences)


@pytest.mark.parametrize(("length", "at"), [(1, 1), (12, 1), (9, 4)])
def test_a_successor_may_die_while_it_takes_back_the_last_token(named, monkeypatch, length, at):
    """With 12 tokens cached, the window's margin ends at a page's edge."""
    (model, eager), inputs = twins("mistral"), batch("x" * length)
    interrupt(named, model, inputs, at=at, rollback=0)
    with monkeypatch.context() as patch:
        patch.setattr(attnd.Cache, "step", lambda *_, **__: crash())
        with pytest.raises(Crash):
            named(model, inputs, rollback=0)
    actual, _ = named(model, inputs, rollback=0)
    assert actual.sequences.equal(generate(eager, inputs, max_new_tokens=TOKENS).sequences)


@pytest.mark.parametrize(
    "limits", [{"max_length": 21}, {"max_new_tokens": 12, "min_new_tokens": 7}], ids=str
)
def test_limits_count_from_the_prompt_and_not_from_the_takeover(named, limits):
    (model, eager), ids = twins("llama"), batch("x" * 9)["input_ids"]
    ends = {"eos_token_id": list(range(1, 90))} if "min_new_tokens" in limits else {}
    config = GenerationConfig(**limits, **ends)
    call = functools.partial(attnd.hf.generate, model_id="m", name="n", generation_config=config)
    interrupt(call, model, ids, at=5)
    assert call(model, ids).equal(eager.generate(ids, generation_config=config))


def test_a_takeover_fences_a_worker_that_still_runs(named):
    (model, eager), inputs = twins("llama"), batch(PROMPT)
    successor = functools.partial(
        named, build("llama"), inputs, client=attnd.connect(attnd.default_client().address)
    )
    with pytest.raises(attnd.SequenceLost):
        named(model, inputs, streamer=Streamer(4, lambda: interrupt(successor, at=8)))
    actual, fed = successor()
    assert len(fed) == TOKENS - 7
    assert actual.sequences.equal(generate(eager, inputs, max_new_tokens=TOKENS).sequences)


def test_a_generation_survives_a_restart_of_the_daemon(start_daemon, use, tmp_path):
    (model, eager), inputs = twins("qwen2"), batch(PROMPT)
    named = functools.partial(generate_shared, model_id="m", name="n", max_new_tokens=TOKENS)
    with start_daemon("--snapshot-dir", tmp_path) as first:
        use(first.unix)
        interrupt(named, model, inputs, at=7, rollback=0)
        first.stop()
    use(start_daemon("--snapshot-dir", tmp_path).unix)
    actual, fed = named(model, inputs, rollback=0)
    assert fed == [1] * (TOKENS - 6)
    assert actual.sequences.equal(generate(eager, inputs, max_new_tokens=TOKENS).sequences)


def continued(eager, ids, done):
    """What `eager` makes of a generation whose first `done` new tokens are those in `ids`."""
    start = ids[:, : ids.shape[1] - TOKENS + done]
    inputs = {"input_ids": start, "attention_mask": torch.ones_like(start)}
    return generate(eager, inputs, max_new_tokens=TOKENS - done)


def test_the_name_is_refused_to_weights_that_differ_in_one_value(named):
    model, inputs = build("llama"), batch(PROMPT)
    interrupt(named, model, inputs, at=5)
    weight = model.model.layers[0].self_attn.k_proj.weight.data
    weight[3, 5] *= 2
    with pytest.raises(attnd.InvalidArgument, match="unfinished generation with another"):
        named(model, inputs)
    weight[3, 5] /= 2
    assert named(model, inputs)[1] == [1] * (TOKENS - 4)


def test_a_successor_with_other_settings_keeps_the_tokens_and_recomputes_their_keys(named):
    (model, eager), inputs = twins("llama"), batch("x" * 9)
    before = generate(eager, inputs, max_new_tokens=TOKENS).sequences
    interrupt(named, model, inputs, at=5)
    for each in (model, eager):
        each.model.rotary_emb.inv_freq /= 4
    actual, fed = named(model, inputs)
    assert fed[0] == 9 + 4
    assert_same_generation(actual, continued(eager, before, 4))
    assert actual.cache.stats().sequences == 0


def test_a_later_attnd_keeps_the_tokens_and_recomputes_their_keys(named, monkeypatch):
    """The code of attnd's attention function is part of the salt, and changes between versions."""
    (model, eager), inputs = twins("llama"), batch("x" * 9)
    interrupt(named, model, inputs, at=5)

    def rewritten(*arguments, **options):
        return attnd.hf.attention(*arguments, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "attnd", rewritten)
    actual, fed = named(model, inputs)
    assert fed[0] == 9 + 4
    assert actual.sequences.equal(generate(eager, inputs, max_new_tokens=TOKENS).sequences)
    assert actual.cache.stats().sequences == 0


def test_a_model_with_hooks_resumes_from_the_ids_alone(named):
    (model, eager), inputs, steering = twins("llama"), batch("x" * 9), torch.zeros(32)
    for each in (model, eager):
        each.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + steering)
    before = generate(eager, inputs, max_new_tokens=TOKENS).sequences
    with pytest.warns(UserWarning, match="forward hook"):
        interrupt(named, model, inputs, at=5)
    steering += 1
    with pytest.warns(UserWarning, match="forward hook"):
        actual, _ = named(model, inputs)
    assert_same_generation(actual, continued(eager, before, 4))
    assert actual.cache.stats().pages_evictable == 0


def test_keys_from_weights_that_changed_within_the_call_are_not_left_to_a_successor(named):
    (model, eager), inputs = twins("llama"), batch("x" * 9)
    calls = iter(range(5, -1, -1))
    model.lm_head.register_forward_hook(lambda *_: None if next(calls) else crash())
    update = Streamer(2, model.model.layers[0].self_attn.k_proj.weight.data.neg_)
    with pytest.raises(Crash):
        named(model, inputs, streamer=update)
    actual, fed = named(build("llama"), inputs)
    assert fed[0] == 9 + 5
    assert_same_generation(actual, continued(eager, actual.sequences, 5))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_worker_that_cannot_clean_up_after_an_update_leaves_only_ids(named, family):
    """A takeover stands in for a kill: after either, the worker cannot touch the sequence."""
    (model, eager), inputs, results = twins(family), batch("x" * 9), []

    def update_then_lose(ids, scores):
        if ids.shape[1] == 9 + 2:
            model.model.layers[0].self_attn.k_proj.weight.neg_()
        if ids.shape[1] == 9 + 5:
            with attnd.connect(attnd.default_client().address) as other:
                results.extend(named(build(family), inputs, client=other))
        return scores

    with pytest.raises(attnd.SequenceLost):
        named(model, inputs, logits_processor=[update_then_lose])
    actual, fed = results
    assert fed[0] == 9 + 5
    assert_same_generation(actual, continued(eager, actual.sequences, 5))


def test_a_generation_that_outlasts_an_update_frees_its_name(named):
    (model, eager), inputs = twins("llama"), batch("x" * 9)
    updates = [Streamer(2, m.model.layers[0].self_attn.k_proj.weight.neg_) for m in (model, eager)]
    actual, _ = named(model, inputs, streamer=updates[0])
    expected = generate(eager, inputs, streamer=updates[1], max_new_tokens=TOKENS)
    assert_same_generation(actual, expected)
    stats = actual.cache.stats()
    assert (stats.sequences, stats.pages_evictable) == (0, 0)


def without_random_numbers(model):
    for weight in model.parameters():
        steps = torch.arange(weight.numel()).view_as(weight) + weight.shape[0]
        weight.copy_((steps**2 * 37 % 251 - 125) / 256)
    return model


@pytest.mark.parametrize("edited", [False, True])
def test_a_snapshot_of_the_first_release_is_resumed_whole(
    start_daemon, use, tmp_path, monkeypatch, edited
):
    """Version 0.1.0 wrote it, after the seventh token. It could not tell the edit from no edit."""
    saved = json.loads((DATA / "generation-0.1.0.json").read_text())
    model, eager = map(without_random_numbers, twins("qwen2"))
    for each in (model, eager) if edited else ():
        each.model.layers[0].self_attn.v_proj.weight[3, 5] += 4
    # The snapshot's name covers the config's fields, which each release of transformers changes.
    monkeypatch.setattr(type(model.config), "to_dict", lambda _: dict(saved["config"]))
    prompt = torch.tensor([saved["tokens"][:9]])
    named = functools.partial(
        generate_shared, model, {"input_ids": prompt}, name="n", max_new_tokens=TOKENS
    )
    shutil.copy(DATA / "generation-0.1.0.kv", tmp_path)

    with start_daemon("--snapshot-dir", tmp_path) as first:
        use(first.unix)
        with pytest.raises(attnd.InvalidArgument, match="model_id"):
            named(model_id="another")
        interrupt(named, model_id="m", at=8)
        first.kill()  # the tokens that were on the disk still are
    use(start_daemon("--snapshot-dir", tmp_path).unix)
    actual, _ = named(model_id="m")
    assert_same_generation(actual, continued(eager, torch.tensor([saved["tokens"]]), 6))
    assert not list(tmp_path.glob("*.kv"))


def test_a_generation_that_nobody_resumes_goes_with_its_lease(named):
    model, inputs = build("llama"), batch(PROMPT)
    interrupt(named, model, inputs, at=5, lease=0.01)
    observer = attnd.hf.Cache(model, page_size=4)
    eventually(lambda: observer.stats().sequences == 0)
    assert len(named(model, inputs)[1]) == TOKENS


def test_another_call_is_refused_the_name_until_the_generation_ends(named):
    model, inputs = build("llama"), batch(PROMPT)
    shorter = {name: each[:, :-1] for name, each in inputs.items()}
    interrupt(named, model, inputs, at=5)
    with pytest.raises(attnd.InvalidArgument, match="unfinished generation with another prompt"):
        named(model, shorter)
    with pytest.raises(attnd.InvalidArgument, match="model_id"):
        named(model, inputs, model_id="another")
    with pytest.raises(attnd.InvalidArgument, match="already past 4 new tokens"):
        named(model, inputs, max_new_tokens=4)

    assert len(named(model, inputs)[1]) == TOKENS - 4
    assert len(named(model, shorter)[1]) == TOKENS


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (2, {}, "one prompt"),
        (1, {"num_beams": 2}, "num_beams"),
        (1, {"num_return_sequences": 2, "do_sample": True}, "num_return_sequences"),
        (1, {"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        (1, {"begin_suppress_tokens": [1]}, "begin_suppress_tokens"),
        (1, {"max_new_tokens": None}, "needs max_new_tokens"),
        (1, {"name": ""}, "1 to 111 bytes"),
        (1, {"name": "x" * 112}, "1 to 111 bytes"),
    ],
)
def test_what_could_not_be_resumed_is_refused_at_the_start(rows, options, cause):
    options = {"model_id": "m", "name": str(uuid.uuid4()), **options}
    with pytest.raises(attnd.InvalidArgument, match=cause):
        generate_shared(build("llama"), batch(*["xxx"] * rows), **options)
