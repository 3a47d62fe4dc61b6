"""Random texts, damaged tables and damaged state files, under the sanitizers."""

import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import normalizers

import lmcast
from lmcast.native.library import native_files
from lmcast.native.text.check import TOKENIZER_UNITS
from lmcast.native.text.tokenizer import tokenizer_tables
from tests.chat.templates import FAMILIES
from tests.checkpoints import editing_json
from tests.native import require
from tests.native.test_tokenizer import REAL, real, small

_MOST_SECONDS = 600
_COMPILER = "gcc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


@pytest.mark.parametrize("rounds", [150, pytest.param(10**9, marks=pytest.mark.slow)])
def test_no_input_trips_a_sanitizer(family, tmp_path, monkeypatch, rounds):
    require(shutil.which("gcc"), "gcc")
    source = shutil.copytree(family("lfm2"), tmp_path / "source")
    with editing_json(source / "tokenizer_config.json") as settings:
        settings["chat_template"] = FAMILIES["xml"].template
    (script := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {" ".join(_COMPILER)} "$@" -O0\n')
    script.chmod(0o755)
    tokenizers = [small(normalizer=normalizers.NFKC()), *map(real, REAL)]
    tables = [tmp_path / f"{index}.tables" for index in range(len(tokenizers))]
    for path, tokenizer in zip(tables, tokenizers, strict=True):
        path.write_bytes(tokenizer_tables(tokenizer))
    with monkeypatch.context() as patch:  # this process cannot load such code
        patch.setenv("CC", str(script))
        patch.setattr("lmcast.compiler.libraries.Libraries._check", lambda *_: None)
        patch.setattr("lmcast.compiler.standalone_text.check_tables", lambda *_: None)
        bundle = lmcast.compile(source, tmp_path / "out", quant="f32", chunk=20, context=200)

    for name, text in native_files().items():
        (tmp_path / name).write_text(text)
    units = (f"{name}.c" for name in (*TOKENIZER_UNITS, "files"))
    sources = Path(__file__).with_name("text_fuzz.c"), *units
    linking = "-L", bundle, "-llmcast", f"-Wl,-rpath,{bundle}"
    subprocess.run([*_COMPILER, "-O1", "-I.", *sources, *linking], cwd=tmp_path, check=True)
    command = "setarch", "-R", tmp_path / "a.out", bundle, str(rounds), str(_MOST_SECONDS), *tables
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not result.returncode and not result.stderr, result.stderr
    assert int(result.stdout) >= 150
    print(f"{result.stdout.strip()} rounds")
