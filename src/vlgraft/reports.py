"""The files under `reports/`, and the closing summary that is drawn from them."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.console import say
from vlgraft.evaluation.results import Results

# Set by a caller that shows the summary itself, whether or not the last stage runs.
DEFER_SUMMARY_VARIABLE = "VLGRAFT_DEFER_SUMMARY"

RECORD = "record"  # The last stage, which shows it otherwise.

SUMMARY = """
{scores}

{files}

Next
  vlgraft chat       ask the model
  mlflow ui          compare runs
  dvc metrics show   list every number
  dvc plots show     draw the loss curves
  dvc repro          rerun what a change to params.yaml affects
"""


def write_report(name: str, content: Any) -> None:
    paths.REPORTS.mkdir(exist_ok=True)
    paths.report(name).write_text(json.dumps(content, indent=2) + "\n")


def read_report(name: str) -> Any:
    return json.loads(paths.report(name).read_text())


def write_lines(path: Path, items: Iterable[Mapping[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(item) + "\n" for item in items)


def write_curves(stage: str, steps: Sequence[Mapping[str, float | None]]) -> None:
    paths.REPORTS.mkdir(exist_ok=True)
    with paths.curves(stage).open("w", newline="") as file:
        names = dict.fromkeys(["step", "loss", *(name for step in steps for name in step)])
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        writer.writerows(steps)


def mark_skipped(output_folder: Path, marker: str = "SKIPPED") -> None:
    """DVC expects every output of a stage, even of one that has nothing to do."""
    output_folder.mkdir(parents=True, exist_ok=True)
    (output_folder / marker).touch()


def show_summary() -> None:
    results, blocks = Results.load(paths.SCORES), []
    for title, rows, remarks in results.tables():
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        )
        blocks.append("\n  ".join([f"Scores on {title}", *lines, *remarks]))
    files = {"Model": paths.EXPORT, "Report": paths.REPORT_PAGE}
    if any(each.questions for each in results.sets.values()):
        files["Answers"] = paths.PREDICTIONS
    listed = "\n".join(f"{name:<10}{path.resolve()}" for name, path in files.items())
    say(SUMMARY.format(scores="\n\n".join(blocks), files=listed))
