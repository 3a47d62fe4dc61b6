"""Reads what a GGUF file says about chatting: its template, its end tokens and its sampling."""

import re
from collections.abc import Mapping

from lmcast.bundle.configs import advised_sampling
from lmcast.sources.gguf.file import File
from lmcast.text.template import with_tool_template
from lmcast.text.tokenizer import Tokenizer

# The texts of tokens that end an answer. A file names only one or two such tokens, and often not
# the one that ends a turn.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<end_of_utterance>", "<|eot|>"),
    *("<|return|>", "<|call|>", "<EOT>", "▁<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
)

CHATML = r"""
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ message.content ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}"""

# In place of a template, a file may give the name of one.
_BY_NAME = {"chatml": CHATML}

# For each key under `general.sampling`, its name in generation_config.json.
_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"} | {
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repeat_last_n",
}

# What goes before and after a template, to make its result begin with exactly one BOS.
_WITH_BOS = (
    "{# Begins with one BOS. #}{% set whole_prompt %}\n",
    "{{ '' }}{% endset %}"
    "{{ '' if whole_prompt.lstrip().startswith(bos_token) else bos_token }}{{ whole_prompt }}",
)

_BEGINS_WITH_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")


def template_source(file: File, bos: str | None) -> str | None:
    """Return the file's chat templates as one, which begins a chat with `bos` if that is given.

    llama.cpp adds that token to every prompt, so some tools take it out of the template.
    """
    default, for_tools = (
        _source(file, f"tokenizer.chat_template{ending}") for ending in ("", ".tool_use")
    )
    source = with_tool_template(default, for_tools) if default else for_tools
    # Ollama keeps a template outside the file. The tokens tell if it is the commonest kind.
    is_blob = file.paths[0].name.startswith("sha256-") if file.parts else False
    if not source and is_blob and "<|im_start|>" in file.get_list("tokenizer.ggml.tokens", str):
        source = CHATML
    if not source or not bos:
        return source
    if source.startswith((bos, _WITH_BOS[0])) or _BEGINS_WITH_BOS.match(source):
        return source
    return source.removesuffix("\n").join(_WITH_BOS)  # Jinja drops a template's last newline


def _source(file: File, key: str) -> str | None:
    """Return the template in a key, which may hold the name of one.

    An unknown name gives None, since as a template it would leave out every message.
    """
    source = file.get(key, str, "")
    return source if "{{" in source or "{%" in source else _BY_NAME.get(source)


def end_texts(tokens: set[str]) -> set[str]:
    """Return those of the tokens that are known, by their text, to end an answer."""
    ends = tokens.intersection(_ENDS)
    # In the Harmony format, <|end|> only separates the messages of one answer.
    return ends - {"<|end|>"} if {"<|return|>", "<|call|>"} <= ends else ends


def end_tokens(file: File, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Return the ids of the tokens that end an answer, whether named by keys or known by text."""
    ids = [file.get(f"tokenizer.ggml.{word}_token_id", int, -1) for word in ("eos", "eot", "eom")]
    ids += file.get_list("tokenizer.ggml.eos_token_ids", int, [])
    if tokenizer:
        texts = end_texts(set(tokenizer.added_tokens))
        found = map(tokenizer.token_id, (*texts, tokenizer.special_tokens.get("eos_token", "")))
        ids += [id for id in found if id is not None]
    return tuple(sorted({id for id in ids if 0 <= id < 2**31}))


def sampling_of(file: File) -> dict[str, float]:
    """Return the sampling that the file advises, as generation_config.json would have it."""
    keys = {name: f"general.sampling.{key}" for key, name in _SAMPLING_KEYS.items()}
    found = {name: file.get(key, float) for name, key in keys.items() if file.has(key)}
    window = {"repeat_last_n": 64} if "repetition_penalty" in found else {}  # as in llama.cpp
    return window | {name: round(value, 6) for name, value in found.items()}


def sampling_metadata(generation: Mapping[str, object]) -> dict[str, float]:
    """Return the keys that state a generation config's sampling."""
    found = advised_sampling(generation)
    if "repeat_penalty" in found:
        found["repetition_penalty"] = found["repeat_penalty"]
    return {
        f"general.sampling.{key}": (int if key in ("top_k", "penalty_last_n") else float)(
            found[name]
        )
        for key, name in _SAMPLING_KEYS.items()
        if found.get(name, -1) >= 0
    }
