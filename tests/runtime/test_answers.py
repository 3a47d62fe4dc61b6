"""Thoughts, calls, stop strings and continued messages, from Python and from `run`."""

import json

import pytest

import lmcast
from lmcast import UsageError
from tests.reciting import CALLS, CUE, REPORT, THOUGHT, TOOLS, WORDS

ASK, CUED = ([{"role": "user", "content": text}] for text in ("Read both.", CUE))


@pytest.fixture(scope="module")
def model(reciter):
    with lmcast.load(reciter) as loaded:
        yield loaded


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def test_an_answer_has_its_thought_its_text_and_its_calls_and_can_be_sent_back(model):
    out = model.generate(ASK, tools=TOOLS)
    assert (out.reasoning, out.text, calls_of(out)) == (THOUGHT, WORDS, CALLS)
    assert lmcast.Result.of(list(model.stream(ASK, tools=TOOLS))) == out
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": CUE} for n in (0, 1)]
    history = [*ASK, out.message, *results]
    assert model.generate(history, tools=TOOLS).text == REPORT
    assert len(model.tokenize(history)) - len(model.tokenize(ASK)) > len(THOUGHT + WORDS) + 150


def test_without_tools_a_call_is_text_and_a_raw_prompt_has_no_thought(model):
    assert model.generate(ASK).text.startswith(f"{WORDS}\n<tool_call>\n")
    raw = model.generate("Read both.", max_tokens=4)
    assert raw.text.startswith("<think>\nI") and not raw.reasoning


def test_one_call_is_the_limit_without_parallel_calls(model):
    out = model.generate(ASK, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(out), out.finish_reason) == (CALLS[:1], "stop")


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"grammar": 'root ::= "yes"'}])
@pytest.mark.parametrize("budget", [0, 2])
def test_a_budget_ends_the_thought_and_the_answer_goes_on(model, budget, options):
    out = model.generate(ASK, reasoning_budget=budget, max_tokens=20, **options)
    assert THOUGHT.startswith(out.reasoning) and len(out.reasoning) == max(0, 5 * budget - 1)
    assert model.tokenize("</think>")[0] in out.tokens[: budget + 3]
    assert "grammar" not in options or out.text == "yes"


def test_no_effort_turns_thinking_off_in_the_template_and_in_the_answer(model):
    plain, off = (model.tokenize(ASK, reasoning_effort=effort) for effort in ("low", "none"))
    assert off == plain + model.tokenize("<think></think>")
    assert not model.generate(ASK, reasoning_effort="none", max_tokens=9).reasoning


@pytest.mark.parametrize(
    ("stop", "reasoning", "text"),
    [
        ("then", "Done, then.", REPORT),
        ("é 😀", "Done, then.", "They say: ét"),
        ("<|im_start|>", "Done, then.", REPORT.removesuffix(" Bye")),
        (".<|im_start|> B", "Done, then.", REPORT.removesuffix(". Bye")),
        ("<|im_start|>user", "Done, then.", REPORT),
        ("</think>", "Done, then.", ""),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_stop_string_applies_to_the_text_and_may_hold_a_token(
    model, stop, reasoning, text, tools
):
    out = model.generate(CUED, stop=stop, tools=tools)
    assert (out.reasoning, out.text, out.finish_reason) == (reasoning, text, "stop")


def test_the_log_probabilities_of_the_text_leave_out_the_thought_and_the_stop_string(model):
    def spelt(**options):
        out = model.generate(CUED, logprobs=0, **options)
        assert [entry.token for entry in out.logprobs] == out.tokens
        tokenizer = model._runner.tokenizer
        return tokenizer.decode([entry.token for entry in out.text_logprobs])

    assert spelt() == "\n\n" + REPORT and spelt(stop=" Bye") == "\n\n" + REPORT.removesuffix(" Bye")


def test_a_last_message_is_continued_in_its_text_or_in_its_thought(model):
    def begun(**message):
        messages = [*ASK, {"role": "assistant", **message}]
        tokens = model.tokenize(messages, continue_final_message=True)
        assert tokens[: len(opened)] == opened
        return model._runner.tokenizer.decode(tokens[len(opened) :]), messages

    opened = model.tokenize(ASK)
    assert begun(content="Sure, ")[0] == "Sure, " and begun(content="")[0] == ""
    for text, messages in (begun(reasoning_content="So"), begun(content="<think>\nSo")):
        out = model.generate(messages, continue_final_message=True, max_tokens=3)
        assert text == "<think>\nSo" and out.reasoning and not out.text
    out = model.generate(
        begun(content="ye")[1], continue_final_message=True, grammar='root ::= "yes"'
    )
    assert out.text == "s"


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("raw", {"tools": TOOLS}, "tools needs a prompt that is a list of messages"),
        (ASK, {"tools": TOOLS * 2}, "the same name"),
        (ASK, {"tools": [{"name": "read"}]}, "tool 0 must be"),
        (ASK, {"tools": TOOLS, "tool_choice": "read"}, "tool_choice must be"),
        (ASK, {"continue_final_message": True}, "only an assistant's message"),
        (ASK, {"reasoning_budget": -2}, "reasoning_budget"),
        ([*ASK, {"role": "assistant", "tool_calls": [3]}], {}, "a call must be"),
    ],
)
def test_a_bad_option_names_its_cause(model, prompt, options, cause):
    with pytest.raises(UsageError, match=cause):
        model.generate(prompt, **options)


def test_run_prints_the_thought_apart_and_each_call_as_json(cli, reciter, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), "utf-16")
    result = cli("run", reciter, "-p", "?", "--tools", tmp_path / "tools.json")
    words, *calls = result.stdout.splitlines()
    assert (words, [tuple(json.loads(call).values()) for call in calls]) == (WORDS, CALLS)
    assert f"thought: {THOUGHT}\n" in result.stderr
