"""`Model.embed` and `Model.rerank`: packing, limits, errors and devices."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lmcast
from lmcast import api
from lmcast.bundle.index import read_index
from lmcast.bundle.read import open_bundle
from lmcast.checks.origin import Sought
from lmcast.checks.verify_device import verify_device
from lmcast.errors import UsageError
from lmcast.runtime.executors.recording import RecordingExecutor
from lmcast.runtime.runner import Loading
from tests.marks import slow
from tests.native import unoptimised
from tests.pooling import QUERY, TEXTS, results

_RANDOM = random.Random(0)
MIXED = [
    " ".join(_RANDOM.choices("abcdefg", k=_RANDOM.choice([0, 1, 5, 16, 38]))) for _ in range(90)
]


@pytest.fixture
def embedder(pooling):
    with lmcast.load(pooling("bert")) as model:
        yield model


@pytest.mark.parametrize("case", ["bert", "gemma", "qwen3", "bert-rerank"])
def test_a_result_has_the_same_bits_whatever_its_neighbours_and_threads(pooling, case):
    with lmcast.load(pooling(case, "int8"), threads=1) as model:
        alone = np.concatenate([results(model, [text]) for text in MIXED])
    with lmcast.load(pooling(case, "int8"), threads=2) as model, ThreadPoolExecutor(2) as pool:
        forwards, backwards = pool.map(lambda texts: results(model, texts), (MIXED, MIXED[::-1]))
    assert forwards.tobytes() == backwards[::-1].tobytes() == alone.tobytes()


def test_texts_are_packed_into_steps_with_no_padding(embedder):
    runs = embedder._runner.engine.wrap_executor(RecordingExecutor).runs
    embedder.embed(MIXED)
    tokens = sum(len(embedder.tokenize(text)) for text in MIXED)
    assert sum(run.rows for run in runs) == tokens
    assert len(runs) <= 2 + tokens // 256 and max(run.wanted for run in runs) > 8


def test_a_long_text_is_an_error_that_names_it_unless_it_may_be_cut(embedder, pooling):
    fitting, longer = "a " * (embedder.context - 2), "a " * (embedder.context - 1)
    with pytest.raises(UsageError, match=r"texts\[2\] is too long.* 80 tokens.*truncate=True"):
        embedder.embed(["a", fitting, longer])
    cut = embedder.embed([fitting, longer, "a " * 10**7, " " * 10**5 + longer], truncate=True)
    assert (cut == cut[0]).all()
    with pytest.raises(UsageError, match=r"texts\[0\] is too long.*1,048,576 characters"):
        embedder.embed([" " * 10**7 + "a"])
    refused = pytest.raises(UsageError, match=r"the query with documents\[1\] is too long")
    with lmcast.load(pooling("bert-rerank")) as model, refused:
        model.rerank(QUERY, ["a", longer * 2])


def test_a_shorter_context_is_a_lower_limit(pooling, embedder):
    with lmcast.load(pooling("bert"), context=10) as model:
        assert (model.embed(["a " * 30], truncate=True) == embedder.embed(["a " * 8])).all()


def test_fewer_dimensions_are_normalised_again_if_the_model_normalises(embedder, pooling):
    whole, short = embedder.embed(TEXTS), embedder.embed(TEXTS, dimensions=7)
    np.testing.assert_allclose(
        short * np.linalg.norm(whole[:, :7], axis=1)[:, None], whole[:, :7], atol=1e-6
    )
    with lmcast.load(pooling("bert-cls")) as model:
        assert (model.embed(TEXTS, None, 7) == model.embed(TEXTS)[:, :7]).all()


def test_no_texts_give_an_empty_array(embedder, pooling):
    assert embedder.embed(iter([])).shape == (0, 60)
    with lmcast.load(pooling("bert-rerank")) as model:
        assert model.rerank(QUERY, []).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one text"], "must be a list of str, and not one str"),
        ([["a", None]], r"texts\[1\] must be a str, not NoneType"),
        ([["\ud800"]], r"texts\[0\] is not valid Unicode"),
        ([[[1, 300]]], r"in texts\[0\], token id 300 is out of range"),
        ([["a"], "passage"], "no prompt 'passage'; it has query, document"),
        *(([["a"], None, count], "must be from 1 to 60") for count in (0, 61, 2.5, True)),
    ],
)
def test_bad_input_is_named_and_the_model_stays_usable(embedder, arguments, message):
    with pytest.raises(UsageError, match=message):
        embedder.embed(*arguments)
    assert embedder.embed(["a"]).shape == (1, 60)


def test_each_kind_of_model_says_what_it_is_for(embedder, model):
    for call in (embedder.generate, embedder.logits, embedder.stream):
        with pytest.raises(UsageError, match="is an embedding model, and cannot chat or generate"):
            call([{"role": "user", "content": "Hi"}])
    with pytest.raises(UsageError, match="is an embedding model, and cannot rerank"):
        embedder.rerank(QUERY, TEXTS)
    with pytest.raises(UsageError, match="is a language model, and cannot embed texts"):
        model.embed(TEXTS)


@pytest.mark.parametrize("case", ["bert", "qwen3-rerank"])
def test_a_bundle_is_rebuilt_without_its_source(pooling, case, tmp_path):
    with unoptimised():
        rebuilt = lmcast.compile(pooling(case, "int8"), tmp_path / "bundle", chunk=64)
    with lmcast.load(rebuilt) as new, lmcast.load(pooling(case, "int8")) as old:
        assert results(new).tobytes() == results(old).tobytes()


def _check_device(pooling, case, device, quant="f16"):
    runner = api.open_runner(pooling(case, quant, device=device), Loading(), False, {})
    with lmcast.load(pooling(case)) as exact:
        found, expected = results(lmcast.Model(runner), MIXED[:9]), results(exact, MIXED[:9])
    np.testing.assert_allclose(found, expected, atol=0.03)
    report = verify_device(runner, None, Sought(None, None, None, ""), None, ())
    assert report.passed and report.ops > 10


@pytest.mark.parametrize("case", ["gemma", "bert-rerank"])
@pytest.mark.parametrize("device", ["npu", "onnx", "toy"])
def test_a_device_gives_the_cpus_results(pooling, case, device):
    _check_device(pooling, case, device)


@pytest.mark.parametrize("case", ["bert", slow("gemma")])
@pytest.mark.parametrize("gpu", ["webgpu", slow("cuda"), slow("opencl")], indirect=True)
def test_a_gpu_gives_the_cpus_results(pooling, case, gpu):
    _check_device(pooling, case, gpu, "int8")


def test_rotated_weights_are_rebuilt_for_a_device_that_cannot_rotate(pooling, tmp_path):
    bundle = pooling("bert", "int8")
    constants = read_index(open_bundle(bundle)).contents.constants
    assert any(entry.rotated for entry in constants.values())
    with unoptimised():
        rebuilt = lmcast.compile(bundle, tmp_path / "bundle", device="toy")
    with lmcast.load(rebuilt) as new, lmcast.load(bundle) as old:
        np.testing.assert_allclose(results(new), results(old), atol=0.01)
