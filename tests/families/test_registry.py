"""What must hold for every family in the registry."""

import pkgutil
from importlib import import_module

import pytest

import lmcast.families
from lmcast.families import registry
from tests.families import CASES
from tests.pooling import CASES as POOLERS
from tests.vision import ALL_VISION


def exported(name):
    """Return the `TEXT` or the `VISION` of each module in the package that has one."""
    names = (module.name for module in pkgutil.iter_modules(lmcast.families.__path__))
    modules = (import_module(f"lmcast.families.{module}") for module in names)
    return [getattr(module, name) for module in modules if hasattr(module, name)]


@pytest.mark.parametrize(
    ("name", "table"), [("TEXT", registry.TEXT_MODELS), ("VISION", registry.VISION_MODELS)]
)
def test_every_model_is_registered_and_no_other_has_its_model_types(name, table):
    for model in exported(name):
        for model_type in model.model_types:
            assert table.get(model_type) is model, model_type


def test_families_that_share_a_gguf_architecture_share_its_mapping():
    for mapping in filter(None, (model.gguf for model in exported("TEXT"))):
        assert registry.GGUF_READERS.text[mapping.architecture] is mapping
        assert (mapping.model_type or mapping.architecture) in registry.TEXT_MODELS


def test_every_model_has_a_case_that_is_compared_with_transformers():
    tested = {case[0] for case in (*CASES.values(), *ALL_VISION.values(), *POOLERS.values())}
    for model in (model for model in exported("VISION") if model.tower):
        assert tested & set(model.model_types), model.model_types
        tested |= set(model.text_model.model_types)
    for model in exported("TEXT"):
        assert tested & set(model.model_types), model.model_types
