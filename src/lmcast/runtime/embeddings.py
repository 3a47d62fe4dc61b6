"""The parts of a prompt that reach the model as embeddings, and not as tokens."""

import hashlib
from dataclasses import dataclass

import numpy as np

from lmcast.errors import UsageError
from lmcast.formats import Array


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """An image that has been run through the image tower, as `Model.encode_image` returns it.

    A prompt takes it wherever it takes an image, so the tower can run in another process or on
    another machine.

    - `embeddings` is float32 of shape [tokens, the text model's width]. In a model with
      deep-stack features, each row goes on with those, and so is several times as wide.
    - `size` is the image's width and height in pixels, from which its tiling follows.
    """

    embeddings: Array
    size: tuple[int, int]


@dataclass(eq=False)
class EmbeddingSource:
    """Rows of embeddings, with a digest that stands for them in the prefix cache."""

    digest: bytes
    rows: Array | None

    @property
    def embeddings(self) -> Array:
        """The rows, which must exist by now."""
        assert self.rows is not None
        return self.rows

    @property
    def columns(self) -> int:
        """The width of the grid in which the rows lie for M-RoPE, or 0 if they count as text."""
        return 0


@dataclass(frozen=True)
class PlacedEmbeddings:
    """`count` rows of a source, from `offset`, which stand in a prompt from position `start`."""

    start: int
    count: int
    source: EmbeddingSource
    offset: int = 0

    @property
    def embeddings(self) -> Array:
        return self.source.embeddings[self.offset : self.offset + self.count]


def checked_rows(values: object, width: int) -> Array:
    """Return embeddings as a float32 copy, or raise UsageError for a bad shape or value."""
    try:
        rows = np.asarray(values)
    except ValueError as cause:
        raise UsageError("the rows of the embeddings differ in length") from cause
    if rows.ndim != 2 or rows.shape[1] != width or not np.can_cast(rows.dtype, np.float64):
        raise UsageError(
            f"embeddings are floats of shape [tokens, {width}], "
            f"not {rows.dtype} of {list(rows.shape)}"
        )
    with np.errstate(over="ignore"):
        rows = np.array(rows, np.float32, order="C")
    if not np.isfinite(rows).all():
        raise UsageError("the embeddings hold NaN or infinity")
    return rows


def digest_of(form: object, values: bytes | memoryview) -> bytes:
    """Return a cryptographic hash, so that nobody can make an input that is taken for another.

    The `repr` of `form` must hold everything else that decides what the values mean.
    """
    digest = hashlib.sha256(repr(form).encode() + b"\0")
    digest.update(values)
    return digest.digest()
