"""The `lmcast eval` command, which compares models by their quality, size and speed."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lmcast import api
from lmcast.bundle.fitting import SizeOptions
from lmcast.cli import shared
from lmcast.cli.ranks import watch_ranks
from lmcast.errors import UsageError
from lmcast.files import expanded, text_file
from lmcast.outputs.sealed import check_destination, check_report_destination, write_text
from lmcast.progress import Workers
from lmcast.reports.evaluation import evaluate
from lmcast.reports.evaluation.contender import Contender
from lmcast.reports.evaluation.page import evaluation_page
from lmcast.reports.evaluation.rows import is_task, read_rows
from lmcast.reports.evaluation.tasks import GROUP_SIZE, Asking
from lmcast.reports.evaluation.text import DEFAULT_WINDOW
from lmcast.runtime.prompts import require_task
from lmcast.runtime.runner import Loading


@shared.with_compile_options
def eval(
    options: dict[str, object],
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help="Bundles or sources, with one tokenizer. The others are compared with the first.",
        ),
    ],
    file: Annotated[
        Path,
        Option(
            "-f",
            "--file",
            help="A text, which is scored in windows of -c tokens (512 by default). Or a task in "
            "JSON Lines, whose rows have a prompt, an answer and perhaps choices.",
        ),
    ],
    adapter: Annotated[
        str | None,
        Option(metavar="NAME", help="Use this unmerged adapter in each model that has it."),
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Put a task's prompts through the chat template.")
    ] = False,
    reasoning_budget: Annotated[
        int,
        Option(min=0, metavar="N", help="In a chat, allow a thought of N tokens before an answer."),
    ] = 0,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write a web page that plots quality against size."),
    ] = None,
    force: shared.Force = False,
) -> None:
    """Measure models' perplexity on a text or their accuracy on a task, and compare them."""
    if html:
        check_destination(html := expanded(html), force, filter(Path.exists, [expanded(file)]))
        for model in models:
            check_report_destination(html, force, expanded(model))
    with text_file(expanded(file)) as text:
        method: int | Asking
        if is_task(text):
            if not sum(1 for _ in read_rows(text)):  # and a bad row is found before any compile
                raise UsageError(f"{file} is empty; give a row on each line")
            method, cache_tokens = Asking(chat, reasoning_budget), GROUP_SIZE
        elif chat or reasoning_budget:
            raise UsageError(f"{file} is a text, and --chat and --reasoning-budget are for a task")
        else:
            context = SizeOptions.read(options).context
            method, cache_tokens = DEFAULT_WINDOW if context is None else context or 1 << 62, 0
        loading = Loading(shared.none_if_minus_one(threads), cache_tokens=cache_tokens)
        contenders = _opened(models, loading, options, adapter)
        evaluation = evaluate(contenders, text, method, Workers(1, show=True))
    print(json.dumps(evaluation.as_json()) if as_json else "\n".join(evaluation.lines()))
    if html:
        write_text(html, evaluation_page(evaluation), force)


def _opened(
    models: list[str], loading: Loading, options: dict[str, object], adapter: str | None
) -> list[Contender]:
    """Load all the models. Raise UsageError if an adapter is named that none of them has."""
    contenders = []
    adapters = [name for name in models if (expanded(name) / "adapter_config.json").exists()]
    for name in models:
        # `--base` is for the adapters, beside which their base may be measured too.
        own = options | {"base": None} if adapters and name not in adapters else options
        watch_ranks(runner := api.open_runner(name, loading, True, own))
        require_task(runner.manifest, "generate")
        has_adapter = adapter in runner.manifest.settings.lora
        contenders.append(Contender(name, runner, adapter if has_adapter else None))
    if not any(contender.adapter for contender in contenders):
        contenders[-1].runner.prompts.adapter(adapter)
    return contenders
