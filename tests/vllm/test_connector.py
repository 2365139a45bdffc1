"""AttndConnector in vLLM itself. Most engines have no prefix cache, so each hit is the daemon's."""

import contextlib
import logging
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    CLIPImageProcessor,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
    ManagerConfig,
    MLAAttentionSpec,
)

import attnd
from attnd.vllm._connector import AttndConnector, _Rank
from daemons import eventually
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

(PROMPT,) = random_prompts(150)
HIT = 144  # its whole blocks
NEW = 6


def connector(address, **extra):
    options = {"kv_connector": "AttndConnector", "kv_role": "kv_both"}
    return {
        "kv_transfer_config": options | {"kv_connector_extra_config": extra | {"address": address}}
    }


def sharing(model, daemon, timeout=30, **options):
    options = {"enable_prefix_caching": False} | options
    return engine(model, **connector(daemon.unix, timeout=timeout) | options)


def ask(llm, prompt=PROMPT, count=NEW, lora=None, **fields):
    """The new tokens and the count of cached ones, once the saves have ended."""
    sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    fields |= {"prompt_token_ids": prompt} if prompt else {}
    output = llm.generate(fields, sampling, lora_request=lora, use_tqdm=False)[-1]
    if _Rank.current:  # or else the ranks are other processes
        _Rank.current.transfers.flush()
    return list(output.outputs[0].token_ids), output.num_cached_tokens


def right(model, prompt=PROMPT, count=NEW):
    return expected_tokens(model, [prompt], count)[0]


def saved_tokens(daemon):
    """Of all ranks together."""
    return sum(16 * int(each["pages_evictable"]) for each in daemon.status()["caches"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), "llama", num_key_value_heads=2)


@pytest.fixture(scope="module")
def other_llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), "llama", seed=1, num_key_value_heads=2)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def overlaps_steps(request, monkeypatch):
    """Asynchronous scheduling is a GPU's default, and vLLM's CPU platform turns it off."""
    adjust = CpuPlatform.check_and_update_config

    def adjust_and_choose(config):
        adjust(config)
        config.scheduler_config.async_scheduling = request.param

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(adjust_and_choose))
    return request.param


@pytest.fixture
def warnings(caplog):
    """The connector's warnings so far."""
    log = logging.getLogger("vllm.attnd")
    log.addHandler(caplog.handler)
    yield lambda: [
        each.getMessage()
        for each in dict.fromkeys(caplog.records)
        if each.name == log.name and each.levelno >= logging.WARNING
    ]
    log.removeHandler(caplog.handler)


# ---- Sharing ----


def test_a_second_instance_and_a_killed_first_one_skip_the_prefill(daemon, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", daemon.unix)
    flag = {"kv_transfer_config": {"kv_connector": "AttndConnector", "kv_role": "kv_both"}}
    (prompt,) = random_prompts(300)
    answer = right(SMOLLM2, prompt, 8)
    with Server(SMOLLM2, **flag) as first:
        assert first.complete(prompt, 8) == (answer, 0)
        eventually(lambda: saved_tokens(daemon) == 304)  # the answer has completed a block
        with engine(SMOLLM2, **flag) as second:
            assert ask(second, prompt, 8) == (answer, 288)
    with Server(SMOLLM2, **flag) as restarted:  # leaving the block was a kill -9
        assert restarted.complete(prompt, 8) == (answer, 288)


def test_a_conversation_finds_its_answers_and_a_copy_of_the_model_shares(llama, daemon, tmp_path):
    with sharing(llama, daemon) as llm:
        answer, _ = ask(llm, count=40)
    turn = [*PROMPT, *answer, 1, 2, 3]
    by_path = connector(daemon.unix)
    by_path["kv_transfer_config"]["kv_connector_module_path"] = "attnd.vllm"
    with engine(shutil.copytree(llama, tmp_path / "copy"), **by_path) as llm:
        assert ask(llm, PROMPT[:70]) == (right(llama, PROMPT[:70]), 64)
        assert ask(llm, turn) == (right(llama, turn), 176)  # 64 of them are in vLLM's own cache
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (scored,) = llm.generate({"prompt_token_ids": PROMPT}, sampling)
        assert len(scored.prompt_logprobs) == len(PROMPT)


def test_preempted_requests_and_reused_blocks_keep_their_tokens(llama, daemon, overlaps_steps):
    prompts = [PROMPT[:50] + each for each in random_prompts(*range(10, 90, 10), seed=1)]
    expected = expected_tokens(llama, prompts, 40)
    with sharing(llama, daemon, max_model_len=256, num_gpu_blocks_override=24) as llm:
        assert (llm.llm_engine.engine_core.engine_core.batch_queue is not None) == overlaps_steps
        assert tokens_of(generate(llm, prompts, 40)) == expected
        assert metric(llm, "num_preemptions") > 0
        _Rank.current.transfers.flush()
        again = generate(llm, prompts, 40)
    assert tokens_of(again) == expected
    assert [each.num_cached_tokens for each in again] == [(len(p) - 1) // 16 * 16 for p in prompts]


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mistral", {}), ("gemma2", {"head_dim": 16, "query_pre_attn_scalar": 16})],
    ids=["all layers", "every other layer"],
)
def test_a_windowed_model_shares(family, settings, daemon, tmp_path, overlaps_steps):
    model = tiny_model(tmp_path, family, num_key_value_heads=2, sliding_window=24, **settings)
    with sharing(model, daemon, dtype="float32", max_num_batched_tokens=40) as llm:
        answer, _ = ask(llm, count=60)
        assert ask(llm) == (right(model), HIT)
        assert ask(llm, PROMPT[:70]) == (right(model, PROMPT[:70]), 64)
        assert ask(llm, PROMPT + answer) == (right(model, PROMPT + answer), 208)


def test_speculative_decoding_saves_only_accepted_tokens(llama, daemon, overlaps_steps):
    prompt = PROMPT[:10] * 8
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with sharing(llama, daemon, speculative_config=speculation | {"prompt_lookup_min": 1}) as llm:
        answer, _ = ask(llm, prompt, 50)
        assert metric(llm, "spec_decode_num_draft_tokens") > 0
        assert ask(llm, prompt + answer) == (right(llama, prompt + answer), 128)


# ---- A daemon that fails ----


def test_an_absent_daemon_costs_one_warning_and_is_used_once_it_is_there(
    llama, start_daemon, tmp_path, warnings
):
    with engine(
        llama, enable_prefix_caching=False, **connector(f"unix:{tmp_path}/attnd.sock")
    ) as llm:
        assert ask(llm) == ask(llm) == (right(llama), 0)
        assert llm.reset_prefix_cache(reset_connector=True)
        assert len(warnings()) == 1
        for _ in range(2):  # the second time it has restarted, unnoticed
            daemon = start_daemon(folder=tmp_path)
            eventually(lambda: ask(llm) == (right(llama), HIT))
            daemon.kill()
        assert len(warnings()) == 1


def test_a_full_daemon_costs_one_warning(llama, start_daemon, warnings):
    daemon = start_daemon("--kv-memory", "1MiB")
    with attnd.connect(daemon.unix) as client, sharing(llama, daemon) as llm:
        cache = client.cache("hog", layers=1, kv_heads=1, head_dim=64, dtype=torch.float32)
        hog = cache.sequence()
        hog.reserve(16 * cache.stats().pages_free)
        assert ask(llm) == ask(llm) == (right(llama), 0)
        (warning,) = warnings()
        assert "full" in warning
        hog.close()
        eventually(lambda: ask(llm) == (right(llama), HIT))


@pytest.mark.parametrize("failure", ["killed", "frozen"])
def test_a_daemon_that_fails_at_any_step_changes_no_token(failure, llama, start_daemon, tmp_path):
    prompt = PROMPT + random_prompts(100, seed=1)[0]
    sampling = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    daemon = start_daemon(folder=tmp_path)
    with sharing(llama, daemon, timeout=0.5, max_num_batched_tokens=64) as llm:
        transfers, failed_loads = _Rank.current.transfers, []
        load = transfers.load

        def fail():
            daemon.kill() if failure == "killed" else outage.enter_context(daemon.frozen())

        def fail_and_load(loads):
            if loads:
                fail()
                failed_loads.extend(loads)
            load(loads)

        for moment in (0, "between the lookup and the load", 2, 4, 10):
            eventually(lambda: ask(llm) == (right(llama), HIT))
            transfers.load = load if isinstance(moment, int) else fail_and_load
            llm.llm_engine.add_request(str(moment), {"prompt_token_ids": prompt}, sampling)
            with contextlib.ExitStack() as outage:
                outputs, step = [], 0
                while llm.llm_engine.has_unfinished_requests():
                    if step == moment:
                        fail()
                    outputs += llm.llm_engine.step()
                    step += 1
            assert tokens_of(outputs)[-1] == right(llama, prompt, 20)
            transfers.load = load
            if failure == "killed":
                assert daemon.killed
                daemon = start_daemon(folder=tmp_path)
        assert len(failed_loads) == 1


# ---- No stale key ----


def test_other_weights_at_the_same_path_and_other_settings_miss(
    llama, other_llama, daemon, tmp_path
):
    path = shutil.copytree(llama, tmp_path / "model")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    for options in ({}, {"hf_overrides": rope}, {"dtype": "bfloat16"}, {"dtype": "float16"}):
        with sharing(path, daemon, **options) as llm:
            tokens, cached = ask(llm)
            assert (cached, ask(llm)) == (0, (tokens, HIT))
    shutil.copytree(other_llama, path, dirs_exist_ok=True)
    with sharing(path, daemon) as llm:
        assert ask(llm) == (right(other_llama), 0)


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_stores_its_own_part(layout, llama, daemon):
    with sharing(llama, daemon) as llm:
        ask(llm)
    with sharing(llama, daemon, **{layout: 2}) as llm:
        assert ask(llm) == (right(llama), 0)
        eventually(lambda: saved_tokens(daemon) == 3 * HIT)
        assert ask(llm) == (right(llama), HIT)


def test_a_draft_models_keys_travel_too_and_apart(llama, daemon):
    with sharing(llama, daemon) as llm:
        ask(llm)
    drafts = {"method": "draft_model", "model": str(llama), "num_speculative_tokens": 3}
    for cached in (0, HIT):
        with sharing(llama, daemon, speculative_config=drafts) as llm:
            assert ask(llm) == (right(llama), cached)
            proposed = metric(llm, "spec_decode_num_draft_tokens")
            assert metric(llm, "spec_decode_num_accepted_tokens") == proposed > 0


def tiny_llava(folder):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, extra_special_tokens={"image_token": "<i>"})
    images = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    LlavaProcessor(images, tokenizer, patch_size=8, **options).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.2}
    config = LlavaConfig(
        vision_config=sizes | {"image_size": 32, "patch_size": 8, "hidden_act": "relu"},
        text_config=sizes | {"vocab_size": len(tokenizer), "architectures": ["LlamaForCausalLM"]},
        image_token_id=tokenizer.image_token_id,
    )
    LlavaForConditionalGeneration(config).save_pretrained(folder)
    weights = load_file(file := folder / "model.safetensors")
    older = {k.replace("tower.", "tower.vision_model."): v.clone() for k, v in weights.items()}
    save_file(older, file)  # vLLM knows only these names
    return str(folder), tokenizer.image_token_id


def test_an_image_is_known_by_its_pixels_whatever_a_client_calls_it(daemon, tmp_path):
    model, image_token = tiny_llava(tmp_path)
    prompt = [*PROMPT[:40], image_token, *PROMPT[40:80]]  # an image is 16 tokens

    def show(llm, colour):
        image = {"image": Image.new("RGB", (32, 32), colour)}
        return ask(llm, prompt, multi_modal_data=image, multi_modal_uuids={"image": "photo"})

    with sharing(model, daemon, enable_prefix_caching=True) as llm:
        red, _ = show(llm, "red")
    with sharing(model, daemon, enable_prefix_caching=True) as llm:
        assert show(llm, "blue")[1] == 32
    with sharing(model, daemon, enable_prefix_caching=True) as llm:
        assert show(llm, "red") == (red, 80)


def test_salts_and_embeddings_keep_prefixes_apart(llama, daemon):
    table = reference(llama).get_input_embeddings().weight.detach()
    other = PROMPT[:40] + random_prompts(110, seed=1)[0]
    with sharing(llama, daemon, enable_prompt_embeds=True) as llm:
        for salt in ({}, {"cache_salt": "a"}, {"cache_salt": "b%s\N{SNOWMAN}"}):
            assert [ask(llm, **salt)[1] for _ in range(2)] == [0, HIT]
        assert ask(llm, None, prompt_embeds=table[PROMPT]) == (right(llama), 0)
        assert ask(llm, None, prompt_embeds=table[PROMPT]) == (right(llama), HIT)
        assert ask(llm, None, prompt_embeds=table[other]) == (right(llama, other), 32)


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    name = "base_model.model.model.layers.0.self_attn.k_proj"
    weights = {f"{name}.lora_A.weight": (8, 64), f"{name}.lora_B.weight": (32, 8)}
    weights = {key: torch.randn(shape) for key, shape in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = '{"r": 8, "lora_alpha": 8, "target_modules": ["k_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    return str(folder)


def test_an_adapter_is_known_by_its_contents(llama, daemon, tmp_path):
    options = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
    first = LoRARequest("a", 1, save_adapter(tmp_path / "a", seed=0))
    twin = LoRARequest("b", 2, save_adapter(tmp_path / "b", seed=0))
    with sharing(llama, daemon, **options) as llm:
        plain, _ = ask(llm)
        adapted, cached = ask(llm, lora=first)
        assert (cached, adapted != plain) == (0, True)
        assert ask(llm, lora=twin) == (adapted, HIT)  # which evicts the first
        save_adapter(tmp_path / "a", seed=1)
        changed, cached = ask(llm, lora=first)
        assert (cached, changed != adapted) == (0, True)
    with sharing(llama, daemon, **options) as llm:
        assert ask(llm, lora=twin) == (adapted, HIT)
        assert ask(llm, lora=first) == (changed, HIT)


def test_an_update_of_the_weights_takes_effect(llama, other_llama, daemon):
    """While a request runs, so that only the call to the workers can tell."""
    with sharing(llama, daemon) as llm:
        ask(llm)
        running = {"prompt_token_ids": PROMPT[:20]}, SamplingParams(max_tokens=30, ignore_eos=True)
        llm.enqueue(*running)
        while not llm.llm_engine.step():
            pass
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other_llama)})
        assert ask(llm) == (right(other_llama), 0)
        assert ask(llm) == (right(other_llama), HIT)

        # A program that has the model in its own process needs no call.
        _Rank.current.worker.get_model().load_weights(reference(llama).named_parameters())
        assert ask(llm)[0] == right(llama)
        assert ask(llm) == (right(llama), HIT)


def test_keys_that_vllm_kept_through_an_update_are_not_saved(llama, other_llama, daemon):
    with sharing(llama, daemon, enable_prefix_caching=True) as llm:
        ask(llm, PROMPT[:100])
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other_llama)})
        assert ask(llm)[1] == 96  # stale, in vLLM's own cache
    with sharing(other_llama, daemon) as llm:
        assert ask(llm) == (right(other_llama), 0)


def test_a_reset_and_a_sleep_empty_the_daemon_at_once(llama, daemon):
    with sharing(llama, daemon, enable_prefix_caching=True) as llm:
        for reset in (
            llm.reset_prefix_cache,
            lambda: llm.reset_prefix_cache(reset_connector=True),
            lambda: (llm.sleep(), llm.wake_up()),
        ):
            assert ask(llm) == (right(llama), 0)
            assert ask(llm, cache_salt="a") == (right(llama), 0)
            eventually(lambda: saved_tokens(daemon) == 2 * HIT)
            assert reset()
            assert saved_tokens(daemon) == 0


# ---- Refusals ----


def test_a_missing_address_and_an_unknown_option_are_refused(llama):
    for options, message in ((connector(None), "ATTND_ADDRESS"), (connector("unix:a", x=1), "'x'")):
        with pytest.raises(attnd.InvalidArgument, match=message), engine(llama, **options):
            pass


@pytest.mark.parametrize(
    "spec",
    [
        MLAAttentionSpec(block_size=16, num_kv_heads=1, head_size=576, dtype=torch.bfloat16),
        MambaSpec(block_size=16, shapes=((4, 4),), dtypes=(torch.float32,)),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_other_kinds_of_cache_are_refused_by_name(spec, llama):
    """Such models cannot start without a GPU, so this makes the connector itself."""
    transfer = KVTransferConfig(**connector("unix:a")["kv_transfer_config"])
    arguments = EngineArgs(str(llama), skip_tokenizer_init=True, kv_transfer_config=transfer)
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    cache = KVCacheConfig(8, [], [KVCacheGroup({"layer": spec}, manager, 16)])
    with pytest.raises(attnd.Unsupported, match=f"{type(spec).__name__}, which the layer 'layer'"):
        AttndConnector(arguments.create_engine_config(), KVConnectorRole.WORKER, cache)
