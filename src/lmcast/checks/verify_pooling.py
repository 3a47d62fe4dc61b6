"""Compares an embedder or a reranker with its source, whose layers `transformers` runs.

The pooling is done again here, in NumPy, from the source's own description of it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lmcast.bundle.pooling import DenseActivation, Pooling
from lmcast.bundle.read import open_bundle
from lmcast.checks.verify import default_text, source_differences, tolerance_of
from lmcast.errors import SourceError, UsageError
from lmcast.formats import Array
from lmcast.runtime.runner import Runner
from lmcast.runtime.texts import EncodedText, Texts

if TYPE_CHECKING:
    from lmcast.checks.origin import Sought
    from lmcast.sources import Checkpoint

_MOST_TEXTS, _WORDS = 12, (3, 12, 40, 120)  # the texts have these lengths in turn

_ACTIVATIONS: dict[DenseActivation, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "tanh": np.tanh,
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@dataclass(frozen=True)
class PoolingReport:
    """The result of `lmcast verify` for a model that pools."""

    texts: int
    error: float  # the largest, as `relative_errors` measures it
    tolerance: float
    cosine: float | None  # the least, for an embedder
    checked: list[str]
    findings: list[str]
    passed: bool

    def lines(self) -> Iterator[str]:
        yield f"also compared    {', '.join(self.checked) or 'nothing'}"
        yield f"texts            {self.texts}"
        yield f"largest error    {self.error:.3g} (tolerance {self.tolerance:g})"
        if self.cosine is not None:
            yield f"least cosine     {self.cosine:.6f}"


def verify_pooling(
    runner: Runner, text: str | None, sought: "Sought", tolerance: float | None
) -> PoolingReport:
    """Run a bundle and its source on some pieces of a text, and compare their results."""
    from lmcast.checks.origin import find_source, open_origin, with_adapters  # late: all families

    manifest, origin = runner.manifest, find_source(open_bundle(runner.folder), sought)
    checkpoint, texts = open_origin(origin, manifest.source), sample_texts(runner, text)
    found = np.stack(list(runner.pooled(texts, sought.adapter)))
    reference = _Reference(with_adapters(checkpoint, origin))
    expected = np.stack([reference.run(text) for text in texts])
    if expected.shape != found.shape:
        raise SourceError("the source has another width than the bundle; give it with --source")
    error = float(np.max(relative_errors(expected, found)))
    allowed = tolerance_of(manifest).layer if tolerance is None else tolerance
    differences = source_differences(runner, checkpoint, text)
    findings = [finding for finding in differences.values() if finding]
    if not error <= allowed:
        findings.append(f"the largest error, {error:.3g}, is past the tolerance of {allowed:g}")
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(found, axis=1)
    cosine = float(np.min((expected * found).sum(1) / lengths)) if found.shape[1] > 1 else None
    checked = [*differences, *(f"the adapter {name}" for name in origin.adapters)]
    return PoolingReport(len(texts), error, allowed, cosine, checked, findings, not findings)


def relative_errors(expected: Array, found: Array) -> list[float]:
    """Return each result's error, as a share of its length. A score's length is at least 1."""
    least = 1 if expected.shape[1] == 1 else 1e-20
    lengths = np.maximum(np.linalg.norm(expected, axis=1), least)
    return list(map(float, np.linalg.norm(found - expected, axis=1) / lengths))


def sample_texts(runner: Runner, text: str | None) -> list[EncodedText]:
    """Cut a text, or the built-in one, into passages. A reranker gets the first as its query."""
    manifest, texts = runner.manifest, list[tuple[str, str]]()
    if not runner.tokenizer and text is None:
        random, longest = np.random.default_rng(0), manifest.settings.context
        return [
            EncodedText(random.integers(manifest.vocabulary, size=min(n, longest))) for n in _WORDS
        ]
    words = (default_text() if text is None else text)[: 1 << 16].split()
    while words and len(texts) < _MOST_TEXTS:
        count = _WORDS[len(texts) % len(_WORDS)]
        texts.append((" ".join(words[:count]), "the text"))
        del words[:count]
    if not texts:
        raise UsageError("the text is empty")
    encoder = Texts(runner.prompts, manifest.task, truncate=True)
    return list(
        encoder.passages(texts) if manifest.task == "embed" else encoder.pairs(texts[0][0], texts)
    )


class _Reference:
    """A checkpoint's layers in `transformers`, with the tensors of what follows them."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        from lmcast.checks.reference import headless_model

        if not checkpoint.pooling:
            raise SourceError(f"{checkpoint.name} is not the bundle's source: it does not pool")
        self._pooling: Pooling = checkpoint.pooling
        self._model, self._tensors = headless_model(checkpoint)

    def run(self, text: EncodedText) -> Array:
        import torch

        inputs: dict[str, Any] = {"input_ids": torch.tensor([text.tokens.tolist()])}
        if text.second_from is not None:
            inputs["token_type_ids"] = (torch.arange(len(text.tokens)) >= text.second_from)[
                None
            ].long()
        with torch.inference_mode():
            rows = self._model(**inputs).last_hidden_state[0, text.pooled_from :].numpy()
        pooling = self._pooling
        if pooling.mode is None or pooling.answers:
            return self._score(rows)
        x: Array = {"cls": rows[0], "mean": rows.mean(axis=0), "last": rows[-1]}[pooling.mode]
        for index, layer in enumerate(pooling.dense):
            x = _ACTIVATIONS[layer.activation](self._linear(f"dense.{index}", x))
        return x / np.linalg.norm(x) if pooling.normalises else x

    def _score(self, rows: Array) -> Array:
        if "score.weight" not in self._tensors:
            first = (
                "classifier.dense" if "classifier.dense.weight" in self._tensors else "pooler.dense"
            )
            return self._linear("classifier.out_proj", np.tanh(self._linear(first, rows[0])))
        scores = self._linear("score", rows[-1])
        cap = getattr(self._model.config, "final_logit_softcapping", None)
        scores = np.tanh(scores / cap) * cap if cap and self._pooling.answers else scores
        return np.asarray(scores[:1] - scores[1:].sum())

    def _linear(self, name: str, x: Array) -> Array:
        bias = self._tensors.get(f"{name}.bias")
        return np.asarray(self._tensors[f"{name}.weight"].read() @ x + (bias.read() if bias else 0))
