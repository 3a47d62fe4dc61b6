"""Translates a grammar in llama.cpp's GBNF into Lark, if llguidance can follow it cheaply.

A rule that is not recursive becomes one regular expression, with the rules in it written out. A run
of n optional parts in that costs n² when the answer gets to it, which no trial in advance can find.
"""

from functools import reduce
from typing import NamedTuple

from llguidance import gbnf_to_lark as gbnf

from lmcast.chat.schemas import MOST_OPERATORS
from lmcast.errors import OptionError


class _Runs(NamedTuple):
    """Whether an expression may be empty, and the optional parts at its start and at its end."""

    is_optional: bool = False
    first: int = 0
    last: int = 0


def lark_of(grammar: str) -> str:
    """Return a grammar in Lark. Raise OptionError if it is not valid, or is past a limit."""
    try:
        gbnf.resolve(rules := gbnf.GrammarParser().parse(grammar))
        known = dict[str, _Runs]()
        for rule in (rule for rule in reversed(rules.values()) if rule.rule_is_terminal):
            known[rule.name] = _runs(rule.alternatives, known)
        return str(gbnf.gbnf_to_lark(grammar))
    except (OptionError, MemoryError):
        raise
    except Exception as cause:  # the library raises nothing narrower
        reason = " ".join(str(cause).split())
        raise OptionError("grammar", f"the grammar is not valid GBNF: {reason:.300}") from cause


def _runs(node: gbnf.ASTNode, known: dict[str, _Runs]) -> _Runs:
    inner = [_runs(child, known) for child in node.children()]
    match node:
        case gbnf.RuleRefNode(target=gbnf.RuleNode() as rule):
            if rule.name not in known:
                known[rule.name] = _runs(rule.alternatives, known)
            return known[rule.name]
        case gbnf.RepetitionNode(min_times=0):
            return _Runs(True, inner[0].first + 1, inner[0].last + 1)
        case gbnf.AlternativeNode():
            is_optional, first, last = map(max, zip(*inner, strict=True))
            return _Runs(is_optional, max(first, is_optional), max(last, is_optional))
        case gbnf.SequenceNode() | gbnf.RepetitionNode() | gbnf.LiteralNode(value=""):
            return reduce(_joined, inner, _Runs(is_optional=True))
    return _Runs()


def _joined(before: _Runs, after: _Runs) -> _Runs:
    if (run := before.last + after.first) > MOST_OPERATORS:
        message = (
            f"the grammar has more than the limit of {MOST_OPERATORS:,} optional parts in a row"
        )
        raise OptionError("grammar", message)
    first, last = (
        run if before.is_optional else before.first,
        run if after.is_optional else after.last,
    )
    return _Runs(before.is_optional and after.is_optional, first, last)
