"""Whole compiles: their defaults, their failures, the caches and the choice of C compiler."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import lmcast
from lmcast import LmcastError, SourceError, UsageError
from lmcast.bundle.read import open_bundle
from lmcast.cache import BuildCache
from lmcast.compiler.options import Options
from lmcast.kernels.cpu.targets import TABLES
from lmcast.native.toolchain import Toolchain
from tests.checkpoints import editing_json, editing_tensors, relative_error


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def compiler_runs(monkeypatch):
    """Record the output of each run of the C compiler, as it happens."""
    runs, run = [], Toolchain._run

    def counted(self, files, arguments, output):
        runs.append(output)
        return run(self, files, arguments, output)

    monkeypatch.setattr(Toolchain, "_run", counted)
    return runs


def test_the_defaults_follow_the_model():
    def settle(parameters, trained_context, **given):
        return Options(**given).resolve(Options(**given).limits(trained_context), parameters, False)

    small, large = settle(10**8, 8192), settle(10**9, 2048)
    assert (small.quant, small.kv, small.context, small.batch) == ("int8", "f16", 4096, 8)
    assert (large.quant, large.context) == ("int4", 2048)
    assert settle(1, 1, quant="f32").kv == "f32"
    with pytest.warns(UserWarning, match="past the model's own 2048"):
        assert settle(1, 2048, context=4096).context == 4096


def test_there_is_a_program_for_each_power_of_two_the_batch_and_the_chunk(compiled):
    programs = open_bundle(compiled(batch=11, chunk=16)).manifest.programs
    assert [program.name for program in programs] == [f"step_{n}" for n in (1, 2, 4, 8, 11, 16)]
    assert programs[0].scratch < programs[-1].scratch


@pytest.mark.parametrize(
    "option",
    [
        {"quant": "int3"},
        {"group": 48},
        {"context": -1},
        {"context": 10**12},
        {"target": "z80"},
        {"qant": "f32"},
    ],
)
def test_a_bad_option_is_refused_by_name(tiny, tmp_path, option):
    with pytest.raises(UsageError, match=next(iter(option))):
        lmcast.compile(tiny, tmp_path / "out", **option)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_bad_weight_is_named_and_the_old_bundle_stays(checkpoint, bundle, value, cause):
    before, name = contents(bundle), "model.layers.1.mlp.up_proj.weight"
    with editing_tensors(checkpoint) as tensors:
        tensors[name][100, 71] = value
    with pytest.raises(SourceError, match=f"{name} .*{cause}"):
        lmcast.compile(checkpoint, bundle, quant="int4")
    assert contents(bundle) == before
    assert sorted(path.name for path in bundle.parent.iterdir()) == ["bundle", "checkpoint"]


def test_a_wrong_kernel_is_never_published(tiny, tmp_path, monkeypatch):
    wrong = replace(TABLES["portable"], instructions={"fma_f32x4": "({0} * {1} - {2})"})
    monkeypatch.setitem(TABLES, "portable", wrong)
    with pytest.raises(LmcastError, match=r"the kernel .* gives a wrong"):
        lmcast.compile(tiny, tmp_path / "out", quant="f32", target="portable")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("noticed", ["beforehand", "while writing"])
def test_a_full_disk_is_named_and_the_old_bundle_stays(tiny, bundle, monkeypatch, noticed):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, usage = contents(bundle), shutil.disk_usage(bundle)
    if noticed == "beforehand":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    else:
        monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(LmcastError, match=r"disk is (too )?full"):
        lmcast.compile(tiny, bundle, quant="int4")
    assert contents(bundle) == before
    assert list(bundle.parent.iterdir()) == [bundle]


def test_a_killed_compile_keeps_the_old_bundle_and_resumes(
    tiny, bundle, tmp_path, monkeypatch, compiler_runs
):
    monkeypatch.setenv("LMCAST_CACHE", str(tmp_path / "cache"))
    script = """
import itertools, os, signal, sys, lmcast
from lmcast.native.toolchain import Toolchain
run, count = Toolchain._run, itertools.count()
Toolchain._run = lambda *a: run(*a) if next(count) < 5 else os.kill(os.getpid(), signal.SIGKILL)
lmcast.compile(sys.argv[1], sys.argv[2], quant="f32", jobs=1)
"""
    before = contents(bundle)
    assert (
        subprocess.run([sys.executable, "-c", script, tiny, bundle]).returncode == -signal.SIGKILL
    )
    assert contents(bundle) == before
    assert list(tmp_path.glob(".lmcast-draft-*"))

    lmcast.compile(tiny, bundle, quant="f32")
    built = [p for p in (tmp_path / "cache/kernels").iterdir() if b"\x7fELF" in p.read_bytes()[:99]]
    assert len(compiler_runs) == len(built) - 5
    assert not list(tmp_path.glob(".lmcast-draft-*"))


def test_a_warm_cache_needs_no_c_compiler_and_gives_the_same_bytes(
    tiny, bundle, tmp_path, compiler_runs
):
    assert contents(lmcast.compile(tiny, tmp_path / "again", quant="int4", jobs=3)) == contents(
        bundle
    )
    assert compiler_runs == []


def test_a_damaged_cache_entry_is_built_again(tmp_path):
    cache = BuildCache(tmp_path)
    assert cache.fetch("key", lambda: b"first") == cache.fetch("key", lambda: b"second") == b"first"
    (tmp_path / "key").write_bytes((tmp_path / "key").read_bytes()[:-1])
    assert cache.fetch("key", lambda: b"third") == b"third"


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_cc_overrides_the_built_in_compiler(tiny, model, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    built = lmcast.compile(tiny, tmp_path / "out", quant="int4")
    assert b"GCC: (" in next(built.glob("*.so")).read_bytes()
    assert relative_error(lmcast.load(built).logits("abcdef"), model.logits("abcdef")) < 1e-6


def test_a_cc_that_does_not_exist_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(LmcastError, match=r"\$CC names \(no-such-compiler\)"):
        lmcast.compile(tiny, tmp_path / "out")


def test_a_source_is_compiled_once_and_again_when_it_changes_or_its_bundle_is_damaged(
    checkpoint, private_cache
):
    def bundles():
        return {path: path.stat().st_ino for path in private_cache.glob("bundles/checkpoint-*")}

    earlier = bundles().keys()
    logits = lmcast.load(checkpoint, quant="int4").logits("abc")
    (first,), known = bundles().keys() - earlier, bundles()
    lmcast.load(checkpoint, quant="int4")
    assert bundles() == known
    (first / "weights.bin").write_bytes(b"")
    assert np.array_equal(lmcast.load(checkpoint, quant="int4").logits("abc"), logits)
    with editing_json(checkpoint / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = 3.0
    assert not np.array_equal(lmcast.load(checkpoint, quant="int4").logits("abc"), logits)


def test_a_checkpoint_without_a_tokenizer_takes_token_ids(checkpoint, model, tmp_path):
    (checkpoint / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="only token ids"):
        bare = lmcast.load(lmcast.compile(checkpoint, tmp_path / "out", quant="int4"))
    assert bare.generate([1, 2], max_tokens=5).tokens == model.generate([1, 2], max_tokens=5).tokens
    with pytest.raises(UsageError, match="only token ids"):
        bare.generate("text")
