"""Documents and token shards, and the windows that they are cut into."""

import gzip
import json
import random
from array import array

import numpy as np
import pandas as pd
import pytest
from datasets import load_from_disk

import tiny
from helpers import Read, local
from vlgraft.config.pretrained import BaseModels
from vlgraft.config.schema import Settings
from vlgraft.data import passages, scan
from vlgraft.data.encode import RowEncoder
from vlgraft.data.prepare import prepare_split
from vlgraft.data.rows import read_rows
from vlgraft.data.tally import Tally
from vlgraft.data.windows import windows
from vlgraft.errors import UserError


def targets(rows):
    return [x for row in rows for x in row.sequences[0][row.answers[0].start : row.answers[0].end]]


def test_21_tokens_with_context_8_and_overlap_2_give_20_targets():
    rows = list(windows([array("i", range(21)).tobytes()], 0, context=8, overlap=2))
    assert [list(row.sequences[0]) for row in rows] == [list(range(x, x + 9)) for x in (0, 6, 12)]
    assert targets(rows) == list(range(1, 21))


def test_every_token_but_the_first_is_a_target_once():
    rng = random.Random(0)
    for _ in range(500):
        length, context = rng.randint(1, 60), rng.randint(2, 12)
        overlap, cut = rng.randrange(context), rng.randint(0, length)
        pieces = [array("i", x).tobytes() for x in (range(cut), range(cut, length))]
        rows = list(windows(pieces, 0, context, overlap))
        assert targets(rows) == list(range(1, length))
        assert all(row.num_tokens == context + 1 for row in rows[:-1])
        assert all(row.answers[0].start == overlap + 1 for row in rows[1:])


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "CHARACTERS", 64)
    monkeypatch.setattr(passages, "TOKENS", 16)
    monkeypatch.setattr(scan, "ROWS_PER_CHUNK", 5)

    def run(name, split="finetune", words=None, held_out=False, **data):
        tiny.language_model(tmp_path / "language", words=words)
        test = {"source": None if held_out else name}
        settings = Settings(data={"max_length": 16, "test": test} | data)
        encoder = RowEncoder.for_models(
            BaseModels(None, local(tmp_path / "language")), settings.data
        )
        sources, folder = [Read(tmp_path / name, tmp_path / "cache").source], tmp_path / split
        prepare_split(split, settings, lambda _: sources, encoder, folder, Tally())
        dataset = load_from_disk(folder, keep_in_memory=True)
        return read_rows(dataset, range(len(dataset)))

    return run


def prose(seed, num_words):
    return " ".join(random.Random(seed).choices([*tiny.CORPUS[0].split(), "\n"], k=num_words))


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_document_in_each_format_has_the_windows_of_its_tokens(tmp_path, prepare, kind):
    words, text = tiny.tokenizer(kind, adds_bos=kind == "pieces"), prose(0, 400)
    ids = [*words.encode(text), words.eos_token_id]
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode()))
    row = {"text": text, "url": "http://example.invalid/a.html"}
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    pd.DataFrame([{"content": text, "path": "a.py"}]).to_parquet(tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", np.array(ids, np.uint16))
    expected = [ids[start : start + 17] for start in range(0, len(ids) - 4, 13)]
    for name in ("a.txt", "a.txt.gz", "a.json.gz", "a.parquet", "a.npy"):
        rows = prepare(name, words=words, overlap=3)
        assert [row.sequences[0] for row in rows] == expected
        assert targets(rows) == ids[1:]


def test_control_token_in_a_document_stays_text(tmp_path, prepare):
    (tmp_path / "a.txt").write_text("a </s> b")
    words = tiny.tokenizer()
    (row,) = prepare("a.txt")
    assert words.decode(row.sequences[0]) == "a </s> b</s>"
    assert row.sequences[0].count(words.eos_token_id) == 1


def test_short_documents_are_held_out_whole_and_a_long_one_in_passages(tmp_path, prepare):
    tiny.jsonl(tmp_path / "many.jsonl", [{"text": prose(seed, 50)} for seed in range(30)])
    train, test = (prepare("many.jsonl", split, held_out=True) for split in ("finetune", "test"))
    assert sorted([*{x.source_row for x in train}, *{x.source_row for x in test}]) == [*range(30)]

    np.save(tmp_path / "long.npy", np.arange(300, dtype=np.uint16))
    train, test = (prepare("long.npy", split, held_out=True) for split in ("finetune", "test"))
    seen = [{x for row in rows for x in row.sequences[0]} for rows in (train, test)]
    assert sorted([*seen[0], *seen[1]]) == list(range(300))
    for row in train:  # No window joins the two sides of a gap.
        assert set(np.diff(row.sequences[0])) == {1}


def test_blank_documents_do_not_count_against_a_source(tmp_path, prepare):
    tiny.jsonl(tmp_path / "lines.jsonl", [{"text": text} for text in ["", "red teal", " \n"] * 9])
    assert len(prepare("lines.jsonl")) == 9


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (np.array([1, 60_000], np.uint16), "ids from 1 to 60000.* another tokenizer"),
        (np.array([1, -5], np.int16), "ids from -5"),
        (np.array([1, 2**32 + 1]), "to 4294967297"),
        (np.ones((2, 2), int), "one flat array of integers"),
        (np.array([{}, {}], object), "not an array of tokens"),
    ],
)
def test_shard_that_cannot_be_this_models_tokens_is_refused(tmp_path, prepare, tokens, message):
    np.save(tmp_path / "a.npy", tokens)
    with pytest.raises(UserError, match=message):
        prepare("a.npy")


def test_overlap_must_leave_room_for_targets(prepare):
    with pytest.raises(UserError, match=r"data\.overlap should be less than the context of 16"):
        prepare("a.txt", overlap=16)
