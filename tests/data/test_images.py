"""Photos as cameras and editors save them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightning_extend.data import images

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.stack([GREY] * 3, -1)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(RGB)), {"exif": exif}


FORMS = {
    "grey.png": lambda: (Image.fromarray(GREY), {}),
    "rgba.png": lambda: (Image.fromarray(RGB).convert("RGBA"), {}),
    "palette.gif": lambda: (Image.fromarray(GREY).convert("P"), {}),
    "sixteen.png": lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {}),
    "sixteen.tiff": lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {}),
    "cmyk.tiff": lambda: (Image.fromarray(RGB).convert("CMYK"), {}),
    "misnamed.JPG": lambda: (Image.fromarray(RGB), {"format": "PNG"}),
    "rotated.png": rotated,
}


@pytest.mark.parametrize("name", FORMS)
def test_saved_forms_give_the_clean_pixels(name):
    image, options = FORMS[name]()
    image.save(name, **options)
    assert images.problem(Path(name)) is None
    assert np.array_equal(images.read_image(Path(name)), RGB)


def test_transparency_is_white_whatever_lies_under_it():
    Image.new("RGBA", (2, 2), (9, 200, 9, 0)).save("a.png")
    assert (np.asarray(images.read_image(Path("a.png"))) == 255).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_file_cut_short_is_found(suffix):
    path = Path(f"a.{suffix}")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    assert path.name in images.problem(path)


def test_limits_are_checked_before_decoding():
    Image.new("L", (1, 1)).save("wide.png")
    data = Path("wide.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    Path("wide.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert "400000000 pixels" in images.problem(Path("wide.png"))
    with Path("big.png").open("wb") as file:
        file.truncate(images.MAX_IMAGE_BYTES + 1)
    assert "1 GiB" in images.problem(Path("big.png"))


def test_only_what_tools_leave_behind_is_skipped():
    for name in [
        "a/1.jpg",
        "a/deep/2.HEIC",
        "a/.DS_Store",
        "a/._1.jpg",
        "a/Thumbs.db",
        "__MACOSX/a/x.jpg",
        "LICENSE.txt",
    ]:
        Path("root", name).parent.mkdir(parents=True, exist_ok=True)
        Path("root", name).touch()
    Path("root/a/loop").symlink_to(Path("root").resolve())
    assert [path.as_posix() for path in images.image_files(Path("root"))] == ["root/a/1.jpg", "root/a/deep/2.HEIC"]
