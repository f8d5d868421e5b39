"""Times reading and tokenizing beside `datasets.map`: `python -m benchmarks.prepare [ROWS]`.

Both sides run as whole commands, with a worker for each core, on one made-up file in the shape
of LLaVA's 665,000-row mix.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

LANGUAGE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_DISTINCT_WORDS = 500_000
STAGES = ["snapshot", "prepare pretrain", "prepare finetune", "prepare test"]

# The quickest usual form: batched, in processes, and with neither targets nor a look at images.
PEER = f"""
import os, sys, time
import datasets
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({LANGUAGE!r})
roles = {{"human": "user", "gpt": "assistant"}}

def tokenize(rows):
    chats = [
        [{{"role": roles[turn["from"]], "content": turn["value"]}} for turn in turns]
        for turns in rows["conversations"]
    ]
    return {{"input_ids": tokenizer.apply_chat_template(chats, return_dict=False)}}

rows = datasets.load_dataset("json", data_files="rows.json", split="train", cache_dir="peer")
started = time.perf_counter()
rows.map(tokenize, batched=True, num_proc=os.cpu_count(), remove_columns=["conversations"])
open("map_seconds", "w").write(str(time.perf_counter() - started))
"""


def words(random: np.random.Generator) -> Iterator[str]:
    """With the frequencies of English: 1 / rank, and 1 / rank² past the commonest 10,000."""
    from transformers import AutoTokenizer

    vocabulary = AutoTokenizer.from_pretrained(LANGUAGE).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    common = [x[1:] for x in tokens if x[0] == "Ġ" and x[1:].isascii() and x[1:].isalpha()]
    pairs = random.integers(len(common), size=(NUM_DISTINCT_WORDS - len(common), 2))
    pool = np.array(common + [common[a] + common[b][:3] for a, b in pairs], object)
    ranks = np.arange(1, len(pool) + 1)
    cumulative = np.cumsum(1 / ranks / np.maximum(1, ranks / 10_000))
    marks = np.array([" "] * 52 + [", "] * 4 + [". "] * 3 + [".\n\n"], object)
    while True:
        picks = np.searchsorted(cumulative, random.random(10**6) * cumulative[-1])
        yield from pool[picks] + marks[random.integers(len(marks), size=10**6)]


def write_data(folder: Path, num_rows: int) -> None:
    """Five exchanges in a row on average, and two rows for each image."""
    random = np.random.default_rng(0)
    stream = words(random)

    def text(length: Any) -> str:
        return "".join(next(stream) for _ in range(length)).strip().capitalize()

    def row(number: int) -> dict[str, Any]:
        turns = []
        for _ in range(random.geometric(1 / 5)):
            answer_length = random.integers(30, 170) if random.random() < 0.25 else 2
            turns.append({"from": "human", "value": text(random.integers(5, 14)) + "?"})
            turns.append({"from": "gpt", "value": text(answer_length)})
        if number % 16 == 15:
            return {"id": str(number), "conversations": turns}
        turns[0]["value"] = f"<image>\n{turns[0]['value']}"
        return {"id": str(number), "image": image(number // 2), "conversations": turns}

    def image(number: int) -> str:
        name = f"images/{number // 10_000}/{number}.jpg"
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                folder / name
            )
        return name

    with (folder / "rows.json").open("w") as file:
        for number in range(num_rows):
            file.write(("," if number else "[") + "\n" + json.dumps(row(number), indent=2))
        file.write("\n]")


def measured(command: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and the peak in GB of the memory of all its processes, shared pages counted once."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    while True:
        try:
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
            if process.wait(1):
                sys.exit(f"{command} failed")
            return round(time.perf_counter() - started, 1), round(peak / 1e9, 2)
        except (psutil.TimeoutExpired, psutil.NoSuchProcess):
            continue


def run_stages(workspace: Path, stages: list[str]) -> dict[str, Any]:
    results = {
        stage: measured([sys.executable, "-m", *f"stages.{stage}".split()], workspace)
        for stage in stages
    }
    seconds = {stage: each[0] for stage, each in results.items()}
    total, peak = round(sum(seconds.values()), 1), max(each[1] for each in results.values())
    return {"stages": seconds, "seconds": total, "peak_gb": peak}


def main(num_rows: int) -> None:
    os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder, workspace = Path(scratch), Path(scratch, "workspace")
        write_data(folder, num_rows)
        init = ["vlgraft", "init", "workspace", "--data", "rows.json", "--language", LANGUAGE]
        subprocess.run(init, cwd=folder, check=True, capture_output=True)
        ours = run_stages(workspace, STAGES)
        again = run_stages(workspace, ["snapshot"])
        (folder / "rows.json").touch()  # The rows are read again, and the images only looked up.
        rows_only = run_stages(workspace, ["snapshot"])["seconds"]
        without_decoding = round(ours["seconds"] - ours["stages"]["snapshot"] + rows_only, 1)
        seconds, peak = measured([sys.executable, "-c", PEER], folder)
        map_seconds = round(float((folder / "map_seconds").read_text()), 1)
        results = {
            "rows": num_rows,
            "gb": round((folder / "rows.json").stat().st_size / 1e9, 2),
            "prepared": json.loads((workspace / "reports/prepare_finetune.json").read_text()),
            "ours": ours,
            "seconds_without_decoding_images": without_decoding,
            "unchanged_snapshot_seconds": again["seconds"],
            "peer": {"seconds": seconds, "map_seconds": map_seconds, "peak_gb": peak},
            "ratio": round(seconds / without_decoding, 2),
            "ratio_with_decoding_images": round(seconds / ours["seconds"], 2),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 665_000)
