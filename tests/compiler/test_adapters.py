"""LoRA adapters: their results against merged models, and the adapters that are refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lmcast
from lmcast import SourceError, UsageError
from lmcast.api import manifest_of
from lmcast.bundle.index import read_index
from lmcast.bundle.read import open_bundle
from lmcast.checks.origin import Sought
from lmcast.checks.verify import verify
from lmcast.checks.verify_device import verify_device
from lmcast.ir.entry_points import OutputName
from lmcast.runtime.requests import Scoring
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling
from tests.adapters import merged_logits, write_adapter
from tests.checkpoints import (
    divergence,
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
    write_llama,
)
from tests.graphs import interpreted_logits, lowered, planned
from tests.native import unoptimised
from tests.vision import asking, processed, random_image

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

IDS = random_ids(50)
CONFIGS = {
    "wide": {"r": 19, "lora_alpha": 25, "target_modules": "all-linear", "use_rslora": True},
    "odd": {
        "r": 3,
        "target_modules": ["v_proj", "down_proj", "lm_head", "embed_tokens"],
        "rank_pattern": {"down_proj": 5},
        "alpha_pattern": {"layers.1.self_attn.v_proj": 2},
    },
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {n: write_adapter(tiny, tmp_path_factory.mktemp(n), **c) for n, c in CONFIGS.items()}


@pytest.fixture(scope="module")
def adapted(tiny, adapters, tmp_path_factory):
    return lmcast.compile(tiny, tmp_path_factory.mktemp("adapted"), quant="f32", lora=adapters)


def test_two_adapters_and_none_share_a_step_and_match_their_merged_models(tiny, adapters, adapted):
    runner, names = Runner(adapted), ["wide", None, "odd"]
    batch = [
        Scoring(runner.engine, runner.encode(IDS[:40], name), OutputName.LOGITS) for name in names
    ]
    for request in batch:
        runner.engine.add(request)
    runner.engine.step()
    base = reference_logits(tiny, IDS[:40])
    for name, request in zip(names, batch, strict=True):
        expected = merged_logits(tiny, adapters[name], IDS[:40]) if name else base
        assert request.done and relative_error(request.values, expected) < 1e-4
        assert not name or relative_error(expected, base) > 0.05


def test_the_same_prompt_with_another_adapter_has_no_hit(adapted):
    runner, reused = Runner(adapted), []
    for name in ("wide", "odd", None, "odd"):
        runner.finish(
            [answer := runner.generation(runner.encode(IDS, name), Sampling(max_tokens=1))]
        )
        reused.append(answer.cached_tokens)
    assert reused == [0, 0, 0, 32]


def test_without_an_adapter_a_quantised_bundle_matches_one_compiled_with_none(
    tiny, adapters, model, tmp_path
):
    with lmcast.load(lmcast.compile(tiny, tmp_path, quant="int4", lora=adapters)) as both:
        assert np.array_equal(both.logits(IDS), model.logits(IDS))
        names, options = ["odd", None, "wide"], {"max_tokens": 20, "ignore_eos": True}
        alone = [both.generate(IDS, adapter=name, **options) for name in names]
        assert both.generate_batch([IDS] * 3, adapter=names, **options) == alone
        assert len({result.text for result in alone}) == 3
        with pytest.raises(UsageError, match="no adapter 'thin'; it has wide, odd"):
            both.generate(IDS, adapter="thin")


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("qwen3", ["lm_head"]),  # tied, so the embedding must not change
        ("phi3", "all-linear"),
        ("lfm2", "all-linear"),
        ("gemma4-small", ["q_proj", "v_proj", "embed_tokens", "per_layer_projection"]),
    ],
)
def test_fused_tied_and_scaled_modules_take_adapters(family, tmp_path, case, targets):
    write_adapter(family(case), tmp_path, r=4, target_modules=targets)
    found = interpreted_logits(lowered(family(case), lora={"a": tmp_path}), IDS, adapter=1)
    assert relative_error(found, merged_logits(family(case), tmp_path, IDS)) < 1e-4


@pytest.mark.parametrize("case", ["idefics3", "mllama"])
def test_an_adapter_reaches_the_tower_and_cross_attention(family, tmp_path, case):
    lora = write_adapter(family(case), tmp_path / "lora", r=4, target_modules=["v_proj"])
    bundle = lmcast.compile(family(case), tmp_path / "out", quant="f32", chunk=50, lora={"a": lora})
    content = random_image(30, 21), "What?"
    ids, inputs = processed(case, *content)
    with lmcast.load(bundle) as model:
        plain, found = (model.logits(asking(*content), adapter=name) for name in (None, "a"))
    assert relative_error(plain, reference_logits(family(case), ids, **inputs)) < 1e-4
    assert relative_error(found, merged_logits(family(case), lora, ids, **inputs)) < 1e-4
    assert planned(family(case), lora={"a": lora}, images=0).manifest.images is None


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 48}, r"its model.layers.0.self_attn.q_proj is 120 × 48"),
        ({"num_hidden_layers": 3}, "nothing uses its tensors for model.layers.2"),
        ({"num_hidden_layers": 1}, "ends after 1 layers"),
    ],
)
def test_an_adapter_for_another_model_is_refused_by_name(tiny, tmp_path, changes, cause):
    other = write_llama(tmp_path / "other", **changes)
    lora = write_adapter(other, tmp_path / "lora", target_modules=["q_proj"])
    with pytest.raises(SourceError, match=f"the adapter legal does not fit.*{cause}.*/other"):
        lmcast.compile(tiny, tmp_path / "out", lora={"legal": lora})


def test_an_adapter_for_other_weights_is_refused_until_the_user_vouches(tiny, cli, tmp_path):
    """The two folders have one name, as the last checkpoints of two training runs would."""
    other = shutil.copytree(tiny, tmp_path / tiny.name)
    lora = write_adapter(other, tmp_path / "a", target_modules=["q_proj"], layers_to_transform=0)
    assert planned(tiny, lora={"first": lora}).manifest.settings.lora == ["first"]
    tensors = load_file(other / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3] *= 1.05
    save_file(tensors, other / "model.safetensors")
    refusal = cli("run", tiny, "-p", "Hi", "--lora", f"first={lora}")
    assert refusal.returncode and f"say so with --lora-base {other}" in refusal.stderr
    assert not cli("plan", tiny, "--lora", f"first={lora}", "--lora-base", other).returncode
    with pytest.raises(SourceError, match="was trained on"):
        planned(tiny, lora={"first": lora}, lora_base="some/other-model")


@pytest.fixture(scope="module")
def quantised(cli, tmp_path_factory):
    source = write_llama(tmp_path_factory.mktemp("base") / "Tiny-1B", hidden_size=96)
    path = source.with_name("download.gguf")
    assert not cli("export", source, "--format", "gguf", "--type", "Q8_0", "-o", path).returncode
    return source, path


def test_a_quantised_base_takes_saved_copies_of_its_head_but_no_trained_one(quantised, tmp_path):
    source, gguf = quantised
    frozen = write_adapter(source, tmp_path / "frozen", target_modules=["q_proj", "lm_head"])
    assert planned(gguf, lora={"a": frozen}).manifest.settings.lora == ["a"]

    tensors = load_file(frozen / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"][7] *= 1.1
    save_file(tensors, frozen / "adapter_model.safetensors")
    with pytest.raises(SourceError, match="other weights for lm_head"):
        planned(gguf, lora={"a": frozen})

    whole = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    with pytest.raises(SourceError, match=r"replaces lm_head \(modules_to_save\).*merge"):
        planned(gguf, lora={"a": write_adapter(source, tmp_path / "whole", **whole)})


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "do not agree with use_dora"),
        ({"trainable_token_indices": [3]}, {}, "trainable_token_indices.*merges it"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"lora_alpha": "high"}, {}, "lora_alpha"),
        ({}, {"model.norm.bias": (72,)}, "it replaces model.norm.bias"),
        ({}, {"model.norm.lora_E.weight": (72,)}, "nothing uses: .*model.norm.lora_E"),
        ({}, {"model.norm.weight": (72,)}, "other weights for model.norm"),
        ({}, {"lm_head.base_layer.weight": (301, 72)}, "other weights for lm_head"),
        ({}, {"model.layers.0.mlp.up_proj.lora_A.weight": (3, 72)}, "not a pair"),
    ],
)
def test_what_plain_lora_does_not_cover_is_refused(
    tiny, adapters, tmp_path, config, tensors, cause
):
    lora = shutil.copytree(adapters["odd"], tmp_path / "lora")
    with editing_json(lora / "adapter_config.json") as fields:
        fields |= config
    more = {f"base_model.model.{name}": np.ones(shape, "f4") for name, shape in tensors.items()}
    save_file(
        load_file(adapters["odd"] / "adapter_model.safetensors") | more,
        lora / "adapter_model.safetensors",
    )
    with pytest.raises(SourceError, match=f"the adapter mine .*{cause}"):
        planned(tiny, lora={"mine": lora})


def test_the_command_line_and_a_recipe_name_adapters(cli, tiny, adapters, adapted, tmp_path):
    greedy = "-p", "Hi", "-n", 12, "--temp", 0, "--ignore-eos", "--adapter", "odd"
    flags = (f"--lora={name}={path}" for name, path in adapters.items())
    assert (
        cli("run", tiny, "--quant", "f32", *flags, *greedy).stdout
        == cli("run", adapted, *greedy).stdout
        != ""
    )
    shutil.copytree(adapters["odd"], tmp_path / "beside")
    (tmp_path / "recipe.toml").write_text('[lora]\nnear = "beside"\n')
    assert planned(tiny, recipe=tmp_path / "recipe.toml").manifest.settings.lora == ["near"]
    with pytest.raises(UsageError, match="NAME=PATH"):
        planned(tiny, lora=[str(tmp_path)])


@pytest.mark.parametrize("calibrate", [False, True])
def test_adapters_that_are_added_to_a_bundle_equal_those_compiled_with_it(
    checkpoint, tmp_path, calibrate
):
    """The matrices are rescaled before rounding, by calibration or for their faint columns."""
    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"][:, :5] /= 20
    (text := tmp_path / "text.txt").write_text("Some words to calibrate on. " * 9)
    lora = {n: write_adapter(checkpoint, tmp_path / n, **c) for n, c in CONFIGS.items()}
    options = {"quant": "int4", "calibrate": calibrate and text}
    expected = merged_logits(checkpoint, lora["wide"], IDS)
    with unoptimised():
        both = lmcast.compile(checkpoint, tmp_path / "both", lora=lora, **options)
        bundle = lmcast.compile(checkpoint, tmp_path / "one", lora={"odd": lora["odd"]}, **options)
        shutil.rmtree(checkpoint)
        lmcast.compile(bundle, bundle, lora={"wide": lora["wide"]})
    assert read_index(open_bundle(bundle)).contents.rescalings
    with lmcast.load(both) as whole, lmcast.load(bundle) as grown:
        assert grown.adapters == ["odd", "wide"]
        for name in (None, *lora):
            assert np.array_equal(grown.logits(IDS, adapter=name), whole.logits(IDS, adapter=name))
        assert divergence(grown.logits(IDS, adapter="wide"), expected) < 0.1


def test_an_adapter_of_the_same_name_replaces_a_bundles_own(tiny, adapters, adapted, tmp_path):
    for seed in (1, 2):  # the second has the path and the shapes of the first
        write_adapter(tiny, tmp_path, seed, **CONFIGS["odd"])
        with lmcast.load(adapted, lora={"odd": tmp_path}) as model:
            found = {name: model.logits(IDS, adapter=name) for name in model.adapters}
        assert relative_error(found["odd"], merged_logits(tiny, tmp_path, IDS)) < 1e-4
    assert relative_error(found["wide"], merged_logits(tiny, adapters["wide"], IDS)) < 1e-4


def test_a_bundle_refuses_an_adapter_that_brings_a_trained_head(adapters, compiled, tmp_path):
    lora = shutil.copytree(adapters["odd"], tmp_path / "lora")
    assert manifest_of(compiled(), {"lora": {"a": lora}}).settings.lora == ["a"]
    tensors = load_file(adapters["odd"] / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"][7] *= 2
    save_file(tensors, lora / "adapter_model.safetensors")
    with pytest.raises(SourceError, match=r"other weights for lm_head.*merges it"):
        manifest_of(compiled(), {"lora": {"a": lora}})


def test_verify_and_bench_take_an_adapter(cli, adapters, adapted):
    runner, text = Runner(adapted), "Some text to run. " * 3
    report = verify(runner, text, Sought(adapter="odd"), None)
    assert report.passed and "the adapter odd" in report.checked
    wrong = Sought(adapter="odd", adapter_path=str(adapters["wide"]))
    assert not verify(runner, text, wrong, None).passed
    assert "no adapter 'thin'" in cli("verify", adapted, "--adapter", "thin").stderr
    assert "--adapter odd=PATH" in cli("verify", adapted, "--adapter", "odd=gone").stderr
    timed = cli("bench", adapted, "-p", 8, "-n", 2, "--adapter", "odd", "--json")
    assert json.loads(timed.stdout)["adapter"] == "odd"


def test_a_device_is_checked_with_an_adapter(tiny, adapters, tmp_path):
    with unoptimised():
        bundle = lmcast.compile(tiny, tmp_path, quant="f32", lora=adapters, device="onnx")
    plain, with_odd = (
        verify_device(Runner(bundle), None, Sought(adapter=name), None, [])
        for name in (None, "odd")
    )
    assert with_odd.passed and with_odd.ops > plain.ops
