"""With sdpa=True, PyTorch's attention runs on attnd's kernels and gives PyTorch's results."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa  # before any install
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import attnd.shim

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit)")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
PADDING = torch.arange(7) >= torch.tensor([[7], [3], [5]])
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)


@pytest.fixture
def compare(launches):
    """Runs a function without and with the shim, and counts attnd's launches."""

    def run(function, expected_launches, tolerance=2e-5):
        results = []
        for _ in range(2):
            assert launches == []
            torch.manual_seed(0)
            results.append(function())
            attnd.shim.install(sdpa=True)
        assert len(launches) == expected_launches
        assert_close(results[1], results[0], atol=tolerance, rtol=tolerance)
        return results

    return run


def qkv(*shape, **options):
    return [torch.randn(shape or (2, 4, 7, 8), **options) for _ in range(3)]


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return out, torch.autograd.grad(out, inputs, torch.randn(out.shape, dtype=out.dtype))


class Causal(nn.Module):
    def forward(self, q, k, v):
        return sdpa(q, k, v, is_causal=True, scale=0.3)


@pytest.mark.parametrize("mode", MODES)
def test_a_function_imported_earlier_runs_on_attnd(compare, mode):
    with MODES[mode]():
        compare(lambda: Causal()(*qkv()), 1)


def test_gradients_reach_a_bias_and_grouped_heads(compare):
    def grouped(q, k, v, bias):
        return sdpa(q, k[:, :2], v[:, :2], bias, enable_gqa=True)

    compare(lambda: with_gradients(grouped, *qkv(), torch.randn(4, 7, 7)), 1)


def test_a_boolean_mask_may_change_before_backward(compare):
    def decode(q, k, v):
        unvisited, steps = torch.ones(2, 1, 1, 7, dtype=torch.bool), []
        for i in range(3):
            steps.append(sdpa(q, k, v, unvisited.expand(2, 4, 7, 7)))
            unvisited[..., i] = False
        return torch.stack(steps)

    compare(lambda: with_gradients(decode, *qkv()), 3)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_keeps_the_tangent(compare, monkeypatch, backend):
    def run():
        monkeypatch.setattr(attnd._arguments, "_has_traced_duals", False)
        torch.compiler.reset()
        tangent = torch.compile(forward_mode, backend=backend, fullgraph=True)()
        with torch.no_grad():  # from now on each call is asked for tangents, also in the fast path
            return tangent, encoder()(torch.randn(3, 7, 32))

    compare(run, 2)


def test_a_second_derivative_that_pytorch_has(compare):
    def run():
        q, k, v = qkv(requires_grad=True)
        out = sdpa(q, k, v[..., :4])  # for which PyTorch picks its math back end
        (dq,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), (q, k, v))

    compare(run, 1)


def test_autocast(compare):
    with torch.autocast("cpu"):
        compare(lambda: with_gradients(Causal(), *qkv()), 1, tolerance=3e-2)


def test_a_causal_bias(compare):
    q, k, v = qkv()
    compare(lambda: sdpa(q[:, :, :3], k, v, causal_lower_right(3, 7)), 1)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients(compare):
    gradient = torch.func.grad(lambda *inputs: sdpa(*inputs).square().sum())
    compare(lambda: torch.vmap(gradient)(*qkv(3, 2, 4, 7, 8)), 1)


def test_a_subclass_that_only_marks_a_tensor(compare):
    class Marked(torch.Tensor):
        pass

    def run():
        out = sdpa(*(x.as_subclass(Marked) for x in qkv()))
        assert type(out) is Marked
        return out.as_subclass(torch.Tensor)

    compare(run, 1)


def jagged():
    x = torch.nested.nested_tensor([torch.randn(n, 2, 8) for n in (3, 5)], layout=torch.jagged)
    return sdpa(*[x.transpose(1, 2)] * 3).values()


def second_derivative():
    q, k, v = qkv(requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        (dq,) = torch.autograd.grad(sdpa(q, k, v).square().sum(), q, create_graph=True)
    return torch.autograd.grad(dq.square().sum(), k)


def forward_mode():
    q, k, v = qkv(7, 8)
    with torch.autograd.forward_ad.dual_level():
        out = sdpa(torch.autograd.forward_ad.make_dual(q, v), k, v, dropout_p=0.1)
        return torch.autograd.forward_ad.unpack_dual(out).tangent


LEFT_TO_PYTORCH = {
    "float64": lambda: with_gradients(sdpa, *qkv(dtype=torch.float64)),
    "a wide head": lambda: with_gradients(sdpa, *qkv(1, 1, 3, 600)),
    "an infinite scale": lambda: sdpa(*qkv(), scale=torch.inf).isnan(),
    "meta": lambda: sdpa(*qkv(device="meta")).shape,
    "jagged": jagged,
    "a subclass with its own operators": lambda: sdpa(*(TwoTensor(x, -x) for x in qkv())).b,
    "second derivative under MATH": second_derivative,
    "forward mode": forward_mode,
}


@pytest.mark.parametrize("name", LEFT_TO_PYTORCH)
def test_a_call_that_attnd_cannot_take_has_pytorchs_bits(compare, name):
    compare(LEFT_TO_PYTORCH[name], 0, tolerance=0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: (q, k.half(), v),
        lambda q, k, v: (q, k[..., :4], v),
        lambda q, k, v: (q, k[:, :3], v[:, :3]),
        lambda q, k, v: (q, k, v, torch.ones(7, 7, dtype=torch.int32)),
        lambda q, k, v: (q, k, v, torch.ones(7, 6)),
        lambda q, k, v: (q[0, 0, 0], k, v),
    ],
)
def test_a_bad_call_gets_pytorchs_error(spoil):
    messages = []
    for _ in range(2):
        with pytest.raises(RuntimeError) as error:
            sdpa(*spoil(*qkv()))
        messages.append(str(error.value))
        attnd.shim.install(sdpa=True)
    assert messages[0] == messages[1]


CONVERSIONS = {
    "script": lambda module, inputs: torch.jit.script(module),
    "trace": lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False),
    "fx": lambda module, inputs: torch.fx.symbolic_trace(module),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
}


@pytest.mark.parametrize(
    "name",
    ["fx", "export", *(pytest.param(x, marks=needs_torchscript) for x in ("script", "trace"))],
)
def test_a_converted_module_runs_on_attnd_and_still_without_it(launches, name):
    inputs = tuple(qkv())
    expected = Causal()(*inputs)
    attnd.shim.install(sdpa=True)
    converted = CONVERSIONS[name](Causal(), inputs)
    launches.clear()
    assert_close(converted(*inputs), expected)
    attnd.shim.uninstall()
    assert_close(converted(*inputs), expected)
    assert len(launches) == 1


def test_a_decomposed_export_does_not_need_attnd():
    attnd.shim.install(sdpa=True)
    graph = torch.export.export(Causal(), tuple(qkv())).run_decompositions().graph
    assert not any("attnd" in str(node.target) for node in graph.nodes)


@pytest.mark.parametrize("mode", MODES)
def test_compiled_whole(compare, mode):
    def run():
        torch.compiler.reset()
        compiled = torch.compile(Causal(), fullgraph=True, dynamic=True, backend="aot_eager")
        with MODES[mode]():
            return with_gradients(compiled, *qkv()) if mode == "grad" else compiled(*qkv())

    compare(run, 1)


def test_the_compilers_cache_tells_the_shim_apart():
    before = torch.compiler.config.cache_key_tag
    attnd.shim.install(sdpa=True)
    attnd.shim.install(sdpa=True)
    assert torch.compiler.config.cache_key_tag != before
    attnd.shim.uninstall()
    assert torch.compiler.config.cache_key_tag == before


def test_without_sdpa_pytorch_is_left_alone(launches):
    attnd.shim.install()
    sdpa(*qkv())
    assert launches == []


MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "causal": (FUTURE, None),
    "both": (FUTURE, PADDING),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("masks", MASKS)
def test_multihead_attention(compare, mode, masks):
    module = nn.MultiheadAttention(32, 4, batch_first=True).eval()
    nn.init.normal_(module.in_proj_bias)
    x, (mask, padding) = torch.randn(3, 7, 32), MASKS[masks]
    with MODES[mode]():
        compare(lambda: module(x, x, x, padding, need_weights=False, attn_mask=mask), 1)


@pytest.mark.parametrize("mode", MODES)
def test_attention_weights_come_from_pytorch(compare, mode):
    module, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(3, 7, 32)
    with MODES[mode]():
        compare(lambda: module(x, x, x), 0, tolerance=0)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 2).eval()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("masks", MASKS)
def test_transformer_encoder(compare, mode, masks):
    """In inference padding alone makes it use nested tensors, and give zeros at the padding."""
    model, x = encoder(), torch.randn(3, 7, 32)
    with MODES[mode]():
        compare(lambda: model(x, *MASKS[masks]), 2)


def test_the_fast_path_under_autocast(compare):
    model, x = encoder(), torch.randn(3, 7, 32)
    with torch.no_grad(), torch.autocast("cpu"):
        compare(lambda: model(x, FUTURE), 2, tolerance=5e-2)


def test_transformer_encoder_trains(compare):
    model = encoder().train()
    compare(lambda: with_gradients(lambda x: model(x, FUTURE, PADDING), torch.randn(3, 7, 32)), 2)


def test_transformer_encoder_on_nested_input(compare):
    model, x = encoder(), torch.nested.nested_tensor([torch.randn(n, 32) for n in (4, 1, 6)])
    with torch.no_grad():
        compare(lambda: model(x).unbind(), 2)


@needs_torchscript
def test_transformer_encoder_scripted(compare):
    model, x = torch.jit.script(encoder()), torch.randn(3, 7, 32)
    with torch.no_grad():
        compare(lambda: model(x, None, PADDING), 2)


def test_the_fast_path_in_float64_is_pytorchs(compare):
    model, x = encoder().double(), torch.randn(3, 7, 32).double()
    with torch.no_grad():
        compare(lambda: model(x, None, PADDING), 0, tolerance=0)
