"""Whole models on the GPU devices, which here run on lavapipe, PoCL and a stand-in for CUDA."""

import subprocess
import sys
from dataclasses import replace
from zipfile import ZipFile

import msgspec
import numpy as np
import pytest

import lmcast
from lmcast.devices.gpu.devices import WebGpu
from lmcast.devices.gpu.launches import LaunchList, Scratch, Weights
from lmcast.kernels.gpu import tables
from lmcast.reports.profile.totals import Totals
from lmcast.runtime.runner import Loading, Runner
from tests.checkpoints import (
    editing_json,
    editing_tensors,
    random_ids,
    reference_logits,
    relative_error,
)
from tests.families import CASES, write_family
from tests.graphs import interpreted_logits, lowered, planned
from tests.marks import slow_unless
from tests.vision import ALL_VISION, asking, processed, random_image

IDS = random_ids(80)
SMALL = {"context": 128, "batch": 2, "chunk": 50}


def greedy(model, prompt, count=5, **options):
    return model.generate(prompt, max_tokens=count, ignore_eos=True, **options).tokens


def launch_lists(bundle):
    with ZipFile(bundle / "device.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".json")]
        return [msgspec.json.decode(archive.read(name), type=LaunchList) for name in names]


@pytest.mark.parametrize("case", [*CASES, *ALL_VISION])
def test_no_op_of_any_family_falls_back(family, case):
    programs = planned(family(case), device="cuda:sm_90").manifest.programs
    assert all(p.devices.keys() == {"cuda"} and p.launch_count == 1 for p in programs)


@pytest.mark.parametrize("case", slow_unless(["glm"], CASES))
def test_a_family_matches_transformers_in_prefill_and_decode(webgpu, built, family, case):
    with lmcast.load(built(case, "f32", device=webgpu, **SMALL)) as model:
        assert model._runner.manifest.programs[0].devices.keys() == {webgpu}
        assert relative_error(model.logits(IDS), reference_logits(family(case), IDS)) < 1e-3
        prompts = [IDS, IDS[40:]]
        answers = model.generate_batch(prompts, max_tokens=5, ignore_eos=True, logprobs=0)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference_logits(family(case), prompt + answer.tokens)[len(prompt) - 1 : -1]
        assert answer.tokens == logits.argmax(axis=1).tolist()
        expected = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
        found = np.array([entry.logprob for entry in answer.logprobs])
        assert np.abs(found - expected).max() < 1e-3 * np.ptp(logits)


@pytest.mark.parametrize("case", slow_unless([], ALL_VISION))
def test_a_tower_matches_transformers(webgpu, built, family, case):
    content = random_image(30, 21), "What?"
    ids, inputs = processed(case, *content)
    with lmcast.load(built(case, "f32", device=webgpu, chunk=50, context=256)) as model:
        found = model.logits(asking(*content))
    assert relative_error(found, reference_logits(family(case), ids, **inputs)) < 1e-3


@pytest.mark.slow
def test_opencl_runs_a_model_with_a_tower_in_work_groups_of_64(opencl, cli, family, tmp_path):
    """The bundle is compiled for groups of 128, so it is rebuilt."""
    random_image(30, 21).save(image := tmp_path / "image.png")
    lmcast.compile(family("lfm2-vl"), bundle := tmp_path / "bundle", quant="f32", device=opencl)
    command = "run", bundle, "--image", image, "-p", "What?", "--temp", 0, "-n", 8, "--ignore-eos"
    result = cli(*command, env={"POCL_MAX_WORK_GROUP_SIZE": "64"})
    assert result.returncode == 0, result.stderr
    assert result.stdout == cli(*command, "--device", "cpu").stdout


@pytest.mark.parametrize("case", slow_unless(["lfm2"], CASES))
def test_a_family_matches_transformers_with_pocls_own_settings(opencl, family, case, monkeypatch):
    """The other tests change those, to save time. Each length takes other kernels."""
    monkeypatch.delenv("POCL_WORK_GROUP_METHOD")
    lengths = 1, 10, 80
    expected = np.array([reference_logits(family(case), IDS[:length])[-1] for length in lengths])
    script = f"""if True:
        import sys, lmcast, numpy
        with lmcast.load({str(family(case))!r}, quant="f32", device="opencl", **{SMALL}) as model:
            found = [model.logits({IDS}[:length])[-1] for length in {lengths}]
        sys.stdout.buffer.write(numpy.array(found).tobytes())
    """
    found = np.frombuffer(subprocess.check_output([sys.executable, "-c", script]), np.float32)
    assert relative_error(found.reshape(3, -1), expected) < 1e-3


@pytest.mark.slow
def test_a_run_repeats_exactly_and_stays_close_to_the_cpu(cuda, built):
    with lmcast.load(built("gpt-oss", device=cuda, **SMALL), cache_tokens=0) as model:
        found = model.logits(IDS)
        assert np.array_equal(model.logits(IDS), found)
    with lmcast.load(built("gpt-oss")) as model:
        errors = np.abs(found - model.logits(IDS)).max(axis=1) / np.ptp(found)
    assert np.median(errors) < 0.02  # a rounding that tips a router changes a few rows much more


def test_a_greedy_step_is_one_graph_and_copies_back_one_token(imitation, built):
    with lmcast.load(built("gpt-oss", device="cuda", **SMALL), cache_tokens=0) as model:
        with_logits = greedy(model, IDS, 9, logprobs=0)
        counters = "graph_launches", "launches", "waits", "bytes_out", "bytes_in"
        (stream := model.stream(IDS, max_tokens=9, ignore_eos=True)).send(None)
        for name in counters:
            setattr(imitation, name, 0)
        assert [piece.tokens[0] for piece in stream] == with_logits[1:]
        *counts, sent = (getattr(imitation, name) / 8 for name in counters)
        assert counts == [1, 0, 1, 4]
        assert sent < 1500  # the columns of a chunk and one embedding, and no block table
    assert imitation.allocated == 0


def test_a_greedy_step_gives_no_suppressed_token_and_reports_overflow(cuda, checkpoint):
    options = {"quant": "f32", "kv": "f16", **SMALL}
    with lmcast.load(checkpoint, **options) as model:
        (first,) = greedy(model, IDS, 1)
    with editing_json(checkpoint / "generation_config.json") as config:
        config["suppress_tokens"] = [first]
    with (
        lmcast.load(checkpoint, **options) as cpu,
        lmcast.load(checkpoint, device=cuda, **options) as gpu,
    ):
        assert first not in greedy(gpu, IDS) == greedy(cpu, IDS)
    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.0.self_attn.k_proj.bias"][0] = 3e38
    with (
        lmcast.load(checkpoint, device=cuda, **options) as gpu,
        pytest.raises(lmcast.LmcastError, match="not finite"),
    ):
        greedy(gpu, IDS)


@pytest.mark.slow
def test_weights_and_scratch_are_cut_to_fit_small_buffers(webgpu, tmp_path, monkeypatch):
    limits = tables.WGSL_LEAST._replace(buffer_bytes=192 << 10)
    monkeypatch.setattr(WebGpu, "table", replace(tables.WGSL, limits=limits))
    sizes = {"vocab_size": 1500, "intermediate_size": 200, "num_hidden_layers": 1}
    source = write_family(tmp_path / "source", "mixtral", **sizes)
    bundle = lmcast.compile(
        source, tmp_path / "out", quant="f32", device=webgpu, **SMALL | {"chunk": 30}
    )
    (program,) = launch_lists(bundle)
    used = {x for launch in program.launches for x in launch.arguments}
    cut = " ".join(x.name for x in used if isinstance(x, Weights) and x.start)
    assert all(name in cut for name in ("embed", "experts", "head")) and Scratch(1) in used
    ids = [token * 4 for token in IDS]
    with lmcast.load(bundle) as model:
        assert relative_error(model.logits(ids), interpreted_logits(lowered(source), ids)) < 1e-4
        assert greedy(model, ids, 2)[1] == model.logits(ids + greedy(model, ids, 1))[-1].argmax()


def test_a_grid_too_long_for_one_dimension_is_folded(webgpu, built, family, monkeypatch):
    with lmcast.load(built("glm", "f32", device=webgpu, **SMALL)) as model:
        driver = model._runner.local.device._runtime.driver
        monkeypatch.setitem(driver._device.limits, "max-compute-workgroups-per-dimension", 37)
        assert relative_error(model.logits(IDS), reference_logits(family("glm"), IDS)) < 1e-3


def test_the_profile_has_a_line_for_each_kernel(imitation, built):
    runner = Runner(built("gpt-oss", device="cuda", **SMALL), Loading(profile=True))
    runner.logits(IDS)
    totals = Totals(runner.profile, runner.manifest).phases["prefill"]
    labels = {label for device, label, _ in totals if device == "cuda"}
    assert {"embed", "sink_attention"} <= labels and any("expert_matmul" in x for x in labels)
    assert all(total.seconds > 0 for total in totals.values())
