"""`lmcast serve`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.cli import shared
from lmcast.cli.ranks import mind_ranks
from lmcast.errors import UsageError
from lmcast.files import read_text
from lmcast.runtime.runner import Loading
from lmcast.server.access import read_access
from lmcast.units import read_size

_KEY_VARIABLE = "LMCAST_API_KEY"


@shared.with_compile_options
def serve(
    options: dict[str, object],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(metavar="KEY", help=f"One that clients may send. Default: ${_KEY_VARIABLE}."),
    ] = None,
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="More keys, one on each line.")
    ] = None,
    cors: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="A site whose pages may call the server.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A name by which clients reach the server.")
    ] = None,
    alias: Annotated[
        str | None, Option("-a", "--alias", help="The model's name. Default: that of its source.")
    ] = None,
    max_body: Annotated[str, Option(metavar="BYTES", help="Of a request.")] = "16MiB",
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for a slot.")] = 64,
    cache_tokens: Annotated[
        int | None, Option(min=0, help="Kept for the prefix cache. Default: all that fit.")
    ] = None,
    lookup: shared.Lookup = False,
    draft: shared.Draft = None,
    image_max_tokens: shared.ImageMaxTokens = None,
    threads: shared.Threads = None,
) -> None:
    """Serve OpenAI's API, and a chat page."""
    from lmcast.server import listen

    name = shared.one_model(model, model_option)
    keys = _keys(api_key or [], api_key_file)
    try:
        most_body = read_size(max_body)
    except ValueError as cause:
        raise UsageError(f"--max-body is {max_body!r} ({cause})") from cause
    kept = sys.maxsize if cache_tokens is None else cache_tokens
    loading = Loading(shared.unless_automatic(threads), image_max_tokens, kept, lookup)
    with listen.bind(host, port) as listener:
        access = read_access(keys, cors or (), allow_host or (), host, listener.getsockname()[0])
        runner = api.open_runner(name, loading, True, options, draft)
        mind_ranks(runner)
        source = Path(runner.manifest.source.name)
        own = alias or (source.name if source.is_absolute() else source.as_posix())
        if own in runner.manifest.settings.lora:
            raise UsageError(f"the model and an adapter are both named {own}; set --alias")
        names = own, source.name, name, Path(name).name
        policy = listen.Policy(names, access, most_body, max_queue)
        listen.serve(runner, listener, policy, shared.note)


def _keys(given: list[str], file: Path | None) -> list[bytes]:
    """The keys of the options, or else of the environment. An empty one never means "no key"."""
    keys = [("--api-key", os.fsencode(key)) for key in given]
    if file is not None:
        lines = read_text(file, UsageError).encode().splitlines()
        listed = [line.strip() for line in lines if line.strip()]
        keys += [(f"--api-key-file {file}", key) for key in listed or [b""]]
    # Typer would take an empty variable for an absent one.
    if not keys and _KEY_VARIABLE in os.environ:
        keys = [(_KEY_VARIABLE, os.fsencode(os.environ[_KEY_VARIABLE]))]
    for where, key in keys:
        if not key.strip():
            raise UsageError(f"{where} is empty; give a key, or leave it out to serve without one")
        if key != key.strip() or b"\n" in key:
            raise UsageError(f"{where} has a line break, or spaces at an end; remove them")
    return [key for _, key in keys]
