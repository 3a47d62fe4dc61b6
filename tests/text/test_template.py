"""Chat templates render as they do in `transformers`, and fail with a reason."""

import pytest
import transformers

from lmcast import UsageError
from lmcast.text.template import ChatTemplate
from tests.checkpoints import byte_tokenizer

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
MESSAGES = [
    {"role": "system", "content": "  Be <brief> & kind. "},
    {"role": "user", "content": "日本語 {{ 1 + 1 }}"},
    {"role": "assistant", "content": "<think>x</think>Yes"},
    {"role": "user", "content": "It's fine"},
]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content.strip().split('</think>')[-1].upper() }}{% endfor %}",
        "{{ bos_token }}{{ messages | tojson }}{{ messages[1] | tojson(indent=2) }}{{ eos_token }}",
        "{{ strftime_now('%Y') }}{% if add_generation_prompt %}go{% endif %}{{ tools is none }}",
        "{% for m in messages %}\n  {% generation %}\n{{ m.role }}\n"
        "  {% endgeneration %}\n{% endfor %}\n",
        "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}"
        "{{ m.role }}{% endfor %}",
        "{% set n = namespace(x=0) %}{% for m in messages %}"
        "{% set n.x = n.x + 1 %}{% endfor %}{{ n.x }}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **SPECIAL)
    expected = reference.apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(source, SPECIAL).render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_gives_its_reason(source, cause):
    with pytest.raises(UsageError, match=cause):
        ChatTemplate(source, SPECIAL).render(MESSAGES)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": None},
        {},
        {"content": None, "reasoning_content": None, "name": None},
        {"content": None, "reasoning_content": "Ask."},
        {"content": []},
    ],
)
def test_a_tool_call_may_have_no_content(fields):
    source = (
        "{% for m in messages %}"
        "{% if m.reasoning_content is defined %}{{ '?' + m.reasoning_content }}{% endif %}"
        "{{ '<' + m.content + '>' }}{{ (m.tool_calls or []) | length }}{% endfor %}"
    )
    call = {"type": "function", "function": {"name": "read", "arguments": {}}}
    messages = [MESSAGES[-1], {"role": "assistant", "tool_calls": [call], **fields}]
    thought = "?Ask." if fields.get("reasoning_content") else ""
    assert ChatTemplate(source, SPECIAL).render(messages) == f"<It's fine>0{thought}<>1"


@pytest.mark.parametrize("result", [{"temperature": 21}, 21.5, None])
def test_a_tools_result_that_is_not_text_is_refused_with_the_remedy(result):
    template = ChatTemplate("{{ messages[0].content }}", SPECIAL)
    with pytest.raises(UsageError, match=r"message 0 must be text.*json\.dumps"):
        template.render([{"role": "tool", "content": result}])


def test_text_parts_are_joined_into_one_string():
    template = ChatTemplate("{{ messages[0].content }}", SPECIAL)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert template.render([{"role": "user", "content": parts}]) == "ab"


def test_a_template_that_reads_only_parts_gets_a_string_as_a_text_part():
    source = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    messages = [{"role": "user", "content": "ab"}]
    assert ChatTemplate(source, SPECIAL).render(messages, takes_parts=True) == "ab"


def doubled(start, step):
    loop = f"{{% for i in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ n.x }}}}"


MILLION = "{% set s = 'a' * 1000000 %}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) and f(n - 1) and 1 }}{% endmacro %}{{ f(40) }}",
        doubled("'a'", "n.x ~ n.x"),
        doubled("[1]", "n.x + n.x"),
        doubled("[1]", "[n.x, n.x]"),
        doubled("{}", "dict(a=n.x, b=n.x)"),
        doubled("3", "n.x * n.x"),
        "{% set n = namespace(x='a') %}{% for i in range(60) %}"
        "{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}{% endfor %}",
        "{{ 'a' * 10**12 }}",
        "{{ 10**12 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 1.5 | round(10**9, 'ceil') }}",
        "{{ 'a'.ljust(10**12) }}",
        "{{ 'a' | center(10**12) }}",
        "{{ [1] | batch(10**12, 0) | list }}",
        "{{ '%999999999999s' % 'a' }}",
        "{{ '{:{}}'.format('a', 10**12) }}",
        "{{ strftime_now('%999999999Y') }}",
        "{{ [[1]] | tojson(indent=10**12) }}",
        MILLION + "{{ s.replace('a', s) }}",
        MILLION + "{{ s | replace('', s) }}",
        MILLION + "{{ s.join(s) }}",
        MILLION + "{{ range(99999) | join(s) }}",
        MILLION + "{% for i in range(99999) %}{{ s ~ i }}{% endfor %}",
        MILLION + "".join(f"{{% set a{n} = s[1:] %}}" for n in range(900)),
        MILLION + "{{ s.strip('b' * 900000 + 'a') }}",
        MILLION + "{{ s | wordwrap(1, wrapstring='') }}",
        "{{ ([[1] * 9] * 100000) | sum(start=[]) }}",
        "{{ ([-1] * 99999) | select('in', range(99999) | list) | list }}",
        "{{ range(99999) | map('center', 1000000) | list }}",
        "{% for i in range(99999) %}" + "a" * 99999 + "{% endfor %}",
    ],
    ids=lambda source: source[-40:],
)
def test_a_template_that_takes_too_much_time_or_memory_is_blamed(source):
    with pytest.raises(UsageError, match=r"the chat template is at fault: .* its limit of"):
        ChatTemplate(source, SPECIAL).render(MESSAGES)


def test_the_limits_grow_with_the_conversation():
    source = "{% set n = namespace(x='') %}{% for m in messages %}"
    source += "{% set n.x = n.x + m.content.replace('b', 'c') %}{% endfor %}"
    source += "{{ [n.x] | tojson(indent=4) }}"
    messages = [{"role": "user", "content": "ab" * 5000}] * 300
    assert len(ChatTemplate(source, SPECIAL).render(messages)) > 3_000_000
