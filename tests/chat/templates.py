"""Small chat templates that write thoughts and calls as the model families do."""

from typing import NamedTuple


class Family(NamedTuple):
    template: str
    tokens: tuple[str, ...] = ()


def _family(calls, tokens=(), thought="", opened=""):
    return Family(
        "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}\n"
        + (f"{{% if m.reasoning_content %}}{thought}{{% endif %}}" if thought else "")
        + f"{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}</s>\n{{% endfor %}}"
        + f"{{% if add_generation_prompt %}}<s>assistant\n{opened}{{% endif %}}",
        tokens,
    )


def _each(text, separator=""):
    start = "{% for c in m.tool_calls %}{% set f = c.function %}"
    return f"{start}{text}{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}"


def _pairs(before, assign, after="", quote="", comma=""):
    value = f"{quote!r} ~ v ~ {quote!r} if v is string else v | tojson"
    pair = f"{{{{ {before!r} ~ k ~ {assign!r} ~ ({value}) ~ {after!r} }}}}"
    between = f"{{{{ {comma!r} if not loop.last }}}}"
    return f"{{% for k, v in f.arguments.items() %}}{pair}{between}{{% endfor %}}"


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_OFF = "{{ '<think></think>' if enable_thinking is false }}"
_TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_XML = _pairs("<parameter=", ">\n", "\n</parameter>\n")
_HARMONY = (
    "{{ tools | tojson if tools }}{{ reasoning_effort }}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}</s>"
    "{% else %}{{ '<|channel|>final<|message|>' if m.role == 'assistant' else '<|message|>' }}"
    "{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

FAMILIES = {
    "json": _family(_each(f"<tool_call>\n{_JSON}}}\n</tool_call>", "\n"), _TAGS, _THINK, _OFF),
    "xml": _family(
        _each(
            "<tool_call>\n<function={{ f.name ~ '>\n' }}" + _XML + "</function>\n</tool_call>", "\n"
        ),
        _TAGS,
        _THINK,
        "<think>\n",
    ),
    "glm": _family(
        _each(
            "<tool_call>{{ f.name }}"
            + _pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
            + "</tool_call>"
        ),
        (*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "llama": _family(
        "{% set f = m.tool_calls[0].function %}"
        + _JSON.replace("arguments", "parameters", 1)
        + "}",
        ("<|python_tag|>",),
    ),
    "mistral": _family(
        "[CALLS][" + _each(_JSON + ', "id": "{{ c.id }}"}', ", ") + "]", ("[CALLS]",)
    ),
    "ministral": _family(
        _each("[CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ("[CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
    ),
    "python": _family(
        "<call>["
        + _each("{{ f.name }}(" + _pairs("", "=", "", "'", ", ") + ")", ", ")
        + "]</call>",
        ("<call>", "</call>"),
    ),
    "gemma": _family(
        _each("<call>call:{{ f.name ~ '{' }}" + _pairs("", ":", "", '<|"|>', ",") + "}</call>"),
        ("<call>", "</call>", '<|"|>', "<|channel>", "<channel|>"),
        "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
    ),
    "harmony": Family(
        _HARMONY, ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>")
    ),
    "none": Family("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"),
}
