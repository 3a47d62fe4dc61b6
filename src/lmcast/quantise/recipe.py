"""Reads and writes recipes: TOML files that hold compile options, and formats by matrix."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from lmcast.bundle.fixed import listed
from lmcast.bundle.manifest import PLUGIN
from lmcast.errors import UsageError
from lmcast.files import BACKSLASH_HINT, expanded, read_toml

VERSION = 1

# The options that name a file.
_FILES = ("calibrate", "mmproj")


def read_recipe(path: Path) -> dict[str, object]:
    """Return a recipe's options, unchecked.

    Its keys may have hyphens, as flags do. Its paths are taken relative to the recipe's folder.
    """
    content = read_toml(path, "recipe", VERSION)
    options: dict[str, object] = {key.replace("-", "_"): value for key, value in content.items()}

    def resolved(name: object) -> Path:
        if re.search(r"[\b\f\n\r\t]", str(name)):
            raise UsageError(f"in the recipe {path}, {name!r} is no path{BACKSLASH_HINT}")
        return path.parent / expanded(str(name))

    def resolved_after(mark: str, text: object) -> str:
        """Resolve the path in a value such as `name=path` or `npu:path`."""
        head, _, name = str(text).partition(mark)
        return f"{head}{mark}{resolved(name)}" if name else str(text)

    options |= {key: resolved(options[key]) for key in _FILES if isinstance(options.get(key), str)}
    if isinstance(base := options.get("base"), str) and resolved(base).exists():
        options["base"] = resolved(base)
    if isinstance(lora := options.get("lora"), dict):
        options["lora"] = {name: resolved(folder) for name, folder in lora.items()}
    elif isinstance(lora, list | str):
        options["lora"] = [resolved_after("=", adapter) for adapter in listed(lora)]
    if (device := str(options.get("device"))).endswith(".toml") or device.startswith(f"{PLUGIN}:"):
        options["device"] = resolved_after(":", options["device"])
    return options


def recipe_text(
    options: Mapping[str, object], formats: Mapping[str, str], costs: Mapping[str, float]
) -> str:
    """Return the text of a recipe. `costs` has the KL divergence that each matrix's format adds."""
    lines = [
        "# Pass this file to --recipe. In a name, * stands for any text, and a later line wins.",
        "# The number beside a format estimates the KL divergence that it adds, in millinats.",
        f"version = {VERSION}",
        *(f"{key} = {_value(value)}" for key, value in options.items()),
        "",
        "[formats]",
    ]
    for name, format in formats.items():
        cost = f"  # {costs[name] * 1000:.3f}" if name in costs else ""
        lines.append(f"{_value(name)} = {_value(format)}{cost}")
    return "\n".join(lines) + "\n"


def _value(value: object) -> str:
    """Write a value as TOML, which takes JSON's scalars, except that DEL must be escaped."""
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
