"""Decodes an image file to the pixels that a viewer would show."""

from os import PathLike

import numpy as np
import xxhash
from PIL import Image, ImageOps

# What Pillow raises for a file that is missing, damaged, of no known format or too large.
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def load_image(path: str | PathLike[str]) -> Image.Image:
    """The upright RGB image that training and inference both use. Transparency shows white."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255, which turns nearly everything white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pixel_digest(image: Image.Image) -> str:
    return xxhash.xxh3_128_hexdigest(image.tobytes(), seed=image.width)
