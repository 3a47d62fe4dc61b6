"""`lmcast verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lmcast.bundle.read import looks_like_bundle
from lmcast.cli import shared
from lmcast.errors import BundleError, LmcastError, UsageError
from lmcast.files import read_text
from lmcast.runtime.runner import Runner
from lmcast.tools import verify as tool


def verify(
    bundle: Annotated[Path, Argument(metavar="BUNDLE")],
    text: Annotated[
        Path | None, Option(help="Measure on this file. Default: a built-in page.")
    ] = None,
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
        Runner(bundle, shared.unless_automatic(threads)), content, source, tolerance
    )
    if as_json:
        print(json.dumps({**asdict(report), "passed": report.passed}))
    else:
        print(f"tokens           {report.tokens}")
        print(f"KL divergence    {report.kl:.3g} (tolerance {report.tolerance:g})")
        print(f"top-1 agreement  {report.top1:.1%}")
        print(
            f"perplexity       {report.perplexity:.3f} (source: {report.reference_perplexity:.3f})"
        )
    if not report.passed:
        raise LmcastError(
            f"the mean KL divergence, {report.kl:.3g}, "
            f"is past the tolerance of {report.tolerance:g}; "
            "check that the source has not changed, or try a finer --quant"
        )
