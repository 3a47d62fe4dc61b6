"""Tests the context, the KV pool and the batch that are chosen when a bundle is loaded."""

import json
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lmcast
from lmcast.api import manifest_of
from lmcast.bundle.fitting import DeviceRoom, SizeOptions, fit
from lmcast.bundle.sizes import Sizes, resized
from lmcast.native import host
from lmcast.units import read_count
from tests.checkpoints import random_ids, write_llama
from tests.families import FAMILIES, WINDOW
from tests.marks import slow
from tests.native.calls import Native
from tests.vision import VISION, asking, random_image

GB = 10**9
RELEASED = Path(__file__).parents[1] / "release" / "bundle-1"

# The shape of Phi-3.5 mini, whose KV cache takes 393 kB for each token.
LARGE = {
    "model_type": "phi3",
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "sliding_window": 262144,
    "rope_theta": 1e4,
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Return a function that plans the large model with some compile options."""
    (path := tmp_path_factory.mktemp("large") / "config.json").write_text(json.dumps(LARGE))
    return cache(lambda **options: manifest_of(path, options))


def fitted(manifest, free, **asked):
    return fit(manifest, SizeOptions.read(asked), free, "the model")


def total(manifest):
    return sum(manifest.buffers.values())


@pytest.mark.parametrize("case", [*FAMILIES, *VISION])
def test_resizing_gives_the_layout_of_a_compile_for_those_sizes(family, case):
    first = manifest_of(family(case), {"context": 100, "quant": "f32"})
    for context, kv_tokens in ((WINDOW - 5, 64), (600, 700)):
        options = {"context": context, "kv_tokens": kv_tokens, "quant": "f32"}
        expected = manifest_of(family(case), options)
        found = resized(first, Sizes(context, expected.settings.kv_tokens, 8, resume_points=True))
        for part in ("buffers", "state", "tensors", "programs"):
            assert getattr(found, part) == getattr(expected, part), part
        assert [x.kernel for x in found.launches] == [x.kernel for x in expected.launches]


@pytest.mark.parametrize("ngl", [slow(-1), 1])
def test_an_opencl_bundle_takes_its_sizes_at_load_time(built, ngl):
    options = {"device": "opencl", "ngl": ngl}
    bundle, ids = built("gemma3", "f32", context=64, **options), random_ids(200)
    with lmcast.load(built("gemma3", "f32", context=200, **options)) as model:
        expected = model.logits(ids)
    with lmcast.load(bundle, context=300, batch=2) as model:
        assert model.context == 300
        assert (model.logits(ids) == expected).all()


def test_a_devices_own_memory_bounds_the_default_context(large):
    manifest = large(device="opencl:memory=1TB")
    roomy, tight = (
        fit(manifest, SizeOptions(), 200 * GB, "it", DeviceRoom(n * GB)) for n in (150, 4)
    )
    assert (roomy.manifest.settings.context, roomy.notes) == (131072, ())
    assert 3.9 * GB < sum(tight.manifest.device.buffers.values()) <= 4 * GB
    assert "fits the device's memory" in tight.notes[0]


def test_a_gpu_with_memory_of_its_own_does_not_need_the_hosts(large):
    manifest = large(device="cuda:sm_90")
    apart, shared = (
        fit(manifest, SizeOptions(), 8 * GB, "it", DeviceRoom(150 * GB, None, is_shared))
        for is_shared in (False, True)
    )
    assert (apart.manifest.settings.context, apart.notes) == (131072, ())
    assert shared.manifest.settings.context < 131072 and not apart.maps_weights


def test_no_cache_passes_the_size_of_a_buffer(large):
    room = DeviceRoom(150 * GB, largest=128 << 20)
    device = fit(large(device="cuda:sm_90"), SizeOptions(), 200 * GB, "it", room).manifest.device
    assert 127 << 20 < max(t.size for t in device.tensors_in("state").values()) <= 128 << 20


@pytest.mark.parametrize(
    "case", ["mistral", "phi3", "gemma3", "lfm2", "gemma4-both-ways", "mllama"]
)
def test_the_logits_do_not_depend_on_the_sizes(built, case):
    bundle, ids = built(case, "f32", chunk=50), random_ids(600)
    image = [asking("Look: ", random_image(30, 20))] * (case in VISION)
    with lmcast.load(bundle, threads=2) as model:
        assert model.context == 640
        expected = [(p, model.logits(p)) for p in (ids[:30], ids[:100], ids, *image)]
        answer = model.generate(ids[:20], max_tokens=12, temperature=0, ignore_eos=True).tokens
    for sizes in ({"context": 32, "kv_tokens": 32}, {"context": 100}, {"context": 0, "batch": 1}):
        with lmcast.load(bundle, threads=2, **sizes) as model:
            assert model.context == (sizes["context"] or 640)
            for prompt, logits in expected:
                if len(logits) <= model.context:
                    assert np.array_equal(model.logits(prompt), logits)
            greedy = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
            assert [r.tokens for r in model.generate_batch([ids[:20]] * 3, **greedy)] == [
                answer
            ] * 3


def test_a_bundle_takes_a_longer_context_than_it_was_compiled_with(tmp_path):
    source, ids = write_llama(tmp_path / "source", max_position_embeddings=8192), random_ids(6000)
    short = lmcast.compile(source, tmp_path / "short", context=64)
    long = lmcast.compile(source, tmp_path / "long", context="8k")
    greedy = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 3}
    with lmcast.load(short, context="8k", threads=2) as one, lmcast.load(long, threads=1) as other:
        assert one.generate(ids, **greedy).logprobs == other.generate(ids, **greedy).logprobs
        expected = other.logits(ids[:700])[-1]
    with lmcast.load(short) as model:
        assert model.context == 64

    native = Native(short, context=700)
    assert (native.info.context, native.feed(ids[:699]), native.call("step")) == (700, 0, 0)
    assert native.feed(ids[699:700]) == 0
    assert np.array_equal(native.step(), expected)
    assert native.feed([1]) == -7
    assert Native(short).info.context == 64
    assert Native(short, context=8193).status == -1

    needed = total(manifest_of(short, {"context": 4000, "batch": 1}))
    assert 3000 < Native(long, memory=needed).info.context <= 4000
    assert Native(short, memory=needed, context=8000).status == -2


def test_by_default_a_model_gets_its_own_context_if_that_fits(large):
    chosen = fitted(large(), 1000 * GB)
    assert chosen.manifest.settings.context == 131072
    assert chosen.manifest.settings.kv_tokens == 8 * 131072
    assert (chosen.notes, chosen.maps_weights) == ((), False)


def test_the_pool_shrinks_to_the_free_memory_before_the_context_does(large):
    chosen = fitted(large(), 100 * GB)
    assert chosen.manifest.settings.context == 131072
    assert 90 * GB < total(chosen.manifest) < 100 * GB

    chosen = fitted(large(), 8 * GB)
    assert 7 * GB < total(chosen.manifest) < 7.5 * GB
    assert f"the context is {chosen.manifest.settings.context} tokens" in chosen.notes[0]


def test_a_value_at_load_wins_over_one_at_compile_and_that_over_what_fits(large):
    compiled = large(context=2048, kv_tokens=4096)
    sizes = lambda **asked: fitted(compiled, 100 * GB, **asked).manifest.settings  # noqa: E731
    assert (sizes().context, sizes().kv_tokens) == (2048, 4096)
    assert (sizes(kv_tokens="8k").context, sizes(kv_tokens="8k").kv_tokens) == (2048, 8192)
    assert (sizes(context="32k").context, sizes(context="32k").kv_tokens) == (32768, 32768)
    assert sizes(kv_tokens=1000).context == 1000

    budgeted = large(memory="5GB")
    assert 4.9 * GB < total(fitted(budgeted, 100 * GB).manifest) <= 5 * GB
    assert 9.9 * GB < total(fitted(budgeted, 100 * GB, memory="10GB").manifest) <= 10 * GB
    assert fitted(budgeted, 100 * GB, context="32k").manifest.settings.kv_tokens == 32768


def test_a_given_context_that_may_not_fit_is_kept_with_a_warning(large):
    chosen = fitted(large(), 8 * GB, context="32k")
    assert chosen.manifest.settings.kv_tokens == chosen.manifest.settings.context == 32768
    assert "may not fit" in chosen.notes[0]


def test_the_plan_of_a_long_model_has_little_scratch(large):
    assert large(context=4096).programs[0].scratch <= 512 << 10


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"context": "256k"}, "at most 131072 tokens.*--context 262144"),
        ({"batch": 9}, "batch of at most 8"),
        ({"context": 4096, "kv_tokens": 100}, "cannot hold one sequence"),
        ({"context": "32k", "memory": "4GB"}, r"--memory 4 GB: .* fit with --context \d+$"),
        ({"context": "8k", "memory": "4.5GB"}, r"with --kv int8; or with --context \d+$"),
        ({"memory": "1GB"}, "GB of weights$"),
        ({"context": "long"}, "context is 'long'"),
        ({"context": -1}, "context is -1"),
        ({"context": True}, "context is True"),
        ({"batch": 0}, "batch is 0"),
    ],
)
def test_sizes_that_cannot_be_had_are_refused_with_the_cause(large, asked, cause):
    with pytest.raises(lmcast.UsageError, match=cause):
        fitted(large(), 100 * GB, **asked)


@pytest.mark.parametrize(
    ("options", "reason"), [({"shards": 2}, "shards"), ({"device": "onnx"}, "the device onnx")]
)
def test_shards_and_devices_keep_their_sizes_and_say_so(tiny, options, reason):
    manifest = manifest_of(tiny, {"context": 64, **options})
    assert fitted(manifest, GB, context=64).manifest is manifest
    with pytest.raises(lmcast.UsageError, match=f"keeps its sizes because .*{reason}"):
        fitted(manifest, GB, context=128)


def test_a_released_bundle_keeps_its_sizes_and_says_so():
    with pytest.raises(lmcast.UsageError, match=r"from lmcast 0\.1\.0; for 33, compile it again"):
        lmcast.load(RELEASED, context=33)


def test_weights_that_do_not_fit_stay_mapped(compiled, model, monkeypatch):
    greedy = {"max_tokens": 70, "temperature": 0, "ignore_eos": True}
    monkeypatch.setattr(host, "free_memory", lambda: 1 << 20)
    with pytest.warns(UserWarning, match="read from their file"):
        mapped = lmcast.load(compiled())
    with mapped:
        tokens = [token for piece in mapped.stream([1, 2], **greedy) for token in piece.tokens]
        assert tokens == model.generate([1, 2], **greedy).tokens
        assert mapped._runner.local.session.is_mapped


def test_mmap_keeps_the_weights_mapped_or_says_why_not(compiled):
    with warnings.catch_warnings(action="error"), lmcast.load(compiled(), mmap=True) as mapped:
        mapped._runner.unmap_weights()
        assert mapped._runner.local.session.is_mapped
        with pytest.warns(UserWarning, match="in spite of --mmap"):
            lmcast.load(compiled(), mmap=True).close()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "2000000000", "memory.current": "1500000000"}, 500_000_000),
        (
            {
                "memory.max": "max",
                "box/memory.max": "2000000000",
                "box/memory.current": "1900000000",
                "box/memory.stat": "anon 5\nactive_file 100000000\ninactive_file 200000000",
            },
            400_000_000,
        ),
        ({"memory/memory.limit_in_bytes": "2000000000"}, 1_900_000_000),
    ],
)
def test_free_memory_counts_the_cgroups_limit_and_the_process(
    tmp_path, monkeypatch, files, expected
):
    for name, text in {"../../../proc/self/cgroup": "0::/box/job", **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=100_000_000))
    assert host.free_memory(tmp_path) == expected


def test_a_count_may_end_in_k_or_m():
    assert [read_count(n) for n in (5, "0", "32k", "128K", "1M")] == [
        5,
        0,
        1 << 15,
        1 << 17,
        1 << 20,
    ]
