"""The routes that embed and rerank, on a server that holds all three kinds of model."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest

import lmcast
from tests.pooling import QUERY, TEXTS
from tests.serving import serving

LONG = "a " * 500


@pytest.fixture(scope="module")
def server(pooling, compiled):
    names = [word for name in ("e", "r", "g") for word in ("--alias", name)]
    with serving(pooling("bert"), pooling("bert-rerank"), compiled(), *names) as running:
        yield running


@pytest.fixture(scope="module")
def embedder(pooling):
    with lmcast.load(pooling("bert")) as model:
        yield model


def post(server, path, **body):
    status, text = server.fetch(path, body)
    return status, json.loads(text)


def test_openais_client_gets_the_models_vectors(server, embedder):
    ids, expected = list(map(embedder.tokenize, TEXTS)), embedder.embed(TEXTS)
    for fields, rows in [
        ({"input": TEXTS}, expected),  # the client asks for base64
        ({"input": TEXTS, "encoding_format": "float"}, expected),
        ({"input": ids}, expected),
        ({"input": ids[0]}, expected[:1]),
        ({"input": ""}, expected[1:2]),
        ({"input": TEXTS, "dimensions": 9}, embedder.embed(TEXTS, dimensions=9)),
        ({"input": TEXTS, "extra_body": {"prompt_name": "query"}}, embedder.embed(TEXTS, "query")),
    ]:
        reply = server.client.embeddings.create(model="e", **fields)
        assert [entry.embedding for entry in reply.data] == rows.tolist()
        assert [entry.index for entry in reply.data] == list(range(len(rows)))
    usage = server.client.embeddings.create(model="e", input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))


def test_ollamas_client_gets_them_too_and_cuts_by_default(server, embedder):
    client = ollama.Client(server.url, headers={"Authorization": f"Bearer {server.key}"})
    expected = embedder.embed([*TEXTS, LONG], truncate=True).tolist()
    assert client.embed("e", [*TEXTS, LONG]).embeddings == expected
    assert client.embed("e:latest", TEXTS[0], keep_alive=0).embeddings == expected[:1]
    assert client.embeddings("e", TEXTS[0]).embedding == expected[0]
    assert client.show("e").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match=r"input\[1\] is too long"):
        client.embed("e", ["a", LONG], truncate=False)
    assert post(server, "/api/embed", model="e")[1]["embeddings"] == []


def test_rerank_answers_as_its_clients_expect(server, pooling):
    with lmcast.load(pooling("bert-rerank")) as model:
        scores, cut = model.rerank(QUERY, TEXTS), model.rerank(QUERY, ["a a a"])
    best = [{"index": i, "relevance_score": scores[i]} for i in np.argsort(-scores)]
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        assert post(server, path, query=QUERY, documents=TEXTS)[1]["results"] == best
    fields = {"documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": True}
    (first,) = post(server, "/v1/rerank", model="r", query=QUERY, **fields)[1]["results"]
    assert first == best[0] | {"document": {"text": TEXTS[best[0]["index"]]}}
    _, reply = post(server, "/v2/rerank", query=QUERY, documents=[LONG], max_tokens_per_doc=3)
    assert reply["results"][0]["relevance_score"] == cut[0]


def test_many_clients_of_three_models_each_get_their_own_results(server, embedder):
    def ask(number):
        if number % 8 == 0:
            return len(server.chat("Hi", model="g", max_tokens=3).choices) == 1
        texts = [f"{number} " * length for length in range(number)]
        reply = server.client.embeddings.create(model="e", input=texts)
        return [entry.embedding for entry in reply.data] == embedder.embed(texts).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(ask, range(24)))
    tasks = {model.id: model.task for model in server.client.models.list()}
    assert tasks == {"e": "embed", "r": "rerank", "g": "generate"}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1] is too long"),
        ("/v1/embeddings", {"input": "a " * 5_000_000}, "the input is too long"),
        ("/v1/embeddings", {"input": []}, "empty list"),
        ("/v1/embeddings", {"input": [[]]}, "input[0] is an empty list"),
        ("/v1/embeddings", {"input": [1, 10**30]}, "out of range"),
        ("/v1/embeddings", {"input": ["a", 1.5]}, "input[1] must be a str"),
        ("/v1/embeddings", {"input": "a", "dimensions": 61}, "from 1 to 60"),
        ("/v1/embeddings", {"input": [""] * 8193}, "limit of 8,192 texts"),
        ("/v1/embeddings", {}, "input is missing"),
        ("/v1/embeddings", {"input": "a", "model": "g"}, "is a language model, and cannot embed"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "x"}]}, "an object must have a"),
        ("/v1/rerank", {"query": "a", "documents": [LONG]}, "with documents[0] is too long"),
        ("/v1/rerank", {"query": "a", "documents": [], "model": "e"}, "cannot rerank"),
        ("/v1/completions", {"prompt": "a", "model": "e"}, "cannot chat or generate"),
        ("/api/chat", {"model": "r", "messages": [{"role": "user", "content": "a"}]}, "a reranker"),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, path, body, message):
    status, text = server.fetch(path, body)
    assert status == 400 and message in text
