"""A pytest plug-in that runs tests/python/hf on an older transformers.

The tests are written for the newest release. This gives an older one the names that they use, and
skips the tests of what it lacks.
"""

import fnmatch
import functools

import pytest
import transformers
from packaging.version import Version
from transformers.utils import ModelOutput

RELEASE = Version(transformers.__version__)

# A pattern of test ids: the first release that can run them, and what the earlier ones lack.
NEEDS = {}


def pytest_collection_modifyitems(items):
    for pattern, (release, lacking) in NEEDS.items():
        if Version(release) > RELEASE:
            skip = pytest.mark.skip(reason=f"transformers {RELEASE} {lacking}")
            for item in items:
                if fnmatch.fnmatchcase(item.name, pattern):
                    item.add_marker(skip)


def with_old_cache_name(method):
    @functools.wraps(method)
    def renamed(*args, **kwargs):
        if "cache" in kwargs:
            kwargs["past_key_values"] = kwargs.pop("cache")
        return method(*args, **kwargs)

    return renamed


def for_model(family, original=transformers.AutoConfig.for_model, **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {RELEASE} has no {family}")
    if RELEASE.major < 5 and "rope_parameters" in settings:
        rope = dict(settings.pop("rope_parameters"))
        settings["rope_theta"] = rope.pop("rope_theta", 10000.0)
        settings["rope_scaling"] = rope
    return original(family, **settings)


transformers.AutoConfig.for_model = for_model
if Version("5.24") > RELEASE:
    for owner, name in (
        (transformers.GenerationMixin, "generate"),
        (transformers.PreTrainedModel, "__call__"),
    ):
        setattr(owner, name, with_old_cache_name(getattr(owner, name)))
    ModelOutput.cache = property(lambda output: output.past_key_values)
