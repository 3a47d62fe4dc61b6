"""Checkpoints that leave out or rename what `transformers` lets them."""

import shutil

import numpy as np
import pytest
import transformers

import lmcast
from lmcast import UsageError
from lmcast.families import read_config
from lmcast.families.opening import open_source
from lmcast.families.registry import TEXT_MODELS, VISION_MODELS
from lmcast.nn.config import Sizes
from tests.checkpoints import (
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
)
from tests.graphs import constants_of, interpreted_logits, lowered

IDS = random_ids(40)


@pytest.mark.parametrize("model_type", TEXT_MODELS)
@pytest.mark.filterwarnings("ignore:config.json has no rope_theta")
def test_a_config_that_states_nothing_has_the_defaults_of_transformers(model_type):
    theirs = transformers.AutoConfig.for_model(model_type).to_dict()
    layers = {"layer_types": ["full_attention"] * 32} if model_type == "lfm2_moe" else {}
    kind = TEXT_MODELS[model_type].config
    bare, full = (kind.model_validate(f | layers) for f in ({"model_type": model_type}, theirs))
    for name in (*Sizes._fields, "rms_norm_eps", "routing", "max_position_embeddings"):
        assert getattr(bare, name) == getattr(full, name), name
    for layer in range(full.num_hidden_layers):
        assert (bare.heads(layer), bare.window(layer)) == (full.heads(layer), full.window(layer))
        ours, expected = (c.rope(layer).rotation(c.heads(layer)[2]) for c in (bare, full))
        assert np.array_equal(ours.frequencies, expected.frequencies)
        assert ours.scale == expected.scale


@pytest.mark.parametrize(
    "model_type", [t for t, model in VISION_MODELS.items() if model.tower and "-" not in t]
)
def test_a_vision_config_that_states_nothing_has_them_too(model_type):
    theirs = transformers.AutoConfig.for_model(model_type, vision_config={}).to_dict()
    kind = VISION_MODELS[model_type].tower.config
    assert kind.model_validate({"vision_config": {}}) == kind.model_validate(theirs)


def test_a_text_config_may_leave_out_its_heads(family, tmp_path):
    source = shutil.copytree(family("idefics3"), tmp_path / "m")
    with editing_json(source / "config.json") as config:
        del config["text_config"]["num_attention_heads"]
    assert read_config(open_source(source)).num_attention_heads == 32


@pytest.mark.parametrize("case", ["gemma3", "lfm2", "idefics3", "qwen3-vl"])
def test_a_model_that_was_saved_without_its_head_is_the_same(family, tmp_path, case):
    source = shutil.copytree(family(case), tmp_path / "m")
    base = transformers.AutoModel.from_pretrained(source).state_dict()
    with editing_tensors(source) as tensors:
        head = {name: tensor for name, tensor in tensors.items() if "lm_head" in name}
        tensors.clear()
        tensors |= head | {name: tensor.numpy() for name, tensor in base.items()}
    assert not any(name.startswith("model.") for name in base)
    found, expected = constants_of(source), constants_of(family(case))
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_a_value_head_from_training_is_left_out(checkpoint, tiny):
    with editing_tensors(checkpoint) as tensors:
        tensors["v_head.summary.weight"] = np.ones((1, 72), np.float32)
    assert constants_of(checkpoint).keys() == constants_of(tiny).keys()


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_dynamic_rope_is_the_default_within_the_trained_length_and_refused_past_it(checkpoint, key):
    with editing_json(checkpoint / "config.json") as config:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
        config["rope_scaling"] = {key: "dynamic", "factor": 4.0}
    assert_is_right_only_within_640_tokens(checkpoint)


@pytest.mark.parametrize("layers", ["full_attention", "sliding_attention"])
def test_so_is_dynamic_rope_in_one_type_of_layer(family, tmp_path, layers):
    source = shutil.copytree(family("gemma3"), tmp_path / "m")
    with editing_json(source / "config.json") as config:
        config["rope_parameters"][layers] |= {"rope_type": "dynamic", "factor": 4.0}
    assert_is_right_only_within_640_tokens(source)


def assert_is_right_only_within_640_tokens(source):
    found = interpreted_logits(lowered(source), IDS)
    assert relative_error(found, reference_logits(source, IDS)) < 1e-4
    with pytest.raises(UsageError, match=r"dynamic RoPE .* --context of at most 640"):
        lmcast.load(source, context=641)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("\n{% for m in messages %}", "its line 2 cannot be parsed"),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ messages.missing.deeper }}", "has no attribute"),
    ],
)
def test_a_template_that_cannot_work_is_named_at_compile_time(
    checkpoint, tmp_path, template, cause
):
    with editing_json(checkpoint / "tokenizer_config.json") as config:
        config["chat_template"] = template
    with pytest.warns(match=f"may not be able to chat, because the chat template .*{cause}"):
        lmcast.compile(checkpoint, tmp_path / "bundle", quant="int4")
