"""The `lmcast devices` command, which lists and tests devices."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Context, Option, Typer

from lmcast.bundle.manifest import CPU, PLUGIN
from lmcast.cli import shared
from lmcast.errors import DeviceError, LmcastError
from lmcast.native import host

app = Typer(rich_markup_mode=None)

_MAX_NAMES_SHOWN = 6


@app.callback(invoke_without_command=True)
def devices(context: Context, as_json: shared.Json = False) -> None:
    """List the devices and whether each is ready, or check one."""
    from lmcast.devices.registry import device_errors, find_device, registered

    if context.invoked_subcommand:
        return
    found = {CPU: (True, f"{host.name()}, {host.default_threads()} threads")}
    for name in (name for name in registered() if name != PLUGIN):  # that one needs a library
        try:
            with device_errors(name, "find its hardware"):
                found[name] = True, find_device(name).hardware()
        except LmcastError as error:
            found[name] = False, str(error)
    if as_json:
        print(
            json.dumps([{"name": n, "ready": r, "detail": text} for n, (r, text) in found.items()])
        )
        return
    for name, (is_ready, text) in found.items():
        print(f"{name:<12}{'ready' if is_ready else 'unavailable':<13}{text}")


@app.command()
def check(
    name: Annotated[str, Argument(metavar="NAME", help="The device, named as for --device.")],
    quick: Annotated[
        bool, Option("--quick", help="Check a sample of the weight formats, and not all.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Test every op and format that a device declares, against lmcast's reference interpreter."""
    from lmcast.checks.conformance import conform, sample_formats
    from lmcast.devices.auto import record_check

    outcomes = []
    for outcome in conform(name, sample_formats() if quick else None):
        outcomes.append(outcome)
        if as_json:
            continue
        untried = "not checked" if outcome.unchecked else "not declared"
        verdict = "FAILED" if outcome.failed else "ok" if outcome.passed else untried
        error = f"  largest error {outcome.error:.1e}" if outcome.error is not None else ""
        print(
            f"{outcome.name:<22}{verdict:<14}{_abridged(outcome.passed)}{error}".rstrip(),
            flush=True,
        )
        for variant, fault in outcome.failed.items():
            print(f"    {variant}: {fault}")
        if outcome.unchecked:
            print(f"    {outcome.unchecked}")
        if outcome.passed and (reasons := list(outcome.refused.values())):
            more = ", among other reasons" * (len(set(reasons)) > 1)
            print(f"    not declared: {_abridged(list(outcome.refused))} ({reasons[0]}{more})")
    if as_json:
        print(json.dumps(list(map(asdict, outcomes))))
    failed = [outcome.name for outcome in outcomes if outcome.failed]
    faults = [fault for outcome in outcomes for fault in outcome.failed.values()]
    if not any("is out of memory" in fault for fault in faults):  # it may only have been busy
        record_check(name, passed=not failed)
    if failed:
        raise DeviceError(f"the device {name} fails on {', '.join(failed)}")
    if not any(outcome.passed for outcome in outcomes):
        raise DeviceError(f"the device {name} declares none of the ops, so nothing was checked")


@app.command()
def header() -> None:
    """Print lmcast_device.h, with which a device is written in C."""
    from lmcast.native.library import native_files

    print(native_files()["lmcast_device.h"], end="")


def _abridged(variants: list[str]) -> str:
    """Join the first few names, and count the rest. The JSON output lists them all."""
    more = f" and {len(variants) - _MAX_NAMES_SHOWN} more" * (len(variants) > _MAX_NAMES_SHOWN)
    return ", ".join(variants[:_MAX_NAMES_SHOWN]) + more
