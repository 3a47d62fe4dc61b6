"""Compares Llamas with `transformers`, and checks which configs and tensors are accepted."""

import numpy as np
import pytest
import torch

from lmcast import SourceError
from lmcast.ir.leaves import Constant
from tests.checkpoints import (
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
    write_llama,
)
from tests.graphs import interpreted_logits, lowered

IDS = random_ids(45)
LINEAR = {"rope_type": "linear", "factor": 3.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def assert_matches_transformers(folder):
    found = interpreted_logits(lowered(folder), IDS, chunk=19)
    assert relative_error(found, reference_logits(folder, IDS)) < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 6, "head_dim": None},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.1},
        {"rope_scaling": LINEAR},
        {"rope_scaling": LLAMA3},
        {"dtype": torch.bfloat16, "shard_size": "40KB"},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_the_interpreter_matches_transformers(tmp_path, config):
    assert_matches_transformers(write_llama(tmp_path, **config))


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": {**LLAMA3, "rope_theta": 77.0}},
        {"rope_theta": 77, "rope_scaling": LLAMA3},
        {"rope_theta": 77, "rope_scaling": LLAMA3, "rope_parameters": None},
        {"rope_theta": 77, "rope_scaling": {**LLAMA3, "rope_type": None, "type": "llama3"}},
    ],
)
def test_each_layout_of_the_rope_settings_gives_the_same_model(checkpoint, fields):
    with editing_json(checkpoint / "config.json") as config:
        config["rope_parameters"] = {**LLAMA3, "rope_theta": 77.0}
    expected = reference_logits(checkpoint, IDS)
    with editing_json(checkpoint / "config.json") as config:
        del config["rope_parameters"]
        config |= fields
    assert relative_error(interpreted_logits(lowered(checkpoint), IDS), expected) < 1e-5


def test_a_config_with_no_theta_at_all_is_never_filled_in_silently(checkpoint):
    with editing_json(checkpoint / "config.json") as config:
        del config["rope_parameters"]
    with pytest.warns(UserWarning, match="no rope_theta"):
        assert_matches_transformers(checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_despite_a_byte_order_mark_crlf_nulls_and_either_dtype_key(
    tiny, checkpoint, encoding
):
    path = checkpoint / "config.json"
    with editing_json(path) as config:
        config["torch_dtype"] = config.pop("dtype")
        config |= dict.fromkeys(
            ["rope_scaling", "hidden_act", "tie_word_embeddings", "sliding_window"]
        )
    path.write_bytes(path.read_text().replace(", ", ",\r\n").encode(encoding))
    found = interpreted_logits(lowered(checkpoint), IDS)
    assert np.array_equal(found, interpreted_logits(lowered(tiny), IDS))


@pytest.mark.parametrize("head", ["absent", "equal", "different", "alone"])
def test_a_tied_model_loads_as_in_transformers(checkpoint, head):
    with editing_json(checkpoint / "config.json") as config:
        config["tie_word_embeddings"] = True
    with editing_tensors(checkpoint) as tensors:
        if head == "equal":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
        elif head != "different":
            del tensors["lm_head.weight" if head == "absent" else "model.embed_tokens.weight"]
    assert_matches_transformers(checkpoint)
    constants = [t for t in lowered(checkpoint).tensors if isinstance(t.op, Constant)]
    assert sum(t.shape == (301, 72) for t in constants) == (2 if head == "different" else 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"model_type": None}, "model_type is missing"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 9}}, "RoPE type 'spiral'"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 9}}, "needs factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal is False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config.*single layers"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "num_hidden_layers = 3.* 2 layers"),
        ({"num_hidden_layers": 1}, "num_hidden_layers = 1.* 2 layers"),
        ({"num_key_value_heads": 4}, "not a multiple"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"vocab_size": None}, r"the config calls for \[32000, 72\]"),
        ({"intermediate_size": 108}, r"gate_proj.weight has the shape \[107, 72\]"),
        ({"mlp_bias": False}, "does not use: model.layers.0.mlp.down_proj.bias and 5 more"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(checkpoint, change, cause):
    with editing_json(checkpoint / "config.json") as config:
        config |= change
    with pytest.raises(SourceError, match=cause):
        lowered(checkpoint)


def test_an_untied_model_without_a_head_is_refused(checkpoint):
    with editing_tensors(checkpoint) as tensors:
        del tensors["lm_head.weight"]
    with pytest.raises(SourceError, match=r"no tensor lm_head\.weight"):
        lowered(checkpoint)


def test_saved_rope_frequencies_are_ignored(checkpoint):
    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(10, np.float32)
    assert_matches_transformers(checkpoint)


@pytest.mark.parametrize("hidden", [{"rope_theta": 500.0}, {"partial_rotary_factor": 0.5}], ids=str)
def test_scaling_that_hides_a_newer_configs_settings_is_refused(checkpoint, hidden):
    with editing_json(checkpoint / "config.json") as config:
        config |= {"rope_parameters": hidden, "rope_scaling": LINEAR}
    with pytest.raises(SourceError, match=f"hides the {next(iter(hidden))}.*move the scaling into"):
        lowered(checkpoint)


@pytest.mark.filterwarnings("error::UserWarning:lmcast")
@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"rope_theta": 500.0} | LINEAR},
        {"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": LINEAR},
        {"rope_parameters": {"rope_theta": 77.0}, "rope_scaling": LINEAR, "rope_theta": 77.0},
    ],
)
def test_scaling_that_hides_nothing_is_applied(checkpoint, change):
    with editing_json(checkpoint / "config.json") as config:
        config |= change
    assert_matches_transformers(checkpoint)


def test_an_unknown_rope_setting_changes_nothing_in_transformers_either(checkpoint):
    with editing_json(checkpoint / "config.json") as config:
        config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.5}
    with pytest.warns(UserWarning, match="attn_factor is ignored"):
        assert_matches_transformers(checkpoint)
