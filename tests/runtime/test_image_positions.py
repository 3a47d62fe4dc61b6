"""Qwen's images of any shape: M-RoPE's positions, the deep-stack features and the tower's limit."""

import shutil

import numpy as np
import pytest

import lmcast
from lmcast import EncodedImage, SourceError, UsageError
from lmcast.ir.entry_points import MROPE_INPUTS, Entry
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling, log_softmax
from tests.checkpoints import editing_json, editing_tensors, reference_logits, relative_error
from tests.graphs import constants_of, planned
from tests.runtime.test_draft_head import random_head
from tests.serving import serving
from tests.vision import IMAGE, asking, data_url, processed, random_image, with_answer

WIDE, TALL = random_image(131, 67), random_image(40, 101)
TWO = "Before ", TALL, " between ", WIDE, " and after."
GREEDY = {"max_tokens": 8, "ignore_eos": True}
SCORED = Sampling(**GREEDY, logprobs=3)
CASES = ["qwen3-vl", "qwen3-vl-moe", "qwen3.5-vision", "qwen3.5-moe-vision", "gemma3-vision"]


@pytest.fixture
def exact(built):
    return lambda case="qwen3-vl": built(case, "f32", chunk=50)


@pytest.mark.parametrize("case", CASES)
def test_decoding_after_two_images_matches_transformers(family, exact, case):
    with lmcast.load(exact(case), lookup=False) as model:
        answer = model.generate(asking(*TWO), logprobs=20, logit_bias={IMAGE: -100}, **GREEDY)
    ids, inputs = with_answer(*processed(case, *TWO), answer.tokens[:-1])
    expected = reference_logits(family(case), ids, **inputs)[-len(answer.tokens) :]
    for row, logprob in zip(expected, answer.logprobs, strict=True):
        tokens, found = map(np.array, zip(*logprob.top, strict=True))
        assert np.abs(found - log_softmax(row)[tokens]).max() < 1e-4 * np.ptp(expected)


@pytest.mark.parametrize(
    "case", [CASES[0], *(pytest.param(case, marks=pytest.mark.slow) for case in CASES[1:])]
)
def test_chunks_batches_threads_drafts_and_preemption_change_no_bit(built, exact, case):
    prompts = [asking(*TWO), asking("Text."), asking(WIDE, "A" * 40), "ab" * 30, asking(TALL, WIDE)]
    options = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3}
    other = built(case, "f32", chunk=7, batch=3)
    with (
        lmcast.load(exact(case), threads=1, cache_tokens=0, lookup=False) as plain,
        lmcast.load(other, threads=3, lookup=True, context=224, kv_tokens=256) as model,
    ):
        assert np.array_equal(model.logits(prompts[0]), plain.logits(prompts[0]))
        alone = [plain.generate(prompt, **options) for prompt in prompts]
        assert model.generate_batch(prompts, **options) == alone


@pytest.mark.parametrize("case", CASES)
def test_a_prefix_hit_before_or_after_an_image_gives_the_bits_of_a_cold_run(exact, case):
    warm, cold = (Runner(exact(case), Loading(cache_tokens=n)) for n in (None, 0))
    turned, reused = WIDE.transpose(2), []  # it has as many tokens, in another grid
    for image, question in [(WIDE, "A"), (WIDE, "B"), (WIDE, "C"), (turned, "A"), (TALL, "A")]:
        prompt = asking("Look:" * 14, image, "?" * 70, question * 40)
        warm.finish([answer := warm.generation(prompt, SCORED)])
        cold.finish([expected := cold.generation(prompt, SCORED)])
        assert answer.result() == expected.result()
        (placed,) = answer.prompt.placed
        reused.append((answer.cached_tokens - placed.start) / placed.count)
    # Recurrent state is kept at a branch only once a second prompt has shown where that is.
    assert reused[2] > 1 and max(reused[3:]) <= 0


def test_a_draft_head_changes_no_answer_about_images(family, exact, tmp_path):
    source = shutil.copytree(family("qwen3.5-vision"), tmp_path / "source")
    with editing_tensors(source) as tensors:
        tensors |= random_head({n.replace("language_model.", ""): t for n, t in tensors.items()}, 1)
    prompts, options = [asking(*TWO), asking(WIDE)], GREEDY | {"logprobs": 3}
    bundle = lmcast.compile(source, tmp_path / "out", quant="f32", chunk=50)
    with lmcast.load(bundle, mtp=True) as model, lmcast.load(exact("qwen3.5-vision")) as plain:
        assert model.generate_batch(prompts, **options) == plain.generate_batch(prompts, **options)


def test_an_encoded_image_carries_its_deepstack_features_and_its_grid(exact):
    with lmcast.load(exact()) as model, lmcast.load(exact(), image_max_tokens=20) as coarse:
        for there in (model, coarse):
            encoded = there.encode_image(WIDE)
            assert encoded.embeddings.shape[1] == 3 * 72
            assert np.array_equal(
                model.logits(asking(encoded, "?")), there.logits(asking(WIDE, "?"))
            )
        with pytest.raises(UsageError, match=r"\[tokens, 216\]"):
            model.logits(asking(EncodedImage(encoded.embeddings[:, :72], encoded.size)))


def test_bare_embeddings_are_text_even_in_rows_that_held_an_image(exact):
    with lmcast.load(exact()) as model:
        expected = model.logits(prompt := "Only some text. " * 3)
        embeddings = model.hidden_states(prompt)[0]
        model.logits(asking(WIDE))
        assert np.array_equal(model.logits(embeddings), expected)


def test_without_its_tower_the_model_has_plain_rope_and_no_deepstack_features(family):
    with_tower, without = (planned(family("qwen3-vl"), images=n).manifest for n in (1, 0))
    assert with_tower.entry_points[Entry.STEP].inputs.keys() >= set(MROPE_INPUTS)
    assert without.entry_points[Entry.STEP].inputs.keys().isdisjoint(MROPE_INPUTS)
    assert (with_tower.given_width, with_tower.width, without.given_width) == (216, 72, 72)


def test_a_bundle_is_rebuilt_for_fewer_tokens_and_then_scales_as_the_processor_would(family, exact):
    size = {"shortest_edge": 256, "longest_edge": 12 * 64}
    ids, inputs = processed("qwen3-vl", *TWO, size=size)
    with lmcast.load(exact(), tower_tokens=12) as model:
        assert model.tokenize(asking(*TWO)) == ids
        expected = reference_logits(family("qwen3-vl"), ids, **inputs)
        assert relative_error(model.logits(asking(*TWO)), expected) < 1e-4


def test_a_limit_that_cannot_apply_is_refused(family, tmp_path):
    with pytest.raises(UsageError, match="--tower-tokens does not apply"):
        planned(family("gemma3-vision"), tower_tokens=12)
    config = shutil.copy(family("qwen3-vl") / "config.json", tmp_path)
    with editing_json(tmp_path / "config.json") as fields:
        fields["max_pixels"] = 1 << 30
    with pytest.raises(UsageError, match="more than the 65,536 patches"):
        planned(config, tower_tokens=20_000)


def test_the_published_layout_of_the_experts_gives_the_same_model(family, tmp_path):
    source = shutil.copytree(family("qwen3-vl-moe"), tmp_path / "source")
    with editing_tensors(source) as tensors:
        stacks = [name for name in tensors if ".experts." in name]
        tensors |= {name: np.ascontiguousarray(tensors[name].swapaxes(1, 2)) for name in stacks}
    found, expected = constants_of(source), constants_of(family("qwen3-vl-moe"))
    assert stacks and all(np.array_equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("case", "file", "path", "value", "cause"),
    [
        ("qwen3-vl", "config", "vision_config.deepstack_visual_indexes", [0, 3], "layers below 3"),
        ("qwen3-vl", "config", "vision_config.num_heads", 6, "multiple of 4"),
        ("qwen3-vl", "config", "vision_config.out_hidden_size", 64, "out_hidden_size is 64"),
        ("qwen3-vl", "config", "text_config.rope_parameters.mrope_interleaved", False, "interl"),
        ("qwen3-vl", "config", "text_config.rope_parameters.mrope_section", [5, 5], "section"),
        ("qwen3-vl", "preprocessor_config", "merge_size", 3, "merge_size is 3"),
        ("qwen3-vl", "preprocessor_config", "do_resize", False, "do_resize"),
        ("gemma3-vision", "config", "mm_tokens_per_image", 16, "divides the 14 patches"),
        ("gemma3-vision", "preprocessor_config", "do_pan_and_scan", True, "do_pan_and_scan"),
    ],
)
def test_what_is_not_implemented_is_refused(family, tmp_path, case, file, path, value, cause):
    source, (*outer, name) = shutil.copytree(family(case), tmp_path / "source"), path.split(".")
    with editing_json(source / f"{file}.json") as fields:
        for key in outer:
            fields = fields[key]
        fields[name] = value
    with pytest.raises(SourceError, match=cause):
        planned(source)


def test_a_video_is_refused(exact):
    with lmcast.load(exact()) as model:
        for kind in ("video", "video_url"):
            with pytest.raises(UsageError, match="videos are not supported"):
                model.generate([{"role": "user", "content": [{"type": kind, kind: "a.mp4"}]}])
        with pytest.raises(UsageError, match=f"id {IMAGE + 3} stands for"):
            model.generate([1, IMAGE + 3])


def test_gemmas_marker_stays_text_when_it_is_typed(exact):
    with lmcast.load(exact("gemma3-vision")) as model:
        ids = model.tokenize(asking("<|image_start|><image>", WIDE)[0]["content"])
        assert (ids.count(IMAGE + 1), ids.count(IMAGE)) == (1, 49)


def test_the_server_gives_the_librarys_answer(exact):
    parts = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image_url", "image_url": {"url": data_url(x)}}
        for x in TWO
    ]
    with lmcast.load(exact()) as model, serving(exact()) as server:
        expected = model.generate(asking(*TWO), max_tokens=8, logprobs=0)
        messages = [{"role": "user", "content": parts}]
        (choice,) = server.chat(messages, max_tokens=8, temperature=0, logprobs=True).choices
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(
        [token.logprob for token in expected.logprobs]
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3-vl", "qwen3-vl-moe", "gemma3-vision"])
@pytest.mark.parametrize(
    "options",
    [{"shards": 2}, {"shards": 3}, {"split": "layers"}, {"device": "onnx", "split": "layers"}]
    + [{"device": name} for name in ("onnx", "opencl", "npu", "toy")],
    ids=str,
)
def test_shards_and_devices_match_transformers(family, built, request, case, options):
    if options.get("device") == "opencl":
        request.getfixturevalue("opencl")
    ids, inputs = processed(case, *TWO)
    with lmcast.load(built(case, "f32", chunk=50, context=256, **options)) as model:
        error = relative_error(
            model.logits(asking(*TWO)), reference_logits(family(case), ids, **inputs)
        )
    assert error < (2e-2 if options.get("device") == "npu" else 1e-4)
