"""No request crashes the server or keeps it from the others, and each refusal names its limit."""

import contextlib
import json
import resource
import select
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.marks import slow
from tests.serving import serving

HI = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(compiled):
    with serving(compiled(kv_tokens=640), "--max-body", "32MiB", "--max-queue", 2) as server:
        if sys.platform == "linux":
            room = psutil.Process(server.process.pid).memory_info().vms + (1 << 30)
            resource.prlimit(server.process.pid, resource.RLIMIT_AS, (room, room))
        yield server


def with_text(text):
    messages = [{"role": "user", "content": text}]
    return {
        "/v1/chat/completions": {"messages": messages},
        "/v1/completions": {"prompt": text},
        "/v1/responses": {"input": text},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": messages},
        "/api/chat": {"messages": messages},
        "/api/generate": {"prompt": text},
        "/tokenize": {"content": text, "parse_special": False},
    }


def with_schema(schema):
    """Yield a route and a body for each place in which an API takes a schema."""
    format, function = (
        {"type": "json_schema", "schema": schema},
        {"name": "f", "parameters": schema},
    )
    tool = {"name": "f", "input_schema": schema, "strict": True}
    yield "/v1/chat/completions", {"messages": HI, "json_schema": schema}
    yield "/v1/responses", {"input": "hi", "text": {"format": format}}
    yield "/v1/messages", {"messages": HI, "max_tokens": 1, "output_config": {"format": format}}
    yield "/api/generate", {"prompt": "hi", "format": schema}
    yield "/v1/messages", {"messages": HI, "max_tokens": 1, "tools": [tool], "system": ""}
    yield "/api/chat", {"messages": HI, "tools": [{"function": function}]}


def chain(count, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": {"type": "object"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (
            chain(1600, lambda next: {"type": "object", "properties": {"a": next}}),
            "limit of 600 deep",
        ),
        ({"properties": {f"p{n}": {} for n in range(4000)}}, "limit of 1,000 optional properties"),
        ({"properties": {"a": {"pattern": "(a?)" * 25_000}}}, "limit of 4,000 optional parts"),
    ],
    ids=["references", "properties", "pattern"],
)
def test_a_schema_past_a_limit_is_refused_on_every_api(server, schema, cause):
    for path, body in with_schema(schema):
        status, text = server.fetch(path, body)
        assert status == 400 and (cause in text or ("tools" in body and "too long" in text)), text


def test_a_grammar_that_would_run_away_ends_only_a_child(server):
    rules = "".join(f"a{n} ::= a{n + 1} a{n + 1} | a{n + 1} root\n" for n in range(5000))
    body = {"prompt": "a", "grammar": f'root ::= a0\n{rules}a5000 ::= "a"?'}
    status, text = server.fetch("/v1/completions", body)
    assert status == 400 and "at most 2 seconds" in text
    assert server.complete("a", extra_body={"grammar": 'root ::= "b"'}).choices[0].text == "b"


@pytest.mark.parametrize("last", ['"a"?', '"a" | ""', '"a"*'])
def test_a_long_run_of_optional_parts_is_refused_however_late_it_comes(server, last):
    def status_with(doublings):
        rules = "".join(f"a{n} ::= a{n + 1} a{n + 1}\n" for n in range(doublings))
        grammar = f'root ::= word\nword ::= "Later" a0\n{rules}a{doublings} ::= {last}'
        return server.fetch("/v1/completions", {"prompt": "a", "grammar": grammar})

    assert status_with(4)[0] == 200
    assert status_with(15)[0] == 400 and "4,000 optional parts in a row" in status_with(15)[1]


def test_a_thousand_optional_properties_are_within_the_limit(server):
    schema = {"type": "object", "properties": {f"p{n}": {"const": 1} for n in range(1000)}}
    assert server.complete("a", extra_body={"json_schema": schema}).choices[0].text[0] == "{"


@pytest.mark.parametrize("text", ["<s>" * 6_000_000, "<s>" * 300_000, "a," * 450_000])
def test_a_hopeless_prompt_is_refused_on_every_api_before_it_is_tokenized(server, text):
    for path, body in with_text(text).items():
        status, reply = server.fetch(path, body)
        assert status == 400, path
        assert "characters, and the context is 640" in reply or "limit of 262,144 tokens" in reply


@pytest.mark.parametrize(
    ("values", "cause"),
    [("[1]," * 4_000_000, "50,000 objects and arrays"), ('"",' * 4_000_000, "500,000 values")],
    ids=["arrays", "strings"],
)
def test_a_flood_of_values_is_refused_on_every_api_before_it_is_parsed(server, values, cause):
    for path in with_text(""):
        status, text = server.fetch(path, f'{{"prompt": [{values}1]}}'.encode())
        assert status == 400 and cause in text


def test_brackets_and_commas_within_strings_are_no_values(server):
    body = {"prompt": "a", "max_tokens": 1, "user": '\\"[{,' * 600_000 + "\\"}
    assert server.fetch("/v1/completions", body)[0] == 200


def test_text_cannot_pass_for_an_image_outside_a_messages_parts(server):
    variables = {"a": {"type": "image", "b": "<s>" * 5_000_000}}
    status, text = server.fetch(
        "/v1/chat/completions", {"messages": HI, "chat_template_kwargs": variables}
    )
    assert status == 400 and "the prompt is too long" in text


def test_a_grammar_that_gets_slower_with_each_token_is_ended(server):
    grammar = 'root ::= b "\\u4e00"\nb ::= [a-z] b b b | [a-z] b b | [a-z] b | [a-z]'
    letters = dict.fromkeys(map(str, range(64, 90)), 100)
    body = {"prompt": "a", "grammar": grammar, "max_tokens": -1, "logit_bias": letters}
    status, text = server.fetch("/v1/completions", body)
    assert status == 400 and "at most 10 ms a token" in text


def test_many_choices_take_turns_with_a_later_request(compiled):
    with serving(compiled()) as server:  # with a KV cache that keeps a whole batch running
        before = server.metric("generated_tokens_total")
        with contextlib.closing(server.send("/v1/completions", ENDLESS | {"n": 128})):
            server.wait_for("running_sequences", 8)
            assert server.metric("waiting_sequences") <= 8
            server.complete("b", max_tokens=1)
            # The other request has not ended, so its tokens are not counted yet.
            assert server.metric("generated_tokens_total") == before + 1
        server.wait_for("running_sequences", 0)


def test_log_probabilities_of_many_choices_are_bounded(server):
    body = ENDLESS | {"n": 128, "logprobs": 20}
    assert (
        json.loads(server.fetch("/v1/completions", body)[1])["usage"]["completion_tokens"]
        == 128 * 93
    )
    status, text = server.fetch("/v1/completions", body | {"prompt": "a" * 99, "echo": True})
    assert status == 400 and "limit of 250,000 log probabilities" in text


def test_bodies_in_progress_share_a_limit_at_which_a_slow_one_is_dropped(compiled):
    with serving(compiled(), "--max-body", "1MB") as server:
        large = {"prompt": "a", "user": "x" * 999_000}
        unfinished = [server.send("/v1/completions", large, promised=1) for _ in range(8)]
        while not (dropped := select.select([each.sock for each in unfinished], [], [], 0)[0]):
            assert server.fetch("/v1/completions", large)[0] == 200
        response = next(each for each in unfinished if each.sock in dropped).getresponse()
        assert response.status == 503 and b"limit of 8,000,000 bytes" in response.read()
        assert server.complete("a").choices
        for connection in unfinished:
            connection.close()


@pytest.mark.parametrize("start", [slow(b""), b"POST /v1/completions HTTP/1.1\r\nContent-Le"])
def test_silent_connections_are_closed_and_keep_nobody_out(compiled, tmp_path, start):
    (limited := tmp_path / "python").write_text(
        f'#!/bin/sh\nulimit -n 256\nexec {sys.executable} "$@"'
    )
    limited.chmod(0o755)
    with serving(compiled(), python=limited) as server, contextlib.ExitStack() as stack:
        address = "127.0.0.1", server.port
        silent = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(260)]
        for connection in silent:
            with contextlib.suppress(ConnectionError):
                connection.sendall(start)
        assert server.fetch("/health")[0] == 200 and server.complete("a").choices
        for connection in silent[: 1 if start else None]:  # the last ones wait for the time limit
            with contextlib.suppress(ConnectionError):
                assert connection.recv(1) == b""


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_ends_the_server_with_one_line(reciter, second):
    command = [sys.executable, "-m", "lmcast", "serve", reciter, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        port = int(next(line for line in process.stderr if "http" in line).rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as client:
            body = json.dumps(ENDLESS | {"n": 128, "stream": True})
            head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            assert client.recv(12).endswith(b"200")
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(ConnectionError):  # until it has stopped listening
                while True:
                    socket.create_connection(("127.0.0.1", port)).close()
            process.send_signal(second)
            assert process.wait(60) == 128 + second
        assert process.stderr.read() == "Stopped without finishing the running requests.\n"
