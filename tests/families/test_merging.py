"""An adapter's folder as a source: its merged weights against PEFT's, and how its base is found."""

import json
import shutil

import numpy as np
import pytest
import transformers

import lmcast
from lmcast import SourceError, UsageError
from lmcast.bundle.read import open_bundle
from lmcast.checks.origin import Sought
from lmcast.checks.verify import verify
from lmcast.export.gguf import export_gguf
from lmcast.families.opening import open_source
from lmcast.runtime.runner import Runner
from tests.adapters import merged_logits, write_adapter
from tests.checkpoints import (
    TEMPLATE,
    editing_json,
    random_ids,
    reference_logits,
    relative_error,
    write_llama,
)
from tests.graphs import constants_of, interpreted_logits, lowered, planned
from tests.hub import Hub, serving_hub
from tests.native import unoptimised

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:the adapter has no rows")

IDS = random_ids(30)
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "lora": {"target_modules": "all-linear", "rank_pattern": {"up_proj": 3}, "lora_alpha": 20},
    "rslora": ATTENTION | {"use_rslora": True, "alpha_pattern": {"layers.1.self_attn.v_proj": 2}},
    "dora": {
        "target_modules": ["k_proj", "down_proj", "embed_tokens", "lm_head"],
        "use_dora": True,
    },
    "biases": ATTENTION | {"bias": "all", "lora_bias": True},
    "saved norms and head": ATTENTION | {"modules_to_save": ["lm_head", "input_layernorm", "mlp"]},
    "saved table": ATTENTION | {"modules_to_save": ["embed_tokens"]},
    "saved and tied": ATTENTION
    | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added and saved": ATTENTION | {"tokens": 310, "modules_to_save": ["embed_tokens", "lm_head"]},
    "added and adapted": {"tokens": 310, "target_modules": ["embed_tokens", "o_proj"]},
    "added rows": ATTENTION | {"tokens": 304, "trainable_token_indices": [302, 5, 301, 303]},
    "rows": ATTENTION | {"trainable_token_indices": {"embed_tokens": [IDS[0], IDS[3]]}},
    "fewer tokens": ATTENTION | {"tokens": 260},
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return write_llama(folder, tie_word_embeddings=True, attention_bias=True)


@pytest.mark.parametrize("base", ["tiny", "tied"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_matches_pefts_own_merge(request, tmp_path, kind, base):
    source, tokens = request.getfixturevalue(base), KINDS[kind].get("tokens")
    write_adapter(source, tmp_path, **KINDS[kind])
    ids = [*IDS, (tokens or 301) - 1, 5, 7]
    expected = merged_logits(source, tmp_path, ids, tokens)
    assert relative_error(interpreted_logits(lowered(tmp_path), ids), expected) < 1e-4
    assert relative_error(expected[:30, :260], reference_logits(source, IDS)[:, :260]) > 0.02


def test_a_tied_model_stays_tied_unless_its_head_and_table_part(tied, tmp_path):
    def has_head(kind):
        adapter = write_adapter(tied, tmp_path / kind, **KINDS[kind])
        return "lm_head.weight" in lowered(adapter).constants

    assert [has_head(kind) for kind in ("lora", "added rows", "saved table")] == [0, 0, 1]


@pytest.mark.parametrize("case", ["phi3", "lfm2", "gemma4-small", "qwen3.5", "nemotron"])
def test_fused_scaled_and_recurrent_modules_are_merged(family, tmp_path, case):
    targets = ["q_proj", "up_proj"] if case == "nemotron" else "all-linear"
    write_adapter(family(case), tmp_path, r=4, target_modules=targets, use_dora=True)
    found = interpreted_logits(lowered(tmp_path), IDS)
    assert relative_error(found, merged_logits(family(case), tmp_path, IDS)) < 1e-4


@pytest.mark.parametrize("case", ["qwen3-moe", "mixtral", "gpt-oss", "glm", "qwen3.5-moe"])
def test_stacked_experts_are_merged(family, tmp_path, case):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": ["o_proj"], "alpha_pattern": {"gate_up_proj": 11}}
    write_adapter(family(case), tmp_path, r=3, target_parameters=stacks, **options)
    found = interpreted_logits(lowered(tmp_path), IDS)
    assert relative_error(found, merged_logits(family(case), tmp_path, IDS)) < 1e-4


def test_a_template_comes_from_the_adapter_or_else_from_the_base(tiny, tmp_path):
    write_adapter(tiny, tmp_path, **ATTENTION)
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    assert open_source(tmp_path).tokenizer.template.source == TEMPLATE
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert open_source(tmp_path).tokenizer.template.source == "{{ messages }}"


def test_an_adapter_of_a_multimodal_model_fits_it_and_its_text_model(family, tmp_path):
    whole = family("gemma3-vision")
    adapter = write_adapter(whole, tmp_path / "a", target_modules=["v_proj", "patch_embedding"])
    expected = merged_logits(whole, adapter, IDS)
    assert relative_error(interpreted_logits(lowered(adapter, images=0), IDS), expected) < 1e-4
    name = "vision_tower.embeddings.patch_embedding.weight"
    assert not np.allclose(constants_of(adapter)[name], constants_of(whole)[name])
    text = export_gguf(str(whole), tmp_path / "t.gguf", "F32", {"images": 0}, False, True)[0]
    with pytest.warns(UserWarning, match="trained on|converted"):
        merged = lowered(adapter, base=text)
    unmerged = lowered(text, lora={"a": adapter}, lora_base=str(whole))
    assert relative_error(interpreted_logits(merged, IDS), expected) < 1e-4
    assert relative_error(interpreted_logits(unmerged, IDS, adapter=1), expected) < 1e-4


def test_a_fine_tune_with_its_own_tokens_compiles_verifies_and_exports(tied, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tied)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    adapter = write_adapter(tied, tmp_path / "tuned", **KINDS["added and saved"])
    tokenizer.save_pretrained(adapter)
    shutil.copy(tied / "config.json", adapter)  # as some trainers do
    bundle = lmcast.compile(adapter, tmp_path / "bundle", quant="f32")
    manifest, expected = open_bundle(bundle).manifest, merged_logits(tied, adapter, IDS, 310)
    assert (manifest.source.name, manifest.source.base) == ("tuned", tied.name)
    assert str(tmp_path.parent) not in "".join(p.read_text() for p in bundle.glob("*.json"))
    with lmcast.load(bundle) as model:
        assert model.tokenize([{"role": "user", "content": "a"}])[-1] in manifest.end_tokens[1:]
        assert relative_error(model.logits(IDS), expected) < 1e-4
    report = verify(Runner(bundle), "Some text.<end>", Sought(), None)
    assert report.passed and "template" in report.checked
    path = export_gguf(str(adapter), tmp_path / "tuned.gguf", "F32", {}, False)[0]
    assert relative_error(interpreted_logits(lowered(path), IDS), expected) < 1e-4


def test_tokens_that_were_added_to_a_slow_tokenizer_reach_the_bases_vocabulary(tiny, tmp_path):
    write_adapter(tiny, tmp_path, **ATTENTION)
    added = {"258": {"content": "<new>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    assert open_source(tmp_path).tokenizer.encode("a<new>")[1:] == [258]


@pytest.mark.filterwarnings("ignore:the adapter was trained on")
def test_the_base_is_found_beside_the_adapter_or_is_given(checkpoint, tmp_path):
    adapter = write_adapter(checkpoint, tmp_path / "tuned", **ATTENTION)
    before = open_source(adapter).fingerprint
    for name in ("checkpoint", "../checkpoint"):
        with editing_json(adapter / "adapter_config.json") as config:
            config["base_model_name_or_path"] = name
        assert open_source(adapter).base.name == str(checkpoint)
    moved = checkpoint.rename(tmp_path / "moved")
    with pytest.raises(SourceError, match=r"base model of .*tuned cannot be used.*--base"):
        open_source(adapter)
    with unoptimised():
        bundle = lmcast.compile(adapter, tmp_path / "bundle", base=moved, quant="int8")
    assert verify(Runner(bundle), "Some text.", Sought(), None).passed
    write_llama(moved, attention_bias=True, mlp_bias=True, rope_theta=7.0)
    assert open_source(adapter, base=str(moved)).fingerprint != before
    assert "does not hold" in verify(Runner(bundle), "Some text.", Sought(), None).findings[0]
    with pytest.raises(UsageError, match=r"is a bundle.*--lora"):
        planned(adapter, base=bundle)
    with pytest.raises(UsageError, match="--base goes with a PEFT adapter"):
        planned(moved, base=moved)


def test_a_private_base_makes_the_bundle_private(checkpoint, tmp_path):
    adapter = write_adapter(checkpoint, tmp_path / "tuned", **ATTENTION)
    checkpoint.chmod(0o700)
    with unoptimised():
        bundle = lmcast.compile(adapter, tmp_path / "bundle", quant="int8")
    assert not bundle.stat().st_mode & 0o077


@pytest.mark.parametrize("lists", [True, False])
def test_an_adapter_comes_from_the_hub(tiny, tmp_path, lists):
    adapter = write_adapter(tiny, tmp_path / "tuned", **ATTENTION)
    with serving_hub(Hub(adapter, lists=lists), tmp_path):
        found = interpreted_logits(lowered("acme/tiny"), IDS)
    assert relative_error(found, merged_logits(tiny, adapter, IDS)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 48}, "q_proj is 120 × 48, and the model's is 120 × 72"),
        ({"num_hidden_layers": 3}, "changes model.layers.2.self_attn.q_proj.weight, which the"),
        ({"num_hidden_layers": 1}, "ends after 1 layers"),
    ],
)
@pytest.mark.filterwarnings("ignore:the adapter was trained on")
def test_an_adapter_for_another_model_is_refused(tiny, tmp_path, changes, cause):
    other = write_llama(tmp_path / "other", **changes)
    adapter = write_adapter(other, tmp_path / "tuned", target_modules=["q_proj"])
    for use in (lambda: planned(adapter, base=tiny), lambda: lowered(adapter, base=tiny)):
        with pytest.raises(SourceError, match=f"does not fit.*{cause}.*trained on.*other"):
            use()


def test_new_tokens_whose_rows_were_not_saved_are_named(tiny, tmp_path):
    write_adapter(tiny, tmp_path, **KINDS["added and adapted"])
    with pytest.warns(UserWarning, match=r"no rows in lm_head\.weight for 9 of its new tokens"):
        lowered(tmp_path)
