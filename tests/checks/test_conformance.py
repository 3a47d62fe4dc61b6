"""`devices check` fails each kind of broken device, and passes that device without its fault."""

import pytest

from lmcast import DeviceError
from lmcast.checks.conformance import conform
from lmcast.formats import every_weight_format, weight_format
from tests.faulty import FAULTS, Faulty


def failures(device, formats=("int8g32",)):
    """Return the variants that fail, by kind of op. The device must declare at least one."""
    outcomes = list(conform(device, list(map(weight_format, formats))))
    assert any(outcome.passed or outcome.failed for outcome in outcomes)
    return {outcome.name: outcome.failed for outcome in outcomes if outcome.failed}


@pytest.mark.parametrize("kind", sorted({f.kind for f in FAULTS.values()} - {"cache_write"}))
def test_the_device_passes_without_a_fault(kind):
    assert not failures(f"faulty:none:{kind}")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_op(name):
    fault = FAULTS[name]
    failed = failures(f"faulty:{name}", fault.formats)
    kind = "attention" if fault.kind == "cache_write" else fault.kind
    assert kind in failed
    assert all(" is off by " in reason for reason in failed[kind].values())


def test_the_command_names_the_one_broken_format_among_all(cli):
    result = cli("devices", "check", "faulty:zeroes a rare format")
    faults = [line.split(":")[0].strip() for line in result.stdout.splitlines() if "off by" in line]
    assert faults == ["int7g128kz-f32", "int7g128kz-f32 rounding"]
    assert result.returncode == 1 and "fails on matmul" in result.stderr


def test_every_format_that_has_a_name_is_checked():
    names = [format.name for format in every_weight_format()]
    assert len(set(names)) == len(names) == 3 + 7 * 4 * 2 * 3 * 2 + 2 * 4 * 2 * 2 + 7 * 2
    assert list(map(weight_format, names)) == every_weight_format()


@pytest.mark.slow
def test_the_cpu_passes():
    outcomes = list(conform("cpu"))
    assert all(outcome.passed and not outcome.failed for outcome in outcomes), outcomes


def test_a_device_that_declares_nothing_does_not_pass(cli):
    result = cli("devices", "check", "faulty:none:nothing")
    assert result.returncode == 1 and "nothing was checked" in result.stderr


def test_a_device_cannot_pass_by_its_own_tolerance(monkeypatch):
    monkeypatch.setattr(Faulty, "tolerance", 1.0)
    with pytest.raises(DeviceError, match=r"tolerance of 1\.0"):
        list(conform("faulty:clips at 127"))
