"""The fields and values that real clients send, beyond OpenAI's plainest."""

import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer, processors

import lmcast
from tests.checkpoints import editing_json
from tests.serving import serving

HI = [{"role": "user", "content": "hi"}]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(compiled):
    with serving(compiled(kv_tokens=640)) as server:
        yield server


def post(server, body, path=None):
    path = path or ("/v1/completions" if "prompt" in body else "/v1/chat/completions")
    status, text = server.fetch(path, body)
    assert status == 200, text
    return json.loads(text)


def text_of(server, body):
    (choice,) = post(server, body)["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


@pytest.mark.parametrize("limit", [{"max_tokens": -1}, {"n_predict": -1, "max_tokens": 3}])
@pytest.mark.parametrize("prompt", [{"prompt": "a"}, {"messages": HI}])
def test_minus_one_is_no_limit_and_an_empty_stop_string_is_none(server, limit, prompt):
    assert post(server, prompt | limit | GREEDY | {"stop": ""})["usage"]["total_tokens"] == 641


def test_a_models_own_sampling_applies_on_every_api_unless_a_request_has_its_own(
    checkpoint, server, tmp_path
):
    with editing_json(checkpoint / "generation_config.json") as config:
        config |= {"do_sample": True, "temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5}
    own = {"temperature": 0.5, "top_k": 3, "repeat_penalty": 1.5, "repeat_last_n": -1}

    def texts(server, fields):
        body = {"messages": HI, "max_tokens": 80, "seed": 1, "ignore_eos": True} | fields
        options = {"options": {"num_predict": 80, "seed": 1} | fields, "stream": False}
        return [
            text_of(server, body),
            post(server, body, "/v1/messages")["content"],
            post(server, {"messages": HI} | options, "/api/chat")["message"]["content"],
        ]

    with serving(lmcast.compile(checkpoint, tmp_path / "bundle", quant="int4")) as advised:
        for given in ({}, {"temperature": 1, "top_k": 0}):
            assert texts(advised, given) == texts(server, own | given) != texts(server, given)


def test_a_seed_of_minus_one_is_random(server):
    body = {"prompt": "a", "seed": -1, "ignore_eos": True}
    assert text_of(server, body) != text_of(server, body)


@pytest.mark.parametrize("prompt", [{"prompt": "a", "max_tokens": 99}, {"messages": HI}])
def test_a_grammar_or_a_schema_is_honoured_wherever_llama_cpp_takes_one(server, prompt):
    grammar = 'root ::= item ("," item){2}\nitem ::= [0-9] | "(" item ")"  # nests'
    assert re.fullmatch(
        r"(\(*\d\)*,?){3}", text_of(server, prompt | {"grammar": grammar, "seed": 1})
    )
    schema = {"enum": ["a", 1]}
    for fields in (
        {"json_schema": schema},
        {"response_format": {"type": "json_object", "schema": schema}},
    ):
        assert text_of(server, prompt | fields) in ('"a"', "1")


def test_properties_beside_a_reference_are_enforced_with_those_that_it_has(server):
    def listing(name):
        return {"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]}

    inner = listing("b") | {"$ref": "#/$defs/base"}
    for schema in (inner, {"properties": {"x": inner}, "required": ["x"], "type": "object"}):
        schema = schema | {"$defs": {"base": listing("a")}}
        found = text_of(server, {"messages": HI, "json_schema": schema})
        jsonschema.validate(json.loads(found), schema)
        assert len(found) < 30


def test_repetition_penalty_covers_the_whole_sequence(server, model):
    prompt, options = "The quick brown fox. " * 5, {"max_tokens": 90, **GREEDY}
    expected = model.generate(prompt, repeat_penalty=3, repeat_last_n=-1, **options).text
    assert text_of(server, {"prompt": prompt, "repetition_penalty": 3, **options}) == expected
    assert expected != model.generate(prompt, **options).text


def test_biases_may_be_pairs_and_the_cache_may_be_declined(server):
    body = {"prompt": "a" * 99, "logit_bias": [[65, 100], [66, False]], "max_tokens": 3}
    assert text_of(server, body) == "bbb"
    for wanted, cached in ((True, 96), (False, 0)):
        usage = post(server, body | {"cache_prompt": wanted})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_a_bias_of_zero_changes_nothing(server):
    body = {"prompt": "a", **GREEDY}
    assert text_of(server, body | {"logit_bias": dict.fromkeys(range(256), 0)}) == text_of(
        server, body
    )


def test_text_parts_are_joined_with_a_line_break(server):
    parts = [{"type": "text", "text": text} for text in ("Look:", "a cat")]
    asked = ({"messages": [{"role": "user", "content": c}]} for c in (parts, "Look:\na cat"))
    assert len({text_of(server, body | GREEDY | {"max_tokens": 20}) for body in asked}) == 1


def test_a_last_message_is_continued_only_on_request(server):
    body = {"messages": [*HI, {"role": "assistant", "content": "Su"}], "max_tokens": 9, **GREEDY}
    continued = text_of(server, body | {"continue_final_message": True})
    assert continued == text_of(server, {"prompt": "<s>u:hi\na:Su", "max_tokens": 9, **GREEDY})
    assert continued != text_of(server, body)


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_a_stop_string_are_not_listed(server, stream):
    letters = dict.fromkeys(range(64, 90), 100)
    options = {"seed": 2, "logit_bias": letters, "max_tokens": 30}
    whole = server.complete("a", **options).choices[0].text
    answer = server.complete("a", **options, stop=whole[9:13], logprobs=1, stream=stream)
    parts = [chunk.choices[0].logprobs for chunk in (answer if stream else [answer])]
    assert [token for part in parts for token in part.tokens] == list(whole[:9])
    assert [offset for part in parts for offset in part.text_offset] == list(range(1, 10))

    whole = server.chat("a", **options).choices[0].message.content
    answer = server.chat("a", **options, stop=whole[9:13], logprobs=True, stream=stream)
    parts = filter(None, (chunk.choices[0].logprobs for chunk in (answer if stream else [answer])))
    assert [entry.token for part in parts for entry in part.content] == list(whole[:9])


def test_an_echo_has_each_token_at_its_offset_whether_or_not_the_text_has_bos(checkpoint):
    tokenizer = Tokenizer.from_file(path := str(checkpoint / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.save(path)
    with serving(checkpoint, "--quant", "int4") as server:
        for prompt, first in (("ab</s>c", ""), ("<s>abc", "<s>"), ([256, 64, 65], "")):
            options = {"max_tokens": 2, "logit_bias": {70: 100}, "echo": True, "logprobs": 0}
            (choice,) = server.complete(prompt, **options).choices
            tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
            assert "".join(tokens) == choice.text and tokens[0] == first
            assert offsets == [len("".join(tokens[:n])) for n in range(len(tokens))]


def test_text_is_tokenized_and_back_as_in_llama_cpp(server):
    ids = post(server, {"content": "<s>é"}, "/tokenize")["tokens"]
    assert ids[0] == 256 and post(server, {"tokens": ids}, "/detokenize") == {"content": "<s>é"}
    plain = {"content": "<s>é", "parse_special": False, "with_pieces": True}
    pieces = [token["piece"] for token in post(server, plain, "/tokenize")["tokens"]]
    assert pieces == ["<", "s", ">", [0xC3], [0xA9]]
    assert server.fetch("/detokenize", {"tokens": [-1]})[0] == 400
