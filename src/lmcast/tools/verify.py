"""Compares a bundle's predictions with those of its source, run in float32 by `transformers`."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from lmcast.errors import LmcastError, SourceError, UsageError
from lmcast.formats import Array
from lmcast.runtime.runner import Runner

WINDOW = 512
WINDOWS = 4

# Mean KL, in nats. Each is a few times what SmolLM2-135M shows, and small models suffer most.
TOLERANCES = {"f32": 1e-4, "f16": 1e-3, "bf16": 5e-3, "int8": 0.03, "int4": 0.5}


@dataclass(frozen=True)
class Report:
    tokens: int
    kl: float
    top1: float
    perplexity: float
    reference_perplexity: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.kl <= self.tolerance


def verify(runner: Runner, text: str | None, source: str | None, tolerance: float | None) -> Report:
    manifest = runner.manifest
    windows = _windows(runner, text)
    reference = _reference(
        source or manifest.source.name, None if source else manifest.source.revision
    )
    measures = []
    for window in windows:
        ours, theirs = runner.logits(window), reference(window)
        if ours.shape != theirs.shape:
            raise SourceError("the source has another vocabulary than the bundle")
        for p, q, following in zip(
            map(_log_softmax, theirs), map(_log_softmax, ours), window[1:], strict=False
        ):
            measures.append(
                (np.exp(p) @ (p - q), p.argmax() == q.argmax(), -q[following], -p[following])
            )
    kl, top1, loss, reference_loss = map(float, np.mean(measures, axis=0))
    limit = TOLERANCES[manifest.settings.quant] if tolerance is None else tolerance
    return Report(
        len(measures), kl, top1, float(np.exp(loss)), float(np.exp(reference_loss)), limit
    )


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


def _reference(name: str, revision: str | None) -> Callable[[list[int]], Array]:
    try:
        import torch
        import transformers
    except ImportError as cause:
        raise LmcastError(
            "verify needs PyTorch and transformers; install lmcast's `verify` extra, "
            "or run `pip install torch transformers`"
        ) from cause
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise SourceError(f"the bundle's source, {name}, is gone; say where it is with --source")
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
        )
    except Exception as cause:  # transformers passes on the errors of many libraries
        reason = str(cause).strip().partition("\n")[0]
        raise SourceError(f"transformers cannot load {name}: {reason}") from cause

    def logits(ids: list[int]) -> Array:
        if max(ids) >= model.config.vocab_size:
            raise SourceError("the source has another vocabulary than the bundle")
        with torch.inference_mode():
            return np.asarray(model(torch.tensor([ids])).logits[0])

    return logits
