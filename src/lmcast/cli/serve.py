"""The `lmcast serve` command, which starts the HTTP server."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.cli import shared
from lmcast.cli.ranks import watch_ranks
from lmcast.errors import UsageError
from lmcast.files import read_text
from lmcast.runtime.runner import Loading
from lmcast.server.access import read_access
from lmcast.units import in_units, read_size

_KEY_VARIABLE = "LMCAST_API_KEY"


@shared.with_compile_options
def serve(
    options: dict[str, object],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The port to listen on. 0 takes any free port.")
    ] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            help="Require clients to send this API key. May be repeated, to accept several. "
            f"Default: ${_KEY_VARIABLE}.",
        ),
    ] = None,
    api_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="A file of API keys to accept, one on each line.")
    ] = None,
    cors: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN",
            help="Let web pages from this origin call the server. May be repeated.",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="Accept requests addressed to this host name. May be repeated."
        ),
    ] = None,
    alias: Annotated[
        str | None,
        Option(
            "-a", "--alias", help="The model's name in the API. Default: the name of its source."
        ),
    ] = None,
    max_body: Annotated[
        str, Option(metavar="BYTES", help="The largest request body to accept.")
    ] = "16MiB",
    max_queue: Annotated[
        int, Option(min=0, help="How many requests may wait while the batch is full.")
    ] = 64,
    cache_tokens: Annotated[
        int | None,
        Option(
            min=0,
            help="How many tokens the prefix cache keeps. 0 turns it off. Default: all that fit.",
        ),
    ] = None,
    lookup: shared.Lookup = None,
    mmap: shared.Mmap = False,
    draft: shared.Draft = None,
    mtp: shared.Mtp = False,
    image_max_tokens: shared.ImageMaxTokens = None,
    threads: shared.Threads = None,
) -> None:
    """Serve a model over an OpenAI-compatible HTTP API, with a chat page."""
    from lmcast.server import listen

    name = shared.chosen_model(model, model_option)
    keys = _api_keys(api_key or [], api_key_file)
    try:
        max_body_bytes = read_size(max_body)
    except ValueError as cause:
        raise UsageError(f"--max-body is {max_body!r} ({cause})") from cause
    prefix_cache_tokens = sys.maxsize if cache_tokens is None else cache_tokens
    loading = Loading(
        shared.none_if_minus_one(threads),
        image_max_tokens,
        prefix_cache_tokens,
        lookup,
        mmap=mmap,
        mtp=mtp,
    )
    with listen.bind(host, port) as listener:
        access = read_access(keys, cors or (), allow_host or (), host, listener.getsockname()[0])
        runner = api.open_runner(name, loading, True, options, draft)
        watch_ranks(runner)
        source = Path(runner.manifest.source.name)
        listed_name = alias or (source.name if source.is_absolute() else source.as_posix())
        if listed_name in runner.manifest.settings.lora:
            raise UsageError(
                f"the model and an adapter are both named {listed_name}; "
                "give the model another name with --alias"
            )
        names = listed_name, source.name, name, Path(name).name
        policy = listen.Policy(names, access, max_body_bytes, max_queue)
        settings, cache = runner.manifest.settings, in_units(runner.manifest.sizes["state"])
        shared.note(
            f"context: {settings.context} tokens; batch: {settings.batch}; KV cache: up to {cache}"
        )
        listen.serve(runner, listener, policy, shared.note)


def _api_keys(given: list[str], file: Path | None) -> list[bytes]:
    """Return the API keys from the options or, if they give none, from the environment.

    An empty key raises UsageError, so that a lost secret never leaves the server open.
    """
    keys = [("--api-key", os.fsencode(key)) for key in given]
    if file is not None:
        lines = read_text(file, UsageError).encode().splitlines()
        listed = [line.strip() for line in lines if line.strip()]
        keys += [(f"--api-key-file {file}", key) for key in listed or [b""]]
    # The variable is read here, because Typer would treat an empty one as unset.
    if not keys and _KEY_VARIABLE in os.environ:
        keys = [(_KEY_VARIABLE, os.fsencode(os.environ[_KEY_VARIABLE]))]
    for where, key in keys:
        if not key.strip():
            raise UsageError(f"{where} is empty; give a key, or leave it out to serve without one")
        if key != key.strip() or b"\n" in key:
            raise UsageError(
                f"{where} has a line break, or leading or trailing spaces; remove them"
            )
    return [key for _, key in keys]
