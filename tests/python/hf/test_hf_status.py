"""`attnd status` names a transformers cache by its model."""

import pytest

import attnd.hf
from daemons import run_attnd
from tiny_models import build


@pytest.mark.parametrize(
    ("checkpoint", "shown"),
    [
        ("", "llama"),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M"),
        ("/runs/a\nb\udcff", "/runs/a?b?"),
        ("/" + "é" * 100 + "/step-500", "é" * 59 + "/step-500"),
    ],
    ids=["none", "hub", "unprintable", "long"],
)
def test_a_checkpoint_labels_the_cache_that_its_shape_shares(client, checkpoint, shown):
    first, second = build("llama"), build("llama")
    first.config.name_or_path, second.config.name_or_path = "elsewhere", checkpoint
    with attnd.hf.Cache(first, client=client), attnd.hf.Cache(second, client=client):
        (cache,) = client.status()["caches"]
        assert cache["model"] == shown
        assert f" ({shown})  " in run_attnd("status", "--address", client.address).stdout
