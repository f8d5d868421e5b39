"""Folders, globs, samples and mixes."""

import os
from collections import Counter

import numpy as np
import pytest
from datasets import load_from_disk

import tiny
from helpers import Read, read, row_encoder, three_pictures
from vlgraft.config.schema import Settings
from vlgraft.config.training import TrainSettings
from vlgraft.data import rows as stored_rows
from vlgraft.data import scan
from vlgraft.data.prepare import prepare_split
from vlgraft.data.reading import SourceReader
from vlgraft.data.sampling import Sampler
from vlgraft.data.steps import plan_dataset
from vlgraft.data.tally import Tally
from vlgraft.errors import UserError


def numbered(path, count, label="Q"):
    path.parent.mkdir(parents=True, exist_ok=True)
    return tiny.jsonl(path, [tiny.row(f"{label} {number}", "A") for number in range(count)])


def questions(source):
    return [texts[0] for texts in source.texts()]


def test_folder_and_glob_read_their_files_in_order_and_number_rows_in_each(tmp_path):
    for name in ("b/2.jsonl", "a[1].jsonl", ".git/x.jsonl", "__MACOSX/y.jsonl"):
        numbered(tmp_path / "rows" / name, 2, name[0])
    (tmp_path / "rows/README.md").write_text("About")
    source = Read(tmp_path / "rows", tmp_path / "cache")
    assert questions(source) == ["a 0", "a 1", "b 0", "b 1"]
    assert [(x.origin.index, x.origin.row) for x in source.records][2:] == [(2, 0), (3, 1)]
    assert questions(Read(tmp_path / "rows/*/2.json*", tmp_path / "cache")) == ["b 0", "b 1"]
    assert questions(Read(tmp_path / "rows/a[1].jsonl", tmp_path / "cache")) == ["a 0", "a 1"]


def test_glob_of_source_files_reads_them_as_documents(tmp_path):
    (tmp_path / "a.py").write_text("a = 1\n")
    (tmp_path / "b.py").write_text("b = 2\n")
    source = Read(tmp_path / "*.py", tmp_path / "cache")
    assert [each.text for each in source.records] == ["a = 1\n", "b = 2\n"]


@pytest.mark.parametrize(
    "layout", ["{}.jsonl", "en/{}2017/rows.jsonl", "data/{}-00000-of-00001.jsonl", "qa_{}_v2.json"]
)
def test_folder_with_splits_never_trains_on_its_test_file(tmp_path, layout):
    for split in ("train", "val", "test"):
        numbered(tmp_path / "rows" / layout.format(split), 1, split)
    reader = SourceReader(Settings(), tmp_path / "cache")

    def found(stage, **options):
        settings = Settings(data={stage: {"source": str(tmp_path / "rows"), **options}})
        source = reader.read(stage, *settings.data.sources(stage))
        assert ["1 file(s) of" in x.reason for x in source.catalog.summary.remarks] == [True] * 2
        return [record.turns[0].text for record in source.catalog.records(0)]

    assert (found("finetune"), found("test")) == (["train 0"], ["test 0"])
    assert found("test", split="validation") == ["val 0"]


def test_only_names_that_mean_a_split_are_taken_for_one(tmp_path):
    for name in ("driving-test", "night-train", "moby", "dev_tools/a", "test"):
        numbered(tmp_path / f"rows/{name}.jsonl", 1, name)
    for name in ("more.jsonl.zst", "notes.md"):
        (tmp_path / "rows" / name).write_text("x")
    source = Read(tmp_path / "rows", tmp_path / "cache")
    assert questions(source) == ["dev_tools/a 0", "driving-test 0", "moby 0", "night-train 0"]
    notes = "\n".join(map(str, source.source.catalog.summary.remarks))
    assert all(each in notes for each in ("of test split", "more.jsonl.zst: ", "notes.md: "))


def test_files_left_out_of_a_caption_folder_are_listed(tmp_path):
    three_pictures(folder := tmp_path / "stamps")
    for name in ("a.txt", "b.png.txt", "drawing.txt", "drawing.svg", "lost.txt", "a.ogg"):
        (folder / name).write_text(name)
    for name in ("license", "test"):
        tiny.picture(folder / f"{name}.png", 0).with_suffix(".txt").write_text(name)
    source = Read(folder, tmp_path / "cache")
    assert [answer for _, answer in source.texts()] == ["a.txt", "b.png.txt", "license", "test"]
    assert [str(x).removeprefix(f"{folder}/") for x in source.source.catalog.summary.remarks] == [
        "c.png: it has no .txt beside it",
        "drawing.txt: its image is an SVG",
        "lost.txt: it has no image",
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gone.json", {}, "is not a file or a folder"),
        ("*.csv", {}, "No file matches"),
        ("pictures", {}, "has no rows: no data files"),
        ("rows.jsonl", {"images": "/no/such/folder"}, "images: /no/such/folder is not a folder"),
        ("rows.jsonl", {"split": "train"}, "has no splits"),
        ("rows.jsonl", {"subset": "en"}, "not a Hub dataset"),
    ],
)
def test_source_that_gives_nothing_gets_one_sentence(tmp_path, name, options, message):
    three_pictures(tmp_path / "pictures")
    numbered(tmp_path / "rows.jsonl", 1)
    with pytest.raises(UserError, match=message):
        Read(tmp_path / name, tmp_path / "cache", **options)


@pytest.mark.parametrize(
    ("options", "count"),
    [({"fraction": 0.1}, 30), ({"limit": 25}, 25), ({"fraction": 0.5, "limit": 900}, 150)],
)
def test_sample_has_its_size_follows_the_seed_and_is_not_the_first_rows(tmp_path, options, count):
    path = numbered(tmp_path / "rows.jsonl", 300)
    first, again, other = (
        [
            x.origin.row
            for x in Read(path, tmp_path / cache, settings=Settings(seed=seed), **options).records
        ]
        for seed, cache in ((0, "one"), (0, "two"), (1, "one"))
    )
    assert len(first) == len(other) == count
    assert first == again != other
    assert min(first) < 100 < 200 < max(first)


@pytest.mark.parametrize(("fraction", "limit"), [(0.25, None), (1, 5), (0.5, 5)])
def test_every_row_is_as_likely_to_be_sampled(fraction, limit):
    counts = Counter()
    for seed in range(2000):
        sampler = Sampler(fraction, limit, seed)
        admitted = [index for index in range(20) if sampler.admits(index)]
        counts.update(sampler.reservoir if limit else admitted)
    assert all(430 < counts[index] < 570 for index in range(20))


def test_images_outside_the_sample_are_not_looked_at(tmp_path):
    for index in range(30):
        tiny.picture(tmp_path / f"{index}.png", index)
    rows = [tiny.row("Q", "A", image=f"{index}.png") for index in range(30)]
    assert sum(bool(x.path) for x in read(tmp_path, rows, limit=4).source.images) == 4


def prepared_mix(folder, source, cache="cache", **hardware):
    data = {"finetune": {"source": source}, "test": {"source": "unused"}, "max_rejected": 0.5}
    settings, tally = Settings(data=data, hardware=hardware), Tally()
    reader = SourceReader(settings, folder / cache)
    sources = [reader.read("finetune", each) for each in settings.data.sources("finetune")]
    output = folder / cache / "prepared"
    prepare_split("finetune", settings, lambda _: sources, row_encoder(folder), output, tally)
    return output, tally


@pytest.mark.parametrize(("weights", "share"), [((1, 3), 0.75), ((9, 1), 0.1), (None, 0.2)])
def test_sources_are_drawn_in_proportion_to_their_weights(tmp_path, weights, share):
    paths = [str(numbered(tmp_path / f"{size}.jsonl", size, size)) for size in (160, 40)]
    source = (
        [{"source": x, "weight": y} for x, y in zip(paths, weights, strict=True)]
        if weights
        else paths
    )
    dataset = load_from_disk(prepared_mix(tmp_path, source)[0])
    steps = plan_dataset(dataset, TrainSettings(batch_size=10, budget="10 epochs"), seed=0)
    drawn = np.concatenate(steps)
    assert len(steps) == 200
    for part in (drawn, drawn[:200]):
        assert (part >= 160).mean() == pytest.approx(share, abs=0.02)
    counts = np.bincount(drawn, minlength=200)
    assert max(np.ptp(counts[:160]), np.ptp(counts[160:])) <= 2  # Each row in its turn.


def test_output_does_not_depend_on_the_number_of_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "ROWS_PER_CHUNK", 7)
    monkeypatch.setattr(stored_rows, "TOKENS_PER_BATCH", 500)
    forks, fork = [], os.fork
    monkeypatch.setattr("os.fork", lambda: forks.append(1) or fork())
    three_pictures(tmp_path)
    rows = [tiny.row(f"Q {i}", "A", image="abcd"[i % 4] + ".png") for i in range(100)]
    path = str(tiny.jsonl(tmp_path / "rows.jsonl", [*rows, {"text": "red teal " * 9000}]))
    results = []
    for count in (1, 3):
        folder, tally = prepared_mix(tmp_path, path, f"cache{count}", num_workers=count)
        results.append(({x.name: x.read_bytes() for x in folder.iterdir()}, tally))
        assert len(forks) == (0 if count == 1 else 6)
    assert results[0] == results[1]
    assert len(tally.rejections) == 25
