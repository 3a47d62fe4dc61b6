"""Saves a prompt's computed state to a file, and puts such a file into the prefix cache.

`docs/contributing/bundle-format.md` describes the file, which C reads and writes too.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from lmcast.bundle.manifest import Manifest
from lmcast.bundle.sizes import state_tensors
from lmcast.errors import LmcastError, UsageError
from lmcast.files import path_in_errors, writing
from lmcast.formats import Array
from lmcast.ir.entry_points import OutputName
from lmcast.ir.filler import Conditioning
from lmcast.native.checksum import Checksum
from lmcast.outputs.drafts import drafting, sync
from lmcast.runtime import sequence as sequences
from lmcast.runtime.prompts import EncodedPrompt, require_task
from lmcast.runtime.runner import Runner
from lmcast.runtime.sequence import PREFIX_BLOCK

_MAGIC, _VERSION = b"lmcstate", 1
_HEADER, _READ_SIZE = struct.Struct("<8s8Q"), 1 << 20

# A later prompt may differ from this one in so many last tokens, which open the answer.
_OPENING_TOKENS = 16


class _Header(NamedTuple):
    magic: bytes
    version: int
    identity: int
    adapter: int
    is_long: int
    length: int
    computed: int
    skips_thought: int = 0
    chat_bytes: int = 0


class _Saving:
    """A request that computes the first tokens of a prompt, and then writes their state."""

    def __init__(self, runner: Runner, prompt: EncodedPrompt, length: int, file: BinaryIO) -> None:
        self.sequence = sequences.Sequence(prompt.tokens[:length], adapter=prompt.adapter)
        self.conditioning, self.outputs = (
            Conditioning(prompt.adapter),
            frozenset({OutputName.LOGITS}),
        )
        self.error: LmcastError | None = None
        self.failure: OSError | None = None
        self.done, self._runner, self._prompt, self._file = not length, runner, prompt, file
        if self.done:
            self._write([])

    def take(self, first: int, count: int) -> None:
        """Write the state, now that the last row is computed. The results are of no use here."""
        slot, length = self.sequence.slot or 0, len(self.sequence.tokens)
        self.done = True
        self._write([m.blocks_read(slot, length) for m in self._runner.engine.scheduler.managers])

    def _write(self, blocks: list[list[int]]) -> None:
        sequence, tokens, checksum = self.sequence, self._prompt.tokens, Checksum()
        lengths = len(tokens), len(sequence.tokens)
        identity = self._runner.identity
        header = _Header(_MAGIC, _VERSION, identity, sequence.adapter, sequence.long_rope, *lengths)
        parts = (block.tobytes() for block in _blocks(self._runner, blocks))
        try:  # this may be the thread of another request, which must not fail for it
            for part in chain([_HEADER.pack(*header), np.array(tokens, "<i4").tobytes()], parts):
                self._file.write(checksum.add(part))
            self._file.write(checksum.sum.to_bytes(8, "little"))
        except OSError as failure:
            self.failure = failure


def save_state(runner: Runner, prompt: EncodedPrompt, path: Path) -> None:
    """Compute a prompt, and write its state to a file that only its owner can read."""
    manifest = runner.manifest
    _require_state_here(manifest)
    if prompt.placed:
        raise UsageError("a prompt with images or embeddings cannot be saved")
    _require_replaceable(path)
    length = max(0, len(prompt.tokens) - (_OPENING_TOKENS if manifest.has_resume_points else 1))
    with writing(path), drafting(path.parent) as folder:
        (draft := folder / "state").touch(0o600)
        with draft.open("wb") as file:
            request = _Saving(runner, prompt, length - length % PREFIX_BLOCK, file)
            runner.finish([request])
        if error := request.error or request.failure:
            raise error
        sync(draft)
        draft.replace(path)


def load_state(runner: Runner, path: Path) -> list[int]:
    """Put a file's state into the prefix cache, and return its tokens."""
    manifest, engine = runner.manifest, runner.engine
    _require_state_here(manifest)
    if not path.is_file():
        raise UsageError(f"cannot read {path}: there is no such file")
    with path_in_errors(path), path.open("rb") as file:
        header = _checked_header(file, path, runner.identity)
        if header.length > (context := manifest.settings.context):
            raise UsageError(f"{path} has {header.length} tokens, and the context is {context}")
        file.seek(_HEADER.size)
        tokens = np.frombuffer(file.read(4 * header.length), "<i4").tolist()
        start = file.seek(4 * (header.length % 2) + header.chat_bytes, os.SEEK_CUR)
        sequence = sequences.Sequence(
            tokens, adapter=header.adapter, long_rope=bool(header.is_long)
        )
        with engine.adopting(sequence.keys(header.computed)) as taken:
            blocks = list(_blocks(runner, taken))
            if start + sum(-(-block.nbytes // 8) * 8 for block in blocks) + 8 != _size(file):
                raise UsageError(f"{path} is damaged")
            for block in blocks:
                file.readinto(block.data)
                file.read(-block.nbytes % 8)
    return list(tokens)


def _checked_header(file: BinaryIO, path: Path, identity: int) -> _Header:
    """Read a whole file, and return its header if it is undamaged and this bundle's."""
    header = _Header(*_HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0")))
    if header.magic != _MAGIC:
        raise UsageError(f"{path} is not a saved state")
    checksum, end = Checksum(), _size(file) - 8
    for start in range(file.seek(0), end, _READ_SIZE):
        checksum.add(file.read(min(_READ_SIZE, end - start)))
    is_whole = file.read() == checksum.sum.to_bytes(8, "little")
    has_parts = _HEADER.size + 4 * header.length + header.chat_bytes <= end
    if not (is_whole and has_parts and header.computed <= header.length):
        raise UsageError(f"{path} is damaged")
    if header.version != _VERSION:
        raise UsageError(f"{path} is from a later release; upgrade lmcast")
    if header.identity != identity:
        raise UsageError(f"{path} was saved from another bundle")
    return header


def _size(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def _blocks(runner: Runner, numbers: Sequence[list[int]]) -> Iterator[Array]:
    """Yield the bytes of some blocks in the file's order, given their numbers for each kind."""
    kinds = runner.manifest.state
    for name, state in state_tensors(runner.manifest).items() if numbers else ():
        blocks = runner.local.session.bytes_of(name).reshape(state.blocks, -1)
        yield from (blocks[number] for number in numbers[kinds.index(state)])


def _require_state_here(manifest: Manifest) -> None:
    require_task(manifest, "generate")
    if manifest.shard or (manifest.device and manifest.device.buffers.get("state")):
        raise UsageError("state on a device or in shards cannot be saved or loaded")


def _require_replaceable(path: Path) -> None:
    if path.is_file():
        with path_in_errors(path), path.open("rb") as file:
            if _MAGIC.startswith(file.read(len(_MAGIC))):
                return
    if path.exists():
        raise UsageError(f"{path} exists and is not a saved state, so it is left alone")
