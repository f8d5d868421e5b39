"""Times evaluation beside batched stock `generate`: `python -m benchmarks.evaluation [TOKENS]...`.

Five questions about each image, SigLIP-base + SmolLM2-135M with random weights, in fp32. Such a
model never stops, so every answer has TOKENS tokens. Both sides load the model and read the files.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import load_from_disk
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import commands
from benchmarks.fixtures import SIZES, write_models, write_rows
from benchmarks.training import FOLDER, ON_GPU
from vlgraft import paths
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import Settings
from vlgraft.evaluation.asking import Subjects
from vlgraft.evaluation.responder import Cache
from vlgraft.evaluation.scoring import evaluate
from vlgraft.model.device import local_device
from vlgraft.model.graft import Graft
from vlgraft.model.stock import save_export

NUM_QUESTIONS, BATCH_SIZES = (2560, (64, 128, 320)) if ON_GPU else (40, (8, 20, 40))


def stock_answers(export: Path, rows: list[Any], batch_size: int, limit: int) -> list[str]:
    model = AutoModelForImageTextToText.from_pretrained(export).to(local_device())
    processor, answers = AutoProcessor.from_pretrained(export), dict[int, str]()
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]["question"]))

    def collate(batch: list[int]) -> tuple[list[int], Any]:
        contents = [
            [
                {"type": "image", "path": rows[x]["image"]},
                {"type": "text", "text": rows[x]["question"]},
            ]
            for x in batch
        ]
        return batch, processor.apply_chat_template(
            [[{"role": "user", "content": content}] for content in contents],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )

    for batch, inputs in DataLoader(order, batch_size, collate_fn=collate, num_workers=8 * ON_GPU):  # type: ignore[arg-type]
        inputs = inputs.to(model.device)
        new = model.generate(**inputs, max_new_tokens=limit)[:, inputs.input_ids.shape[1] :]
        answers |= dict(
            zip(batch, processor.batch_decode(new, skip_special_tokens=True), strict=True)
        )
    return [answers[index].strip() for index in range(len(rows))]


def write_export(models: Path, folder: Path) -> None:
    """Its head writes only tokens that the tokenizer can show, so that answers can be compared."""
    parts = (Pretrained(str(models / name), "local") for name in ("vision", "language"))
    graft = Graft.from_base_models(BaseModels(next(parts), next(parts)), "fp32", local_device())
    graft.head.weight[len(graft.tokenizer) - 1 :] = 0
    save_export(graft, folder)


def main(limits: list[int]) -> None:
    write_models(models := FOLDER / "135m", SIZES["135m"])
    file = write_rows(FOLDER / "questions.jsonl", "questions", NUM_QUESTIONS, 5)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        workspace = Path(scratch)
        names = {f"model.{name}": models / name for name in ("vision", "language")}
        commands.init(workspace, file, names | {"data.test.source": file})
        for stage in ("snapshot", "tokenizer", "prepare@test"):
            commands.stage(stage, workspace)
        write_export(models, export := workspace / "export")
        test = {"test": load_from_disk(workspace / paths.prepared("test"))}
        for limit in limits:
            options: Any = {"evaluate": {"max_new_tokens": limit, "controls": []}}
            settings = Settings(**options, hardware={"num_devices": 1})
            started, cache = time.perf_counter(), Cache(workspace / f"features{limit}", 50)
            ours = [x["prediction"] for x in evaluate(Subjects(export), test, settings, cache)[1]]
            seconds, stock, same = time.perf_counter() - started, {}, {}
            for size in BATCH_SIZES:
                started = time.perf_counter()
                answers = stock_answers(export, rows, size, limit)
                stock[size] = round(time.perf_counter() - started, 1)
                same[size] = sum(x == y for x, y in zip(ours, answers, strict=True))
            result = {"tokens": limit, "questions": len(rows), "distinct_answers": len(set(ours))}
            ratio = round(min(stock.values()) / seconds, 2)
            times = {"ours": round(seconds, 1), "stock": stock, "ratio": ratio, "same": same}
            print(json.dumps(result | times), flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main([int(each) for each in sys.argv[1:]] or [4, 64])
