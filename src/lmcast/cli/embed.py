"""The `lmcast embed` command, which writes a vector for each text in a file."""

from collections import deque
from pathlib import Path
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.cli import passages, shared
from lmcast.files import expanded, text_file
from lmcast.outputs.arrays import check_array_destination, write_rows
from lmcast.progress import Workers
from lmcast.runtime.pooling import Dimensions
from lmcast.runtime.runner import Loading
from lmcast.runtime.texts import Texts


@shared.with_compile_options
def embed(
    options: dict[str, object],
    file: passages.File,
    output: Annotated[
        Path,
        Option("-o", "--output", help="The .npy file, which gets a float32 row for each text."),
    ],
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    prompt_name: passages.PromptName = None,
    dimensions: Annotated[
        int | None, Option(min=1, metavar="N", help="Keep only the first N values of each vector.")
    ] = None,
    truncate: passages.Truncate = False,
    field: passages.Field = "text",
    adapter: shared.Adapter = None,
    threads: shared.Threads = None,
    force: shared.Force = False,
) -> None:
    """Write a vector for each text in a file."""
    name, file, output = shared.chosen_model(model, model_option), expanded(file), expanded(output)
    inputs = [file] if file.is_file() else []
    own = [path for path in shared.model_files(name) if path.suffix != ".npy"]
    check_array_destination(output, force, [*inputs, *own])
    with text_file(file) as lines:
        count, workers = passages.count_passages(lines, field), Workers(1, show=True)
        runner = api.open_runner(name, Loading(shared.none_if_minus_one(threads)), True, options)
        encoder = Texts(runner.prompts, "embed", prompt_name, truncate, "--truncate")
        kept = Dimensions(runner.manifest, dimensions)
        if not truncate:  # so that a long text near the end wastes no hours
            texts = encoder.passages(passages.read_passages(lines, field))
            deque(workers.track("Checking lengths", texts, count), maxlen=0)
        vectors = runner.pooled(encoder.passages(passages.read_passages(lines, field)), adapter)
        rows = map(kept.of, workers.track("Embedding", vectors, count))
        write_rows(output, (count, kept.count), rows, force, inputs)
    shared.note(f"Wrote {count} vectors of {kept.count} values to {output}")
