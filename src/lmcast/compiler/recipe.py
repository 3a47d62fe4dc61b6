"""Recipes: compile options, and formats by matrix, as TOML."""

import json
from collections.abc import Mapping
from pathlib import Path

from lmcast.files import expanded, read_toml

VERSION = 1

# The options that name a file.
_FILES = ("calibrate", "mmproj")


def read_recipe(path: Path) -> dict[str, object]:
    """Its options, unchecked. A key may be spelt as on the command line."""
    content = read_toml(path, "recipe", VERSION)
    options: dict[str, object] = {key.replace("-", "_"): value for key, value in content.items()}
    for key in _FILES:
        if isinstance(name := options.get(key), str):
            options[key] = path.parent / expanded(name)
    if isinstance(lora := options.get("lora"), dict):
        options["lora"] = {k: path.parent / expanded(str(v)) for k, v in lora.items()}
    return options


def recipe_text(
    options: Mapping[str, object], formats: Mapping[str, str], costs: Mapping[str, float]
) -> str:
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
    """JSON's numbers, flags and strings are TOML's too, but for one control character."""
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
