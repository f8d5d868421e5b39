"""The report: one HTML file that needs no other, and runs no script."""

import base64
import csv
import io
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlgraft.data.images import load_image
from vlgraft.data.records import IMAGE_PLACEHOLDER
from vlgraft.evaluation.results import BASELINE, MODEL, TITLES, Results, number, spoken

GALLERY_SIZE = 60  # For each test set.
THUMBNAIL_SIDE = 256
MOST_IMAGES_SHOWN = 4  # For one question.


def write_page(
    path: Path,
    title: str,
    results: Results,
    predictions: Sequence[Mapping[str, Any]],
    curves: Mapping[str, Path],
) -> None:
    """`curves` has the steps' CSV file of each training stage."""
    loader = PackageLoader("vlgraft.evaluation", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"number": number, "spoken": spoken, "thumbnail": cache(_thumbnail)}
    page = environment.get_template("report.html.j2").render(
        title=title,
        results=results,
        galleries={name: _gallery(name, predictions) for name in results.sets},
        curves=_loss_curves(curves),
        titles=TITLES,
        model=MODEL,
        baseline=BASELINE,
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _gallery(set_name: str, predictions: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Worst first: by the headline score, and then by loss."""
    own = [each for each in predictions if each["set"] == set_name]
    scored = [each for each in own if each["score"] is not None] or own
    scored.sort(key=lambda each: (each["score"] or 0, -each["loss"]))
    return [_card(each) for each in scored[:GALLERY_SIZE]]


def _card(line: Mapping[str, Any]) -> dict[str, Any]:
    question = line["question"].replace(IMAGE_PLACEHOLDER, "") if line["images"] else None
    return dict(
        line,
        question=(question or line["question"]).strip(),
        images=line["images"][:MOST_IMAGES_SHOWN],
        references=list(dict.fromkeys(line["references"])),
    )


def _thumbnail(path: str) -> str:
    image, file = load_image(path), io.BytesIO()
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(file, "JPEG", quality=80)
    return _data_url("image/jpeg", file)


def _loss_curves(curves: Mapping[str, Path]) -> str | None:
    from matplotlib.figure import Figure

    stages = {x: list(csv.DictReader(path.read_text().splitlines())) for x, path in curves.items()}
    if not (stages := {stage: steps for stage, steps in stages.items() if steps}):
        return None
    figure, file = Figure(figsize=(5 * len(stages), 2.6), layout="constrained"), io.BytesIO()
    for place, (stage, steps) in enumerate(stages.items(), start=1):
        axes = figure.add_subplot(1, len(stages), place, title=stage, xlabel="step", ylabel="loss")
        axes.spines[["top", "right"]].set_visible(False)
        for column, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o-")):
            if points := [(int(x["step"]), float(x[column])) for x in steps if x.get(column)]:
                axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2)
        axes.legend(frameon=False)
    figure.savefig(file, format="png", dpi=160)
    return _data_url("image/png", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
