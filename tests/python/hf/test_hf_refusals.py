"""What attnd cannot compute as transformers would is refused by name."""

import ast
import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForSeq2SeqLM
from transformers.masking_utils import create_causal_mask

import attnd
import attnd.hf
from attnd.hf import _mask_function
from attnd.hf._attention import UNSUPPORTED_OPTIONS
from attnd.hf._model import PACKING_ARGUMENTS
from tiny_models import (
    assert_close,
    assert_same_generation,
    batch,
    build,
    generate,
    labelled,
    twins,
)
from unlisted_models import of_type

pytestmark = pytest.mark.usefixtures("client")


@pytest.fixture(params=["our cache", "their cache", "no cache"])
def caching(request):
    """For a model, the arguments that select each way of caching."""
    return {
        "our cache": lambda model: {"cache": attnd.hf.Cache(model)},
        "their cache": lambda _: {"use_cache": True},
        "no cache": lambda _: {"use_cache": False},
    }[request.param]


def refused(cause):
    return pytest.raises(attnd.Unsupported, match=cause)


def invalid(cause):
    return pytest.raises(attnd.InvalidArgument, match=cause)


# Options of the attention function


@pytest.mark.parametrize("option", UNSUPPORTED_OPTIONS)
def test_an_option_that_the_daemon_does_not_compute_is_refused(caching, option):
    model = build("llama")
    with refused(option):
        model(**batch("xxx"), **caching(model), **{option: torch.zeros(1)})


def test_our_cache_refuses_dropout_only_where_it_would_apply():
    (model, eager), inputs = twins("llama", attention_dropout=0.1), batch("xxx")
    assert_close(model(**inputs, cache=attnd.hf.Cache(model)).logits, eager(**inputs).logits)
    with refused("dropout"):
        model.train()(**inputs, cache=attnd.hf.Cache(model))


def test_our_cache_refuses_a_backward_pass():
    model, inputs = build("llama").requires_grad_(), labelled("xxx")
    loss = model(**inputs, cache=attnd.hf.Cache(model)).loss
    with refused("no backward pass"):
        loss.backward()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_output_attentions_is_refused(caching, family):
    model = build(family)
    with refused("output_attentions"):
        model(**batch("xxx"), **caching(model), output_attentions=True)


@pytest.mark.parametrize("change", ["removed", "other parameters", "unused"])
def test_a_changed_mask_helper_refuses_only_models_on_attnd(monkeypatch, change):
    (model, eager), inputs = twins("llama"), batch("xxx")
    expected, masking = eager(**inputs).logits, transformers.masking_utils
    monkeypatch.setattr(_mask_function, "_helper_has_changed", False)
    with monkeypatch.context() as release:
        if change == "removed":
            release.delattr(masking, "_preprocess_mask_arguments")
        elif change == "unused":
            release.setattr(masking, "create_causal_mask", lambda: None)
        else:
            release.setattr(masking, "_preprocess_mask_arguments", lambda config, inputs: None)
        _mask_function.patch_mask_helper()
    with refused("has changed masking_utils._preprocess_mask_arguments"):
        model(**inputs)
    assert_close(eager(**inputs).logits, expected, 0)


@pytest.mark.parametrize("columns", [[0, 2, 3], [2, 3, 4]])
def test_a_cache_position_that_skips_or_passes_the_keys_is_refused(columns):
    describe = transformers.AttentionMaskInterface()["attnd"]
    assert describe(batch_size=1, kv_length=4, cache_position=torch.arange(3)).shape == (1, 1, 3, 4)
    with refused("cache_position that rises by 1"):
        describe(batch_size=1, kv_length=4, cache_position=torch.tensor(columns))


def test_every_option_that_a_model_passes_is_known():
    """Fails when a release of transformers adds one, which would otherwise be ignored."""
    honoured = {"query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal"}
    honoured |= {"softcap", "s_aux", "position_bias", "position_ids", *PACKING_ARGUMENTS}
    checked = {"output_attentions", "sliding_window", *UNSUPPORTED_OPTIONS}
    harmless = {"max_length_q", "max_length_k", "deterministic"}
    passed = set()
    for source in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        text = source.read_text(encoding="utf-8")
        for call in re.finditer(r"attention_interface\(\n.*?\n +\)(?!,)", text, re.DOTALL):
            passed |= {each.arg for each in ast.parse(call[0]).body[0].value.keywords if each.arg}
    assert {"scaling", "softcap"} <= passed
    assert passed - honoured - checked - harmless == set()


# Masks


def test_a_4d_mask_of_integers_is_refused(caching):
    model, mask = build("llama"), torch.ones(1, 1, 3, 3, dtype=torch.int64)
    with invalid("int64; it must be bool"):
        model(batch("xxx")["input_ids"], mask, **caching(model))


def test_a_4d_mask_for_other_keys_is_refused(caching):
    model = build("llama")
    with invalid("bias"):
        model(batch("xxx")["input_ids"], torch.zeros(1, 1, 3, 4), **caching(model))


def test_an_overlay_that_changes_nothing_is_accepted(caching):
    (model, eager), ids = twins("llama"), batch("xxxxxx")["input_ids"]
    text_only = {"block_sequence_ids": torch.full((1, 6), -1)}
    mask = create_causal_mask(model.config, torch.empty(1, 6, 0), None, None, **text_only)
    assert_close(model(ids, mask, **caching(model)).logits, eager(ids).logits)


def test_a_model_that_applies_the_mask_itself_is_refused():
    with refused("computes with its attention mask"):
        of_type("doge")(**batch("xxx"))


def test_generating_after_right_padding_is_refused(caching):
    model = build("llama")
    with refused("right padding"):
        generate(model, batch("xxxxx", "xxx.."), **caching(model))


@pytest.mark.parametrize(
    "packing",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])},
        {"cu_seq_lens_q": torch.tensor([0, 3, 6]), "cu_seq_lens_k": torch.tensor([0, 3, 6])},
        {"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2]])},
    ],
    ids=["positions", "offsets", "segment ids"],
)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_our_cache_refuses_packed_samples(family, packing):
    model, ids = build(family), batch("xxxxxx")["input_ids"]
    with refused("packed samples"):
        model(ids, **packing, cache=attnd.hf.Cache(model))


@pytest.mark.parametrize("later", ["xxxx", "..xx", None], ids=["shown", "hidden", "no mask"])
def test_the_padding_of_cached_tokens_cannot_change(later):
    model, ids = build("llama"), batch("x")["input_ids"]
    cache = attnd.hf.Cache(model)
    model(**batch(".xx"), cache=cache)
    with invalid("same padding"):
        model(ids, later and batch(later)["attention_mask"], cache=cache)


# Ways of generating


def test_expanding_the_inputs_and_not_the_cache_is_refused():
    model, inputs = build("llama"), batch("xxxxx")
    cache = attnd.hf.Cache(model)
    model(inputs["input_ids"][:, :3], cache=cache)
    with refused("num_return_sequences"):
        generate(model, inputs, cache=cache, do_sample=True, num_return_sequences=2)


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("rows", [("xxxxxx",), ("xxxxxx", "..xxxx")], ids=["alone", "padded"])
@pytest.mark.parametrize("chunk", [None, 1, 4])
@pytest.mark.parametrize("beyond", [0, 2])
def test_a_cached_prompt_fed_again_is_refused_until_cropped(family, rows, chunk, beyond):
    (model, eager), inputs = twins(family), batch(*rows)
    cache = attnd.hf.Cache(model)
    generate(model, inputs, cache=cache, max_new_tokens=1 + beyond)
    with invalid("fed again"):
        generate(model, inputs, cache=cache, prefill_chunk_size=chunk)
    cache.crop(-1 - beyond)
    actual = generate(model, inputs, cache=cache, prefill_chunk_size=chunk)
    assert_same_generation(actual, generate(eager, inputs))


def test_assisted_decoding_from_a_partly_cached_prompt_is_refused():
    model, inputs = build("llama"), batch("xxxxxx")
    cache = attnd.hf.Cache(model)
    model(inputs["input_ids"][:, :3], cache=cache)
    with invalid("assisted decoding"):
        generate(model, inputs, cache=cache, prompt_lookup_num_tokens=3)


# Models


@pytest.mark.parametrize("other", ["eager", "sdpa"])
def test_another_attention_implementation_is_refused(other):
    with invalid("attn_implementation"):
        attnd.hf.Cache(build("llama", other))

    model = build("llama")
    cache = attnd.hf.Cache(model)
    model.set_attn_implementation(other)
    with refused("attn_implementation"):
        model(**batch("xxx"), cache=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("family", ["deepseek_v3", "jetmoe", "diffllama"])
def test_transforming_keys_or_values_after_update_is_refused(family):
    model = build(family)
    with refused("transforms them after"):
        model(**batch("xxx"), cache=attnd.hf.Cache(model))


def test_a_layer_that_ignores_what_update_returns_is_refused(monkeypatch):
    model = build("llama")
    cache = attnd.hf.Cache(model)
    update = cache.update

    def careless(key, value, layer, *_, **__):
        returned = update(key, value, layer)
        return returned if layer == 0 else (key, value)

    monkeypatch.setattr(cache, "update", careless)
    with refused(r"layers \[1\] did not attend"):
        model(**batch("xxx"), cache=cache)
    assert cache.stats().tokens == 0


def test_a_layer_run_twice_in_a_pass_is_refused():
    model = build("llama")
    model.model.layers[1] = model.model.layers[0]
    with refused("layer 0 more often"):
        model(**batch("xxx"), cache=attnd.hf.Cache(model))


def test_a_window_that_only_transformers_cache_enforces_is_refused():
    model = build("moshi")
    with refused("sliding window of 4 is not in its mask"):
        generate(model, batch("xx"), cache=attnd.hf.Cache(model))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("lfm2", {}, "layer 0 is conv"),
        ("bart", {"kind": AutoModelForSeq2SeqLM}, "encoder-decoder"),
        ("gpt2", {"add_cross_attention": True}, "encoder-decoder"),
        ("mbart", {}, "position_ids"),
    ],
)
def test_a_model_that_the_cache_cannot_serve_is_refused_at_once(family, settings, cause):
    with refused(cause):
        attnd.hf.Cache(build(family, **settings))


def test_a_decoder_with_cross_attention_layers_is_refused_by_the_cache():
    text = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "pad_token_id": 0}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = of_type("mllama", text_config=text | {"cross_attention_layers": [1]})
    with refused("cross-attention layers"):
        attnd.hf.Cache(model)


@pytest.mark.parametrize("has_had_a_cache", [False, True])
def test_a_cache_is_refused_by_another_model_of_the_same_shapes(has_had_a_cache):
    cache, other = attnd.hf.Cache(build("llama")), build("llama")
    if has_had_a_cache:
        attnd.hf.Cache(other)
    with invalid("another model"):
        other(**batch("xxx"), cache=cache)


# Operations on the cache


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (copy.copy, "copied"),
        (copy.deepcopy, "copied"),
        (pickle.dumps, "pickled"),
    ],
    ids=["copy", "deepcopy", "pickle"],
)
def test_copying_a_cache_is_refused(operation, cause):
    with refused(cause):
        operation(attnd.hf.Cache(build("llama")))


def test_cropping_to_a_length_is_refused():
    with invalid("positive"):
        attnd.hf.Cache(build("llama")).crop(3)
