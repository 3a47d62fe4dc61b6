"""A GGUF's metadata gives the config of the model that it came from, or is refused."""

import math

import numpy as np
import pytest

from lmcast import SourceError
from lmcast.families import read_config
from lmcast.families.opening import open_source
from tests.converted import MERGES, piece_keys, piece_tokenizer, write_header

OLLAMAS_GEMMA3 = {
    "rope.freq_base": None,
    "rope.global.freq_base": 900.0,
    "rope.local.freq_base": 50.0,
    "attention.layer_norm_rms_epsilon": None,
    "attention.sliding_window": 512,
}
GEMMA4 = {
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True, False],
    "attention.key_length_swa": 16,
}
PROPORTIONAL = {"rope_freqs.weight": np.array([1, 1] + [1e30] * 6, np.float32)}
HELLO = [{"role": "user", "content": "ab"}]
CROSS = {"attention.cross_attention_layers": [1]}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@pytest.fixture
def config_of(tmp_path):
    def config_of(architecture, keys=(), more=(), tensors=()):
        path = write_header(tmp_path / "m.gguf", architecture, keys, more, tensors)
        return read_config(open_source(path))

    return config_of


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({}, 1),
        ({"rope.freq_base": 900.0, "rope.global.freq_base": None}, 1),
        ({"context_length": 131_072}, 8),
        ({"block_count": 34, "context_length": 8192}, 8),
        ({"block_count": 48, "rope.scaling.factor": 1.0}, 8),
    ],
)
def test_ollamas_gemma_3_gets_its_ropes_from_other_keys(config_of, keys, factor):
    config = config_of("gemma3", OLLAMAS_GEMMA3 | keys)
    full, sliding = config.rope_parameters, config.sliding_rope_parameters
    assert (full.rope_theta, full.factor, sliding.rope_theta, sliding.factor) == (
        900,
        factor,
        50,
        1,
    )
    assert config.rms_norm_eps == 1e-6


@pytest.mark.parametrize(
    ("keys", "cap"),
    [
        (OLLAMAS_GEMMA3 | {"block_count": 26}, None),
        (OLLAMAS_GEMMA3 | {"block_count": 18}, None),
        (OLLAMAS_GEMMA3 | {"block_count": 32}, 30),
        (OLLAMAS_GEMMA3 | {"block_count": 26, "attention.sliding_window": 32768}, 30),
        ({"block_count": 26, "attention.sliding_window": 512}, 30),
    ],
)
def test_only_the_soft_cap_that_ollama_made_up_is_dropped(config_of, keys, cap):
    config = config_of("gemma3", keys | {"final_logit_softcapping": 30.0})
    assert config.final_logit_softcapping == cap


def test_ollamas_gemma_3_has_its_own_keys_for_yarn(config_of):
    config = config_of("gemma3", OLLAMAS_GEMMA3 | YARN | {"rope.scaling.beta_fast": 64.0})
    assert (config.rope_parameters.rope_type, config.rope_parameters.beta_fast) == ("yarn", 64)


def test_ollamas_gemma_4_has_the_original_ids_and_leaves_its_towers_out(tmp_path):
    original = piece_tokenizer(special=("<turn>", "<|tool_call>"))
    scores = list(map(float, range(original.get_vocab_size())))
    merges = [" ".join(pair) for pair in MERGES]
    keys = piece_keys(original, pre="gemma4", scores=scores, merges=merges, add_bos_token=False)
    keys["tokenizer.ggml.token_type"][4] = 4
    towers = dict.fromkeys(("a.conv1d.0.weight", "v.std_bias", "mm.a.fc.bias"), (4,))
    path = write_header(tmp_path / "blob", "gemma4", GEMMA4, keys, PROPORTIONAL | towers)
    with pytest.warns(match="only the text model"):
        source = open_source(path)
    assert list(source.tensors) == ["model.embed_tokens.weight"]
    text = "abc<turn>abc ab<|tool_call>"
    assert source.tokenizer.encode(text) == [1, *original.encode(text).ids]
    assert source.tokenizer.decode([4]) == ""


def test_ollamas_lfm2_takes_the_width_of_its_mlp_from_a_tensor(config_of):
    keys = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 1]}
    config = config_of("lfm2", keys, tensors={"blk.0.ffn_gate.weight": (48, 32)})
    assert config.mlp_width == 48


def test_ollamas_llama_rotates_the_whole_of_a_head_with_its_own_size(config_of):
    keys = {"attention.head_dim": 8, "attention.key_length": 8, "rope.dimension_count": 16}
    assert len(config_of("llama", keys).rope_parameters.rotation(8).frequencies) == 4


@pytest.mark.parametrize("unset", [None, 0.0])
def test_a_factor_that_a_granite_does_not_set_is_llama_cpps(config_of, unset):
    keys = dict.fromkeys(("embedding_scale", "attention.scale", "residual_scale"), unset)
    config = config_of("granite", keys | {"logit_scale": 8.0})
    assert (config.embedding_multiplier, config.residual_multiplier) == (1, 1)
    assert (config.attention_multiplier, config.logits_scaling) == (16**-0.5, 8)


@pytest.mark.parametrize(("pattern", "without"), [(None, [3, 7]), ([False] + [True] * 8, [0])])
def test_a_smollm3_lacks_rope_in_every_fourth_layer_or_by_its_pattern(config_of, pattern, without):
    config = config_of("smollm3", {"block_count": 9, "attention.rope_pattern": pattern})
    assert [layer for layer in range(9) if not config.has_rope(layer)] == without


def test_an_early_phi_3_gets_its_window(config_of):
    keys = {"block_count": 32, "context_length": 4096}
    assert config_of("phi3", keys).window(0) == 2047
    assert config_of("phi3", keys | {"attention.sliding_window": 0}).window(0) is None


@pytest.mark.parametrize(
    ("keys", "gain"),
    [
        ({}, 1),
        ({"rope.scaling.yarn_attn_factor": 0.88}, 1),
        ({"rope.scaling.attn_factor": 0.5}, 0.5),
    ],
)
def test_yarns_gain_is_llama_cpps(config_of, keys, gain):
    rotation = config_of("qwen3", YARN | keys).rope_parameters.rotation(16)
    assert rotation.scale == pytest.approx(gain * (1 + 0.1 * math.log(4)))


@pytest.mark.filterwarnings("error")
def test_a_missing_rope_base_is_taken_only_where_it_is_known(config_of):
    keys = {"rope.freq_base": None}
    assert config_of("llama", keys).rope_parameters.rope_theta == 10_000
    assert config_of("gemma3", keys).rope_parameters.rope_theta == 1_000_000
    llama3 = piece_keys(piece_tokenizer(special=["<|begin_of_text|>"]))
    for architecture, more in (("qwen2", {}), ("llama", llama3)):
        with pytest.raises(SourceError, match=r"rope\.freq_base is missing"):
            config_of(architecture, keys, more)


@pytest.mark.parametrize(
    ("architecture", "keys", "more", "cause"),
    [
        ("llama", {}, {"prism.hadamard.version": 1}, "Hadamard"),
        ("llama", {"attention.scale": 0.5}, {}, "attention.scale is 0.5"),
        ("llama", {"logit_scale": 8.0}, {}, "logit_scale is 8"),
        ("llama", {"nextn_predict_layers": 1}, {}, "nextn_predict_layers"),
        ("mllama", CROSS | {"attention.sliding_window": 8}, {}, "sliding_window is 8"),
        ("smollm3", {"attention.sliding_window": 8}, {}, "sliding_window is 8"),
        ("smollm3", {"attention.scale": 0.5}, {}, "attention.scale is 0.5"),
        ("smollm3", {"attention.rope_pattern": [True]}, {}, "lists 1 layers of 2"),
        ("granite", {}, {}, "logit_scale is missing"),
        ("granite", {"logit_scale": 8.0, "rope.scaling.finetuned": False}, {}, "without RoPE"),
        ("llama", YARN, {}, "YaRN on top of"),
        ("gemma4", GEMMA4 | {"rope.scaling.factor": 2.0}, {}, "proportional"),
        ("gemma4", GEMMA4 | {"rope.scaling.attn_factor": 2.0}, {}, "proportional"),
        ("gemma4", GEMMA4 | {"rope.dimension_count": 8}, {}, "proportional"),
        ("gemma4", GEMMA4 | {"rope.dimension_count_swa": 8}, {}, "a part of each head"),
        ("gemma4", GEMMA4 | {"attention.sliding_window_pattern": [False, True]}, {}, "last layer"),
    ],
)
def test_a_key_that_would_change_the_result_is_never_ignored(
    config_of, architecture, keys, more, cause
):
    with pytest.raises(SourceError, match=cause):
        config_of(architecture, keys, more, PROPORTIONAL)


def test_ollamas_ministral_3_has_its_own_keys_for_rope(config_of):
    keys = YARN | {"rope.scaling.beta_fast": 9.0, "rope.scaling_beta": 0.25}
    config = config_of("mistral3", keys, {"tokenizer.ggml.pre": "default"})
    assert (config.rope_parameters.beta_fast, config.llama_4_scaling_beta) == (9, 0.25)


@pytest.mark.parametrize(("embedding", "ending"), [(8, ""), (0, "<|channel>thought\n<channel|>")])
@pytest.mark.filterwarnings("ignore:only the text model")
def test_ollamas_gemma_4_gets_a_template_with_thoughts(tmp_path, embedding, ending):
    keys = piece_keys(piece_tokenizer(special=("<|turn>", "<turn|>", "<|channel>", "<channel|>")))
    own = GEMMA4 | {"embedding_length_per_layer_input": embedding}
    path = write_header(tmp_path / "blob", "gemma4", own, keys, PROPORTIONAL | {"a.norm": (4,)})
    template, question = open_source(path).tokenizer.template, "<|turn>user\nab<turn|>\n"
    assert template.render(HELLO) == f"<s>{question}<|turn>model\n{ending}"
    thinking = template.render(HELLO, variables={"enable_thinking": True})
    assert thinking == f"<s><|turn>system\n<|think|>\n<turn|>\n{question}<|turn>model\n"


def test_ollamas_lfm2_and_its_other_blobs_with_chatmls_tokens_get_that_template(tmp_path):
    keys = piece_keys(piece_tokenizer(special=("<|im_start|>", "<|im_end|>")))
    own = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 1]}
    lfm2 = write_header(tmp_path / "blob", "lfm2", own, keys, {"output_norm.weight": (32,)})
    for path in (lfm2, write_header(tmp_path / "sha256-0a", "qwen3", (), keys)):
        found = open_source(path).tokenizer.template.render(HELLO)
        assert found == "<s><|im_start|>user\nab<|im_end|>\n<|im_start|>assistant\n"
    base = write_header(tmp_path / "base.gguf", "qwen3", (), keys)
    assert open_source(base).tokenizer.template is None
