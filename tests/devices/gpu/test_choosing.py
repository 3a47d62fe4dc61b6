"""`--device auto`, and the division of a model that does not fit its GPU."""

import shutil
import subprocess
import warnings
from unittest.mock import Mock

import pytest

import lmcast
from lmcast.devices import auto
from lmcast.devices.gpu.devices import Gpu
from lmcast.export.gguf import export_gguf
from tests.checkpoints import random_ids, reference_logits, relative_error
from tests.graphs import planned

SMALL = {"quant": "f32", "context": 64, "batch": 1, "chunk": 1}
IDS = random_ids(9)


@pytest.fixture
def check(imitation, monkeypatch, private_cache):
    """A mock of the process that checks a GPU. Only the stand-in counts as one."""
    shutil.rmtree(private_cache / "checks", ignore_errors=True)
    monkeypatch.setattr(auto, "_BEST_FIRST", ("cuda",))

    def process(*arguments, **options):
        if run.return_value.returncode == 0:
            auto.record_check("cuda", passed=True)
        return run.return_value

    run = Mock(return_value=subprocess.CompletedProcess([], 0, b"", b""), side_effect=process)
    monkeypatch.setattr(auto, "subprocess", Mock(run=run, TimeoutExpired=subprocess.TimeoutExpired))
    return run


def device_of(model, **options):
    """Return the device that a model is loaded on, and all that the user is told."""
    with (
        warnings.catch_warnings(record=True, action="always") as notes,
        lmcast.load(model, **options) as loaded,
    ):
        return loaded._runner.manifest.settings.device, " ".join(
            str(note.message) for note in notes
        )


def test_auto_checks_a_gpu_once_and_then_takes_it(check, compiled, imitation, tiny):
    bundle = compiled(**SMALL)
    device, notes = device_of(bundle, device="auto")
    assert device == "cuda" and "checks cuda" in notes and "takes cuda, on Imitation 0" in notes
    assert check.call_args.args[0][-4:] == ("devices", "check", "cuda", "--quick")
    assert device_of(bundle, ngl=99)[0] == device_of(tiny, ngl=99, **SMALL)[0] == "cuda"
    assert check.call_count == 1
    imitation.version = 13010
    assert device_of(bundle, ngl=99)[0] == "cuda" and check.call_count == 2
    for options in ({}, {"ngl": 0}, {"ngl": 99, "device": "cpu"}):
        assert device_of(bundle, **options) == ("cpu", "")


def test_auto_avoids_a_gpu_that_fails_until_it_passes(check, compiled):
    check.return_value.returncode = -11
    for _ in range(2):
        device, notes = device_of(compiled(**SMALL), device="auto")
        assert device == "cpu" and "failed its check; `lmcast devices check cuda`" in notes
    auto.record_check("cuda:0", passed=True)
    assert device_of(compiled(**SMALL), device="auto")[0] == "cuda" and check.call_count == 1


def test_a_check_that_reaches_no_verdict_is_run_again(check, compiled):
    check.return_value = subprocess.CompletedProcess([], 1, b"", b"error: it is busy\n")
    for _ in range(2):
        device, notes = device_of(compiled(**SMALL), device="auto")
        assert device == "cpu" and "error: it is busy" in notes
    assert check.call_count == 2


def test_the_checks_own_process_is_not_misled_by_the_users_folder(tmp_path, monkeypatch):
    """The command is run as it is, but for a device that has nothing to check."""
    (tmp_path / "random.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    device = Mock(hardware=lambda: "nothing")
    device.name = "faulty:none:nothing"
    with pytest.warns(match="checks faulty"), pytest.warns(match="nothing was checked"):
        assert not auto._is_trusted(device)


def test_auto_takes_no_imitation_of_a_gpu(cli, compiled, webgpu):
    if any(map(auto._gpu_behind, ("cuda", "webgpu", "opencl"))):
        pytest.skip("there is a real GPU")
    result = cli("run", compiled(), "-p", "a", "-n", 1, "-ngl", 99)
    assert result.returncode == 0 and "takes the CPU, because no GPU is ready" in result.stderr


def test_auto_leaves_a_bundle_that_cannot_be_rebuilt_where_it_is(check, request):
    device, notes = device_of(request.config.rootpath / "tests/release/bundle-1", ngl=99)
    assert device == "cpu" and "cannot be rebuilt" in notes and not check.called


def test_an_export_looks_for_no_gpu_and_names_only_what_it_ignores(check, tiny, tmp_path):
    with pytest.warns() as notes:
        export_gguf(str(tiny), tmp_path / "out.gguf", "F16", {"ngl": 99}, False, inexact=True)
    ignored = [str(note.message).split()[0] for note in notes if "ignored" in str(note.message)]
    assert ignored == ["ngl"] and not check.called


def test_auto_falls_back_if_not_even_one_layer_fits(check, tiny, monkeypatch):
    monkeypatch.setattr(Gpu, "memory", lambda self: 1000)
    device, notes = device_of(tiny, ngl=99, **SMALL | {"context": 32})
    assert device == "cpu" and "the GPU is too small" in notes


@pytest.mark.filterwarnings("ignore:the model needs")
def test_experts_go_to_the_cpu_first_and_then_layers(family):
    source, found = family("gpt-oss"), []
    report = planned(source, device="cuda:sm_90", **SMALL)
    layers = len(report.manifest.layers) - 1
    while (manifest := report.manifest).settings.ngl != 1:
        memory = sum(manifest.device.buffers.values())
        report = planned(source, device=f"cuda:memory={memory}", **SMALL)
        assert sum(report.manifest.device.buffers.values()) < memory
        found.append((report.manifest.settings.n_cpu_moe, report.manifest.settings.ngl))
    experts = [(count, -1) for count in range(1, layers + 1)]
    assert found == experts + [(layers, count) for count in range(layers - 1, 0, -1)]
    text = "\n".join(report.lines())
    assert f"The last 1 of the {layers} layers run on cuda" in text
    assert f"The experts of the first {layers} of the {layers} layers run on the CPU" in text


@pytest.mark.parametrize(("flags", "count"), [(["--cpu-moe"], 2), (["--n-cpu-moe", 1], 1)])
def test_the_flags_of_llama_cpp_keep_experts_on_the_cpu(cli, family, flags, count):
    result = cli("plan", family("mixtral"), "--device", "cuda", *flags)
    assert f"The experts of the first {count} of the 2 layers" in result.stdout, result.stderr
    assert f"{3 * count} × expert_matmul cpu" in result.stdout


def test_a_bundle_that_does_not_fit_here_is_divided_and_gives_the_same_logits(
    imitation, built, family
):
    """The second load finds the divided bundle damaged."""
    bundle = built("mixtral", device="cuda:sm_86,memory=1GB", **SMALL)
    imitation.memory = (512 << 20) + planned(bundle).manifest.device.buffers["weights"]
    for _ in range(2):
        with (
            pytest.warns(match="a part stays on the CPU, as with --n-cpu-moe"),
            lmcast.load(bundle) as model,
        ):
            assert model._runner.manifest.programs[0].devices.keys() == {"cpu", "cuda"}
            assert (
                relative_error(model.logits(IDS), reference_logits(family("mixtral"), IDS)) < 1e-3
            )
            folder = model._runner.folder
        (folder / "device.zip").write_bytes(b"")
