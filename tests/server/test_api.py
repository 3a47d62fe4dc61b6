"""The server's routes, as OpenAI's client and raw HTTP requests see them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.adapters import write_adapter
from tests.checkpoints import random_ids
from tests.serving import serving
from tests.vision import IMAGE

ENDLESS = {"extra_body": {"ignore_eos": True}}
HI = [{"role": "user", "content": "hi"}]
# A request that is long enough to be still running when a test stops it.
LONG = {"prompt": [[1], [2]], "n": 64, "max_tokens": 600, "ignore_eos": True}
SIZE = {"type": "object", "properties": {"size": {"enum": [1, 2]}}, "required": ["size"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": SIZE}} for n in ("up", "down")]


@pytest.fixture(scope="module")
def server(compiled):
    with serving(compiled(kv_tokens=640), "--max-body", "1MB") as server:
        yield server


def test_answers_validate_as_the_openai_clients_types(server, model):
    body = {"messages": HI, "max_completion_tokens": 9, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 2, "user": "me", "tools": None}
    whole = ChatCompletion.model_validate_json(server.fetch("/v1/chat/completions", body)[1])
    expected = model.generate(HI, max_tokens=9, ignore_eos=True, logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [x.logprob for x in choice.logprobs.content] == [x.logprob for x in expected.logprobs]
    token_bytes = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert token_bytes.decode(errors="replace") == expected.text
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (8, 17)

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, end, rest = server.fetch("/v1/chat/completions", body)[1].split("\n\n")
    *chunks, last = (ChatCompletionChunk.model_validate_json(event[6:]) for event in events)
    assert (end, rest, last.choices, last.usage) == ("data: [DONE]", "", [], whole.usage)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    text = Completion.model_validate_json(
        server.fetch("/v1/completions", {"prompt": "a", "ignore_eos": True})[1]
    )
    assert text.usage.completion_tokens == 16


def test_choices_differ_and_a_seed_repeats_them_streamed_or_not(server):
    options = {"max_tokens": 30, "seed": 4, **ENDLESS}
    texts = [choice.text for choice in server.complete(["a", "b"], n=3, **options).choices]
    assert len(set(texts)) == 6 and texts[3] == server.complete("b", **options).choices[0].text
    streamed = [""] * 6
    for chunk in server.complete(["a", "b"], n=3, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    (stopped,) = server.complete("b", stop=[texts[3][9:12]], **options).choices
    assert (stopped.text, stopped.finish_reason) == (texts[3].split(texts[3][9:12])[0], "stop")


@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_a_prompt_even_when_it_is_cached(server, model, new):
    ids = random_ids(150)
    expected = torch.tensor(model.logits(ids)).log_softmax(1)[range(149), ids[1:]]
    for stream in (False, True):
        answer = server.complete(
            ids, max_tokens=new, echo=True, logprobs=1, stream=stream, **ENDLESS
        )
        scores = (list(answer)[0] if stream else answer).choices[0].logprobs.token_logprobs  # noqa: RUF015
        assert scores[0] is None and np.allclose(scores[1:150], expected, atol=1e-5)


def test_24_requests_in_a_pool_too_small_for_them_get_the_answers_that_they_get_alone(
    server, model
):
    def ask(seed):
        prompt = random_ids(100) + random_ids(seed * 11, seed)
        options = {"max_tokens": 200, "temperature": seed % 2, "seed": seed}
        found = server.complete(prompt, **options, **ENDLESS).choices[0].text
        return found == model.generate(prompt, **options, ignore_eos=True).text

    with ThreadPoolExecutor(24) as pool:
        assert all(pool.map(ask, range(24)))
    assert server.metric("cached_tokens_total") > 0 == server.metric("used_blocks")


def test_two_requests_that_fit_singly_but_not_together_both_finish(server):
    answer = server.complete([random_ids(300), random_ids(300, 1)], max_tokens=300, **ENDLESS)
    assert answer.usage.completion_tokens == 600


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_slots(server, stream):
    generated, hung_up = server.metric("generated_tokens_total"), 'requests_total{status="499"}'
    before = server.metric(hung_up)
    connection = server.send("/v1/completions", LONG | {"stream": stream})
    while not server.metric("running_sequences"):
        pass
    connection.close()
    server.wait_for(hung_up, before + 1)
    for name in ("running_sequences", "waiting_sequences", "used_blocks"):
        server.wait_for(name, 0)
    assert server.metric("generated_tokens_total") - generated < 128 * 600


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "down"}}])
def test_a_forced_call_fits_its_schema_and_can_be_sent_back(server, choice):
    options = {"tools": TOOLS[1:], "tool_choice": choice, "parallel_tool_calls": False, "seed": 1}
    (answer,) = server.chat("?", **options).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), SIZE)
    with server.client.chat.completions.stream(
        model=server.model, messages=[{"role": "user", "content": "?"}], **options
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (
        "down",
        call.function.arguments,
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    history = [*HI, answer.message.model_dump(), result]
    assert history[1]["content"] is None
    assert (
        server.chat(history, tools=TOOLS, tool_choice="none", max_tokens=5)
        .choices[0]
        .message.tool_calls
        is None
    )


def tool(parameters, **more):
    return {"type": "function", "function": {"name": "find", "parameters": parameters, **more}}


AHEAD = {"properties": {"code": {"enum": ["ab"], "pattern": "(?=a)ab"}}, "required": ["code"]}


@pytest.mark.parametrize(
    ("parameters", "arguments"), [({"title": "Find"}, "{}"), (AHEAD, '{"code": "ab"}')]
)
def test_a_call_ignores_stop_strings_and_has_only_the_declared_arguments(
    server, parameters, arguments
):
    (answer,) = server.chat("?", tools=[tool(parameters)], tool_choice=tool({}), stop='"').choices
    assert [call.function.arguments for call in answer.message.tool_calls] == [arguments]


@pytest.mark.parametrize("arguments", ['{"size": ', '{"a":' * 250 + "1" + "}" * 250])
def test_a_call_whose_arguments_cannot_be_read_can_be_sent_back(server, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "up", "arguments": arguments}}
    history = [*HI, {"role": "assistant", "content": [], "tool_calls": [call]}, *HI]
    status, text = server.fetch("/v1/chat/completions", {"messages": history, "max_tokens": 1})
    assert status == 200 if len(arguments) < 99 else "context_length_exceeded" in text


def image(url):
    return {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        ]
    }


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": [-1]}, 400, "token id -1 is out of range"),
        ({"prompt": [1] * 641}, 400, "context_length_exceeded"),
        ({"prompt": [1.5] * 10**5}, 400, '"param":"prompt.0"'),
        ({"prompt": "a", "repeat_penalty": 1e-40}, 400, "repeat_penalty"),
        ({"messages": [HI[0] | {"content": [1] * 10**5}]}, 400, '"param":"messages.0.content.0"'),
        ({"messages": HI, "tools": [tool(AHEAD, strict=True)]}, 400, "tool find, .*look-ahead"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ({"prompt": "a", "image_data": [{"id": 1}]}, 400, "image_data is not supported"),
        ({"messages": HI, "grammar": 'root ::= "a'}, 400, "not valid GBNF"),
        ({"messages": HI, "grammar": 'root ::= "a"', "json_schema": {}}, 400, "not both"),
        ({"messages": HI, "guided_json": {"type": "string"}}, 400, "guided_json is not supported"),
        ({"messages": HI, "continue_final_message": True}, 400, "only an assistant's message"),
        ({"messages": HI, "stop": list("abcdefghijklmnopq")}, 400, "at most 16 stop strings"),
        ({"messages": HI, "tools": [{"type": "custom"}]}, 400, '"param":"tools.0"'),
        ({"messages": [HI[0] | {"images": ["AAAA"]}]}, 400, "images is not supported"),
        ({"prompt": "a", "logit_bias": {"301": 1}}, 400, "out of range"),
        ({"prompt": "a", "logit_bias": {"3": 101}}, 400, "logit_bias"),
        ({"prompt": ["a"] * 9, "n": 100}, 400, "more than 128"),
        ({"prompt": "a", "model": "gpt"}, 404, "model_not_found"),
        ({"prompt": "a" * 10**6}, 413, "1,000,000 bytes"),
        ({"messages": []}, 400, '"param":"messages"'),
        ({"messages": HI, "temperature": 3}, 400, '"param":"temperature"'),
        ({"messages": [{"role": "<s>", "content": "a"}]}, 400, "role"),
        ({"messages": HI, "tool_choice": "required"}, 400, "no tools"),
        ({"messages": HI, "tools": TOOLS[:1], "tool_choice": TOOLS[1]}, 400, "names down"),
        ({"messages": HI, "chat_template_kwargs": {"messages": []}}, 400, "cannot be set"),
        ({"messages": HI, "response_format": {"type": "json_schema"}}, 400, "json_schema"),
        (image(__file__), 400, "must be a data URL"),
        (image("data:image/png;base64,AAAA"), 400, "not an image"),
        (b"{", 400, "Invalid JSON"),
        (b"[]", 400, "object"),
        (b"[" * 10**4, 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (iter([b" " * 10**5] * 11), 413, "larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_openais_error_body(server, body, status, cause):
    is_text = isinstance(body, dict) and "prompt" in body
    found, text = server.fetch("/v1/completions" if is_text else "/v1/chat/completions", body)
    assert found == status and re.search(cause, text)
    assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}


def test_token_ids_with_an_image_placeholder_are_a_400(built):
    with serving(built("idefics3", "f32", chunk=50)) as server:
        for body in ({"prompt": [1, IMAGE]}, {"prompt": [[1], [IMAGE, 2]], "stream": True}):
            status, text = server.fetch("/v1/completions", body)
            assert status == 400 and f"token id {IMAGE} stands for" in text
        assert server.fetch("/v1/completions", {"prompt": [1], "grammar": ""})[0] == 200


def test_the_key_guards_every_route_but_health_and_the_page(server):
    for path in (
        "/v1/models",
        "/v1/models/x",
        "/metrics",
        "/v1/completions",
        "/absent",
        "/health/",
    ):
        assert server.fetch(path, key=False)[0] == 401
    assert [server.fetch(path, key=False)[0] for path in ("/", "/health")] == [200, 200]
    assert [server.fetch(path)[0] for path in ("/absent", "/v1/completions")] == [404, 405]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="secre").models.list()


def test_a_full_queue_is_a_503_and_sigterm_lets_running_requests_finish(compiled):
    with serving(compiled(batch=1), "--max-queue", 0) as server:
        running = server.send("/v1/completions", LONG | {"n": 20})
        server.wait_for("running_sequences", 1)
        with pytest.raises(openai.InternalServerError, match="queue is full") as refusal:
            server.chat("hi")
        assert (refusal.value.status_code, refusal.value.response.headers["retry-after"]) == (
            503,
            "1",
        )
        server.process.terminate()
        assert json.load(running.getresponse())["usage"]["completion_tokens"] == 40 * 600
        assert server.process.wait(60) == 0


def test_each_adapter_is_a_model_and_template_arguments_reach_the_template(checkpoint, tmp_path):
    lora = write_adapter(checkpoint, tmp_path / "lora", target_modules=["q_proj", "v_proj"])
    template = "{{ messages[0].content }}{{ '!!!' if enable_thinking }}"
    (checkpoint / "chat_template.jinja").write_text(template)
    with serving(checkpoint, "--quant", "int4", "--lora", f"poet={lora}", "--lookup") as server:
        assert [model.id for model in server.client.models.list()] == ["checkpoint", "poet"]
        options = {"max_tokens": 20, "temperature": 0}
        plain, poet = (server.chat("hi", model=n, **options) for n in ("checkpoint", "poet"))
        assert poet.model == "poet" and poet.choices != plain.choices
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        assert server.chat("hi", **options, extra_body=thinking).usage.prompt_tokens == 5


def test_a_port_in_use_is_one_message(server, cli, compiled):
    result = cli("serve", compiled(), "--port", server.port)
    assert result.returncode == 1 and result.stderr.startswith("error: cannot listen on 127.0.0.1")


@pytest.mark.parametrize(
    ("path", "body", "event"),
    [
        ("/v1/responses", {"input": "hi"}, b"event: response.in_progress\n"),
        ("/v1/messages", {"messages": HI, "max_tokens": 1}, b"event: ping\n"),
    ],
)
def test_events_keep_flowing_until_the_first_token(reciter, path, body, event):
    with serving(reciter, "--batch", 1) as server:
        endless = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
        others = [server.send("/v1/completions", endless) for _ in range(40)]
        server.wait_for("running_sequences", 1)
        stream = (waiting := server.send(path, body | {"stream": True})).getresponse()
        assert event in iter(stream.readline, b"") and event in iter(stream.readline, b"")
        for connection in (*others, waiting):
            connection.close()
