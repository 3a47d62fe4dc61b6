"""The `lmcast` command line.

Only a command's result goes to standard output. Progress, warnings and errors go to standard error.
"""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterable
from typing import Annotated, NoReturn

import typer

from lmcast.cli.ranks import tell_other_ranks
from lmcast.cli.shared import note, with_optional_values
from lmcast.errors import LmcastError
from lmcast.version import __version__

# Each command is a module in this package. It defines a function with the command's name, or an
# `app` if the command has subcommands.
COMMANDS = (
    "compile",
    "run",
    "serve",
    "batch",
    "embed",
    "rerank",
    "pull",
    "list",
    "rm",
    "plan",
    "verify",
    "bench",
    "eval",
    "export",
    "devices",
    "npu",
)
_MPI_COMMANDS = ("run", "serve", "batch", "bench", "eval")


def application(commands: Iterable[str]) -> typer.Typer:
    """Build the Typer application, importing only the modules of the given commands."""
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in commands:
        module = importlib.import_module(f"lmcast.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command()(getattr(module, name))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lmcast {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile language models ahead of time, and run them."""


def main() -> None:
    """Run the command in `sys.argv`, and report an expected failure as one `error:` message."""
    gc.disable()  # start sooner: the imports create many objects, but no garbage
    app = application([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)
    gc.freeze()
    gc.enable()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        try:
            app(with_optional_values(sys.argv[1:], app), prog_name="lmcast")
        finally:
            sys.stdout.flush()
    except LmcastError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory; try a smaller --quant, --context or --batch")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the flush at exit would fail too
        _fail(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")


def _fail(message: str) -> NoReturn:
    if sys.argv[1] in _MPI_COMMANDS:
        tell_other_ranks(message)
    note(f"error: {message}")
    sys.exit(1)
