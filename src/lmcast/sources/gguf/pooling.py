"""Reads what a GGUF file says about embedding and reranking.

The format has no place for a model's prompts, for its longest input, or for whether it normalises.
Vectors are normalised, as llama.cpp and Ollama do by default.
"""

import json
import re

from lmcast.bundle.pooling import Dense, Messages, Mode, Pooling
from lmcast.sources.gguf.file import File
from lmcast.sources.gguf.vocabulary import Style
from lmcast.sources.pooling import yes_and_no
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer

# The values of `pooling_type`.
_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "last"}
_NONE, _RANK = 0, 4


def read_pooling(file: File, tokenizer: Tokenizer | None) -> Pooling | None:
    """Return the file's pooling, or None if it has none. A reranker's template is set here."""
    kind = file.get(f"{file.architecture}.pooling_type", int, _NONE)
    if "cls.output.weight" in file.tensors:
        return _reranker(file, tokenizer)
    if kind == _NONE:
        return None
    if kind not in _MODES:
        finding = (
            "the classifier is missing" if kind == _RANK else f"pooling_type {kind} is unknown"
        )
        file.fail(f"{finding}; convert the model again")
    layers = (name for name in ("dense_2", "dense_3") if f"{name}.weight" in file.tensors)
    dense = [
        Dense(
            width=file.shape(f"{name}.weight")[0],
            has_bias=f"{name}.bias" in file.tensors,
            activation="identity",
        )
        for name in layers
    ]
    return Pooling(task="embed", mode=_MODES[kind], dense=dense, normalises=True)


def _reranker(file: File, tokenizer: Tokenizer | None) -> Pooling:
    """Return the pooling of a classifier, whose rows are one score's, or those of yes and no."""
    has_types = file.get("tokenizer.ggml.model", str, "") == Style.WORDPIECE
    pooling = Pooling(task="rerank", mode=None, has_token_types=has_types)
    if tokenizer and (form := file.get("tokenizer.chat_template.rerank", str, "")):
        tokenizer.template = ChatTemplate(_as_template(form), tokenizer.special_tokens)
        pooling = pooling.changed(messages=Messages())
    labels = file.get_list(f"{file.architecture}.classifier.output_labels", str, [])
    if tokenizer and labels == ["yes", "no"]:
        return pooling.changed(mode="last", answers=yes_and_no(tokenizer))
    return pooling


def _as_template(form: str) -> str:
    """Return the Jinja for a text with `{query}` and `{document}`. All the rest stays text."""
    fields = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    parts = re.split(r"(\{query\}|\{document\})", form)
    return "".join("{{ " + fields.get(p, json.dumps(p, ensure_ascii=False)) + " }}" for p in parts)
