import numpy as np
import pytest

import lmcast
from lmcast.checks.conformance import conform
from tests.adapters import merged_logits, write_adapter
from tests.checkpoints import divergence, random_ids, reference_logits, relative_error
from tests.families import FAMILIES
from tests.graphs import planned
from tests.vision import VISION, asking, processed, random_image

IDS = random_ids(120)


@pytest.mark.slow
def test_every_op_conforms():
    outcomes = list(conform("onnx"))
    assert {outcome.name: outcome.failed for outcome in outcomes if outcome.failed} == {}
    assert [outcome.name for outcome in outcomes if not outcome.passed] == ["partial_attention"]
    assert {why for outcome in outcomes for why in outcome.refused.values()} == {
        "its cache is int8",
        "its cache is bf16",
        "it has no translation to ONNX",
    }


@pytest.mark.parametrize("case", [*FAMILIES, *VISION])
def test_every_family_matches_transformers_with_no_op_on_the_cpu(built, family, case):
    content, bundle = (random_image(30, 21), "What?"), built(case, "f32", device="onnx", chunk=50)
    ids, inputs = processed(case, *content) if case in VISION else (IDS, {})
    prompt, options = asking(*content) if inputs else ids, {"max_tokens": 4, "ignore_eos": True}
    with lmcast.load(bundle) as model:
        assert (
            relative_error(model.logits(prompt), reference_logits(family(case), ids, **inputs))
            < 1e-4
        )
        assert model.generate_batch([[1, 2], prompt], **options)[1] == model.generate(
            prompt, **options
        )
    assert all(program.devices.keys() == {"onnx"} for program in planned(bundle).programs)


@pytest.mark.parametrize("format", ["int4", "nl4g32k"])
def test_four_bits_stay_near_the_cpu_layer_by_layer(tiny, tmp_path, format):
    (recipe := tmp_path / "recipe.toml").write_text(f'version = 1\n[formats]\n"*" = "{format}"')
    with (
        lmcast.load(tiny, recipe=recipe) as model,
        lmcast.load(tiny, recipe=recipe, device="onnx:cpu") as other,
    ):
        assert divergence(other.logits(IDS), model.logits(IDS)) < 0.01
        assert relative_error(other.hidden_states(IDS), model.hidden_states(IDS)) < 0.1
        assert np.array_equal(other.logits(IDS[:9]), other.logits(IDS[:9]))


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_gives_the_merged_models_logits(tiny, tmp_path):
    lora = write_adapter(tiny, tmp_path, target_modules=["v_proj", "lm_head"])
    with lmcast.load(tiny, quant="f32", device="onnx", split="layers", lora={"a": lora}) as model:
        assert relative_error(model.logits(IDS, adapter="a"), merged_logits(tiny, lora, IDS)) < 1e-4


def test_a_missing_provider_is_an_error_when_compiling_and_when_loading(tiny, compiled, tmp_path):
    with pytest.raises(lmcast.DeviceError, match=r"no provider 'QNN'; it has .*CPU"):
        lmcast.compile(tiny, tmp_path / "out", device="onnx:QNN")
    with pytest.raises(lmcast.DeviceError, match="no provider 'CUDAExecutionProvider'"):
        lmcast.load(compiled(device="onnx:cpu"), device="onnx:CUDAExecutionProvider")
    with pytest.raises(lmcast.UsageError, match="packed for the device onnx"):
        lmcast.load(compiled(device="onnx:cpu"), device="none")
