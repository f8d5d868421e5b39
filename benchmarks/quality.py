"""Whether speed costs accuracy: `python -m benchmarks.quality`. It downloads the demo's models.

vlgraft and the Trainer fine-tune the same pretrained projector and language model on the demo's
handwritten digits, for as many rows. Only adapters train: vlgraft's projector learns on
standardised features, which would favour it and hide what sharing prefixes does.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from datasets import load_from_disk

from benchmarks import commands, peers
from vlgraft import load_model, paths
from vlgraft.config.params import load_settings, with_values
from vlgraft.config.schema import Settings
from vlgraft.evaluation.asking import Subjects
from vlgraft.evaluation.responder import Cache
from vlgraft.evaluation.scoring import evaluate
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.reports import read_report

SEEDS = (0, 1, 2)
FIRST_TEST_IMAGE = "images/1597.png"  # The last 200.
SCORES = ("exact_match", "loss")


def change(values: dict[str, Any]) -> Settings:
    paths.PARAMS.write_text(with_values(paths.PARAMS.read_text(), values))
    return load_settings(paths.PARAMS)


def split_data() -> list[dict[str, str]]:
    """Returns the fine-tuning rows as the peer takes them."""
    commands.run("python", "demo/digits.py")
    folder = Path("demo/data").absolute()
    for name in ("captions", "questions"):
        rows = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for file, is_test in ((name, False), ("test", True)):
            own = [row for row in rows if (row["image"] >= FIRST_TEST_IMAGE) == is_test]
            (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return [
        {
            "image": str(folder / row["image"]),
            "question": row["conversations"][0]["value"].removeprefix("<image>\n"),
            "answer": row["conversations"][1]["value"],
        }
        for row in rows
        if row["image"] < FIRST_TEST_IMAGE
    ]


def ours(seed: int, fp8: bool) -> dict[str, Any]:
    change({"seed": seed, "finetune.fp8": fp8})
    for stage in ("snapshot", "finetune", "merge", "evaluate"):
        commands.stage(stage, Path())
    return read_report("evaluate")


def trainer(seed: int, rows: list[dict[str, str]]) -> dict[str, Any]:
    settings = load_settings(paths.PARAMS)
    own, (model, processor) = settings.finetune, load_model("start_as_llava")
    torch.manual_seed(seed)
    model = peers.with_adapters(model, own.lora)
    options = {"learning_rate": own.lr, "lr_scheduler_type": "cosine", "warmup_steps": own.warmup}
    options |= {"max_steps": int(own.budget.split()[0]), "adam_beta2": 0.95, "seed": seed}
    peers.train(
        "trainer",
        model,
        processor,
        rows,
        own.batch_size,
        train_sampling_strategy="random",
        **options,
    )
    model.merge_and_unload().save_pretrained("peer")
    processor.save_pretrained("peer")
    test, cache = {"test": load_from_disk(paths.prepared("test"))}, Cache(paths.FEATURE_CACHE, 1)
    return evaluate(Subjects(Path("peer")), test, settings, cache).results.flat()


def main() -> None:
    commands.run("vlgraft", "init", ".")
    rows = split_data()
    change({"data.test.source": "demo/data/test.jsonl", "evaluate.controls": []})
    commands.run("dvc", "repro", "pretrain", "prepare@finetune", "prepare@test")
    shutil.copytree(paths.ARTIFACTS / "pretrain", "start")
    export_bundle(Path("start"), Path("start_as_llava"), local_device())
    change({"data.pretrain.source": None, "finetune": {"init_from": "start", "parts": ["lora"]}})
    sides: dict[str, Any] = {
        "vlgraft": lambda seed: ours(seed, fp8=False),
        "Trainer": lambda seed: trainer(seed, rows),
        "vlgraft with FP8": lambda seed: ours(seed, fp8=True),
    }
    for side, run in sides.items():
        found = [run(seed) for seed in SEEDS]
        for name in SCORES:
            values = [each[name] for each in found]
            listed = ", ".join(f"{each:.3f}" for each in values)
            print(
                f"{side}, {name}: {fmean(values):.3f} ± {stdev(values):.3f} ({listed})", flush=True
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
