"""The stateless calls behave as PyTorch operators."""

import functools
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch._functorch import config as functorch
from torch._inductor import config as inductor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import attnd
import ddp_worker
import oracle
from daemons import run_locally
from drawing import changed
from guarded import assert_same_bits, attend
from oracle import Problem


def trainable(*shape):
    return torch.randn(shape, requires_grad=True)


def with_gradients(function, *inputs):
    out = function(*inputs)
    gradients = torch.autograd.grad(out.square().sum(), [x for x in inputs if x.requires_grad])
    return dict(enumerate((out.detach(), *gradients)))


def dense_problem():
    q, dout, k, v = *torch.randn(2, 2, 7, 4, 8), *torch.randn(2, 2, 9, 2, 8)
    return Problem(q, k, v, causal=True, dout=dout)


def packed_problem_with_every_option():
    return replace(
        changed(dense_problem(), oracle.packed, "q", "k", "v", "dout"),
        cu_seqlens_q=torch.tensor([0, 7, 13], dtype=torch.int32),
        cu_seqlens_k=torch.tensor([0, 9, 18], dtype=torch.int32),
        window_size=(6, -1),
        softcap=2.0,
        alibi_slopes=torch.rand(4),
        sinks=torch.randn(4),
        mask=torch.arange(9) != 3,
        bias=torch.randn(7, 9),
        dropout_p=0.25,
        dropout_seed=3,
        dlse=torch.randn(4, 14),
    )


class Recorder(TorchDispatchMode):
    """Notes the calls of attnd's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "attnd":
            self.calls.append((operator, args, kwargs))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("make", [dense_problem, packed_problem_with_every_option])
def test_the_operators_pass_opcheck(client, make):
    with Recorder() as recorder:
        attend(make())
    forward, backward = recorder.calls
    for call in (forward, tree_map_only(torch.Tensor, torch.Tensor.detach, backward)):
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def decode(q, k_cache, v_cache, lengths):
    table = torch.arange(2 * len(q)).view(-1, 2)
    options = {"cache_seqlens": lengths, "block_table": table, "causal": True}
    return attnd.flash_attn_with_kvcache(q, k_cache, v_cache, q.sin(), q.cos(), **options)


def decoding_inputs(batch):
    caches = (torch.randn(2 * batch, 5, 3, 8) for _ in "kv")
    return torch.randn(batch, 1, 3, 8), *caches, torch.randint(10, (batch,))


def test_the_operators_on_a_callers_cache_pass_opcheck(client):
    q, k_cache, v_cache, lengths = decoding_inputs(2)
    offsets, table = torch.arange(3), torch.tensor([[3], [1]])
    with Recorder() as recorder:
        decode(q, k_cache, v_cache, lengths)
        packed = q[:, 0], k_cache, v_cache, offsets, 4 * offsets, 1, 4
        attnd.flash_attn_varlen_func(*packed, block_table=table)
    assert len(recorder.calls) == 2
    for call in recorder.calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_q_k_and_v_and_gradients_keep_their_dtype(client, dtype):
    problem = changed(packed_problem_with_every_option(), lambda x: x.to(dtype), "v", "dout")
    expected = attend(changed(problem, lambda x: x.to(dtype), "q", "k"))
    with torch.autocast("cpu", dtype):
        results = attend(problem)
        x = torch.randn(1, 5, 2, 8)
        assert attnd.flash_attn_func(x, x, x).dtype == dtype
        assert attnd.scaled_dot_product_attention(x, x, x).dtype == dtype
    assert_same_bits(results, expected | {name: expected[name].float() for name in ("dq", "dk")})


def dropping(x):
    return attnd.flash_attn_func(x.sin(), x.cos(), x, dropout_p=0.5).tanh()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_dropout(client, reentrant):
    x = trainable(2, 20, 2, 8)

    def two_layers(layer):
        torch.manual_seed(1)
        x.grad = None
        out = layer(layer(x))
        out.sum().backward()
        return {"out": out.detach(), "dx": x.grad, "next draw": torch.rand(1)}

    saving = two_layers(lambda x: checkpoint(dropping, x, use_reentrant=reentrant))
    assert_same_bits(saving, two_layers(dropping))


def test_manual_seed_decides_dropout(client):
    x, outs = torch.randn(2, 20, 2, 8), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append([dropping(x), dropping(x)])
    torch.testing.assert_close(outs[0], outs[1], atol=0, rtol=0)
    assert not torch.equal(outs[0][0], outs[0][1])
    assert not torch.equal(outs[0][0], outs[2][0])


def test_a_call_with_no_dropout_or_its_own_seed_draws_nothing(client):
    x = torch.randn(2, 20, 2, 8)
    state = torch.get_rng_state()
    attnd.attention(x, x, x)
    attnd.attention(x, x, x, dropout_p=0.5, dropout_seed=0)
    assert torch.equal(torch.get_rng_state(), state)


def general(qkv, offsets):
    q, k, v = qkv.flatten(0, 1).unbind(1)
    options = {"sinks": q[0, :, 0], "bias": k[:, 0, 0], "dropout_p": 0.3, "dropout_seed": 5}
    out, lse = attnd.attention(
        q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options, return_lse=True
    )
    return out * lse.T[..., None]


CALLS = {
    "attention": general,
    "flash_attn": lambda qkv, _: attnd.flash_attn_qkvpacked_func(qkv, causal=True, softcap=2.0),
    "varlen": lambda qkv, offsets: attnd.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), offsets, qkv.shape[1], window_size=(3, 0)
    ),
    "sdpa": lambda qkv, _: attnd.scaled_dot_product_attention(
        *qkv.transpose(1, 3).unbind(2), qkv[0, :, 0, 0, 0] > -1, is_causal=True
    ),
}


@pytest.fixture
def compiler():
    """torch.compile, with no memory of graphs from other tests or earlier builds."""
    run_locally()
    torch.compiler.reset()
    with inductor.patch(fx_graph_cache=False), functorch.patch(enable_autograd_cache=False):
        yield functools.partial(torch.compile, fullgraph=True)


def assert_compiles_once(compiled, function):
    for batch, tokens, stance in ((4, 11, "default"), (5, 37, "fail_on_recompile")):
        qkv = trainable(batch, tokens, 3, 2, 8)
        offsets = torch.arange(batch + 1, dtype=torch.int32) * tokens
        with torch.compiler.set_stance(stance):
            results = with_gradients(compiled, qkv, offsets)
        torch.testing.assert_close(results, with_gradients(function, qkv, offsets))


@pytest.mark.parametrize("name", CALLS)
def test_one_compiled_graph_serves_every_size(compiler, name):
    assert_compiles_once(compiler(CALLS[name], dynamic=True, backend="aot_eager"), CALLS[name])


def test_inductor_finds_the_strides_that_it_was_promised(compiler):
    assert_compiles_once(compiler(general, dynamic=True), general)


def test_a_compiled_decode_step_appends_to_the_cache(compiler):
    compiled = compiler(decode, dynamic=True, backend="aot_eager")
    for batch in (2, 7):
        inputs = decoding_inputs(batch)
        twins = [x.clone() for x in inputs]
        assert torch.equal(compiled(*inputs), decode(*twins))
        torch.testing.assert_close(inputs, twins, atol=0, rtol=0)


def test_compiled_dropout_draws_anew_for_each_call_and_backward_follows(compiler):
    def twice(v):
        zeros = torch.zeros_like(v)
        return [attnd.flash_attn_func(zeros, zeros, v, dropout_p=0.5) for _ in range(2)]

    compiled = compiler(twice, backend="aot_eager")
    identity = torch.eye(32)[None, :, None].requires_grad_()
    first, second = compiled(identity)
    (dv,) = torch.autograd.grad(first, identity, identity)
    assert torch.equal(dv, first.transpose(1, 3))
    assert not torch.equal(first, second)
    assert not torch.equal(first, compiled(identity)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_same_output_without_autograd(client, mode):
    problem = packed_problem_with_every_option()
    expected = attend(problem)
    with mode():
        results = attend(changed(replace(problem, dout=None, dlse=None), torch.clone, *"qkv"))
        x = trainable(1, 3, 1, 8)
        assert not attnd.flash_attn_func(x, x, x).requires_grad
    assert_same_bits(results, {name: expected[name] for name in ("out", "lse")})


@pytest.mark.parametrize("name", oracle.DIFFERENTIABLE)
def test_one_input_alone_may_want_a_gradient(client, name):
    problem = replace(packed_problem_with_every_option(), dlse=None)
    expected = attend(problem)[f"d{name}"]
    arguments = {key: x for key, x in vars(problem).items() if key not in ("dout", "dlse")}
    arguments[name].requires_grad_()
    attnd.attention(**arguments).backward(problem.dout)
    assert torch.equal(arguments[name].grad, expected)


def test_a_retained_graph_gives_the_same_gradient_again(client):
    x = trainable(2, 20, 2, 8)
    loss = dropping(x).sum()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, x)[0], first)


def test_backward_needs_nothing_from_the_daemon_that_ran_forward(start_daemon, use):
    x, first = trainable(2, 20, 2, 8), start_daemon()
    use(first.unix)
    loss = dropping(x).sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    first.kill()
    use(start_daemon().tcp)
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_changing_an_input_before_backward_is_noticed(client):
    q, (k, v) = trainable(1, 5, 1, 8), torch.randn(2, 1, 5, 1, 8)
    out = attnd.flash_attn_func(q, k, v)
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("daemons", ["private", "shared"])
def test_two_ddp_workers_train_as_one_does_on_both_halves(client, daemon, daemons, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    if daemons == "shared":
        variables |= {"ATTND_ADDRESS": daemon.unix, "ATTND_SPAWN": "never"}
    command = [*torchrun, *meeting, ddp_worker.__file__, tmp_path]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=180)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, ddp_worker.train(ddp_worker.Block(), slice(None)))
    assert all(weights.any() for weights in first)
