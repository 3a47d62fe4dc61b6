"""The small programs of `--split layers`, and the files that `--only` writes for them."""

import json
import re
from collections import Counter

import numpy as np
import pytest

import lmcast
from tests.checkpoints import editing_json, editing_tensors, random_ids, relative_error
from tests.graphs import planned
from tests.plugins import Counted
from tests.vision import asking, random_image

IDS = random_ids(120)


def test_lfm2_vl_with_22_convolution_and_8_attention_layers_has_110_programs(family, tmp_path):
    (path := tmp_path / "config.json").write_text((family("lfm2-vl") / "config.json").read_text())
    with editing_json(path) as config:
        kinds = ["full_attention" if i in range(2, 26, 3) else "conv" for i in range(30)]
        config["text_config"] |= {"num_hidden_layers": 30, "layer_types": kinds}
        config["text_config"] |= {"max_position_embeddings": 2048, "full_attn_idxs": None}
    report = planned(path, split="layers", context=2048, chunk=128, batch=1)
    programs = {entry["name"]: entry for entry in report.as_json(False)["programs"]}
    kinds = Counter(re.sub(r"layer\d+_|_\d+", "", name) for name in programs)
    assert kinds == {"conv": 44, "pre": 16, "post": 16, "attention": 32, "final": 1, "tower": 1}
    last = programs["layer29_conv_1"]["ops"], programs["layer29_conv_128"]["ops"]
    assert last[0] > last[1] and programs["final_1"]["rows"] == 1


@pytest.mark.parametrize("case", ["lfm2", "gemma4-small"])
def test_a_split_bundle_gives_the_very_logits_of_an_unsplit_one(built, case):
    with (
        lmcast.load(built(case)) as whole,
        lmcast.load(built(case, split="layers", chunk=50)) as split,
    ):
        assert np.array_equal(split.logits(IDS), whole.logits(IDS))
        options = {"max_tokens": 9, "ignore_eos": True}
        assert split.generate_batch([IDS, [1]], **options) == whole.generate_batch(
            [IDS, [1]], **options
        )


@pytest.mark.parametrize("case", ["lfm2-vl", "gemma4-both-ways", "mllama"])
def test_static_programs_on_a_device_serve_a_batch_with_images(built, case):
    prompts, options = (
        [asking(random_image(30, 21), "What?"), IDS],
        {"max_tokens": 9, "ignore_eos": True},
    )
    bundles = [
        built(case, "f32", device="onnx", context=256, chunk=50, split=s) for s in (None, "layers")
    ]
    with lmcast.load(bundles[0]) as whole, lmcast.load(bundles[1]) as split:
        assert relative_error(split.logits(prompts[0]), whole.logits(prompts[0])) < 1e-4
        assert split.generate_batch(prompts, **options) == whole.generate_batch(prompts, **options)


def test_only_the_programs_whose_weights_changed_are_compiled_again(checkpoint, tmp_path):
    def compiled():
        Counted.compiled.clear()
        lmcast.compile(
            checkpoint, tmp_path / "out", device="counted", split="layers", only="layer*"
        )
        return {name for segment in Counted.compiled for name in segment.constants}

    assert len(compiled()) > 10 and not compiled()
    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.1.input_layernorm.weight"] += 1
    assert compiled() == {"model.layers.1.input_layernorm.weight"}


def test_only_and_stop_after_write_some_programs_files(tiny, tmp_path, compiled):
    def files(source=tiny, **options):
        out = lmcast.compile(source, tmp_path / "out", split="layers", **options)
        return {str(p.relative_to(out)) for p in out.glob("*/*")}

    config = tiny / "config.json"
    assert files(config, only="layer0_p*_1", stop_after="graph") == {
        "layer0_pre_1/graph.txt",
        "layer0_post_1/graph.txt",
    }
    sources = files(config, only="final*", stop_after="source", device="opencl")
    assert any(re.fullmatch(r"final_1/0\.matvec_\w+\.cl", name) for name in sources)
    assert any(re.fullmatch(r"attention_1_128/0\..*\.o", n) for n in files(only="attention_1_128"))
    assert "final_1/0.model.onnx" in files(only=["final_1"], device="onnx")
    assert (
        "lm_head.weight"
        in json.loads((tmp_path / "out/final_1/device.json").read_text())["tensors"]
    )
    for options, cause in [
        ({"only": "head"}, "matches no program"),
        ({"stop_after": "link"}, "takes graph, source, compile"),
    ]:
        with pytest.raises(lmcast.UsageError, match=cause):
            files(**options)
    with pytest.raises(lmcast.UsageError, match="left alone"):
        lmcast.compile(tiny, compiled(), stop_after="graph")
