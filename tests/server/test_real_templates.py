"""Thoughts and calls in the real chat templates of `../shared`, on models that recite them."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers

import lmcast
from lmcast.text.template import ChatTemplate
from tests.checkpoints import byte_tokenizer
from tests.reciting import CUE, write_reciter
from tests.serving import serving

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "templates"
THOUGHT, WORDS, DONE = "The user wants a file.\nI will read it.", "Let me look.", "It is empty."
ARGUMENTS = {"path": "my 'a'.txt", "limit": 20, "offset": 3, "flags": {"raw": True, "tags": ["xy"]}}
_NUMBER = {"type": "integer", "description": "Lines."}
_FLAGS = {"tags": {"type": "array", "items": {"type": "string"}}, "raw": {"type": "boolean"}}
_PROPERTIES = {
    "flags": {"type": "object", "properties": _FLAGS},
    "path": {"type": "string"},
    "offset": _NUMBER,
    "limit": _NUMBER,
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read",
            "description": "Reads a file.",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["path"]},
        },
    }
]
CALLS = [("read", ARGUMENTS), ("read", {"path": "70"})]


def each(write, separator="", calls=CALLS):
    return separator.join(write(name, arguments) for name, arguments in calls)


def pairs(arguments, write, separator=""):
    return separator.join(
        write(k, v if isinstance(v, str) else json.dumps(v)) for k, v in arguments.items()
    )


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(name, arguments):
    inner = pairs(arguments, "<parameter={}>\n{}\n</parameter>\n".format)
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def glm(name, arguments):
    inner = pairs(arguments, "<arg_key>{}</arg_key><arg_value>{}</arg_value>".format)
    return f"<tool_call>{name}{inner}</tool_call>"


def python(name, arguments):
    values = {k: f"'{v}'" if isinstance(v, str) else v for k, v in arguments.items()}
    return f"{name}({pairs(values, '{}={}'.format, ', ')})"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


class Case(NamedTuple):
    """What a model writes. `field` is where `transformers` needs its thought, if it has one."""

    first: str
    second: str
    ends: tuple[str, ...]
    special: str = "<|im_start|>"
    added: str = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
    field: str | None = "reasoning_content"
    words: str = WORDS
    calls: int = 2


END, NEXT = "<|im_end|>", "<|end|><|start|>assistant<|channel|>"
THINK = f"<think>\n{THOUGHT}\n</think>\n\n"
CASES = {
    "Qwen-Qwen3-0.6B": Case(f"{THINK}{WORDS}\n{each(hermes, chr(10))}", DONE, (END,)),
    "HuggingFaceTB-SmolLM3-3B": Case(f"{THINK}{WORDS}\n{each(hermes, chr(10))}", DONE, (END,)),
    "Qwen3-Coder": Case(f"{WORDS}\n\n{each(xml, chr(10))}", DONE, (END,), field=None),
    "Qwen3.5-4B": Case(
        f"{THOUGHT}\n</think>\n\n{WORDS}\n\n{each(xml, chr(10))}", f"So.</think>{DONE}", (END,)
    ),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Case(
        f"{THOUGHT}\n</think>\n{WORDS}\n{each(xml, chr(10))}\n", f"So.</think>{DONE}", (END,)
    ),
    "ibm-granite-granite-4.0": Case(
        f"{WORDS}\n{each(hermes, chr(10))}",
        DONE,
        ("<|end_of_text|>",),
        "<|start_of_role|> <|end_of_role|>",
        field=None,
    ),
    "GLM-4.7-Flash": Case(
        f"{THOUGHT}</think>{WORDS}{each(glm)}",
        f"So.</think>{DONE}",
        ("<|user|>", "<|observation|>"),
        "[gMASK] <sop> <|system|> <|assistant|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "LFM2.5-8B-A1B": Case(
        f"<think>{THOUGHT}</think>{WORDS}"
        f"<|tool_call_start|>[{each(python, ', ')}]<|tool_call_end|>",
        DONE,
        (END,),
        "<|im_start|> <|tool_call_start|> <|tool_call_end|>",
        "<think> </think>",
        "thinking",
    ),
    "google-gemma-4-31B-it": Case(
        f"<|channel>thought\n{THOUGHT}\n<channel|>"
        + each(lambda name, x: f"<|tool_call>call:{name}{gemma(x)}<tool_call|>"),
        DONE,
        ("<turn|>", "<|tool_response>"),
        '<|turn> <|think|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool> <tool|>',
        "",
        words="",
    ),
    "meta-llama-Llama-3.1-8B-Instruct": Case(
        "<|python_tag|>" + json.dumps({"name": "read", "parameters": ARGUMENTS}),
        DONE,
        ("<|eot_id|>", "<|eom_id|>"),
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
        None,
        "",
        1,
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": Case(
        f"[THINK]{THOUGHT}[/THINK]{WORDS}"
        + each(lambda name, x: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(x)}"),
        DONE,
        ("</s>",),
        "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]",
        "",
        "content",
    ),
    "openai-gpt-oss-120b": Case(
        f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}commentary to=functions.read "
        f"<|constrain|>json<|message|>{json.dumps(ARGUMENTS)}",
        f"<|channel|>final<|message|>{DONE}",
        ("<|return|>", "<|call|>"),
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "",
        "thinking",
        "",
        1,
    ),
}


def test_every_template_has_a_case():
    if not FOLDER.is_dir():
        pytest.skip("there is no ../shared")
    assert {path.stem for path in FOLDER.iterdir()} == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_an_answer_is_read_and_renders_as_in_transformers_when_it_is_sent_back(name, tmp_path):
    if not FOLDER.is_dir():
        pytest.skip("there is no ../shared")
    case, template = CASES[name], (FOLDER / f"{name}.jinja").read_text()
    answers = case.first + case.ends[-1], case.second + case.ends[0]
    tokens = case.special.split(), case.added.split(), case.ends
    source = write_reciter(tmp_path / "source", template, answers, *tokens)
    bundle = lmcast.compile(source, tmp_path / "bundle", quant="f32")
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Read it."}]
    expected = THOUGHT if case.field else None, case.words, CALLS[: case.calls]
    variables = {"enable_thinking": True}
    fields = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": variables}}

    with serving(bundle) as server:
        with server.client.chat.completions.stream(
            model=server.model, messages=asked, **fields
        ) as s:
            streamed = s.get_final_completion()
        for answer in (streamed, server.chat(asked, **fields)):
            (choice,) = answer.choices
            sent = choice.message.model_dump(exclude_none=True)
            calls = [call["function"] for call in sent["tool_calls"]]
            found = [(call["name"], json.loads(call["arguments"])) for call in calls]
            assert (sent.get("reasoning_content"), sent.get("content", ""), found) == expected
            assert choice.finish_reason == "tool_calls"
        ids = [call["id"] for call in sent["tool_calls"]]
        results = [{"role": "tool", "tool_call_id": id, "content": CUE} for id in ids]
        second = server.chat([*asked, sent, *results], **fields)
        assert second.choices[0].message.content == DONE

    with lmcast.load(bundle) as model:
        ours = model.tokenize([*asked, sent, *results], tools=TOOLS, chat_template_kwargs=variables)
    assert len(ours) == second.usage.prompt_tokens
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    text = reference.decode(ours)
    if "tools" not in template:  # `transformers` would leave out the tools and the calls
        assert all(part in text for part in ('"Reads a file."', json.dumps(ARGUMENTS), CUE))
        return
    messages = [*asked, as_transformers_takes(sent, case.field), *results]
    options = {"tokenize": False, "add_generation_prompt": True, **variables}
    assert text == reference.apply_chat_template(messages, TOOLS, **options)
    assert not case.field or THOUGHT in text


def as_transformers_takes(message, field):
    message = {"content": ""} | json.loads(json.dumps(message))
    for function in (call["function"] for call in message["tool_calls"]):
        function["arguments"] = json.loads(function["arguments"])
    thought = message.pop("reasoning_content", None)
    if field == "content":
        parts = [
            {"type": "thinking", "thinking": thought},
            {"type": "text", "text": message[field]},
        ]
        return message | {field: parts}
    return message | ({field: thought} if field else {})


@pytest.mark.parametrize("name", CASES)
def test_a_call_with_no_content_renders_as_in_transformers(name):
    if not FOLDER.is_dir():
        pytest.skip("there is no ../shared")
    source, tokens = (FOLDER / f"{name}.jinja").read_text(), {"bos_token": "<s>", "eos_token": "."}
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "read", "arguments": {}}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    messages[1]["content"] = None
    found = ChatTemplate(source, tokens).render(messages, variables={"tools": TOOLS})
    if name == "Qwen-Qwen3-0.6B":  # on which transformers fails with None
        messages[1]["content"] = ""
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **tokens)
    options = {"chat_template": source, "tokenize": False, "add_generation_prompt": True}
    assert found == reference.apply_chat_template(messages, TOOLS, **options)
