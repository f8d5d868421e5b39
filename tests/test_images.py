"""Images as cameras, scanners and downloads leave them."""

import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import tiny
import vlgraft
from helpers import Read, read
from vlgraft.data import images


def test_half_a_jpeg_is_rejected(tmp_path):
    whole = tiny.picture(tmp_path / "half.jpg", 0).read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[:-100])
    (rejection,) = read(tmp_path, [tiny.row("Q", "A", image="half.jpg")]).rejections
    assert "half.jpg cannot be read: image file is truncated" in rejection.reason


def test_edited_image_changes_the_digest_and_no_other_is_read_again(tmp_path, monkeypatch):
    rows = [tiny.row("Q", "A", image=name) for name in ("a.png", "b.png")]
    paths = [tiny.picture(tmp_path / "images" / name, 0) for name in ("a.png", "b.png")]
    file = tiny.jsonl(tmp_path / "rows.jsonl", rows)

    def digest():
        return Read(file, tmp_path / "cache", images=str(paths[0].parent)).source.digest

    before, opened = digest(), []
    stat = paths[1].stat()
    tiny.picture(paths[1], 1)
    os.utime(paths[1], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    load = images.load_image
    monkeypatch.setattr(images, "load_image", lambda path: opened.append(path) or load(path))
    assert digest() != before
    assert opened == [str(paths[1])]


@pytest.mark.parametrize("name", ["turned.jpg", "turned.tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.open(tiny.picture(tmp_path / "a.png", 0)).save(tmp_path / name, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / name))
    np.testing.assert_array_equal(vlgraft.load_image(tmp_path / name), upright)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_image_with_32_bit_pixels_is_rejected_instead_of_read_as_black(tmp_path, mode):
    Image.new(mode, (2, 2), 1).save(tmp_path / "deep.tiff")
    (rejection,) = read(tmp_path, [tiny.row("Q", "A", image="deep.tiff")]).rejections
    assert "32-bit pixels" in rejection.reason


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("I;16", (1, 1), 0x8000), (128, 128, 128)),
        (Image.new("RGBA", (1, 1), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("LA", (1, 1), (0, 255)), (0, 0, 0)),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), (255, 0, 0)),
    ],
)
def test_image_looks_as_a_viewer_shows_it(tmp_path, image, colour):
    image.save(tmp_path / "image.tiff")
    assert vlgraft.load_image(tmp_path / "image.tiff").getpixel((0, 0)) == colour


def test_palette_transparency_sixteen_bit_png_and_a_misnamed_webp(tmp_path):
    palette = Image.new("P", (2, 1))
    palette.putpalette([0, 0, 0, 10, 20, 200])
    palette.putpixel((1, 0), 1)
    palette.save(tmp_path / "palette.png", transparency=0)
    Image.new("I;16", (1, 1), 0x4000).save(tmp_path / "grey.png")
    Image.new("RGB", (1, 1), (1, 2, 3)).save(tmp_path / "webp.jpg", "WEBP", lossless=True)
    shown = [vlgraft.load_image(tmp_path / x) for x in ("palette.png", "grey.png", "webp.jpg")]
    assert [np.asarray(each)[0].tolist() for each in shown] == [
        [[255, 255, 255], [10, 20, 200]],
        [[64, 64, 64]],
        [[1, 2, 3]],
    ]


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_image_past_the_pixel_limit_is_rejected_from_its_header(tmp_path, side):
    data = bytearray(tiny.picture(tmp_path / "bomb.png", 0).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "bomb.png").write_bytes(data)
    (rejection,) = read(tmp_path, [tiny.row("Q", "A", image="bomb.png")]).rejections
    assert "more than 150,000,000 pixels" in rejection.reason


def test_pipe_in_place_of_an_image_is_rejected_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (rejection,) = read(tmp_path, [tiny.row("Q", "A", image="pipe.png")]).rejections
    assert "not a file" in rejection.reason
