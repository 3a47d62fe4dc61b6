"""Exports models to GGUF, and reads the files back as sources."""

from pathlib import Path

import gguf
import numpy as np
import pytest

from lmcast import UsageError
from lmcast.compiler.lowering import lower
from lmcast.compiler.options import read_options
from lmcast.export.gguf import export_gguf
from lmcast.families.opening import open_source
from lmcast.families.registry import TEXT_MODELS
from tests.adapters import write_adapter
from tests.checkpoints import (
    AWKWARD,
    divergence,
    editing_json,
    random_ids,
    reference_logits,
    relative_error,
    write_llama,
)
from tests.families import FAMILIES, FULL, SLIDING, longrope, write_family, yarn
from tests.graphs import constants_of, interpreted_logits, lowered
from tests.vision import write_vision

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp would not run")

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# These turn off the features of a case that llama.cpp does not have.
CHANGES = {
    "qwen2": {"head_dim": 12},
    "qwen3": {"attention_bias": False},
    "lfm2": {"conv_bias": False},
    "gemma4-small": {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]},
    "smollm3": {
        "no_rope_layers": None,
        "use_sliding_window": False,
        "attention_bias": False,
        "mlp_bias": False,
    },
}


def export(source, path, type="F32", inexact=False, **options):
    return export_gguf(str(source), path, type, options, show=False, inexact=inexact)[0]


def check_round_trip(source, folder):
    path, ids = export(source, folder / "out.gguf", inexact=True), random_ids(100)
    found = interpreted_logits(lowered(path), ids)
    assert relative_error(found, reference_logits(source, ids)) < 1e-4
    before, after = open_source(source), open_source(path)
    assert before.tokenizer.encode("<s>Né 12</s>") == after.tokenizer.encode("<s>Né 12</s>")
    assert before.tokenizer.template.source == after.tokenizer.template.source
    by_text = {after.tokenizer.token_id("<|endoftext|>")} - {None}  # Qwen's tokenizer adds it
    assert {*before.end_tokens, *by_text} == set(after.end_tokens)


EXPORTABLE = [case for case, (model_type, _) in FAMILIES.items() if TEXT_MODELS[model_type].gguf]


@pytest.mark.parametrize("case", EXPORTABLE)
def test_each_family_comes_back_as_the_same_model(tmp_path, case):
    check_round_trip(write_family(tmp_path / "source", case, **CHANGES.get(case, {})), tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
        yarn(attention_factor=1.3),
        longrope(10),
    ],
)
def test_each_kind_of_llama_comes_back_as_the_same_model(tmp_path, config):
    check_round_trip(write_llama(tmp_path / "source", **config), tmp_path)


@pytest.mark.parametrize("config", [yarn(), longrope(10)])
def test_a_granite_with_a_scaled_rope_comes_back_as_the_same_model(tmp_path, config):
    check_round_trip(write_family(tmp_path / "source", "granite", **config), tmp_path)


@pytest.mark.parametrize(
    "case", ["idefics3", "lfm2-vl", "gemma3-vision", "gemma4-both-ways", "gemma4-causal"]
)
def test_a_tower_comes_back_from_the_mmproj_beside_its_model(tmp_path, case):
    tokens = ["<|image|>", "<|image>", "<image|>"] if "gemma4" in case else ["<image>"]
    tokens = (
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"] if "gemma3" in case else tokens
    )
    text = CHANGES.get({"lfm2-vl": "lfm2", "gemma4-causal": "gemma4-small"}.get(case), {})
    if "gemma3" in case:  # any other scalar is folded into the queries' norm
        text = {"query_pre_attn_scalar": AWKWARD["head_dim"]}
    source = write_vision(tmp_path / "source", case, tokens, **text)
    path = export(source, tmp_path / "tiny-F32.gguf", inexact=case == "gemma4-causal")
    found, expected = constants_of(path), constants_of(source)
    assert found.keys() == expected.keys()
    assert all(np.allclose(found[name], expected[name], rtol=1e-6) for name in expected)
    before, after = (lower(open_source(x), read_options({})).images for x in (source, path))
    assert (before.placeholder, before.attention) == (after.placeholder, after.attention)
    assert all(after.tiler[k] == pytest.approx(v) for k, v in before.tiler.items())
    assert open_source(path.rename(tmp_path / "another.gguf")).mmproj is None


def test_a_gemma_3_whose_vocabulary_lacks_the_placeholder_takes_a_reserved_token(tmp_path):
    tokens = ["<start_of_image>", "<end_of_image>", "[multimodal]"]
    path = export(write_vision(tmp_path / "source", "gemma3-vision", tokens), tmp_path / "a.gguf")
    checkpoint = open_source(path)
    placeholder = lower(checkpoint, read_options({})).images.placeholder
    assert checkpoint.tokenizer.token(placeholder) == "[multimodal]"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 64}
    return write_llama(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize(
    ("type", "types", "error"),
    [
        ("f16", {"F16"}, 1e-3),
        ("BF16", {"BF16"}, 0.003),
        ("Q8_0", {"Q8_0"}, 0.006),
        ("Q4_0", {"Q4_0", "Q6_K"}, 0.084),
        ("Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}, 0.076),
    ],
)
def test_the_gguf_package_reads_each_type_near_its_source(wide, tmp_path, type, types, error):
    exact = {t.name: t.data for t in gguf.GGUFReader(export(wide, tmp_path / "a.gguf")).tensors}
    tensors = gguf.GGUFReader(export(wide, tmp_path / "b.gguf", type)).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"F32", *types}
    for tensor in tensors:
        difference = gguf.dequantize(tensor.data, tensor.tensor_type) - exact[tensor.name]
        assert difference.std() <= error * exact[tensor.name].std()


@pytest.mark.filterwarnings("ignore:.*(widened|has only)")
@pytest.mark.parametrize(("case", "type"), [("phi3", "Q4_K_M"), ("gemma3", "Q4_0")])
def test_calibration_lowers_the_divergence_of_a_file(tmp_path, case, type):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_attention_heads": 16,
        "head_dim": 16,
    }
    source = write_family(tmp_path / "source", case, **sizes)
    (text := tmp_path / "text.txt").write_text("A few letters, again and again. " * 40)
    ids = open_source(source).tokenizer.encode("Letters, and a few again. ")
    path = tmp_path / "a.gguf"
    plain, tuned = (
        divergence(
            interpreted_logits(lowered(export(source, path, type, context=64, **options)), ids),
            reference_logits(source, ids),
        )
        for options in ({}, {"calibrate": text})
    )
    assert tuned < 0.85 * plain


def test_what_llama_cpp_would_run_otherwise_is_refused(family, tmp_path):
    for case, cause in {
        "mllama": "no GGUF layout",
        "qwen3": "no place for .*bias",
        "gemma4-small": "shares",
        "qwen2": "as wide as the model",
        "mistral": "ignores the sliding window.* --context 37",
        "phi3": "long factors even for a short text.* --context 70",
    }.items():
        with pytest.raises(UsageError, match=cause):
            export(family(case), tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("smollm3", {"no_rope_layers": [1, 1, 1, 1]}, "every fourth layer"),
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth layer"),
        ("smollm3", {"use_sliding_window": True}, "has no sliding window"),
        ("smollm3", {"attention_bias": True}, "no place for .*bias"),
        ("smollm3", {"mlp_bias": True}, "no place for .*bias"),
        ("smollm3", longrope(10), "RoPE type longrope"),
        ("granite", {"hidden_act": "gelu"}, "activation gelu"),
    ],
)
def test_a_feature_that_llama_cpp_lacks_is_refused_even_if_inexact(tmp_path, case, changes, cause):
    source = write_family(tmp_path / "source", case, **CHANGES.get(case, {}) | changes)
    with pytest.raises(UsageError, match=cause):
        export(source, tmp_path / "out.gguf", inexact=True)


@pytest.mark.filterwarnings("error")
def test_a_context_within_the_window_and_the_short_factors_is_exact(family, tmp_path):
    path, ids = export(family("phi3"), tmp_path / "out.gguf", context=70), random_ids(70)
    reader = gguf.GGUFReader(path)
    assert reader.fields["phi3.context_length"].contents() == 70
    short, long = (t.data for t in reader.tensors if t.name.startswith("rope_factors"))
    assert np.array_equal(short, long)
    found = interpreted_logits(lowered(path), ids)
    assert relative_error(found, reference_logits(family("phi3"), ids)) < 1e-4


def test_an_inexact_export_must_be_asked_for(family, tmp_path, cli):
    command = "export", family("mistral"), "-o", (path := tmp_path / "out.gguf")
    assert cli(*command).returncode != 0
    assert not path.exists()
    assert "ignores the sliding window" in cli(*command, "--inexact").stderr
    assert path.exists()


def test_an_adapter_is_refused_and_not_dropped(tiny, tmp_path):
    adapter = write_adapter(tiny, tmp_path / "lora", target_modules=["q_proj"])
    with pytest.raises(UsageError, match="holds no unmerged adapter"):
        export(tiny, tmp_path / "out.gguf", inexact=True, lora={"mine": adapter})
    assert list(tmp_path.iterdir()) == [adapter]


def test_images_that_llama_cpp_would_treat_otherwise_are_refused(tmp_path):
    source = write_vision(tmp_path / "tiles", "idefics3", ["<image>"])
    with editing_json(source / "preprocessor_config.json") as settings:
        settings["do_image_splitting"] = False
    with pytest.raises(UsageError, match="as if do_image_splitting were True"):
        export(source, tmp_path / "out.gguf")
    source = write_vision(tmp_path / "causal", "gemma4-causal", **CHANGES["gemma4-small"])
    with pytest.raises(UsageError, match="attend bidirectionally"):
        export(source, tmp_path / "out.gguf")


def test_only_another_gguf_is_ever_replaced(tiny, tmp_path, cli):
    path = tmp_path / "m.gguf"
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="left alone"):
        export(tiny, notes)
    assert cli("export", tiny, "--format", "gguf", "-o", path).returncode == 0
    with pytest.raises(UsageError, match="the source itself"):
        export(path, path)
    with pytest.raises(UsageError, match="is a folder"):
        export(tiny, Path())
    with pytest.raises(UsageError, match="cannot write Q9"):
        export(tiny, path, "q9")
    assert notes.read_text() == "mine"
