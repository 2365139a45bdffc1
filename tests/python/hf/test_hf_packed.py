"""A packed batch trains as its samples do, each alone, on eager attention."""

import copy

import pytest
import torch
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    DataCollatorWithFlattening,
    StaticCache,
)

import attnd
import attnd.hf
from attnd.hf import _mask, _mask_function, pack
from tiny_models import (
    IGNORED,
    assert_close,
    assert_same_gradients,
    batch,
    build,
    gradients,
    twins,
)

pytestmark = pytest.mark.usefixtures("client")

ROWS = ("111111122333..", "..111.22222222", "..............", "12222222222222")


def segmented(*rows):
    """A batch from a picture of each row's segment ids, with every token as its own label."""
    ids = batch(*("x" * len(row) for row in rows))["input_ids"]
    mask = torch.tensor([[int(column) for column in row.replace(".", "0")] for row in rows])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def samples(inputs):
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    return [ids[mask == each] for ids, mask in rows for each in mask[mask > 0].unique()]


def alone(eager, inputs, causal=True):
    """The mean loss over all predicted tokens, and its gradients, from one sample at a time."""
    predicted = [(ids[None], len(ids) - causal) for ids in samples(inputs) if len(ids) > causal]
    total = sum(count for _, count in predicted)
    parts = [
        (gradients(eager, {"input_ids": ids, "labels": ids}), count / total)
        for ids, count in predicted
    ]
    return {name: sum(part[name] * weight for part, weight in parts) for name in parts[0][0]}


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def by_positions(inputs):
    """The same rows and padding, with only the positions to tell the samples apart."""
    packed, mask = pack(inputs), inputs["attention_mask"]
    return {
        "input_ids": inputs["input_ids"],
        "attention_mask": mask > 0,
        "position_ids": attnd.pad(packed["position_ids"][0], mask),
        "labels": attnd.pad(packed["labels"][0], mask).masked_fill(mask == 0, IGNORED),
    }


def collated(inputs, **options):
    return DataCollatorWithFlattening(**options)(
        [{"input_ids": ids.tolist()} for ids in samples(inputs)]
    )


WAYS = {
    "pack": pack,
    "padded positions": by_positions,
    "collator": collated,
    "collator, no cache": lambda inputs: collated(inputs) | {"use_cache": False},
    "collator's offsets": lambda inputs: collated(inputs, return_flash_attn_kwargs=True),
    "collator's seq_idx": lambda inputs: collated(inputs, return_seq_idx=True),
}


def test_segment_ids_padded_to_a_fixed_length_train_as_each_sample_alone():
    (model, eager), inputs = twins("llama"), segmented("11122300")
    packed = pack(inputs)
    assert packed["cu_seq_lens_q"].tolist() == [0, 3, 5, 6]
    assert_same_gradients(gradients(model, packed), alone(eager, inputs))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("family", ["gpt2", "opt", "mistral", "gemma2", "gpt_oss", "gemma4_text"])
def test_every_way_of_packing_trains_as_each_sample_alone(family, way):
    (model, eager), inputs = twins(family), segmented(*ROWS)
    assert_same_gradients(gradients(model, way(inputs)), alone(eager, inputs))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_no_label_is_predicted_from_another_sample(family, way):
    (model, eager), inputs = twins(family), segmented(*ROWS)
    packed = way(inputs)
    real = packed.get("attention_mask", torch.tensor(True))
    packed["labels"] = packed["input_ids"].where(real, IGNORED)
    given = packed["labels"].clone()
    assert_same_gradients(gradients(model, packed), alone(eager, inputs))
    assert packed["labels"].equal(given)
    with pytest.raises(attnd.Unsupported, match=r"first label.*num_items_in_batch"):
        model(**packed, num_items_in_batch=40)
    model(**way(inputs), num_items_in_batch=40)


@pytest.mark.parametrize("way", [collated, by_positions])
def test_positions_that_reach_no_attention_function_still_part_the_samples(way):
    (model, eager), inputs = twins("gpt_bigcode"), segmented(*ROWS)
    actual = gradients(model, way(inputs) | {"use_cache": True})
    assert_same_gradients(actual, alone(eager, inputs))


@pytest.mark.parametrize("marker", ["return_flash_attn_kwargs", "return_seq_idx"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        (
            "llama",
            {
                "max_position_embeddings": 24,  # between the longest sample and the whole row
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
            },
        ),
    ],
    ids=["relative", "absolute", "scaled by length"],
)
def test_offsets_or_ids_part_the_samples_without_positions(family, settings, marker):
    (model, eager), inputs = twins(family, **settings), segmented(*ROWS)
    packed = collated(inputs, return_position_ids=False, **{marker: True})
    assert_same_gradients(gradients(model, packed), alone(eager, inputs))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders_train_on_packs(family):
    (model, eager), inputs = twins(family, kind=AutoModelForMaskedLM), segmented(*ROWS)
    actual = gradients(model, pack(inputs, causal=False))
    assert_same_gradients(actual, alone(eager, inputs, causal=False))


def test_chunks_begin_anew_in_each_sample():
    settings = {"attention_chunk_size": 4, "attn_temperature_tuning": False}
    (model, eager), inputs = twins("llama4_text", **settings), segmented(*ROWS)
    assert_same_gradients(gradients(model, pack(inputs)), alone(eager, inputs))
    with pytest.raises(attnd.Unsupported, match="unaware that they are packed"):
        model(**collated(inputs), use_cache=True)


def test_layers_that_run_on_the_last_tokens_only_keep_the_samples_apart():
    (model, eager), inputs = twins("gemma4_text"), segmented("111111222233")
    expected = torch.cat([eager(ids[None]).logits for ids in samples(inputs)], 1)
    actual = model(**pack(without(inputs, "labels")), logits_to_keep=4).logits
    assert_close(actual, expected[:, -4:])


def test_a_compiled_model_keeps_the_samples_apart():
    (model, eager), inputs = twins("gpt_bigcode"), segmented(*ROWS)
    model.compile(backend="eager")
    assert_same_gradients(gradients(model, by_positions(inputs)), alone(eager, inputs))


def test_a_long_pack_costs_no_square_mask(monkeypatch):
    (model, eager), inputs = twins("mistral"), segmented(*["11111122"] * 16)
    expected, sizes, evaluate = alone(eager, inputs), [], _mask.evaluate
    # As for a mask with an overlay, whose window has to be found by trial.
    monkeypatch.setattr(_mask_function, "_stated_window", lambda *_: None)
    model(**pack(inputs))  # the first pack is preceded by the probe's

    def recording(function, needs_vmap, shape, *rest):
        sizes.append(shape[1] * shape[2])
        return evaluate(function, needs_vmap, shape, *rest)

    monkeypatch.setattr(_mask, "evaluate", recording)
    monkeypatch.setattr(_mask, "_BLOCK_ELEMENTS", 8 * 128)
    assert_same_gradients(gradients(model, pack(inputs)), expected)
    assert sizes == [8 * 8] * 16


# What pack returns


def test_pack_flattens_what_belongs_to_tokens_and_leaves_the_batch_alone(client):
    client.close()  # it needs no daemon
    ids = torch.tensor([[11, 12, 13, 14], [15, 16, 17, 18]])
    inputs = {"input_ids": ids, "labels": ids, "shift_labels": ids + 1, "token_type_ids": ids % 2}
    inputs |= {
        "attention_mask": torch.tensor([[1, 1, 2, 0], [0, 2, 2, 2]]),
        "num_items_in_batch": 3,
    }
    before = copy.deepcopy(inputs)
    packed = {name: torch.as_tensor(value).tolist() for name, value in pack(inputs).items()}
    assert packed == {
        "input_ids": [[11, 12, 13, 16, 17, 18]],
        "labels": [[IGNORED, 12, IGNORED, IGNORED, 17, 18]],
        "shift_labels": [[12, IGNORED, IGNORED, 17, 18, IGNORED]],
        "token_type_ids": [[1, 0, 1, 0, 1, 0]],
        "position_ids": [[0, 1, 0, 0, 1, 2]],
        "cu_seq_lens_q": [0, 2, 3, 6],
        "cu_seq_lens_k": [0, 2, 3, 6],
        "max_length_q": 3,
        "max_length_k": 3,
        "num_items_in_batch": 3,
        "use_cache": False,
    }
    torch.testing.assert_close(inputs, before)


def test_pack_serves_eager_attention_too():
    eager, inputs = build("mistral", "eager"), segmented(*ROWS)
    assert_same_gradients(gradients(eager, pack(inputs)), alone(eager, inputs))


def test_pack_takes_embeddings_and_passes_their_gradient_back():
    (model, eager), inputs = twins("llama"), segmented(*ROWS)
    embeds = model.requires_grad_().get_input_embeddings()(inputs["input_ids"])
    packed = pack(without(inputs, "input_ids") | {"inputs_embeds": embeds})
    assert_same_gradients(gradients(model, packed), alone(eager, inputs))


def test_pack_counts_positions_from_where_it_is_told():
    assert pack(segmented("1122."), position_ids_start=2)["position_ids"].tolist() == [[2, 3, 2, 3]]


def test_pack_keeps_given_positions_and_parts_samples_where_they_restart():
    positions = torch.tensor([[5, 6, 0, 1, 0]])
    packed = pack(segmented("1111.") | {"position_ids": positions})
    assert packed["position_ids"].tolist() == [[5, 6, 0, 1]]
    assert packed["cu_seq_lens_q"].tolist() == [0, 2, 4]
    assert (packed["labels"] == IGNORED).tolist() == [[True, False, True, False]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"input_ids": None}, "needs input_ids"),
        ({"input_ids": [[1, 2, 3, 4]]}, "as a tensor"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask must"),
        ({"attention_mask": torch.tensor([[1, 2, 1, 0]])}, "not contiguous"),
        ({"attention_mask": torch.zeros(1, 4)}, "all padding"),
        ({"labels": torch.tensor([1])}, "labels must"),
        ({"position_ids": torch.arange(4)[None]}, "do not restart"),
        ({"position_ids": torch.zeros(3, 1, 4)}, r"position_ids is \[3, 1, 4\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 4])}, "has cu_seq_lens_q"),
        ({"decoder_input_ids": torch.ones(1, 4)}, "has decoder_input_ids"),
    ],
)
def test_pack_refuses_a_batch_that_it_would_get_wrong(change, cause):
    with pytest.raises(attnd.InvalidArgument, match=cause):
        pack(segmented("1122") | change)


# Packs that would train wrongly


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("opt", {}),
        ("bert", {"kind": AutoModelForMaskedLM}),
        ("t5", {"kind": AutoModelForSeq2SeqLM}),
    ],
)
def test_segment_ids_without_pack_are_refused(family, kind, use_cache):
    with pytest.raises(attnd.Unsupported, match=r"segment ids.*attnd\.hf\.pack"):
        build(family, **kind)(**segmented("11122300"), use_cache=use_cache)


def test_segment_ids_are_left_alone_on_another_attention():
    eager, inputs = build("llama", "eager"), segmented("11122300")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    assert_close(eager(ids, mask).logits, eager(ids, mask > 0).logits, tolerance=0)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("lfm2", {}, "conv layers"),
        ("bart", {"kind": AutoModelForSeq2SeqLM}, "cross-attention"),
        ("t5", {"kind": AutoModelForSeq2SeqLM}, "cross-attention"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
    ],
)
def test_a_model_whose_samples_would_meet_outside_self_attention_is_refused(
    family, settings, cause
):
    with pytest.raises(attnd.Unsupported, match=cause):
        build(family, **settings)(**pack(segmented("111222")))


@pytest.mark.parametrize(
    ("of_queries", "of_keys", "cause"),
    [
        ([0, 2, 4, 8], [0, 2, 4, 8], "from 0 to 7"),
        ([1, 4, 7], [1, 4, 7], "from 0 to 7"),
        ([0, 4, 2, 7], [0, 4, 2, 7], "must rise"),
        ([0, 2, 7], [0, 2, 7], r"ends of the rows, \[0, 4, 7\]"),
        ([0, 2, 4, 7], [0, 3, 4, 7], "equal"),
        ([0, 2, 4, 7], None, "both"),
    ],
)
def test_offsets_that_do_not_fit_the_batch_are_refused(of_queries, of_keys, cause):
    offsets = {"cu_seq_lens_q": of_queries, "cu_seq_lens_k": of_keys}
    offsets = {name: value and torch.tensor(value) for name, value in offsets.items()}
    with pytest.raises(attnd.InvalidArgument, match=cause):
        build("llama")(**batch("xxxx", "xxx."), **offsets)


def test_positions_that_repeat_without_restarting_are_refused():
    with pytest.raises(attnd.Unsupported, match="fall back to 2"):
        build("llama")(**batch("xxxxx"), position_ids=torch.tensor([[0, 1, 2, 2, 3]]))


@pytest.mark.parametrize("static", [False, True], ids=["cached tokens", "static cache"])
def test_a_pack_that_is_not_all_of_the_keys_is_refused(static):
    model = build("llama")
    cache = StaticCache(model.config, 16) if static else model(**batch("xx")).cache
    with pytest.raises(attnd.Unsupported, match="neither follow cached tokens nor"):
        model(**collated(segmented("1122")), cache=cache)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("family", ["bart", "mbart", "marian", "pegasus", "blenderbot", "plbart"])
def test_a_decoder_that_does_not_follow_positions_is_refused(family, way):
    with pytest.raises(attnd.Unsupported, match="takes no position_ids"):
        build(family)(**way(segmented("111222")))


def test_a_model_that_switches_to_attnd_is_checked_until_it_switches_back():
    model, packed = build("bart", "eager"), pack(segmented("111222"))
    model.set_attn_implementation("attnd")
    with pytest.raises(attnd.Unsupported, match="takes no position_ids"):
        copy.deepcopy(model)(**packed)
    model.set_attn_implementation("eager")
    model(**packed)


def test_offsets_and_seq_idx_that_disagree_are_refused():
    with pytest.raises(attnd.InvalidArgument, match=r"\[0, 3, 6\].*\[0, 2, 6\]; they must agree"):
        build("llama")(**pack(segmented("111222")), seq_idx=torch.tensor([[0, 0, 1, 1, 1, 1]]))


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "camembert", "data2vec-text"])
def test_a_model_that_counts_positions_from_its_padding_names_the_start(family):
    model, eager = twins(family, kind=AutoModelForMaskedLM, pad_token_id=1)
    inputs = segmented(*ROWS)
    inputs["input_ids"].clamp_(min=2)
    inputs["labels"].clamp_(min=2)
    for wrong in (pack(inputs), pack(segmented("111")), collated(inputs)):
        with pytest.raises(attnd.InvalidArgument, match="position_ids_start=2"):
            model(**wrong)
    actual = gradients(model, pack(inputs, position_ids_start=2, causal=False))
    assert_same_gradients(actual, alone(eager, inputs, causal=False))


def test_positions_that_jump_within_a_sample_are_refused():
    inputs = segmented("1111222222")
    jumping = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 10, 11, 12]])}
    with pytest.raises(attnd.Unsupported, match="jump from 2 to 10"):
        pack(inputs | jumping)
    with pytest.raises(attnd.Unsupported, match="do not rise by 1 at column 7"):
        build("llama")(**pack(inputs) | jumping)
