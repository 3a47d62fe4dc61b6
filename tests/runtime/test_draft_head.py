"""Multi-token prediction: a model's own head drafts, and changes no answer."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import lmcast
from lmcast import UsageError
from lmcast.ir.entry_points import Entry, OutputName
from lmcast.reports.profile.totals import Totals
from lmcast.runtime.runner import Loading, Runner
from lmcast.runtime.sampling import Sampling
from tests.checkpoints import editing_json, editing_tensors, random_ids, relative_error
from tests.families import write_family
from tests.graphs import planned
from tests.native import unoptimised

WIDTH, IDS = 72, random_ids(150)
NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
PROMPTS = [random_ids(length, seed=length) for length in (1, 140, 31, 64, 2)]


def random_head(tensors, layer):
    """Return the tensors of a head whose layer has the shapes of one of the model's."""
    random, prefix = np.random.default_rng(1), f"model.layers.{layer}."
    head = {
        f"mtp.layers.0.{name.removeprefix(prefix)}": random.permuted(values)
        for name, values in tensors.items()
        if name.startswith(prefix)
    }
    head["mtp.fc.weight"] = random.normal(0, 0.1, (WIDTH, 2 * WIDTH))
    head |= {f"mtp.{name}.weight": random.normal(0.5, 0.3, WIDTH) for name in NORMS}
    return {name: values.astype(np.float32) for name, values in head.items()}


@pytest.fixture(scope="module")
def source(family, tmp_path_factory):
    """A Qwen3.5 with a random head."""
    folder = shutil.copytree(family("qwen3.5"), tmp_path_factory.mktemp("head") / "source")
    with editing_tensors(folder) as tensors:
        tensors |= random_head(tensors, 1)
    return folder


@pytest.fixture(scope="module")
def headed(source):
    return lmcast.compile(source, source.with_name("bundle"), quant="f32")


def answer(runner, prompt, count=40):
    sampling = Sampling(max_tokens=count, temperature=0, ignore_eos=True)
    runner.finish([generation := runner.generation(prompt, sampling)])
    return generation


def reference_head(source, ids, drafts):
    """Return the head's logits for each of its first draft tokens, from transformers' layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).model
    lm_head = transformers.AutoModelForCausalLM.from_pretrained(source).lm_head
    with editing_tensors(source) as tensors:
        own = {n[4:]: torch.tensor(t) for n, t in tensors.items() if n.startswith("mtp.")}

    def norm(name, x):
        return torch.rms_norm(x, [WIDTH], 1 + own[f"{name}.weight"], model.config.rms_norm_eps)

    hidden, found = model(torch.tensor([ids[:-1]])).last_hidden_state, []
    layer = model.layers[1]
    layer.load_state_dict({n[9:]: t for n, t in own.items() if n.startswith("layers.0.")})
    for tokens in (ids[1:] + drafts[:count] for count in range(len(drafts))):
        embedded = model.embed_tokens(torch.tensor([tokens]))
        x = torch.cat([norm(NORMS[0], embedded), norm(NORMS[1], hidden)], 2) @ own["fc.weight"].T
        angles = model.rotary_emb(x, torch.arange(len(tokens)).expand(3, 1, -1))
        result = norm("norm", layer(x, position_embeddings=angles))[:, -1:]
        hidden = torch.cat([hidden, result], 1)
        found.append(lm_head(result)[0, 0])
    return torch.stack(found).detach().numpy()


def test_the_head_computes_what_the_layers_of_transformers_do(source, headed, monkeypatch):
    runner, found = Runner(headed, Loading(mtp=True)), []
    run = runner.local.run

    def recording(entry, rows, wanted, outputs):
        run(entry, rows, wanted, outputs)
        if entry is Entry.DRAFT and wanted:
            found.append(runner.local.output(OutputName.DRAFT_LOGITS)[0].copy())

    monkeypatch.setattr(runner.local, "run", recording)
    first = answer(runner, IDS, 2).sequence.tokens[: len(IDS) + 1]
    drafts = [int(logits.argmax()) for logits in found]
    assert len(drafts) > 1
    assert relative_error(np.stack(found), reference_head(source, first, drafts)) < 1e-4


def test_a_random_head_changes_no_answer_and_no_logit(headed):
    options = {"max_tokens": 50, "temperature": 0.8, "seed": 3, "ignore_eos": True, "logprobs": 1}
    with lmcast.load(headed, lookup=False) as plain, lmcast.load(headed, mtp=True) as drafting:
        assert drafting.generate_batch(PROMPTS, **options) == plain.generate_batch(
            PROMPTS, **options
        )
        assert np.array_equal(drafting.logits(IDS), plain.logits(IDS))
    runner = Runner(headed, Loading(mtp=True))
    assert np.array_equal(runner.layers(IDS), Runner(headed).layers(IDS))
    assert 20 < answer(runner, IDS, 200).drafted < 100  # it learns that they do not pay


def test_a_head_that_is_right_gives_several_tokens_a_step(source, tmp_path):
    """The model's layers add next to nothing, so the head predicts from the embedding alone."""
    folder = shutil.copytree(source, tmp_path / "source")
    with editing_tensors(folder) as tensors:
        for name in (n for n in tensors if n.split(".")[-2] in ("o_proj", "out_proj", "down_proj")):
            tensors[name] *= 1e-4
        tensors["mtp.fc.weight"] = np.eye(WIDTH, 2 * WIDTH, dtype=np.float32)
        tensors["mtp.pre_fc_norm_embedding.weight"][:] = 0
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].copy()
    bundle = lmcast.compile(folder, tmp_path / "bundle", quant="f32")
    drafted = answer(Runner(bundle, Loading(mtp=True)), IDS, 100)
    assert drafted.sequence.tokens == answer(Runner(bundle), IDS, 100).sequence.tokens
    assert 100 / (100 - drafted.accepted) > 3


def test_the_profile_lists_the_heads_kernels(headed):
    answer(runner := Runner(headed, Loading(mtp=True, profile=True)), IDS)
    phases = Totals(runner.profile, runner.manifest).phases
    assert sum(total.seconds for total in phases["draft"].values()) > 0


def test_the_head_shares_the_models_matrices_and_counts_as_no_parameters(family, source):
    plain, with_head = (planned(folder, quant="f32") for folder in (family("qwen3.5"), source))
    assert with_head.manifest.parameters == plain.manifest.parameters
    tensors = with_head.manifest.tensors.values()
    stored = sum(t.size + -t.size % 64 for t in tensors if t.buffer == "weights")
    assert stored == with_head.memory["weights"] > plain.memory["weights"]


@pytest.mark.parametrize("damage", ["missing", "shape"])
def test_a_malformed_head_is_an_error_only_with_the_flag(source, headed, tmp_path, damage):
    folder = shutil.copytree(source, tmp_path / "source")
    with editing_tensors(folder) as tensors:
        del tensors["mtp.norm.weight"]
        tensors |= {"mtp.norm.weight": np.ones(5, np.float32)} if damage == "shape" else {}
    bundle = lmcast.compile(folder, tmp_path / "bundle", quant="f32")
    assert np.array_equal(Runner(bundle).logits(IDS), Runner(headed).logits(IDS))
    with pytest.raises(UsageError, match="has no head for multi-token prediction"):
        lmcast.load(bundle, mtp=True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"kv": "int8"}])
def test_the_head_survives_the_weights_cache_and_a_rebuild(source, options):
    with unoptimised(), lmcast.load(source, quant="int4", mtp=True, **options) as model:
        drafted = model.generate(IDS, max_tokens=20, temperature=0)
    with lmcast.load(source, quant="int4", lookup=False, **options) as model:
        assert drafted == model.generate(IDS, max_tokens=20, temperature=0)


@pytest.mark.slow
def test_glms_layer_after_the_last_is_its_head(tmp_path):
    folder = write_family(tmp_path / "source", "glm")
    names = {"fc": "eh_proj", NORMS[0]: "enorm", NORMS[1]: "hnorm", "norm": "shared_head.norm"}
    with editing_tensors(folder) as tensors:
        for name, values in random_head(tensors, 1).items():
            module, _, last = name.removeprefix("mtp.").removeprefix("layers.0.").rpartition(".")
            tensors[f"model.layers.2.{names.get(module, module)}.{last}"] = values
        tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].copy()
    with editing_json(folder / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    with unoptimised():
        bundle = lmcast.compile(folder, tmp_path / "bundle", quant="int4")
    drafted = answer(Runner(bundle, Loading(mtp=True)), IDS)
    assert (
        drafted.drafted and drafted.sequence.tokens == answer(Runner(bundle), IDS).sequence.tokens
    )
