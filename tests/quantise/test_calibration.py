"""`--calibrate` and `--size`, mostly through the interpreter."""

import codecs

import numpy as np
import pytest

import lmcast
from lmcast import SourceError, UsageError
from lmcast.bundle.read import open_bundle
from lmcast.compiler.lowering import Tuning, lower
from lmcast.compiler.options import Options
from lmcast.families.opening import open_source
from lmcast.formats import Grouped
from lmcast.ir.experts import Combine, Route
from lmcast.ir.interpreter import evaluate
from lmcast.progress import Workers
from lmcast.quantise import calibration as tuning
from lmcast.quantise.calibration import layers as calibration
from lmcast.quantise.calibration import open_tuner, sensitivity
from lmcast.quantise.calibration.gradients import backpropagate
from lmcast.quantise.calibration.rounding import Feedback, round_with_feedback
from lmcast.quantise.calibration.stages import stages_of
from lmcast.quantise.calibration.text import FileText
from lmcast.quantise.weight_formats import size_candidates
from tests.checkpoints import divergence, editing_tensors, reference_logits, relative_error
from tests.families import CASES
from tests.graphs import interpreted_logits, lowered

pytestmark = pytest.mark.filterwarnings("ignore:.*has only")

EXACT = {"activations": "float", "kv": "f32", "batch": 1, "images": 0}


def skewed(count, seed):
    """Return token ids of which a few are common, as in text."""
    return (np.random.default_rng(seed).zipf(1.5, count) % 256).tolist()


def tuner_on(source, windows=8, length=64):
    text = FileText([skewed(length, seed) for seed in range(windows)])
    return open_tuner(open_source(source), text, Workers(2))


def logits_with(source, ids, tuned, **options):
    graph = lower(open_source(source), Options(**EXACT, **options), tuned).graphs["step"]
    return interpreted_logits(graph, ids)


@pytest.mark.parametrize("case", CASES)
def test_the_stages_compute_the_model_and_its_gradient(family, case):
    ids, stages = skewed(60, 0), stages_of(open_source(family(case)), 60)
    tensors, start = (
        [t for stage in stages for t in stage.tensors],
        stages[0].graph.marks["embedding"],
    )
    known = {x: np.array(ids if x.op.name == "tokens" else range(60)) for x in stages[0].inputs}
    known |= {c: v for stage in stages for c, v in stage.read_constants().items()}
    values = evaluate(tensors, known)
    logits = values[tensors[-1]]
    assert relative_error(logits, reference_logits(family(case), ids)) < 1e-4

    random = np.random.default_rng(0)
    weights = random.standard_normal(logits.shape, np.float32)
    gradient = backpropagate(tensors, values, {tensors[-1]: weights})[start]
    step = np.sign(gradient) * random.random(gradient.shape, np.float32) * values[start].std() / 3e3
    rest = [tensor for tensor in tensors if tensor is not start]
    routing = (t for t in tensors if isinstance(t.op, Route))
    shares = (Combine.operands(t).weights for t in tensors if isinstance(t.op, Combine))
    known |= {tensor: values[tensor] for tensor in (*routing, *shares)}  # they count as constant
    up, down = (
        evaluate(rest, known | {start: values[start] + s})[tensors[-1]] for s in (step, -step)
    )
    assert ((up - down) * weights).sum() / 2 == pytest.approx((gradient * step).sum(), rel=0.03)


@pytest.mark.parametrize("name", ["int4", "nl4g32k", "int3g128", "int4g32km", "int5g16z"])
def test_feedback_lowers_the_error_on_other_inputs_even_if_a_channel_never_fired(name):
    format, random = Grouped.named(name), np.random.default_rng(0)
    mixing = random.standard_normal((150, 150)) * 0.9 ** np.arange(150)[:, None]
    seen, unseen = (random.standard_normal((2, 2000, 150)) @ mixing).astype(np.float32)
    seen[:, 7] = unseen[:, 7] = 0
    values = random.standard_normal((40, 150), np.float32)
    values[3] = 0
    rounded = round_with_feedback(values, format, Feedback.of(seen)).decode()
    plain, tuned = (
        np.square(unseen @ (x - values).T).sum() for x in (format.round(values), rounded)
    )
    assert tuned < 0.4 * plain


@pytest.mark.parametrize("case", ["qwen2", "phi3", "gemma3", "gemma4-small", "lfm2", "mllama"])
def test_calibration_lowers_the_divergence_on_other_text(family, case):
    source, ids = family(case), skewed(60, 99)
    exact = logits_with(source, ids, Tuning(), quant="f32")
    # The tables stay exact: a row that is looked up has no inputs to suit.
    mix = {"quant": "int5", "formats": {"*embed_tokens*": "f32"}}
    formats = lower(open_source(source), Options(**EXACT, **mix)).formats
    with tuner_on(source) as tuner, tuner.calibrated(formats) as (constants, *_):
        assert any("norm" in name for name in constants)
        tuned = logits_with(source, ids, Tuning({}, constants), **mix)
    plain = logits_with(source, ids, Tuning(), **mix)
    assert divergence(tuned, exact) < 0.85 * divergence(plain, exact)


def test_the_costs_predict_the_divergence_that_each_kind_of_matrix_adds(tiny):
    with tuner_on(tiny, length=200) as tuner:
        costs = tuner.costs([Grouped(5, 32)], calibrated=False)
    windows = [skewed(200, seed) for seed in range(3)]
    exact = np.concatenate([logits_with(tiny, ids, Tuning(), quant="f32") for ids in windows])
    for kind in ("embed_tokens", "q_proj", "v_proj", "down_proj", "lm_head"):
        mix = {"quant": "f32", "formats": {f"*{kind}*": "int5"}}
        found = np.concatenate([logits_with(tiny, ids, Tuning(), **mix) for ids in windows])
        predicted = sum(cost["int5g32"] for name, cost in costs.items() if kind in name)
        assert 0.5 < predicted / divergence(found, exact) < 2


@pytest.mark.parametrize(("module", "work"), [(calibration, "_round"), (sensitivity, "_measure")])
def test_an_interrupted_run_resumes_at_its_layer(checkpoint, monkeypatch, tmp_path, module, work):
    formats, done = lower(open_source(checkpoint), Options(quant="int4")).formats, []

    def run(cache):
        monkeypatch.setattr(tuning, "private_cache_folder", lambda _: tmp_path / cache)
        with tuner_on(checkpoint) as tuner:
            if module is sensitivity:
                return tuner.costs(size_candidates(32), calibrated=True)
            with tuner.calibrated(formats) as (constants, *_):
                return {name: stored.read().tobytes() for name, stored in constants.items()}

    def interrupted(run, stage, *others, real=getattr(module, work)):  # noqa: B008
        done.append(stage.index)
        if len(done) == 3:
            raise KeyboardInterrupt
        return real(run, stage, *others)

    expected = run("first")
    monkeypatch.setattr(module, work, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run("second")
    assert run("second") == expected
    assert sorted(done) == sorted([0, 1, 2, 3, done[2]])


def test_the_error_for_a_nan_names_its_tensor(checkpoint):
    with editing_tensors(checkpoint) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    with (
        pytest.raises(SourceError, match=r"1\.mlp\.up_proj\.weight holds NaN"),
        tuner_on(checkpoint) as tuner,
    ):
        tuner.costs(size_candidates(32), calibrated=False)


@pytest.mark.slow
def test_a_bundle_fits_its_size_and_its_recipe_reproduces_it(tiny, tmp_path, cli):
    size, first = 141_000, tmp_path / "first"
    result = cli("compile", tiny, "--calibrate", "--size", size, "-o", first, "--batch", 1)
    assert result.returncode == 0, result.stderr
    assert "Calibrating" in result.stderr
    assert 0.98 * size < (first / "weights.bin").stat().st_size <= size
    assert len(open_bundle(first).manifest.matrix_formats) > 1

    weights, recipe = (first / "weights.bin").read_bytes(), first / "recipe.toml"
    recipe.write_text(edited := "# Mine.\n" + recipe.read_text())
    lmcast.load(first).close()
    with pytest.raises(UsageError, match=r"recipe\.toml, which is edited"):
        lmcast.compile(tiny, first)
    lmcast.compile(tiny, first, recipe=recipe, batch=1)
    assert ((first / "weights.bin").read_bytes(), recipe.read_text()) == (weights, edited)


def test_a_size_that_cannot_be_met_is_refused_with_the_least_that_can(tiny):
    with pytest.raises(UsageError, match=r"cannot fit --size 1,000: .* ([\d,]+) bytes") as error:
        lowered(tiny, size="1kB")
    least = int(str(error.value).split("take ")[1].split()[0].replace(",", ""))
    assert lmcast.api.manifest_of(tiny, {"size": least}).buffers["weights"] == least


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_saved_on_windows_reads_like_a_clean_one(tiny, tmp_path, encoding):
    text, source = "Première ligne.\nSecond line.\n" * 9000, open_source(tiny)
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    clean, saved = (FileText.read(tmp_path / name, source) for name in ("clean", "saved"))
    assert clean == saved
    assert [len(ids) for ids in clean.ids] == [512] * 24


def test_a_text_that_is_too_short_and_float_weights_are_refused(tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("Hello")
    with pytest.raises(UsageError, match="has 5 tokens"):
        lmcast.compile(tiny, tmp_path / "out", calibrate=text)
    with pytest.raises(UsageError, match="here none are"):
        lmcast.compile(tiny, tmp_path / "out", calibrate=True, quant="f16")


def test_a_residual_gradient_gives_the_same_loss_from_the_errors_after_feedback():
    inputs, gradients, errors = np.random.default_rng(0).random((3, 200, 150), np.float32)
    feedback = Feedback.of(inputs)
    left = (errors[:, feedback.order] @ feedback.lower.T)[:, np.argsort(feedback.order)]
    found = np.vecdot(feedback.residual(gradients), left)
    assert np.allclose(found, np.vecdot(gradients, errors), rtol=1e-3)
