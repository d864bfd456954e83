"""Image files, as cameras and editors save them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import ExtendError

MAX_IMAGE_BYTES = 2**30
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# Any other file must be an image, so that none is left out unnoticed.
SIDECARS = {".aae", ".csv", ".db", ".html", ".ini", ".json", ".md", ".tsv", ".txt", ".xml", ".xmp", ".yaml", ".yml"}


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without those that file managers and editors leave."""
    entries = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir", "Icon\r")))
    return sorted(path for path in entries if path.suffix.lower() not in SIDECARS or path.is_dir())


def image_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    above |= {folder.resolve()}
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:  # a link may lead back up
            yield from image_files(path, above)


@contextmanager
def large_images() -> Iterator[None]:
    """Pillow warns at half of the size that it refuses, and phones take such photos."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        yield


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        if not path.is_file():
            raise OSError("there is no such file")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise OSError("it is over the limit of 1 GiB")
        Image.init()
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.mode in ("F", "LAB"):
                raise OSError(f"its pixels, of mode {image.mode}, have no known range")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "it is not an image of a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ExtendError(
            f"Cannot read {str(path)!r}: {str(cause).rstrip('.')}. Remove it, or save it again as a JPEG or PNG."
        ) from None


def problem(path: Path) -> str | None:
    """Why an image cannot be read, found with as little decoding as will show a file that was cut short."""
    try:
        with _opened(path) as image:
            if image.format == "PNG":
                image.verify()
            else:
                image.draft("L", (1, 1))
                image.load()
    except ExtendError as error:
        return str(error)
    return None


def read_image(path: Path) -> Image.Image:
    """An upright RGB image, as a viewer shows it."""
    with large_images(), _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to white
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
