"""Sharded bundles, on real MPI processes."""

import contextlib
import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import lmcast
from lmcast.bundle.read import open_bundle
from lmcast.reports.traffic import traffic_of
from tests.adapters import merged_logits, write_adapter
from tests.checkpoints import random_ids, reference_logits, relative_error
from tests.marks import slow
from tests.vision import VISION, asking, processed, random_image

IDS = random_ids(150)
GREEDY = {"max_tokens": 20, "ignore_eos": True}
RUN = sys.executable, "-m", "lmcast", "run"


def mpiexec(*parts):
    program = Path(sysconfig.get_path("scripts"), "mpiexec")
    return subprocess.run(
        [program, *map(str, parts)], capture_output=True, encoding="utf-8", timeout=120
    )


@pytest.mark.parametrize(
    ("case", "shards"),
    [
        ("qwen2", 2),
        ("gemma4-both-ways", 3),
        ("lfm2-vl", 2),
        ("mllama", 3),
        slow("gpt-oss", 3),
        slow("glm", 2),
    ],
)
def test_shards_match_transformers_and_give_the_tokens_of_one(family, built, case, shards):
    prompt, ids, inputs = IDS, IDS, {}
    if case in VISION:
        content = "Before ", random_image(40, 101), " between ", random_image(30, 21), " and after."
        prompt, (ids, inputs) = asking(*content), processed(case, *content)
    whole, prompts = lmcast.load(built(case, "f32", chunk=50)), [prompt, IDS[:70], IDS[:3], prompt]
    with lmcast.load(built(case, "f32", chunk=50, shards=shards)) as model:
        expected = reference_logits(family(case), ids, **inputs)
        assert relative_error(model.logits(prompt), expected) < 1e-4
        assert relative_error(model.hidden_states(prompt), whole.hidden_states(prompt)) < 1e-4
        assert model.generate_batch(prompts, **GREEDY) == whole.generate_batch(prompts, **GREEDY)


def test_shards_take_an_adapter_and_a_device(tiny, tmp_path):
    adapter = write_adapter(tiny, tmp_path / "a", target_modules="all-linear")
    options = {"quant": "f32", "lora": {"a": adapter}, "device": "onnx", "shards": 2}
    with lmcast.load(lmcast.compile(tiny, tmp_path / "out", **options)) as model:
        found = model.logits(IDS, adapter="a")
    assert relative_error(found, merged_logits(tiny, adapter, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("device", "split"),
    [
        ("npu", None),
        slow("npu", "layers"),
        slow("webgpu", None),
        slow("opencl", None),
    ],
)
def test_a_cache_that_is_split_by_position_stays_on_the_device(built, request, device, split):
    options = {"device": device, "split": split, "batch": 2, "chunk": 24, "context": 192}
    options |= {"activations": "float"}
    if device != "npu":
        request.getfixturevalue(device)
    bundle, prompts = built("gemma4-31b", "f16", shards=3, **options), [IDS[:100], IDS[:3]]
    manifest = open_bundle(bundle).manifest
    places = {(op.op, launch.device) for launch in manifest.launches for op in launch.ops}
    assert {where for op, where in places if op.endswith("_attention")} == {device, "ranks"}
    assert ("partial_attention", device) in places and not manifest.buffers["state"]
    with lmcast.load(bundle) as model, lmcast.load(built("gemma4-31b", "f16")) as whole:
        assert relative_error(model.logits(IDS[:100]), whole.logits(IDS[:100])) < 5e-3
        assert model.generate_batch(prompts, **GREEDY) == whole.generate_batch(prompts, **GREEDY)


@pytest.mark.slow
def test_a_device_with_links_takes_the_collectives(built, cli):
    bundle = built("gemma4-small", "f32", chunk=50, shards=3, device="linked")
    manifest = open_bundle(bundle).manifest
    places = {(op.op, launch.device) for launch in manifest.launches for op in launch.ops}
    assert {("all_reduce", "linked"), ("merge_attention", "linked")} <= places
    assert {op for op, where in places if where == "ranks"} == {
        *("gather_columns", "in_range", "local_addresses")
    }
    assert traffic_of(manifest, 1).collectives > 2 * (len(manifest.layers) - 1)
    with lmcast.load(bundle) as model, lmcast.load(built("gemma4-small", "f32")) as whole:
        assert relative_error(model.logits(IDS), whole.logits(IDS)) < 1e-4
        assert model.generate(IDS, **GREEDY).tokens == whole.generate(IDS, **GREEDY).tokens
    assert cli("verify", bundle, "--against", "cpu").returncode == 0
    loose = cli("run", bundle, "--device", "linked:2", "-p", "abc")
    assert loose.returncode == 1 and "on rank 2, the device linked" in loose.stderr


def test_the_users_mpiexec_gives_the_same_answer(cli, built):
    arguments = built("qwen2", "f32", chunk=50, shards=2), "-p", "abc", "-n", 9, "--temp", 0
    launched = mpiexec("-n", 2, *RUN, *arguments)
    assert (launched.returncode, launched.stdout) == (0, cli("run", *arguments).stdout)


def test_the_wrong_ranks_or_bundles_are_refused_at_the_start(built, tmp_path):
    right, other = (built(case, "f32", chunk=50, shards=2) for case in ("qwen2", "lfm2-vl"))
    for bundles, cause in (
        ([right] * 3, "the number of ranks is 3"),
        ([right, other], "rank 1 has another bundle"),
        ([right, built("qwen2", "f32", chunk=50)], "has no shards"),
    ):
        parts = [part for bundle in bundles for part in (":", "-n", 1, *RUN, bundle, "-p", "a")]
        result = mpiexec(*parts[1:])
        assert (result.returncode, result.stdout, cause in result.stderr) == (1, "", True)
    mixed = shutil.copytree(right, tmp_path / "mixed")
    shutil.copytree(other / "rank-1", mixed / "rank-1", dirs_exist_ok=True)
    with pytest.raises(lmcast.LmcastError, match="rank-1 is from another bundle"):
        lmcast.load(mixed)


def running(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (word.encode() in path.read_bytes())
    return found


@pytest.mark.parametrize("victim", ["first", "other"])
def test_a_killed_rank_ends_the_job_and_leaves_nothing(built, tmp_path, victim):
    bundle = shutil.copytree(built("qwen2", "f32", chunk=50, shards=2), tmp_path / "bundle")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*RUN, bundle], **pipes) as chat:
        assert chat.stderr.readline().startswith("load")
        (launcher,) = psutil.Process(chat.pid).children()
        (other,) = launcher.children()
        os.kill(chat.pid if victim == "first" else other.pid, signal.SIGKILL)
        assert chat.wait(60) != 0
        assert victim == "first" or "error: rank 1" in chat.stderr.read()
    for _ in range(600):
        if not running(str(bundle)):
            return
        time.sleep(0.1)
    pytest.fail("a rank is still running")


def listening(processes):
    """Return the address of each TCP socket that listens, and of each UDP socket."""
    sockets = (
        connection for process in processes for connection in process.net_connections("inet")
    )
    return {connection.laddr.ip for connection in sockets if not connection.raddr}


@pytest.mark.parametrize("is_launched", [False, True], ids=["by lmcast", "by mpiexec"])
def test_shards_on_one_host_listen_on_the_loopback_only(built, is_launched):
    command = [*RUN, built("qwen2", "f32", chunk=50, shards=2)]
    launcher = [Path(sysconfig.get_path("scripts"), "mpiexec.gforker"), "-n", "2"] * is_launched
    # An earlier test may have left its settings here. The usual mpiexec has a port of its own.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("UCX_", "FI_", "MPIR_"))}
    env |= {"MPI_LOCALNRANKS": "2"} if is_launched else {"MPIEXEC_USE_PORT": "1"}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with psutil.Popen([*launcher, *command], env=env, **pipes) as chat:
        assert chat.stderr.readline().startswith("load")
        job = [chat, *chat.children(recursive=True)]
        addresses = listening(job)
        chat.communicate("", 60)
    assert (len(job), chat.returncode) == (3, 0)
    assert [ip for ip in addresses if not ipaddress.ip_address(ip).is_loopback] == []


def test_compiling_again_replaces_the_ranks_folders_but_not_a_users_file(family, built, tmp_path):
    bundle = shutil.copytree(built("qwen2", "f32", chunk=50, shards=2), tmp_path / "bundle")
    (notes := bundle / "rank-1" / "notes.txt").write_text("mine")
    with pytest.raises(lmcast.UsageError, match=r"notes\.txt"):
        lmcast.compile(family("qwen2"), bundle, quant="f32", chunk=50)
    notes.unlink()
    lmcast.compile(family("qwen2"), bundle, quant="f32", chunk=50)
    assert np.isfinite(lmcast.load(bundle).logits(IDS)).all() and not notes.parent.exists()


def test_a_rank_that_cannot_start_is_an_error(cli, built, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'follower' in str(sys.orig_argv): os._exit(3)"
    )
    env = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    result = cli("run", built("qwen2", "f32", chunk=50, shards=2), "-p", "a", env=env)
    assert (result.returncode, "a rank ended" in result.stderr) == (1, True)
