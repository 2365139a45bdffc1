"""No key is served to a model that would have computed another, and an equal model still shares."""

import contextlib
import copy
import functools
import sys
import threading
import types
import uuid

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only
from transformers.models.llama import modeling_llama

import attnd
import attnd.hf
from attnd import _checksum
from fsdp_worker import needs_fsdp2
from tiny_models import assert_same_generation, batch, build, generate, generate_shared, twins

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("error:attnd")]

INPUTS = batch("x" * 14)
MISS, HIT = 14, 2  # the columns of the first pass
STRENGTH = 1.0


@pytest.fixture
def shared():
    return functools.partial(generate_shared, inputs=INPUTS, model_id=str(uuid.uuid4()))


def layer(model):
    return model.model.layers[0]


def keys(model):
    return layer(model).self_attn.k_proj


def assert_noticed(shared, model, eager, change):
    shared(model)
    assert shared(model)[1][0] == HIT
    change(model)
    change(eager)
    for columns in (MISS, HIT):
        actual, fed = shared(model)
        assert fed[0] == columns
        assert_same_generation(actual, generate(eager, INPUTS))


def optimise(model, **kind):
    keys(model).weight.grad = torch.ones_like(keys(model).weight)
    torch.optim.AdamW(keys(model).parameters(), lr=0.01, **kind).step()


def one_bit(model):
    keys(model).weight.data.view(torch.int32)[7, 9] ^= 1


def swap_rows(model):
    weight = keys(model).weight.data
    weight[[1, 2]] = weight[[2, 1]]


class Scaled(torch.nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.options = inner, types.SimpleNamespace(factor=factor)

    def forward(self, states):
        return self.inner(states) * self.options.factor * STRENGTH


def doubled(linear, states):
    return torch.nn.functional.linear(states, 2 * linear.weight)


CHANGES = {
    "foreach step": functools.partial(optimise, foreach=True),
    "fused step": functools.partial(optimise, fused=True),
    "one bit": one_bit,
    "swapped rows": swap_rows,
    "two signs": lambda m: keys(m).weight.data[0, 1:4:2].neg_(),
    "new data": lambda m: setattr(keys(m).weight, "data", keys(m).weight * 2),
    "other strides": lambda m: layer(m).self_attn.q_proj.weight.data.t_().mul_(2),
    "transposed": lambda m: layer(m).self_attn.q_proj.weight.t_(),
    "state dict": lambda m: keys(m).load_state_dict({"weight": torch.eye(16, 32)}),
    "buffer": lambda m: m.model.rotary_emb.inv_freq.data.mul_(0.5),
    "attribute": lambda m: setattr(layer(m).self_attn, "scaling", 1.0),
    "config": lambda m: setattr(m.config, "rms_norm_eps", 0.5),
    "activation": lambda m: setattr(layer(m).mlp, "act_fn", torch.nn.ReLU().eval()),
    "wrapped module": lambda m: setattr(layer(m), "mlp", Scaled(layer(m).mlp, 2).eval()),
    "method": lambda m: setattr(keys(m), "forward", types.MethodType(doubled, keys(m))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_sharing_goes_on_after_it(shared, change):
    assert_noticed(shared, *twins("llama"), CHANGES[change])


def test_a_write_through_an_earlier_numpy_view_is_noticed(shared):
    models = twins("llama")
    views = {model: keys(model).weight.numpy() for model in models}
    assert_noticed(shared, *models, lambda model: views[model][3:4, 5].fill(2))


def test_a_write_to_an_inference_tensor_is_noticed(shared):
    with torch.inference_mode():
        assert_noticed(shared, *twins("llama"), swap_rows)


@pytest.mark.parametrize("patched", ["option", "global", "class", "function", "functional"])
def test_a_change_to_code_or_to_what_it_reads_is_noticed(shared, monkeypatch, patched):
    def change(model):
        targets = {
            "option": (layer(model).mlp.options, "factor", 3),
            "global": (sys.modules[__name__], "STRENGTH", 3.0),
            "class": (modeling_llama.LlamaRMSNorm, "forward", lambda _, states: states),
            "function": (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k)),
            "functional": (torch.nn.functional, "silu", lambda states: states),
        }
        monkeypatch.setattr(*targets[patched])

    models = twins("llama")
    for model in models:
        CHANGES["wrapped module"](model)
    assert_noticed(shared, *models, change)


class Quantised(torch.Tensor):
    """A wrapper subclass, as torchao's are."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Quantised(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, operator, _, arguments, keywords=None):
        if operator is torch.ops.aten.detach.default:
            return Quantised(arguments[0].codes, arguments[0].scale)
        plain = tree_map_only(cls, lambda each: each.codes * each.scale, arguments)
        return operator(*plain, **keywords or {})


@pytest.mark.parametrize(
    "change",
    [lambda m: keys(m).weight.codes[3, 5].add_(9), lambda m: setattr(keys(m).weight, "scale", 0.1)],
    ids=["codes", "scale"],
)
def test_a_change_within_a_tensor_subclass_is_noticed(shared, change):
    models = twins("llama")
    for model in models:
        codes = (keys(model).weight * 64).to(torch.int8)
        keys(model).weight = torch.nn.Parameter(Quantised(codes, 1 / 64), requires_grad=False)
    assert_noticed(shared, *models, change)


def test_a_copy_shares_whatever_else_it_has_been_used_for(shared):
    model = build("llama")
    shared(model)
    used = copy.deepcopy(model).requires_grad_()
    used.enable_input_require_grads()
    used.train()(**INPUTS, labels=INPUTS["input_ids"], output_hidden_states=True).loss.backward()
    used.generation_config.top_k = 3
    with torch.device("cpu"):
        assert shared(used.eval())[1][0] == HIT


def test_a_compiled_forward_shares(shared):
    model = build("llama")
    shared(model)
    layer(model).mlp.forward = torch.compile(layer(model).mlp.forward, backend="eager")
    assert shared(model)[1][0] == HIT
    assert shared(torch.compile(model, backend="eager").eval())[1][0] == HIT


@pytest.mark.parametrize("offset", [0, 1])
def test_a_gpus_checksum_covers_every_part_of_every_tensor(offset):
    """Its arithmetic is exact, so the CPU can stand in."""
    sizes = 17 * 8192 + 5, 0, 3, 140 * 1024 - 8
    tensors = [torch.ones(size + offset, dtype=torch.uint8)[offset:] for size in sizes]
    tensors += [torch.ones(6, 6).T, torch.ones(1, 4)[:, 0], torch.tensor(True)]

    def checksum():
        return _checksum._shrink([_checksum._shrink(tensors, 0)], 1).numpy().tobytes()

    seen = [checksum()]
    for tensor in tensors:
        for place in {0, tensor.numel() // 2, tensor.numel() - 1} if tensor.numel() else ():
            tensor[torch.unravel_index(torch.tensor(place), tensor.shape)] = 0
            seen.append(checksum())
    assert len(set(seen)) == len(seen) == 15


def test_the_checksum_depends_on_every_piece_and_not_on_threads_or_strides():
    piece = 1 << 20
    tensors = [torch.ones(size, dtype=torch.uint8) for size in (3, 0, piece, 2 * piece + 1, 6)]
    seen = [_checksum.checksum(tensors)]
    for tensor in tensors:
        for place in {0, piece - 1, piece, len(tensor) - 1}:
            if 0 <= place < len(tensor):
                tensor[place] = 0
                seen.append(_checksum.checksum(tensors))
    assert len(set(seen)) == len(seen) == 11

    strided = [each.repeat_interleave(2)[::2] if i % 2 else each for i, each in enumerate(tensors)]
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        assert _checksum.checksum(tensors) == _checksum.checksum(strided) == seen[-1]
    finally:
        torch.set_num_threads(threads)


# Models that cannot be read


def assert_shares_nothing(shared, model, cause):
    for _ in range(2):
        with pytest.warns(UserWarning, match=cause):
            actual, fed = shared(model)
        assert fed[0] == MISS
    return actual


def steer(model):
    def add_to_the_third_token(_, __, output):
        output[:, 2:3] += 1

    return layer(model).mlp.register_forward_hook(add_to_the_third_token)


def replace_forward(model):
    forward = model.model.forward
    model.model.forward = functools.wraps(forward)(lambda *a, **k: forward(*a, **k))


UNREADABLE = {
    "hook on model.layers.0.mlp": steer,
    "hook on model.layers.0 ": lambda m: layer(m).register_forward_pre_hook(lambda *_: None),
    "hook on model.embed_tokens": lambda m: m.model.embed_tokens.register_forward_hook(
        lambda _, __, output: output * 2
    ),
    "of model has been replaced": replace_forward,
    "mlp is in training mode": lambda m: layer(m).mlp.train(),
    "holds a lock": lambda m: setattr(layer(m), "guard", threading.Lock()),
    "offloaded": lambda m: layer(m).register_buffer("away", torch.empty(3, device="meta")),
    "sparse": lambda m: layer(m).register_buffer("pruned", torch.eye(3).to_sparse()),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_model_that_cannot_be_read_neither_takes_keys_nor_gives_any(shared, cause):
    model, eager = twins("llama")
    shared(model)
    UNREADABLE[cause](model)
    UNREADABLE[cause](eager)
    assert_same_generation(assert_shares_nothing(shared, model, cause), generate(eager, INPUTS))
    actual, fed = shared(build("llama"))
    assert fed[0] == HIT
    assert_same_generation(actual, generate(build("llama", "eager"), INPUTS))


@pytest.mark.parametrize("cause", ["global forward hook", "intercepts"])
def test_nothing_is_shared_while_all_modules_or_operators_are_intercepted(shared, cause):
    if cause == "intercepts":
        context = torch.overrides.BaseTorchFunctionMode()
        context.__class__ = type("Mode", (type(context),), {"__module__": __name__})
    else:
        context = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with context:
        assert_shares_nothing(shared, build("llama"), cause)


@contextlib.contextmanager
def first_of(ranks):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield dist.device_mesh.init_device_mesh("cpu", (ranks,))
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("how", ["fsdp1", pytest.param("fsdp2", marks=needs_fsdp2), "dtensor"])
def test_a_sharded_model_shares_nothing(shared, how):
    model = build("llama")
    with first_of(1) as mesh:
        if how == "fsdp1":
            layer(model).mlp = FullyShardedDataParallel(
                layer(model).mlp, device_id=torch.device("cpu"), use_orig_params=True
            ).eval()
        elif how == "fsdp2":
            fully_shard(model, mesh=mesh, reshard_after_forward=False)
        else:
            layer(model).register_buffer("part", distribute_tensor(torch.ones(2), mesh, [Shard(0)]))
        actual = assert_shares_nothing(shared, model, "sharded")
    assert_same_generation(actual, generate(build("llama", "eager"), INPUTS))


def test_a_hook_that_changes_the_embeddings_ids_is_refused_before_it_shares_a_key(shared):
    model = build("llama")
    hook = model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: ids[0] // 2)
    with hook, pytest.raises(attnd.Unsupported, match="other tokens"):
        shared(model)
    assert shared(model)[1][0] == MISS


def test_a_hook_that_adds_an_input_is_refused(shared):
    def add(_, arguments, keywords):
        return arguments, keywords | {"token_type_ids": torch.ones_like(keywords["input_ids"])}

    model = build("gpt2")
    model.register_forward_pre_hook(add, with_kwargs=True)
    with pytest.raises(attnd.Unsupported, match="token_type_ids"):
        shared(model)


# What a change leaves behind


def test_keys_from_weights_that_change_within_a_call_are_withdrawn(shared):
    model, eager = twins("llama")

    def update(ids, scores):
        if ids.shape[1] == 15:
            swap_rows(model)
        return scores

    ids = shared(model, logits_processor=[update], max_new_tokens=12)[0].sequences
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_same_generation(shared(build("llama"), inputs=inputs)[0], generate(eager, inputs))


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_keys_from_after_an_optimizer_step_are_not_served_while_the_call_goes_on(shared, fused):
    (model, eager), replica, answers = twins("llama"), build("llama"), []

    def update(ids, scores):
        if ids.shape[1] == 15:
            optimise(model, fused=fused)
        if ids.shape[1] == 25:
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            answers.extend([shared(replica, inputs=inputs)[0], generate(eager, inputs)])
        return scores

    shared(model, logits_processor=[update], max_new_tokens=12)
    assert_same_generation(*answers)


@pytest.mark.parametrize("renamed", [False, True])
def test_memory_does_not_grow_with_the_updates(shared, start_daemon, use, renamed):
    use(start_daemon().unix)
    model, other, kept = build("llama"), build("llama"), []
    shared(other, model_id="other")
    for update in range(4):
        keys(model).weight.data[0, 0] += 1
        output, _ = shared(model, model_id=f"policy@{update * renamed}")
        kept.append(output.cache.stats().pages_evictable)
    assert kept == [4 + 4] * 4
    assert shared(other, model_id="other")[1][0] == HIT


def test_an_unchanged_model_keeps_its_prefixes_under_each_model_id(shared):
    model, names = build("llama"), [str(uuid.uuid4()) for _ in range(2)]
    assert [shared(model, model_id=name)[1][0] for name in names * 2] == [MISS, MISS, HIT, HIT]


def test_a_cache_refuses_a_generation_from_the_keys_of_earlier_weights():
    model, eager = twins("llama")
    with attnd.hf.Cache(model) as cache:
        generate(model, INPUTS, cache=cache)
        cache.crop(10 - cache.get_seq_length())
        for each in (model, eager):
            swap_rows(each)
        for _ in range(2):
            with pytest.raises(attnd.InvalidArgument, match="weights have changed"):
                generate(model, INPUTS, cache=cache)
        cache.reset()
        assert_same_generation(generate(model, INPUTS, cache=cache), generate(eager, INPUTS))


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_a_cache_refuses_a_pass_after_an_optimizer_step_but_not_after_an_idle_write(fused):
    model, ids = build("llama"), INPUTS["input_ids"]
    with attnd.hf.Cache(model) as cache:
        model(ids[:, :5], cache=cache)
        model.load_state_dict(model.state_dict())
        model(ids[:, 5:6], cache=cache)
        optimise(model, fused=fused)
        with pytest.raises(attnd.InvalidArgument, match="weights have changed"):
            model(ids[:, 6:7], cache=cache)


def test_a_generation_hashes_the_weights_no_more_often_for_being_long(shared, monkeypatch):
    hashed, model, real_hash = [], build("llama"), _checksum._hash
    monkeypatch.setattr(_checksum, "_hash", lambda each: hashed.extend(each) or real_hash(each))

    def reads(call, *arguments, **options):
        hashed.clear()
        call(*arguments, **options)
        return sum(each.data_ptr() == keys(model).weight.data_ptr() for each in hashed)

    assert reads(shared, model, max_new_tokens=30) == 2
    assert reads(shared, model, max_new_tokens=1) == 1  # it fills no page
    assert reads(shared, model, model_id=None) == 0
    assert reads(generate, model, INPUTS, cache=attnd.hf.Cache(model), max_new_tokens=30) == 1
