"""Building a bundle from another: the same results as a fresh compile, with no checkpoint."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lmcast
from lmcast import BundleError, UsageError
from lmcast.bundle import index
from lmcast.bundle.read import open_bundle
from lmcast.compiler.lowering import lower
from lmcast.compiler.options import read_options
from lmcast.compiler.rebuild import rebuild_inputs, rebuild_options
from lmcast.compiler.weight_files import moved
from lmcast.families.opening import open_source
from lmcast.formats import Grouped
from lmcast.ir.leaves import Constant
from lmcast.ir.memory import size_of
from lmcast.plan.memory import aligned
from lmcast.plan.slabs import slabs_of
from tests.adapters import write_adapter
from tests.checkpoints import editing_tensors, random_ids, write_llama
from tests.converted import write_blocky
from tests.families import FAMILIES
from tests.genai import write_genai
from tests.marks import slow_unless
from tests.native import unoptimised
from tests.sources.test_packed import GPTQ, write_packed
from tests.test_ranges import rebalance
from tests.vision import VISION

IDS = random_ids(40)


def logits(folder, adapter=None):
    with lmcast.load(folder, threads=1) as model:
        return model.logits(IDS, adapter=adapter)


def compile_quickly(source, folder, **options):
    with unoptimised():
        return lmcast.compile(source, folder, **options)


def shares_weights(one, other):
    return (one / "weights.bin").samefile(other / "weights.bin")


@pytest.fixture
def no_rounding(monkeypatch):
    """A function after whose call it is an error to quantise any weight."""
    return lambda: monkeypatch.setattr(Grouped, "encode", lambda *_: pytest.fail("it rounded"))


def assert_lowers_as_its_source(source, folder, first, **changes):
    """Check that a bundle and its source give the same graphs and constants, under new options."""
    bundle = open_bundle(folder)
    options = rebuild_options(bundle, changes)
    rebuilt = lower(rebuild_inputs(bundle, options).checkpoint, options)
    fresh = lower(open_source(source), read_options(first | changes))
    assert (rebuilt.settings, rebuilt.images) == (fresh.settings, fresh.images)
    assert rebuilt.graphs.keys() == fresh.graphs.keys()
    for entry, graph in fresh.graphs.items():
        assert str(rebuilt.graphs[entry]) == str(graph)
        for found, expected in zip(rebuilt.graphs[entry].tensors, graph.tensors, strict=True):
            if isinstance(expected.op, Constant):
                assert np.array_equal(found.op.evaluate([]), expected.op.evaluate([]))
                for one, other in zip(slabs_of(found), slabs_of(expected), strict=True):
                    assert np.array_equal(one.encode(), other.encode()), expected.op.name


@pytest.mark.parametrize(
    "case",
    slow_unless(["phi3", "gemma4-small", "lfm2-vl", "mllama"], [*FAMILIES, *VISION]),
)
def test_every_family_lowers_from_its_bundle_as_from_its_source(family, built, case):
    assert_lowers_as_its_source(family(case), built(case), {"quant": "int4"}, kv="int8", context=33)


def _gguf(folder):
    return write_blocky(folder / "model.gguf"), {}


def _gptq_in_activation_order(folder):
    write_packed(folder / "source", **GPTQ, desc_act=True)
    return folder / "source", {}


def _genai(folder):
    return write_genai(folder / "source", folder / "genai"), {}


def _tied_but_stored_apart(folder):
    source = write_llama(folder / "source", tie_word_embeddings=True)
    with editing_tensors(source) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * 2
    return source, {}


def _rescaled(folder):
    source = rebalance(write_llama(folder / "source"), ("v_proj", "o_proj", 24))
    return source, {"kv": "f32"}  # so the bundle itself has no gains


def _adapted(folder):
    source, lora = write_llama(folder / "source"), {}
    for rank, modules in ((3, ["q_proj", "embed_tokens"]), (5, ["q_proj", "down_proj"])):
        path = folder / f"rank-{rank}"
        lora[path.name] = write_adapter(source, path, rank, r=rank, target_modules=modules)
    return source, {"lora": lora}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "write", [_gguf, _gptq_in_activation_order, _genai, _tied_but_stored_apart, _rescaled, _adapted]
)
def test_every_kind_of_source_lowers_from_its_bundle_as_from_itself(tmp_path, write):
    source, options = write(tmp_path)
    bundle = compile_quickly(source, tmp_path / "bundle", **options)
    assert_lowers_as_its_source(source, bundle, options, kv="int8", activations="float")


def test_a_rebuild_needs_no_checkpoint_and_gives_the_logits_of_a_fresh_compile(
    checkpoint, compiled, tmp_path, no_rounding
):
    expected = logits(compiled(kv="int8"))
    first = lmcast.compile(checkpoint, tmp_path / "first", quant="int4", chunk=16)
    shutil.rmtree(checkpoint)
    no_rounding()
    second = lmcast.compile(first, tmp_path / "second", kv="int8")
    assert np.array_equal(logits(second), expected)
    assert not np.array_equal(logits(first), expected)
    assert shares_weights(first, second)
    old, new = (open_bundle(folder).manifest for folder in (first, second))
    assert (new.settings, new.source) == (old.settings.changed(kv="int8"), old.source)


def test_programs_follow_weights_that_are_stored_in_another_order(tiny, tmp_path, monkeypatch):
    def reversed_weights(planned, *_):
        plan, size = planned.plan, planned.plan.sizes["weights"]
        constants = (t for t in plan.places if isinstance(t.op, Constant))
        ends = {t.op.name: plan.places[t].offset + aligned(size_of(t)) for t in constants}
        return replace(planned, plan=moved(plan, {n: size - end for n, end in ends.items()})), {}

    expected = compile_quickly(tiny, tmp_path / "expected")
    with monkeypatch.context() as patch:  # as another release might lay them out
        patch.setattr("lmcast.compiler.pipeline.link_weights", reversed_weights)
        first = compile_quickly(tiny, tmp_path / "first")
    assert (first / "weights.bin").read_bytes() != (expected / "weights.bin").read_bytes()
    second = compile_quickly(first, tmp_path / "second")
    assert shares_weights(first, second)
    assert np.array_equal(logits(second), logits(expected))


def test_calibrated_and_sized_weights_are_kept_with_their_recipe(tiny, compiled, tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps. " * 8)
    size = open_bundle(compiled()).manifest.sizes["weights"]
    with pytest.warns(UserWarning, match="only"):
        first = compile_quickly(tiny, tmp_path / "first", calibrate=text, size=size)
    second = compile_quickly(first, tmp_path / "second", chunk=7)
    assert shares_weights(first, second)
    assert np.array_equal(logits(second), logits(first))
    assert (second / "recipe.toml").read_text() == (first / "recipe.toml").read_text()
    old, new = (open_bundle(folder).manifest for folder in (first, second))
    assert (new.settings, new.source) == (old.settings.changed(chunk=7), old.source)


def test_opencl_reads_the_same_file_and_leads_back_to_the_cpu(
    bundle, compiled, tmp_path, opencl, no_rounding
):
    expected = logits(compiled(device=opencl))
    no_rounding()
    on_device = lmcast.compile(bundle, tmp_path / "device", device=opencl)
    assert (on_device / "device.bin").samefile(bundle / "weights.bin")
    assert np.array_equal(logits(on_device), expected)
    for name, source in (("linked", on_device), ("fresh", compiled(device=opencl))):
        copy = shutil.copytree(source, tmp_path / name)
        assert np.array_equal(logits(lmcast.compile(copy, copy, device="cpu")), logits(bundle))


@pytest.mark.parametrize("options", [{"device": "onnx"}, {"device": "npu"}, {"shards": 2}])
def test_other_packings_can_be_built_but_not_built_from(compiled, tmp_path, options, no_rounding):
    bundle, fresh = compiled(quant="int8"), compiled(quant="int8", **options)
    no_rounding()
    rebuilt = lmcast.compile(bundle, tmp_path / "rebuilt", **options)
    assert open_bundle(rebuilt).identity == open_bundle(fresh).identity
    with pytest.raises(UsageError, match=r"cannot be rebuilt.*(device|shards).*from its source"):
        lmcast.compile(rebuilt, tmp_path / "other", kv="int8")


@pytest.mark.parametrize(
    "options",
    [{"quant": "int8"}, {"group": 64}, {"calibrate": True}, {"size": "1MB"}],
)
def test_an_option_that_changes_the_weights_is_refused(compiled, tmp_path, options):
    (name,) = options
    with pytest.raises(UsageError, match=f"--{name} would change its weights.*bundle's source"):
        lmcast.compile(compiled(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_tower_cannot_be_left_out_of_a_bundle(built, tmp_path):
    with pytest.raises(UsageError, match="--images 0 would change its weights"):
        lmcast.compile(built("idefics3"), tmp_path / "out", images=0)


def test_a_bundle_of_format_1_is_refused_with_the_remedy(tmp_path):
    old = Path(__file__).parents[1] / "release" / "bundle-1"
    with pytest.raises(UsageError, match=r"format 1.*compile it again from its source"):
        lmcast.compile(old, tmp_path / "out", kv="int8")


def test_weights_of_another_index_version_are_refused(compiled, tmp_path, monkeypatch):
    source = compiled()
    monkeypatch.setattr(index, "INDEX_VERSION", index.INDEX_VERSION + 1)
    with pytest.raises(UsageError, match="stored its weights in another way"):
        lmcast.compile(source, tmp_path / "out")


def test_damaged_weights_are_never_given_a_new_checksum(bundle, tmp_path):
    content = bytearray((bundle / "weights.bin").read_bytes())
    content[1000] ^= 1
    (bundle / "weights.bin").write_bytes(content)
    with pytest.raises(BundleError, match=r"weights\.bin does not match its checksum"):
        lmcast.compile(bundle, tmp_path / "out", kv="int8")


def test_a_bundle_is_rebuilt_onto_itself_while_it_runs(bundle, compiled):
    with lmcast.load(bundle, threads=1) as model:
        lmcast.compile(bundle, bundle, kv="int8", quant="int4")
        assert np.array_equal(model.logits(IDS), logits(compiled()))
    assert np.array_equal(logits(bundle), logits(compiled(kv="int8")))


def test_weights_are_copied_where_they_cannot_be_linked(bundle, compiled, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    expected = compiled(kv="int8")
    monkeypatch.setattr(os, "link", refuse)
    copy = lmcast.compile(bundle, tmp_path / "copy", kv="int8")
    assert not shares_weights(bundle, copy)
    assert open_bundle(copy).identity == open_bundle(expected).identity


def test_shared_weights_are_read_only_and_outlive_either_bundle(bundle, compiled, tiny, tmp_path):
    other = lmcast.compile(bundle, tmp_path / "other")
    assert not (other / "weights.bin").stat().st_mode & 0o222
    lmcast.compile(tiny, bundle, quant="int8")
    assert np.array_equal(logits(other), logits(compiled()))


def test_a_private_rebuild_leaves_a_public_bundle_readable(bundle, tmp_path):
    for path in (bundle, *bundle.iterdir()):
        path.chmod(0o755)
    (private := tmp_path / "private").mkdir(0o700)
    lmcast.compile(bundle, private)
    assert shares_weights(bundle, private)
    assert not private.stat().st_mode & 0o077
    assert (bundle / "weights.bin").stat().st_mode & 0o044 == 0o044


def test_the_rebuild_of_a_private_bundle_is_private(bundle, tmp_path):
    bundle.chmod(0o700)
    assert not lmcast.compile(bundle, tmp_path / "other").stat().st_mode & 0o077


def test_a_size_given_with_a_rebuild_wins_over_the_bundles_own(checkpoint, tmp_path):
    folder = compile_quickly(checkpoint, tmp_path / "small", context=64, kv_tokens=100)
    with unoptimised(), lmcast.load(folder, threads=1, kv="int8", context=256) as model:
        assert model.context == 256
    options = rebuild_options(open_bundle(folder), {"memory": "1GB"})
    assert (options.context, options.kv_tokens) == (64, None)


def test_a_new_link_to_a_file_that_is_being_read_is_no_change(checkpoint, tmp_path):
    folder = compile_quickly(checkpoint, tmp_path / "bundle")
    with open_bundle(folder).checked("weights.bin") as path:
        os.link(path, tmp_path / "link")
    assert path.stat().st_nlink == 2
