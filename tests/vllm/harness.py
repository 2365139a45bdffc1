"""vLLM on attnd without a GPU, offline and as a server, and transformers to compare with."""

import contextlib
import functools
import gc
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 256  # of the tiny models
START_SECONDS = 600
OPTIONS = {
    "attention_backend": "ATTND",
    "dtype": "float32",
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
    "block_size": 16,
    "kv_cache_memory_bytes": 128 << 20,
    # The wheel has none of vLLM's own kernels for a CPU.
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


@contextlib.contextmanager
def engine(model, **options):
    """An LLM in this process, which can have only one at a time."""
    tokenless = {"skip_tokenizer_init": True} if isinstance(model, Path) else {}
    llm = LLM(str(model), disable_log_stats=False, **OPTIONS | tokenless | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        gc.collect()


def generate(llm, prompts, count, **options):
    """vLLM's outputs for these lists of token ids, with greedy sampling."""
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)
    return llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)


def tokens_of(outputs):
    return [list(each.outputs[0].token_ids) for each in outputs]


def metric(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")


class Server:
    """`vllm serve` on a loopback port, with OpenAI's own client."""

    def __init__(self, model, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.model, self.url = str(model), f"http://127.0.0.1:{port}"
        command = [Path(sys.executable).with_name("vllm"), "serve", self.model]
        command += ["--host=127.0.0.1", f"--port={port}", "--enable-prompt-tokens-details"]
        for name, value in (OPTIONS | options).items():
            text = json.dumps(value) if isinstance(value, dict) else value
            command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
        environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        self.process = subprocess.Popen(command, env=environment, start_new_session=True)
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=START_SECONDS)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="-", http_client=self.http)

    def __enter__(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.ConnectError):
                if self.http.get("/health").is_success:
                    return self
            time.sleep(0.5)
        self.kill()
        raise AssertionError("vllm serve did not start")

    def complete(self, prompt, count, **extra):
        """The greedy tokens after a list of token ids, and how many of those were cached."""
        extra |= {"ignore_eos": True, "return_token_ids": True}
        reply = self.client.completions.create(
            model=self.model, prompt=prompt, max_tokens=count, temperature=0, extra_body=extra
        )
        details = reply.usage.prompt_tokens_details
        return reply.choices[0].token_ids, details.cached_tokens if details else 0

    def kill(self):
        """kill -9, of all its processes."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __exit__(self, *_):
        self.kill()


def tiny_model(folder, family, seed=0, **settings):
    """Saves a model in `folder`, which it returns. Its weights are so large that each key tells."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 1024, "vocab_size": VOCABULARY}
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(family, **sizes | special | settings)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "sinks" in name:
            parameter.data.normal_(std=0.2 if parameter.ndim > 1 else 2)
    model.save_pretrained(folder)
    return folder


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(VOCABULARY), k=length) for length in lengths]


@functools.cache
def reference(model):
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def expected_tokens(model, prompts, count):
    """transformers' greedy tokens, with its eager attention."""

    def continuation(prompt):
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        output = reference(model).generate(ids, attention_mask=torch.ones_like(ids), **options)
        return output[0, len(prompt) :].tolist()

    return [continuation(each) for each in prompts]
