"""What a chip's vendor would try first, on SmolLM2's weights and on large models' configs."""

import runpy
import subprocess
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import pytest

import lmcast
from lmcast.checks.origin import Sought
from lmcast.checks.verify_device import verify_device
from lmcast.export.onnx import export_onnx
from lmcast.families.opening import open_source
from lmcast.runtime.runner import Runner
from tests.checkpoints import divergence, reference_logits
from tests.graphs import planned
from tests.native import EXAMPLE, device_library, executable

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT.parent / "shared/data/configs"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def bf16_chip(tmp_path):
    text = (resources.files("lmcast.devices.npu") / "chips/small.toml").read_text()
    (path := tmp_path / "chip.toml").write_text(text.replace('"f16", ', ""))
    return f"npu:{path}"


def question_ids():
    tokenizer = open_source(SMOLLM2).tokenizer
    return tokenizer.encode(tokenizer.template.render(QUESTION), add_special=False)


def devices_of(report, label):
    places = (place for graph in report.graphs for place in report.placement(graph))
    return {place.device for place in places if place.op == label}


def said_from_c(bundle):
    command = [executable(EXAMPLE), bundle, "12", *map(str, question_ids())]
    return subprocess.check_output(command, text=True).strip()


def test_a_chip_without_f16_runs_all_the_attention_of_lfm2_vl(bf16_chip):
    options = {"device": bf16_chip, "split": "layers", "context": 2048, "batch": 1}
    report = planned(CONFIGS / "lfm2-vl-3b.json", **options)
    assert len(report.programs) == 110 and devices_of(report, "attention") == {"npu"}


def test_smollm2_answers_on_a_chip_without_f16_from_python_and_from_c(bf16_chip, tmp_path):
    options = {"device": bf16_chip, "split": "layers", "context": 256, "chunk": 64, "batch": 1}
    with lmcast.load(bundle := lmcast.compile(SMOLLM2, tmp_path / "out", **options)) as model:
        answer = model.generate(QUESTION, max_tokens=12, temperature=0).text
    assert "Paris" in answer and said_from_c(bundle) == answer


@pytest.mark.parametrize("device", ["npu", "cuda"])
def test_gemma_4_on_16_cards_leaves_no_attention_and_no_cache_on_the_host(device):
    options = {"shards": 16, "quant": "int8", "context": 262144, "kv_tokens": 589824}
    report = planned(CONFIGS / "gemma-4-31b.json", device=device, **options)
    assert devices_of(report, "attention") == devices_of(report, "partial_attention") == {device}
    assert report.manifest.buffers["state"] == 0
    assert all(rank["total"] - rank["on_device"] < rank["kv_cache"] / 5 for rank in report.ranks)


def test_a_c_program_on_the_c_example_answers_as_the_cpu_does(tmp_path):
    chip = device_library((ROOT / "examples/c-device/chip.c").read_text(), tmp_path)
    bundle = lmcast.compile(SMOLLM2, tmp_path / "out", device=f"plugin:{chip}", context=256)
    with lmcast.load(SMOLLM2) as model:
        assert said_from_c(bundle) == model.generate(QUESTION, max_tokens=12, temperature=0).text


def test_rounding_each_row_is_told_from_a_fault(tmp_path):
    bundle = lmcast.compile(SMOLLM2, tmp_path, device="fused", context=256, batch=1)
    print(report := verify_device(Runner(bundle), None, Sought(), None, ()))
    assert report.passed and 0.005 < report.rounding_kl < 0.1


@pytest.mark.parametrize(("bits", "most_kl"), [(16, 0.03), (8, 0.5)])
def test_qdq_pieces_chained_in_onnx_runtime_say_paris(tmp_path, bits, most_kl):
    """With `-s` it prints the KL divergence that the manual gives."""
    export_onnx(SMOLLM2, tmp_path, {"split": "layers", "context": 256}, False, qdq_bits=bits)
    for model in map(onnx.load, tmp_path.glob("*.onnx")):
        onnx.checker.check_model(model, full_check=True)
        assert {each.domain for each in (*model.opset_import, *model.graph.node)} == {""}
    example, tokenizer = (
        runpy.run_path(ROOT / "examples/chain_onnx.py"),
        open_source(SMOLLM2).tokenizer,
    )
    answer = example["generate"](tmp_path, question_ids(), 8)
    assert b"Paris" in b"".join(map(tokenizer.bytes_of, answer))

    ids = tokenizer.encode((resources.files("lmcast.checks") / "verify.txt").read_text())[:256]
    found = np.array(list(map(example["Chain"](tmp_path).step, ids)))
    print(f"{bits} bits: KL {(kl := divergence(found, reference_logits(SMOLLM2, ids))):.4f}")
    assert kl < most_kl
