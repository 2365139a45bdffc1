"""Releases of transformers that attnd cannot serve, and programs that have not chosen attnd.

tests/versions holds the tests that need other releases installed.
"""

import functools
import importlib.util
import re
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from torch.optim.optimizer import _global_optimizer_post_hooks

import attnd
import attnd.hf
from attnd.hf import _versions
from daemons import succeed
from tiny_models import batch, build, generate

ROOT = Path(__file__).parents[3]


def import_anew():
    spec = importlib.util.find_spec(_versions.__name__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def pretend(monkeypatch, name, value):
    """transformers replaces its own module as it loads, so ours may be an earlier one."""
    monkeypatch.setattr(sys.modules["transformers"], name, value)


@pytest.mark.parametrize("release", ["4.56.2", "4.9.0", "3.60.0"])
def test_an_older_transformers_is_refused_with_the_release_that_is_needed(monkeypatch, release):
    pretend(monkeypatch, "__version__", "4.57.0.dev0")
    import_anew()
    pretend(monkeypatch, "__version__", release)
    with pytest.raises(ImportError, match=rf"needs transformers 4\.57 or later, and {release} is"):
        import_anew()


def test_a_transformers_that_hides_which_attention_was_chosen_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.PretrainedConfig, "_attn_implementation")
    with pytest.raises(ImportError, match="no _attn_implementation"):
        import_anew()


def test_the_declared_minimums_are_the_oldest_releases_that_are_tested():
    makefile, project = ((ROOT / name).read_text() for name in ("Makefile", "pyproject.toml"))
    for package, variable in (("torch", "OLDEST_TORCH"), ("transformers", "TRANSFORMERS_RELEASES")):
        tested = re.search(rf"^{variable} := (\d+\.\d+)", makefile, re.M)[1]
        assert re.search(rf'"{package}>=([\d.]+)', project)[1] == tested


def test_the_import_adds_no_global_hook_to_pytorch():
    script = """
        import torch, transformers, attnd.hf
        from torch.optim.optimizer import _global_optimizer_post_hooks as on_steps
        from torch.nn.modules.module import _global_module_registration_hooks as on_modules

        def ours():
            hooks = *on_steps.values(), *on_modules.values()
            return sum(hook.__module__.startswith("attnd") for hook in hooks)

        for implementation in ("sdpa", "attnd", "attnd"):
            config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
            transformers.AutoModel.from_config(config, attn_implementation=implementation)
            print(ours())
    """
    assert succeed(sys.executable, "-c", textwrap.dedent(script)).stdout.split() == ["0", "1", "1"]


def test_the_optimizer_hook_adds_no_graph_break(client):
    model = build("llama")
    model(**batch("xx"), cache=attnd.hf.Cache(model))
    hooks = _global_optimizer_post_hooks.values()
    [hook] = [each for each in hooks if each.__module__.startswith("attnd")]
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(2))])

    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        hook(optimizer, (), {})
        return x + 1

    assert step(torch.zeros(())) == 1


@pytest.mark.parametrize("call", ["method", "bound earlier", "through the class"])
def test_a_cache_sees_that_a_generation_begins_however_it_is_called(client, call):
    model = build("llama")
    earlier = model.generate
    with attnd.hf.Cache(model) as cache:
        ids = generate(model, batch("xxxx"), cache=cache).sequences  # one token is not cached yet
        model.lm_head.weight.data[0, 0] += 1  # which no version counter shows
        begin = {
            "method": model.generate,
            "bound earlier": earlier,
            "through the class": functools.partial(transformers.GenerationMixin.generate, model),
        }[call]
        with pytest.raises(attnd.InvalidArgument, match="weights have changed"):
            begin(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=1)


def test_a_cache_position_that_skips_or_repeats_columns_is_refused(client):
    model, ids = build("llama"), batch("xxxxx")["input_ids"]
    with attnd.hf.Cache(model) as cache:
        model(ids[:, :3], cache=cache, cache_position=torch.arange(3))
        for start in (2, 4):
            with pytest.raises(attnd.InvalidArgument, match="cache_position"):
                model(ids[:, 3:], cache=cache, cache_position=torch.arange(start, start + 2))
