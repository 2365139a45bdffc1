"""Training and generation, written as a user of the installed transformers would write them.

`make test-versions` runs this on every pair of torch and transformers that attnd declares.
"""

import os
import uuid

import pytest
import torch
import transformers
from packaging.version import Version

import attnd
import attnd.hf
from tiny_models import (
    IGNORED,
    VOCABULARY,
    assert_close,
    assert_same_generation,
    assert_same_gradients,
    batch,
    build,
    generate,
    generate_shared,
    labelled,
    twins,
)

RELEASE = Version(transformers.__version__)
CACHE = "cache" if Version("5.24") <= RELEASE else "past_key_values"
SKIPS_A_COLUMN = Version("5") <= RELEASE < Version("5.3")  # after a chunked prefill
PROMPT = "x" * 14


@pytest.fixture(autouse=True, scope="module")
def private_daemon():
    """With no daemon named, attnd starts its own, as it does for a new user."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ATTND_ADDRESS", raising=False)
        patch.setenv("ATTND_DEVICE", "cpu")
        yield


def test_the_release_is_the_one_that_was_asked_for():
    if not (asked := os.environ.get("TEST_TRANSFORMERS")):
        pytest.skip("only `make test-versions` sets TEST_TRANSFORMERS")
    assert transformers.__version__ == asked


def trainer_step(model, examples, collator, folder):
    """The loss of one step of Trainer, and the gradients that it gives its optimizer."""
    found = {}

    class KeepGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            found.update({name: each.grad.clone() for name, each in model.named_parameters()})

    settings = transformers.TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=len(examples),
        max_grad_norm=0.0,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model.requires_grad_(), settings, collator, examples, callbacks=[KeepGradients()]
    )
    return {"loss": torch.tensor(trainer.train().training_loss)} | found


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_a_trainer_step_has_the_loss_and_gradients_of_eager_attention(family, packed, tmp_path):
    (model, eager), inputs = twins(family), labelled("xxxxxxxxx", "xxxxxx...", "xx.......")
    inputs["labels"][:, 0] = IGNORED  # as the packing collator has it
    padded = [{name: each[row] for name, each in inputs.items()} for row in range(3)]
    expected = trainer_step(eager, padded, None, tmp_path)
    if packed:
        samples = [{"input_ids": [i for i in row["input_ids"].tolist() if i]} for row in padded]
        actual = trainer_step(model, samples, transformers.DataCollatorWithFlattening(), tmp_path)
    else:
        actual = trainer_step(model, padded, None, tmp_path)
    assert len(actual) == 1 + len(list(model.parameters()))
    assert_same_gradients(actual, expected)


SEARCHES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "chunked prefill": {"prefill_chunk_size": 4},
    "prompt lookup": {"prompt_lookup_num_tokens": 3, "eos_token_id": VOCABULARY},  # 4.57 needs one
    "assistant": {},
}


@pytest.mark.parametrize(
    ("family", "search"), [*(("llama", each) for each in SEARCHES), ("qwen2", "beams")]
)
def test_generation_is_that_of_eager_attention_with_each_cache(family, search):
    if search == "chunked prefill" and SKIPS_A_COLUMN:
        pytest.skip(f"chunked prefill is broken in transformers {RELEASE}")
    (model, eager), options = twins(family), dict(SEARCHES[search])
    padded = search in ("greedy", "sampling", "beams")
    inputs = batch(PROMPT, "....." + PROMPT[5:]) if padded else batch(PROMPT)
    if search == "prompt lookup":  # whatever comes next has been seen, and is looked up
        inputs = batch("x" * 96) | {"input_ids": torch.arange(1, 97)[None]}
    if search == "assistant":
        options["assistant_model"] = build("llama", num_hidden_layers=1)
    expected = generate(eager, inputs, **options)

    assert_same_generation(generate(model, inputs, **options), expected)
    with attnd.hf.Cache(model) as cache:
        assert_same_generation(generate(model, inputs, **{CACHE: cache}, **options), expected)
        assert cache.stats().tokens > 0
    columns, model_id = [], str(uuid.uuid4())
    for _ in range(2):
        actual, fed = generate_shared(model, inputs, model_id=model_id, **options)
        assert_same_generation(actual, expected)
        columns.append(sum(fed))
    assert columns[1] < columns[0]


@pytest.mark.skipif(not SKIPS_A_COLUMN, reason="this transformers prefills in chunks correctly")
def test_a_broken_chunked_prefill_is_refused_with_the_release_that_mends_it():
    with pytest.raises(attnd.InvalidArgument, match=r"upgrade to 5\.3"):
        generate_shared(build("llama"), batch(PROMPT), prefill_chunk_size=4)


def test_an_interrupted_generation_resumes():
    (model, eager), inputs = twins("llama"), batch(PROMPT)
    settings = transformers.GenerationConfig(max_new_tokens=8, do_sample=False)
    call = {**inputs, "model_id": "m", "name": str(uuid.uuid4()), "generation_config": settings}

    def interrupt(ids, scores):
        if ids.shape[1] == len(PROMPT) + 5:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        attnd.hf.generate(model, **call, logits_processor=[interrupt])
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        actual = attnd.hf.generate(model, **call)
    assert actual.tolist() == eager.generate(**inputs, generation_config=settings).tolist()
    assert len(passes) == 3


def test_a_setting_that_the_model_supplies_is_seen_behind_a_generation_config():
    model, settings = build("llama"), transformers.GenerationConfig(max_new_tokens=2)
    model.generation_config.num_beams = 2
    with pytest.raises(attnd.Unsupported, match="num_beams"):
        attnd.hf.generate(
            model, **batch(PROMPT), model_id="m", name="n", generation_config=settings
        )


def test_a_named_generation_takes_no_length_from_the_defaults_of_transformers():
    with pytest.raises(attnd.InvalidArgument, match="max_new_tokens or max_length"):
        attnd.hf.generate(build("llama"), **batch(PROMPT), model_id="m", name="n")


@pytest.mark.parametrize("spelling", ["type", "rope_type"])
def test_rope_that_depends_on_the_length_shares_no_prefix(spelling):
    model = build("llama", rope_scaling={spelling: "dynamic", "factor": 2.0})
    with pytest.warns(UserWarning, match="dynamic RoPE"):
        generate_shared(model, batch(PROMPT), model_id="m")


@pytest.mark.parametrize("argument", [-20, -3, 0, 3, 20])
def test_crop_does_what_it_does_in_the_cache_of_transformers_or_is_refused(argument):
    (model, eager), ids = twins("llama"), batch(PROMPT + "x")["input_ids"]
    ours, theirs = attnd.hf.Cache(model), transformers.DynamicCache()
    model(ids[:, :-1], **{CACHE: ours})
    eager(ids[:, :-1], **{CACHE: theirs})
    if argument > 0 if Version("5.15") <= RELEASE else argument == 0:
        with pytest.raises(attnd.InvalidArgument, match="crop"):
            ours.crop(argument)
    else:
        ours.crop(argument)
        theirs.crop(max(argument, -len(PROMPT)))
    assert ours.get_seq_length() == theirs.get_seq_length()
    rest = ids[:, ours.get_seq_length() :]
    assert_close(model(rest, **{CACHE: ours}).logits, eager(rest, **{CACHE: theirs}).logits)


@pytest.mark.skipif(CACHE == "cache", reason="this transformers knows the keyword")
def test_the_newer_keyword_is_refused_with_the_release_that_it_needs():
    model = build("llama")
    with pytest.raises(attnd.InvalidArgument, match=r"5\.24 or later.*past_key_values"):
        model(**batch("xxx"), cache=attnd.hf.Cache(model))
