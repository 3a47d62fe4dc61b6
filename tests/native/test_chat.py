"""Chatting and embedding from C, beside Python."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lmcast
from lmcast.chat.dialect import Dialect
from lmcast.chat.parts import PartReader, Placeholders
from lmcast.native.text import NotExact
from lmcast.native.text.frames import ChatStyle
from lmcast.text.template import ChatTemplate
from lmcast.text.tokenizer import Tokenizer
from tests.chat.templates import FAMILIES
from tests.checkpoints import byte_tokenizer, editing_json
from tests.native import calls, qemu, unoptimised
from tests.native.calls import Native, counted
from tests.pooling import CASES
from tests.reciting import CUE, REPORT, write_reciter

TEMPLATES = Path(__file__).parents[3] / "shared/data/templates"
QUESTIONS = "Hi, I am Ana.", " What is <s>my</s> name?  ", "Où est Paris ? 😀"
SYSTEM = "Answer in whole sentences, and think first. " * 3
DROPS_THOUGHTS = (
    "{{ strftime_now('%Y') }}{% for m in messages %}<s>{{ m.role }}:{{ m.content | trim }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant (now):{% endif %}"
)


def python_chat(model, questions, system=None, **options):
    """Yield the thought and the text of each answer."""
    messages = [{"role": "system", "content": system}] * bool(system)
    for question in questions:
        messages.append({"role": "user", "content": question})
        messages.append((result := model.generate(messages, **options)).message)
        yield result.reasoning, result.text


def style(source, has_system=True, **variables):
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = Tokenizer(byte_tokenizer().to_str(), special, ChatTemplate(source, special))
    reader = PartReader(tokenizer, Placeholders(tokenizer, None))
    return ChatStyle(Dialect(tokenizer, [257], False), reader, has_system, variables)


@pytest.mark.parametrize("case", ["gemma4-small", "lfm2", "phi3", "qwen3.5"])
def test_answers_equal_pythons_through_every_kind_of_state(built, case):
    native, model = Native(bundle := built(case, "f32", chunk=50)), lmcast.load(bundle)
    options = {"max_tokens": 12, "repeat_penalty": 1.3}
    expected = list(python_chat(model, QUESTIONS, SYSTEM, **options))
    assert native.start(SYSTEM) == 1
    assert [native.chat(question, **options)[1:] for question in QUESTIONS] == expected
    assert native.call("keep_turns", 1) == 0 and native.info.turns == 1
    assert native.chat(QUESTIONS[1], **options)[1:] == expected[1]
    assert native.start(SYSTEM) == 0
    assert native.call("add_turn", *counted(QUESTIONS[0]), *counted(expected[0][1])) == 0
    assert native.chat(QUESTIONS[1], **options)[1:] == expected[1]


def test_a_recurrent_model_goes_on_from_a_snapshot_if_the_template_rewrites_a_turn(
    family, tmp_path
):
    source = shutil.copytree(family("qwen3.5"), tmp_path / "source")
    with editing_json(source / "tokenizer_config.json") as settings:
        settings["chat_template"] = DROPS_THOUGHTS
    bundle = lmcast.compile(source, tmp_path / "out", quant="f32", chunk=50)
    native, expected = (
        Native(bundle, profile=1),
        python_chat(lmcast.load(bundle), QUESTIONS, SYSTEM * 3, max_tokens=1),
    )
    native.start(SYSTEM * 3)
    steps = []
    for question, answer in zip(QUESTIONS, expected, strict=True):
        assert native.chat(question, max_tokens=1)[1:] == answer
        steps.append(native.steps())
    assert 2 * max(np.diff(steps)) < steps[0]


def test_a_thought_a_stop_string_and_the_callback_divide_an_answer(reciter):
    native, model = Native(reciter), lmcast.load(reciter)
    question = [{"role": "user", "content": CUE}]
    assert native.chat(CUE) == (calls.ENDED, "Done, then.", REPORT)
    for options in (
        *({"stop": [s]} for s in ("😀. B", "Done", "Byes", "<|im_start|>")),
        *({"max_tokens": n} for n in range(1, 12)),
    ):
        native.start()
        expected = model.generate(question, **options)
        assert native.chat(CUE, **options)[1:] == (expected.reasoning, expected.text), options
    assert native.chat(CUE, stop=["été"]) == (calls.STOPPED, "Done, then.", "They say: ")
    assert native.chat(CUE, most_pieces=1)[::2] == (calls.CANCELLED, "")


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("xml", " Hm.\n</think>\n\n  Yes, <think> 😀</s>"),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes.</s>",
        ),
    ],
)
def test_other_marks_of_thoughts_are_read_as_python_does(tmp_path, name, answer):
    write_reciter(tmp_path / "source", FAMILIES[name].template, [answer], FAMILIES[name].tokens)
    native = Native(bundle := lmcast.compile(tmp_path / "source", tmp_path / "out", quant="f32"))
    (expected,) = python_chat(lmcast.load(bundle), ["Hi"])
    assert native.chat("Hi")[1:] == expected and expected[0] == "Hm."


def test_an_answer_that_ends_in_its_thought_is_rendered_as_python_does(tmp_path):
    template = (
        "{% for m in messages %}{{ ('<think>' ~ m.reasoning_content ~ '</think>\\n' ~ m.content) "
        "| trim if m.reasoning_content else m.content }}</s>{% endfor %}"
    )
    tags = "<think>", "</think>"
    write_reciter(tmp_path / "source", template, ["<think>Let me see now.</s>"], added=tags)
    native = Native(bundle := lmcast.compile(tmp_path / "source", tmp_path / "out", quant="f32"))
    assert native.chat("Hi")[1:] == ("Let me see now.", "")
    native.chat("And?", max_tokens=1)
    answer = {"role": "assistant", "content": "", "reasoning_content": "Let me see now."}
    messages = [{"role": "user", "content": "Hi"}, answer, {"role": "user", "content": "And?"}]
    assert native.info.length == len(lmcast.load(bundle).tokenize(messages))


def test_a_seed_decides_a_sampled_answer(compiled):
    native = Native(compiled())
    found = []
    for seed in (1, 2, 1):
        native.start()
        found.append(native.chat("Hi", temperature=1, seed=seed, max_tokens=20))
    assert found[0] == found[2] != found[1]


def test_a_refused_message_changes_nothing(compiled):
    native, other = Native(compiled(), context=128), Native(compiled(), context=128)
    for each in (native, other):
        assert each.chat("a" * 60, max_tokens=5)[0] == calls.CUT_OFF
    before = native.info.length
    assert native.chat(b"caf\xe9")[0] == native.start(b"\xff") == calls.BAD_TEXT
    assert native.chat("b" * 60)[0] == native.chat("b" * 200, forgets=1)[0] == calls.FULL
    assert native.start("s" * 200) == calls.FULL
    assert native.chat(" \n")[0] == native.chat("a", top_p=2)[0] == calls.BAD_ARGUMENT
    assert (native.info.length, native.info.turns) == (before, 1)
    assert native.chat("c", max_tokens=5) == other.chat("c", max_tokens=5)
    assert native.chat("b" * 60, forgets=1, max_tokens=5)[0] >= 0 and native.info.turns == 2


def test_the_fewest_turns_are_forgotten_that_leave_room(compiled):
    lengths = []
    for count in (9, 400):
        native = Native(compiled(), context=128)
        for _ in range(count):
            assert native.call("add_turn", *counted("a" * 10), *counted("b" * 10)) == 0
        assert native.chat("c", forgets=1, max_tokens=1)[0] == calls.CUT_OFF
        lengths.append((native.info.turns, native.info.length))
    assert lengths == [(5, 111)] * 2  # a turn has 26 tokens, so one more would not fit


def test_handles_in_different_threads_give_the_same_answers(compiled):
    def answer(_):
        native = Native(compiled())
        found = [native.chat(question, max_tokens=8) for question in QUESTIONS]
        native.call("close")
        return found

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == [answer(0)] * 8


@pytest.mark.parametrize(
    "body",
    ["{{ m.content | upper }}", "{{ loop.index }}{{ m.content }}", "{{ m.content if loop.last }}"],
)
def test_a_template_that_frames_cannot_follow_is_refused(body):
    with pytest.raises(NotExact, match="the chat template"):
        style("{% for m in messages %}" + body + "{% endfor %}").frames()


def test_a_word_that_a_template_acts_on_is_found():
    source = "{% for m in messages %}{{ m.content.replace('/quiet', '') }}|{% endfor %}"
    assert {part.text for part in style(source).frames().triggers} == {"/quiet"}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_real_templates_have_frames(path):
    for has_system in (False, True):
        for variables in ({}, {"enable_thinking": False}):
            frames = style(path.read_text(), has_system, **variables).frames()
            assert "Hello" in frames.text("Be brief.", [("Hello",)])


@pytest.mark.parametrize("case", [case for case in CASES if "rerank" not in case])
def test_a_vector_equals_pythons(pooling, case):
    native, model = Native(pooling(case)), lmcast.load(pooling(case))
    for prompt in (None, *model.prompts):
        for text in ("Paris lies on the Seine, <pad> été.", "", "a"):
            assert np.array_equal(native.embed(text, prompt), model.embed([text], prompt)[0])
    assert native.embed("word " * 5000) == calls.FULL and native.embed(b"\xff") == calls.BAD_TEXT
    assert native.embed("a", "unknown") == calls.BAD_ARGUMENT
    assert native.call("step") == native.chat("a")[0] == calls.UNSUPPORTED


def test_only_an_embedder_embeds(pooling, compiled):
    for bundle in (pooling("bert-rerank"), compiled()):
        assert Native(bundle).embed("a") == calls.UNSUPPORTED


def chatted(*command, lines=QUESTIONS, **keywords):
    text = "\ufeff" + "\r\n\n".join(lines)
    return subprocess.run(
        list(map(str, command)),
        input=text.encode(),
        capture_output=True,
        env={},
        check=False,
        **keywords,
    )


def printed(bundle, **options):
    return "".join(
        f"{text}\n" for _, text in python_chat(lmcast.load(bundle), QUESTIONS, **options)
    )


def test_the_program_chats_under_qemu_as_python_does(tiny, tmp_path):
    with unoptimised():
        bundle = lmcast.compile(
            tiny, tmp_path / "out", quant="f32", target=["aarch64", "native"], executable=True
        )
    emulator, *options = qemu("aarch64")
    found = chatted(
        shutil.which(emulator), *options, bundle / "chat-aarch64-linux", "--temp", 0, "-n", 8
    )
    assert (found.returncode, found.stdout.decode()) == (0, printed(bundle, max_tokens=8))


@pytest.mark.slow
def test_a_real_model_chats_under_qemu_as_python_does(tmp_path):
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"quant": "f32", "context": 256}
    bundle = lmcast.compile(name, tmp_path / "arm", target="neon", executable=True, **options)
    emulator, *more = qemu("neon")
    found = chatted(shutil.which(emulator), *more, bundle / "chat", "--temp", 0, "-n", 6)
    here = lmcast.compile(bundle, tmp_path / "here", target="native")
    assert (found.returncode, found.stdout.decode()) == (0, printed(here, max_tokens=6))


def test_the_program_runs_any_bundle_that_it_is_copied_to(compiled, built, tmp_path):
    other = shutil.copytree(built("lfm2", "f32", chunk=50), tmp_path / "other")
    program = shutil.copy(compiled(executable=True) / "chat", other)
    expected = printed(other, system=SYSTEM, max_tokens=8)
    arguments = "--temp", 0, "-n", 8, "--system", SYSTEM, "--state", tmp_path / "state"
    for _ in range(2):
        assert chatted(program, *arguments, cwd="/").stdout.decode() == expected
    refused = chatted(program, *arguments, lines=[QUESTIONS[0], "a" * 99_999, *QUESTIONS[1:]])
    assert (refused.returncode, refused.stdout.decode()) == (1, expected)
    assert b"line 3: the sequence would pass the context" in refused.stderr
    assert chatted(program, "--temp", "warm").returncode == 2


def test_the_program_names_each_cause_and_spoils_no_state(compiled, built, tmp_path):
    program, state = compiled(executable=True) / "chat", tmp_path / "state"
    lmcast.load(built("lfm2", "f32", chunk=50)).save_state(SYSTEM, state)
    saved = state.read_bytes()
    for arguments, line, message in [
        (("--state", state), "a", b"give that with --system"),
        (("--state", state, "--system", "b"), "a", b"saved from another bundle; delete"),
        (("-c", "999k"), "a", b"context is at most"),
        (("--stop", ""), "a", b"a stop string is empty"),
        (("-s", -1), "\u00a0", b"the message is blank"),
        (("-c", 64), "a" * 99_999, b"context of 64 tokens, with a text of 99999 bytes"),
    ]:
        refused = chatted(program, *arguments, lines=[line])
        assert refused.returncode and message in refused.stderr
    assert state.read_bytes() == saved
    assert b"cut off at the context" in chatted(program, "-c", 64, "--temp", 0, lines=["a"]).stderr
