"""The `lmcast serve` command, which starts the HTTP server."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL...",
            help="Compiled bundles, or Hugging Face ids, model folders or GGUF files, which are "
            "compiled into the cache. Of several, each is loaded when a request needs it.",
        ),
    ] = None,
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
        list[str] | None,
        Option(
            "-a",
            "--alias",
            help="The model's name in the API. Give one for each model. Default: the name of its "
            "source or, with several models, of a bundle's folder.",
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
    """Serve models through the APIs of OpenAI, Anthropic and Ollama, with a chat page."""
    from lmcast.server import listen
    from lmcast.server.startup import only_model, several_models

    names, aliases = [*(models or ()), *filter(None, [model_option])], alias or []
    if not names:
        raise UsageError("name a model: a bundle, a folder, a GGUF file or a Hugging Face id")
    if len(aliases) not in (0, len(names)):
        raise UsageError(f"give --alias once for each of the {len(names)} models, or not at all")
    if draft and len(names) > 1:
        raise UsageError("a draft model serves one model; leave out -md, or the other models")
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
        for_strangers=True,
    )
    with listen.bind(host, port) as listener:
        access = read_access(keys, cors or (), allow_host or (), host, listener.getsockname()[0])
        if len(names) == 1:
            watch_ranks(runner := api.open_runner(names[0], loading, True, options, draft))
            served = only_model(runner, names[0], *aliases)
        else:
            served = several_models(names, aliases, loading, options)
        for model in served.all:
            manifest, heading = model.bundle.manifest, f"{model.name}: " if len(names) > 1 else ""
            context, batch = manifest.settings.context, manifest.settings.batch
            state = manifest.sizes["state"]
            cache = f"; KV cache: up to {in_units(state)}" if state else ""
            shared.note(f"{heading}context: {context} tokens; batch: {batch}{cache}")
        listen.serve(
            served, listener, listen.Policy(access, max_body_bytes, max_queue), shared.note
        )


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
