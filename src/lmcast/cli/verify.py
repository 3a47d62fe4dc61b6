"""The `lmcast verify` command, which checks a bundle's files and results."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lmcast import api
from lmcast.bundle.read import Bundle, looks_like_bundle, open_bundle
from lmcast.cli import shared
from lmcast.errors import BundleError, DeviceError, LmcastError, UsageError
from lmcast.files import read_text
from lmcast.native import host
from lmcast.runtime.prompts import adapter_number
from lmcast.runtime.runner import Loading, Runner

if TYPE_CHECKING:
    from lmcast.checks.origin import Sought
    from lmcast.checks.verify import Report


def verify(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The bundle to check.")],
    text: Annotated[
        Path | None,
        Option(help="A file with the text to compare on or, with --image, the question to ask."),
    ] = None,
    image_files: shared.ImageFiles = None,
    image_max_tokens: shared.ImageMaxTokens = None,
    against: Annotated[
        str | None,
        Option(
            help="What to compare with: source (the checkpoint, run by transformers), cpu (to "
            "find a device's first wrong op) or checksums (only the files). Default: source."
        ),
    ] = None,
    device: Annotated[
        str | None, Option(help="The bundle's device with another argument, as in onnx:PROVIDER.")
    ] = None,
    source: Annotated[
        str | None, Option(help="Where the bundle's checkpoint is now, if it has moved.")
    ] = None,
    base: Annotated[
        str | None,
        Option(metavar="SOURCE", help="Where a merged adapter's base model is, if it has moved."),
    ] = None,
    adapter: Annotated[
        str | None,
        Option(
            metavar="NAME[=PATH]",
            help="Check the bundle with this unmerged adapter. Give its PATH if it has moved.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            help="The largest mean KL divergence that passes, or an embedder's or a reranker's "
            "largest relative error. With --against cpu it then decides "
            "alone. Default: set by the formats.",
        ),
    ] = None,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
) -> None:
    """Check a bundle's files, and compare its results with its source's or with the CPU's."""
    from lmcast.checks import verify as tool
    from lmcast.checks.verify_pooling import PoolingReport, verify_pooling

    if against not in (None, "source", "cpu", "checksums"):
        raise UsageError(f"--against takes source, cpu or checksums, not {against!r:.80}")
    if not looks_like_bundle(bundle):
        raise BundleError(
            f"{bundle} is not a bundle, or it also holds a source; make one with "
            "`lmcast compile`, in a folder of its own"
        )
    opened = open_bundle(bundle)
    files = opened.check_all()
    if against == "checksums":
        found = {"against": "checksums", "files": files, "passed": True}
        print(json.dumps(found) if as_json else f"The checksums of {len(files)} files match.")
        return
    shared.note(f"The checksums of {len(files)} files match.")
    from lmcast.checks.origin import Sought  # late: it loads every model family

    name, _, path = (adapter or "").partition("=")
    sought = Sought(source, base, name or None, path)
    _require_comparable(opened, against, sought)
    content = read_text(text, UsageError) if text else None
    max_tokens = image_max_tokens or (1 if against == "cpu" else None)  # one tile runs every op
    loading = Loading(shared.none_if_minus_one(threads), max_tokens)
    runner = api.open_runner(bundle, loading, False, {"device": device})
    if against == "cpu":
        _against_cpu(runner, content, sought, tolerance, image_files or [], as_json)
        return
    report: Report | PoolingReport
    if runner.manifest.pooling and not image_files:
        report = verify_pooling(runner, content, sought, tolerance)
        lines = report.lines()
    else:
        report = tool.verify(runner, content, sought, tolerance, image_files or ())
        lines = _report_lines(report)
    print(json.dumps(asdict(report)) if as_json else "\n".join(lines))
    if not report.passed:
        raise LmcastError(
            f"{', and '.join(report.findings)}; if the source has changed, compile it again, "
            "and if only the numbers are off, try a --quant with more bits"
        )


def _require_comparable(bundle: Bundle, against: str | None, sought: "Sought") -> None:
    """Raise an error if the comparison cannot run here, before time is spent loading a model."""
    from lmcast.checks.origin import find_source
    from lmcast.checks.reference import require_transformers

    here = host.machine(), host.system()
    if all((library.machine, library.system) != here for library in bundle.manifest.libraries):
        raise BundleError(
            "the bundle is for another machine, and so cannot be compared here; "
            "check only its files with --against checksums"
        )
    if against != "cpu":
        require_transformers()
    adapter_number(bundle.manifest, sought.adapter)
    find_source(bundle, sought)


def _against_cpu(
    runner: Runner,
    text: str | None,
    sought: "Sought",
    tolerance: float | None,
    image_files: list[str],
    as_json: bool,
) -> None:
    """Compare the bundle's device with the CPU, print the report, and raise if they differ."""
    from lmcast.checks.verify_device import verify_device  # late: it loads the whole compiler

    report = verify_device(runner, text, sought, tolerance, image_files)
    kl = "not measured" if report.kl is None else f"{report.kl:.3g}"
    lines = [
        f"device         {report.device}",
        f"ops compared   {report.ops}",
        f"largest error  {report.error:.2e} (tolerance {report.op_tolerance:g})",
        f"first bad op   {report.first_bad_op or 'none'}",
        f"KL divergence  {kl} (tolerance {report.tolerance:.3g})",
    ]
    if report.rounding_kl is not None:
        lines.append(
            f"KL of rounding {report.rounding_kl:.3g} (from the device's stated arithmetic)"
        )
    print(json.dumps(asdict(report)) if as_json else "\n".join(lines))
    differs = f"the device first differs from the CPU at {report.first_bad_op}"
    if report.passed and report.first_bad_op:
        shared.note(f"warning: the logits are within --tolerance, but {differs}")
    elif report.first_bad_op:
        raise DeviceError(f"{differs}; if it rounds there, its `arithmetic` must say so")
    elif not report.passed:
        raise DeviceError(
            "each op is right by itself, but the bundle's logits are not; either the device rounds "
            "more than its `arithmetic` says, or it goes wrong where it combines ops, or the "
            "source has changed. Narrow it down with --activations float, -ngl and --on-cpu"
        )


def _report_lines(report: "Report") -> Iterator[str]:
    yield f"{'':<12}{'error':>10}{'own error':>11} (tolerance {report.layer_tolerance:g})"
    for layer in report.layers:
        flag = "  <- the first past the tolerance" if layer.name == report.first_bad_layer else ""
        yield f"{layer.name:<12}{layer.error:10.2e}{layer.own_error:11.2e}{flag}"
    yield ""
    yield f"also compared    {', '.join(report.checked) or 'nothing'}"
    if report.left_out:
        yield f"not compared     {', '.join(report.left_out)}"
    yield f"tokens           {report.tokens}"
    yield f"KL divergence    {report.kl:.3g} (tolerance {report.tolerance:g})"
    yield f"top-1 agreement  {report.top1:.1%}"
    yield f"perplexity       {report.perplexity:.3f} (source: {report.reference_perplexity:.3f})"
