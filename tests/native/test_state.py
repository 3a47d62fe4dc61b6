"""Rewinding a sequence, and saving its state, from C and from Python."""

import ctypes
import shutil

import numpy as np
import pytest

import lmcast
from tests.checkpoints import random_ids
from tests.native import calls
from tests.native.calls import Native
from tests.runtime.test_resume_points import Counting

IDS = random_ids(200)
KINDS = ["gemma4-small", "lfm2", "phi3", "qwen3.5"]


@pytest.mark.parametrize("case", KINDS)
def test_a_rewound_sequence_gives_the_logits_of_a_new_one(built, case):
    native = Native(bundle := built(case, "f32", chunk=50))
    expected = lmcast.load(bundle).logits
    for length, added in ((0, IDS), (199, []), (120, IDS[:9]), (20, IDS[5:9])):
        assert native.call("rewind", length) == native.feed(added) == 0
        assert not native.call("logits")
        assert np.array_equal(native.step(), expected(IDS[:length] + added)[-1])
    assert native.call("rewind", 25) == calls.BAD_ARGUMENT


@pytest.mark.parametrize("case", KINDS)
def test_c_and_python_go_on_from_each_others_state_without_computing_it(built, case, tmp_path):
    bundle, from_c, from_python = built(case, "f32", chunk=50), tmp_path / "c", tmp_path / "python"
    native, model = Native(bundle, profile=1), lmcast.load(bundle)
    native.feed(IDS[:180])
    logits, cold = native.step(), native.steps()
    assert native.call("save_state", bytes(from_c)) == 0
    assert np.array_equal(native.step(), logits)
    model.save_state(IDS[:180], from_python)
    expected = model.generate(IDS, max_tokens=1, logprobs=1)
    for path in (from_c, from_python):
        assert path.stat().st_mode & 0o077 == 0
        native, fresh = Native(bundle, profile=1), lmcast.load(bundle)
        assert native.call("load_state", bytes(path)) == 0 and native.info.length == 180
        assert np.array_equal(native.step(), logits) and native.steps() == cold / 4
        assert fresh.load_state(path) == IDS[:180]
        counting = fresh._runner.engine.wrap_executor(Counting)
        assert fresh.generate(IDS, max_tokens=1, logprobs=1).logprobs == expected.logprobs
        assert counting.rows == len(IDS) - 160


def test_a_conversation_is_saved_with_its_state(compiled, tmp_path):
    native, other = Native(compiled()), Native(compiled())
    native.start("Be brief. " * 9), native.chat("Hello", max_tokens=5)
    assert native.call("save_state", path := bytes(tmp_path / "state")) == 0
    assert other.call("load_state", path) == 0 and other.info.turns == 1
    assert other.chat("And?", max_tokens=9) == native.chat("And?", max_tokens=9)


def test_a_bad_file_is_refused_and_changes_nothing(compiled, model, tmp_path):
    native, path = Native(compiled()), tmp_path / "state"
    native.feed(IDS[:9])
    logits = native.step()
    model.save_state(IDS, path)
    good = path.read_bytes()
    lmcast.load(compiled("f32")).save_state(IDS, path)
    flipped = (good[:at] + bytes([good[at] ^ 128]) + good[at + 1 :] for at in (47, 71, 99, -20))
    for content, words in (
        (path.read_bytes(), "another bundle"),
        (b"", "not a saved state"),
        *((each, "damaged") for each in (good[:20], good[:-8], good + b"\0", *flipped)),
    ):
        path.write_bytes(content)
        assert native.call("load_state", bytes(path)) == calls.BAD_STATE
        assert words in native.error(calls.BAD_STATE) and np.array_equal(native.step(), logits)
        with pytest.raises(lmcast.UsageError, match=words):
            model.load_state(path)
    path.write_bytes(good)
    assert Native(compiled(), context=64).call("load_state", bytes(path)) == calls.FULL


def test_saving_replaces_nothing_but_a_saved_state(compiled, model, tmp_path):
    native, path = Native(compiled()), tmp_path / "notes.txt"
    path.write_text("My notes")
    for taken in (path, tmp_path):
        assert native.call("save_state", bytes(taken)) == calls.UNWRITABLE
        with pytest.raises(lmcast.UsageError, match="left alone"):
            model.save_state(IDS, taken)
    assert path.read_text() == "My notes" and list(tmp_path.iterdir()) == [path]


def test_a_damaged_table_is_refused_even_while_another_handle_is_open(bundle, tmp_path):
    first, copy = Native(bundle), shutil.copytree(bundle, tmp_path / "copy")
    content = bytearray((copy / "native.bin").read_bytes())
    content[7] ^= 128  # the highest bits of two words, which a plain sum would miss
    content[15] ^= 128
    (copy / "native.bin").write_bytes(content)
    assert first.library.lmcast_open(bytes(copy), 1, ctypes.byref(first.model)) == calls.DAMAGED
    assert first.tokenize("a") == [64]
