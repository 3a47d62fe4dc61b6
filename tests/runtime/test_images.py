"""Compiled vision families, from images to logits."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import lmcast
from lmcast import EncodedImage, UsageError
from lmcast.checks.origin import Sought
from lmcast.checks.verify import verify
from lmcast.reports.bench import bench
from lmcast.runtime.chat import Chat
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from tests.checkpoints import editing_json, reference_logits, relative_error
from tests.graphs import planned
from tests.vision import ALL_VISION, IMAGE, VISION, asking, data_url, processed, random_image

WIDE, TALL, SMALL = random_image(131, 67), random_image(40, 101), random_image(30, 21)
GREEDY = {"max_tokens": 8, "ignore_eos": True}
SHORT = Sampling(**GREEDY)


@pytest.fixture
def exact(built):
    return lambda case: built(case, "f32", chunk=50)


@pytest.fixture
def chunked(built):
    return lambda case: built(case, chunk=7, batch=3)


def count_tower_runs(runner, monkeypatch):
    runs, run = [], runner.images._run
    monkeypatch.setattr(runner.images, "_run", lambda *given: (runs.append(1), run(*given))[1])
    return runs


@pytest.mark.parametrize("case", ALL_VISION)
def test_f32_matches_transformers_from_images_to_logits(family, exact, case):
    with lmcast.load(exact(case), threads=2) as model:
        for content in [
            (WIDE, "What is this?"),
            ("Before ", TALL, " between ", SMALL, " and after."),
            ("Two", SMALL, random_image(64, 64), "together, and one ", random_image(1, 1)),
        ]:
            ids, inputs = processed(case, *content)
            assert model.tokenize(asking(*content)) == ids
            expected = reference_logits(family(case), ids, **inputs)
            assert relative_error(model.logits(asking(*content)), expected) < 1e-4
        ids = model.tokenize(asking("No image at all. " * 4))
        assert relative_error(model.logits(ids), reference_logits(family(case), ids)) < 1e-4


@pytest.mark.parametrize("case", ALL_VISION)
def test_verify_follows_an_answer_about_two_images(exact, tmp_path, case):
    for name, image in {"a.png": WIDE, "b.png": SMALL}.items():
        image.save(tmp_path / name)
    report = verify(
        Runner(exact(case)), None, Sought(), None, [tmp_path / "a.png", tmp_path / "b.png"]
    )
    assert report.passed and report.kl < 1e-7 and report.top1 == 1


@pytest.mark.parametrize("case", ["gemma4-both-ways", "mllama"])
def test_batching_and_chunking_requests_with_and_without_images_changes_no_result(
    built, chunked, case
):
    prompts = [
        asking("Text."),
        asking(WIDE, "A"),
        "raw " * 30,
        asking("B", SMALL, "C", TALL),
        asking(WIDE, "D"),
    ]
    with (
        lmcast.load(built(case, chunk=640), threads=1) as plain,
        lmcast.load(chunked(case), threads=3) as model,
    ):
        assert np.array_equal(model.logits(prompts[3]), plain.logits(prompts[3]))
        alone = [plain.generate(prompt, repeat_penalty=1.3, **GREEDY) for prompt in prompts]
        assert model.generate_batch(prompts, repeat_penalty=1.3, **GREEDY) == alone
        predicted = plain.logits(prompts[1])[-1].argmax()
        assert model.generate(prompts[1], max_tokens=1).tokens == [predicted]


@pytest.mark.parametrize(
    ("case", "hit"), [("lfm2-vl", 64), ("gemma4-both-ways", 64), ("mllama", 0)]
)
def test_the_same_prompt_with_another_image_has_no_hit_past_it(exact, case, hit):
    warm, cold = (Runner(exact(case), Loading(cache_tokens=n)) for n in (None, 0))
    scored, reused = Sampling(**GREEDY, logprobs=3), []
    for image in (SMALL, SMALL.rotate(180), SMALL):
        prompt = asking("Look:" * 14, image, "?" * 70)
        warm.finish([answer := warm.generation(prompt, scored)])
        cold.finish([expected := cold.generation(prompt, scored)])
        assert answer.result() == expected.result()
        reused.append(answer.cached_tokens)
    assert reused == [0, hit, (len(answer.prompt.tokens) - 1) // 32 * 32]


@pytest.mark.parametrize("case", ["gemma4-both-ways", "mllama"])
def test_a_chat_takes_images_in_later_turns_and_encodes_each_once(built, case, monkeypatch):
    runner = Runner(built(case, chunk=640))
    runs, chat, history = count_tower_runs(runner, monkeypatch), Chat(runner), []
    for text, images in [
        ("Hello", []),
        ("This?", [WIDE]),
        ("More", []),
        ("And", [TALL, WIDE.copy()]),
    ]:
        pieces = list(chat.ask(text, SHORT, [runner.prompts.open_image(x) for x in images]).pieces)
        history += asking(*images, text)
        runner.finish([cold := runner.generation(history, SHORT)])
        assert [piece.tokens[0] for piece in pieces] == cold.result().tokens
        history.append({"role": "assistant", "content": cold.result().text})
    assert len(runs) == 2


@pytest.mark.parametrize("case", ["lfm2-vl", "gemma4-both-ways", "mllama"])
def test_another_salt_reuses_neither_state_nor_the_towers_results(exact, case, monkeypatch):
    runner, seen = Runner(exact(case)), []
    runs = count_tower_runs(runner, monkeypatch)
    for salt in (b"a", b"a", b"b", b"b"):
        runs.clear()
        prompt = runner.encode(asking("Look:" * 14, SMALL, "?" * 70), salt=salt)
        runner.finish([answer := runner.generation(prompt, SHORT)])
        seen.append((bool(runs), answer.cached_tokens > 0))
    assert seen == [(True, False), (False, True)] * 2


def test_the_latest_four_images_stay_cached_however_large_they_are(exact, monkeypatch):
    monkeypatch.setattr("lmcast.runtime.images.CACHE_BYTES", 1)
    with lmcast.load(exact("qwen3-vl")) as model:
        runs, counts = count_tower_runs(model._runner, monkeypatch), []
        for side in (20, 21, 22, 23, 20, 24, 21):
            model.encode_image(random_image(side, side))
            counts.append(len(runs))
    assert counts == [1, 2, 3, 4, 4, 5, 6]


def test_an_image_is_known_by_the_sha256_of_its_form_and_its_pixels(exact):
    opened = Runner(exact("idefics3")).prompts.open_image(SMALL)
    form = repr(("pixels", SMALL.size, opened.layout)).encode()
    assert opened.digest == hashlib.sha256(form + b"\0" + SMALL.tobytes()).digest()


@pytest.mark.parametrize("case", ["idefics3", "mllama"])
def test_a_tower_can_run_elsewhere(exact, case, monkeypatch):
    with lmcast.load(exact(case)) as there, lmcast.load(exact(case)) as here:
        encoded, runs = there.encode_image(WIDE), count_tower_runs(here._runner, monkeypatch)
        sent = EncodedImage(encoded.embeddings.astype(np.float64), (131, 67))
        assert np.array_equal(here.logits(asking(sent, "?")), there.logits(asking(WIDE, "?")))
        assert not runs
        with pytest.raises(UsageError, match="embeddings, not 3"):
            here.logits(asking(EncodedImage(encoded.embeddings[:3], (131, 67)), "?"))


def test_the_input_embeddings_can_be_given_back_as_a_prompt(exact):
    with lmcast.load(exact("idefics3")) as model:
        states = model.hidden_states(prompt := asking(SMALL, "?"))
        assert states.shape == (3, len(model.tokenize(prompt)), 72)
        assert np.array_equal(model.logits(states[0]), model.logits(prompt))
        assert model.generate(states[0], **GREEDY).tokens == model.generate(prompt, **GREEDY).tokens
        for wrong, cause in [(states[0][:, 1:], r"\[tokens, 72\]"), (states[0] * np.nan, "NaN")]:
            with pytest.raises(UsageError, match=cause):
                model.logits(wrong)
    with lmcast.load(exact("gemma4-causal")) as model, pytest.raises(UsageError, match="bare"):
        model.logits(states[0])


def test_a_typed_placeholder_stays_text(exact):
    with lmcast.load(exact("idefics3")) as model:
        typed = model.tokenize("<image>")
        assert (len(typed), IMAGE in typed) == (7, False)
        plain = model.tokenize(asking("a", SMALL, "b"))
        assert model.tokenize(asking("<image>a", SMALL, "b<image>")) == [
            *plain[:3],
            *typed,
            *plain[3:-2],
            *typed,
            *plain[-2:],
        ]
        assert IMAGE not in model.tokenize([{"role": "user", "content": "<image>"}])


def test_each_form_of_an_image_part_is_the_same_image(exact, tmp_path):
    SMALL.save(path := tmp_path / "a b.png")
    parts = [
        *({"type": "image", "image": x} for x in (SMALL, path, str(path), path.read_bytes())),
        {"type": "image_url", "image_url": {"url": data_url(SMALL)}},
    ]
    with lmcast.load(exact("idefics3")) as model:
        first, *others = (model.logits([part, {"type": "text", "text": "?"}]) for part in parts)
        assert all(np.array_equal(first, other) for other in others)


def test_less_detail_takes_fewer_tokens(exact):
    counts = []
    for limit in (None, 27, 1):
        with lmcast.load(exact("idefics3"), image_max_tokens=limit) as model:
            counts.append(model.tokenize(asking(WIDE, "?")).count(IMAGE))
            assert len(model.encode_image(WIDE).embeddings) == counts[-1]
    assert counts == [28, 12, 4]


def test_images_that_cannot_be_taken_are_refused_by_cause(exact, model):
    with pytest.raises(UsageError, match="no image tower"):
        model.generate(asking(SMALL, "?"))
    with (
        lmcast.load(exact("mllama")) as crossing,
        pytest.raises(UsageError, match="larger --images"),
    ):
        crossing.generate(asking(*[SMALL] * 5))
    with (
        lmcast.load(exact("gemma4-causal")) as inline,
        pytest.raises(UsageError, match="max-tokens"),
    ):
        inline.generate(asking(*[SMALL] * 10))


def test_the_commands_take_images(cli, exact, tmp_path):
    WIDE.save(path := tmp_path / "wide one.png")
    bundle, greedy = exact("idefics3"), ("-n", 6, "--temp", 0, "--ignore-eos")
    once = cli("run", bundle, "--image", path, "-p", "What?", "-v", "--profile", *greedy)
    assert once.returncode == 0, once.stderr
    for part in ("131 × 67 as 3 × 2 tiles of 24 × 24", "image: 28 tokens in", "tower: "):
        assert part in once.stderr
    chat = cli("run", bundle, *greedy, input=f"/image absent.png\n/image '{path}'\nWhat?\n")
    assert chat.stdout == once.stdout and "cannot read absent.png" in chat.stderr
    assert "28 tokens" in cli("bench", bundle, "-p", 0, "-n", 0, "--image", path).stdout
    planned = cli("plan", bundle, "--image", path, "--html", tmp_path / "plan.html").stdout
    assert "tower_36" in planned and "3 × 2 tiles" in planned


def test_bos_follows_the_images_that_open_a_raw_prompt_for_cross_attention(exact):
    with lmcast.load(exact("mllama")) as model:
        ids = model.tokenize(asking(SMALL, TALL, "a")[0]["content"])
        assert ids == [IMAGE, IMAGE, *model.tokenize("<s>a")]


@pytest.mark.parametrize("case", VISION)
def test_token_ids_with_a_placeholder_are_refused(exact, case):
    with lmcast.load(exact(case)) as model:
        ids = model.tokenize(asking(SMALL, "?"))
        for call in (model.generate, model.stream, model.logits, model.hidden_states):
            for prompt in (ids, np.array(ids)):
                with pytest.raises(UsageError, match=f"id {IMAGE} stands for .* send images"):
                    call(prompt)


def test_the_placeholders_of_towers_that_were_left_out_are_no_tokens_either(family, tmp_path):
    source = shutil.copytree(family("gemma4-causal"), tmp_path / "source")
    with editing_json(source / "config.json") as config:
        config["audio_token_id"] = IMAGE + 3
    with lmcast.load(lmcast.compile(source, tmp_path / "out", quant="f32", images=0)) as model:
        for id in (IMAGE, IMAGE + 3):
            with pytest.raises(UsageError, match=f"id {id} stands for .* only text"):
                model.generate([1, id, 2])
            text = model._runner.tokenizer.token(id)
            assert len(model.tokenize(text)) == len(model.tokenize("x" * len(text)))


def test_an_image_that_a_template_would_leave_out_is_refused(exact):
    with lmcast.load(exact("idefics3")) as model:
        for fields, cause in [
            ({"content": "?", "images": [SMALL]}, "images is not read"),
            ({"content": {"type": "image", "image": SMALL}}, "not one part"),
        ]:
            with pytest.raises(UsageError, match=cause):
                model.generate([{"role": "user", **fields}])


def test_a_benchmarks_random_tokens_may_be_placeholders(exact):
    assert bench(Runner(exact("idefics3")), 500, 0, 0, 3).prefill.tokens == 500


def test_an_image_token_past_the_embedding_table_is_refused(family, tmp_path):
    config = json.loads((family("mllama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"image_token_index": 309}))
    with pytest.raises(lmcast.SourceError, match="not in the embedding table"):
        planned(tmp_path)
