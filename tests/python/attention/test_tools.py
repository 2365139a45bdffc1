"""Dry runs, and the tools that count, trace or intercept operators."""

import functools
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attnd
from attnd import scaled_dot_product_attention as ours
from modules import Calling, random, with_gradients

pytestmark = pytest.mark.usefixtures("local")


def every_option(q, k, v, bias, sinks):
    offsets = torch.tensor([0, 2, 5], device="cpu")
    options = {"bias": bias, "sinks": sinks, "dropout_p": 0.5, "alibi_slopes": sinks.detach()}
    return attnd.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options)


@pytest.mark.parametrize(
    "dry", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"]
)
def test_a_dry_run_gives_the_shapes_and_strides_and_draws_nothing(dry):
    def run():
        q, k, v = (x.transpose(0, 2) for x in random((5, 4, 2, 8), (7, 2, 2, 8), (7, 2, 2, 8)))
        dense = with_gradients(functools.partial(ours, enable_gqa=True), q, k, v)
        packed = with_gradients(
            every_option, *random((5, 4, 8), (5, 2, 8), (5, 2, 6), (3, 3), (4,))
        )
        return [(x.shape, x.stride(), x.dtype) for x in (*dense, *packed)]

    expected, state = run(), torch.get_rng_state()
    with dry():
        assert run() == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fake_tensors_need_neither_their_mode_nor_their_device(device):
    with FakeTensorMode():
        x = torch.empty(2, 4, 5, 8, device=device)
    out = ours(x, x, x, dropout_p=0.5)
    assert (out.shape, out.device) == (x.shape, x.device)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"k": torch.ones(2, 7, 2, 9, device="meta")}, "do not match"),
        ({"q": torch.ones(2, 5, 3, 8, device="meta")}, "do not match"),
        ({"v": torch.ones(2, 7, 2, 8, device="meta").half()}, "dtypes"),
        ({"bias": torch.ones(5, 6, device="meta")}, r"bias has shape \[1, 1, 5, 6\]"),
        ({"sinks": torch.ones(3, device="meta")}, r"sinks has shape \[3\]"),
        ({"v": torch.ones(2, 7, 2, 8)}, "q is on meta, and v on cpu"),
    ],
)
def test_a_dry_run_refuses_a_bad_call(change, words):
    q, kv = torch.ones(2, 5, 4, 8, device="meta"), torch.ones(2, 7, 2, 8, device="meta")
    with pytest.raises(attnd.InvalidArgument, match=words):
        attnd.attention(**{"q": q, "k": kv, "v": kv} | change)


def test_a_step_refuses_meta_tensors(client):
    cache = client.cache("meta", layers=1, kv_heads=1, head_dim=8, dtype=torch.float32)
    x = torch.ones(1, 1, 8)
    with cache.sequence() as sequence:
        with cache.step([sequence], [1]) as step:
            with pytest.raises(attnd.Unsupported, match="q is on meta"):
                step.attend(0, x.to("meta"), x, x)
            step.attend(0, x, x, x)
        with pytest.raises(attnd.Unsupported, match="k is on meta"):
            sequence.read(0, out=(x.to("meta"), x))


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        with_gradients(function, *inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_for_pytorchs_fused_kernels(device):
    def expected(batch, queries, keys):
        shapes = (batch, 4, queries, 8), (batch, 4, keys, 8), (batch, 4, keys, 6)
        return sdpa_flop_count(*shapes) + sdpa_backward_flop_count((batch, 4, queries, 6), *shapes)

    with torch.device(device):
        dense = random((3, 5, 4, 8), (3, 7, 2, 8), (3, 7, 2, 6))
        packed = random((5, 4, 8), (5, 2, 8), (5, 2, 6), (3, 3), (4,))
    assert flops(attnd.attention, *dense) == expected(3, 5, 7)
    heads_first = (x.transpose(1, 2) for x in dense)
    assert flops(functools.partial(ours, enable_gqa=True), *heads_first) == expected(3, 5, 7)
    assert flops(every_option, *packed) == expected(1, 2, 2) + expected(1, 3, 3)


def test_importing_attnd_loads_no_tool_and_a_later_one_knows_the_operators():
    program = """if True:
        import sys, torch, attnd
        x = torch.ones(1, 3, 1, 8)
        attnd.scaled_dot_product_attention(x[0], x[0], x[0])
        assert not {"triton", "sympy", "torch.distributed.tensor"} & {*sys.modules}
        from torch.utils.flop_counter import flop_registry
        assert torch.ops.attnd.forward in flop_registry
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


TRACERS = {
    "symbolic_trace": lambda f, _: torch.fx.symbolic_trace(lambda q, k, v, b: f(q, k, v, b)),
    "make_fx": lambda f, x: make_fx(Calling(f))(*x),
    "make_fx, symbolic": lambda f, x: make_fx(Calling(f), tracing_mode="symbolic")(*x),
    "jit.trace": lambda f, x: torch.jit.trace(Calling(f), tuple(x), check_trace=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, bias: ours(q, k, v, bias, 0.5),
        lambda q, k, v, bias: attnd.attention(q, k, v, bias=bias, dropout_p=0.5),
    ],
    ids=["sdpa", "attention"],
)
def test_a_trace_runs_on_new_inputs_and_draws_anew(tracer, function):
    if tracer == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    traced = TRACERS[tracer](function, random(*[(2, 4, 4, 8)] * 3, (4, 4)))
    inputs = random(*[(3, 4, 4, 8)] * 3, (4, 4))
    torch.manual_seed(1)
    results = with_gradients(traced, *inputs)
    torch.manual_seed(1)
    assert_close(results, with_gradients(function, *inputs), atol=0, rtol=0)


@pytest.mark.parametrize("function", [ours, attnd.attention], ids=["sdpa", "attention"])
def test_a_symbolic_trace_may_have_constant_queries_and_keys(function):
    x, v = random(*[(2, 3, 5, 8)] * 2)
    assert torch.equal(torch.fx.symbolic_trace(lambda v: function(x, x, v))(v), function(x, x, v))


def test_a_function_mode_sees_the_operator():
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    inputs = random(*[(2, 3, 5, 8)] * 3)
    with Recorder():
        out = ours(*inputs)
    assert seen.count(torch.ops.attnd.forward.default) == 1
    assert torch.equal(out, ours(*inputs))


def test_subclasses_come_back_as_themselves():
    class Tagged(torch.Tensor):
        pass

    a, b = random(*[(2, 3, 5, 8)] * 2)
    results = with_gradients(ours, a.as_subclass(Tagged), b, b)
    assert type(results[0]) is Tagged
    assert_close([x.as_subclass(torch.Tensor) for x in results], with_gradients(theirs, a, b, b))
    results = with_gradients(ours, *[TwoTensor(a, b)] * 3)
    assert_close([x.b for x in results], with_gradients(theirs, b, b, b))


@pytest.mark.parametrize("saved", [[], [torch.ops.attnd.forward.default]], ids=["redone", "saved"])
def test_selective_checkpointing_may_save_the_operator(saved):
    def layer(x):
        return ours(x.sin(), x.cos(), x, dropout_p=0.5).tanh()

    def checkpointed(x):
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)

    x = torch.randn(2, 3, 5, 8)
    with torch.random.fork_rng(devices=[]):
        expected = with_gradients(layer, x)
    assert_close(with_gradients(checkpointed, x), expected, atol=0, rtol=0)
    assert (flops(checkpointed, x) == flops(layer, x)) == bool(saved)


def test_compiled_autograd_takes_an_eager_forward():
    x = torch.randn(2, 3, 5, 8, requires_grad=True)
    loss = ours(x, x, x).sin().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(x.grad, with_gradients(lambda x: theirs(x, x, x), x)[1])
