"""Qwen3.5's GGUF files, whose value heads are in another order than a checkpoint's."""

import gguf
import numpy as np
import pytest
import tokenizers

import lmcast
from lmcast import SourceError, UsageError
from lmcast.families.opening import open_source
from lmcast.formats import Grouped
from tests.checkpoints import random_ids, reference_logits, relative_error
from tests.converted import random_blocks, rewriting
from tests.export.test_gguf import export
from tests.families import write_family
from tests.graphs import interpreted_logits, lowered
from tests.native import unoptimised

IDS = random_ids(40)

# Two keys, each with three value heads of half a super-block. GGUF has the heads in this order.
HEADS, SIZE = [0, 3, 1, 4, 2, 5], 128
VALUES = (np.array(HEADS)[:, None] * SIZE + np.arange(SIZE)).ravel()
KEYS = 4 * SIZE  # the rows of the queries and the keys, which come before the values'
MODULE = "model.layers.0.linear_attn"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"linear_key_head_dim": SIZE, "linear_value_head_dim": SIZE, "hidden_size": 256}
    return write_family(tmp_path_factory.mktemp("qwen"), "qwen3.5", attention_bias=False, **sizes)


@pytest.fixture
def file(source, tmp_path):
    return export(source, tmp_path / "model.gguf")


def test_an_export_has_the_heads_in_the_order_of_llama_cpp(source, file):
    saved, stored = open_source(source).tensors, gguf.GGUFReader(file).tensors
    found = {t.name.removeprefix("blk.0."): t.data for t in stored}
    fused = np.concatenate([np.arange(KEYS), KEYS + VALUES])

    def values(name):
        return saved[f"{MODULE}.{name}"].read()

    for name, expected in {
        "attn_qkv.weight": values("in_proj_qkv.weight")[fused],
        "attn_gate.weight": values("in_proj_z.weight")[VALUES],
        "ssm_conv1d.weight": values("conv1d.weight")[fused, 0],
        "ssm_alpha.weight": values("in_proj_a.weight")[HEADS],
        "ssm_beta.weight": values("in_proj_b.weight")[HEADS],
        "ssm_a": -np.exp(values("A_log"))[HEADS],
        "ssm_dt.bias": values("dt_bias")[HEADS],
        "ssm_norm.weight": values("norm.weight"),
        "ssm_out.weight": values("out_proj.weight")[:, VALUES],
    }.items():
        assert np.array_equal(found[name], expected), name


@pytest.mark.filterwarnings("ignore:.*(widened|rounded again)")
@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "Q8_0", "Q4_1", "F16"])
def test_reordered_matrices_keep_their_format_and_their_values(file, type):
    with rewriting(file) as (_, tensors):
        for name in ("attn_qkv", "attn_gate", "ssm_out"):
            shape = tensors[name := f"blk.0.{name}.weight"].shape
            tensors[name] = random_blocks(type, *shape), type
    blocks = gguf.dequantize(tensors["blk.0.ssm_out.weight"][0], gguf.GGMLQuantizationType[type])
    read = open_source(file).tensors
    assert np.array_equal(read[f"{MODULE}.out_proj.weight"].read()[:, VALUES], blocks)

    graph = lowered(file, quant=None, activations="float", kv="f32")
    parts = "in_proj_qkv.weight[512:1280]", "in_proj_z.weight", "out_proj.weight"
    (format,) = {graph.constants[f"{MODULE}.{part}"].type.format for part in parts}
    assert isinstance(format, Grouped) or format.name == type.lower()
    found, expected = (interpreted_logits(g, IDS) for g in (graph, lowered(file)))
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("type", ["Q4_K_M", "Q8_0"])
def test_exporting_a_quantised_file_again_changes_no_matrix(source, tmp_path, type):
    first = export(source, tmp_path / "first.gguf", type)
    second = export(first, tmp_path / "second.gguf", type)
    before, after = ({t.name: t.data for t in gguf.GGUFReader(x).tensors} for x in (first, second))
    assert all(np.array_equal(after[name], data) for name, data in before.items() if data.ndim > 1)


def test_projections_may_be_fused_as_newer_converters_write_them(source, file):
    with rewriting(file) as (_, tensors):
        for layer, whole, parts in [
            (0, "attn_qkv_gate", "attn_qkv attn_gate"),
            (0, "ssm_beta_alpha", "ssm_beta ssm_alpha"),
            (1, "attn_qkv", "attn_q attn_k attn_v"),
        ]:
            matrices = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts.split()]
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(matrices)
    found = interpreted_logits(lowered(file), IDS)
    assert relative_error(found, reference_logits(source, IDS)) < 1e-4


def test_a_draft_layer_gets_the_names_and_the_norms_of_the_checkpoint(file):
    expected, norm = interpreted_logits(lowered(file), IDS), np.arange(256, dtype=np.float32)
    norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    norms |= {"shared_head_norm": "norm"}
    with rewriting(file) as (keys, tensors):
        keys |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
        tensors |= {n.replace("blk.1.", "blk.3."): t for n, t in tensors.items() if "blk.1." in n}
        tensors |= {f"blk.3.nextn.{name}.weight": norm for name in norms}
        tensors["blk.3.nextn.eh_proj.weight"] = np.ones((256, 512), np.float32)
    read = open_source(file).tensors
    assert read["mtp.fc.weight"].shape == (256, 512)
    assert all(np.array_equal(read[f"mtp.{n}.weight"].read(), norm - 1) for n in norms.values())
    for name in (name for name in read if name.startswith("model.layers.1.")):
        draft = read[name.replace("model.layers.1.", "mtp.layers.0.")]
        assert np.array_equal(draft.read(), read[name].read())
    assert np.array_equal(interpreted_logits(lowered(file), IDS), expected)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("nextn_predict_layers", 3, "nextn_predict_layers is 3, but block_count is 3"),
        ("ssm.time_step_rank", 0, "cannot be divided among 0 heads"),
        ("ssm.group_count", 0, "linear_num_key_heads"),
        ("ssm.group_count", 4, "6 heads cannot share 4 keys"),
        ("ssm.inner_size", 6000, "in_proj_qkv.weight has the shape"),
    ],
)
def test_sizes_that_do_not_fit_the_tensors_are_refused(file, key, value, cause):
    with rewriting(file) as (keys, _):
        keys[f"qwen35.{key}"] = value
    with pytest.raises(SourceError, match=cause):
        lowered(file)


def test_keys_and_values_of_two_sizes_cannot_be_exported(family, tmp_path):
    with pytest.raises(UsageError, match="keys and values of one size"):
        export(family("qwen3.5"), tmp_path / "out.gguf", inexact=True)


def test_the_pre_tokenizer_keeps_a_letter_with_its_marks(file):
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == "qwen35"
    cutter = tokenizers.Tokenizer.from_str(open_source(file).tokenizer.definition).pre_tokenizer
    assert [span for _, span in cutter.pre_tokenize_str("नमस्ते 12")] == [
        (0, 6),
        (6, 7),
        (7, 8),
        (8, 9),
    ]


@pytest.mark.slow
def test_a_bundle_whose_columns_keep_the_order_of_a_file_is_verified_and_rebuilt(
    source, cli, tmp_path
):
    file = export(source, tmp_path / "model.gguf", "Q4_K_M")
    with unoptimised():
        bundle = lmcast.compile(file, tmp_path / "bundle", batch=1)
        rebuilt = lmcast.compile(bundle, tmp_path / "other", chunk=4)
    assert (rebuilt / "weights.bin").samefile(bundle / "weights.bin")
    result = cli("verify", rebuilt)
    assert result.returncode == 0, result.stdout + result.stderr
