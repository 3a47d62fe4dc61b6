"""Downloads the wheels that an offline Linux machine lacks for `python -m benchmarks gpu`."""

import email
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def pack_wheels(folder: Path, installed: Mapping[str, str], python: str, machine: str) -> None:
    """Put in a folder each wheel that is missing among the `installed` versions, or too old there.

    `ziglang` is left out for its size, so that machine needs `CC`.
    """
    project = tomllib.loads(_PYPROJECT.read_text())["project"]
    extras = project["optional-dependencies"]
    pending = list(map(Requirement, [*project["dependencies"], *extras["cuda"], *extras["webgpu"]]))
    have = {canonicalize_name(name): version for name, version in installed.items()}
    markers = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    markers |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": machine}
    platforms = [f"manylinux_2_{minor}" for minor in range(39, 16, -1)] + [
        "manylinux2014",
        "manylinux2010",
    ]
    folder.mkdir(parents=True, exist_ok=True)
    packed = {"ziglang"}
    while pending:
        wanted = pending.pop(0)
        name = canonicalize_name(wanted.name)
        is_there = name in have and wanted.specifier.contains(have[name], prereleases=True)
        if is_there or name in packed or (wanted.marker and not wanted.marker.evaluate(markers)):
            continue
        with tempfile.TemporaryDirectory(dir=folder) as download:
            command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", download]
            command += ["--only-binary=:all:", f"--python-version={python}"]
            command += (f"--platform={platform}_{machine}" for platform in platforms)
            subprocess.run([*command, f"{name}{wanted.specifier}"], check=True)
            (wheel,) = Path(download).iterdir()
            wheel = wheel.replace(folder / wheel.name)
        print(f"{wheel.stat().st_size / 1e6:6.1f} MB  {wheel.name}")
        packed.add(name)
        pending += _requirements(wheel)


def _requirements(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        metadata = email.message_from_bytes(archive.read(name))
    return list(map(Requirement, metadata.get_all("Requires-Dist", [])))
