"""Source files and images as people really save them."""

import json
import os
import random

import numpy as np
import pytest
from PIL import Image, ImageOps

import tiny
import vlgraft
from helpers import read
from vlgraft.config.schema import Source
from vlgraft.data import images
from vlgraft.data.digests import DigestCache
from vlgraft.data.llava import read_llava
from vlgraft.data.sources import read_source
from vlgraft.errors import UserError


def records(folder, text):
    (folder / "rows.json").write_bytes(text.encode())
    return list(read_llava(folder / "rows.json", folder))


def test_random_rows_read_back_alike_however_they_are_saved(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        texts = ["x" + "".join(rng.choices('a "\\\n\u2028é😀[{,', k=8)) for _ in range(6)]
        rows = [tiny.row(*texts[:2]), tiny.row(*texts[2:], image=["a.png", "b.png"])]
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
        clean = records(tmp_path, "\n".join(lines))
        assert [turn.parts[-1] for record in clean for turn in record.turns] == texts
        assert [len(record.image_paths) for record in clean] == [0, 2]
        shouted = json.dumps(rows).replace('"image"', '"Image"').replace('"gpt"', '"GPT"')
        for variant in (json.dumps(rows, indent=2), "\ufeff" + "\r\n\r\n".join(lines), shouted):
            assert records(tmp_path, variant) == clean


@pytest.mark.parametrize("typed", ["3", "3.10", "1e5", "true"])
def test_answer_that_is_not_a_string_stays_as_typed(tmp_path, typed):
    (record,) = records(tmp_path, json.dumps(tiny.row("Q", "A")).replace('"A"', typed))
    assert record.turns[1].text == typed


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": []}, 'no "conversations"'),
        ("text", "not a JSON object"),
        (tiny.row("Q"), "no assistant turn"),
        (tiny.row("Q", " "), "an answer is empty"),
        (tiny.row("Q", None), 'lacks "from" or "value"'),
        (tiny.row("Q", ["A"]), "instead of text"),
        (tiny.row("Q", "\ud83d"), "surrogate"),
        (tiny.row("<image>\nQ", "A"), "placeholder but no image"),
        (tiny.row("<image>Q", "A"), "placeholder but no image"),
        (tiny.row("Q", "A") | {"img": "a.PNG"}, 'no "image", but "img" names one'),
        (tiny.row("Q", "A", image={"path": "a.png"}), "should be a path"),
        (tiny.row("Q", "A", image="gone.png"), "gone.png cannot be read: No such file"),
        ({"conversations": [{"from": "tool", "value": "x"}]}, "the speaker 'tool'"),
    ],
)
def test_unusable_row_is_rejected_with_its_reason(tmp_path, row, reason):
    source = read(tmp_path, [tiny.row("Q", "A", image="a.png"), row])
    (rejection,) = source.rejections
    assert (len(source.records), rejection.row) == (1, 1)
    assert reason in rejection.reason


def test_half_a_jpeg_is_rejected(tmp_path):
    whole = tiny.picture(tmp_path / "half.jpg", 0).read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[:-100])
    (rejection,) = read(tmp_path, [tiny.row("Q", "A", image="half.jpg")]).rejections
    assert "half.jpg cannot be read: image file is truncated" in rejection.reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has no rows"),
        (b'{}\n{"a": }\n', "line 2, column 7 is not valid JSON"),
        ("[]".encode("utf-16"), "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (json.dumps(tiny.row("Q", "A", image="a.png")).encode(), "Set data.test.images"),
    ],
    ids=["empty", "malformed", "utf-16", "nested", "wrong folder"],
)
def test_unusable_file_gets_one_sentence(tmp_path, content, message):
    (tmp_path / "rows.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_source("test", Source(source=str(tmp_path / "rows.json")), DigestCache(tmp_path / "c"))


def test_edited_image_changes_the_digest_and_no_other_is_read_again(tmp_path, monkeypatch):
    rows = [tiny.row("Q", "A", image=name) for name in ("a.png", "b.png")]
    paths = [tiny.picture(tmp_path / "images" / name, 0) for name in ("a.png", "b.png")]
    source = Source(
        source=str(tiny.jsonl(tmp_path / "rows.jsonl", rows)), images=str(paths[0].parent)
    )
    before, opened = read_source("test", source, DigestCache(tmp_path / "cache")), []

    stat = paths[1].stat()
    tiny.picture(paths[1], 1)
    os.utime(paths[1], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    load = images.load_image
    monkeypatch.setattr(images, "load_image", lambda path: opened.append(path) or load(path))
    assert read_source("test", source, DigestCache(tmp_path / "cache")).digest != before.digest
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
