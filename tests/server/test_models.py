"""One server with several models, which share its memory."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import lmcast
from lmcast import api
from tests.serving import serving

OPTIONS = {"max_tokens": 40, "temperature": 0}


@pytest.fixture(scope="module")
def bundles(compiled, reciter, tmp_path_factory):
    """Bundles by the names of their folders. The two large ones have the same source."""
    folder, sources = tmp_path_factory.mktemp("models"), (reciter, reciter, compiled())
    names = "large", "twin", "small"
    return {n: shutil.copytree(s, folder / n) for n, s in zip(names, sources, strict=True)}


def loaded(server):
    return {
        model["name"]: model["size"] for model in json.loads(server.fetch("/api/ps")[1])["models"]
    }


def test_models_that_do_not_fit_together_take_turns_and_no_request_fails(bundles):
    size = sum(api.manifest_of(bundles["large"], {"context": 640, "kv_tokens": 640}).sizes.values())
    expected, memory = {}, size * 3 // 2
    for name, bundle in bundles.items():
        with lmcast.load(bundle) as model:
            expected[name] = model.generate("Hello", **OPTIONS).text

    def client(first):
        for turn in range(first, first + 6):
            name = list(bundles)[turn % 3]
            chunks = server.client.completions.create(
                model=name, prompt="Hello", stream=True, **OPTIONS
            )
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected[name]
            sizes = loaded(server)
            assert sum(sizes.values()) <= memory and not sizes.keys() >= {"large", "twin"}

    with serving(*bundles.values(), "-c", 640, "--memory", memory) as server:
        assert [model.id for model in server.client.models.list()] == list(bundles)
        assert loaded(server) == {}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(client, range(4)))
        for name in ("large", "small"):  # these two fit together
            server.fetch("/api/generate", {"model": name})
        assert loaded(server).keys() == {"large", "small"}
        answer = server.fetch("/api/chat", {"model": "large", "keep_alive": 0, "stream": False})[1]
        assert json.loads(answer)["done_reason"] == "unload" and loaded(server).keys() == {"small"}


def test_a_request_opens_nothing_and_a_model_that_fails_to_load_spares_the_others(bundles, bundle):
    with serving(bundles["small"], bundle, "-a", "good", "-a", "bad") as server:
        for name in (str(bundles["large"]), "../large", "HuggingFaceTB/SmolLM2-135M-Instruct"):
            assert server.fetch("/v1/completions", {"model": name, "prompt": "a"})[0] == 404
        (bundle / "weights.bin").unlink()
        status, text = server.fetch("/v1/completions", {"model": "bad", "prompt": "a"})
        assert status == 500 and "bad could not be loaded" in text and "weights.bin" in text
        assert server.complete("a").model == "good"


def test_two_models_need_two_names(cli, bundles):
    result = cli("serve", bundles["small"], bundles["small"], "--port", 0)
    assert result.returncode == 1 and "both named small" in result.stderr
