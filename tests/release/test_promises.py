"""Checks the two compatibility promises of CONTRIBUTING.md.

A program that follows the manual keeps working, and what users stored with a release keeps
opening. The released files beside this one never change.
"""

import dataclasses
import inspect
import json
import re
import subprocess
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import typer
from lmcast_toy import Toy

import lmcast
from lmcast import plugin
from lmcast.api import manifest_of
from lmcast.bundle.manifest import TensorEntry
from lmcast.bundle.read import open_bundle
from lmcast.cli import COMMANDS, application
from lmcast.compiler.options import Options
from lmcast.devices.npu.chip import read_chip
from lmcast.formats import Stored
from lmcast.ir import ops, paged
from lmcast.ir.paged import offered_ops
from lmcast.ir.tensor import label_of
from lmcast.native import host
from lmcast.runtime import model
from lmcast.server.app import make_app
from tests.checkpoints import relative_error
from tests.native import EXAMPLE, HEADERS, executable

HERE = Path(__file__).parent
BUNDLES = sorted(HERE.glob("bundle-*"))
PLAIN_DEVICE = Toy()
# Only the users' pages make promises. Those under docs/contributing show internals.
PAGES = [HERE.parents[1] / "README.md", *sorted(HERE.parents[1].glob("docs/*.md"))]

# Of a plug-in's classes, the public members are those in the manual's table.
PLUGIN_MEMBERS = {
    name: re.findall(r"`(\w+)`", row)
    for name, row in re.findall(
        r"^\| `(\w+)` \|(.*)", (HERE.parents[1] / "docs/plugins.md").read_text(), re.M
    )
}


def parameters(name, function):
    """Yield a line for a function and one for each parameter, so that keywords can be added."""
    yield name
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        is_plain = isinstance(each.default, int | float | str | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=…"
        place = {each.POSITIONAL_OR_KEYWORD: f"{index}: ", each.VAR_KEYWORD: "**"}.get(
            each.kind, ""
        )
        if each.name != "self":
            yield f"{name}({place}{each.name}{default})"


def members(kind):
    """Return a class's fields and attributes by name, without the private ones."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = dict.fromkeys(field.name for field in fields) | dict(vars(kind))
    found |= vars(PLAIN_DEVICE) if kind is plugin.Device else {}
    return {name: each for name, each in found.items() if not name.startswith("_")}


def python_names():
    """Yield a line for each Python name, op, recipe key and option that could be public."""
    for module in (lmcast, plugin):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield from parameters(name, value) if inspect.isfunction(value) else [name]
            if not inspect.isclass(value):
                continue
            if issubclass(value, Exception):
                yield from (f"{name} is {base.__name__}" for base in value.__mro__[1:-2])
            for member, each in members(value).items():
                if module is lmcast or member in PLUGIN_MEMBERS.get(value.__name__, ()):
                    path = f"{name}.{member}"
                    yield from parameters(path, each) if inspect.isfunction(each) else [path]
    yield from (f"lmcast.plugin.Context.weights[].{name}" for name in TensorEntry.__struct_fields__)
    for kind in (each for module in (ops, paged) for each in vars(module).values()):
        if inspect.isclass(kind) and label_of(kind) in offered_ops():
            yield f"op {label_of(kind)}"
            yield from (f"op {label_of(kind)}.{each.name}" for each in dataclasses.fields(kind))
    yield from parameters("constant.op.stored.encoded", Stored.encoded)
    yield from (f"recipe key {name}" for name in Options.model_fields.keys() - {"recipe"})
    yield from (f"compile option {name}" for name in Options.model_fields.keys() - {"formats"})
    yield from (f"generate option {name}" for name in model.Options.__annotations__)


def flags(name, command):
    """Yield a line for a command, and for each of its flags and subcommands."""
    yield name
    yield from (f"{name} {flag}" for each in command.params for flag in each.opts if flag[0] == "-")
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def interface():
    """Yield a line for each Python name, flag, route and C declaration that could be public."""
    yield from python_names()
    yield from flags("lmcast", typer.main.get_command(application(COMMANDS)))
    routes = make_app(MagicMock(), MagicMock()).routes
    yield from (f"{method} {route.path}" for route in routes for method in route.methods)
    code = re.sub(r"/\*.*?\*/|^#.*?$", "", (HEADERS / "lmcast.h").read_text(), flags=re.S | re.M)
    yield from (" ".join(each.split()) for each in re.findall(r"^\w[^;{]*\);", code, re.M))
    yield from re.findall(r"LMCAST_\w+ = -?\d+", code)
    for body in re.findall(r"(?:struct|enum) {([^=}]*)}", code):
        names = re.findall(r"(\w+)\s*(?:[,;]|$)", body)
        yield from (f"lmcast.h member {index}: {name}" for index, name in enumerate(names))


def shown_words():
    """Return the words in the manual's code. A flag also counts as the keyword spelt like it."""
    spans = (re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S) for page in PAGES)
    code = " ".join(span for page in spans for span in page)
    words = {*re.findall(r"\w+", code), *re.findall(r"(?<![\w-])--?[a-z][\w-]*|/[\w/]*", code)}
    return words | {word[2:].replace("-", "_") for word in words if word.startswith("--")}


def is_shown(line, words):
    """Return whether the manual shows every name in a line of `interface`."""
    if re.match(r"op |LMCAST_|\w+\.h |.*\);$", line):  # all ops and all of the header are public
        return True
    line = re.sub(r"^(\w+ (key|option)|GET|POST|HEAD) |=.*|\d+: | is \w+$", "", line)
    return set(re.findall(r"[\w/-]+", line)) <= words


def test_the_pinned_interface_is_what_the_manual_shows():
    """Add a newly documented name to interface.txt. Removing one needs an upgrade step."""
    pinned, words = set((HERE / "interface.txt").read_text().splitlines()), shown_words()
    found = {line for line in interface() if is_shown(line, words)}
    assert sorted(pinned - found) == []
    assert sorted(found - pinned) == []


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda folder: folder.name)
def test_a_released_bundle_opens_whole_and_answers_as_it_did(folder, cli):
    expected = json.loads((HERE / f"answers-{folder.name[-1]}.json").read_text())
    open_bundle(folder).check_all()
    with lmcast.load(folder) as loaded:
        assert loaded.tokenize(expected["messages"]) == expected["ids"]
        found = loaded.logits(expected["ids"])[-1]
        assert relative_error(found, np.array(expected["logits"])) < 2e-2
        assert loaded.generate(expected["ids"], max_tokens=1).tokens == [found.argmax()]
    assert cli("plan", folder).returncode == 0


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda folder: folder.name)
def test_a_program_built_with_todays_header_runs_a_released_bundle(folder):
    result = subprocess.run([executable(EXAMPLE), folder, "3", "1", "2"], capture_output=True)
    assert (result.returncode, host.machine().replace("_", "-") in str(result.stderr)) == (0, True)


def test_a_released_recipe_gives_the_same_plan(tiny):
    manifest = manifest_of(tiny, {"recipe": HERE / "recipe-1.toml"})
    formats = {name: tensor.format for name, tensor in manifest.tensors.items()}
    assert (manifest.settings.context, manifest.settings.kv) == (64, "int8")
    assert formats["lm_head.weight"] == "f16"
    assert formats["model.layers.0.mlp.down_proj.weight"] == "nl4g32k"
    assert formats["model.layers.1.self_attn.q_proj.weight"] == "int5g64"


def test_a_released_chip_file_gives_the_same_machine(tiny):
    machine = read_chip(str(path := HERE / "chip-1.toml")).machine
    assert (machine.tiles, machine.l1, machine.l2, machine.l2_latency) == (16, 1 << 16, 4 << 20, 50)
    assert manifest_of(tiny, {"device": f"npu:{path}"}).device.reports
