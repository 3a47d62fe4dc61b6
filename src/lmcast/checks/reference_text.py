"""Compares a bundle's tokenizer and chat template with its source's.

For a folder the reference is `transformers`. A GGUF's vocabulary has no other reader in Python
that splits text as llama.cpp does, so its reference is the file as lmcast reads it today. The same
goes for a folder with only a `tokenizer.model`, whose merges `transformers` may rank wrongly.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmcast.checks.reference import reference_config
from lmcast.errors import LmcastError, SourceError
from lmcast.files import read_text
from lmcast.sources import Checkpoint
from lmcast.sources.tokenizer.sentencepiece import MODEL_FILE
from lmcast.text.template import Message
from lmcast.text.tokenizer import Tokenizer

_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "additional_chat_templates/*.jinja")

_TEXTS = (
    "The value",
    " It's  12,345.6 (or 7%),\n\n\tand   they'VE said:\r\n    1. def f(x):  ",
    "naïve cafe\u0301 日本語 мир 🙂👍🏽",
)
_TURNS = {"system": "Be brief.", "user": " Two & two? ", "assistant": "Four."}
_CHATS = (("user",), ("user", "assistant", "user"), ("system", "user"))
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "now", "description": "", "parameters": _NO_ARGUMENTS},
    }
]

Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class TextReference:
    """The tokenizer and the chat template that a bundle's are compared with."""

    name: str
    vocabulary: Mapping[str, int]
    encode: Callable[[str, bool], list[int]]  # with or without the tokens that it adds itself
    render: Callable[[Sequence[Message], Tools], str | None]  # None if there is no template


def text_reference(checkpoint: Checkpoint) -> TextReference | None:
    """Return the reference for a checkpoint, or None if it has no tokenizer."""
    if not (tokenizer := checkpoint.tokenizer):
        return None
    if checkpoint.base and tokenizer is checkpoint.base.tokenizer:
        return text_reference(checkpoint.base)
    names = {file.path.name for file in checkpoint.other_files}
    is_inherited = checkpoint.base and names.isdisjoint(("tokenizer.json", "vocab.json"))
    if not names or is_inherited or MODEL_FILE in names:
        tokens = {text: id for id in range(tokenizer.size) if (text := tokenizer.token(id))}
        return TextReference(
            "the source's vocabulary", tokens, tokenizer.encode, _renderer(tokenizer)
        )
    try:
        return _from_transformers(checkpoint)
    except Exception as cause:  # transformers passes on the errors of many libraries
        reason = str(cause).strip().partition("\n")[0]
        raise SourceError(
            f"transformers cannot load the tokenizer of {checkpoint.name}: {reason}"
        ) from cause


def token_difference(
    bundled: Tokenizer | None,
    reference: TextReference | None,
    vocabulary: int,
    texts: Sequence[str],
) -> str | None:
    """Describe the first difference between the bundle's tokenizer and the reference, if any.

    One of the two may be missing, which is a difference too.
    """
    if not (bundled and reference):
        return f"only the {'bundle' if bundled else 'source'} has a tokenizer"
    known = {text: id for text, id in reference.vocabulary.items() if id < vocabulary}
    for text, id in sorted(known.items(), key=lambda item: item[1]):
        if bundled.token_id(text) != id:
            return f"token {id} is {bundled.token(id)!r}, and {text!r} in {reference.name}"
    # Encoding the text of each token exercises the merges that make it.
    words = (bundled.decode([id]) for id in known.values())
    marked = (f"a{text}b {text} c" for text in bundled.added_tokens if text in known)
    probes = [(text, True) for text in _TEXTS]
    probes += [(text, False) for text in (*texts, *_joined(marked), *_joined(words))]
    for text, adds in probes:
        found, expected = bundled.encode(text, adds), reference.encode(text, adds)
        if found != expected:
            at = _common_length(found, expected)
            here, there = (
                [bundled.token(id) for id in ids[at : at + 4]] for ids in (found, expected)
            )
            return f"it cuts a text into {here} where {reference.name} gives {there}"
    return None


def template_difference(bundled: Tokenizer, reference: TextReference) -> str | None:
    """Describe the first chat that the two templates render differently, if there is one."""
    for roles, tools in (*((roles, None) for roles in _CHATS), (_CHATS[0], _TOOLS)):
        messages = [{"role": role, "content": _TURNS[role]} for role in roles]
        found = _rendered(_renderer(bundled), messages, tools)
        expected = _rendered(reference.render, messages, tools)
        if found is None or expected is None:
            if found != expected:
                return f"only the {'source' if found is None else 'bundle'} renders a chat"
        elif found != expected:
            at = max(0, _common_length(found, expected) - 10)
            here, there = found[at : at + 50], expected[at : at + 50]
            return f"it writes {here!r} where {reference.name} gives {there!r}"
    return None


def _rendered(
    render: Callable[[Sequence[Message], Tools], str | None], messages: list[Any], tools: Tools
) -> str | None:
    """Render a chat, or return None if the template refuses it.

    The messages are given as strings, or as lists of parts if the template drops strings.
    """
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for chat in (messages, parts):
        try:
            text = render(chat, tools)
        except Exception:  # a template is a program, and can fail in any way
            continue
        if text is None or chat is parts or _TURNS["user"].strip() in text:
            return text
    return None


def _renderer(tokenizer: Tokenizer) -> Callable[[Sequence[Message], Tools], str | None]:
    def render(messages: Sequence[Message], tools: Tools) -> str | None:
        template = tokenizer.template
        return template.render(messages, True, {"tools": tools}) if template else None

    return render


def _from_transformers(checkpoint: Checkpoint) -> TextReference:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        _copy_as_utf8(checkpoint.other_files[0].path.parent, Path(folder))
        config = reference_config(checkpoint)
        config.name_or_path = checkpoint.name
        auto = transformers.AutoTokenizer
        loaded: Any = auto.from_pretrained(folder, config=config, trust_remote_code=False)
        if not _keeps_text(loaded):  # its class is for another alphabet than the vocabulary's
            saved = transformers.TokenizersBackend.from_pretrained(folder)
            loaded = saved if _keeps_text(saved) else loaded
        processors = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
    is_vision = "vision_config" in checkpoint.config
    if processors and (is_vision or not loaded.chat_template):
        loaded.chat_template = processors

    def render(messages: Sequence[Message], tools: Tools) -> str | None:
        keywords = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
        return loaded.apply_chat_template(messages, **keywords) if loaded.chat_template else None

    def encode(text: str, adds: bool) -> list[int]:
        return list(loaded.encode(text, add_special_tokens=adds, verbose=False))

    return TextReference("transformers", loaded.get_vocab(), encode, render)


def _copy_as_utf8(source: Path, copy: Path) -> None:
    """Copy a folder's tokenizer files as UTF-8, the only encoding that `transformers` reads.

    A file that is not text cannot be the tokenizer's, and is skipped.
    """
    for path in (path for pattern in _FILES for path in source.glob(pattern)):
        (target := copy / path.relative_to(source)).parent.mkdir(exist_ok=True)
        try:
            target.write_text(read_text(path, SourceError), encoding="utf-8")
        except LmcastError:
            continue


def _keeps_text(tokenizer: Any) -> bool:
    """Return whether a text comes back unchanged from being encoded and decoded."""
    try:
        ids = tokenizer.encode(_TEXTS[0], add_special_tokens=False)
    except Exception:  # the library raises nothing narrower
        return False
    return bool(tokenizer.decode(ids).strip() == _TEXTS[0])


def _joined(pieces: Iterator[str]) -> list[str]:
    """Join the pieces into texts of a few thousand pieces each."""
    listed = list(pieces)
    return [" ".join(listed[at : at + 4096]) for at in range(0, len(listed), 4096)]


def _common_length(a: Sequence[object], b: Sequence[object]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(a), len(b)))
