"""vLLM generates transformers' tokens with attnd's attention."""

import multiprocessing
import os
import pydoc_data.topics
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from attnd.vllm import _backend
from attnd.vllm._daemon_kernels import DaemonKernels
from harness import (
    SMOLLM2,
    Server,
    engine,
    expected_tokens,
    generate,
    metric,
    random_prompts,
    reference,
    tiny_model,
    tokens_of,
)
from vllm_pages import DIM, HEADS, KV_HEADS, SCALE, Runner

GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
TINY = {
    "window": ("mistral", GROUPED | {"sliding_window": 24}),
    "softcap": ("gemma2", GROUPED | MIXED | {"attn_logit_softcapping": 1.0}),
    "sinks": ("granite_swa", GROUPED | MIXED),
    "alibi": ("bloom", {}),
}


@pytest.fixture(scope="module")
def prose():
    """Token ids of real text, from Python's language reference."""
    text = pydoc_data.topics.topics["specialnames"][:12000]
    return AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), "llama", **GROUPED)


def assert_agrees(llm, model, prompts, count):
    """The tokens, and their log-probabilities too, since those move before a token does."""
    outputs = generate(llm, prompts, count, logprobs=0)
    assert tokens_of(outputs) == expected_tokens(model, prompts, count)
    for prompt, output in zip(prompts, outputs, strict=True):
        new = list(output.outputs[0].token_ids)
        with torch.no_grad():
            logits = reference(model)(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        wanted = logits.log_softmax(1)[range(count), new]
        torch.testing.assert_close(torch.tensor(logprobs_of(output)), wanted, atol=1e-3, rtol=0)
    return outputs


def logprobs_of(output):
    [sample] = output.outputs
    return [each[id].logprob for each, id in zip(sample.logprobs, sample.token_ids, strict=True)]


def test_smollm2_with_chunked_prefill_prefix_hits_and_preemption(prose):
    with engine(SMOLLM2, num_gpu_blocks_override=66) as llm:
        assert_agrees(llm, SMOLLM2, [prose[:700], prose[1000:1005], prose[1100:1300]], 8)
        [again] = assert_agrees(llm, SMOLLM2, [prose[:600] + prose[2000:2010]], 8)
        assert again.num_cached_tokens == 592
        # Four that fill the cache, and then each need another block.
        assert_agrees(llm, SMOLLM2, [prose[i : i + 250] for i in range(1300, 2300, 250)], 16)
        assert metric(llm, "num_preemptions") > 0


def test_smollm2_behind_the_openai_endpoint(prose):
    prompts = [prose[i : i + 250] for i in range(1300, 2300, 250)]
    with Server(SMOLLM2, num_gpu_blocks_override=66) as server, ThreadPoolExecutor() as pool:
        replies = pool.map(lambda prompt: server.complete(prompt, 24)[0], prompts)
        assert list(replies) == expected_tokens(SMOLLM2, prompts, 24)
        samples = server.http.get("/metrics").text.splitlines()
        assert any(
            float(line.split()[-1]) for line in samples if line.startswith("vllm:num_preemptions_t")
        )
        [tokens] = expected_tokens(SMOLLM2, [prose[:700]], 8)
        assert [server.complete(prose[:700], 8) for _ in range(2)] == [(tokens, 0), (tokens, 688)]


@pytest.mark.parametrize("feature", TINY)
def test_tiny_models(feature, tmp_path):
    family, settings = TINY[feature]
    model = tiny_model(tmp_path, family, **settings)
    with engine(model) as llm:
        assert_agrees(llm, model, random_prompts(1, 23, 200, 70), 12)


def test_speculative_decoding(llama):
    prompts = [each * 4 for each in random_prompts(9, 30)]
    drafts = {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 3}
    with engine(llama, speculative_config=drafts) as llm:
        assert tokens_of(generate(llm, prompts, 20)) == expected_tokens(llama, prompts, 20)
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0


def test_tensor_parallelism(llama):
    with engine(llama, tensor_parallel_size=2) as llm:
        assert_agrees(llm, llama, random_prompts(5, 150), 8)


def test_an_encoder(prose):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["Attention as a service.", pydoc_data.topics.topics["assert"][:400]]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with engine(name, runner="pooling", max_model_len=256, max_num_batched_tokens=256) as llm:
        for text, output in zip(texts, llm.embed(texts, use_tqdm=False), strict=True):
            mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
            found = torch.tensor(output.outputs.embedding)
            torch.testing.assert_close(found, mean / mean.norm(), atol=1e-4, rtol=0)


def test_the_kernels_run_in_vllm_though_a_daemon_is_named(llama, start_daemon, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("ATTND_ADDRESS", daemon.unix)
    with engine(llama) as llm:
        assert_agrees(llm, llama, random_prompts(40), 4)
    assert int(daemon.device()["launches"]) == 0


def test_a_model_that_does_not_choose_attnd_keeps_vllms_attention(llama):
    with engine(llama, attention_backend=None, block_size=32) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        assert {each.attn_backend.get_name() for each in layers} == {"CPU_ATTN"}


def generate_invariantly(model, prompts):
    with engine(model) as llm:
        return tokens_of(generate(llm, prompts, 3)), os.environ.get("ATTND_INVARIANT")


def test_batch_invariant_mode(llama, monkeypatch):
    """In a process of its own, since vLLM replaces PyTorch's operators for good.

    On a CPU it leaves the matrix products as they are, so the bits are compared without vLLM.
    """
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    prompts = random_prompts(40, 7)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(generate_invariantly, llama, prompts).result()
    assert found == (expected_tokens(llama, prompts, 3), "1")


def test_the_daemon_runs_the_kernels_if_asked_until_it_dies(llama, start_daemon):
    daemon = start_daemon()
    extra = {"address": daemon.unix, "kernels": "daemon"}
    transfer = {"kv_connector": "AttndConnector", "kv_role": "kv_consumer"}
    with engine(llama, kv_transfer_config=transfer | {"kv_connector_extra_config": extra}) as llm:
        assert_agrees(llm, llama, random_prompts(40, 7), 4)
        assert int(daemon.device()["launches"]) >= 4 * 2  # for each step and layer
        daemon.kill()
        assert_agrees(llm, llama, random_prompts(40, 7, seed=1), 4)


def test_the_daemons_kernels_leave_the_cache_of_a_profiling_run_to_vllm(start_daemon, monkeypatch):
    """On a GPU, vLLM measures its graphs on a small cache before it makes the connector."""
    monkeypatch.setattr(_backend, "get_current_vllm_config", lambda: None)
    monkeypatch.setattr(_backend, "daemon_kernels", lambda _: DaemonKernels(start_daemon().unix))
    impl = _backend.Impl(HEADS, DIM, SCALE, KV_HEADS, None, None, "auto")
    layer = SimpleNamespace(_k_scale_float=1.0, _v_scale_float=1.0)
    runner = Runner("LBNHC", torch.float32, 8)
    impl.forward(layer, runner.q, None, None, runner.cache, runner.schedule([(2, 20)]), runner.out)
    runner.check()
