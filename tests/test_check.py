"""`vlgraft check`, and the examples in the manual."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tiny
from helpers import three_pictures
from vlgraft.cli import app

ROWS = [
    tiny.row("<image>\nWhat colour?", "red", "Sure?", " yes, [bold]sure\x1b[2J", image="a.png"),
    tiny.row("Q"),
    {"image": "a.png", "caption": ["One.", "Two é."]},
    {"text": "red teal " * 20},
]


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    three_pictures(tmp_path)
    tiny.language_model(tmp_path / "language")
    tiny.vision_model(tmp_path / "vision")
    for weights in tmp_path.glob("*/*.safetensors"):
        weights.unlink()

    def run(*arguments, status=0, models=True):
        chosen = ["--set=model.vision=vision", "--set=model.language=language"] * models
        result = CliRunner().invoke(app, ["check", *chosen, *map(str, arguments)])
        assert result.exit_code == status, result.output
        return (
            list(map(json.loads, result.stdout.splitlines()))
            if "--json" in arguments
            else result.output
        )

    return run


def test_json_has_one_line_for_each_row_and_needs_no_weights_or_workspace(tmp_path, check):
    tiny.jsonl(tmp_path / "rows.jsonl", ROWS)
    words = tiny.tokenizer()
    all_but_the_first_token = words.decode(words.encode(ROWS[3]["text"])[1:])
    before = set(tmp_path.iterdir())
    assert check("rows.jsonl", "--json") == [
        {"row": 0, "images": 1, "supervised": ["red", " yes, [bold]sure\x1b[2J"]},
        {"row": 1, "rejected": "it has no assistant turn to train on"},
        {"row": 2, "images": 1, "supervised": ["One.", "Two é."]},
        {"row": 3, "images": 0, "supervised": [all_but_the_first_token]},
    ]
    assert set(tmp_path.iterdir()) == before


def test_json_shows_what_is_left_of_a_truncated_answer(tmp_path, check):
    tiny.jsonl(tmp_path / "rows.jsonl", [tiny.row("Q", "red" + " red" * 50)])
    (line,) = check("rows.jsonl", "--json", "--set", "data.max_length=20")
    assert re.fullmatch("red( red){1,15}", *line["supervised"])


def test_report_has_counts_lengths_savings_targets_and_rejections(tmp_path, check):
    tiny.jsonl(tmp_path / "rows.jsonl", ROWS)
    output = check("rows.jsonl")
    assert "LLaVA or ShareGPT conversations in JSON Lines (1), captions in" in output
    assert "4 read, 1 rejected, 0 truncated; 4 to train on" in output
    assert "1 distinct, 16 tokens each" in output
    assert 20 < int(re.search(r"saves (\d+)%", output)[1]) < 50
    assert sum(map(int, re.findall(r"to \d+ +█* (\d+)", output))) == 4
    assert "⟦red<|im_end|>⟧" in output
    assert "[bold]sure\\x1b[2J" in output
    assert "rows.jsonl, row 1: it has no assistant turn" in output


def test_it_lists_every_rejection_and_then_fails_as_prepare_would(tmp_path, check):
    tiny.jsonl(tmp_path / "rows.jsonl", [ROWS[0], *[ROWS[1]] * 40])
    output = check("rows.jsonl", status=1)
    assert output.count("it has no assistant turn") == 40
    assert "Error: 40 of the 41 rows in rows.jsonl are unusable" in output
    assert len(check("rows.jsonl", "--json", "--set", "data.max_rejected=1")) == 41


def test_images_columns_and_text_only(tmp_path, check):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/rows.csv").write_text("pic;said\na.png;Red\n")
    columns = ["--set=data.finetune.columns.image=pic", "--set=data.finetune.columns.caption=said"]
    assert "None of the images" in check("tables/rows.csv", *columns, status=1)
    arguments = ["tables/rows.csv", *columns, "--images", ".", "--json"]
    assert check(*arguments)[0]["supervised"] == ["Red"]
    (line,) = check(*arguments, "--set", "model.vision=null", status=1)
    assert line["rejected"] == "it has an image, and model.vision is null"


def test_in_a_workspace_it_uses_the_settings_and_leaves_them_alone(tmp_path, check, monkeypatch):
    (tmp_path / "rows.csv").write_text("q,a\nWhy?,red teal red teal\n")
    own = [
        "--vision=null",
        "--language=language",
        "--set=data.finetune.columns={question: q, answer: a}",
    ]
    assert CliRunner().invoke(app, ["init", "work", "--data=rows.csv", *own]).exit_code == 0
    monkeypatch.chdir(tmp_path / "work")
    params = Path("params.yaml").read_text()
    assert check("../rows.csv", "--json", models=False)[0]["supervised"] == ["red teal red teal"]
    assert "1 truncated" in check("../rows.csv", "--set=data.max_length=16", models=False)
    assert Path("params.yaml").read_text() == params


def test_every_example_in_the_manual_reads_with_no_rejection(tmp_path, check):
    page = (Path(__file__).parents[1] / "docs/formats.md").read_text()
    examples = re.findall(r"```(json|csv|txt)\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 10
    for suffix, text in examples:
        (tmp_path / f"example.{suffix}").write_text(text)
        assert all("supervised" in line for line in check(f"example.{suffix}", "--json"))
