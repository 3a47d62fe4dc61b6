"""`lmcast eval`: its scores against a direct computation, its errors, and its page."""

import json
import math
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Inner
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

import lmcast
from lmcast import UsageError
from lmcast.cli import application
from lmcast.reports.evaluation.statistics import Disagreements, Mean
from lmcast.reports.evaluation.tasks import begins_with
from lmcast.text.tokenizer import Tokenizer
from tests.adapters import write_adapter
from tests.checkpoints import divergence, editing_json, reference_logits
from tests.native import unoptimised

APP = application(["eval"])
WORDS = ["the", "cat", "naïve", "日本語", "🙂", "12345", " ", "\n\n", "a", "of", "dog."]


def prose(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


@pytest.fixture
def evaluated(capsys, tmp_path):
    """A function that evaluates models on a text or on rows, and returns the JSON or the table."""

    def run(content, *arguments, table=False):
        is_text = isinstance(content, str)
        path = tmp_path / ("text.txt" if is_text else "task.jsonl")
        lines = () if is_text else (x if isinstance(x, str) else json.dumps(x) for x in content)
        path.write_text(content if is_text else "\n".join(lines), "utf-8-sig", newline="\r\n")
        flags = ["-f", path, "-t", 1, *["--json"] * (not table)]
        APP(["eval", *map(str, [*arguments, *flags])], standalone_mode=False)
        printed = capsys.readouterr().out
        return printed if table else json.loads(printed)["models"]

    return run


def test_the_scores_of_a_text_are_those_of_its_windows(tiny, compiled, evaluated):
    exact, rounded = evaluated(text := prose(120), compiled("f32"), compiled(), "-c", 200)
    with lmcast.load(compiled()) as model:
        ids = model.tokenize(text)
        windows = [ids[start : start + 200] for start in range(0, len(ids), 200)]
        found = np.concatenate([model.logits(window)[:-1] for window in windows])
    expected = np.concatenate([reference_logits(tiny, window)[:-1] for window in windows])
    targets = torch.tensor([id for window in windows for id in window[1:]])
    for scores, logits in ((exact, expected), (rounded, found)):
        loss = torch.nn.functional.cross_entropy(torch.tensor(logits), targets)
        assert scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
        assert scores["tokens"] == len(targets) and scores["decode"] > 0
    assert "kl" not in exact and exact["size"] > 4 * rounded["size"]
    assert rounded["kl"] == pytest.approx(divergence(found, expected), rel=1e-3)
    assert rounded["top1"] == pytest.approx(np.mean(found.argmax(1) == expected.argmax(1)))
    assert rounded["perplexity_difference"]["standard_error"] < rounded["perplexity_error"] / 2


def test_the_table_and_the_page_say_what_is_within_the_noise(compiled, evaluated, tmp_path):
    copy = shutil.copytree(compiled(), tmp_path / "<b>copy")
    table = evaluated(prose(120), compiled(), copy, "--html", tmp_path / "a.html", table=True)
    headings, _, second, *_ = table.splitlines()
    assert headings.split()[:5] == ["Model", "Size", "Prefill", "Decode", "Perplexity"]
    assert "+0.000 ± 0.000 (noise)" in second and "100.0%" in second
    page = (tmp_path / "a.html").read_text()
    assert page.count("<circle") == 2 and "only within the noise" in page and "<b>" not in page
    with pytest.raises(UsageError, match="the source itself"):
        evaluated("Text", copy, "--html", tmp_path / "text.txt", "--force")


@pytest.mark.parametrize("case", ["llama", "qwen3.5"])
def test_each_row_is_judged_by_its_likeliest_choice(compiled, built, evaluated, case):
    bundle = compiled("f32") if case == "llama" else built(case, "f32", chunk=50)
    rows, right = [], []
    with lmcast.load(bundle) as model:
        for seed in range(24):
            prompt = prose(2 * seed + 1, seed).strip() + " ."
            choices = ["A", "B", "C"] if seed % 3 else ["cat", "dog", "éé", "of"]
            sums, shared = [], len(model.tokenize(prompt))
            for choice in choices:
                ids = model.tokenize(f"{prompt} {choice}")
                logprobs = torch.tensor(model.logits(ids)).log_softmax(1)
                sums.append(sum(logprobs[at - 1, ids[at]] for at in range(shared, len(ids))))
            right.append(seed % 4 > 0)
            answer = int(np.argmax(sums) if right[-1] else np.argmin(sums))
            given = choices[answer] if seed % 2 else answer
            rows.append(
                {"prompt": prompt + " " * (seed % 5 == 0), "choices": choices, "answer": given}
            )
    (scores,) = evaluated([*rows[:5], "", *rows[5:]], bundle)
    assert (scores["rows"], scores["accuracy"]) == (24, 0.75)
    assert scores["accuracy_error"] == pytest.approx(np.std(right, ddof=1) / 24**0.5)


def test_an_expected_answer_must_begin_what_the_model_writes(reciter, evaluated):
    with lmcast.load(reciter) as model:
        said = model.generate([{"role": "user", "content": "Hi"}], max_tokens=200).text.split()[0]
    rows = [{"prompt": "Hi", "answer": answer} for answer in (said, ["no", said], said[:-1], 7)]
    (scores,) = evaluated(rows, reciter, "--chat", "--reasoning-budget", 100)
    assert scores["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("text", "answer", "is_right"),
    [
        *[(" Paris. It is", "Paris", True), (" Parisian", "Paris", False), ("42.", "42", True)],
        *[("42.5", "42", False), ("421", "42", False), ("東京です", "東京", True)],
        *[("Мирный", "Мир", False), ("It is Paris", "Paris", False), ("", "a", False)],
    ],
)
def test_an_answer_ends_where_a_word_or_a_number_does(text, answer, is_right):
    assert begins_with(text, answer) == is_right


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_unmerged_adapter_scores_as_its_merged_model(tiny, compiled, evaluated, tmp_path):
    adapter = write_adapter(tiny, tmp_path / "tuned", target_modules=["v_proj"], lora_alpha=30)
    unmerged = lmcast.compile(compiled("f32"), tmp_path / "unmerged", lora={"a": adapter})
    models = adapter, unmerged, compiled("f32")
    _, same, base = evaluated(prose(30), *models, "--adapter", "a", "--quant", "f32")
    assert same["adapter"] == "a" and same["kl"] < 1e-8 and base["kl"] > 0.01
    with pytest.raises(UsageError, match="no adapter 'b'"):
        evaluated("Some text", unmerged, "--adapter", "b")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, 'the row has no "answer"'),
        ({"answer": 0, "choices": ["a"]}, 'the row has no "prompt"'),
        ({"prompt": "a", "choices": ["b", "c"], "answer": 2}, "the answer 2 is not among"),
        ({"prompt": "a", "choices": ["b", "c"], "answer": -1}, "the answer -1 is not among"),
        ({"prompt": "a", "choices": ["b", "c"], "answer": True}, "the answer true is not among"),
        ({"prompt": "a", "choices": ["b", "c"], "answer": "d"}, 'the answer "d" is not among'),
        ({"prompt": "a", "choices": [1, 2, 3], "answer": 2}, "the answer 2 may be a choice or an"),
        ({"prompt": "a", "choices": ["b", ""], "answer": 0}, '"choices" must have text'),
        ({"prompt": "a", "choices": "bc", "answer": 0}, '"choices" must be a list'),
        ({"prompt": 3, "answer": "b"}, '"prompt" must be a text'),
        ({"prompt": "a" * 640, "choices": ["bb"], "answer": 0}, "the prompt is too long"),
        ('{"prompt": "\\ud800", "answer": "b"}', "the prompt is not valid Unicode"),
        ('{"prompt": "a", "answer"', "the row is not valid JSON"),
        ("[1]", "the row must be an object"),
    ],
)
def test_a_bad_row_is_named_by_its_line(compiled, evaluated, row, cause):
    with pytest.raises(UsageError, match=f"in line 3 of .*task.jsonl, {cause}"):
        evaluated([{"prompt": "a", "answer": "b"}, "", row], compiled())


def test_too_little_to_score_is_refused(compiled, evaluated):
    for content, cause in (("a", "too short"), ("", "too short"), ([], "is empty")):
        with pytest.raises(UsageError, match=cause):
            evaluated(content, compiled())


@pytest.mark.parametrize("change", ["vocabulary", "normalizer"])
def test_models_with_different_tokenizers_are_refused(
    compiled, checkpoint, evaluated, tmp_path, change
):
    with editing_json(checkpoint / "tokenizer.json") as definition:
        if change == "vocabulary":
            (vocabulary := definition["model"]["vocab"]).update(
                a=vocabulary["b"], b=vocabulary["a"]
            )
        else:
            definition["normalizer"] = {"type": "Lowercase"}
    with unoptimised():
        other = lmcast.compile(checkpoint, tmp_path / "other", quant="int8")
    with pytest.raises(UsageError, match="have different tokenizers"):
        evaluated("some text " * 60 + "Upper", compiled(), other)


def test_a_text_may_come_through_a_pipe(cli, compiled):
    done = cli("eval", compiled(), "-f", "/dev/stdin", "--json", input="Some text.")
    assert json.loads(done.stdout)["models"][0]["tokens"] == 9 and "Scoring" in done.stderr


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("size", [700, 3001])
def test_a_text_in_blocks_gives_the_tokens_of_the_whole(kind, size):
    inner, text = Inner(models.BPE()), prose(3000) + "a" * 2500 + prose(500)
    if kind == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        inner.post_processor = processors.ByteLevel(trim_offsets=True)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    inner.train_from_iterator(prose(400).split("a of"), trainers.BpeTrainer(vocab_size=60))
    tokenizer = Tokenizer(inner.to_str(), {}, None)
    blocks = (text[start : start + size] for start in range(0, len(text), size))
    found = [id for ids in tokenizer.encode_stream(blocks) for id in ids]
    assert found == tokenizer.encode(text, add_special=False)


@given(st.lists(st.floats(-9, 9), min_size=8, max_size=60), st.sampled_from([1, 4]))
def test_a_standard_error_is_that_of_the_blocks_means(values, size):
    mean, values = Mean(size), values[: len(values) // size * size]
    for value in values:
        mean.add(value)
    blocks = np.reshape(values, (-1, size)).mean(1)
    expected = blocks.std(ddof=1) / len(blocks) ** 0.5
    assert mean.standard_error == pytest.approx(expected, abs=1e-6)


def test_chance_passes_for_a_difference_about_once_in_twenty_times():
    rng, calls = np.random.default_rng(0), np.zeros(4)
    for _ in range(1000):
        tests = Mean(4), Mean(4), Disagreements(), Disagreements()
        for value, first, second in zip(rng.normal(size=40), *rng.random((2, 40)), strict=True):
            tests[0].add(value)
            tests[1].add(value + 1)
            tests[2].add(bool(first < 0.5), bool(second < 0.5))
            tests[3].add(bool(first < 0.9), bool(second < 0.3))
        noise = [t.is_within_noise for t in tests[:2]] + [
            t.difference.within_noise for t in tests[2:]
        ]
        calls += np.logical_not(noise)
    assert 30 < calls[0] < 70 and 10 < calls[2] < 60 and min(calls[1], calls[3]) > 980
