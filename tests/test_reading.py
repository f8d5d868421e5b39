"""Files as people really save them, and as they really break."""

import csv
import gzip
import io
import json
import random
import tarfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather

import tiny
from helpers import Read, three_pictures
from vlgraft.data.readers import json_rows
from vlgraft.errors import UserError

CAPTIONS = [
    ("a.png", 'A "red" square, flat; plain'),
    ("b.png", "Grün\nand | square"),
    ("c.png", "007"),
]


@pytest.fixture
def saved(tmp_path):
    three_pictures(tmp_path)

    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Read(tmp_path / name, tmp_path / "cache", **options)

    return read


def captions(source):
    assert not source.rejections
    return [(each.images[0].rpartition("/")[2], each.turns[1].text) for each in source.records]


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def test_random_rows_read_back_alike_however_they_are_saved(saved, monkeypatch):
    rng = random.Random(0)
    for _ in range(30):
        monkeypatch.setattr(json_rows, "BLOCK", rng.choice([1, 7, 64, 4096]))
        texts = ["x" + "".join(rng.choices('a "\\\n\u2028é😀[{,', k=8)) for _ in range(6)]
        rows = [tiny.row(*texts[:2]), tiny.row(*texts[2:], image=["a.png", "b.png"])]
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
        clean = saved("rows.json", "\n".join(lines)).records
        assert [turn.parts[-1] for record in clean for turn in record.turns] == texts
        assert [len(record.images) for record in clean] == [0, 2]
        shouted = json.dumps(rows).replace('"image"', '"Image"').replace('"gpt"', '"GPT"')
        wrapped = json.dumps({"version": 1, "data": rows})
        for each in (
            json.dumps(rows, indent=2),
            "\ufeff" + "\r\n\r\n".join(lines),
            shouted,
            wrapped,
        ):
            assert saved("rows.json", each).records == clean


def test_random_tables_read_back_whatever_the_separator(saved):
    rng = random.Random(0)
    for _ in range(40):
        rows = [
            ("a.png", "x" + "".join(rng.choices('a ",;|\n\u2028é', k=9)) + "y") for _ in range(5)
        ]
        options = {"delimiter": rng.choice(",;|\t"), "quoting": rng.choice([0, csv.QUOTE_ALL])}
        assert captions(saved("rows.csv", table([("image", "caption"), *rows], **options))) == rows


@pytest.mark.parametrize("typed", ["3", "3.10", "1e5", "true"])
def test_answer_that_is_not_a_string_stays_as_typed(saved, typed):
    text = json.dumps(tiny.row("Q", "A")).replace('"A"', typed)
    assert saved("rows.json", text).texts() == [["Q", typed]]


def test_mixed_ids_a_first_row_with_no_image_and_answers_that_look_like_dates(saved):
    rows = [
        {"id": "007"} | tiny.row("When?", "2021-03-04"),
        {"id": 7} | tiny.row("How many?", 3, image="a.png"),
    ]
    source = saved("rows.json", json.dumps(rows))
    assert source.texts() == [["When?", "2021-03-04"], ["<image>How many?", "3"]]
    text = "question,answer\nWhen?,2021-03-04\nWho?,007\nWhere?,NA\nWhich?,nan\n"
    answers = [answer for _, answer in saved("rows.csv", text).texts()]
    assert answers == ["2021-03-04", "007", "NA", "nan"]


HEADER = ("image", "caption")
SPREADSHEETS = {
    "bom": "\ufeff" + table([HEADER, *CAPTIONS]),
    "line feeds": table([HEADER, *CAPTIONS], lineterminator="\n"),
    "windows, in cells too": table([HEADER, *CAPTIONS]).replace("Grün\n", "Grün\r\n"),
    "separator line": "sep=;\r\n" + table([HEADER, *CAPTIONS], delimiter=";"),
    "title": table([("Text", ""), ("March, 2nd batch", ""), ("", ""), HEADER, *CAPTIONS]),
    "empty rows": table([HEADER, ("", ""), *CAPTIONS, (), ("", " ")]),
    "shouted header": table([(" File Name ", "CAPTION"), *CAPTIONS]),
    "margins": table([("", *row, "", "") for row in [HEADER, *CAPTIONS]]),
    "two files joined": table([HEADER, CAPTIONS[0], HEADER, *CAPTIONS[1:]]),
    "pandas": pd.DataFrame(CAPTIONS, columns=HEADER).to_csv(),
    "backslashes": table([HEADER, *[(f".\\{name}", text) for name, text in CAPTIONS]]),
    "no header": table([(f"{name}#0", text) for name, text in CAPTIONS], delimiter="\t"),
}


@pytest.mark.parametrize("name", ["rows.csv", "ROWS.TSV", "rows.txt"])
@pytest.mark.parametrize("variant", SPREADSHEETS)
def test_table_as_a_spreadsheet_saves_it_reads_like_a_clean_one(saved, name, variant):
    assert captions(saved(name, SPREADSHEETS[variant])) == CAPTIONS


def test_quotes_in_a_tsv_that_a_script_wrote_are_text(saved):
    rows = [("a.png", '"Stop" sign'), ("b.png", '"Unclosed'), ("c.png", 'Six feet 2"')]
    text = "".join(f"{name}\t{caption}\n" for name, caption in [HEADER, *rows])
    assert captions(saved("rows.tsv", text)) == rows


def test_column_names_in_a_cell_or_in_prose_are_no_header(saved):
    rows = [["q1", "a1"], ["A table?", "Here:\n| Prompt | Context | Response |\n| a | b | c |"]]
    assert saved("rows.csv", table([("question", "answer"), *rows])).texts() == rows
    bare = [("a.png", "A poster"), ("b.png", "poster , text , image , font")]
    assert captions(saved("rows.tsv", table(bare, delimiter="\t"))) == bare
    for prose in (
        "Notes\nWe log the time, question, answer, and score.\n",
        "Keys: a, text, image\nx",
    ):
        assert [each.text for each in saved("notes.txt", prose).records] == [prose]
    with pytest.raises(UserError, match="no header"):
        saved("rows.csv", "en,fr\ncat,chat\ntext,texte\nbird,oiseau")


def test_skipped_titles_are_noted(saved):
    (remark,) = saved("rows.csv", SPREADSHEETS["title"]).source.catalog.summary.remarks
    assert "above its header, on line 4" in remark.reason


def test_lists_and_empty_cells_as_pandas_writes_them(saved, tmp_path):
    both = ["A man's dog", "A cat"]
    frame = pd.DataFrame({"image": ["a.png"] * 2, "caption": [both, np.array(both)]})
    assert [text for _, text in captions(saved("rows.csv", frame.to_csv()))] == both * 2
    row = tiny.row("Q", "A") | dict.fromkeys(("system", "image", "video"), float("nan"))
    source = saved("rows.jsonl", json.dumps(row) + '\n{"text": NaN}')
    assert (source.texts(), len(source.rejections)) == ([["Q", "A"]], 1)
    columns = {"answer": pa.array([0.1], pa.float32()), "at": pa.array([2**60], pa.timestamp("us"))}
    feather.write_feather(pa.table({"question": ["Q"], **columns}), tmp_path / "rows.arrow")
    assert Read(tmp_path / "rows.arrow", tmp_path / "cache").texts() == [["Q", "0.1"]]


def test_unquoted_separator_in_a_cell_is_not_cut_off(saved):
    source = saved("rows.csv", "image,caption\na.png,Red\nb.png,Green, flat\n")
    (rejection,) = source.rejections
    assert "line 3 has more cells than the header" in rejection.reason


def tar_of(*names):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for name in names:
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    return data.getvalue()


ROW = json.dumps(tiny.row("Q", "A"))
BROKEN = {
    "empty": ("rows.json", b"\n", "has no rows"),
    "empty array": ("rows.json", "[]", "has no rows"),
    "only a header": ("rows.csv", "image,caption\n", "has no rows"),
    "malformed": ("rows.json", b'{}\n{"a": }\n', "line 2, column 7 is not valid JSON"),
    "late fault": ("rows.jsonl", f"{ROW}\n" * 30_000 + "{oops}", "line 30001, column 2"),
    "cut line": ("rows.jsonl", f"{ROW}\n{ROW[:40]}\n{ROW}", "row that starts on line 2"),
    "cut array": ("rows.json", f"[\n{ROW},\n{ROW}", "line 3, .* ends inside the array"),
    "utf-16": ("rows.json", "[]".encode("utf-16"), "not UTF-8"),
    "latin-1": ("rows.csv", "image,caption\na.png,é".encode("latin-1"), "line 2 is not UTF-8"),
    "nested": ("rows.json", b"[" * 100_000, "nested too deeply"),
    "nested a little": ("rows.json", '{"a":' * 101 + "1" + "}" * 101, "limit is 100 levels"),
    "wrong folder": (
        "rows.json",
        json.dumps(tiny.row("Q", "A", image="x/a.png")),
        "data.test.images",
    ),
    "open quote": (
        "rows.csv",
        'image,caption\na.png,x\nb.png,"y\nc.png,z',
        "line 3 .* never closed",
    ),
    "unknown columns": ("rows.csv", "foo,bar\n1,2", "starts with 'foo,bar'.* `columns`"),
    "repeated column": ("rows.csv", "question,answer,Answer\n1,2,3", 'two columns named "answer"'),
    "cut gzip": ("rows.jsonl.gz", gzip.compress(ROW.encode())[:-12], "cannot be read: Compressed"),
    "cut tar": ("rows.tar", tar_of("a.txt", "b.txt")[:512], "not a valid tar file"),
    "not parquet": ("rows.parquet", "version https://git-lfs", "not valid Parquet"),
    "not an array": ("rows.npy", "text", "not an array of tokens"),
    "personas": ("rows.txt", "1 your persona: a.\n2 Q\tA\nthree", "line 3 is not a numbered"),
    "spreadsheet": ("rows.xlsx", "PK", "not a kind of file that holds rows: .*csv"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_unusable_file_gets_one_sentence(saved, case):
    name, content, message = BROKEN[case]
    with pytest.raises(UserError, match=message):
        saved(name, content, stage="test")


@pytest.mark.parametrize(
    ("name", "start"), [("rows.jsonl.gz", '{}\n{"text": "'), ("rows.csv.gz", "text\n")]
)
def test_row_past_the_size_limit_is_refused_before_all_of_it_is_read(saved, name, start):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * 10**7) * 2000  # 20 GB
    with pytest.raises(UserError, match="line 2 has a row of more than 64,000,000 bytes"):
        saved(name, endless)


def test_unchanged_source_is_not_parsed_again_and_a_damaged_cache_is(tmp_path, saved, monkeypatch):
    before = saved("rows.jsonl", ROW)
    with monkeypatch.context() as patch:
        patch.setattr("vlgraft.data.reading.Scan", None)
        assert Read(tmp_path / "rows.jsonl", tmp_path / "cache").records == before.records
    for path in tmp_path.glob("cache/catalogs/*/*"):
        path.write_bytes(path.read_bytes()[:-20])
    assert Read(tmp_path / "rows.jsonl", tmp_path / "cache").records == before.records
