"""The split, and the account of every row."""

import random

import pytest
from datasets import load_from_disk
from PIL import Image

import tiny
from helpers import read, row_encoder
from vlgraft.config.schema import Settings
from vlgraft.data.prepare import prepare_split
from vlgraft.data.rows import read_rows
from vlgraft.data.tally import Tally
from vlgraft.errors import UserError


@pytest.fixture
def prepare(tmp_path):
    encoder = row_encoder(tmp_path, max_length=40)
    for index in range(40):
        Image.open(tiny.picture(tmp_path / f"{index}.png", index)).save(tmp_path / f"{index}.bmp")

    def run(split, sources, seed=0, **data):
        files = {name: [read(tmp_path, rows, name).source] for name, rows in sources.items()}
        data |= {name: {"source": file.name} for name, (file,) in files.items()}
        folder, settings = tmp_path / "prepared" / split, Settings(seed=seed, data=data)
        run.tally = tally = Tally()
        prepare_split(split, settings, lambda name: files.get(name, []), encoder, folder, tally)
        dataset = load_from_disk(folder, keep_in_memory=True)
        return tally, read_rows(dataset, range(len(dataset)))

    return run


def about(*images):
    return tiny.row("What?", "red", image=list(images))


def pictures(rows):
    return {image.path.rsplit("/")[-1].split(".")[0] for row in rows for image in row.images}


@pytest.mark.parametrize("seed", range(5))
def test_no_test_picture_is_trained_on_under_any_name_in_either_stage(prepare, seed):
    rng = random.Random(seed)
    questions = [about(f"{i}.{kind}") for i in range(40) for kind in ("png", "bmp") * 2]
    questions += [about(*(f"{i}.png" for i in rng.sample(range(40), 2))) for _ in range(12)]
    questions += [tiny.row(f"Question {i % 5}", "no") for i in range(10)]
    sources = {"finetune": questions, "pretrain": [about(f"{i}.bmp") for i in range(40)]}
    (tally, pretrain), (_, finetune), (_, test) = (
        prepare(split, sources, seed, holdout={"fraction": 0.25})
        for split in ("pretrain", "finetune", "test")
    )
    assert sorted(row.source_row for row in finetune + test) == list(range(len(questions)))
    assert 0.25 <= len(test) / len(questions) <= 0.5
    assert not pictures(test) & pictures(pretrain + finetune)
    assert tally.held_out == len(pictures(test)) == 40 - len(pretrain)
    texts = [{str(row.sequences) for row in rows if not row.images} for rows in (finetune, test)]
    assert not texts[0] & texts[1]


def test_split_follows_the_seed_and_the_cap_but_not_the_order_of_rows(prepare):
    rows, holdout = [about(f"{i}.png") for i in range(40)], {"fraction": 0.5, "max_rows": 6}
    first, backwards, reseeded = (
        pictures(prepare("test", {"finetune": each}, seed, holdout=holdout)[1])
        for each, seed in ((rows, 0), (rows[::-1], 0), (rows, 1))
    )
    assert len(first) == 6
    assert first == backwards != reseeded


def test_image_with_a_great_many_rows_is_never_held_out(prepare):
    rows = [about("0.png")] * 25 + [about(f"{i}.png") for i in range(1, 40)]
    for seed in range(12):
        assert prepare("test", {"finetune": rows}, seed, holdout={"fraction": 0.15})[0].rows == 10


def test_rows_about_a_single_image_cannot_be_split(prepare):
    with pytest.raises(UserError, match=r"set data\.test\.source"):
        prepare("test", {"finetune": [about("0.png")] * 5})


def test_own_test_file_is_used_whole_and_its_overlap_is_reported(prepare):
    sources = {"finetune": [about("0.png")], "test": [about("0.bmp"), about("1.png")]}
    assert prepare("finetune", sources)[0].rows == 1
    tally, rows = prepare("test", sources)
    assert (pictures(rows), tally.counts()["seen_in_training"]) == ({"0", "1"}, 1)
    assert "1 with an image that is also trained on" in tally.summary()
    assert [(note.row, "also trained on" in note.reason) for note in tally.notes] == [(0, True)]


def test_rejected_and_truncated_rows_are_counted_until_there_are_too_many(prepare):
    too_long, test = tiny.row("what " * 100, "yes"), [about("1.png")]
    rows = [about("0.png"), too_long, tiny.row("Q", "red " * 100), tiny.row("Q")]
    tally, _ = prepare("finetune", {"finetune": rows, "test": test})
    assert (tally.rows, tally.counts()["truncated"], [each.row for each in tally.rejections]) == (
        2,
        1,
        [1, 3],
    )

    sources = {"finetune": [*rows, too_long], "test": test}
    with pytest.raises(UserError, match="3 of the 5 rows"):
        prepare("finetune", sources)
    assert "finetune.jsonl, row 4: its first question takes" in str(prepare.tally.rejections[-1])
    assert prepare("finetune", sources, max_rejected=0.6)[0].rows == 2
    with pytest.raises(UserError, match="2 of the 4 rows"):
        prepare("finetune", {"finetune": rows, "test": test}, max_rejected=0)
