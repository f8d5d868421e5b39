"""The same rows in every format, and the rows that no format can use."""

import base64
import gzip
import io
import json
import tarfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

import tiny
from helpers import Read, read, row_encoder, three_pictures
from vlgraft.errors import UserError

PROMPT = "Describe the image."
PAIRS = [("a.png", "A red square."), ("b.png", "It is green, 2 by 2."), ("c.png", "blue")]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def data_url(path):
    return "data:image/png;base64," + base64.b64encode(Path(path).read_bytes()).decode()


def with_part(part):
    return lambda name, text: {
        "messages": [user([part(name), {"type": "text", "text": PROMPT}]), assistant(text)]
    }


ROWS = {
    "llava": lambda name, text: tiny.row(f"<image>\n{PROMPT}", text, image=name),
    "sharegpt": lambda name, text: tiny.row(PROMPT, text) | {"images": [name]},
    "openai": lambda name, text: {"messages": [user(PROMPT), assistant(text)], "images": [name]},
    "path part": with_part(lambda name: {"type": "image", "image": name}),
    "data url": with_part(lambda name: {"type": "image_url", "image_url": {"url": data_url(name)}}),
    "empty part": lambda name, text: (
        with_part(lambda _: {"type": "image"})(name, text) | {"images": [name]}
    ),
    "bare list": lambda name, text: with_part(lambda _: {"type": "image", "path": name})(0, text)[
        "messages"
    ],
    "alpaca": lambda name, text: {
        "instruction": PROMPT,
        "input": "",
        "output": text,
        "image": name,
    },
    "question": lambda name, text: {"Question": PROMPT, "Answer": text, "image_path": name},
    "references": lambda name, text: {
        "question": PROMPT,
        "answers": [{"answer": each} for each in ("other", text, text)],
        "file_name": name,
    },
    "cauldron": lambda name, text: {
        "images": [{"bytes": None, "path": name}],
        "texts": [{"user": PROMPT, "assistant": text, "source": "x"}],
    },
    "completion": lambda name, text: {
        "prompt": [user(PROMPT)],
        "completion": [assistant(text)],
        "image": name,
    },
    "part and marker": lambda name, text: [
        user([{"type": "image", "image": name}, {"type": "text", "text": f"<image>\n{PROMPT}"}]),
        assistant(text),
    ],
    "caption with its prompt": lambda name, text: {"image": name, "caption": text, "prompt": "x"},
    "caption": lambda name, text: {"image": name, "caption": f"{text}\n"},
}


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, data in files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def write_file(path):
    """The pairs, in the kind of file or folder that the name says."""
    frame = pd.DataFrame(PAIRS, columns=["file_name", "text"])
    if path.stem.startswith(("metadata", "beside")):
        three_pictures(path / "pictures")
    if path.name in ("rows.csv", "rows.tsv"):
        frame.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    elif path.name == "rows.jsonl.gz":
        path.write_bytes(gzip.compress(frame.to_json(orient="records", lines=True).encode()))
    elif path.name == "coco.json":
        images = [{"id": i, "file_name": name} for i, (name, _) in enumerate(PAIRS)]
        notes = [{"id": 9, "image_id": i, "caption": text} for i, (_, text) in enumerate(PAIRS)]
        path.write_text(json.dumps({"info": {}, "images": images[::-1], "annotations": notes}))
    elif path.name == "karpathy.json":
        images = [{"filename": name, "sentences": [{"raw": text}]} for name, text in PAIRS]
        path.write_text(json.dumps({"images": images, "dataset": "flickr"}))
    elif path.name == "img2dataset.parquet":
        pictures = [Path(name).read_bytes() for name, _ in PAIRS]
        rows = {"url": "https://example.invalid/a", "caption": frame.text, "jpg": pictures}
        pd.DataFrame(rows).to_parquet(path)
    elif path.name == "metadata_csv":
        frame.to_csv(path / "pictures/metadata.csv", index=False)
    elif path.name == "metadata_parquet":
        frame.to_parquet(path / "pictures/metadata.parquet")
    elif path.name == "beside":
        for name, text in PAIRS:
            (path / "pictures" / name).with_suffix(".txt").write_text(
                f"{text}\nfr.utf8=Un carré.\n"
            )
        (path / "README.txt").write_text("About these pictures")
    elif ".tar" in path.name:
        files = [
            (f"x/{index}.{suffix}", data)
            for index, (name, text) in enumerate(PAIRS)
            for suffix, data in (
                ("json", b'{"url": "http://example.invalid/1.jpg"}'),
                ("PNG", Path(name).read_bytes()),
                ("txt", text.encode()),
            )
        ]
        write_tar(path, files)
    else:
        texts = [[{"user": PROMPT, "assistant": text}] for _, text in PAIRS]
        images = [[Image.open(io.BytesIO(Path(name).read_bytes()))] for name, _ in PAIRS]
        dataset = datasets.Dataset.from_dict({"images": images, "texts": texts})
        (dataset.to_parquet if path.suffix else dataset.save_to_disk)(path)


FILES = [
    *("karpathy.json", "img2dataset.parquet"),
    *("rows.csv", "rows.tsv", "rows.jsonl.gz", "coco.json", "rows.tar", "rows.tar.gz"),
    *("metadata_csv", "metadata_parquet", "beside", "cauldron.parquet", "saved_to_disk"),
]


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    three_pictures(tmp_path)
    encoder = row_encoder(tmp_path)

    def of(location, **options):
        rows = encoder.encode_all(Read(location, tmp_path / "cache", **options).loaded, False)
        return [
            (each.result.sequences, each.result.answers, [x.digest for x in each.result.images])
            for each in rows
        ]

    of.expected = of(tiny.jsonl(tmp_path / "expected.jsonl", [ROWS["llava"](*x) for x in PAIRS]))
    assert len({str(each) for each in of.expected}) == 3
    return of


@pytest.mark.parametrize("name", ROWS)
def test_same_rows_in_each_format_give_the_same_ids(tmp_path, tokens, name):
    rows = [ROWS[name](*pair) for pair in PAIRS]
    assert tokens(tiny.jsonl(tmp_path / "rows.jsonl", rows)) == tokens.expected
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert tokens(tmp_path / "rows.json") == tokens.expected


@pytest.mark.parametrize("name", FILES)
def test_same_rows_in_each_kind_of_file_give_the_same_ids(tmp_path, tokens, name):
    write_file(tmp_path / name)
    assert tokens(tmp_path / name) == tokens.expected


def test_columns_and_prompt_settings(tmp_path, tokens):
    rows = [{"pic": name, "Q 1": PROMPT, "said": text, "answer": "x"} for name, text in PAIRS]
    pd.DataFrame(rows).to_csv(path := tmp_path / "own.csv")
    assert tokens(path, columns={"image": "pic", "caption": "said"}) == tokens.expected
    named = {"image": "pic", "question": "Q 1", "answer": "said"}
    assert tokens(path, columns=named) == tokens.expected
    asked = Read(path, tmp_path, columns={"image": "pic", "caption": "said"}, prompt="What?")
    assert asked.texts()[0] == ["<image>What?", PAIRS[0][1]]
    with pytest.raises(UserError, match=r'no column "persona" to be its system. It has .*pic'):
        tokens(path, columns=named | {"system": "persona"})


def test_system_prompt_and_several_turns_in_each_spelling(tmp_path):
    system, texts = "your persona: i ski.\nyour persona: i cook.", ["hi", "hello", "and?", "bye"]
    turns = tiny.row(*texts)
    messages = [(user, assistant)[i % 2](text) for i, text in enumerate(texts)]
    rows = [
        turns | {"system": system},
        turns | {"System Prompt": system},
        {"conversations": [{"from": "system", "value": system}, *turns["conversations"]]},
        {"messages": [{"role": "developer", "content": system}, *messages]},
        {"messages": json.dumps(messages), "system_message": system},
        {"instruction": "and?", "output": "bye", "history": [texts[:2]], "system": system},
        {"conversation": {"from": ["human", "gpt"] * 2, "value": texts}, "system": system},
    ]
    lines = [*system.split("\n"), "hi\thello\t\tno|hello", "and?\tbye\t\tbye|no"]
    text = "".join(f"{number} {line}\r\n" for number, line in enumerate(lines, 1))
    (tmp_path / "personas.txt").write_text(text * 2)
    (tmp_path / "one.json").write_text(json.dumps(rows[3]["messages"]))
    others = [Read(tmp_path / name, tmp_path / "cache") for name in ("personas.txt", "one.json")]
    records = [each for source in (read(tmp_path, rows), *others) for each in source.records]
    assert len(records) == len(rows) + 3
    (only,) = {record.turns for record in records}
    assert [(turn.role[0], turn.text) for turn in only] == list(
        zip("suaua", [system, *texts], strict=True)
    )


def test_context_choices_labels_and_many_captions_are_not_dropped(tmp_path):
    rows = [
        {"instruction": "Add.", "input": "1 and 2", "output": "3"},
        {"question": "Who?", "context": "Ann ran.", "answers": {"text": ["Ann"], "start": [0]}},
        {"question": "Which?", "choices": ["red", "teal"], "answer": "B"},
        {"image": "a.png", "caption": ["One.", "Two."]},
    ]
    source = read(tmp_path, rows)
    assert source.texts() == [
        ["Add.\n\n1 and 2", "3"],
        ["Who?\n\nAnn ran.", "Ann"],
        ["Which?\nA. red\nB. teal", "B"],
        [f"<image>{PROMPT}", "One."],
        [f"<image>{PROMPT}", "Two."],
    ]
    assert [each.origin.row for each in source.records] == [0, 1, 2, 3, 3]
    labelled = datasets.Dataset.from_dict({"question": ["Q", "Q"], "answer": ["yes", "no"]})
    labelled.class_encode_column("answer").to_parquet(tmp_path / "labels.parquet")
    assert Read(tmp_path / "labels.parquet", tmp_path).texts() == [["Q", "yes"], ["Q", "no"]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": []}, "it is blank"),
        ({"messages": [], "image": "a.png"}, "no caption"),
        ({"foo": 1, "bar": 2}, "its columns (foo, bar) fit no format"),
        ("text", "not a JSON object"),
        (tiny.row("Q"), "no assistant turn"),
        (tiny.row("Q", " "), "an answer is empty"),
        (tiny.row("Q", None), 'lacks "from" or "value"'),
        (tiny.row("Q", ["A"]), "instead of text"),
        (tiny.row("Q", "\ud83d"), "surrogate"),
        (tiny.row("Q", "A" * 4_000_001), "more than 4,000,000 characters"),
        (tiny.row("<image>\nQ", "A"), "placeholder but no image"),
        (tiny.row("<image>Q", "A"), "placeholder but no image"),
        (tiny.row("Q", "A") | {"photo": "a.PNG"}, 'no "image", but "photo" names one'),
        (tiny.row("Q", "A") | {"video": "a.mp4"}, "only images are supported"),
        (tiny.row("Q", "A", image={"name": "a.png"}), "should be a path"),
        (tiny.row("Q", "A", image="gone.png"), "gone.png cannot be read: No such file"),
        (tiny.row("Q", "A", image="data:image/png;base64,A"), "not valid base64"),
        (
            tiny.row("Q", "A", image="https://example.invalid/a?key=1"),
            "/a cannot be read: it is a URL",
        ),
        ({"conversations": [{"from": "critic", "value": "x"}]}, "the speaker 'critic'"),
        ([user([{"type": "input_audio"}]), assistant("A")], "part of type 'input_audio'"),
        ([user([{"type": "image"}]), assistant("A")], "1 empty image part(s) but 0 image(s)"),
        ([user("Q"), assistant([{"type": "image", "image": "a.png"}])], "only the user's can"),
        ({"question": "Q", "answer": "A", "image_id": 42}, '"image_id" but no image'),
        ({"question": "Q", "answer": "4", "solution": "2 + 2"}, 'both "answer" and "solution"'),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "from 0 or from 1"),
        ({"question": "Q", "answer": float("nan")}, "no answer"),
        ({"question": "2 + 2", "choices": ["1", "2", "3", "4"], "answer": 3}, "from 0 or from 1"),
        ({"instruction": "Primes?", "output": [2, 3, 5]}, "is a list"),
        ({"URL": "https://example.invalid/a.jpg?s=1", "TEXT": "A cat"}, "it is a URL"),
        (tiny.row("Q", "A") | {"kto_tag": False}, "marked as a bad answer"),
        (tiny.row("Q", "A", "Q") | {"chosen": "B", "rejected": "C"}, "preference pair"),
        (tiny.row("Picture 1: <img>a.png</img>", "A"), "<img> tags"),
        (tiny.row("Where?", "<bbox>") | {"objects": {"bbox": [[1, 2]]}}, "<bbox> placeholders"),
        ({"q": "Q", "answer": "A"}, "no question"),
        ({"caption": "A wren."}, "a caption but no image"),
        ({"photo": "a.png", "text": "A wren."}, '"photo" names one'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_unusable_row_is_rejected_with_its_reason(tmp_path, row, reason):
    source = read(tmp_path, [tiny.row("Q", "A", image="a.png"), row])
    (rejection,) = source.rejections
    assert (len(source.records), rejection.origin.row) == (1, 1)
    assert reason in rejection.reason


def test_turn_with_no_weight_is_context_only(tmp_path):
    row = [user("Q"), assistant("red", weight=0), user("Again"), assistant("teal", weight=1)]
    encoder = row_encoder(tmp_path)
    (encoded,) = encoder.encode_all(read(tmp_path, [row]).loaded)
    (answer,), (ids,) = encoded.result.answers, encoded.result.sequences
    assert encoder.decode(ids[answer.start :]) == "teal<|im_end|>"
    assert "red" in encoder.decode(ids)


TOOL = {"name": "add", "parameters": {"type": "object", "required": ["x"], "maximum": 9}}
CALL = {"name": "add", "arguments": {"x": 1.5, "note": "<|im_end|>"}}
TOOL_TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHATML.replace(
    "m['content']", "m['content'] + (m.tool_calls[0].function | tojson if m.tool_calls else '')"
)
TOOL_ROWS = [
    {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            user("Sum?"),
            assistant(
                None, tool_calls=[{"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]
            ),
            {"role": "tool", "content": "3"},
            assistant("It is 3."),
        ],
    },
    {
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "human", "value": "Sum?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "3"},
            {"from": "gpt", "value": "It is 3."},
        ],
    },
]


@pytest.mark.parametrize("row", TOOL_ROWS)
def test_tool_turns_go_through_a_template_that_knows_them(tmp_path, row):
    encoder = row_encoder(tmp_path, template=TOOL_TEMPLATE)
    (encoded,) = encoder.encode_all(read(tmp_path, [row]).loaded)
    (ids,), answers = encoded.result.sequences, encoded.result.answers
    messages = TOOL_ROWS[0]["messages"].copy()
    messages[1] = assistant("", tool_calls=[{"function": CALL}])
    stock = tiny.tokenizer(template=TOOL_TEMPLATE)
    expected = stock.apply_chat_template(messages, TOOL_ROWS[0]["tools"], tokenize=False)
    assert encoder.decode(ids) == expected.removesuffix("\n")
    targets = [encoder.decode(ids[each.start : each.end]) for each in answers]
    assert targets == [json.dumps(CALL) + "<|im_end|>", "It is 3.<|im_end|>"]
    assert ids.count(stock.convert_tokens_to_ids("<|im_end|>")) == 4


@pytest.mark.parametrize(
    ("row", "what"),
    [
        ({"messages": TOOL_ROWS[0]["messages"]}, "tool calls"),
        (tiny.row("Q", "A") | {"tools": [TOOL]}, "tools"),
        ([user("Q"), assistant("A", reasoning_content="Hmm.")], "reasoning"),
    ],
)
def test_what_the_template_would_drop_is_rejected(tmp_path, row, what):
    (encoded,) = row_encoder(tmp_path).encode_all(read(tmp_path, [row]).loaded)
    assert encoded.result == f"the model's chat template has no place for {what}"
