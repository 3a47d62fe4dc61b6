"""Checks the manual against the product: its examples, its links and the messages that it quotes.

The examples run with tiny checkpoints in place of the models that they name.
"""

import ast
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import lmcast
from lmcast.cli import COMMANDS, application
from lmcast.cli.shared import with_optional_values
from lmcast.devices.npu import chip
from lmcast.export.gguf import export_gguf
from lmcast.native.library import native_files
from lmcast.runtime.model import Options
from tests.adapters import write_adapter
from tests.checkpoints import write_llama
from tests.genai import write_genai
from tests.marks import slow
from tests.native import unoptimised
from tests.pooling import write_pooler
from tests.serving import serving
from tests.vision import random_image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CONTRIBUTOR_PAGES = sorted(ROOT.glob("docs/contributing/*.md"))
APP = application(COMMANDS)
CLI = typer.main.get_command(APP)


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


def provide(name, example, tiny, family):
    """Create the file `name`, if it is one that an example expects its reader to have."""
    if "--type" in example and name.startswith("HuggingFaceTB/"):
        write_llama(Path(name), hidden_size=96, intermediate_size=96)  # whole GGUF blocks
    elif name.startswith("HuggingFaceTB/") or name in ("SOURCE", "MODEL", "checkpoint"):
        shutil.copytree(family("idefics3") if "VLM" in name else tiny, name)
    elif name.startswith("sentence-transformers/") and "lmcast embed" in example:
        write_pooler(Path(name), "bert")
    elif name == "smol" and "lmcast compile" not in example and "lmcast verify" in example:
        lmcast.compile(tiny, name)
    elif name.startswith("ibm-granite/"):
        shutil.copytree(family("granite-moe"), name)
    elif name.endswith(".gguf") or name == "BLOB":
        export_gguf(str(tiny), Path(name), "F16", {}, False)
    elif name.endswith("-onnx/"):
        write_genai(Path("its-source"), Path(name))
    elif name == "adapters/support":
        base = write_llama(Path("base"), hidden_size=96, intermediate_size=96, head_dim=16)
        write_adapter(base, name, target_modules="all-linear")
    elif name.startswith("adapters/"):
        write_adapter(tiny, name, target_modules=["q_proj"])
    elif name in ("held-out.txt", "training.txt"):
        Path(name).write_text("Some words to read. " * 9)
    elif name == "task.jsonl":
        Path(name).write_text(
            re.search(r"```json\n(.*?)```", (ROOT / "docs/eval.md").read_text(), re.S)[1]
        )
    elif name == "photo.jpg":
        random_image(40, 30).save(name)
    elif name in ("start.txt", "requests.jsonl", "passages.txt"):
        Path(name).write_text("Once")
    elif name in ("config.json", "mine.toml"):
        shipped = Path(chip.__file__).with_name("chips") / "small.toml"
        shutil.copy(tiny / name if name == "config.json" else shipped, name)


def run_command(words):
    quick = {"run": ["-n", "4"], "serve": ["--port", "0"]}.get(words[0], [])
    assert not CLI.main(with_optional_values(words + quick, APP), standalone_mode=False)


def check_synopsis(line):
    known = {flag for option in CLI.commands[line.split()[1]].params for flag in option.opts}
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)) <= known


# The pages whose examples compile the most, which are run in the slow suite.
SLOW_PAGES = "gpus", "embeddings", "quantisation", "sources", "fine-tunes", "distributed"


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.stem in SLOW_PAGES else page for page in PAGES if blocks(page)],
    ids=lambda page: page.stem,
)
@unoptimised()
def test_the_examples_run(page, tiny, family, built, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Hello\n"))))
    monkeypatch.setattr("lmcast.server.listen.serve", lambda *_: None)
    for language, text in blocks(page):
        if "opencl" in text:
            request.getfixturevalue("opencl")
        for name in re.findall(r"(?<!-o )(?<![\w./-])[\w./-]+", text):
            if not Path(name).exists():
                provide(name, text, tiny, family)
        if language == "sh":
            for line in (line for line in text.splitlines() if line.startswith("lmcast ")):
                is_synopsis = "[" in line
                check_synopsis(line) if is_synopsis else run_command(shlex.split(line, True)[1:])
        elif "openai" in text:
            with serving(built("qwen2", "f32", chunk=50), key="none") as server:
                exec(text.replace("8000", str(server.port)), {})
        else:
            model = lmcast.load(built("idefics3", "f32", chunk=50))
            exec(text, {"lmcast": lmcast, "model": model, "prompt": "Hello"})


@pytest.mark.parametrize("page", PAGES + CONTRIBUTOR_PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"


def test_every_option_is_in_the_manual():
    manual = " ".join(page.read_text() for page in PAGES)
    words = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", manual))
    for name, command in CLI.commands.items():
        for option in (param for param in command.params if param.opts[0].startswith("-")):
            assert words & set(option.opts), f"lmcast {name} {option.opts[0]}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)\)", (ROOT / "README.md").read_text()))
    pages = {page.relative_to(ROOT).as_posix() for page in PAGES + CONTRIBUTOR_PAGES}
    assert pages - linked == {"README.md"}


def test_every_public_name_is_in_the_python_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs/python.md").read_text()))
    members = [name for name in vars(lmcast.Model) if not name.startswith("_")]
    assert {*lmcast.__all__, *members, *Options.__annotations__} - words == set()


def test_every_quoted_error_message_is_in_the_source():
    """A quotation has "…" where the message has a variable, so each part is looked for alone."""
    strings = "\n".join(
        node.value
        for path in Path(lmcast.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    strings += "".join(native_files().values())
    tables = (ROOT / "docs/errors.md").read_text().partition("| Message |")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    messages = re.findall(r"`(.*?)`", first_cells)
    parts = [part.strip(" ,") for message in messages for part in message.split("…")]
    assert parts
    assert [part for part in parts if part not in strings] == []
