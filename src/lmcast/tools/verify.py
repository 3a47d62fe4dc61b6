"""Compares a bundle's predictions with those of its source, run in float32 by `transformers`."""

from dataclasses import dataclass
from importlib import resources

import numpy as np

from lmcast.errors import SourceError, UsageError
from lmcast.formats import Array
from lmcast.runtime.layers import layer_results
from lmcast.runtime.runner import Runner
from lmcast.tools.reference import Reference, Trace

WINDOW = 512
WINDOWS = 4


@dataclass(frozen=True)
class Tolerance:
    kl: float  # the mean, in nats
    layer: float  # of a layer's own error


# Each is a few times what SmolLM2-135M shows, and small models suffer most.
TOLERANCES = {
    "f32": Tolerance(1e-4, 1e-3),
    "f16": Tolerance(1e-3, 0.02),
    "bf16": Tolerance(5e-3, 0.05),
    "int8": Tolerance(0.03, 0.15),
    "int4": Tolerance(0.5, 0.6),
}


@dataclass(frozen=True)
class LayerError:
    """Errors as lengths, averaged over the tokens of the first window."""

    name: str
    error: float  # of the result, as a share of the source's; it builds up from layer to layer
    own_error: float  # if the source's layer gets the bundle's input, as a share of what it adds


@dataclass(frozen=True)
class Report:
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    tolerance: float
    layers: list[LayerError]
    layer_tolerance: float
    first_bad_layer: str | None
    passed: bool


def verify(runner: Runner, text: str | None, source: str | None, tolerance: float | None) -> Report:
    """With a `tolerance` of the caller's, the KL alone decides whether the bundle passes."""
    manifest, windows = runner.manifest, _windows(runner, text)
    reference = Reference(
        source or manifest.source.name, None if source else manifest.source.revision
    )
    results = layer_results(runner, windows[0])
    if reference.shape != (manifest.vocabulary, results[0].shape[1], len(results) - 1):
        raise SourceError("the source has another vocabulary, width or depth than the bundle")

    measures, layers = [], list[LayerError]()
    for window in windows:
        logits, trace = runner.logits(window), reference.run(window)
        if not layers:
            names = [*(layer.tensor for layer in manifest.layers), "logits"]
            layers = _compare(names, Trace(results, logits), trace, reference.run(window, results))
        pairs = zip(map(_log_softmax, trace.logits), map(_log_softmax, logits), strict=True)
        for (p, q), following in zip(pairs, window[1:], strict=False):
            divergence = np.exp(p) @ (p - q)
            measures.append((divergence, p.argmax() == q.argmax(), -q[following], -p[following]))
    kl, top1, loss, reference_loss = map(float, np.mean(measures, axis=0))

    formats = (TOLERANCES[name] for name in (manifest.settings.quant, manifest.settings.kv))
    allowed = max(formats, key=lambda each: each.kl)
    bad = next((layer.name for layer in layers if not layer.own_error <= allowed.layer), None)
    return Report(
        tokens=len(measures),
        kl=kl,
        top1=top1,
        perplexity=float(np.exp(loss)),
        reference_perplexity=float(np.exp(reference_loss)),
        tolerance=allowed.kl if tolerance is None else tolerance,
        layers=layers,
        layer_tolerance=allowed.layer,
        first_bad_layer=bad,
        passed=(kl <= allowed.kl and not bad) if tolerance is None else kl <= tolerance,
    )


def _compare(names: list[str], ours: Trace, free: Trace, forced: Trace) -> list[LayerError]:
    """`free` is the source by itself. In `forced`, each of its layers had our input."""
    found, expected, alone = ([*trace.layers, trace.logits] for trace in (ours, free, forced))
    before = [0, *ours.layers[:-1], 0]
    return [
        LayerError(name, _share(x - y, y), _share(x - z, z - start))
        for name, x, y, z, start in zip(names, found, expected, alone, before, strict=True)
    ]


def _share(part: Array, whole: Array) -> float:
    """Token by token, because the first token's values can be a thousand times the others'."""
    lengths = np.maximum(np.linalg.norm(whole, axis=1), 1e-20)
    return float(np.mean(np.linalg.norm(part, axis=1) / lengths))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _windows(runner: Runner, text: str | None) -> list[list[int]]:
    manifest, size = runner.manifest, min(WINDOW, runner.manifest.settings.context)
    if runner.tokenizer:
        if text is None:
            text = (resources.files("lmcast.tools") / "verify.txt").read_text(encoding="utf-8")
        # No tokenizer averages 64 characters a token, so the rest of a long file is never needed.
        ids = runner.tokenizer.encode(text[: 64 * size * WINDOWS])[: size * WINDOWS]
    elif text is None:
        ids = np.random.default_rng(0).integers(manifest.vocabulary, size=size).tolist()
    else:
        raise UsageError("this model has no tokenizer, so it cannot be verified on a text")
    windows = [ids[start : start + size] for start in range(0, len(ids) - 1, size)]
    if not windows or size < 2:
        raise UsageError("the text is too short: verifying needs at least two tokens")
    return windows
