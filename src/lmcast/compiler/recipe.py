"""Recipes: compile options, and formats by matrix, as TOML."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path

from lmcast.errors import UsageError
from lmcast.files import expanded, read_text

VERSION = 1

# The options that name a file.
_FILES = ("calibrate", "mmproj")


def read_recipe(path: Path) -> dict[str, object]:
    """Its options, unchecked. A key may be spelt as on the command line."""
    text = read_text(path, UsageError)
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as cause:
        hint = "; put a path with backslashes in single quotes" * ("\\" in text)
        raise UsageError(f"the recipe {path} is not valid TOML: {cause}{hint}") from cause
    if str(version := content.pop("version", VERSION)) != str(VERSION):
        raise UsageError(
            f"{path} is a recipe of version {version!r}, and this lmcast reads version {VERSION}"
        )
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
