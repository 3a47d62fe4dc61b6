"""What this CPU is, as Linux reports it."""

import hashlib
import platform
from pathlib import Path


def _cpuinfo() -> dict[str, str]:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name() -> str:
    """The CPU's name, with its family and model: a virtual machine's name often says little."""
    info = _cpuinfo()
    if "model" not in info:
        return f"{platform.machine()} (part {info.get('CPU part', 'unknown')})"
    return f"{info['model name']} (family {info['cpu family']}, model {info['model']})"


def cpu_flags() -> frozenset[str]:
    """The instruction-set extensions and other features of this CPU."""
    info = _cpuinfo()
    return frozenset(info.get("flags", info.get("Features", "")).split())


def cpu_key() -> str:
    """A folder name that changes whenever a native build might have to."""
    identity = " ".join([cpu_name(), *sorted(cpu_flags())])
    return "cpu-" + hashlib.sha256(identity.encode()).hexdigest()[:12]
