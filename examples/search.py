"""Answers a question from your own text files, with an embedder, a reranker and a generator.

Usage: python examples/search.py "Your question?" notes/*.txt
"""

import sys
from pathlib import Path

import numpy as np

import lmcast

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES, SHOWN = 20, 2


def best_passages(question: str, passages: list[str]) -> list[str]:
    """Find likely passages by their vectors, and then order those by the reranker's scores."""
    with lmcast.load(EMBEDDER) as embedder:
        vectors = embedder.embed([question, *passages], truncate=True)
    cosines = vectors[1:] @ vectors[0]  # this model's vectors have a length of 1
    likely = [passages[index] for index in np.argsort(-cosines)[:CANDIDATES]]
    with lmcast.load(RERANKER) as reranker:
        scores = reranker.rerank(question, likely, truncate=True)
    return [likely[index] for index in np.argsort(-scores)[:SHOWN]]


def main(question: str, *files: str) -> None:
    texts = (Path(file).read_text(encoding="utf-8-sig") for file in files)
    passages = [part.strip() for text in texts for part in text.split("\n\n") if part.strip()]
    found = best_passages(question, passages)
    prompt = "\n\n".join([*found, f"Answer from the text above. {question}"])
    with lmcast.load(GENERATOR) as generator:
        for piece in generator.stream([{"role": "user", "content": prompt}], max_tokens=100):
            print(piece.text, end="", flush=True)
    print("\n\nSources:", *found, sep="\n- ")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
