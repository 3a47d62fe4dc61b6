"""The options of `embed` and `rerank`, and the reading of their files of texts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Option

from lmcast.errors import UsageError
from lmcast.files import TextFile

File = Annotated[
    Path,
    Option(
        "-f",
        "--file",
        help="The texts, one on each line. In a .jsonl file, each is a string or an object.",
    ),
]
Field = Annotated[
    str, Option(metavar="NAME", help="The field that holds the text, in the objects of JSON Lines.")
]
PromptName = Annotated[
    str | None,
    Option(metavar="NAME", help="Put this one of the model's prompts, such as query, before each."),
]
Truncate = Annotated[
    bool, Option("--truncate", help="Keep only the beginning of a text that is too long.")
]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Passage(NamedTuple):
    """One of a file's texts, with the words that say where it is."""

    text: str
    place: str


def read_passages(file: TextFile, field: str) -> Iterator[Passage]:
    """Yield a file's texts. In plain text an empty line is one too, so that rows match lines."""
    is_json = _is_json_lines(file)
    for number, line in enumerate(file.lines(), 1):
        place = f"line {number} of {file.name}"
        if not is_json:
            yield Passage(line.removesuffix("\n"), place)
        elif line.strip():
            yield Passage(_text_in(line, field, place), place)


def count_passages(file: TextFile, field: str) -> int:
    """Return how many texts a file has. Raise UsageError if it has none, or a bad row."""
    if not (count := sum(1 for _ in read_passages(file, field))):
        raise UsageError(f"{file.name} is empty; give a text on each line")
    return count


def _is_json_lines(file: TextFile) -> bool:
    """Return whether a file is in JSON Lines, by its name or else by how it begins."""
    if (name := file.name.lower()).endswith((*_JSON_SUFFIXES, ".txt")):
        return name.endswith(_JSON_SUFFIXES)
    return bool(re.match(r'\s*\{\s*"[^"\n]*"\s*:', next(file.blocks(), "")))


def _text_in(line: str, field: str, place: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as cause:
        reason = getattr(cause, "msg", cause)
        raise UsageError(f"{place} is not valid JSON: {reason}; put each on one line") from cause
    if isinstance(value, list):
        raise UsageError(f"{place} is a JSON array; put each text on a line of its own")
    if not isinstance(text := value.get(field) if isinstance(value, dict) else value, str):
        raise UsageError(
            f'{place} must be a string, or an object with a string as "{field}"; '
            "name another field with --field"
        )
    return text
