"""The command line. Only a command's result goes to standard output."""

import io
import os
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from lmcast.cli import bench, compile, devices, export, npu, plan, run, serve, verify
from lmcast.cli.shared import note, with_optional_values
from lmcast.errors import LmcastError
from lmcast.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    compile.compile,
    run.run,
    serve.serve,
    plan.plan,
    verify.verify,
    bench.bench,
    export.export,
):
    app.command()(command)
app.add_typer(devices.app, name="devices")
app.add_typer(npu.app, name="npu")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lmcast {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Compile language models ahead of time, and run them."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        try:
            app(with_optional_values(sys.argv[1:]), prog_name="lmcast")
        finally:
            sys.stdout.flush()
    except LmcastError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory; try a smaller --quant, --context or --batch")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's last flush fails again
        _fail(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")


def _fail(message: str) -> NoReturn:
    note(f"error: {message}")
    sys.exit(1)
