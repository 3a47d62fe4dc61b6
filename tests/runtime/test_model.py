"""The public `Model`, on a compiled Llama."""

import itertools
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lmcast
from lmcast import UsageError
from lmcast.runtime.managers.pages import PageManager
from tests.checkpoints import editing_json, random_ids, reference_logits, relative_error
from tests.graphs import interpreted_logits, lowered

FULL = random_ids(640)  # exactly the context
GREEDY = {"temperature": 0, "ignore_eos": True}


def test_f32_logits_match_transformers(tiny, compiled):
    with lmcast.load(compiled("f32")) as model:
        assert relative_error(model.logits(FULL), reference_logits(tiny, FULL)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"quant": "f16"},
        {"quant": "bf16", "kv": "f32"},
        {"quant": "int8"},
        {"quant": "int4", "group": 128},
    ],
    ids=str,
)
def test_each_format_follows_the_interpreter(tiny, compiled, options):
    with lmcast.load(compiled(**options)) as model:
        found = model.logits(FULL[:40])
    # One activation that rounds the other way moves all that follows by an int8 step.
    allowed = 2e-2 if options["quant"].startswith("int") else 1e-3
    assert relative_error(found, interpreted_logits(lowered(tiny, **options), FULL[:40])) < allowed


@pytest.mark.parametrize("quant", ["int4", "f32"])
def test_logits_are_bit_identical_across_chunks_and_threads(compiled, quant):
    with lmcast.load(compiled(quant, chunk=640), threads=1) as model:
        unchunked = model.logits(FULL)
    for chunk, threads in itertools.product([1, 7, 50, 128], [1, 2, 3]):
        with lmcast.load(compiled(quant, chunk=chunk), threads=threads) as model:
            for length in {max(1, chunk - 1), chunk, chunk + 1, 640}:
                assert np.array_equal(model.logits(FULL[:length]), unchunked[:length])


@pytest.mark.parametrize(
    "options", [{}, {"batch": 3, "chunk": 2}, {"batch": 11, "chunk": 16}], ids=str
)
def test_a_batch_gives_the_tokens_of_the_same_prompts_alone(compiled, model, options):
    lengths = [1, 300, 31, 32, 33, 127, 128, 129, 250, 5, 2, 630, 64]
    prompts = [random_ids(length, seed=length) for length in lengths]
    alone = [model.generate(prompt, max_tokens=20, **GREEDY) for prompt in prompts]
    with lmcast.load(compiled(**options), threads=3) as batched:
        assert batched.generate_batch(prompts, max_tokens=20, **GREEDY) == alone


def test_decoding_picks_the_tokens_that_prefill_predicts(model):
    result = model.generate(FULL[:240], max_tokens=40, **GREEDY)
    predicted = model.logits(FULL[:240] + result.tokens).argmax(axis=1)
    assert predicted[239:-1].tolist() == result.tokens
    assert result.finish_reason == "length"


def test_generation_ends_when_the_context_is_full(model):
    assert len(model.generate(FULL, **GREEDY).tokens) == 1
    result = model.generate(FULL[:630], max_tokens=100, **GREEDY)
    assert (len(result.tokens), result.finish_reason) == (11, "length")
    assert model.generate(FULL, max_tokens=0) == lmcast.Result("", [], "length")


def test_a_stream_has_one_piece_a_step_and_joins_to_the_result(model):
    options = {"max_tokens": 200, "temperature": 2.0, "seed": 1, "ignore_eos": True}
    pieces, result = list(model.stream("héllo", **options)), model.generate("héllo", **options)
    assert [piece.tokens for piece in pieces] == [[token] for token in result.tokens]
    assert "".join(piece.text for piece in pieces) == result.text
    assert [piece.finish_reason for piece in pieces] == [None] * 199 + ["length"]
    assert max(result.tokens) > 257, "ids beyond the tokenizer were drawn too"


def test_a_stop_string_ends_the_text_before_it(model):
    options = {"max_tokens": 100, "temperature": 2.0, "seed": 1, "ignore_eos": True}
    text = model.generate("abc", **options).text
    stopped = model.generate("abc", stop=["never", text[20:24]], **options)
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[20:24])], "stop")
    assert model.generate("abc", stop=text[-2:] + "never", **options).text == text


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_an_end_token_from_any_file_stops(model, checkpoint, tmp_path, file):
    options = {"max_tokens": 40, "temperature": 2.0, "seed": 3}
    tokens = model.generate([1, 2, 3], ignore_eos=True, **options).tokens
    end = next(token for token in tokens[2:] if token < 94)  # printable ASCII, from "!"
    with editing_json(checkpoint / file) as config:
        config |= {"eos_token": chr(33 + end)} if "tokenizer" in file else {"eos_token_id": [end]}
    with lmcast.load(lmcast.compile(checkpoint, tmp_path / "out", quant="int4")) as ending:
        result = ending.generate([1, 2, 3], **options)
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(end) + 1], "stop")
    assert chr(33 + end) not in result.text


def test_messages_go_through_the_template(model):
    assert model.tokenize([{"role": "user", "content": "hi"}]) == model.tokenize("<s>u:hi\na:")
    assert model.tokenize(np.array([3, 4])) == [3, 4]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([{"role": "user", "content": ""}], "empty"),
        ([1, 301], "token id 301 is out of range"),
        ([-1], "token id -1 is out of range"),
        ([2**40], "out of range"),
        ([1.0], "neither a token id nor a message"),
        ([{"content": "hi"}], "role"),
        (b"bytes", "not bytes"),
        ("a\udcff", "not valid Unicode"),
        ([*FULL, 1], "641 tokens, and the context is 640"),
        pytest.param("x" * 10**7, "10,000,000 characters", id="huge"),
    ],
)
def test_a_bad_prompt_is_refused_and_the_model_lives_on(model, prompt, cause):
    for call in (
        model.generate,
        model.stream,
        model.logits,
        lambda p: model.generate_batch(["ok", p]),
    ):
        with pytest.raises(UsageError, match=cause):
            call(prompt)
    assert len(model.generate("ok", max_tokens=2, **GREEDY).tokens) == 2


def test_streams_interleave_and_abandoned_ones_free_their_slots(compiled, model):
    expected = [model.generate(prompt, max_tokens=9, **GREEDY).tokens for prompt in "abc"]
    with lmcast.load(compiled(batch=1)) as narrow:
        for _ in range(3):
            next(narrow.stream("dropped", **GREEDY))
        streams = [narrow.stream(prompt, max_tokens=9, **GREEDY) for prompt in "abc"]
        found = [[piece.tokens[0] for piece in step] for step in zip(*streams, strict=True)]
    assert np.transpose(found).tolist() == expected


def test_threads_can_share_a_model(model):
    def answer(length):
        return model.generate(FULL[:length], max_tokens=30, **GREEDY)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(answer, range(1, 300, 13))) == list(map(answer, range(1, 300, 13)))


def test_a_closed_model_says_so(model):
    stream = model.stream("abc", **GREEDY)
    next(stream)
    model.close()
    model.close()
    for call in (lambda: next(stream), lambda: model.generate("abc")):
        with pytest.raises(UsageError, match="closed"):
            call()


@pytest.mark.parametrize("place", ["allocate", "release"])
def test_ctrl_c_in_the_middle_of_scheduling_loses_no_slot_and_no_answer(
    compiled, monkeypatch, place
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with lmcast.load(compiled(batch=3, chunk=2)) as model:
        expected = model.generate(FULL[:9], max_tokens=9, **GREEDY).tokens
        stream = model.stream(FULL[:9], max_tokens=9, **GREEDY)
        pieces = [next(stream)]
        for _ in range(4):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(PageManager, place, interrupt)
                model.generate([1], max_tokens=1)
        assert model.generate(FULL[:9], max_tokens=9, **GREEDY).tokens == expected
        assert [piece.tokens[0] for piece in (*pieces, *stream)] == expected


def test_a_message_that_spells_a_special_token_stays_text(model):
    typed = [id for part in ("a<", "/s><", "s>b") for id in model.tokenize(part)]
    expected = [*model.tokenize("<s>u:"), *typed, *model.tokenize("\na:")]
    halves = [{"type": "text", "text": text} for text in ("a</", "s><s", ">b")]
    for content in ("a</s><s>b", halves):
        assert model.tokenize([{"role": "user", "content": content}]) == expected
    assert model.tokenize("</s>") == [257]


def test_log_probabilities_are_the_models_own_whatever_is_drawn(model):
    options = {"temperature": 1.5, "seed": 2, "frequency_penalty": 1, "logit_bias": {7: 3}}
    result = model.generate(FULL[:9], max_tokens=20, logprobs=4, ignore_eos=True, **options)
    scores = torch.tensor(model.logits(FULL[:9] + result.tokens)[8:-1]).log_softmax(1)
    for token, entry, row in zip(result.tokens, result.logprobs, scores, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(float(row[token]), abs=1e-5))
        assert [id for id, _ in entry.top] == row.topk(4).indices.tolist()


def test_penalties_and_biases_shift_the_logits_as_openai_defines(model):
    options = {"presence_penalty": 0.7, "frequency_penalty": 0.3, "logit_bias": {5: 9, 6: -100}}
    tokens = model.generate(FULL[:9], max_tokens=60, **options, **GREEDY).tokens
    for index, row in enumerate(model.logits(FULL[:9] + tokens)[8:-1]):
        counts = np.bincount(np.array(tokens[:index], int), minlength=len(row))
        row[[5, 6]] += [9, -100]
        assert (row - 0.7 * (counts > 0) - 0.3 * counts).argmax() == tokens[index]
    assert tokens.count(5) > 3
    with pytest.raises(UsageError, match="token id 301 is out of range"):
        model.generate("a", logit_bias={301: 1})


def test_a_batch_names_the_prompt_that_is_at_fault(model):
    with pytest.raises(UsageError, match=r"in prompts\[2\], the prompt is too long"):
        model.generate_batch(["a", "b", [*FULL, 1]])


def test_closing_frees_the_weights_while_a_stream_is_held(model):
    stream = model.stream("Hello", **GREEDY)
    next(stream)
    weights = weakref.ref(model._runner.local.session._buffers["weights"])
    model.close()
    assert weights() is None
    with pytest.raises(UsageError, match="closed"):
        list(stream)


def answer_in_child(model):
    """Return 0 if a forked child gives the right answer, or 1 if it says that it was forked."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 2
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        status = len(model.generate("Hello", max_tokens=3, **GREEDY).tokens) - 3
    except UsageError as error:
        status = 1 if "was forked" in str(error) else 2
    finally:
        os._exit(status)


def test_a_forked_child_works_unless_another_thread_was_in_a_step(model):
    stream = model.stream("Once", **GREEDY)
    next(stream)
    assert answer_in_child(model) == 0
    with model._runner.engine.paused(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(answer_in_child, model).result() == 1
    assert next(stream)
