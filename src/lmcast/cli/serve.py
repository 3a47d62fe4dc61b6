"""`lmcast serve`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.cli import shared
from lmcast.cli.ranks import mind_ranks
from lmcast.errors import UsageError
from lmcast.runtime.runner import Loading
from lmcast.units import read_size


@shared.with_compile_options
def serve(
    options: dict[str, object],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="LMCAST_API_KEY", metavar="KEY", help="That clients must send.")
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
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise UsageError("--api-key is empty, or has spaces at an end")
    try:
        most_body = read_size(max_body)
    except ValueError as cause:
        raise UsageError(f"--max-body is {max_body!r} ({cause})") from cause
    kept = sys.maxsize if cache_tokens is None else cache_tokens
    loading = Loading(shared.unless_automatic(threads), image_max_tokens, kept, lookup)
    with listen.bind(host, port) as listener:
        runner = api.open_runner(name, loading, True, options, draft)
        mind_ranks(runner)
        source = Path(runner.manifest.source.name)
        own = alias or (source.name if source.is_absolute() else source.as_posix())
        if own in runner.manifest.settings.lora:
            raise UsageError(f"the model and an adapter are both named {own}; set --alias")
        names = own, source.name, name, Path(name).name
        listen.serve(
            runner, listener, listen.Policy(names, api_key, most_body, max_queue), shared.note
        )
