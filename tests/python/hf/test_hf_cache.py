"""What attnd.hf.Cache holds in the daemon, and when it lets go."""

import copy
import functools
import inspect

import pytest
import torch
from torch.autograd import forward_ad

import attnd
import attnd.hf
from tiny_models import assert_close, assert_same_generation, batch, build, generate, twins

pytestmark = pytest.mark.usefixtures("client")


def usage(cache):
    stats = cache.stats()
    return stats.sequences, stats.tokens, stats.pages_used


def fail_with(error):
    def fail(*_):
        raise error

    return fail


def test_padding_counts_in_the_length_and_is_not_stored():
    model = build("llama")
    with attnd.hf.Cache(model, page_size=4) as cache:
        model(**batch("xxxxxxxxx", ".......xx"), cache=cache)
        assert (cache.batch_size, cache.get_seq_length()) == (2, 9)
        assert usage(cache) == (2, 9 + 2, 3 + 1)


def test_like_models_share_a_daemon_cache_and_others_do_not():
    def name(model, **options):
        return attnd.hf.Cache(model, **options).stats().name

    assert name(build("llama")) == name(build("mistral"))
    names = {
        name(build("llama")),
        name(build("llama"), page_size=8),
        name(build("llama").bfloat16()),
        name(build("llama", head_dim=16)),
        name(build("llama", num_key_value_heads=1)),
        name(build("llama", num_hidden_layers=3)),
    }
    assert len(names) == 6


def test_two_caches_of_one_model_do_not_disturb_each_other():
    model, eager = twins("llama")
    prompts = [batch("xxxxxx", seed=seed)["input_ids"] for seed in (1, 2)]
    caches = [attnd.hf.Cache(model) for _ in prompts]
    for column in range(6):
        for ids, cache in zip(prompts, caches, strict=True):
            actual = model(ids[:, column, None], cache=cache).logits
            assert_close(actual[:, 0], eager(ids).logits[:, column])


def test_decoding_works_under_forward_mode_without_tangents():
    model, eager = twins("llama")
    ids = batch("xxxx")["input_ids"]
    with forward_ad.dual_level(), attnd.hf.Cache(model) as cache:
        model(ids[:, :-1], cache=cache)
        actual = model(ids[:, -1:], cache=cache).logits
    assert_close(actual, eager(ids).logits[:, -1:])


def test_a_given_client_is_used_in_place_of_the_default(client, monkeypatch):
    monkeypatch.setattr(attnd, "default_client", fail_with(AssertionError()))
    model = build("llama")
    with attnd.hf.Cache(model, client=client) as cache:
        model(**batch("xxx"), cache=cache)
        assert usage(cache) == (1, 3, 1)


def test_closing_frees_the_pages_for_good():
    model = build("llama")
    with attnd.hf.Cache(model) as cache:
        model(**batch("xxx"), cache=cache)
    assert usage(cache) == (0, 0, 0)
    cache.close()
    with pytest.raises(attnd.InvalidArgument, match="closed"):
        model(**batch("xxx"), cache=cache)


def test_dropping_the_last_reference_frees_the_pages():
    model = build("llama")
    cache, observer = attnd.hf.Cache(model), attnd.hf.Cache(model)
    generate(model, batch("xxx", ".xx"), cache=cache)
    assert usage(observer) == (2, 15, 2)
    del cache
    assert usage(observer) == (0, 0, 0)


@pytest.mark.parametrize("empty", [lambda cache: cache.reset(), lambda cache: cache.crop(-99)])
def test_an_emptied_cache_takes_a_batch_of_another_size(empty):
    (model, eager), inputs = twins("llama"), batch("xxxx", "..xx")
    with attnd.hf.Cache(model) as cache:
        generate(model, batch("xxx"), cache=cache)
        empty(cache)
        assert usage(cache) == (0, 0, 0)
        assert_same_generation(generate(model, inputs, cache=cache), generate(eager, inputs))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("place", ["model.rotary_emb", "model.layers.0.mlp", "lm_head"])
@pytest.mark.parametrize("cached", [0, 5])
def test_a_pass_that_raises_leaves_the_cache_as_it_was(error, place, cached):
    (model, eager), ids = twins("llama"), batch("x" * 24)["input_ids"]
    with attnd.hf.Cache(model) as cache:
        if cached:
            model(ids[:, :cached], cache=cache)
        before = usage(cache)
        hook = model.get_submodule(place).register_forward_hook(fail_with(error))
        with hook, pytest.raises(error):
            model(ids.flip(1), cache=cache)

        assert (cache.get_seq_length(), usage(cache)) == (cached, before)
        assert_close(model(ids[:, cached:], cache=cache).logits, eager(ids).logits[:, cached:])


def test_an_interrupt_just_after_the_daemon_commits_is_undone(monkeypatch):
    (model, eager), ids = twins("llama"), batch("x" * 9)["input_ids"]
    commit = attnd.Step.commit

    def interrupted_commit(step):
        commit(step)
        raise KeyboardInterrupt

    with attnd.hf.Cache(model) as cache:
        model(ids[:, :5], cache=cache)
        with monkeypatch.context() as patch:
            patch.setattr(attnd.Step, "commit", interrupted_commit)
            with pytest.raises(KeyboardInterrupt):
                model(ids.flip(1), cache=cache)

        assert usage(cache) == (1, 5, 1)
        assert_close(model(ids[:, 5:], cache=cache).logits, eager(ids).logits[:, 5:])


def test_generation_resumes_after_running_out_of_pages(client, monkeypatch):
    monkeypatch.setattr(client, "cache", functools.partial(client.cache, max_tokens=16))
    (model, eager), inputs = twins("llama"), batch("x" * 9)
    cache, rival = (attnd.hf.Cache(model, page_size=2) for _ in range(2))
    model(**batch("x" * 10), cache=rival)
    model(inputs["input_ids"][:, :4], cache=cache)

    with pytest.raises(attnd.OutOfPages):
        generate(model, inputs, cache=cache)
    assert (cache.get_seq_length(), usage(cache)) == (4, (2, 14, 7))
    rival.close()
    assert_same_generation(generate(model, inputs, cache=cache), generate(eager, inputs))


def test_the_caller_may_reuse_the_memory_of_its_mask():
    (model, eager), inputs = twins("llama"), batch(".xxx")
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    with attnd.hf.Cache(model) as cache:
        scratch = mask[:, :3].clone()
        model(ids[:, :3], scratch, cache=cache)
        scratch.zero_()
        assert_close(model(ids[:, 3:], mask, cache=cache).logits, eager(**inputs).logits[:, 3:])


def test_a_model_is_wrapped_once_and_keeps_its_signature():
    model = build("llama")
    signature = inspect.signature(model.forward)
    attnd.hf.Cache(model)
    wrapper = model.forward
    attnd.hf.Cache(model)
    assert model.forward is wrapper
    assert inspect.signature(wrapper) == signature


def test_a_copy_of_a_wrapped_model_runs_on_its_own_weights():
    (model, eager), inputs = twins("llama"), batch("xxxx")
    attnd.hf.Cache(model)
    clone = copy.deepcopy(model)
    model.lm_head.weight.zero_()
    with attnd.hf.Cache(clone) as cache:
        assert_close(clone(**inputs, cache=cache).logits, eager(**inputs).logits)


def decode_after_a_prefill(model, **options):
    ids = batch("xxxxxx")["input_ids"]
    with torch.no_grad():
        cache = model(ids[:, :5], **options).cache
        return model(ids[:, 5:], cache=cache).logits


def test_a_later_layer_of_a_decode_step_has_its_own_scale():
    model, eager = twins("llama")
    for each in (model, eager):
        each.model.layers[1].self_attn.scaling *= 50
    ours = decode_after_a_prefill(model, cache=attnd.hf.Cache(model))
    assert_close(ours, decode_after_a_prefill(eager))


def test_a_later_layer_of_a_decode_step_has_its_own_options_checked():
    def add_indices(_, arguments, options):
        decodes = options["hidden_states"].shape[1] == 1
        return arguments, {**options, "indices": 1 if decodes else None}

    model = build("llama")
    model.model.layers[1].self_attn.register_forward_pre_hook(add_indices, with_kwargs=True)
    with pytest.raises(attnd.Unsupported, match="indices"):
        decode_after_a_prefill(model, cache=attnd.hf.Cache(model))
