"""attn_implementation="attnd" without attnd.hf.Cache computes what eager attention does."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, ViTConfig

from attnd.hf import _mask, _mask_function
from tiny_models import (
    assert_close,
    assert_close_where_real,
    assert_same_generation,
    batch,
    generate,
    twins,
)

pytestmark = pytest.mark.usefixtures("client")

LEFT_PADDED = ("xxxxxxxxx", "...xxxxxx", "........x")
RIGHT_PADDED = ("xxxxxxxxx", "xxxxxx...", "x........")
HOLES = ("xx..xxx.x", ".x.x.x.x.", ".........")


@pytest.mark.parametrize("rows", [LEFT_PADDED[:1], LEFT_PADDED], ids=["alone", "left-padded"])
@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {}, {"cache_implementation": "static"}, {"num_beams": 3}],
    ids=["no cache", "dynamic cache", "static cache", "beam search"],
)
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma4_text", "gpt_oss", "llama4_text"])
def test_generation_works_with_transformers_own_caches(family, options, rows):
    (model, eager), inputs = twins(family), batch(*rows)
    assert_same_generation(generate(model, inputs, **options), generate(eager, inputs, **options))


@pytest.mark.parametrize("family", ["deepseek_v3", "jetmoe", "diffllama", "lfm2", "moshi"])
def test_models_that_cannot_use_our_cache_work_with_their_own(family):
    (model, eager), inputs = twins(family), batch(*LEFT_PADDED)
    assert_same_generation(generate(model, inputs), generate(eager, inputs))


@pytest.mark.parametrize(
    ("family", "rows"),
    [
        ("llama", RIGHT_PADDED),
        ("llama", HOLES),
        ("mistral", RIGHT_PADDED),
        ("mistral", ("x..x.....", ".....xx.x")),  # holes, in rows no longer than the window
        ("mistral", HOLES),
        ("bert", RIGHT_PADDED),
        ("bert", HOLES),
        ("modernbert", RIGHT_PADDED[:1]),  # a window to both sides
        ("modernbert", RIGHT_PADDED + LEFT_PADDED),
    ],
)
def test_padding_is_honoured_wherever_it_is(family, rows):
    (model, eager), inputs = twins(family, kind=AutoModel), batch(*rows)
    assert_close_where_real(model(**inputs)[0], eager(**inputs)[0], inputs)


def test_a_decoder_can_be_run_bidirectionally():
    (model, eager), inputs = twins("qwen2"), batch(*RIGHT_PADDED)
    options = {"is_causal": False, "use_cache": False}
    actual, expected = (each(**inputs, **options).logits for each in (model, eager))
    assert_close_where_real(actual, expected, inputs)


@pytest.mark.parametrize("length", [4, 9])
def test_cross_attention_applies_the_padding_to_keys_only(length):
    model, eager = twins("bart", kind=AutoModelForSeq2SeqLM)
    inputs = batch(*RIGHT_PADDED)
    inputs["decoder_input_ids"] = batch(*["x" * length] * 3, seed=2)["input_ids"]
    assert_close(model(**inputs).logits, eager(**inputs).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_position_bias_follows_the_decoder_through_generation(cache):
    (model, eager), inputs = twins("t5", kind=AutoModelForSeq2SeqLM), batch(*RIGHT_PADDED)
    assert_same_generation(
        generate(model, inputs, cache_implementation=cache), generate(eager, inputs)
    )


def test_a_vision_encoder_attends_everywhere():
    config = ViTConfig(
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        image_size=32,
        patch_size=8,
        initializer_range=0.25,
    )
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    pixels = torch.randn(2, 3, 32, 32)
    expected = model(pixels)[0]
    model.set_attn_implementation("attnd")
    assert_close(model(pixels)[0], expected)


def test_a_causal_layer_without_a_mask_stays_causal():
    (model, eager), ids = twins("qwen2", layer_types=["full_attention"] * 2), batch("x" * 9)
    actual = model(ids["input_ids"], attention_mask={"full_attention": None}).logits
    assert_close(actual, eager(**ids).logits)


def test_a_mask_is_examined_once_a_pass_and_in_blocks(monkeypatch):
    (model, eager), inputs = twins("mistral", num_hidden_layers=3), batch(*LEFT_PADDED)
    expected = eager(**inputs).logits
    heights, evaluate = [], _mask.evaluate

    def recording(function, needs_vmap, shape, *rest):
        heights.append(shape[1])
        return evaluate(function, needs_vmap, shape, *rest)

    monkeypatch.setattr(_mask, "evaluate", recording)
    assert_close_where_real(model(**inputs).logits, expected, inputs)
    assert heights == []  # transformers says that this one is a plain window

    monkeypatch.setattr(_mask_function, "_stated_window", lambda *_: None)
    monkeypatch.setattr(_mask, "_BLOCK_ELEMENTS", 4 * inputs["input_ids"].numel())
    assert_close_where_real(model(**inputs).logits, expected, inputs)
    assert heights == [4, 4, 1]
