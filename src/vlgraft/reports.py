"""The files under `reports/`, and the closing summary that is drawn from them."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.console import say

# Set by a caller that shows the summary itself, whether or not the last stage runs.
DEFER_SUMMARY_VARIABLE = "VLGRAFT_DEFER_SUMMARY"

SUMMARY = """
{scores}

{files}

Next
  mlflow ui          compare runs
  dvc metrics show   list every number
  dvc plots show     draw the loss curves
  dvc repro          rerun what a change to params.yaml affects
"""


def write_report(name: str, content: Any) -> None:
    paths.REPORTS.mkdir(exist_ok=True)
    paths.report(name).write_text(json.dumps(content, indent=2) + "\n")


def write_lines(path: Path, items: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(item) + "\n" for item in items)


def write_curves(stage: str, steps: Sequence[Mapping[str, float | None]]) -> None:
    paths.REPORTS.mkdir(exist_ok=True)
    with (paths.REPORTS / f"{stage}_steps.csv").open("w", newline="") as file:
        names = dict.fromkeys(["step", "loss", *(name for step in steps for name in step)])
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        writer.writerows(steps)


def mark_skipped(output_folder: Path, marker: str = "SKIPPED") -> None:
    """DVC expects every output of a stage, even of one that has nothing to do."""
    output_folder.mkdir(parents=True, exist_ok=True)
    (output_folder / marker).touch()


def show_summary() -> None:
    scores = json.loads(paths.report("evaluate").read_text())
    title, lines = "Scores on the test documents", {"loss": f"{scores['loss']:.3f}"}
    if scores["bits_per_byte"] and not scores["questions"]:
        lines["bits per byte"] = f"{scores['bits_per_byte']:.3f}"
    if scores["questions"]:
        title = f"Scores on {scores['questions']} test questions"
        matches = {"exact match": f"{scores['exact_match']:.3f}"}
        if scores["images"]:
            title += f" about {scores['images']} images"
            shuffled = scores["exact_match_shuffled_images"]
            text = "needs two test images" if shuffled is None else f"{shuffled:.3f}"
            matches["with images shuffled"] = text
        lines = matches | lines
    table = "\n".join([title, *(f"  {name:<23}{value}" for name, value in lines.items())])
    files = [f"Model     {paths.EXPORT.resolve()}"]
    files += [f"Answers   {paths.PREDICTIONS.resolve()}"] if scores["questions"] else []
    say(SUMMARY.format(scores=table, files="\n".join(files)))
