"""On padded batches, the loss and every parameter's gradient are those of eager attention."""

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM
from transformers.masking_utils import create_causal_mask

import attnd
from tiny_models import (
    PAD,
    assert_close,
    assert_same_gradients,
    batch,
    build,
    gradients,
    labelled,
    twins,
)

pytestmark = pytest.mark.usefixtures("client")

PADDINGS = {
    "none": ("xxxxxxxxx", "xxxxxxxxx"),
    "left": ("xxxxxxxxx", "...xxxxxx", "........x"),
    "right": ("xxxxxxxxx", "xxxxxx...", "x........"),
    "holes": ("xxx..xxxx", ".xx.xx.xx", "........."),
}
every_padding = pytest.mark.parametrize("rows", PADDINGS.values(), ids=PADDINGS)


def assert_trains_as_eager(model, eager, inputs):
    assert_same_gradients(gradients(model, inputs), gradients(eager, inputs))


@every_padding
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss", "gemma4_text"])
def test_decoders_train(family, rows):
    assert_trains_as_eager(*twins(family), labelled(*rows))


@every_padding
@pytest.mark.parametrize("overlay", [{}, {"and_mask_function": lambda *at: at[3] != 4}], ids=bool)
def test_a_model_that_takes_a_root_at_padding_trains(rows, overlay):
    """Gemma 3n's padding embeds as 0, where the root of a mean square has no finite gradient."""
    inputs, found = labelled(*rows[:2]), []
    for model in twins("gemma3n_text"):
        model.get_input_embeddings().weight[PAD] = 0
        shape, padding = torch.empty(2, 9, 0), inputs["attention_mask"]
        mask = create_causal_mask(model.config, shape, padding, None, **overlay)
        found.append(gradients(model, inputs | {"attention_mask": mask}))
    assert_same_gradients(*found)


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "float"])
def test_a_model_that_takes_a_root_trains_where_a_4d_mask_lets_padding_see_nothing(additive):
    (model, eager), inputs = twins("gemma3n_text"), labelled("..xx", "xxxx")
    for each in (model, eager):
        each.get_input_embeddings().weight[PAD] = 0
    mask = torch.ones(4, 4).tril().bool() & inputs["attention_mask"].bool()[:, None, None]
    custom = {"attention_mask": mask.float().log() if additive else mask}
    assert_same_gradients(gradients(model, inputs | custom), gradients(eager, inputs))


def test_a_token_that_sees_nothing_but_is_seen_gets_zeros_from_attention_as_in_sdpa():
    inputs = labelled("xxxx") | {"attention_mask": torch.ones(1, 1, 4, 4).tril(-1).bool()}
    found = [gradients(build("llama", each), inputs) for each in ("attnd", "sdpa")]
    assert_same_gradients(*found)


def test_the_softcap_is_low_enough_to_matter():
    capped, uncapped = build("gemma2"), build("gemma2", attn_logit_softcapping=None)
    inputs = labelled(*PADDINGS["none"])
    with pytest.raises(AssertionError):
        assert_trains_as_eager(capped, uncapped, inputs)


@pytest.mark.parametrize(
    ("family", "kind", "parameter"),
    [("gpt_oss", {}, "sinks"), ("t5", {"kind": AutoModelForSeq2SeqLM}, "relative_attention_bias")],
)
def test_sinks_and_position_biases_learn(family, kind, parameter):
    found = gradients(build(family, **kind), labelled(*PADDINGS["right"]))
    sizes = [gradient.abs().max() for name, gradient in found.items() if parameter in name]
    assert len(sizes) == 2
    assert all(size > 1e-3 for size in sizes)


@every_padding
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders_train(family, rows):
    assert_trains_as_eager(*twins(family, kind=AutoModelForMaskedLM), labelled(*rows))


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("length", [5, 9], ids=["shorter targets", "targets as long"])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_encoder_decoders_train(family, length, padding):
    inputs = batch(*PADDINGS[padding])
    rows = ["x" * (length - row) + "." * row for row in range(len(inputs["input_ids"]))]
    targets = labelled(*rows, seed=2)
    inputs |= {"labels": targets["labels"], "decoder_attention_mask": targets["attention_mask"]}
    assert_trains_as_eager(*twins(family, kind=AutoModelForSeq2SeqLM), inputs)


@every_padding
def test_chunked_attention_trains(rows):
    assert_trains_as_eager(*twins("llama4_text", attention_chunk_size=4), labelled(*rows))


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda row, head, query, key: key < 5},
        {"and_mask_function": lambda row, head, query, key: (key != 4) | (query != 5) | (row != 1)},
        {"block_sequence_ids": torch.tensor([[-1] * 9, [-1] * 4 + [0] * 4 + [-1], [-1] * 9])},
    ],
    ids=["or", "and", "blocks"],
)
def test_a_mask_with_an_overlay_trains(overlay):
    def overlaid(model):
        inputs = labelled(*PADDINGS["left"])
        shape, padding = torch.empty(3, 9, 0), inputs["attention_mask"]
        inputs["attention_mask"] = create_causal_mask(model.config, shape, padding, None, **overlay)
        return gradients(model, inputs)

    assert_same_gradients(*map(overlaid, twins("llama")))


@pytest.mark.parametrize("shape", [(2, 1, 9, 9), (1, 4, 9, 9)], ids=["by row", "by head"])
@pytest.mark.parametrize(
    ("family", "kind"), [("llama", {}), ("t5", {"kind": AutoModelForSeq2SeqLM})]
)
def test_a_boolean_4d_mask_says_which_keys_are_seen(family, kind, shape):
    (model, eager), inputs = twins(family, **kind), labelled(*PADDINGS["none"])
    seen = (torch.rand(shape) < 0.5) | torch.eye(9, dtype=torch.bool)
    actual = gradients(model, inputs | {"attention_mask": seen})
    assert_same_gradients(actual, gradients(eager, inputs | {"attention_mask": seen.float().log()}))


@pytest.mark.parametrize(
    ("family", "kind"), [("gemma2", {}), ("t5", {"kind": AutoModelForSeq2SeqLM})]
)
def test_a_float_4d_mask_is_added_to_the_scores_and_gets_a_gradient(family, kind):
    values = torch.randn(2, 1, 9, 9) + torch.full((9, 9), torch.finfo().min).triu(1)

    def biased(model):
        bias = values.clone().requires_grad_()
        found = gradients(model, labelled(*PADDINGS["none"]) | {"attention_mask": bias})
        return found | {"the mask": bias.grad}

    assert_same_gradients(*map(biased, twins(family, **kind)))


def test_positions_may_repeat_under_a_4d_mask():
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]).log()[None, None]
    inputs = labelled("xxxx") | {
        "attention_mask": tree,
        "position_ids": torch.tensor([[0, 1, 1, 2]]),
    }
    assert_trains_as_eager(*twins("llama"), inputs)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_dropout_follows_the_seed_and_is_off_in_evaluation(padding):
    (model, eager), inputs = twins("llama", attention_dropout=0.5), labelled(*PADDINGS[padding])
    assert_trains_as_eager(model, eager, inputs)

    first, again, other = (gradients(model.train(), inputs, seed=seed) for seed in (1, 1, 2))
    assert_same_gradients(first, again, tolerance=0)
    assert (first["loss"] - other["loss"]).abs() > 1e-3


def test_dropout_drops_the_share_that_the_model_asks_for():
    model, ids = build("llama", attention_dropout=0.25).train(), batch(*["x"] * 500)["input_ids"]
    heads = []  # with one key, a head's output is zero just when its weight is dropped
    projection = model.model.layers[0].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _, given: heads.append(given[0]))
    model(ids)
    assert_close((heads[0] == 0).float().mean().item(), 0.25, tolerance=0.04)


@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize(
    ("family", "dropout"),
    [("gpt2", {"attn_pdrop": 0.3}), ("gpt_oss", {"attention_dropout": 0.3})],
    ids=["mask by position", "mask by keyword"],
)
def test_checkpointing_recomputes_the_same_dropout(family, dropout, packed, reentrant):
    model, inputs = build(family, **dropout).train(), labelled(*PADDINGS["left"])
    inputs = attnd.hf.pack(inputs) if packed else inputs
    expected = gradients(model, inputs)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(gradients(model, inputs), expected, tolerance=1e-6)


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize(
    ("family", "kind"), [("llama", {}), ("gemma2", {}), ("t5", {"kind": AutoModelForSeq2SeqLM})]
)
def test_bfloat16_gradients_are_as_accurate_as_eager_attention(family, kind, autocast):
    (model, eager), inputs = twins(family, **kind), labelled(*PADDINGS["right"])
    exact = gradients(eager, inputs)

    def error(each):
        each = each if autocast else each.bfloat16()
        found = gradients(each, inputs, autocast=autocast)
        return torch.cat([(found[name] - exact[name]).flatten() for name in exact]).norm()

    assert error(model) <= 2 * error(eager)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("row", ["." * 7 + "x" * 17, "x" * 17 + "." * 7, "x" * 9 + ".." + "x" * 13])
def test_rows_long_enough_to_lose_their_padding_train(family, row):
    (model, eager), inputs = twins(family), labelled("x" * 24, row)
    assert_same_gradients(gradients(model, inputs), gradients(eager, inputs))
