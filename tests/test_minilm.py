"""Real embedders and a real reranker, beside `sentence-transformers`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lmcast

TEXTS = [
    *("thank", "thanks", "Thank you", "Thanks!", "sense", "nice"),  # which rounding hurts most
    *("", "that", "?", "Zürich", "Ça va très bien : naïve café, Ångström, ﬁn ①"),
    *("東京は日本の首都です。", "机器学习很有趣", "한국어 텍스트", "Привет, мир 😀"),
    "  Paris is the capital\nof France, and lies on the Seine. ",
    "The quick brown fox jumps over the lazy dog. " * 70,
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.slow
        ),
    ],
)
def test_an_embedder_matches_in_f32_and_keeps_its_cosines_by_default(name):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(name, device="cpu").encode(TEXTS)
    with lmcast.load(name, quant="f32") as exact, lmcast.load(name) as usual:
        np.testing.assert_allclose(exact.embed(TEXTS, truncate=True), expected, atol=1e-4)
        found = usual.embed(TEXTS, truncate=True)
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    assert ((found * expected).sum(axis=1) / lengths).min() >= 0.999


@pytest.mark.slow
def test_every_word_of_the_vocabulary_keeps_its_cosine_by_default():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    reference = SentenceTransformer(name, device="cpu")
    words = [w for w in reference.tokenizer.get_vocab() if not w.startswith(("##", "["))]
    with lmcast.load(name) as model:
        cosines = np.vecdot(model.embed(words), reference.encode(words, batch_size=256))
    assert len(words) > 23_000 and cosines.min() >= 0.999


def test_the_reranker_matches_in_f32():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    pairs = [(query, text) for text in TEXTS]
    expected = CrossEncoder(name, device="cpu").predict(pairs, activation_fn=torch.nn.Identity())
    with lmcast.load(name, quant="f32") as model:
        np.testing.assert_allclose(model.rerank(query, TEXTS, truncate=True), expected, atol=1e-4)


def test_the_example_answers_from_the_right_passage(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "search.py"
    notes = [
        "The office opens at nine, and closes at five.",
        "The name of the office cat is Biscuit.",
        "Dogs must stay outside the building.",
        "The printer on the second floor is out of order.",
    ]
    (tmp_path / "notes.txt").write_text("\n\n".join(notes))
    command = [sys.executable, script, "What is the office cat called?", tmp_path / "notes.txt"]
    answer, _, sources = subprocess.check_output(command, text=True).partition("Sources:")
    assert "Biscuit" in answer and sources.startswith(f"\n- {notes[1]}")
    assert len(script.read_text().splitlines()) < 60
