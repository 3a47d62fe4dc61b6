"""A thought is found by the marks that the template or the tokens have, and read apart."""

import pytest

from lmcast.runtime.requests import Result
from tests.chat.answers import Asked, tool
from tests.chat.templates import Family

NEXT = "<|end|><|start|>assistant"
THOUGHTS = {
    "json": "<think>\n{}\n</think>\n\n",
    "xml": "{}\n</think>\n\n",  # the prompt opens it
    "glm": "<think>{}</think>",  # only the tokens tell
    "ministral": "[THINK]{}[/THINK]",
    "gemma": "<|channel>thought\n{}\n<channel|>",
    "harmony": f"<|channel|>analysis<|message|>{{}}{NEXT}<|channel|>final<|message|>",
    Family("{{ messages[0].content.split('</think>')[-1] }}"): "<think>{}</think>\n",
}
THINKERS = pytest.mark.parametrize("family", THOUGHTS, ids=lambda name: str(name)[:9])


@THINKERS
@pytest.mark.parametrize("tools", [None, [tool("f")]])
def test_a_thought_is_no_part_of_the_text_and_a_mark_within_it_opens_no_call(family, tools):
    thought = 'I could write <tool_call>\n{"name": "g" or [CALLS] or <call>.\n\nNo.'
    answer = THOUGHTS[family].format(thought) + "Yes. "
    found, text, calls = Asked(family, tools).read(answer)
    assert (text, calls) == ("Yes. ", [])
    assert found == thought or (not tools and found.startswith("I could write"))


@THINKERS
def test_an_answer_that_is_cut_in_its_thought_has_no_text(family):
    asked = Asked(family)
    tokens = asked.tokenizer.encode(THOUGHTS[family].format("Let me see").partition(" see")[0])
    for length in range(len("<think>") if isinstance(family, Family) else 1, len(tokens) + 1):
        result = Result.of(list(asked.pieces(tokens[:length])))
        assert not result.text and "Let me".startswith(result.reasoning)
    assert result.reasoning == "Let me"


@THINKERS
@pytest.mark.parametrize(
    "format", [{"response_format": {"type": "json_object"}}, {"grammar": 'root ::= "{" [a-z]* "}"'}]
)
def test_a_format_starts_after_the_thought(family, format):
    asked, thought = Asked(family, **format), THOUGHTS[family].format("No JSON here")
    assert asked.read(thought + "{}") == ("No JSON here", "{}", [])
    assert not asked.allows(thought + "Yes") and not asked.allows(thought)


def test_a_grammar_that_has_the_thought_in_it_covers_the_whole_answer():
    asked = Asked("json", grammar='root ::= "<think>" [a-c]+ "</think>" "yes"')
    assert asked.read("<think>abc</think>yes") == ("abc", "yes", [])
    assert not asked.allows("<think>d</think>yes")


def test_marks_are_text_in_the_middle_of_an_answer_and_for_a_model_that_has_none():
    assert Asked("json").read("Use <think>.") == ("", "Use <think>.", [])
    assert Asked("none").read("<think>a</think>b") == ("", "<think>a</think>b", [])


def test_the_first_line_after_a_thought_keeps_its_indentation():
    assert Asked("json").read("<think></think>\n\n    pass")[1] == "    pass"


def test_harmony_may_have_a_preamble_before_its_call():
    answer = (
        f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>Looking.{NEXT}"
        "<|channel|>commentary to=functions.f<|message|>{}"
    )
    assert Asked("harmony", [tool("f")]).read(answer) == ("Hm.", "Looking.", [("f", {})])


@THINKERS
def test_a_format_has_exactly_its_own_spaces_after_a_thought(family):
    thought = THOUGHTS[family].format("Hm")
    assert Asked(family, grammar='root ::= " yes"').read(thought + " yes")[1] == " yes"
    assert not Asked(family, grammar='root ::= "yes"').allows(thought + " yes")


def test_a_format_may_begin_as_a_thought_does():
    assert Asked("json", grammar='root ::= "<" [a-z]+ ">"').read("<table>")[1] == "<table>"
