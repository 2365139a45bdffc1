"""A model on attnd is traced wherever one on sdpa is, and gives eager attention's results."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    CompileConfig,
    masking_utils,
)

import attnd
from attnd.hf import pack
from test_hf_packed import ROWS, WAYS, alone, by_positions, segmented
from tiny_models import (
    assert_close,
    assert_close_where_real,
    assert_same_generation,
    assert_same_gradients,
    batch,
    build,
    generate,
    gradients,
    labelled,
    twins,
)

PADDED = ("xxxxxxxxx", "...xxxxxx", "xxx..xxx.")


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


def compiled(model, backend="eager", **options):
    model.compile(backend=backend, fullgraph=True, **options)
    return model


def attention_calls(graph):
    return [node for node in graph.nodes if str(node.target).startswith("attnd.forward")]


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "llama4_text", "gemma4_text"])
def test_a_padded_pass_is_one_graph(family):
    (model, eager), inputs = twins(family), batch(*PADDED)
    assert_close_where_real(compiled(model)(**inputs).logits, eager(**inputs).logits, inputs)


def test_nothing_breaks_the_graph_without_fullgraph_either():
    (model, eager), counter = twins("llama"), CompileCounter()
    model.compile(backend=counter, dynamic=True)
    for rows in (PADDED, ("xxxxx", ".xxxx")):
        inputs = labelled(*rows)
        assert_same_gradients(gradients(model, inputs), gradients(eager, inputs))
    assert counter.frame_count == 1


def test_a_model_on_sdpa_compiles_beside_one_on_attnd():
    (_, eager), inputs = twins("llama"), batch(*PADDED)
    model = compiled(build("llama", "sdpa"))
    assert_close_where_real(model(**inputs).logits, eager(**inputs).logits, inputs)


def test_an_encoder_and_a_decoder_compile():
    model, eager = twins("t5", kind=AutoModelForSeq2SeqLM)
    inputs = batch(*PADDED) | {"labels": batch(*["x" * 9] * 3, seed=2)["input_ids"]}
    assert_same_gradients(gradients(compiled(model), inputs), gradients(eager, inputs))


def test_checkpointed_layers_compile():
    (model, eager), inputs = twins("gpt_neox"), segmented(*ROWS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    actual = gradients(compiled(model.train(), "aot_eager"), pack(inputs))
    assert_same_gradients(actual, alone(eager, inputs))


# Packed batches


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_trains_on_a_pack_as_on_each_sample(way):
    (model, eager), inputs = twins("mistral"), segmented(*ROWS)
    assert_same_gradients(gradients(compiled(model), WAYS[way](inputs)), alone(eager, inputs))


@pytest.mark.parametrize("way", ["pack", "padded positions", "collator, no cache"])
def test_layers_that_are_compiled_one_by_one_do_too(way):
    (model, eager), inputs = twins("mistral"), segmented(*ROWS)
    for layer in model.model.layers:
        compiled(layer)
    assert_same_gradients(gradients(model, WAYS[way](inputs)), alone(eager, inputs))


def test_one_graph_serves_packed_and_plain_batches():
    (model, eager), counter = twins("llama"), CompileCounter()
    compiled(model, counter)
    for row in ("1111111", "1112233", "1234567"):
        inputs = segmented(row, "1111111")
        given = by_positions(inputs) | {"attention_mask": None, "labels": inputs["labels"]}
        assert_same_gradients(gradients(model, given), alone(eager, inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("way", [pack, WAYS["collator, no cache"], lambda _: batch(*PADDED)])
def test_padding_packs_and_windows_build_no_square_mask(way):
    inputs, shapes = way(segmented("1111122222333")), []
    columns = inputs["input_ids"].shape[1]

    def backend(module, _):
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        shapes.extend(each.shape for each in values if isinstance(each, torch.Tensor))
        assert len(attention_calls(module.graph)) == 2
        return module

    compiled(build("mistral"), backend)(**inputs)
    assert shapes
    assert [shape for shape in shapes if shape[-2:] == (columns, columns)] == []


def test_positions_that_jump_split_a_sample_as_in_transformers():
    (model, eager), inputs = twins("llama"), {"input_ids": batch("x" * 6)["input_ids"]}
    inputs |= {"position_ids": torch.tensor([[0, 1, 2, 5, 6, 7]]), "use_cache": False}
    expected = eager(**inputs).logits
    assert_close(model(**inputs).logits, expected)
    assert_close(compiled(model)(**inputs).logits, expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_graph_refuses_segment_ids_whenever_they_come(backend):
    model = compiled(build("llama"), backend)
    model(**batch("xxxxx"))
    with pytest.raises(attnd.Unsupported, match="segment ids"):
        model(**batch("xxxxx") | {"attention_mask": torch.tensor([[1, 1, 2, 2, 2]])})


def test_a_graph_refuses_a_pack_that_the_model_would_mix():
    model = compiled(build("lfm2"))
    model(**by_positions(segmented("11111")), use_cache=False)
    with pytest.raises(attnd.Unsupported, match="conv layers"):
        model(**by_positions(segmented("11222")), use_cache=False)


def test_a_graph_refuses_offsets_that_disagree():
    inputs = pack(segmented("11222"))
    inputs["cu_seq_lens_k"] = torch.tensor([0, 3, 5], dtype=torch.int32)
    with pytest.raises(attnd.Unsupported, match="be equal"):
        compiled(build("llama"))(**inputs)


def offsets(*entries):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(entries).int())


TWO_SAMPLES = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3]])
BAD_MARKERS = {
    "not padding": {"attention_mask": batch("..xxxxxx")["attention_mask"], **offsets(0, 5, 8)},
    "fall back to 2": {"position_ids": torch.tensor([[0, 1, 2, 2, 2, 3, 4, 5]])},
    "keep whole": {"position_ids": TWO_SAMPLES, "use_cache": False, **offsets(0, 8)},
}


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("cause", BAD_MARKERS)
def test_bad_markers_are_refused_however_a_model_is_compiled(cause, whole):
    model = build("llama", num_hidden_layers=1)
    compiled(model if whole else model.model.layers[0])
    with pytest.raises(attnd.InvalidArgument, match=cause):
        model(batch("x" * 8)["input_ids"], **BAD_MARKERS[cause])


def callers_mask(model, positions=TWO_SAMPLES, builder="create_causal_mask", **options):
    embeddings = torch.empty(*positions.shape, 32)
    make = getattr(masking_utils, builder)
    return make(model.config, embeddings, None, None, position_ids=positions, **options)


new_builders = pytest.mark.skipif(
    "cache_position" in inspect.signature(masking_utils.create_causal_mask).parameters,
    reason="this transformers builds masks from other arguments",
)


@new_builders
@pytest.mark.parametrize("traced", ["nothing", "the model", "both"])
@pytest.mark.parametrize("overlay", [None, lambda row, head, query, key: key < 2])
def test_a_mask_that_the_caller_makes_keeps_the_samples_apart(traced, overlay):
    model, eager = twins("llama", num_hidden_layers=1)
    ids = batch("x" * 8)["input_ids"]

    def run(model, ids, positions):
        mask = callers_mask(model, positions, or_mask_function=overlay)
        return model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits

    expected = torch.cat([run(eager, each, TWO_SAMPLES[:, :4]) for each in ids.split(4, 1)], 1)
    if traced == "the model":
        compiled(model)
    elif traced == "both":
        run = torch.compile(run, backend="eager", fullgraph=True)
    assert_close(run(model, ids, TWO_SAMPLES), expected)


@new_builders
def test_an_overlay_that_is_laid_out_by_column_stays_so_in_a_pack():
    (model, eager), ids = twins("llama"), batch("x" * 8)["input_ids"]

    def run(model, ids, positions, images):
        def overlay(row, head, query, key):
            return images[row, query] & images[row, key]

        mask = callers_mask(model, positions, or_mask_function=overlay)
        return model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits

    inputs = ids, TWO_SAMPLES, torch.tensor([[1, 1, 0, 0, 0, 0, 1, 1]]).bool()
    halves = zip(*(each.split(4, 1) for each in inputs), strict=True)
    assert_close(run(model, *inputs), torch.cat([run(eager, *half) for half in halves], 1))


@new_builders
def test_a_builder_that_raises_leaves_no_positions_behind():
    with pytest.raises(ValueError, match="sliding_window"):
        callers_mask(build("llama"), builder="create_sliding_window_causal_mask")
    (model, eager), inputs = twins("bert", kind=AutoModel), batch("x" * 8)
    assert_close(model(inputs["input_ids"])[0], eager(**inputs)[0])


@new_builders
@pytest.mark.parametrize("queries", [1, 3])
def test_a_bidirectional_window_reaches_keys_beyond_the_queries(queries):
    q, (k, v) = torch.randn(1, 2, queries, 8), torch.randn(2, 1, 2, 9, 8)
    ours, theirs = (
        masking_utils.create_bidirectional_sliding_window_mask(
            build("mistral", name).config, torch.empty(1, queries, 32), torch.ones(1, 9)
        )
        for name in ("attnd", "eager")
    )
    actual, _ = AttentionInterface()["attnd"](torch.nn.Module(), q, k, v, ours, scaling=1.0)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, theirs, scale=1.0)
    assert_close(actual, expected.transpose(1, 2))


def test_a_compiled_encoder_trains_on_a_pack():
    (model, eager), inputs = twins("bert", kind=AutoModelForMaskedLM), segmented(*ROWS)
    actual = gradients(compiled(model), pack(inputs, causal=False))
    assert_same_gradients(actual, alone(eager, inputs, causal=False))


def test_what_a_graph_pools_from_a_pack_is_nan():
    model = compiled(build("bert", kind=AutoModel))
    for row, is_nan in (("11111", False), ("11222", True)):
        inputs = by_positions(segmented(row))
        output = model(inputs["input_ids"], position_ids=inputs["position_ids"])
        assert output.last_hidden_state.isfinite().all()
        assert output.pooler_output.isnan().all() == is_nan


# Generating


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_a_compiled_forward_generates(family, cache):
    (model, eager), inputs = twins(family), batch("xxxxxx", "..xxxx")
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    options = {"cache_implementation": cache, "max_new_tokens": 5}
    assert_same_generation(generate(model, inputs, **options), generate(eager, inputs, **options))


def test_generate_compiles_its_decode_steps_once():
    (model, eager), inputs, counter = twins("llama"), batch("xxxxx", "..xxx"), CompileCounter()
    # The config copies an object, and not a function.
    config = CompileConfig(fullgraph=True, backend=lambda *graph: counter(*graph), mode=None)
    config._compile_all_devices = True
    actual = generate(model, inputs, cache_implementation="static", compile_config=config)
    assert_same_generation(actual, generate(eager, inputs))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("client")
def test_a_compiled_model_generates_with_our_cache():
    (model, eager), inputs = twins("mistral", num_hidden_layers=1), batch("xxxxxx", "..xxxx")
    model.compile(backend="eager")
    with attnd.hf.Cache(model) as cache:
        actual = generate(model, inputs, past_key_values=cache, max_new_tokens=3)
    assert_same_generation(actual, generate(eager, inputs, max_new_tokens=3))


# Exporting, and the other tracers


def export(model, inputs, strict=False):
    axes = {0: Dim("rows", max=64), 1: Dim("columns", max=64)}
    shapes = dict.fromkeys(inputs, axes) | {"use_cache": None}
    arguments = inputs | {"use_cache": False}
    return torch.export.export(model, (), arguments, dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_takes_other_sizes(strict):
    model, eager = twins("gemma2")
    program = export(model, batch("xxxxx", "xxxxx"), strict)
    inputs = batch(*PADDED)
    actual = program.module()(**inputs, use_cache=False).logits
    assert_close_where_real(actual, eager(**inputs).logits, inputs)
    assert len(attention_calls(program.graph)) == 2


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it cannot save RoPE with dynamic sizes")
def test_a_saved_program_runs_elsewhere_and_there_refuses_a_pack(tmp_path):
    model, eager = twins("llama")
    plain = {"input_ids": batch("xxxx", "xxxx")["input_ids"]}
    plain["position_ids"] = torch.arange(4).repeat(2, 1)
    torch.export.save(export(model, plain), tmp_path / "model.pt2")
    torch.save((plain, eager(**plain).logits), tmp_path / "example.pt")
    script = """if True:
        import pytest, torch, attnd.hf, transformers.modeling_outputs
        model, (plain, logits) = torch.export.load("model.pt2").module(), torch.load("example.pt")
        assert (model(**plain, use_cache=False).logits - logits).abs().max() < 1e-4
        with pytest.raises(attnd.Unsupported, match="not in this process"):
            model(**plain | {"position_ids": plain["position_ids"] % 2}, use_cache=False)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_a_model_exports_with_a_static_cache():
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    (model, eager), ids = twins("llama"), batch("xxxxx")["input_ids"]
    model.generation_config.update(
        cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 8}
    )
    program = TorchExportableModuleForDecoderOnlyLM(model).export(
        input_ids=ids[:, :2],
        cache_position=torch.arange(2),
        dynamic_shapes={"input_ids": {1: (new := Dim("new", max=8))}, "cache_position": {0: new}},
        strict=False,
    )
    step = program.module()
    steps = [step(input_ids=ids[:, [n]], cache_position=torch.tensor([n])) for n in range(5)]
    assert_close(torch.cat(steps, 1), eager(ids).logits)


def test_meta_and_fake_tensors_give_the_shapes():
    inputs = batch(*PADDED)
    model = build("mistral").to("meta")
    assert model(**{name: each.to("meta") for name, each in inputs.items()})[0].shape == (3, 9, 97)
    model = build("mistral")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = {name: mode.from_tensor(each) for name, each in inputs.items()}
        assert model(**fake).logits.shape == (3, 9, 97)


def test_vmap_gives_each_samples_gradients():
    (model, eager), inputs = twins("mistral"), labelled("xxxxxxx", "..xxxxx")

    def loss(weights, sample):
        sample = {name: each[None] for name, each in sample.items()}
        return torch.func.functional_call(model, weights, (), sample).loss

    actual = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), inputs)
    for row in range(2):
        expected = gradients(eager, {name: each[[row]] for name, each in inputs.items()})
        del expected["loss"]
        assert_same_gradients({name: each[row] for name, each in actual.items()}, expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_keeps_no_padding_from_its_example():
    model, eager = twins("bert", kind=AutoModel)

    def forward(ids, mask):
        return model(ids, mask)[0]

    traced = torch.jit.trace(forward, tuple(batch(*["x" * 9] * 3).values()))
    inputs = batch(*PADDED)
    assert_close_where_real(traced(*inputs.values()), eager(**inputs)[0], inputs)
