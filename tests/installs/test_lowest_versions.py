"""Each extra works by itself, with the lowest versions that `pyproject.toml` allows."""

import json
import shutil
import tomllib
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.adapters import write_adapter
from tests.checkpoints import write_llama
from tests.families import FAMILIES
from tests.genai import write_genai
from tests.serving import serving
from tests.vision import VISION, random_image

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
PROJECT = tomllib.loads(PYPROJECT.read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
GREEDY = "-p", "Once upon a time", "-n", 12, "--temp", 0, "--ignore-eos"
SIZE = {"type": "object", "properties": {"size": {"enum": [7]}}, "required": ["size"]}


@pytest.fixture
def lowest(environment, wheel):
    """A function that installs an extra, or none, at exactly each stated lower bound."""

    def install(extra=None):
        chosen = ["--extra", extra] if extra else []
        environment.install("--resolution", "lowest-direct", "-r", PYPROJECT, *chosen)
        environment.install("--no-deps", wheel)
        versions = environment.versions()
        for stated in map(Requirement, EXTRAS[extra] if extra else PROJECT["dependencies"]):
            (bound,) = (clause.version for clause in stated.specifier if clause.operator == ">=")
            assert Version(versions[stated.name]) == Version(bound), stated.name
        return environment

    return install


@pytest.fixture
def answer(cli):
    """A function that returns what `lmcast run` prints in the tests' usual environment."""

    def run(*arguments):
        result = cli("run", *arguments, *GREEDY)
        assert result.returncode == 0 and result.stdout.strip(), result.stderr
        return result.stdout

    return run


def test_every_extra_has_a_test_here():
    assert {f"test_the_{extra}_extra_works" for extra in EXTRAS.keys() - {"dev"}} <= set(globals())


@pytest.mark.slow
def test_the_commands_work_with_no_extra(lowest, answer, tiny, family, tmp_path):
    lmcast = lowest().lmcast
    assert "serve" in lmcast("--help") and "--cors" in lmcast("serve", "--help")
    question = "-p", "What is the capital of France?", "--temp", 0, "-n", 40
    hub = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    assert "Paris" in lmcast("run", "HuggingFaceTB/SmolLM2-135M-Instruct", *question, **hub)

    adapter = write_adapter(tiny, tmp_path / "adapter", target_modules=["q_proj"])
    lmcast("compile", tiny, "-o", bundle := tmp_path / "bundle", "--lora", f"a={adapter}")
    assert lmcast("run", bundle, "--adapter", "a", *GREEDY) == answer(bundle, "--adapter", "a")
    assert lmcast("run", bundle, "--profile", *GREEDY) == answer(tiny)
    lmcast("compile", tiny, "-o", tuned := tmp_path / "tuned", "--quant", "int4", "--calibrate")
    assert json.loads(lmcast("plan", tuned, "--json", "--html", tmp_path / "plan.html"))["memory"]

    wide = write_llama(tmp_path / "wide", hidden_size=96, intermediate_size=96)
    lmcast("export", wide, "--format", "gguf", "--type", "Q8_0", "-o", gguf := tmp_path / "a.gguf")
    assert lmcast("run", gguf, *GREEDY) == answer(gguf)

    random_image(40, 30).save(photo := tmp_path / "photo.avif")
    with_image = family("idefics3"), "--quant", "f32", "--image", photo
    assert lmcast("run", *with_image, *GREEDY) == answer(*with_image)


@pytest.mark.slow
def test_the_serve_extra_works(lowest, compiled, model):
    site = "http://app.test"
    with serving(compiled(), "--cors", site, python=lowest("serve").python) as server:
        chunks = server.complete("a", temperature=0, max_tokens=9, stream=True)
        assert "".join(c.choices[0].text for c in chunks) == model.generate("a", max_tokens=9).text

        format = {"type": "json_schema", "json_schema": {"name": "size", "schema": SIZE}}
        assert server.chat("?", response_format=format).choices[0].message.content == '{"size":7}'
        tool = {"type": "function", "function": {"name": "grow", "parameters": SIZE}}
        (call,) = server.chat("?", tools=[tool], tool_choice=tool).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"size": 7}

        asking = {"Origin": site, "Access-Control-Request-Method": "POST"}
        assert server.fetch("/v1/models", key=False, headers=asking, method="OPTIONS")[0] == 200
        assert [server.fetch(path, key=False)[0] for path in ("/", "/metrics")] == [200, 401]
        assert server.fetch("/v1/completions", {"prompt": [1.5]})[0] == 400
        assert server.metric("generated_tokens_total") > 0


@pytest.mark.slow
def test_the_mpi_extra_works(lowest, answer, tiny):
    sharded = lowest("mpi").lmcast("run", tiny, "--quant", "f32", "--shards", 2, *GREEDY)
    assert sharded == answer(tiny, "--quant", "f32")


@pytest.mark.slow
def test_the_onnx_extra_works(lowest, answer, tiny, tmp_path):
    lmcast = lowest("onnx").lmcast
    exact = tiny, "--quant", "f32"
    assert lmcast("run", *exact, "--device", "onnx", *GREEDY) == answer(*exact)
    assert "FAILED" not in lmcast("devices", "check", "onnx")
    lmcast("export", tiny, "--format", "onnx", "--quant", "int4", "-o", tmp_path / "exported")
    assert list((tmp_path / "exported").glob("*.onnx"))
    write_genai(tmp_path / "source", genai := tmp_path / "genai")
    shutil.copy(tmp_path / "source" / "tokenizer.json", genai)
    assert lmcast("run", genai, *GREEDY) == answer(genai)


@pytest.mark.slow
def test_the_opencl_extra_works(lowest, answer, tiny, opencl):
    exact = tiny, "--quant", "f32"
    assert lowest("opencl").lmcast("run", *exact, "--device", opencl, *GREEDY) == answer(*exact)


@pytest.mark.slow
def test_the_webgpu_extra_works(lowest, answer, tiny, webgpu):
    exact = tiny, "--quant", "f32"
    assert lowest("webgpu").lmcast("run", *exact, "--device", webgpu, *GREEDY) == answer(*exact)


@pytest.mark.slow
def test_the_cuda_extra_works(lowest, tiny, tmp_path):
    lowest("cuda").lmcast("compile", tiny, "-o", tmp_path / "out", "--device", "cuda:sm_90")
    assert any(n.endswith(".cubin") for n in ZipFile(tmp_path / "out" / "device.zip").namelist())


@pytest.mark.slow
def test_the_verify_extra_works(lowest, built, tmp_path):
    lmcast = lowest("verify").lmcast
    random_image(40, 30).save(photo := tmp_path / "photo.png")
    for case in (*FAMILIES, *VISION):
        more = ["--image", photo] if case in VISION else []
        report = json.loads(lmcast("verify", built(case, "f32", chunk=50), "--json", *more))
        assert report["passed"] and report["kl"] < 1e-6, case
