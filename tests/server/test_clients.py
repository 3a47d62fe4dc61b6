"""Each API, as its owner's client sees it, on a model that recites a thought, words and calls."""

import json

import anthropic
import ollama
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.reciting import CALLS, CUE, FUNCTION, PARAMETERS, REPORT, THOUGHT, TOOLS, WORDS
from tests.serving import serving

ASK = [{"role": "user", "content": "Read both."}]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(reciter):
    with serving(reciter, "--alias", "poet") as server:
        server.claude = anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0)
        server.ollama = ollama.Client(server.url, headers={"Authorization": f"Bearer {server.key}"})
        yield server


def events(server, path, body):
    """Return the events of a stream, having checked that each is named after its type."""
    status, text = server.fetch(path, body | {"stream": True})
    assert status == 200, text
    pairs = [block.split("\n") for block in text.split("\n\n")[:-1]]
    found = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in found]
    return found


@BOTH_WAYS
def test_openais_client_finishes_a_loop_of_chat_completions(server, stream):
    def ask(messages):
        if not stream:
            return server.chat(messages, tools=TOOLS)
        fields = {"model": "poet", "messages": messages, "tools": TOOLS}
        with server.client.chat.completions.stream(
            **fields, stream_options={"include_usage": True}
        ) as s:
            return s.get_final_completion()

    (first,) = (whole := ask(ASK)).choices
    message, calls = first.message, first.message.tool_calls
    assert (message.reasoning_content, message.content) == (THOUGHT, WORDS)
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS
    assert first.finish_reason == "tool_calls" and len({call.id for call in calls}) == 2
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < 10
    results = [{"role": "tool", "tool_call_id": call.id, "content": CUE} for call in calls]
    second = ask([*ASK, message.model_dump(), *results])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (REPORT, "stop")
    assert second.usage.prompt_tokens_details.cached_tokens > whole.usage.prompt_tokens - 32


@BOTH_WAYS
def test_openais_client_finishes_a_loop_of_responses(server, stream):
    def ask(items):
        tools = [{"type": "function", **FUNCTION, "strict": False}, {"type": "web_search"}]
        fields = {"model": "poet", "input": items, "tools": tools, "instructions": "Be brief."}
        if not stream:
            return server.client.responses.create(**fields)
        with server.client.responses.stream(**fields) as streamed:
            return streamed.get_final_response()

    first = ask(ASK)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == (
        THOUGHT,
        WORDS,
        "completed",
    )
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": CUE} for c in calls]
    second = ask([*ASK, *(item.model_dump() for item in first.output), *results])
    assert second.output_text == REPORT
    assert second.usage.input_tokens - first.usage.input_tokens > len(THOUGHT + WORDS) + 150


@BOTH_WAYS
def test_anthropics_client_finishes_a_loop(server, stream):
    tools = [
        {"name": "read", "input_schema": PARAMETERS},
        {"type": "web_search_20250305", "name": "w"},
    ]
    fields = {"model": "poet", "tools": tools, "system": "Be brief."}

    def ask(messages):
        if not stream:
            return server.claude.messages.create(**fields, messages=messages, max_tokens=500)
        with server.claude.messages.stream(**fields, messages=messages, max_tokens=500) as streamed:
            return streamed.get_final_message()

    first = ask(ASK)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (THOUGHT, WORDS, "tool_use")
    assert [(call.name, call.input) for call in calls] == CALLS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": CUE} for call in calls]
    history = [
        *ASK,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = ask(history)
    assert (second.content[1].text, second.stop_reason) == (REPORT, "end_turn")
    counted = server.claude.messages.count_tokens(**fields, messages=history).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


@BOTH_WAYS
def test_ollamas_client_finishes_a_loop(server, stream):
    def ask(messages):
        answer = server.ollama.chat("poet:latest", messages, tools=TOOLS, think=True, stream=stream)
        *_, last = lines = list(answer) if stream else [answer]
        assert (last.done, last.done_reason) == (True, "stop") and last.eval_count > 0
        return {
            "role": "assistant",
            "thinking": "".join(line.message.thinking or "" for line in lines),
            "content": "".join(line.message.content for line in lines),
            "tool_calls": [call for line in lines for call in line.message.tool_calls or ()],
        }

    first = ask(ASK)
    assert (first["thinking"], first["content"]) == (THOUGHT, WORDS)
    assert [(call.function.name, call.function.arguments) for call in first["tool_calls"]] == CALLS
    result = {"role": "tool", "tool_name": "read", "content": CUE}
    assert ask([*ASK, first, result, result])["content"] == REPORT


def test_a_chat_stream_has_a_calls_arguments_in_many_deltas(server):
    chunks = server.chat(ASK, tools=TOOLS, stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [delta.index for delta in deltas if delta.id] == [0, 1]
    assert max(len(delta.function.arguments) for delta in deltas) < len("ü" * 40)


@pytest.mark.parametrize("limit", [None, 3, 30])
def test_every_event_of_a_response_has_the_type_that_openai_gives_it(server, limit):
    tools = [{"type": "function", **FUNCTION, "strict": False}]
    body = {"input": "?", "tools": tools, "max_output_tokens": limit, "top_logprobs": 1}
    found = events(server, "/v1/responses", body)
    for event in found:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    last = Response.model_validate(found[-1]["response"])
    done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert done == found[-1]["response"]["output"]
    assert last.status == last.output[-1].status == ("incomplete" if limit else "completed")


def test_custom_tools_take_text_and_a_namespace_comes_back_with_its_call(server):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "a"}}
    tools = [{"type": "namespace", "name": n, "tools": [patch]} for n in ("mine", "yours")]
    choice = {"type": "custom", "name": "patch", "namespace": "yours"}
    body = {"input": "?", "tools": tools, "tool_choice": choice, "temperature": 2, "seed": 1}
    found = events(server, "/v1/responses", body | {"max_output_tokens": 300})
    call = found[-1]["response"]["output"][-1]
    assert (call["type"], call["name"], call["namespace"]) == ("custom_tool_call", "patch", "yours")
    deltas = [e["delta"] for e in found if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == call["input"] and len(deltas) > 1
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": CUE}
    items = [*ASK, {"type": "web_search_call", "id": "a"}, call, result]
    assert (
        server.client.responses.create(model="poet", input=items, tools=tools).output_text == REPORT
    )


def test_claude_codes_billing_block_is_dropped_so_that_the_cache_hits(server):
    def cached(stamp):
        billing = (
            f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cc_entrypoint=cli; cch={stamp};"
        )
        system = [{"type": "text", "text": text} for text in (billing, "You are an agent. " * 9)]
        answer = server.claude.messages.create(
            model="poet", system=system, messages=ASK, max_tokens=1
        )
        return answer.usage.cache_read_input_tokens

    assert (cached("a5145"), cached("0b1ef")) == (0, 192)


def test_anthropics_route_continues_an_answer_and_names_the_stop_string(server):
    def count(*more):
        return server.claude.messages.count_tokens(
            model="poet", messages=[*ASK, *more]
        ).input_tokens

    assert count({"role": "assistant", "content": "Sure"}) == count() + len("Sure")
    cued = [{"role": "user", "content": CUE}]
    answer = server.claude.messages.create(
        model="poet", messages=cued, max_tokens=99, stop_sequences=["say", "x"]
    )
    assert (answer.content[1].text, answer.stop_reason) == ("They ", "stop_sequence")
    assert answer.stop_sequence == "say"
    off = server.claude.messages.create(
        model="poet", messages=cued, max_tokens=4, thinking={"type": "disabled"}
    )
    assert ([block.type for block in off.content], off.stop_reason) == (["text"], "max_tokens")


def test_ollama_lists_shows_generates_and_fills_a_middle(server):
    client = server.ollama
    assert (
        [m.model for m in client.list().models] == [m.model for m in client.ps().models] == ["poet"]
    )
    assert client.show("poet").capabilities == ["completion", "tools", "thinking", "insert"]
    answer = client.generate("poet", CUE, system="Be brief.")
    assert (answer.thinking, answer.response) == ("Done, then.", REPORT)
    assert client.generate("poet", CUE, raw=True).response.startswith("<think>")
    filled = client.generate("poet", "ab", suffix="<|fim_middle|>", options={"num_predict": 1})
    assert (filled.prompt_eval_count, filled.done_reason) == (5 + len("<|fim_middle|>"), "length")
    assert client.generate("poet").done_reason == "load"
    assert json.loads(server.fetch("/api/version")[1]).keys() == {"version"}


def test_each_api_has_its_own_errors(server):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.claude.with_options(api_key="wrong").models.list()
    assert refusal.value.body["error"]["type"] == "authentication_error"
    assert [model.display_name for model in server.claude.models.list()] == ["poet"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        long = [{"role": "user", "content": "a" * 9000}]
        server.claude.messages.create(model="poet", messages=long, max_tokens=1)
    with pytest.raises(ollama.ResponseError, match=r"^the model 'llama3' is not served.*404"):
        server.ollama.chat("llama3", ASK)
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        server.client.responses.create(model="poet", input="?", previous_response_id="resp_1")


@pytest.mark.parametrize(
    ("path", "keys"),
    [("/v1/chat", {"error"}), ("/api/pull", {"error"}), ("/v1/messages/x", {"type", "error"})],
)
def test_an_unknown_route_lists_the_known_ones(server, path, keys):
    status, text = server.fetch(path, {})
    assert (status, json.loads(text).keys()) == (404, keys)
    assert all(route in text for route in ("POST /v1/responses", "GET /api/tags", "POST /tokenize"))


def test_a_streamed_offset_is_right_while_a_stop_string_holds_half_a_token_back(server):
    chunks = server.complete(CUE, stop="yX", logprobs=0, max_tokens=7, stream=True)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    tokens, offsets = ([x for p in parts for x in getattr(p, n)] for n in ("tokens", "text_offset"))
    assert offsets == [len(CUE + "".join(tokens[:n])) for n in range(7)]


def test_titles_descriptions_and_hosted_items_are_neither_lost_nor_refused(server):
    def counted(block):
        messages = [{"role": "user", "content": [block]}]
        return server.claude.messages.count_tokens(model="poet", messages=messages).input_tokens

    document = {"type": "document", "source": {"type": "text", "data": "abc"}}
    assert counted(document | {"title": "Title"}) == counted(document) + len("Title\n")

    def prompt_tokens(**more):
        tools = [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}], **more}
        ]
        items = [*ASK, {"type": "mcp_list_tools", "tools": [{"name": "a"}]}]
        return server.client.responses.create(
            model="poet", input=items, tools=tools
        ).usage.input_tokens

    assert prompt_tokens(description="Files.") > prompt_tokens()


def test_a_thought_stays_in_the_text_if_a_client_asks_for_that(server):
    message = server.chat(CUE, extra_body={"reasoning_format": "none"}).choices[0].message
    assert message.content == f"<think>\nDone, then.\n</think>\n\n{REPORT}"


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(reciter):
    with serving(reciter) as server:
        server.chat("A secret.")
        server.fetch("/v1/chat/completions?q=secret", {"messages": [{"role": "secret"}]})
        for path in ("/secret", "/v1/models/secret", "/health"):
            server.fetch(path)
    lines = [line.split(maxsplit=2)[2] for line in server.log[1:]]
    assert "secret" not in "".join(lines) and len(lines) == 4
    assert lines[0].startswith("POST /v1/chat/completions 200 ") and " prompt=28 " in lines[0]
    assert lines[1].startswith("POST /v1/chat/completions 400 ")
