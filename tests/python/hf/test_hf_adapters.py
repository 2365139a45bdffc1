"""Adapters change a model without changing a weight. The classes here have the shape of PEFT's."""

import functools
import types

import pytest
import torch

import attnd
import attnd.hf
from test_hf_packed import ROWS, collated, segmented
from tiny_models import assert_same_generation, batch, build, generate, twins

pytestmark = pytest.mark.usefixtures("client")

INPUTS = batch("x" * 14)


class Adapted(torch.nn.Module):
    """The adapter "a" adds a layer's output to itself, and "b" adds that of the tokens before."""

    def __init__(self, base):
        super().__init__()
        self.base, self.scaling = base, {"a": 0.5, "b": 0.5}
        self.active_adapters, self._disabled = ["a"], False

    @property
    def disable_adapters(self):
        return self._disabled

    def forward(self, x):
        out = self.base(x)
        for name in [] if self._disabled else self.active_adapters:
            out = out + self.scaling[name] * (out if name == "a" else out.cumsum(1))
        return out


def adapt(model):
    attention = model.model.layers[0].self_attn
    attention.k_proj = Adapted(attention.k_proj).eval()
    return attention.k_proj


SWITCHES = {
    "disabled": lambda layer: setattr(layer, "_disabled", True),
    "another": lambda layer: setattr(layer, "active_adapters", ["b"]),
    "scaled": lambda layer: layer.scaling.update(a=2.0),
    "for each row": lambda layer: layer.register_forward_pre_hook(
        functools.partial(lambda *_, adapter_names: None, adapter_names=["b"])
    ),
}


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_a_cache_refuses_to_go_on_from_the_keys_of_another_adapter(switch):
    model, eager = twins("llama")
    layer, _ = adapt(model), adapt(eager)
    with attnd.hf.Cache(model) as cache:
        for _ in range(2):
            assert_same_generation(generate(model, INPUTS, cache=cache), generate(eager, INPUTS))
            cache.crop(10 - cache.get_seq_length())
        switch(layer)
        with pytest.raises(attnd.InvalidArgument, match="adapters have been switched"):
            model(INPUTS["input_ids"][:, 10:], cache=cache)
        cache.reset()
        generate(model, INPUTS, cache=cache)


def test_an_adapter_that_mixes_tokens_is_refused_a_pack_once_it_is_active():
    model, packed = build("llama"), collated(segmented(*ROWS))
    layer = adapt(model)
    model(**packed)
    layer.active_adapters = ["b"]
    with pytest.raises(attnd.Unsupported, match="see each other"):
        model(**packed)


class PromptTuned(torch.nn.Module):
    active_peft_config = types.SimpleNamespace(is_prompt_learning=True)

    def __init__(self, model):
        super().__init__()
        self.base_model = model

    def forward(self, input_ids, **_):
        return self.base_model(torch.nn.functional.pad(input_ids, (3, 0), value=1))


def test_prompt_tuning_is_refused_a_pack_whose_positions_it_would_drop():
    model, eager = map(PromptTuned, twins("llama"))
    packed = collated(segmented(*ROWS))
    with pytest.raises(attnd.Unsupported, match="virtual tokens"):
        model(**packed)
    model(**collated(segmented("1111")))
    eager(**packed)


def test_a_wrapper_is_left_alone_until_its_model_switches_to_attnd():
    model, packed = PromptTuned(build("llama", "sdpa")), collated(segmented(*ROWS))
    assert not model._forward_pre_hooks
    for _ in range(2):
        model.base_model.set_attn_implementation("attnd")
    assert len(model._forward_pre_hooks) == 1
    with pytest.raises(attnd.Unsupported, match="virtual tokens"):
        model(**packed)
