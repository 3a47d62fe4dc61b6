"""Embedders and rerankers give the results of `sentence-transformers`, from every kind of file."""

import json
import shutil

import numpy as np
import pytest
import torch

import lmcast
from lmcast.errors import SourceError, UsageError
from lmcast.families import read_config
from lmcast.families.opening import open_source
from tests.checkpoints import editing_json
from tests.native import unoptimised
from tests.pooling import CASES, QUERY, TEXTS, reference, results, write_pooler_gguf


@pytest.mark.parametrize("case", CASES)
def test_f32_matches_sentence_transformers(pooler, pooling, case):
    texts = [*TEXTS, "a long text " * 60]
    with lmcast.load(pooling(case)) as model:
        for name in (None, *model.prompts):
            found = results(model, texts, prompt_name=name, truncate=True)
            assert found.dtype == np.float32
            np.testing.assert_allclose(found, reference(pooler(case), name, texts), atol=1e-4)


def test_the_longer_of_a_pair_is_cut_first(pooler, pooling):
    with lmcast.load(pooling("bert-rerank")) as model:
        for count in (30, 43, 44, 60, 200):
            query, texts = "a " * count, ["b " * n for n in (1, 43, 44, 59, 60, 300)]
            expected = reference(pooler("bert-rerank"), None, texts, query)
            np.testing.assert_allclose(
                model.rerank(query, texts, truncate=True), expected, atol=1e-4
            )


@pytest.mark.parametrize("case", ["gemma", "qwen3-rerank", "xlm-roberta-rerank"])
def test_the_files_that_the_library_saves_today_are_read_too(pooler, pooling, case, tmp_path):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    kind = CrossEncoder if "rerank" in case else SentenceTransformer
    kind(str(pooler(case)), device="cpu").save_pretrained(str(tmp_path / "saved"))
    with unoptimised(), lmcast.load(tmp_path / "saved", quant="f32") as model:
        np.testing.assert_allclose(results(model), reference(pooler(case)), atol=1e-4)


@pytest.mark.parametrize(
    ("case", "pooling_type"),
    [
        *(("bert", 1), ("xlm-roberta", 2), ("xlm-roberta-rerank", 0)),
        *(("qwen3", 3), ("qwen3-rerank", 4), ("gemma", 1)),
    ],
)
def test_a_gguf_gives_the_results_of_its_source(pooler, pooling, case, pooling_type, tmp_path):
    path = write_pooler_gguf(pooler(case), tmp_path / "model.gguf", pooling_type)
    texts = [text for text in TEXTS if "<pad>" not in text]  # GGUF counts its position
    with unoptimised(), lmcast.load(path) as converted, lmcast.load(pooling(case)) as source:
        np.testing.assert_allclose(results(converted, texts), results(source, texts), atol=5e-3)


def test_a_gguf_that_has_lost_half_of_its_classifier_is_refused(pooler, tmp_path):
    path = write_pooler_gguf(pooler("bert-rerank"), tmp_path / "model.gguf", 4)
    with pytest.raises(SourceError, match="the classifier lacks its first layer"):
        open_source(path)


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "is mean and max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "is weightedmean"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish is not"),
        ("2_Dense/config.json", {"out_features": "many"}, "is not valid"),
        ("2_Dense/config.json", {"use_residual": True}, "only a plain layer"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "not one of the"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(pooler, tmp_path, file, fields, message):
    folder = shutil.copytree(pooler("roberta"), tmp_path / "model")
    with editing_json(folder / file) as content:
        content |= fields
    with pytest.raises(SourceError, match=message):
        read_config(open_source(folder))


def test_pooling_is_never_guessed(pooler, tmp_path):
    folder = shutil.copytree(pooler("bert"), tmp_path / "model")
    modules = json.loads((folder / "modules.json").read_text())
    modules[-1]["type"] = "some_package.Normalize"
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(SourceError, match=r"Pooling, some_package\.Normalize, but lmcast runs"):
        open_source(folder)
    (folder / "modules.json").unlink()
    with pytest.raises(SourceError, match="nothing says how it pools"):
        lmcast.load(folder)


def test_a_bert_with_only_a_list_of_its_words_has_the_same_tokens(pooler, tmp_path):
    folder = shutil.copytree(pooler("bert"), tmp_path / "model")
    words = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_bytes("".join(f"{word}\r\n" for word in words).encode())
    (folder / "tokenizer.json").unlink()
    older, newer = (open_source(source).tokenizer for source in (folder, pooler("bert")))
    assert list(map(older.encode, TEXTS)) == list(map(newer.encode, TEXTS))


def test_a_change_to_the_pooling_alone_is_another_model(pooler, tmp_path):
    folder = shutil.copytree(pooler("bert"), tmp_path / "model")
    before = open_source(folder)
    marks = before.fingerprint, before.digests
    with editing_json(folder / "1_Pooling/config.json") as content:
        content["pooling_mode"] = "cls"
    after = open_source(folder)
    assert after.fingerprint != marks[0] and after.digests != marks[1]


def test_an_adapter_changes_an_embedder_alike_merged_and_unmerged(pooler, pooling, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    torch.manual_seed(1)
    config = LoraConfig(r=2, target_modules=["value", "dense"], init_lora_weights=False)
    tuned = get_peft_model(AutoModel.from_pretrained(pooler("bert")), config)
    tuned.save_pretrained(tmp_path / "adapter")
    whole = shutil.copytree(pooler("bert"), tmp_path / "whole")
    tuned.merge_and_unload().save_pretrained(whole)
    expected, adapters = reference(whole), {"a": tmp_path / "adapter"}
    assert np.abs(expected - reference(pooler("bert"))).max() > 0.05
    with unoptimised(), lmcast.load(tmp_path / "adapter", quant="f32") as merged:
        np.testing.assert_allclose(merged.embed(TEXTS), expected, atol=1e-4)
    with unoptimised(), lmcast.load(pooler("bert"), lora=adapters) as unmerged:
        np.testing.assert_allclose(unmerged.embed(TEXTS, adapter="a"), expected, atol=0.01)
    with unoptimised(), lmcast.load(pooling("bert", "int8"), lora=adapters) as rebuilt:
        np.testing.assert_allclose(rebuilt.embed(TEXTS, adapter="a"), expected, atol=0.01)


def test_options_that_need_logits_or_more_positions_are_refused(pooler, tmp_path):
    for options in ({"calibrate": True}, {"size": "1M"}, {"shards": 2}, {"split": "layers"}):
        with pytest.raises(UsageError, match="for models that generate text, and this one embeds"):
            lmcast.compile(pooler("bert"), tmp_path / "bundle", **options)
    with pytest.raises(UsageError, match="has learned 98 positions"):
        lmcast.compile(pooler("xlm-roberta"), tmp_path / "bundle", context=99)


def test_a_query_that_fills_a_template_is_cut_so_that_the_documents_still_count(pooling):
    with lmcast.load(pooling("qwen3-rerank")) as model:
        first, second = model.rerank("why " * 400, ["Paris", "cats"], truncate=True)
    assert first != second


def test_a_document_cannot_spell_the_templates_tokens(pooling):
    with lmcast.load(pooling("qwen3-rerank")) as model:
        assert len(model.tokenize("<|im_start|>")) == 1
        with pytest.raises(UsageError, match="too long"):
            model.rerank(QUERY, ["<|im_start|>" * 40])
