"""Decodes an image as a viewer would show it: upright, in 8-bit RGB, on a white background."""

import base64
import contextlib
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pi_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from lmcast.errors import UsageError
from lmcast.files import expanded, refuse_lfs_pointer

# Above the 16,320 × 12,240 of a 200-megapixel phone. Decoding takes 4 bytes a pixel, or more.
MOST_PIXELS = 250_000_000
LONGEST_SIDE = 1_000_000

# Pillow knows others, and opens one of them by running Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
pi_heif.register_heif_opener()

# For each of EXIF's orientations, what turns the stored pixels upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_LIMIT_LOCK = threading.Lock()


def decode(source: object, most_pixels: int = MOST_PIXELS) -> Image.Image:
    """Decode a path, a `data:` URL, a file's bytes or a Pillow image. Nothing is downloaded."""
    name, file = _locate(source)
    try:
        with contextlib.ExitStack() as held:
            if not isinstance(file, Image.Image):
                with _no_pillow_limit():
                    Image.init()
                    formats = [format for format in FORMATS if format in Image.OPEN]
                    file = held.enter_context(Image.open(file, formats=formats))
            pixels = file.width * file.height
            if not 0 < pixels <= most_pixels or max(file.size) > LONGEST_SIDE:
                raise UsageError(
                    f"{name} has {file.width:,} × {file.height:,} pixels; lmcast takes from 1 to "
                    f"{most_pixels:,} in all, and {LONGEST_SIDE:,} along a side"
                )
            if pixels > (Image.MAX_IMAGE_PIXELS or 0):  # some decoders check it again
                held.enter_context(_no_pillow_limit())
            file.load()
            return _on_white(_upright(file))
    except UsageError:
        raise
    except UnidentifiedImageError as cause:
        if isinstance(file, Path):
            with file.open("rb") as content:
                refuse_lfs_pointer(file, content.read(64), UsageError)
        raise UsageError(
            f"{name} is not an image, or is cut off in its header; "
            f"lmcast reads {', '.join(FORMATS)}"
        ) from cause
    except MemoryError:
        raise
    except Exception as cause:  # Pillow's decoders fail in many ways
        if isinstance(cause, OSError) and cause.strerror:
            raise UsageError(f"cannot read {name}: {cause.strerror}") from cause
        raise UsageError(f"{name} is cut off or damaged: {cause}") from cause


def _locate(source: object) -> tuple[str, Path | io.BytesIO | Image.Image]:
    """Return what error messages call the source, and where its data is."""
    if isinstance(source, Image.Image):
        return "the image", source
    if isinstance(source, bytes):
        return "the image", io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"an image is a path, a data URL, bytes or a Pillow image, not {type(source).__name__}"
        )
    text = os.fspath(source)
    if text[:8].lower().startswith(("http://", "https://")):
        raise UsageError("lmcast fetches no images; download it, and give its path or a data URL")
    if text[:5].lower() != "data:":
        return text, expanded(text)
    header, _, data = text.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return "the image's data URL", io.BytesIO(
                base64.b64decode("".join(data.split()) + "==")
            )
    except ValueError:
        pass
    raise UsageError("the image's data URL is not valid base64")


@contextlib.contextmanager
def _no_pillow_limit() -> Iterator[None]:
    """Lift Pillow's limit on pixels, which is lower than lmcast's, within the block.

    The limit is global to the process, so keep the block short.
    """
    with _LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _upright(image: Image.Image) -> Image.Image:
    """Return a copy that is turned as its EXIF says. As in a viewer, damaged EXIF says nothing.

    Pillow's `exif_transpose` would also write the EXIF again, which fails on any one bad tag.
    """
    turn = None
    with contextlib.suppress(Exception):
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if turn is None else image.transpose(turn)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_grey_bytes(image)).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey_bytes(image: Image.Image) -> np.typing.NDArray[np.uint8]:
    """Scale integer or float grey levels to bytes, where Pillow would clip them at 255.

    Only the 16-bit modes say which value is white. For the others it is inferred from the values.
    """
    values = np.nan_to_num(np.asarray(image, np.float32))
    whites = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
    white = next((white for white in whites if values.max() <= white), 65535)
    values[values == image.info.get("transparency")] = white
    return np.asarray(np.rint(np.clip(values * (255 / white), 0, 255)), np.uint8)
