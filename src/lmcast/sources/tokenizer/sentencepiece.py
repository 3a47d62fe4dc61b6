"""Reads SentencePiece's `tokenizer.model`, which older checkpoints have with no `tokenizer.json`.

The numbers of the fields are those of SentencePiece's `sentencepiece_model.proto`.
"""

import struct
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmcast.errors import SourceError
from lmcast.files import refuse_lfs_pointer
from lmcast.sources.folder import Folder

MODEL_FILE = "tokenizer.model"

_SPACE = "▁"
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # the fields of the model
_TEXT, _SCORE, _KIND = 1, 2, 3  # of a piece
_ALGORITHM, _BYTE_FALLBACK = 3, 35  # of the trainer's settings
_CHARSMAP, _DUMMY_PREFIX, _TRIMS_SPACES = 2, 3, 4  # of the normalizer's settings
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # the kinds of piece
_BPE = 2  # the algorithm


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int


def read_sentencepiece(folder: Folder, legacy: bool) -> Tokenizer | None:
    """Return the tokenizer in a folder's `tokenizer.model`, or None if that is no BPE model.

    With `legacy`, a space is put after each special token too, and not only before the text.
    """
    from google.protobuf.message import DecodeError

    path = folder.file(MODEL_FILE).path
    try:
        refuse_lfs_pointer(path, content := path.read_bytes(), SourceError)
    except OSError as cause:
        raise SourceError(f"cannot read {path}: {cause.strerror}") from cause
    try:
        fields = _fields(content)
        trainer, spec = (dict(_fields(dict(fields)[n])) for n in (_TRAINER, _NORMALIZER))
        pieces = [_piece(data) for number, data in fields if number == _PIECES]
    except (DecodeError, KeyError, TypeError, ValueError, struct.error):
        return None
    if trainer.get(_ALGORITHM) != _BPE:
        return None

    scores = {piece.text: piece.score for piece in pieces if piece.kind == _NORMAL}
    model = models.BPE(
        {piece.text: id for id, piece in enumerate(pieces)},
        merges_by_score(scores, scores),
        unk_token=next((piece.text for piece in pieces if piece.kind == _UNKNOWN), None),
        fuse_unk=True,
        byte_fallback=bool(trainer.get(_BYTE_FALLBACK)),
    )
    tokenizer = Tokenizer(model)
    _normalise(tokenizer, spec, legacy)
    whole = (piece for piece in pieces if piece.kind in (_UNKNOWN, _CONTROL, _USER_DEFINED))
    tokenizer.add_tokens(
        [AddedToken(p.text, normalized=False, special=p.kind != _USER_DEFINED) for p in whole]
    )
    return tokenizer


def merges_by_score(scores: Mapping[str, float], tokens: Container[str]) -> list[tuple[str, str]]:
    """Return the merges of two `tokens` that make the pieces which have `scores`, in their order.

    SentencePiece joins whichever two neighbours make the piece with the highest score.
    """
    ranked = [
        (-score, -len(piece), -cut, piece[:cut], piece[cut:])
        for piece, score in scores.items()
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in tokens and piece[cut:] in tokens
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _normalise(tokenizer: Tokenizer, spec: Mapping[int, Any], legacy: bool) -> None:
    """Give a tokenizer the model's handling of characters and spaces, and its decoder."""
    has_prefix, charsmap = spec.get(_DUMMY_PREFIX, True), spec.get(_CHARSMAP)
    steps: list[normalizers.Normalizer] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if spec.get(_TRIMS_SPACES, True):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if has_prefix and legacy:
        steps.append(normalizers.Prepend(_SPACE))
    elif has_prefix:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", split=False)
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    undoing = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(undoing + [decoders.Strip(" ", left=1)] * has_prefix)


def _piece(data: bytes) -> _Piece:
    fields = dict(_fields(data))
    (score,) = struct.unpack("<f", struct.pack("<I", fields.get(_SCORE, 0)))
    return _Piece(str(fields[_TEXT], "utf-8"), score, fields.get(_KIND, _NORMAL))


def _fields(data: bytes) -> Iterable[tuple[int, Any]]:
    """Return each field of a protocol buffer by its number, as an integer or as bytes."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(data))]
