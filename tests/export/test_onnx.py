import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_genai as og
import pytest

from lmcast import UsageError
from lmcast.export.onnx import export_onnx
from tests.checkpoints import divergence, random_ids, reference_logits, relative_error
from tests.graphs import planned

CHAIN = str(Path(__file__).parents[2] / "examples/chain_onnx.py")


@pytest.mark.parametrize("case", ["qwen2", "gemma3"])
def test_genai_runs_an_export_as_transformers_runs_its_source(family, tmp_path, case):
    export_onnx(family(case), tmp_path, {"quant": "f32"}, False)
    model, ids = og.Model(str(tmp_path)), random_ids(60)
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(ids[:50])
    found = [generator.get_output("logits")[0]]
    for token in ids[50:]:
        generator.append_tokens([token])
        found.append(generator.get_output("logits")[0])
    assert relative_error(np.concatenate(found), reference_logits(family(case), ids)) < 1e-4


@pytest.mark.parametrize("quant", ["f32", "int4"])
def test_every_split_program_is_static_and_reproduces_its_reference(family, tmp_path, quant):
    options = {"quant": quant, "split": "layers", "context": 96, "chunk": 32, "batch": 1}
    export_onnx(family("lfm2-vl"), tmp_path, options, False)
    names = {program.name for program in planned(family("lfm2-vl"), **options).programs}
    assert names == {path.stem for path in tmp_path.glob("*.onnx")}
    (use,) = json.loads((tmp_path / "attention_32_64.json").read_text())
    assert use["state0"] == "layer.1.keys" and "mask" in use.values()
    for name in names:
        onnx.checker.check_model(tmp_path / f"{name}.onnx")
        session = ort.InferenceSession(tmp_path / f"{name}.onnx")
        inputs, outputs = (
            np.load(tmp_path / f"{name}.{kind}.npz") for kind in ("inputs", "outputs")
        )
        assert all(isinstance(n, int) for value in session.get_inputs() for n in value.shape)
        assert set(outputs) == {value.name for value in session.get_outputs()}
        for key, found in zip(outputs, session.run(list(outputs), dict(inputs)), strict=True):
            assert relative_error(found, outputs[key]) < 3e-4, (name, key)
    kinds = {node.op_type for node in onnx.load(tmp_path / "final_1.onnx").graph.node}
    assert ("MatMulNBits" in kinds) == (quant == "int4")


def test_a_second_export_removes_the_first_ones_files_and_no_others(family, tmp_path):
    export_onnx(
        family("gemma4-both-ways"),
        tmp_path,
        {"split": "layers", "chunk": 32, "only": "att*_70_96"},
        False,
    )
    (tmp_path / "notes.txt").write_text("mine")
    export_onnx(family("qwen2"), tmp_path, {}, False)
    assert [path.name for path in tmp_path.glob("*.onnx")] == ["model.onnx"]
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    ("case", "cause"),
    [("lfm2", "--split layers"), ("phi3", "--context 70"), ("qwen2", "left alone")],
)
def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(family, tmp_path, case, cause):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(UsageError, match=cause):
        export_onnx(family(case), tmp_path, {}, False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.filterwarnings("ignore:.*calibration can use")
@pytest.mark.parametrize(
    ("case", "quant", "bits"), [("qwen3", "int8", 16), ("qwen3", "int4", 8), ("mllama", "int8", 8)]
)
def test_qdq_pieces_have_only_standard_ops_and_chain(family, tmp_path, case, quant, bits):
    (text := tmp_path / "text.txt").write_text("The quick brown fox, 123 times over. " * 40)
    options = {"quant": quant, "split": "layers", "context": 64, "chunk": 64, "calibrate": text}
    export_onnx(
        family(case),
        out := tmp_path / "out",
        options | {"sample_prompt": "Hi"},
        False,
        qdq_bits=bits,
    )
    for path in out.glob("*.onnx"):
        onnx.checker.check_model(model := onnx.load(path), full_check=True)
        assert {each.domain for each in (*model.opset_import, *model.graph.node)} == {""}
        inputs, outputs = (np.load(path.with_suffix(f".{k}.npz")) for k in ("inputs", "outputs"))
        found = ort.InferenceSession(path).run(list(outputs), dict(inputs))
        for key, values in zip(outputs, found, strict=True):
            allowed = {16: 1e-3, 8: 0.03}[bits] * np.ptp(outputs[key])  # it may be all zeros
            assert np.abs(values - outputs[key]).max() <= allowed, (path, key)
    kinds = [node.op_type for node in onnx.load(out / "final_1.onnx").graph.node]
    assert (
        kinds.count("Gemm") == kinds.count("QuantizeLinear") == kinds.count("DequantizeLinear") / 2
    )
    if case == "qwen3":
        ids = np.load(out / "layer0_pre_64.inputs.npz")["tokens"][:40].tolist()
        chain = runpy.run_path(CHAIN)["Chain"](out)
        found = np.array(list(map(chain.step, ids)))
        assert divergence(found, reference_logits(family(case), ids)) < {16: 1e-3, 8: 0.1}[bits]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format onnx --qdq", "--qdq goes with --split layers"),
        ("--format onnx --split layers --qdq --quant f16", "leave out the float formats"),
        ("--format onnx --split layers --qdq --qdq-bits 4", "takes 8 or 16"),
        ("--format gguf --qdq", "--qdq applies only to ONNX"),
    ],
)
def test_qdq_is_refused_where_it_means_nothing(cli, tiny, tmp_path, flags, message):
    result = cli("export", tiny, "-o", tmp_path / "out", *flags.split())
    assert result.returncode == 1 and message in result.stderr
