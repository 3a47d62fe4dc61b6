"""An export of a bundle has exactly the bundle's values, or is refused."""

import json
import shutil

import gguf
import msgspec
import numpy as np
import onnxruntime_genai as og
import pytest

import lmcast
from lmcast import BundleError, UsageError
from lmcast.bundle.index import Index
from lmcast.bundle.read import open_bundle
from lmcast.cli import application
from lmcast.cli.shared import with_optional_values
from lmcast.compiler.inputs import Inputs
from lmcast.compiler.options import read_options
from lmcast.compiler.pipeline import quantise_into
from lmcast.export.gguf import export_gguf
from lmcast.export.onnx import export_onnx
from lmcast.families.opening import open_source
from lmcast.sources.bundle import bundle_checkpoint
from lmcast.sources.gguf.blocks import TYPES
from lmcast.sources.quantised import Quantised
from tests.adapters import write_adapter
from tests.checkpoints import random_ids, relative_error, write_llama
from tests.export.test_gguf import CHANGES, EXPORTABLE
from tests.families import write_family
from tests.graphs import constants_of
from tests.native import unoptimised
from tests.vision import write_vision

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp would not run", "ignore:GGUF lacks")

APP = application(["export"])
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def weights_of(monkeypatch, tmp_path):
    """A function that gives a source's quantised weights as a bundle does, with no C compiled."""

    def quantised(source, **options):
        (folder := tmp_path / "weights").mkdir()
        options, checkpoint = read_options(options), open_source(source)
        quantise_into(Inputs(checkpoint, {}), folder, options, False, None)
        index = msgspec.json.decode((folder / "weights.json").read_bytes(), type=Index)
        inputs = Inputs(checkpoint.with_quantised(Quantised(folder, index)), {})
        monkeypatch.setattr("lmcast.export.gguf.inputs_for", lambda *_: inputs)
        return inputs.checkpoint.quantised.constants

    return quantised


def exported(source, folder, type=None, **options):
    return export_gguf(str(source), folder / "out.gguf", type, options, False, inexact=True)[0]


def matrix_types(path):
    return {t.tensor_type.name for t in gguf.GGUFReader(path).tensors if len(t.shape) > 1}


def require_same(path, expected):
    """Matrices must be equal. A vector may go through a function and its inverse."""
    found = constants_of(path)
    for name, stored in expected.items():
        if len(stored.shape) > 1:
            assert np.array_equal(found[name], stored.read()), name
        else:
            assert np.allclose(found[name], stored.read(), rtol=1e-6, atol=1e-7), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "type"),
    [
        *[("f16", "F16"), ("bf16", "BF16"), ("int8g32", "Q8_0"), ("int4g32", "Q4_0")],
        *[("int5g32m", "Q5_1"), ("int4g32km", "Q4_K"), ("iq4g32", "IQ4_NL"), ("int3g64", "Q4_0")],
        *[("int4g128m", "Q4_1"), ("int4g64z", "Q5_0"), ("int6g32", "Q8_0"), ("nl4g32", "Q8_0")],
        *[("nl4g32k", "Q6_K"), ("int5g32k", "Q6_K"), ("int3g16k", "Q6_K")],
        *[("int8g32k", None), ("int8g32z", None), ("int4g16", None), ("int2g16km", None)],
    ],
)
def test_each_format_takes_a_type_that_holds_it_or_is_refused(
    wide, weights_of, tmp_path, format, type
):
    (recipe := tmp_path / "recipe.toml").write_text(f'[formats]\n"*" = "{format}"')
    expected = weights_of(wide, recipe=recipe)
    if not type:
        with pytest.raises(UsageError, match=f"no GGUF type holds exactly.*{format}.*--type F32"):
            exported(wide, tmp_path)
    path = exported(wide, tmp_path, None if type else "F32")
    assert matrix_types(path) == {type or "F32"}
    require_same(path, expected)


@pytest.mark.parametrize("type", ["Q2_K", "Q3_K", "IQ4_XS"])
def test_the_types_that_only_other_tools_make_are_written_back(type):
    (blocks,) = (each for each in TYPES.values() if each.name == type)
    records = np.random.default_rng(0).integers(
        60, size=(3, 2 * blocks.layout.itemsize), dtype="u1"
    )
    records[:, ::3] *= 4
    coded = blocks.unpack(records)
    assert np.array_equal(blocks.pack(coded).reshape(3, -1), records)


@pytest.mark.parametrize("case", EXPORTABLE)
def test_each_familys_constants_are_turned_back_into_its_tensors(weights_of, tmp_path, case):
    source = write_family(tmp_path / "source", case, **CHANGES.get(case, {}))
    weights_of(source, quant="f32")
    found = constants_of(exported(source, tmp_path))
    expected = constants_of(source)
    folds = case.startswith("gemma3")  # its query scalar moves into a norm
    for name in (
        name for name in expected.keys() & found.keys() if not (folds and "q_norm" in name)
    ):
        assert np.allclose(found[name], expected[name], rtol=1e-5, atol=1e-6), name
    assert {name for name in expected if "[" in name or "weight" in name} <= found.keys()


def test_quantised_experts_keep_their_values(weights_of, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 96, "intermediate_size": 96}
    source = write_family(
        tmp_path / "source",
        "qwen3-moe",
        head_dim=16,
        norm_topk_prob=True,
        mlp_only_layers=[],
        attention_bias=False,
        **sizes,
    )
    expected = weights_of(source, quant="int8")
    require_same(path := exported(source, tmp_path), expected)
    assert matrix_types(path) == {"Q8_0", "F32"}  # the routers are floats


@pytest.mark.parametrize("case", ["idefics3", "lfm2-vl", "gemma4-both-ways"])
def test_a_tower_keeps_its_values(weights_of, tmp_path, case):
    tokens = ["<|image|>", "<|image>", "<image|>"] if "gemma4" in case else ["<image>"]
    text = CHANGES["lfm2"] if case == "lfm2-vl" else {}
    source = write_vision(tmp_path / "source", case, tokens, **text)
    expected = weights_of(source, quant="int8")
    require_same(exported(source, tmp_path, "F32"), expected)


def test_a_calibrated_bundle_exports_without_its_source(cli, wide, tmp_path):
    source, text = shutil.copytree(wide, tmp_path / "source"), tmp_path / "text.txt"
    text.write_text("Some words to calibrate on. " * 9)
    with unoptimised():
        bundle = lmcast.compile(
            source, tmp_path / "bundle", quant="int4", calibrate=text, activations="float"
        )
    shutil.rmtree(source)
    done = cli("export", bundle, "-o", tmp_path / "a.gguf")
    assert not done.returncode and done.stderr.count("warning") == 1 and "widened" in done.stderr
    require_same(tmp_path / "a.gguf", bundle_checkpoint(open_bundle(bundle)).quantised.constants)

    export_onnx(str(bundle), tmp_path / "onnx", {}, False)
    model, ids = og.Model(str(tmp_path / "onnx")), random_ids(40)
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(ids)
    with lmcast.load(bundle) as loaded:
        assert relative_error(generator.get_output("logits")[0], loaded.logits(ids)) < 1e-3
    assert json.loads((tmp_path / "onnx/tokenizer_config.json").read_text())["chat_template"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no GGUF type holds exactly the values of .* with rows of 72; --type F32"),
        (["--type", "Q8_0"], "a Q8_0 file cannot hold exactly"),
        (["--quant", "int8"], "--quant would change its weights"),
        (["--calibrate", "--type", "F32"], "--calibrate would change its weights"),
        (["--format", "onnx", "--split", "layers", "--qdq"], "--qdq would round its weights again"),
    ],
)
def test_what_would_change_a_bundles_values_is_refused(compiled, tmp_path, arguments, cause):
    command = ["export", str(compiled()), "-o", str(tmp_path / "out"), *arguments]
    with pytest.raises(UsageError, match=cause):
        APP(with_optional_values(command, APP), standalone_mode=False)
    assert not any(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_export_into_the_bundle_itself_is_refused(bundle):
    with pytest.raises(UsageError, match="is within the bundle"):
        export_onnx(str(bundle), bundle / "onnx", {}, False)


def test_adapters_are_not_dropped_and_damage_is_not_exported(tiny, bundle, tmp_path):
    lora = {"a": write_adapter(tiny, tmp_path / "a", target_modules=["q_proj"])}
    with unoptimised():
        adapted = str(lmcast.compile(bundle, tmp_path / "adapted", lora=lora))
    with pytest.raises(UsageError, match="no unmerged adapter"):
        exported(adapted, tmp_path, "F32")
    with pytest.raises(UsageError, match="has unmerged adapters"):
        export_onnx(adapted, tmp_path / "onnx", {}, False)
    with (bundle / "weights.bin").open("r+b") as file:
        file.write(b"damaged")
    with pytest.raises(BundleError, match="checksum"):
        exported(bundle, tmp_path, "F32")
