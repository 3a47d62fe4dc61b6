"""The `lmcast batch` command, which answers a file of requests."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lmcast import api
from lmcast.cli import shared
from lmcast.cli.ranks import watch_ranks
from lmcast.errors import UsageError
from lmcast.files import expanded, read_text
from lmcast.runtime.prompts import require_task
from lmcast.runtime.runner import Loading


@shared.with_compile_options
def batch(
    options: dict[str, object],
    file: Annotated[
        Path,
        Option(
            "-f",
            "--file",
            help="The requests, one on each line: rows of OpenAI's Batch API, or plain prompts.",
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            help="The file for the results, in JSON Lines. Those that it has already are kept.",
        ),
    ],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    seed: Annotated[
        int, Option("-s", "--seed", help="Each row's seed is made from this number and its id.")
    ] = 0,
    max_tokens: Annotated[
        int,
        Option(
            "-n",
            "--n-predict",
            min=-1,
            help="The most tokens to generate for a row that has no limit of its own.",
        ),
    ] = -1,
    temp: Annotated[
        float | None,
        Option(help="The temperature for a row that has none. Default: the model's own, or 1."),
    ] = None,
    system: Annotated[
        str | None,
        Option("--system", "--system-prompt", help="The system message for plain prompts."),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue plain prompts as raw text, without the chat template.")
    ] = False,
    lookup: shared.Lookup = None,
    mmap: shared.Mmap = False,
    draft: shared.Draft = None,
    mtp: shared.Mtp = False,
    image_max_tokens: shared.ImageMaxTokens = None,
    threads: shared.Threads = None,
    force: Annotated[
        bool, Option("--force", help="Drop whatever the output holds beside these rows' results.")
    ] = False,
) -> None:
    """Answer a file of requests. After an interruption, the same command goes on from there."""
    from lmcast.outputs.results import Results
    from lmcast.progress import Workers
    from lmcast.server.batch import ID_PREFIX, Defaults, answer_rows, read_rows
    from lmcast.server.startup import only_model

    name, file, output = shared.chosen_model(model, model_option), expanded(file), expanded(output)
    if not (text := read_text(file, UsageError)).strip():
        raise UsageError(f"{file} is empty; give a request or a prompt on each line")
    if not max_tokens:
        raise UsageError("-n must be at least 1, or -1 for no limit")
    if raw and system is not None:
        raise UsageError("--raw has no system message; leave one of them out")
    threads = shared.none_if_minus_one(threads)
    loading = Loading(
        threads, image_max_tokens, sys.maxsize, lookup, mmap=mmap, mtp=mtp, for_strangers=True
    )
    watch_ranks(runner := api.open_runner(name, loading, True, options, draft))
    require_task(runner.manifest, "generate")
    (served,) = only_model(runner, name).all

    is_raw = raw or not (runner.tokenizer and runner.tokenizer.template)
    fields = {} if temp is None else {"temperature": temp}
    defaults = Defaults(seed, shared.none_if_minus_one(max_tokens), fields, system, is_raw)
    rows = read_rows(text, file.suffix.lower() == ".txt", defaults, served.bundle.identity)
    results, errors = Results(output, [row.id for row in rows], ID_PREFIX, file), list[Any]()
    with results.opened(force):
        left = [row for row in rows if row.id not in results.lines]
        if len(left) < len(rows):
            shared.note(f"{output} has {len(rows) - len(left)} of the {len(rows)} results already")
        for result in Workers(1, show=True).track(
            "Answering", answer_rows(served, left), len(left)
        ):
            results.add(result)
            errors += filter(None, [result["error"]])
    shared.note(f"Wrote {len(rows)} results to {output}")
    if errors:
        first = min(errors, key=lambda error: error["line"])["message"]
        shared.note(f"warning: {len(errors)} of them are errors; the first is for {first}")
