"""`verify` passes a correct bundle, and names what is wrong in a faulty one."""

import json
import re
import shutil

import pytest

import lmcast
from lmcast import SourceError
from lmcast.bundle.origin import find_origin
from lmcast.bundle.read import open_bundle
from lmcast.bundle.write import describe
from lmcast.checks import verify as tool
from lmcast.checks.origin import Sought
from lmcast.export.gguf import export_gguf
from lmcast.runtime.runner import Runner
from lmcast.sources.gguf import file as gguf_file
from tests.checkpoints import editing_json, editing_tensors

TEXT = "Some text to run. " * 9


def verify(runner, text, source, tolerance):
    return tool.verify(runner, text, Sought(source), tolerance)


@pytest.mark.parametrize("case", ["gemma4-small", "lfm2", "phi3"])
def test_every_layer_of_a_correct_bundle_is_close_to_its_source(built, case):
    report = verify(Runner(built(case, "f32", chunk=50)), TEXT, None, None)
    assert (report.passed, report.first_bad_layer) == (True, None)
    assert all(0 < layer.own_error < 1e-4 for layer in report.layers[1:])


@pytest.mark.parametrize("quant", ["f32", "int4"])
@pytest.mark.parametrize(
    ("tensor", "layer"),
    [
        ("model.embed_tokens.weight", "embedding"),
        ("model.layers.0.mlp.down_proj.weight", "layer.0"),
        ("model.layers.1.self_attn.o_proj.weight", "layer.1"),
        ("lm_head.weight", "logits"),
    ],
)
def test_only_the_layer_that_differs_is_reported(compiled, checkpoint, quant, tensor, layer):
    with editing_tensors(checkpoint) as tensors:
        tensors[tensor] = tensors[tensor][::-1].copy()
    report = verify(Runner(compiled(quant)), TEXT, str(checkpoint), None)
    assert [e.name for e in report.layers if e.own_error > report.layer_tolerance] == [layer]
    assert (report.passed, report.first_bad_layer) == (False, layer)


def test_a_source_of_another_shape_is_refused(compiled, family):
    with pytest.raises(SourceError, match="another vocabulary, width or depth"):
        verify(Runner(compiled()), None, str(family("lfm2")), None)


def rewritten(bundle, name, change):
    """Change one file of a bundle and its checksum, and return a runner for the bundle."""
    manifest = open_bundle(bundle).manifest
    (bundle / name).write_text(change((bundle / name).read_text()))
    files = manifest.files | {name: describe(bundle / name)}
    (bundle / "manifest.json").write_text(manifest.changed(files=files).to_json())
    return Runner(bundle)


def test_the_report_lists_what_was_compared(compiled):
    report = verify(Runner(compiled()), TEXT, None, None)
    assert (report.passed, report.checked) == (
        True,
        ["digests", "tokens", "end tokens", "template"],
    )


@pytest.mark.parametrize("tolerance", [None, 10])
def test_other_weights_fail_however_close_they_are(compiled, checkpoint, tolerance):
    with editing_tensors(checkpoint) as tensors:
        tensors["model.norm.weight"] *= 1.001
    report = verify(Runner(compiled()), TEXT, str(checkpoint), tolerance)
    assert (report.passed, report.kl < report.tolerance) == (False, True)
    assert "does not hold the model.safetensors" in report.findings[0]


@pytest.mark.parametrize(
    ("key", "finding"),
    [("eos_token_id", "ends an answer at"), ("suppress_tokens", "never samples")],
)
def test_other_end_tokens_or_suppressed_tokens_fail(compiled, checkpoint, key, finding):
    (checkpoint / "generation_config.json").write_text(json.dumps({key: [7]}))
    report = verify(Runner(compiled()), TEXT, str(checkpoint), None)
    assert not report.passed and finding in report.findings[0]


def test_a_config_is_compared_by_its_values_and_not_its_formatting(compiled, checkpoint):
    with editing_json(checkpoint / "config.json"):
        pass
    assert verify(Runner(compiled()), TEXT, str(checkpoint), None).passed
    with editing_json(checkpoint / "config.json") as config:
        config["rms_norm_eps"] *= 2
    report = verify(Runner(compiled()), TEXT, str(checkpoint), None)
    assert "does not hold the config.json" in report.findings[0]


@pytest.mark.parametrize(
    ("name", "old", "new", "finding"),
    [
        ("tokenizer.json", '"!":0,"\\"":1', '"!":1,"\\"":0', "tokenizer .* token 0 is"),
        ("tokenizer.json", 'prefix_space":false', 'prefix_space":true', "tokenizer .* cuts a text"),
        ("chat_template.jinja", "{{ bos_token }}", "", "template .* writes"),
    ],
)
def test_a_wrong_tokenizer_or_template_fails(bundle, name, old, new, finding):
    report = verify(rewritten(bundle, name, lambda s: s.replace(old, new)), TEXT, None, None)
    assert not report.passed
    assert re.search(finding, "\n".join(report.findings))


def test_a_template_that_the_bundle_lacks_fails(tiny, checkpoint, tmp_path):
    with editing_json(checkpoint / "tokenizer_config.json") as config:
        del config["chat_template"]
    runner = Runner(lmcast.compile(checkpoint, tmp_path / "out", quant="int4"))
    assert verify(runner, TEXT, None, None).checked == ["digests", "tokens", "end tokens"]
    assert "only the source renders a chat" in verify(runner, TEXT, str(tiny), None).findings[0]


def test_a_fault_in_reading_a_gguf_is_found(tiny, tmp_path, monkeypatch):
    (path,) = export_gguf(str(tiny), tmp_path / "tiny.gguf", "F32", {}, show=False)
    assert verify(Runner(lmcast.compile(path, tmp_path / "right")), TEXT, None, None).passed
    fetch = gguf_file._fetch
    monkeypatch.setattr(gguf_file, "_fetch", lambda *arguments: fetch(*arguments) * 1.5)
    report = verify(Runner(lmcast.compile(path, tmp_path / "wrong")), TEXT, None, None)
    assert (report.passed, report.first_bad_layer) == (False, "embedding")


def test_nothing_passes_without_the_source_or_without_pytorch(cli, checkpoint, tmp_path):
    bundle = lmcast.compile(checkpoint, tmp_path / "far" / "bundle", quant="int4")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    bare = cli("verify", bundle, "--json", env={"PYTHONPATH": str(tmp_path)})
    assert (bare.returncode, bare.stdout, "`verify` extra" in bare.stderr) == (1, "", True)
    shutil.rmtree(checkpoint)
    gone = cli("verify", bundle, "--json")
    assert (gone.returncode, gone.stdout, "--source" in gone.stderr) == (1, "", True)


def test_the_source_is_found_from_the_cache_or_beside_the_bundle(checkpoint, tmp_path, monkeypatch):
    bundle = lmcast.compile(checkpoint, tmp_path / "far" / "bundle", quant="int4")
    assert find_origin(open_bundle(bundle), None).source == str(checkpoint)
    monkeypatch.setenv("LMCAST_CACHE", str(tmp_path / "empty"))
    assert find_origin(open_bundle(bundle), None) is None
    assert find_origin(open_bundle(bundle.rename(tmp_path / "b")), None).source == str(checkpoint)
