"""Compares a bundle's predictions with those of its source, run in float32 by `transformers`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from lmcast.bundle.manifest import KEPT, Manifest
from lmcast.bundle.read import open_bundle
from lmcast.chat.parts import with_images
from lmcast.errors import SourceError, UsageError
from lmcast.formats import Array, Grouped
from lmcast.runtime.prompts import EncodedPrompt
from lmcast.runtime.runner import Runner
from lmcast.runtime.sampling import Sampling, log_softmax

if TYPE_CHECKING:
    from lmcast.checks.origin import Sought
    from lmcast.checks.reference import Trace
    from lmcast.sources import Checkpoint

# The text is cut into windows of this many tokens, and each is run as a separate sequence.
_WINDOW_TOKENS = 512
_MAX_WINDOWS = 4

# No tokenizer averages 64 characters a token, so the rest of a long file is never needed.
_MAX_CHARACTERS = 64 * _WINDOW_TOKENS * _MAX_WINDOWS

# With images, the bundle answers this question, and the models are compared on its answer.
QUESTION = "Describe this image."
_ANSWER_TOKENS = 64


@dataclass(frozen=True)
class Tolerance:
    """The largest errors with which a bundle passes."""

    kl: float  # the mean KL divergence, in nats
    layer: float  # any layer's `own_error`


# Each is a few times the error that SmolLM2-135M shows. Small models suffer most from rounding.
TOLERANCES = {
    "f32": Tolerance(1e-4, 1e-3),
    "f16": Tolerance(1e-3, 0.02),
    "bf16": Tolerance(5e-3, 0.05),
    "int8": Tolerance(0.03, 0.15),
    "int6": Tolerance(0.08, 0.25),
    "int5": Tolerance(0.25, 0.35),
    "int4": Tolerance(0.5, 0.45),
    "int16-static": Tolerance(0.03, 0.15),
    "int8-row": Tolerance(0.15, 0.3),
    "int8-static": Tolerance(0.5, 0.6),
}


@dataclass(frozen=True)
class LayerError:
    """The relative errors of one layer, as L2 norms averaged over the first window's tokens.

    `error` is that of the layer's result, relative to the source's result. It builds up from layer
    to layer. `own_error` is what remains when the source's layer is given the bundle's input,
    relative to what that layer adds to its input.
    """

    name: str
    error: float
    own_error: float


@dataclass(frozen=True)
class Report:
    """The result of comparing a bundle with its source, as `lmcast verify --json` prints it."""

    tokens: int
    kl: float
    top1: float  # the share of positions at which both models rank the same token first
    perplexity: float
    reference_perplexity: float
    tolerance: float
    layers: list[LayerError]
    layer_tolerance: float
    first_bad_layer: str | None
    checked: list[str]  # what else was compared, such as the digests and the tokenizer
    left_out: list[str]  # what the bundle has, or should have, and was not compared
    findings: list[str]  # each way in which the bundle fails
    passed: bool


@dataclass(frozen=True)
class _Case:
    """One sequence on which the bundle and its source are compared."""

    prompt: EncodedPrompt
    first: int = 0  # the first row that is measured
    images: Mapping[str, Array] = field(default_factory=dict)  # as inputs for `transformers`


def verify(
    runner: Runner,
    text: str | None,
    sought: "Sought",
    tolerance: float | None,
    images: Sequence[str] = (),
) -> Report:
    """Run a bundle and its source on a text, or on a question about images, and compare them.

    If `tolerance` is given, it replaces the limit on the KL divergence, and the layers' errors
    alone do not fail the bundle.
    """
    # Imported here, so that importing this module loads no model family.
    from lmcast.checks.origin import find_source, open_origin, with_adapters
    from lmcast.checks.reference import Reference, Trace

    manifest, adapter = runner.manifest, runner.prompts.adapter(sought.adapter)
    origin = find_source(open_bundle(runner.folder), sought)
    checkpoint = open_origin(origin, manifest.source)
    if images:
        cases = [_image_case(runner, text or QUESTION, images, sought.adapter)]
    else:
        cases = [_Case(EncodedPrompt(ids, adapter=adapter)) for ids in windows_of(runner, text)]
    reference = Reference(with_adapters(checkpoint, origin))
    results = runner.layers(cases[0].prompt)
    if reference.shape != (manifest.vocabulary, results.shape[2], len(results) - 1):
        raise SourceError(
            "the source has another vocabulary, width or depth than the bundle; "
            "give the checkpoint that it was compiled from with --source"
        )

    measures, layers = [], list[LayerError]()
    for case in cases:
        ids = case.prompt.tokens
        logits, trace = runner.logits(case.prompt), reference.run(ids, case.images)
        if not layers:
            names = [*(layer.name for layer in manifest.layers), "logits"]
            forced = reference.run(ids, case.images, results)
            layers = _layer_errors(names, Trace(list(results), logits), trace, forced)
        for row in range(case.first, len(ids) - 1):
            p, q, following = _logprobs(trace.logits[row]), _logprobs(logits[row]), ids[row + 1]
            divergence = np.exp(p) @ (p - q)
            measures.append((divergence, p.argmax() == q.argmax(), -q[following], -p[following]))
    kl, top1, loss, reference_loss = map(float, np.mean(measures, axis=0))

    allowed = tolerance_of(manifest)
    bad = next((layer.name for layer in layers if not layer.own_error <= allowed.layer), None)
    max_kl = allowed.kl if tolerance is None else tolerance
    differences = source_differences(runner, checkpoint, text)
    findings = [finding for finding in differences.values() if finding]
    if not kl <= max_kl:
        findings.append(f"the mean KL divergence, {kl:.3g}, is past the tolerance of {max_kl:g}")
    if bad and (tolerance is None or findings):
        findings.append(f"the bundle first differs from its source at {bad}")
    return Report(
        tokens=len(measures),
        kl=kl,
        top1=top1,
        perplexity=float(np.exp(loss)),
        reference_perplexity=float(np.exp(reference_loss)),
        tolerance=max_kl,
        layers=layers,
        layer_tolerance=allowed.layer,
        first_bad_layer=bad,
        checked=[*differences, *(f"the adapter {name}" for name in origin.adapters)],
        left_out=_left_out(manifest, bool(images), sought.adapter),
        findings=findings,
        passed=not findings,
    )


def source_differences(
    runner: Runner, checkpoint: "Checkpoint", text: str | None
) -> dict[str, str | None]:
    """Compare the digests, tokenizer, end tokens and chat template with the source's.

    Return, for each one that could be compared, how it differs, or None if it does not.
    """
    from lmcast.checks.origin import source_difference
    from lmcast.checks.reference_text import template_difference, text_reference, token_difference

    manifest, tokenizer, reference = runner.manifest, runner.tokenizer, text_reference(checkpoint)
    found, text = {}, default_text() if text is None else text
    if manifest.source.digests:
        found["digests"] = source_difference(manifest.source, checkpoint)
    if tokenizer or reference:
        tokens = token_difference(
            tokenizer, reference, manifest.vocabulary, [text[:_MAX_CHARACTERS]]
        )
        found["tokens"] = tokens and f"the bundle's tokenizer is not its source's: {tokens}"
    if manifest.pooling:
        return found
    found["end tokens"] = _sampling_difference(manifest, checkpoint)
    if tokenizer and reference:
        chat = template_difference(tokenizer, reference)
        if chat or tokenizer.template:
            found["template"] = chat and f"the bundle's chat template is not its source's: {chat}"
    return found


def _sampling_difference(manifest: Manifest, checkpoint: "Checkpoint") -> str | None:
    """Describe how the end tokens or the suppressed tokens differ, or return None."""
    pairs = {
        "ends an answer at": (manifest.end_tokens, checkpoint.end_tokens),
        "never samples": (manifest.suppressed_tokens, checkpoint.suppressed_tokens),
    }
    for verb, lists in pairs.items():
        ours, theirs = (sorted({id for id in x if 0 <= id < manifest.vocabulary}) for x in lists)
        if ours != theirs:
            return f"the bundle {verb} the tokens {ours!s:.80}, and its source {theirs!s:.80}"
    return None


def _left_out(manifest: Manifest, has_images: bool, adapter: str | None) -> list[str]:
    """Return the names of the bundle's parts that this run does not compare."""
    parts = {
        "digests": not manifest.source.digests,
        "adapters": set(manifest.settings.lora) - {adapter},
        "tower": manifest.images and not has_images,
    }
    return [name for name, is_left_out in parts.items() if is_left_out]


def default_text() -> str:
    return (resources.files("lmcast.checks") / "verify.txt").read_text(encoding="utf-8")


def tolerance_of(manifest: Manifest) -> Tolerance:
    """Return the tolerance for the least precise format of the weights, the cache and a device.

    A quantised matrix that keeps its source's values counts as int8.
    """
    names = [manifest.settings.kv, manifest.device.activations if manifest.device else "f32"]
    for name in manifest.matrix_formats:
        if format := Grouped.named(name):
            is_fine = format.bits == 8 or manifest.settings.quant == KEPT
            name = "int8" if is_fine else f"int{min(max(format.bits, 4), 6)}"
        names.append(name)
    return max((TOLERANCES[name] for name in names), key=lambda tolerance: tolerance.kl)


def _layer_errors(
    names: list[str], ours: "Trace", free: "Trace", forced: "Trace"
) -> list[LayerError]:
    """Return the errors of each layer, and of the logits.

    `ours` is the bundle's run and `free` is the source's. In `forced`, each of the source's layers
    was given the bundle's input to that layer.
    """
    found, expected, alone = ([*trace.layers, trace.logits] for trace in (ours, free, forced))
    before = [0, *ours.layers[:-1], 0]
    return [
        LayerError(name, _relative_error(x - y, y), _relative_error(x - z, z - start))
        for name, x, y, z, start in zip(names, found, expected, alone, before, strict=True)
    ]


def _relative_error(part: Array, whole: Array) -> float:
    """Return the mean over the tokens of ‖part‖ ÷ ‖whole‖.

    The ratio is taken for each token, because the first token's values can be a thousand times the
    others'.
    """
    lengths = np.maximum(np.linalg.norm(whole, axis=1), 1e-20)
    return float(np.mean(np.linalg.norm(part, axis=1) / lengths))


def _logprobs(logits: Array) -> Array:
    """Return log probabilities in float64, since float32 cannot resolve an f32 bundle's KL."""
    return log_softmax(logits.astype(np.float64))


def divergences(expected: Array, found: Array) -> list[float]:
    """Return the KL divergence between each pair of rows of logits."""
    pairs = zip(map(_logprobs, expected), map(_logprobs, found), strict=True)
    return [float(np.exp(p) @ (p - q)) for p, q in pairs]


def question_about(
    runner: Runner, question: str, paths: Sequence[str], adapter: str | None
) -> EncodedPrompt:
    """Encode a question about some image files, with the chat template if there is one."""
    content = with_images(question, paths)
    has_template = runner.tokenizer and runner.tokenizer.template
    prompt = [{"role": "user", "content": content}] if has_template else content
    return runner.encode(prompt, adapter)


def _image_case(runner: Runner, question: str, paths: Sequence[str], adapter: str | None) -> _Case:
    """Have the bundle answer a question about images, and return that sequence as a case."""
    from lmcast.checks.reference_images import image_inputs
    from lmcast.images.decode import decode

    prompt = question_about(runner, question, paths, adapter)
    room = runner.manifest.settings.context - len(prompt.tokens)
    if not room:
        raise UsageError(
            "the images and the question fill the context, and leave no room for an answer; "
            "give fewer images, or lower --image-max-tokens"
        )
    runner.finish(
        [answer := runner.generation(prompt, Sampling(max_tokens=min(_ANSWER_TOKENS, room)))]
    )
    assert runner.images and runner.manifest.images
    # The source would take a placeholder in the answer for part of an image, so stop before it.
    said = takewhile(runner.manifest.images.placeholder.__ne__, answer.result().tokens)
    whole = replace(prompt, tokens=prompt.tokens + (list(said) or [0]))
    decoded = [(decode(path), p.layout) for path, p in zip(paths, prompt.images, strict=True)]
    images = image_inputs(
        runner.images.tiler, decoded, whole.tokens, runner.manifest.images.placeholder
    )
    return _Case(whole, len(prompt.tokens) - 1, images)


def windows_of(runner: Runner, text: str | None) -> list[list[int]]:
    """Return the token ids of each window of a text, or of the built-in text if it is None.

    A model without a tokenizer gets one window of random ids.
    """
    manifest, size = runner.manifest, min(_WINDOW_TOKENS, runner.manifest.settings.context)
    if runner.tokenizer:
        start = (default_text() if text is None else text)[
            : _MAX_CHARACTERS * size // _WINDOW_TOKENS
        ]
        ids = runner.prompts.encode(start, None).tokens[: size * _MAX_WINDOWS] if start else []
    elif text is None:
        ids = np.random.default_rng(0).integers(manifest.vocabulary, size=size).tolist()
    else:
        raise UsageError(
            "this model has no tokenizer, so it cannot be verified on a text; leave out --text"
        )
    windows = [ids[first : first + size] for first in range(0, len(ids) - 1, size)]
    if not windows or size < 2:
        raise UsageError("the text is too short: verifying needs at least two tokens")
    return windows
