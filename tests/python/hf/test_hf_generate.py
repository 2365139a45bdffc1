"""With attnd.hf.Cache, a model computes what it does on eager attention and its own cache."""

import pytest
import torch
from transformers import DynamicCache

import attnd.hf
from tiny_models import (
    TOLERANCE,
    WINDOW,
    assert_close,
    assert_close_where_real,
    assert_same_generation,
    batch,
    build,
    generate,
    twins,
)

pytestmark = pytest.mark.usefixtures("client")

ALONE = ("xxxxxxxxx",)
LEFT_PADDED = ("xxxxxxxxx", "...xxxxxx", "........x")
FAMILIES = [
    "gpt2",  # learned positions, a scale that differs by layer
    "opt",  # positions derived from the mask
    "gpt_neox",
    "llama",  # grouped heads
    "falcon",  # one KV head
    "mistral",  # a sliding window
    "qwen2",  # sliding and full layers mixed
    "gemma2",  # a softcap
    "gpt_oss",  # sinks
    "gemma3_text",
    "gemma3n_text",  # later layers attend to the keys of earlier ones
    "gemma4_text",  # likewise, and head sizes differ by layer
]


def assert_generates_as_eager(model, eager, inputs, **options):
    with attnd.hf.Cache(model) as cache:
        actual = generate(model, inputs, cache=cache, **options)
        assert actual.cache is cache
    assert_same_generation(actual, generate(eager, inputs, **options))


@pytest.mark.parametrize("rows", [ALONE, LEFT_PADDED], ids=["alone", "left-padded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_logits_equal_those_of_eager_attention(family, rows):
    assert_generates_as_eager(*twins(family), batch(*rows))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_models_are_sensitive_enough_to_show_one_wrong_key(family):
    eager, inputs = build(family, "eager"), batch(*ALONE)
    positions = torch.arange(9)[None]
    whole = eager(**inputs, position_ids=positions).logits
    inputs["attention_mask"][0, -WINDOW] = 0
    without = eager(**inputs, position_ids=positions).logits
    assert (whole - without)[0, -1].abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize("window", [2, 8, 9, 10, 64])
def test_a_sliding_window_counts_the_query_itself(window):
    assert_generates_as_eager(*twins("mistral", sliding_window=window), batch(*LEFT_PADDED))


@pytest.mark.parametrize("chunk", [1, 2, 4])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_chunked_prefill_works_even_when_a_chunk_is_all_padding(family, chunk):
    inputs = batch("..xxxxxxx", ".....xxxx")
    assert_generates_as_eager(*twins(family), inputs, prefill_chunk_size=chunk)


def test_several_samples_of_each_prompt_are_those_of_eager_attention():
    options = {"do_sample": True, "num_return_sequences": 3}
    assert_generates_as_eager(*twins("llama"), batch(*LEFT_PADDED), **options)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma4_text"])
@pytest.mark.parametrize("drafter", ["assistant", "prompt lookup"])
def test_assisted_decoding_takes_back_rejected_drafts(family, drafter, monkeypatch):
    model, eager = twins(family)
    ids = torch.arange(1, 97)[None]  # whatever comes next has been seen, and is looked up
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if drafter == "assistant":
        options = {"assistant_model": build("llama", num_hidden_layers=1)}
    else:
        options = {"prompt_lookup_num_tokens": 3}

    with attnd.hf.Cache(model) as cache:
        dropped, crop = [], cache.crop

        def counting_crop(argument):
            before = cache.get_seq_length()
            crop(argument)
            dropped.append(before - cache.get_seq_length())

        monkeypatch.setattr(cache, "crop", counting_crop)
        actual = generate(model, inputs, cache=cache, **options)
        assert max(dropped) > 0
        assert cache.stats().tokens == actual.sequences.shape[1] - 1
    assert_same_generation(actual, generate(eager, inputs))


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", ALONE, ("xxx",)),
        ("qwen2", LEFT_PADDED, ("xxx", "xxx", "xxx")),
        ("llama", LEFT_PADDED, ("..x", "xxx", ".xx")),
        ("gemma4_text", LEFT_PADDED, ("..x", "xxx", ".xx")),
    ],
    ids=["alone", "left-padded", "holes", "holes within a window"],
)
def test_a_second_turn_continues_from_the_same_cache(family, first, second):
    model, eager = twins(family)
    opening, reply = batch(*first), batch(*second, seed=2)
    with attnd.hf.Cache(model) as cache:
        so_far = generate(model, opening, cache=cache).sequences
        mask = torch.nn.functional.pad(opening["attention_mask"], (0, 6), value=1)
        inputs = {
            "input_ids": torch.cat([so_far, reply["input_ids"]], 1),
            "attention_mask": torch.cat([mask, reply["attention_mask"]], 1),
        }
        assert_same_generation(generate(model, inputs, cache=cache), generate(eager, inputs))
        assert cache.stats().tokens == inputs["attention_mask"].sum() + 5 * len(first)


def test_cropping_back_into_the_prompt_lets_it_be_used_again():
    (model, eager), inputs = twins("qwen2"), batch(*LEFT_PADDED)
    with attnd.hf.Cache(model) as cache:
        generate(model, inputs, cache=cache)
        cache.crop(5 - cache.get_seq_length())
        assert (cache.get_seq_length(), cache.stats().tokens) == (5, 5 + 2 + 0)
        assert_same_generation(generate(model, inputs, cache=cache), generate(eager, inputs))


def test_generation_starts_from_embeddings():
    (model, eager), inputs = twins("llama"), batch(*LEFT_PADDED)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert_generates_as_eager(model, eager, inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("family", ["gpt2", "gemma3n_text"])
def test_plain_forward_passes_in_pieces_equal_one_whole_pass(family, mode):
    (model, eager), inputs = twins(family), batch("xxxxxxxxx", "...xxxxxx")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    with attnd.hf.Cache(model.requires_grad_()) as cache, mode():
        pieces = [
            model(ids[:, start:stop], attention_mask=mask[:, :stop], cache=cache).logits
            for start, stop in [(0, 5), (5, 6), (6, 9)]
        ]
    assert_close_where_real(torch.cat(pieces, 1), eager(**inputs).logits, inputs)


def test_the_inner_model_and_a_direct_call_of_forward_use_the_cache_too():
    (model, eager), ids = twins("llama"), batch(*ALONE)["input_ids"]
    with attnd.hf.Cache(model) as cache:
        model.model(ids[:, :5], None, None, cache)
        assert_close(model.forward(ids[:, 5:], None, None, cache).logits, eager(ids).logits[:, 5:])


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_the_cache_can_be_given_as_past_key_values():
    (model, eager), inputs = twins("llama"), batch(*ALONE)
    with attnd.hf.Cache(model) as cache:
        model(inputs["input_ids"][:, :4], past_key_values=cache)
        actual = generate(model, inputs, past_key_values=cache)
        assert cache.stats().tokens == 9 + 5
    assert_same_generation(actual, generate(eager, inputs))


@pytest.mark.parametrize(
    "rows", [("xxxxx", "...xx"), LEFT_PADDED], ids=["while decoding", "in the prompt"]
)
def test_chunked_attention_passes_the_end_of_a_chunk(rows):
    assert_generates_as_eager(*twins("llama4_text"), batch(*rows))


@pytest.mark.parametrize("boolean", [False, True], ids=["float", "bool"])
def test_a_custom_4d_mask_covers_cached_keys_too(boolean):
    (model, eager), ids = twins("llama"), batch(*ALONE)["input_ids"]
    seen = (torch.rand(1, 4, 9, 9) < 0.5).tril() | torch.eye(9, dtype=torch.bool)
    bias = seen.float().log() + (0 if boolean else torch.randn(9, 9))
    mask = seen if boolean else bias
    with attnd.hf.Cache(model) as cache:
        model(ids[:, :5], mask[:, :, :5, :5], cache=cache)
        actual = model(ids[:, 5:], mask[:, :, 5:], cache=cache).logits
    assert_close(actual, eager(ids, bias).logits[:, 5:])


def test_bidirectional_attention_sees_what_it_does_in_transformers_own_cache():
    (model, eager), ids = twins("llama"), batch(*ALONE)["input_ids"]
    with attnd.hf.Cache(model) as cache:
        own = DynamicCache()
        for piece in ids.split(5, dim=1):
            actual = model(piece, cache=cache, is_causal=False).logits
            assert_close(actual, eager(piece, cache=own, is_causal=False).logits)


@pytest.mark.parametrize("length", [4, 9, 14], ids=["below", "crossing", "above"])
def test_rope_that_changes_with_length_gives_the_right_tokens(length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model, eager = twins("phi3", rope_parameters=rope, original_max_position_embeddings=12)
    inputs = batch("x" * length)
    with attnd.hf.Cache(model) as cache:
        actual = generate(model, inputs, cache=cache)
        assert (actual.cache is cache) == (length == 4)  # Phi-3 swaps in a cache of its own
    assert_same_generation(actual, generate(eager, inputs, use_cache=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_half_precision_is_as_accurate_as_eager_attention(dtype, autocast):
    (model, eager), ids = twins("llama"), batch(*ALONE)["input_ids"]
    exact = eager(ids).logits
    if not autocast:
        model, eager = model.to(dtype), eager.to(dtype)
    with attnd.hf.Cache(model) as cache, torch.autocast("cpu", dtype, enabled=autocast):
        allowed = 2 * (eager(ids).logits - exact).abs().max().item()
        assert_close(model(ids, cache=cache).logits.float(), exact, allowed)
        assert_close(model(ids).logits.float(), exact, allowed)
