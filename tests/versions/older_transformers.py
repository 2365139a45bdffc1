"""A pytest plug-in that runs tests/python/hf on an older transformers.

The tests are written for the newest release. This translates their arguments for an older one, and
skips the tests of what it lacks.
"""

import fnmatch
import functools
import inspect
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import masking_utils
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.utils import ModelOutput

RELEASE = Version(transformers.__version__)

# What a release lacks, a later one that has it, and the names of the tests that need it.
NEEDS = [
    ("prefills chunks only from column 0", "5.23", "test_a_cached_prompt_fed_again_*[?-[14]-*"),
    ("drops Phi-3's prompt at the crossing", "5.20", "test_rope_that_changes_with_*[crossing]"),
    ("may fail on a static chunked mask itself", "5.27", "*own_caches[llama4_text-static*"),
    ("crops to a length", "5.15", "test_cropping_to_a_length_*"),
    ("caches DeepSeek's keys expanded", "5.17", "test_transforming_keys_*[deepseek_v3]"),
    ("has no block_sequence_ids", "5.17", "test_an_overlay_that_changes_*", "*overlay_*[blocks]"),
    ("has no mm_token_type_ids", "5.17", "*_on_several_axes*", "test_m_rope_positions_*"),
    ("has no is_causal", "5.17", "test_attention_that_is_not_causal_*", "test_bidirectional_*"),
    (
        "slices its inputs by cache_position, so feeds no token again",
        "5.4",
        "test_a_cached_prompt_fed_again_*",
        "test_assisted_decoding_from_a_partly_cached_*",
    ),
    ("recomputes positions in each pass", "5.4", "test_generating_after_right_*[no cache]"),
    (
        "gets positions wrong in or after a chunked prefill",
        "5.3",
        "test_chunked_prefill_works_*",
        "test_a_worker_may_die_within_a_pass*",
        "test_rows_that_find_different_amounts_*-3]",
    ),
    (
        "has OPT build a mask of its own",
        "5.2",
        "test_rows_that_find_different_amounts_*[opt-*",
        "test_every_way_of_packing_*[opt-*",
    ),
    ("may fail to crop a window itself", "5.17", "test_assisted_decoding_gives_*-qwen2]"),
    ("gives masks spare columns", "5", "test_a_4d_mask_for_other_keys_*"),
    ("has no default RoPE for Mllama", "5", "test_a_decoder_with_cross_attention_*"),
    ("cannot run RoPE on the meta device", "5.17", "test_meta_and_fake_*"),
]


def create_causal_mask(config, embeds, mask, cache, **options):
    if "cache_position" in inspect.signature(masking_utils.create_causal_mask).parameters:
        options["cache_position"] = torch.arange(embeds.shape[1])
    return masking_utils.create_causal_mask(config, embeds, mask, past_key_values=cache, **options)


def pytest_collection_modifyitems(items):
    for module in {item.module for item in items if hasattr(item.module, "create_causal_mask")}:
        module.create_causal_mask = create_causal_mask
    for lack, release, *patterns in NEEDS:
        skip = pytest.mark.skip(reason=f"transformers {RELEASE} {lack}")
        for item in items if Version(release) > RELEASE else ():
            # The first bracket opens the parameters, and is no character class.
            if any(fnmatch.fnmatchcase(item.name, p.replace("[", "[[]", 1)) for p in patterns):
                item.add_marker(skip)


def translate(owner, name):
    """Has the decorated function rewrite the arguments of a method, in place."""

    def install(rewrite):
        method = getattr(owner, name)

        @functools.wraps(method)
        def translated(*args, **kwargs):
            rewrite(args, kwargs)
            return method(*args, **kwargs)

        setattr(owner, name, translated)
        return rewrite

    return install


@translate(transformers.AutoConfig, "for_model")
def model_type(args, kwargs):
    if args[0] not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {RELEASE} has no {args[0]}")
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(args[0])
    if not any("ALL_ATTENTION_FUNCTIONS" in each.read_text() for each in folder.glob("modeling*")):
        pytest.skip(f"transformers {RELEASE} keeps {args[0]} off the attention interface")


if not hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable"):
    transformers.PreTrainedModel.activation_checkpointing_enable = (
        transformers.PreTrainedModel.gradient_checkpointing_enable
    )


if Version("5.24") > RELEASE:
    ModelOutput.cache = property(lambda output: output.past_key_values)

    @translate(transformers.GenerationMixin, "generate")
    @translate(transformers.PreTrainedModel, "__call__")
    def cache(args, kwargs):
        if "cache" in kwargs:
            kwargs["past_key_values"] = kwargs.pop("cache")


if RELEASE.major < 5:

    @translate(transformers.AutoConfig, "for_model")
    def rope(args, kwargs):
        given = dict(kwargs.pop("rope_parameters", {}))
        given = dict(given.get("full_attention", given))
        if "rope_theta" in given:
            kwargs["rope_theta"] = given.pop("rope_theta")
        if given:
            key = "type" if args[0] == "phi3" else "rope_type"
            kwargs["rope_scaling"] = {key: given.pop("rope_type"), **given}


if Version("5.17") > RELEASE:

    @translate(transformers.GenerationMixin, "generate")
    def prompt_lookup(args, kwargs):
        if kwargs.get("prompt_lookup_num_tokens"):  # fails without an end token
            kwargs.setdefault("eos_token_id", args[0].config.vocab_size)
