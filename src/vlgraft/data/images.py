"""Decodes an image file to the pixels that a viewer would show."""

from contextlib import suppress
from os import PathLike
from typing import BinaryIO

import numpy as np
import xxhash
from PIL import ExifTags, Image

from vlgraft.data.limits import MAX_PIXELS

PICTURE_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def load_image(path: str | PathLike[str] | BinaryIO) -> Image.Image:
    """The upright RGB image that training and inference both use. Transparency shows white."""
    with _open(path) as file:
        return as_shown(file)


def as_shown(file: Image.Image) -> Image.Image:
    file.load()
    # Pillow's `exif_transpose` also rewrites the other tags, and fails on a damaged one.
    turn = UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    image = file.copy() if turn is None else file.transpose(turn)
    if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
        # Pillow would clip 16-bit grey at 255, which turns nearly everything white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no agreed white. Save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _open(path: str | PathLike[str] | BinaryIO) -> Image.Image:
    """Reads only the header, so that a small file cannot ask for gigabytes."""
    with suppress(Image.DecompressionBombError):
        file = Image.open(path)
        if file.width * file.height <= MAX_PIXELS:
            return file
        file.close()
    raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")


def pixel_digest(image: Image.Image) -> str:
    return xxhash.xxh3_128_hexdigest(image.tobytes(), seed=image.width)
