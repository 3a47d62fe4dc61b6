"""Each notation for tool calls: its grammar lets a model write what the reader then reads."""

import json
import random

import jsonschema
import pytest

from lmcast import UsageError
from lmcast.chat.conversation import Conversation, read_tool_use
from lmcast.runtime.requests import Result
from tests.chat.answers import HI, Asked, rendered, tool
from tests.chat.templates import FAMILIES


def listing(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
WEATHER = listing(
    ["city", "days"],
    unit={"type": "string", "enum": ["C", "F"]},
    city=TEXT,
    code={"type": "string", "pattern": "^[a-c]{2}$"},
    path={"type": "array", "items": listing(["x"], x={"type": "boolean"}, y=NUMBER), "maxItems": 2},
    days={"$ref": "#/$defs/days"},
    note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
) | {"$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}}}
TOOLS = [tool("get"), tool("get_weather", WEATHER)]
READ = [tool("read", listing(["path"], path=TEXT, offset=NUMBER, limit=NUMBER))]


def written(family, *calls):
    """Return some calls as the model reads them in a conversation, after an empty thought."""
    entries = [{"id": "a", "function": {"name": name, "arguments": x}} for name, x in calls]
    answer = {"role": "assistant", "content": "", "tool_calls": entries}
    conversation = Conversation([*HI, answer], read_tool_use(TOOLS))
    text = rendered(family, conversation).text.partition("Hi")[2].partition("assistant")[2]
    text = text.partition("</s>")[0].removeprefix(": ").replace(', "id": "a"', "")
    return "</think>" * (family == "xml") + text.lstrip("\n")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_path_through_the_grammar_reads_as_calls_that_fit_their_schemas(family, strict):
    tools = [tool("get"), tool("get_weather", WEATHER, strict=strict)]
    asked, choose, names = Asked(family, tools, "required"), random.Random(0), set()
    for _ in range(12):
        result = Result.of(list(asked.pieces(tokens := asked.wander(choose))))
        text = asked.tokenizer.decode(tokens, asked.tokenizer.special_ids)
        assert result.tool_calls and not result.text, text
        for call in result.tool_calls:
            schema = {"get": {"const": {}}, "get_weather": WEATHER}[call.name]
            jsonschema.validate(json.loads(call.arguments), schema)
            names.add(call.name)
    assert names == {"get", "get_weather"}


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_may_come_in_any_order_but_only_once_and_the_required_ones_must(family):
    path = [{"y": -2, "x": True}]
    arguments = {"days": 3, "note": None, "path": path, "code": "ab", "city": "12", "unit": "F"}
    asked, call = Asked(family, TOOLS), ("get_weather", arguments)
    assert asked.read(text := written(family, call)) == ("", "", [call])
    assert not asked.allows(text.replace("code", "city"))
    assert not asked.allows(written(family, ("get_weather", {"city": "Oslo"})))
    assert not asked.allows(written(family, ("get_weather", {"city": "Oslo", "days": 10})))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama", "harmony"}))
def test_several_calls_may_follow_some_text(family):
    calls = [("get", {}), ("get_weather", {"city": "Oslo", "days": 1}), ("get", {})]
    thought, _, text = written(family, *calls).rpartition("</think>")
    answer = "Hm.</think>" * (family == "xml") + f"Well, < [ {{ it is.\n\n{text}\n"
    assert Asked(family, TOOLS).read(answer)[1:] == ("Well, < [ { it is.", calls), thought


@pytest.mark.parametrize(
    "text", ["", "5", "null", ' a\n\t"b" \n', "it's C:\\dir", "日本語 😀", "<think>{", "[1, 2]"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_arrives_as_it_was_written(family, text):
    call = "read", {"path": text, "limit": 1}
    assert Asked(family, READ).read(written(family, call))[2] == [call]


@pytest.mark.parametrize("family", FAMILIES)
def test_long_arguments_are_passed_on_while_they_are_written(family):
    tools = [tool("write", listing(text={"type": ["string", "null"]}))]
    asked = Asked(family, tools)
    tokens = asked.tokenizer.encode(written(family, ("write", {"text": "Lorem ipsum " * 75})))
    parts = [call.arguments for piece in asked.pieces(tokens) for call in piece.tool_calls]
    assert len(json.loads("".join(parts))["text"]) == 900 and max(map(len, parts)) < 12


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_that_is_cut_anywhere_shows_no_part_of_a_call_as_text(family):
    asked = Asked(family, TOOLS, "required")
    tokens = asked.tokenizer.encode(written(family, ("get_weather", {"city": "Oslo", "days": 1})))
    for length in range(1, len(tokens)):
        result = Result.of(list(asked.pieces(tokens[:length])))
        assert not result.text
        assert all('{"city": "Oslo", "days": 1}'.startswith(c.arguments) for c in result.tool_calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama", '<|python_tag|>{"name": "read", "parameters": {"path": "a"}}'),
        ("llama", '{"type": "function", "name": "read", "parameters": {"path": "a"}}'),
        ("llama", '{\n  "name": "read",\n  "arguments": {\n    "path": "\\u0061"\n  }\n}'),
        ("llama", '<function=read>{"path": "a"}</function>'),
        ("llama", '<|python_tag|>read.call(path="a")'),
        ("llama", "[read(path='a')]"),
        ("json", '<tool_call>{"name":"read","arguments":{"path":"a"}}</tool_call>'),
        (
            "xml",
            "</think><function=read>\n<parameter=path>a</parameter>\n</function>\n</tool_call>",
        ),
        ("python", '<call>[read(path="\\x61")]</call>'),
        ("gemma", '<call>call:read{path: "a"}</call>'),
        (
            "harmony",
            '<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"path":"a"}',
        ),
        ("none", '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'),
    ],
)
def test_the_variants_that_models_slip_into_are_calls_too(family, text):
    assert Asked(family, READ).read(text) == ("", "", [("read", {"path": "a"})])


@pytest.mark.parametrize(
    "text", ['{"name": "Bob", "parameters": {}}', "[read it]", "{Just} <words> "]
)
def test_bare_json_that_names_no_tool_is_text(text):
    assert Asked("llama", READ).read(text) == ("", text, [])


def test_after_its_tag_a_call_must_name_a_tool():
    assert not Asked("json", READ).allows(
        '<tool_call>\n{"name": "rm", "arguments": {}}\n</tool_call>'
    )


def test_nested_values_may_have_the_notations_own_spelling():
    tools, arguments = [tool("f", listing(a={}))], {"a": {"b c": ["d", None, True, 1.5]}}
    for family, text in {
        "python": "<call>[f(a={'b c': ['d', None, True, 1.5]})]</call>",
        "gemma": '<call>call:f{a:{b c:[<|"|>d<|"|>,None,true,1.5]}}</call>',
    }.items():
        assert Asked(family, tools).read(text)[2] == [("f", arguments)]


INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
HARD_SCHEMAS = [
    (listing(n=INT64), {"n": 7}),
    (listing(n=NUMBER) | {"patternProperties": {"^(?!_)": NUMBER}}, {"m": 1, "n": 7}),
    (listing(env={"type": "object", "patternProperties": {"^(?!_)": TEXT}}), {"env": {"a": "b"}}),
    (listing(a={"type": "string", "pattern": "(?<=a)b", "maxLength": 2}), {"a": "ab"}),
    (listing(a={"type": "array", "items": NUMBER, "uniqueItems": True}), {"a": [2, 1]}),
    (listing(a={"$ref": "https://example.com/a.json"}, b={"type": "int"}), {"b": [], "a": [1]}),
    (listing(a={"oneOf": [NUMBER, {"type": "number"}]}), {"a": 1.5}),
]


@pytest.mark.parametrize(("schema", "arguments"), HARD_SCHEMAS)
@pytest.mark.parametrize("family", ["json", "xml", "gemma"])
def test_what_cannot_be_enforced_is_left_out_unless_the_tool_is_strict(family, schema, arguments):
    call = "f", arguments
    assert Asked(family, [tool("f", schema)]).read(written(family, call))[2] == [call]
    with pytest.raises(UsageError, match="the tool f, which is strict"):
        Asked(family, [tool("f", schema, strict=True)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("family", ["json", "xml", "python"])
def test_schemas_may_be_combined_recursive_open_and_wide(family, strict):
    node = listing(["n"], n=NUMBER, more={"type": "array", "items": {"$ref": "#/$defs/node"}})
    wide = {f"p{n}": NUMBER for n in range(70)}
    for schema, good, bad in [
        (
            {"$ref": "#/$defs/node", "$defs": {"node": node}, **listing(["b"], b=TEXT)},
            {"more": [{"more": [], "n": 2}], "b": "c", "n": 1},
            {"n": 1},
        ),
        ({"anyOf": [listing(["a"], a=NUMBER), listing(["b"], b=TEXT)]}, {"b": "1"}, {}),
        (listing(a=NUMBER) | {"additionalProperties": TEXT}, {"z": "1", "a": 1}, {"a": "x"}),
        (listing(["p69"], **wide), {"p68": 1, "p69": 2, "p0": 3}, {"p68": 1}),
    ]:
        asked = Asked(family, [tool("f", schema, strict=strict)])
        assert asked.read(written(family, ("f", good)))[2] == [("f", good)]
        assert not asked.allows(written(family, ("f", bad)))


@pytest.mark.parametrize("family", ["json", "llama"])
def test_with_a_schema_the_answer_is_a_call_or_json_whose_strings_open_no_call(family):
    format = {"type": "json_schema", "json_schema": {"schema": listing(["name"], name=TEXT)}}
    asked, call = Asked(family, READ, response_format=format), ("read", {"path": "a"})
    assert asked.read(written(family, call)) == ("", "", [call])
    assert asked.read('{"name":"<tool_call>"}') == ("", '{"name":"<tool_call>"}', [])
    assert not asked.allows("Hello")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_limit_on_a_string_holds_and_a_key_may_be_a_flag(family):
    bounded = {"type": "string", "minLength": 1, "maxLength": 255}
    asked = Asked(family, [tool("f", listing(text=bounded, **{"-i": {"type": "boolean"}}))])
    call = "f", {"-i": True, "text": "a<b/>" * 51}
    assert asked.read(text := written(family, call))[2] == [call]
    assert not asked.allows(text.replace("a<b/>", "aaa<b/>", 1))
    asked.wander(random.Random(0))  # every mask on the way can be computed


@pytest.mark.parametrize("family", ["json", "xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"patternProperties": {"^a": TEXT}}, {"ab": "5"}),
        (listing(a=NUMBER | {"nullable": True}), {"a": None}),
        (listing(a=NUMBER) | {"if": {}, "then": listing(b=NUMBER)}, {"b": 1, "a": 2}),
    ],
)
def test_a_keyword_that_is_left_out_forbids_nothing_that_it_allows(family, schema, arguments):
    call = "f", arguments
    assert Asked(family, [tool("f", schema)]).read(written(family, call))[2] == [call]
