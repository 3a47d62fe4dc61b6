"""The `lmcast rerank` command, which orders a file's texts by how well they answer a query."""

import heapq
import json
from typing import Annotated

from typer import Option

from lmcast import api
from lmcast.cli import passages, shared
from lmcast.files import expanded, text_file
from lmcast.progress import Workers
from lmcast.runtime.runner import Loading
from lmcast.runtime.texts import Texts


@shared.with_compile_options
def rerank(
    options: dict[str, object],
    query: Annotated[str, Option("-q", "--query", help="The question that the texts may answer.")],
    file: passages.File,
    model: shared.ModelArgument = None,
    model_option: shared.ModelOption = None,
    top_n: Annotated[
        int | None, Option("-n", "--top-n", min=1, metavar="N", help="Show only the best N texts.")
    ] = None,
    prompt_name: passages.PromptName = None,
    truncate: passages.Truncate = False,
    field: passages.Field = "text",
    adapter: shared.Adapter = None,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
) -> None:
    """Print each text's score, its index from 0 and the text, from the best answer to a query."""
    name = shared.chosen_model(model, model_option)
    with text_file(expanded(file)) as lines:
        count = passages.count_passages(lines, field)
        runner = api.open_runner(name, Loading(shared.none_if_minus_one(threads)), True, options)
        encoder = Texts(runner.prompts, "rerank", prompt_name, truncate, "--truncate")
        scores = runner.pooled(encoder.pairs(query, passages.read_passages(lines, field)), adapter)
        shown = Workers(1, show=True).track("Scoring", scores, count)
        rows = enumerate(zip(shown, passages.read_passages(lines, field), strict=False))
        results = ((float(score), index, passage.text) for index, ((score,), passage) in rows)
        best = heapq.nlargest(top_n or count, results, key=lambda result: result[0])
    if as_json:
        names = "relevance_score", "index", "text"
        print(json.dumps({"results": [dict(zip(names, row, strict=True)) for row in best]}))
        return
    for score, index, text in best:
        print(f"{score:.4f}\t{index}\t{' '.join(text.split())}")
