"""Traced transformers models, and the shim, on CUDA tensors.

Like test_device_torch.py, it needs a GPU and TEST_REAL_GPU=1, or test_device_emulated.py.
"""

import shutil
from importlib.metadata import version

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import attnd
import attnd.shim
from attnd import _default
from attnd.shim import _pytorch
from test_device_local import local  # noqa: F401
from test_device_torch import GPU, needs_kernels
from test_torch_graphs import captured


@pytest.fixture
def models():
    pytest.importorskip("transformers", "4.57", reason="attnd.hf needs it")
    import tiny_models

    torch.compiler.reset()
    return tiny_models


def there(inputs):
    return {name: x.to(GPU) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


@pytest.fixture
def sdpa():
    attnd.shim.install(sdpa=True, flash_attn=False)
    yield torch.nn.functional.scaled_dot_product_attention
    attnd.shim.uninstall()


def test_the_shim_takes_pytorchs_attention_on_a_gpu(sdpa):
    def run(*inputs):
        out = sdpa(*inputs, is_causal=True)
        return out, *torch.autograd.grad(out, inputs, out)

    inputs = [x.requires_grad_() for x in torch.randn(3, 2, 2, 9, 16)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(*inputs)
    actual = run(*(x.detach().to(GPU).requires_grad_() for x in inputs))
    assert "Attnd" in actual[0].grad_fn.name()
    assert_close(actual, expected, atol=1e-4, rtol=0, check_device=False)


def test_the_shim_passes_on_the_refusal_of_an_earlier_call(sdpa):
    q, offsets = torch.randn(9, 2, 16).to(GPU), torch.tensor([0, 9]).to(GPU)
    graph, out = captured(
        lambda: attnd.attention(q, q, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    )
    offsets.copy_(torch.tensor([0, 10]))
    graph.replay()
    assert out.cpu().isnan().all()
    with pytest.raises(attnd.InvalidArgument, match="an earlier call"):
        sdpa(q[None], q[None], q[None])


def test_the_shim_leaves_a_gpu_without_kernels_to_pytorch(sdpa, monkeypatch):
    monkeypatch.setitem(_default.local_transports, GPU.index, None)
    q = torch.randn(1, 2, 9, 16).to(GPU)
    assert not _pytorch._takes(q, q, q, None)
    monkeypatch.delitem(_default.local_transports, GPU.index)
    assert _pytorch._takes(q, q, q, None)


def test_a_compiled_model_trains_on_a_pack(models):
    if torch.__version__ < "2.7" and not version("transformers").startswith("4."):
        pytest.skip("transformers 5 does not compile as one graph on this PyTorch")
    (ours, eager), inputs = models.twins("mistral"), models.labelled("xxxxx..", "xxxxxxx")
    ours.to(GPU).compile(backend="aot_eager", fullgraph=True)
    packed = there(attnd.hf.pack(inputs))
    by_positions = {name: x for name, x in packed.items() if not name.endswith(("_q", "_k"))}
    for given in (packed, by_positions):
        actual = {name: x.cpu() for name, x in models.gradients(ours, given).items()}
        models.assert_same_gradients(actual, models.gradients(eager, inputs), 1e-3)


@needs_kernels
@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton needs a C compiler")
def test_generate_compiles_a_static_cache_into_cuda_graphs(models):
    (ours, eager), inputs = models.twins("llama"), models.batch("..xxxxx", "xxx.xxx")
    actual = models.generate(ours.to(GPU), there(inputs), cache_implementation="static")
    expected = models.generate(eager, inputs)
    assert_close(actual.logits, expected.logits, atol=1e-3, rtol=0, check_device=False)


def test_a_captured_pass_reads_the_padding_at_each_replay(models):
    ours, eager = models.twins("llama")
    static = there(models.batch("xxxxx", "xxxxx"))
    ours.to(GPU)
    graph, logits = captured(lambda: ours(**static, use_cache=False).logits)
    inputs = models.batch("..xxx", "xx.xx", seed=2)
    for name, value in inputs.items():
        static[name].copy_(value)
    graph.replay()
    real = inputs["attention_mask"].bool()
    assert_close(logits.cpu()[real], eager(**inputs).logits[real], atol=1e-3, rtol=0)
