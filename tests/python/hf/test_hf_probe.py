"""A model that would let packed samples meet outside attention is refused, listed or not."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForMultipleChoice,
    AutoModelForPreTraining,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    AutoModelForTokenClassification,
    SwitchTransformersConfig,
    SwitchTransformersEncoderModel,
)

import attnd
import fsdp_worker
from attnd.hf import pack
from test_hf_packed import ROWS, WAYS, alone, collated, samples, segmented, without
from tiny_models import assert_close, assert_same_gradients, batch, build, gradients, twins
from unlisted_models import Remote, of_type, remote, with_mixer

pytestmark = pytest.mark.usefixtures("client")

UNLABELLED = without(segmented("1111122333"), "labels")


def shift(x):
    return torch.nn.functional.pad(x, (0, 0, 1, -1))


def refused(cause):
    return pytest.raises(attnd.Unsupported, match=cause)


def each_alone(model, inputs):
    return torch.cat([model(ids[None])[0] for ids in samples(inputs)], 1)


def passes_of(model):
    """The rows and columns of each pass from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: shapes.append(tuple(given[0].shape))
    )
    return shapes


# Tokens that mix outside attention


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "mix",
    [shift, lambda x: x.cumsum(1), lambda x: x.mean(1, keepdim=True) * x, lambda x: x.roll(-1, 1)],
    ids=["token shift", "recurrence", "mean", "look ahead"],
)
def test_a_layer_that_mixes_tokens_is_refused(mix, dtype):
    model = with_mixer(remote().to(dtype), mix, gate=0.01)
    with refused("^Remote would let packed samples see each other"):
        model(**pack(UNLABELLED))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_mixer_is_refused_whatever_marks_the_pack(way):
    with refused("LlamaForCausalLM would let packed samples see each other"):
        with_mixer(build("llama"), shift)(**way(segmented(*ROWS)))


def test_a_mixer_that_starts_at_zero_is_refused_and_stays_zero():
    model = with_mixer(build("llama"), shift, gate=0.0)
    gate = model.model.layers[-1].mlp.gate
    with refused("see each other"):
        model(**pack(UNLABELLED))
    assert model.model.layers[-1].mlp.gate is gate
    assert not gate.any()


def test_a_mixer_that_is_added_after_the_first_pack_is_refused():
    model = build("llama")
    model(**pack(UNLABELLED))
    with refused("see each other"):
        with_mixer(model, shift)(**pack(UNLABELLED))


class Switched(torch.nn.Module):
    on = False

    def forward(self, x):
        return shift(x) if self.on else x


LATER = {
    "hook": lambda mlp: mlp.register_forward_hook(lambda _, __, out: shift(out)),
    "pre-hook": lambda mlp: mlp.register_forward_pre_hook(lambda _, given: shift(*given)),
    "forward": lambda mlp: setattr(mlp, "forward", shift),
    "switch": lambda mlp: setattr(mlp.mix, "on", True),
}


@pytest.mark.parametrize("change", LATER.values(), ids=LATER)
def test_a_model_that_starts_to_mix_tokens_after_its_probe_is_refused(change):
    model = with_mixer(build("llama"), Switched())
    model(**pack(UNLABELLED))
    change(model.model.layers[-1].mlp)
    with refused("see each other"):
        model(**pack(UNLABELLED))


def test_a_hook_that_is_added_anew_for_each_pack_is_probed_once():
    model = build("llama")
    shapes = passes_of(model)
    for step in range(3):
        with model.train(step > 1).lm_head.register_forward_hook(lambda *_: None):
            model(**pack(UNLABELLED), output_hidden_states=True)
    assert len(shapes) == 3 + 3


def test_a_model_that_counts_columns_is_refused():
    model = with_mixer(remote(), lambda x: torch.arange(x.shape[1])[:, None].cos().expand_as(x))
    with refused("Remote gives a packed sample other results.*counted by column"):
        model(**pack(UNLABELLED))


def test_a_model_that_drops_one_marker_is_refused_only_with_that_marker():
    class DropsPositions(Remote):
        def rewrite(self, kwargs):
            return without(kwargs, "position_ids")

    model = remote(DropsPositions)
    assert_close(model(**pack(UNLABELLED)).logits, each_alone(model, UNLABELLED))
    with refused(r"DropsPositions would let packed samples see.*use attnd\.hf\.pack"):
        model(**collated(UNLABELLED))


def test_a_model_that_fails_on_the_probe_is_refused():
    class NeedsMore(Remote):
        def rewrite(self, kwargs):
            return kwargs if kwargs["language"] else {}

    with refused(r"NeedsMore fails on a trial pack.*KeyError: 'language'"):
        remote(NeedsMore)(**pack(UNLABELLED), language=1)


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_an_encoder_that_keeps_positions_from_attention_needs_offsets(family):
    model = of_type(family, kind=AutoModel, hidden_dim=48)
    with refused(r"see each other.*use attnd\.hf\.pack"):
        model(**without(collated(UNLABELLED), "labels"))
    assert_close(model(**pack(UNLABELLED))[0], each_alone(model, UNLABELLED))


def test_a_model_whose_kernel_cannot_take_a_pack_is_refused_before_it_fails():
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "linear_key_head_dim": 8}
    model = of_type("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **sizes)
    with refused("linear_attention layers of Qwen3_5ForCausalLM"):
        model(**pack(UNLABELLED))


def test_segment_ids_are_refused_in_a_model_that_makes_its_mask_by_hand():
    with refused("segment ids"):
        of_type("layoutlm", kind=AutoModel)(**UNLABELLED)


def test_offsets_without_tokens_are_refused():
    model, offsets = of_type("vit", kind=AutoModel, image_size=32), torch.tensor([0, 2, 5])
    with refused("ViTModel is given cu_seq_lens_q without input_ids"):
        model(torch.randn(1, 3, 32, 32), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


def switch_encoder():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_sparse_encoder_layers": 1}
    config = SwitchTransformersConfig(num_experts=2, expert_capacity=24, **sizes)
    return SwitchTransformersEncoderModel._from_config(config, attn_implementation="attnd").eval()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: build("llama4_text", floor_scale=25, attention_chunk_size=64), "temperature"),
        (switch_encoder, "expert_capacity"),
    ],
    ids=["llama4", "switch"],
)
def test_what_counts_columns_only_in_a_long_row_is_refused_there(make, cause):
    model, short = make(), without(segmented("1" * 12 + "2" * 12), "labels")
    assert_close(model(**pack(short))[0], each_alone(model, short))
    with refused(f"{cause}.*may take 24 of them, and these take 25"):
        model(**pack(without(segmented("1" * 12 + "2" * 13), "labels")))


# 4-D masks


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "float"])
def test_positions_that_restart_under_a_4d_mask_need_their_boundaries_in_it(additive):
    ids, positions = (pack(UNLABELLED)[name] for name in ("input_ids", "position_ids"))
    causal, segments = torch.ones(1, 1, 10, 10).tril().bool(), UNLABELLED["attention_mask"]
    blocks = causal & (segments == segments.T)
    if additive:
        causal, blocks = causal.float().log(), blocks.float().log()
    model = build("llama")
    assert_close(model(ids, blocks, positions).logits, each_alone(model, UNLABELLED))
    with refused("4-D attention_mask lets these packed samples see each other"):
        model(ids, causal, positions)
    with refused("LlamaForCausalLM would let"):
        with_mixer(model, shift)(ids, blocks, positions)


def test_positions_at_the_padding_of_a_4d_mask_mark_no_pack():
    (model, eager), inputs = twins("llama"), batch("xxx..", "..xxx")
    real = inputs["attention_mask"].bool()
    mask = (torch.ones(5, 5).tril().bool() & real[:, None, None]).float().log().clamp(min=-1e9)
    given = inputs["input_ids"], mask, torch.tensor([[0, 1, 2, 0, 0], [1, 1, 0, 1, 2]])
    actual, expected = (with_mixer(each, torch.sin)(*given).logits for each in (model, eager))
    assert_close(actual[real], expected[real])


# Heads


@pytest.mark.parametrize("call", ["__call__", "forward"])  # PEFT calls forward()
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "modernbert"])
def test_a_classifier_of_rows_is_refused(family, call):
    model = build(family, kind=AutoModelForSequenceClassification)
    with refused("ForSequenceClassification pools a whole row"):
        getattr(model, call)(**pack(UNLABELLED))


def test_a_classifier_takes_rows_that_hold_one_sample_each():
    model, eager = twins("llama", kind=AutoModelForSequenceClassification)
    inputs = batch("xxxxx")
    assert_close(model(**pack(inputs)).logits, eager(**inputs).logits)


def test_packed_choices_are_refused():
    ids, positions = batch("xxxx", "xxxx")["input_ids"], torch.tensor([[0, 1, 0, 1]] * 2)
    with refused("BertForMultipleChoice"):
        build("bert", kind=AutoModelForMultipleChoice)(ids[None], position_ids=positions[None])


@pytest.mark.parametrize("return_dict", [True, False])
def test_a_pooler_is_refused_only_when_its_output_is_used(return_dict):
    model = build("bert", kind=AutoModel)
    output = model(**pack(UNLABELLED), return_dict=return_dict)
    assert_close(output[0], each_alone(model, UNLABELLED))
    with refused("output of BertModel pools a whole row"):
        (output.pooler_output if return_dict else output[1]).sum()


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        (AutoModelForQuestionAnswering, ["start_positions", "end_positions"]),
        (AutoModelForPreTraining, ["next_sentence_label"]),
    ],
)
def test_a_target_for_a_whole_row_is_refused(kind, targets):
    with refused(f"scores {targets[0]} against a whole row"):
        build("bert", kind=kind)(**pack(UNLABELLED), **dict.fromkeys(targets, torch.tensor([1])))


@pytest.mark.parametrize(
    ("family", "kind"),
    [("bert", AutoModelForTokenClassification), ("t5", AutoModelForTextEncoding)],
)
def test_results_for_each_token_are_those_of_each_sample_alone(family, kind):
    model, eager = twins(family, kind=kind)
    assert_close(model(**pack(UNLABELLED))[0], each_alone(eager, UNLABELLED))


# The probe disturbs nothing


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "kind"),
    [("gpt_oss", {}), ("gpt2", {}), ("t5", {"kind": AutoModelForTextEncoding})],
)
def test_rounding_is_not_taken_for_a_leak(family, kind, dtype):
    model = build(family, **kind).to(dtype)
    actual, expected = model(**pack(UNLABELLED))[0], each_alone(model, UNLABELLED)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_only_the_first_pack_is_probed():
    model, inputs = build("llama"), batch("xxxx")
    shapes = passes_of(model)
    model(**inputs, position_ids=torch.arange(4)[None])
    assert shapes == [(1, 4)]
    for _ in range(3):
        model(**pack(UNLABELLED))
    assert shapes[1:] == [(1, 21), (3, 7), (1, 21), (1, 10), (1, 10), (1, 10)]


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "autocast"])
def test_the_first_pack_trains_as_the_second_does(autocast):
    model, packed = build("gpt2", attn_pdrop=0.3).train(), pack(segmented(*ROWS))
    model.transformer.drop.eval()
    model.lm_head.register_forward_pre_hook(lambda *_: torch.rand(1).tolist() and None)
    model.activation_checkpointing_enable()
    modes = [each.training for each in model.modules()]
    first, second = (gradients(model, packed, autocast=autocast) for _ in range(2))
    assert_same_gradients(first, second, tolerance=0)
    assert [each.training for each in model.modules()] == modes


def test_compiled_layers_are_not_compiled_for_the_probe():
    model, shapes = build("llama"), []

    def backend(graph, examples):
        shapes.extend(each.shape[:2] for each in examples if each.ndim == 3)
        return graph

    torch.compiler.reset()
    model.model.layers[0].mlp.compile(backend=backend)
    model(**pack(UNLABELLED))
    assert shapes == [(1, 10)]


def test_a_failure_of_the_daemon_is_no_verdict_on_the_model(monkeypatch):
    (model, eager), inputs = twins("bert", kind=AutoModelForMaskedLM), segmented(*ROWS)

    def unavailable(*_, **__):
        raise attnd.Unavailable("no daemon")

    with monkeypatch.context() as patch, pytest.raises(attnd.Unavailable):  # noqa: PT012
        patch.setattr(attnd, "attention", unavailable)
        model(**pack(inputs))
    actual = gradients(model, pack(inputs, causal=False))
    assert_same_gradients(actual, alone(eager, inputs, causal=False))


@fsdp_worker.needs_fsdp2
def test_sharded_ranks_stay_in_step_when_only_one_has_a_pack(daemon, tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "ATTND_ADDRESS": daemon.unix, "ATTND_SPAWN": "never"}
    command = [sys.executable, fsdp_worker.__file__, tmp_path]
    ranks = [subprocess.Popen([*command, rank], env=os.environ | variables) for rank in "01"]
    try:
        assert [each.wait(240) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    whole = build("llama").requires_grad_()
    for rank in range(2):
        fsdp_worker.backward(whole, rank)
    expected = {name: each.grad for name, each in whole.named_parameters()}
    assert_same_gradients(torch.load(tmp_path / "1.pt"), expected)
