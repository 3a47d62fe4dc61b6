"""Decoding images as a viewer shows them, and refusing what is no image."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lmcast import UsageError
from lmcast.images.decode import decode
from tests.vision import random_image

PHOTO = random_image(48, 32)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def shown(data):
    image = decode(data)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, np.fliplr), (3, lambda x: np.rot90(x, 2)), (6, np.rot90), (8, lambda x: np.rot90(x, -1))],
)
def test_exif_rotation_is_undone(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(stored(np.asarray(PHOTO))), exif=exif)
    assert np.array_equal(shown(data), PHOTO)


def test_transparency_lies_on_white():
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 200, 255], [0, 0, 0, 128]]], np.uint8)
    expected = [[[255, 255, 255], [0, 0, 200], [127, 127, 127]]]
    assert shown(saved(Image.fromarray(rgba))).tolist() == expected
    assert shown(saved(Image.fromarray(rgba[..., 2:]))).tolist()[0][::2] == expected[0][::2]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    palette.putpalette([9, 9, 9, 0, 0, 200])
    for format in ("PNG", "GIF"):
        assert shown(saved(palette, format, transparency=0)).tolist() == [expected[0][:2]]


def test_grey_of_any_depth_keeps_its_brightness():
    levels = np.array([[0, 1, 128, 255]])
    images = {
        "PNG": [levels.astype(np.uint8), (levels * 257).astype(np.uint16)],
        "TIFF": [(levels * 257).astype(">u2"), (levels / 255).astype(np.float32)],
        "PPM": [(levels * 257).astype(np.uint16)],
    }
    for format, arrays in images.items():
        for array in arrays:
            assert np.array_equal(
                shown(saved(Image.fromarray(array), format)), levels[..., None].repeat(3, 2)
            )


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(format):
    flat = Image.new("RGB", (16, 16), (200, 40, 90))
    assert np.abs(shown(saved(flat.convert("CMYK"), format)) - flat).max() <= 2


def png_header(width, height):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"just some words", "not an image"),
        (b"", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (saved(PHOTO, "JPEG")[:-200], "cut off"),
        (saved(PHOTO)[:-200], "cut off"),
        (png_header(16_000, 16_000), "16,000 × 16,000 pixels"),
        (png_header(50_000_000, 1), "along a side"),
        (png_header(16_320, 12_240), "cut off"),  # a phone's 200 megapixels pass the limit
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, content, cause):
    (tmp_path / "photo.jpg").write_bytes(content)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UsageError, match=rf"photo\.jpg.*{cause}"):
        decode(tmp_path / "photo.jpg")
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.com/a.png", "fetches no"),
        ("data:image/png,abc", "base64"),
        (5, "not int"),
        (".", "directory"),
    ],
)
def test_what_is_no_file_is_refused(source, cause):
    with pytest.raises(UsageError, match=cause):
        decode(source)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"garbage!", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_exif_is_passed_over(format, exif):
    found = shown(saved(PHOTO, format, exif=b"Exif\0\0" + exif))
    assert np.array_equal(found, shown(saved(PHOTO, format)))


def test_an_orientation_counts_beside_a_tag_of_the_wrong_type():
    orientation, resolution = (0x112, 3, 1, 6), (0x11A, 2, 4, 0x616161)
    tags = b"".join(struct.pack("<HHII", *tag) for tag in (orientation, resolution))
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4)
    assert np.array_equal(shown(saved(PHOTO, exif=exif)), np.rot90(np.asarray(PHOTO), -1))


def test_a_phones_heic_is_turned_once():
    """The file has a red half left of a blue half, and says to turn it clockwise."""
    found = shown(Path(__file__).with_name("turned.heic").read_bytes())
    assert found.shape == (96, 64, 3)
    assert np.abs(found[[10, 85], 30] - [[220, 30, 30], [30, 30, 220]]).max() < 8
