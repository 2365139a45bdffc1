"""A model that would never call attnd is refused when it selects it, and any other is guarded."""

import functools
import pickle

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaModel,
    PreTrainedModel,
)

import attnd
from attnd.hf import pack
from tiny_models import assert_close, batch, build, config
from unlisted_models import of_type

pytestmark = pytest.mark.usefixtures("client")

WITHOUT_ATTND = {
    "mamba": "MambaModel",
    "rwkv": "RwkvModel",
    "bloom": "BloomModel",
    "deberta-v2": "DebertaV2Model",
    "openai-gpt": "OpenAIGPTModel",
}


@pytest.mark.parametrize(("family", "name"), WITHOUT_ATTND.items())
def test_a_model_that_would_not_call_attnd_is_refused_when_it_is_built(family, name):
    with pytest.raises(attnd.Unsupported, match=f"^{name} has no layer that would call attnd"):
        of_type(family, kind=AutoModel)


@pytest.mark.parametrize(("family", "name"), WITHOUT_ATTND.items())
def test_such_a_model_cannot_switch_and_keeps_its_attention(family, name):
    model, ids = of_type(family, "eager", AutoModel), batch("xxxx")["input_ids"]
    expected = model(ids)[0]
    with pytest.raises(attnd.Unsupported, match=f"^{name} has no layer"):
        model.set_attn_implementation("attnd")
    assert model.config._attn_implementation == "eager"
    assert_close(model(ids)[0], expected, tolerance=0)


def test_such_a_model_is_refused_when_it_loads(tmp_path):
    of_type("mamba", "eager").save_pretrained(tmp_path)
    with pytest.raises(attnd.Unsupported, match=r"^MambaForCausalLM has no layer"):
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="attnd")


def test_a_hybrid_without_attention_layers_is_refused():
    with pytest.raises(attnd.Unsupported, match=r"^Lfm2ForCausalLM has no layer"):
        build("lfm2", layer_types=["conv", "conv"])


def test_a_model_with_its_own_table_of_attention_classes_is_refused():
    with pytest.raises(attnd.Unsupported, match=r"^GitForCausalLM picks its attention"):
        of_type("git")


def test_a_part_without_attention_may_stand_beside_one_with():
    class Composite(PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            vision = AutoConfig.for_model("resnet", depths=[1], hidden_sizes=[8])
            self.vision = AutoModel.from_config(vision, attn_implementation="attnd")
            self.text = LlamaModel(config)
            self.post_init()

    model = Composite._from_config(config("llama"), attn_implementation="attnd")
    assert model.text.config._attn_implementation == "attnd"


def classifier(implementation):
    return build("llama", implementation, AutoModelForSequenceClassification)


def assert_guarded(model):
    with pytest.raises(attnd.Unsupported, match="pools a whole row"):
        model(**pack(batch("xxx", "xxx")))


@pytest.fixture
def unguard(monkeypatch):
    """Makes the classifier's class as it is in a process that has not yet selected attnd."""
    kind = type(classifier("attnd"))
    return lambda: monkeypatch.setattr(kind, "forward", kind.forward.__wrapped__)


def test_a_model_that_is_unpickled_in_another_process_is_guarded(unguard):
    saved = pickle.dumps(classifier("attnd"))
    unguard()
    assert_guarded(pickle.loads(saved))


def test_a_model_that_was_pickled_under_the_first_release_loads_and_is_guarded(unguard):
    model = classifier("attnd")
    hook = pickle.loads(b"cattnd.hf._model_inputs\n_before_forward\n.")  # as 0.1.0 pickled it
    for each in (model, model.base_model):
        each.register_forward_pre_hook(hook, with_kwargs=True)
    saved = pickle.dumps(model)
    unguard()
    assert_guarded(pickle.loads(saved))


def test_a_model_whose_forward_was_bound_before_it_switched_is_guarded(unguard):
    unguard()
    model = classifier("eager")
    model.forward = functools.partial(torch.no_grad()(model.forward))  # as accelerate wraps it
    model.set_attn_implementation("attnd")
    assert_guarded(model)


def test_a_release_without_a_wrapped_method_fails_the_import():
    with pytest.raises(ImportError, match="whose models have no renamed_method"):
        attnd.hf._intercept._wrap("renamed_method", print)
