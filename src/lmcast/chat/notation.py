"""The notations in which models write tool calls, and how one is learnt from a template's text."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Keyed:
    """The punctuation of arguments that are written as keys and values instead of JSON.

    An argument is `before`, its key, `assign`, its value and `after`. In `city='Oslo', days=2`,
    `assign` is "=", `quote` is "'" and `comma` is ", ". With no `quote`, as in XML, a string is
    written bare and ends at `after`.
    """

    assign: str
    quote: str = ""
    comma: str = ""
    before: str = ""
    after: str = ""

    @property
    def is_python(self) -> bool:
        """Whether a string has either of Python's quotes, and its escapes."""
        return self.quote in ("'", '"')


@dataclass(frozen=True)
class Notation:
    """The marks that surround a model's tool calls.

    Calls are written as one of the `openings`, a name, one of the `middles` and the arguments. Then
    comes either `between` and the next call's name, or `closing`.
    """

    openings: tuple[str, ...]
    middles: tuple[str, ...]
    between: str | None  # None if there can be only one call
    closing: str
    keyed: Keyed | None = None  # None if the arguments are JSON
    # The tag that begins every opening, after which the answer must be a call. Without one, a call
    # counts only at the answer's start, and only if it names a tool.
    trigger: str | None = None
    trailer: str = ""  # may follow the closing, to hand the turn over

    @property
    def texts(self) -> list[str]:
        """The marks in which the notation may use special tokens."""
        keyed = vars(self.keyed).values() if self.keyed else ()
        ends = self.between or "", self.closing, self.trailer
        return [*self.openings, *self.middles, *ends, *keyed]

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Return the text of some calls, given as names and arguments, with JSON arguments."""
        middle = self.middles[0]
        texts = (name + middle + json.dumps(args, ensure_ascii=False) for name, args in calls)
        return self.openings[0] + (self.between or "").join(texts) + self.closing


_ARGUMENTS = ('", "arguments": ',)

# The notations for a template that writes no calls. SmolLM2 was trained on the first, and most
# other models on the second.
CALL_LIST = Notation(
    ('<tool_call>[{"name": "',), _ARGUMENTS, '}, {"name": "', "}]</tool_call>", None, "<tool_call>"
)
HERMES = Notation(
    ('<tool_call>\n{"name": "',),
    _ARGUMENTS,
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
    trigger="<tool_call>",
)

# Harmony names the recipient before the channel or after it, and may name the content's type.
HARMONY_CALLS = Notation(
    tuple(f"{x} to=functions." for x in ("", "<|channel|>commentary", "<|channel|>analysis")),
    tuple(
        f"{channel}{content_type}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis", "")
        for content_type in (" json", " <|constrain|>json", "")
    ),
    None,
    "",
)

PROBE_NAME, PROBE_ID = "probe_function", "probe1234"
PROBE_ARGUMENTS = {"probe_a": "probe_text", "probe_b": 97}

_JSON = r'\{\s*"probe_a":\s*"probe_text",\s*"probe_b":\s*97\s*\}'
_KEYED = r"probe_a(?P<first>.+?)probe_text(?P<second>.+?)probe_b(?P<assign>.+?)97"


def parse_notation(one: str, two: str) -> Notation | None:
    """Return the notation in the texts of one probe call and of two, or None if it is unclear."""
    one, two = (
        re.sub(rf',\s*"id":\s*"{PROBE_ID}"|\[CALL_ID\]{PROBE_ID}', "", text) for text in (one, two)
    )
    for arguments in (_JSON, _KEYED):
        call = rf"{PROBE_NAME}(?P<middle>.*?){arguments}"
        if not (found := re.search(call, one, re.S)) or PROBE_ID in one or not found.start():
            continue
        keyed = _parse_keyed(found) if arguments is _KEYED else None
        if arguments is _KEYED and not keyed:
            return None
        before, after = (keyed.before, keyed.after) if keyed else ("", "")
        opening, closing = one[: found.start()], one[found.end() :].removeprefix(after)
        calls, between, trailer = list(re.finditer(call, two, re.S)), None, ""
        if len(calls) == 2:
            between = two[calls[0].end() : calls[1].start()].removeprefix(after)
            own = between.removesuffix(opening).rstrip()
            if own and between.endswith(opening) and closing.startswith(own):
                closing, trailer = own, closing.removeprefix(own)
        tag = re.match(r"<[^>]*>|\[\w+\]|[^\s\[{]\S*", opening)
        middles, trigger = (found["middle"].removesuffix(before),), tag[0] if tag else None
        return Notation((opening,), middles, between or None, closing, keyed, trigger, trailer)
    return None


def _parse_keyed(found: re.Match[str]) -> Keyed | None:
    """Return the punctuation around the probe's two arguments, a string and a number."""
    assign, second = found["assign"], found["second"]
    if quote := found["first"].removeprefix(assign):
        return (
            Keyed(assign, quote, second.removeprefix(quote)) if second.startswith(quote) else None
        )
    after, bracket, before = second.rpartition("<")
    return Keyed(assign, before=bracket + before, after=after) if after.strip() else None


def with_variants(notation: Notation) -> tuple[Notation, ...]:
    """Return a template's notation, and the others into which its models are known to slip."""
    (opening,), keyed = notation.openings, notation.keyed
    if opening.startswith("{") and not keyed:
        return _variants_of_bare_json(notation)
    inner = opening.removeprefix(notation.trigger or opening).lstrip()
    if keyed and inner.startswith("<"):  # Qwen3-Coder may leave out the first call's outer tag
        return notation, replace(notation, openings=(inner,), trigger=None)
    return (notation,)


def _variants_of_bare_json(notation: Notation) -> tuple[Notation, ...]:
    """Return the notations of Llama 3, whose template knows only the first."""
    tag, python = "<|python_tag|>", Keyed("=", '"', ", ")
    openings = (*notation.openings, '{"type": "function", "name": "')
    middles = tuple(dict.fromkeys((*notation.middles, '", "parameters": ', *_ARGUMENTS)))
    between = notation.between or f"{notation.closing}; {openings[0]}"
    bare = Notation(openings, middles, between, notation.closing, trailer="<|eom_id|>")
    return (
        bare,
        replace(bare, openings=tuple(tag + opening for opening in openings), trigger=tag),
        Notation((tag,), (".call(",), None, ")", python, tag),
        Notation(("<function=",), (">",), "</function> <function=", "</function>"),
        Notation(("[",), ("(",), "), ", ")]", python),
    )
