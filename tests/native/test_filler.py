"""The C runtime and the Python runtime write the same bytes to the inputs of each entry point."""

import ctypes

import numpy as np
import pytest

import lmcast
from lmcast.bundle.manifest import BUFFERS
from lmcast.ir.entry_points import MROPE_INPUTS, Entry, InputName
from lmcast.runtime.executors.recording import RecordingExecutor
from lmcast.runtime.runner import Loading, Runner
from tests.adapters import write_adapter
from tests.checkpoints import random_ids
from tests.families import SWITCH
from tests.native import unoptimised
from tests.native.calls import Info, Native
from tests.vision import asking, random_image


class ModelStart(ctypes.Structure):
    """The first members of `lmcast_model`, in `model.h`."""

    _fields_ = (("info", Info), ("buffers", ctypes.c_void_p * len(BUFFERS)))


def compared_inputs(native, manifest, runs):
    """Compare the inputs of each entry point's last run, and return their names."""
    address = ModelStart.from_address(native.model.value).buffers[BUFFERS.index("inputs")]
    in_c, names = ctypes.string_at(address, manifest.buffers["inputs"]), set()
    for entry, run in {run.entry: run for run in runs}.items():
        for name in run.inputs.keys() & set(InputName):
            tensor = manifest.tensors[manifest.entry_points[entry].inputs[name]]
            expected = run.inputs[name]
            found = np.frombuffer(in_c, expected.dtype, expected.size, tensor.offset)
            rows = slice(run.wanted if name.startswith("wanted") else run.rows)
            if (entry, name) == (Entry.STEP, InputName.EMBEDDINGS):  # the others are never read
                rows = np.flatnonzero(run.inputs[InputName.GIVEN][rows])
            assert found.reshape(expected.shape)[rows].tobytes() == expected[rows].tobytes(), name
            names.add(name)
    return names


def recorded(runner, prompt, adapter=None):
    runs = runner.engine.wrap_executor(RecordingExecutor).runs
    lmcast.Model(runner).generate(prompt, max_tokens=1, adapter=adapter)
    return runs


def test_both_fill_longrope_and_adapters_alike(family, tmp_path):
    lora = write_adapter(family("phi3"), tmp_path / "lora", target_modules=["o_proj", "lm_head"])
    with unoptimised():
        bundle = lmcast.compile(family("phi3"), tmp_path / "out", chunk=50, lora={"tuned": lora})
    native, runner, ids = Native(bundle), Runner(bundle), random_ids(SWITCH + 9)
    assert (native.call("restart", 1), native.feed(ids), native.call("step")) == (0, 0, 0)
    names = compared_inputs(native, runner.manifest, recorded(runner, ids, "tuned"))
    assert names >= {InputName.LONG_ROPE, InputName.ADAPTERS, InputName.WANTED_ADAPTERS}


@pytest.mark.parametrize(
    ("case", "special"),
    [
        ("gemma4-both-ways", {InputName.GIVEN, InputName.FIRSTS, InputName.LASTS}),
        ("mllama", {InputName.AFTER_IMAGE, InputName.FIRSTS, InputName.LASTS}),
        ("qwen3-vl", {InputName.EMBEDDINGS, *MROPE_INPUTS}),
    ],
)
def test_both_fill_images_alike(built, case, special):
    native = Native(bundle := built(case, "f32", chunk=50))
    width, height, rows = native.info.width, native.info.height, native.info.image_length
    runner = Runner(bundle, Loading(image_max_tokens=None if case == "mllama" else rows))
    images = [random_image(width, height), random_image(width, height).rotate(90)]
    prompt = asking("A", images[0], "B" * 12, images[1], "C")  # no chunk of 50 cuts an image
    ids, placeholder = runner.encode(prompt).tokens, runner.manifest.images.placeholder
    runs, names = recorded(runner, prompt), set()
    for step in (run for run in runs if run.entry is Entry.STEP):
        while (length := native.info.length) <= step.inputs[InputName.POSITIONS][step.rows - 1]:
            if ids[length] == placeholder:
                assert native.call("feed_pixels", images.pop(0).tobytes(), width, height) == 0
            else:
                assert native.feed([ids[length]]) == 0
        assert native.call("step") == 0
        names |= compared_inputs(native, runner.manifest, [step])
    names |= compared_inputs(native, runner.manifest, runs)
    assert names >= {*special, InputName.PIXELS}
