"""`lmcast verify`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lmcast.bundle.read import looks_like_bundle
from lmcast.cli import shared
from lmcast.errors import BundleError, LmcastError, UsageError
from lmcast.files import read_text
from lmcast.runtime.runner import Loading, Runner
from lmcast.tools import verify as tool


def verify(
    bundle: Annotated[Path, Argument(metavar="BUNDLE")],
    text: Annotated[
        Path | None, Option(help="The text to measure on, or the question about --image.")
    ] = None,
    pictures: shared.Pictures = None,
    image_max_tokens: shared.ImageMaxTokens = None,
    source: Annotated[str | None, Option(help="The checkpoint, if it has moved.")] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="Most mean KL. Default: by format.")
    ] = None,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
) -> None:
    """Compare a bundle with its source in transformers."""
    if not looks_like_bundle(bundle):
        raise BundleError(f"{bundle} is not a bundle; make one with `lmcast compile`")
    content = read_text(text, UsageError) if text else None
    report = tool.verify(
        Runner(bundle, Loading(shared.unless_automatic(threads), image_max_tokens)),
        content,
        source,
        tolerance,
        pictures or (),
    )
    print(json.dumps(asdict(report)) if as_json else "\n".join(_lines(report)))
    if not report.passed:
        findings = []
        if not report.kl <= report.tolerance:
            findings.append(
                f"the mean KL divergence, {report.kl:.3g}, "
                f"is past the tolerance of {report.tolerance:g}"
            )
        if report.first_bad_layer:
            findings.append(f"the bundle first leaves its source at {report.first_bad_layer}")
        raise LmcastError(
            f"{', and '.join(findings)}; "
            "check that the source has not changed, or try a finer --quant"
        )


def _lines(report: tool.Report) -> Iterator[str]:
    yield f"{'':<12}{'error':>10}{'own error':>11} (tolerance {report.layer_tolerance:g})"
    for layer in report.layers:
        flag = "  <- the first past it" if layer.name == report.first_bad_layer else ""
        yield f"{layer.name:<12}{layer.error:10.2e}{layer.own_error:11.2e}{flag}"
    yield ""
    yield f"tokens           {report.tokens}"
    yield f"KL divergence    {report.kl:.3g} (tolerance {report.tolerance:g})"
    yield f"top-1 agreement  {report.top1:.1%}"
    yield f"perplexity       {report.perplexity:.3f} (source: {report.reference_perplexity:.3f})"
