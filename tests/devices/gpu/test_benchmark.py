"""`python -m benchmarks gpu`, as far as it can run with no GPU."""

import pytest

from benchmarks.gpu import check_gpus, models, time_gpus
from benchmarks.gpu.pytorch import prefill_speed

pytestmark = pytest.mark.slow


def test_it_times_a_model_beside_the_bandwidth(gpu, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.bandwidth._MOST_BYTES", 1 << 20)
    time_gpus([gpu], 20, 3, models.SMALL["Llama"])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if f"lmcast {gpu}" in line)
    assert "% of" in line


def test_pytorch_runs_the_prefill():
    assert prefill_speed(models.SMALL["Llama"] | {"hidden_size": 192}, 16, 3, "cpu") > 0


def test_its_checks_fail_a_wrong_device(capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.SMALL", {"Llama": models.SMALL["Llama"]})
    assert not check_gpus(["wrong:136"])
    assert "FAILED, off by" in capsys.readouterr().out
    assert not check_gpus(["wrong:131"])
    assert "mul is off by" in capsys.readouterr().out
