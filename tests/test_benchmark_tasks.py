"""The hand-over to the real lmms-eval and lm-eval, with local task files."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from helpers import base_models, exported, new_graft, three_pictures
from vlgraft import Chat, Sampling
from vlgraft.config.schema import Settings
from vlgraft.errors import UserError
from vlgraft.evaluation.harness import run_benchmarks
from vlgraft.evaluation.responder import Cache
from vlgraft.launch import RANK_VARIABLES

COLOURS = list(tiny.COLOURS)


def benchmarked(folder, tasks, vision="any", **options):
    own = {"tasks": tasks, "include": str(folder / "tasks")} | options
    settings = Settings(model={"vision": vision}, evaluate={"benchmarks": own, "max_new_tokens": 1})
    return run_benchmarks(folder / "export", settings, Cache(folder / "features", 1))


def test_lmms_eval_gets_the_answers_of_the_model(tmp_path, monkeypatch):
    for name in RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    three_pictures(tmp_path)
    chat = Chat(exported(tmp_path, new_graft(base_models(tmp_path))))
    rows = [
        {"question": f"Is it {x}?", "image": f"{tmp_path}/{y}.png"} for x in COLOURS for y in "abc"
    ]
    for number, row in enumerate(rows):
        chat.reset()
        row["answer"] = chat.ask(row["question"], [row["image"]], Sampling(4)) + "!" * (number < 3)
    tiny.lmms_task(tmp_path / "tasks", "asked", rows, generation_kwargs={"max_new_tokens": 4})
    score = benchmarked(tmp_path, ["asked"], limit=8)["asked"]["exact_match"]
    assert (score.value, score.count) == (5 / 8, 8)

    choice = {"output_type": "multiple_choice", "doc_to_choice": COLOURS, "doc_to_target": 0}
    tiny.lmms_task(tmp_path / "tasks", "chosen", rows, **choice)
    with pytest.raises(UserError, match="chosen does not ask for one generated answer"):
        benchmarked(tmp_path, ["chosen"])


def test_lm_eval_scores_a_text_model(tmp_path):
    folder = exported(tmp_path, new_graft(base_models(tmp_path, vision=None)))
    model, words = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))
    rows = []
    for number, question in enumerate(["Is it", "A square of", "the answer is", "What"]):
        logits = model(torch.tensor([words.encode(question)])).logits[0, -1]
        likeliest = logits[words.encode(" " + " ".join(COLOURS))].argmax().item()
        rows.append({"question": question, "label": (likeliest + (number == 0)) % 3})
    (tmp_path / "tasks").mkdir()
    task = {
        "task": "colours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tiny.jsonl(tmp_path / "rows.jsonl", rows))}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_target": "label",
        "doc_to_choice": COLOURS,
    }
    (tmp_path / "tasks/colours.yaml").write_text(json.dumps(task))
    score = benchmarked(tmp_path, ["colours"], vision=None)["colours"]["acc"]
    assert (score.value, score.count, score.interval[0] < 0.75) == (0.75, 4, True)
    with pytest.raises(UserError, match="lm-eval has no colors"):
        benchmarked(tmp_path, ["colors"], vision=None)
