"""A conversation reaches a template in the form that it takes, and nothing of it is lost."""

import pytest

from lmcast import UsageError
from lmcast.chat.conversation import Conversation, read_tool_use
from tests.chat.answers import rendered, tool
from tests.chat.templates import FAMILIES, Family

_EACH = "{% for m in messages %}"
STRICT = Family(
    f"{_EACH}{{% if m.role == 'system' and not loop.first"
    " or m.role == (loop.previtem or {}).role %}"
    "{{ raise_exception('Wrong order') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
LOOSE = Family(_EACH + "[{{ m.role }}]{{ m.content }}{% endfor %}")


def said(*turns):
    return [{"role": role, "content": text} for role, text in map(str.split, turns)]


def test_roles_are_merged_only_for_a_server_and_a_template_that_needs_it():
    messages = said("system a", "developer b", "user c", "user d", "system e", "assistant f")
    adapted = Conversation(messages, adapts_roles=True)
    assert rendered(STRICT, adapted).text == "[system]a\n\nb[user]c\n\nd\n\ne[assistant]f"
    assert rendered(LOOSE, adapted).text == "[system]a[system]b[user]c[user]d[system]e[assistant]f"
    with pytest.raises(UsageError, match="Wrong order"):
        rendered(STRICT, Conversation(messages))


@pytest.mark.parametrize("family", ["llama", "harmony"])
def test_a_template_for_single_calls_gets_each_call_with_its_result(family):
    calls = [{"id": id, "function": {"name": f"call_{id}", "arguments": "{}"}} for id in "xy"]
    results = [{"role": "tool", "tool_call_id": id, "content": f"result_{id}"} for id in "yx"]
    messages = [
        *said("user a"),
        {"role": "assistant", "content": None, "tool_calls": calls},
        *results,
    ]
    text = rendered(family, Conversation(messages)).text
    places = [text.index(word) for word in ("call_x", "result_x", "call_y", "result_y")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "source",
    [
        "<think>{{ m.reasoning_content }}</think>{{ m.content }}",
        "<think>{{ m.thinking }}</think>{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '<think>' ~ p.thinking ~ '</think>' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}",
    ],
)
def test_a_thought_goes_where_the_template_looks_for_it(source):
    answer = {"role": "assistant", "content": "c", "reasoning_content": "b"}
    text = rendered(
        Family(_EACH + source + "{% endfor %}"), Conversation([*said("user a"), answer])
    )
    assert text.text.endswith("a<think>b</think>c")


def test_a_template_that_lists_tools_but_writes_no_calls_gets_them_as_text():
    family = Family('{{ tools | tojson }}<tool_call>\n{"name": ...}' + LOOSE.template)
    call = {"id": "x", "function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [*said("user a"), {"role": "assistant", "tool_calls": [call]}, *said("tool b")]
    text = rendered(family, Conversation(messages, read_tool_use([tool("f")]))).text
    assert text.startswith('[{"type": "function", "function": {"name": "f"}}]<tool_call>')
    assert (
        '[assistant]<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>[user]' in text
    )


def test_an_effort_becomes_one_that_harmony_knows():
    for effort, level in {"high": "high", "minimal": "low", "max": "high"}.items():
        assert rendered("harmony", Conversation(said("user a"), effort=effort)).text.startswith(
            level
        )


def test_a_template_that_counts_only_questions_and_answers_gets_them_in_turn():
    family = Family(
        "{% set n = namespace(turn=0) %}"
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('Out of turn') if (m.role == 'user') == n.turn % 2 }}"
        "{% set n.turn = n.turn + 1 %}{% endfor %}" + FAMILIES["ministral"].template,
    )
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    empty = {"role": "assistant", "content": ""}
    messages = [*said("assistant hi", "user a"), calling, *said("tool b", "user c"), calling]
    messages += [*said("user d"), empty, *said("user e")]
    turns = rendered(family, Conversation(messages, adapts_roles=True)).text.split("</s>")
    assert [turn.split("\n", 2)[-1] for turn in turns[1:-1]] == (
        ["hi", "a", "[CALLS]f[ARGS]{}", "b\n\nc", "[CALLS]f[ARGS]{}", "d\n\ne"]
    )


def test_a_result_with_no_id_belongs_to_its_call_by_name_or_by_order():
    family = Family(
        FAMILIES["json"].template.replace("{{ m.content }}", "{{ m.name }}:{{ m.content }}")
    )
    calling = {"role": "assistant", "tool_calls": [{"function": {"name": n}} for n in "fgh"]}
    results = [{"role": "tool", "name": "g", "content": "1"}, *said("tool 2", "tool 3")]
    text = rendered(family, Conversation([*said("user a"), calling, *results])).text
    assert all(pair in text for pair in ("g:1", "f:2", "h:3"))
    with pytest.raises(UsageError, match="it has no messages"):
        rendered("none", Conversation([], read_tool_use([tool("f")])))
