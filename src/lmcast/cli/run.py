"""The `lmcast run` command, which answers one prompt or holds a chat in the terminal."""

import json
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.cli import shared, terminal
from lmcast.cli.ranks import watch_ranks
from lmcast.cli.shared import none_if_minus_one, note
from lmcast.errors import UsageError
from lmcast.files import expanded, parse_json, read_json, read_text
from lmcast.runtime.chat import Chat
from lmcast.runtime.prompts import require_task
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import read_sampling

_DEFAULT_TRACE = Path("lmcast-trace.json")

# The sampling for what neither the user nor the model has set. It is llama.cpp's.
_USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_USUAL |= {"repeat_penalty": 1, "repeat_last_n": 64}


def _sampling(name: str, help: str) -> object:
    return Option(help=f"{help} Default: the model's own, or else {_USUAL[name]}.")


@shared.with_compile_options
def run(
    options: dict[str, object],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    prompt: Annotated[
        str | None,
        Option("-p", "--prompt", help="The prompt to answer. Without one, start a chat."),
    ] = None,
    file: Annotated[
        Path | None, Option("-f", "--file", help="Read the prompt from a file.")
    ] = None,
    image_files: shared.ImageFiles = None,
    image_max_tokens: shared.ImageMaxTokens = None,
    system: Annotated[
        str | None, Option("--system", "--system-prompt", help="The system message.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as raw text, without the chat template.")
    ] = False,
    max_tokens: Annotated[
        int,
        Option(
            "-n",
            "--n-predict",
            help="The most tokens to generate. -1 allows as many as fit in the context.",
        ),
    ] = -1,
    temp: Annotated[
        float | None,
        _sampling("temperature", "The sampling temperature. 0 always takes the likeliest token."),
    ] = None,
    top_k: Annotated[
        int | None,
        _sampling("top_k", "Sample from only this many of the likeliest tokens. 0 turns it off."),
    ] = None,
    top_p: Annotated[
        float | None,
        _sampling(
            "top_p",
            "Sample from the likeliest tokens whose probabilities add up to this. 1 turns it off.",
        ),
    ] = None,
    min_p: Annotated[
        float | None,
        _sampling(
            "min_p",
            "Drop tokens whose probability is below this fraction of the likeliest token's. "
            "0 turns it off.",
        ),
    ] = None,
    repeat_penalty: Annotated[
        float | None,
        _sampling("repeat_penalty", "Penalise recent tokens by this factor. 1 turns it off."),
    ] = None,
    repeat_last_n: Annotated[
        int | None,
        _sampling("repeat_last_n", "How many tokens --repeat-penalty covers. -1 covers all."),
    ] = None,
    seed: Annotated[
        int, Option("-s", "--seed", help="The seed for sampling. -1 picks a random one.")
    ] = -1,
    stop: Annotated[
        list[str] | None, Option(help="End the answer before this text. May be repeated.")
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Keep generating past end-of-sequence tokens.")
    ] = False,
    presence_penalty: Annotated[
        float,
        Option(help="Subtract this from the logit of each token that is already in the answer."),
    ] = 0.0,
    frequency_penalty: Annotated[
        float,
        Option(help="Subtract this from a token's logit for each time that it is in the answer."),
    ] = 0.0,
    json_schema: Annotated[
        str | None,
        Option(metavar="SCHEMA", help="Answer in JSON that fits this schema. {} allows any JSON."),
    ] = None,
    schema_file: Annotated[
        Path | None,
        Option("-jf", "--json-schema-file", help="Read the schema for --json-schema from a file."),
    ] = None,
    grammar: Annotated[
        str | None, Option(metavar="GBNF", help="Answer in text that fits this grammar.")
    ] = None,
    tools: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A JSON file with a list of functions, as in OpenAI's API. Each call of one is "
            "printed as a line of JSON.",
        ),
    ] = None,
    reasoning_effort: shared.ReasoningEffort = None,
    reasoning_budget: shared.ReasoningBudget = -1,
    adapter: shared.Adapter = None,
    chat_template_kwargs: Annotated[
        str,
        Option(
            metavar="JSON",
            help='Variables for the chat template, such as {"enable_thinking": false}.',
        ),
    ] = "{}",
    lookup: shared.Lookup = None,
    mmap: shared.Mmap = False,
    draft: shared.Draft = None,
    mtp: shared.Mtp = False,
    threads: shared.Threads = None,
    verbose: Annotated[
        bool,
        Option("-v", "--verbose", help="Show the bundle's settings, and how each image is tiled."),
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Show how long each op and device took, and write a trace.")
    ] = False,
    trace: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Turn on --profile, and write its Chrome trace to this file. "
            f"Default: {_DEFAULT_TRACE}.",
        ),
    ] = None,
    force: shared.Force = False,
) -> None:
    """Answer a prompt, or chat in the terminal."""
    given: dict[str, object] = {
        "max_tokens": none_if_minus_one(max_tokens),
        "temperature": temp,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repeat_penalty": repeat_penalty,
        "repeat_last_n": repeat_last_n,
        "seed": none_if_minus_one(seed),
        "stop": stop,
        "ignore_eos": ignore_eos,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "response_format": _response_format(json_schema, schema_file),
        "grammar": grammar,
        "reasoning_budget": none_if_minus_one(reasoning_budget),
    }
    given = {name: value for name, value in given.items() if value is not None}
    read_sampling(given)  # a mistake is reported before any compile
    if file is not None:
        if prompt is not None:
            raise UsageError("give the prompt with -p or with -f, not both")
        prompt = read_text(file, UsageError)
        prompt = prompt.removesuffix("\n") if raw else prompt.rstrip()
    if prompt is not None and not (prompt if raw else prompt.strip()):
        raise UsageError("the prompt is empty; give some text, or leave out -p and -f to chat")
    if raw and (prompt is None or system is not None):
        raise UsageError("--raw continues the text of -p or -f; give one, and leave out --system")

    variables = parse_json(chat_template_kwargs, "--chat-template-kwargs", UsageError)
    if raw and tools:
        raise UsageError("--tools needs the chat template; leave out --raw")
    settings = Conversation([], read_tool_use(tools and _tools(tools)), variables, reasoning_effort)
    model = shared.chosen_model(model, model_option)
    trace = expanded(trace or _DEFAULT_TRACE) if profile or trace else None
    if trace:
        from lmcast.outputs.sealed import check_report_destination

        check_report_destination(trace, force, expanded(model))

    start = time.perf_counter()
    loading = Loading(
        none_if_minus_one(threads),
        image_max_tokens,
        lookup=lookup,
        mtp=mtp,
        profile=bool(trace),
        map_weights=prompt is not None and not trace,
        mmap=mmap,
    )
    runner = api.open_runner(model, loading, True, options, draft)
    watch_ranks(runner)
    require_task(runner.manifest, "generate")
    note(f"load: {time.perf_counter() - start:.2f} s")
    if verbose:
        terminal.describe(runner)
    sampling = read_sampling({**_USUAL, **runner.own_sampling, **given})
    session = terminal.Terminal(Chat(runner, system, adapter, settings), sampling, verbose)
    for image in image_files or ():
        session.attach(image)
    if prompt is None:
        session.chat()
    else:
        session.answer(prompt, raw)
    if trace:
        _report_profile(runner, trace, force)


def _report_profile(runner: Runner, trace: Path, force: bool) -> None:
    """Print the profile's tables, and write its Chrome trace."""
    assert runner.profile
    end = time.perf_counter()
    from lmcast.outputs.sealed import write_text
    from lmcast.reports.profile import profile_lines
    from lmcast.reports.profile.chrome import chrome_trace
    from lmcast.reports.profile.totals import Totals

    if runner.local.device:
        runner.local.device.flush_traces()
    note("\n".join(profile_lines(Totals(runner.profile, runner.manifest, end))))
    write_text(trace, json.dumps(chrome_trace(runner.profile, runner.manifest)), force)
    note(f"The trace is in {trace}; open it with Perfetto")


def _tools(file: Path) -> object:
    """Return the list of tools in a JSON file."""
    try:
        return json.loads(read_text(file, UsageError))
    except (json.JSONDecodeError, RecursionError) as cause:
        raise UsageError(f"{file} is not valid JSON: {cause}") from cause


def _response_format(text: str | None, file: Path | None) -> dict[str, object] | None:
    """Return OpenAI's `response_format` for a schema given as text or in a file, or else None."""
    if text is not None and file is not None:
        raise UsageError("give the schema with --json-schema or with --json-schema-file, not both")
    if text is None and file is None:
        return None
    schema = (
        read_json(file, UsageError) if file else parse_json(text or "", "--json-schema", UsageError)
    )
    return {"type": "json_schema", "json_schema": {"schema": schema}}
