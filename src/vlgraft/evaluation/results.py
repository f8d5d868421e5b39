"""What evaluation finds. `reports/scores.json` holds it, for the summary and the model card."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from vlgraft.config.evaluation import MAIN_SET

MODEL, BASELINE = "model", "baseline"
SHUFFLED, BLANK, BEFORE = "shuffled_images", "blank_images", "before_finetuning"
TITLES = {
    MODEL: "model",
    SHUFFLED: "images shuffled",
    BLANK: "blank images",
    BEFORE: "before fine-tuning",
    BASELINE: "baseline",
}
ALWAYS_LISTED = ("loss", "bits_per_byte", "exact_match", f"exact_match_{SHUFFLED}")


class Response(NamedTuple):
    """To one question."""

    loss: float | None = None  # Summed over the reference's tokens.
    text: str | None = None
    option_losses: list[float] = []  # noqa: RUF012
    soft_prompt: int | None = None


class Score(Struct, frozen=True):
    value: float
    count: int  # The questions that it is about.
    interval: tuple[float, float] | None = None  # 95%

    def __str__(self) -> str:
        return number(self.value)

    @property
    def spread(self) -> str:
        return " to ".join(map(number, self.interval or ()))


Scores = dict[str, Score]


class SetResult(Struct):
    questions: int
    images: int
    headline: str  # The score that decides the verdict and the order of the gallery.
    scores: dict[str, Scores]  # For the model, and for each control and the baseline.
    breakdowns: dict[str, dict[str, Scores]] = {}  # For each column and each of its labels.
    ignores_image: bool = False
    remarks: list[str] = []  # The verdict comes first, if there is one.
    soft_prompt_shares: list[float] = []

    @property
    def title(self) -> str:
        if not self.questions:
            return "documents"
        return _counted(self.questions, "question") + (
            f" about {_counted(self.images, 'image')}" if self.images else ""
        )

    def table(self) -> list[list[str]]:
        """A header, and a row for each score."""
        others = [each for each in self.scores if each != MODEL]
        rows = [["", TITLES[MODEL], "95% interval", *map(TITLES.__getitem__, others)]]
        for name, own in self.scores[MODEL].items():
            part = f" ({own.count:,})" if own.count < self.questions else ""
            theirs = [str(self.scores[each].get(name, "")) for each in others]
            rows.append([spoken(name) + part, str(own), own.spread, *theirs])
        return rows


class Results(Struct):
    sets: dict[str, SetResult]
    baseline: str | None = None
    benchmarks: dict[str, Scores] = {}  # For each task.

    @classmethod
    def load(cls, path: Path) -> "Results":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def tables(self) -> list[tuple[str, list[list[str]], list[str]]]:
        """Each with its title before it, and its remarks after it."""
        tables = [(f"{x}: {own.title}", own.table(), own.remarks) for x, own in self.sets.items()]
        return tables + [("benchmarks", self.benchmark_table(), [])] * bool(self.benchmarks)

    def benchmark_table(self) -> list[list[str]]:
        return [["", TITLES[MODEL], "95% interval", "rows"]] + [
            [f"{task} {name}", str(score), score.spread, f"{score.count:,}" if score.count else ""]
            for task, scores in self.benchmarks.items()
            for name, score in scores.items()
        ]

    def flat(self) -> dict[str, float | None]:
        """For DVC and MLflow: all of the model's scores, and the main ones of the others."""
        numbers: dict[str, float | None] = dict.fromkeys(ALWAYS_LISTED)
        for set_name, result in self.sets.items():
            own: dict[str, float] = {"questions": result.questions, "images": result.images}
            for subject, scores in result.scores.items():
                for name, score in scores.items():
                    if subject == MODEL:
                        own[name] = score.value
                    elif name in ("loss", "exact_match", result.headline):
                        own[f"{name}_{subject}"] = score.value
            for index, share in enumerate(result.soft_prompt_shares):
                own[f"soft_prompt_{index}_share"] = share
            prefix = "" if set_name == MAIN_SET else f"{set_name}/"
            numbers |= {prefix + name: value for name, value in own.items()}
        for task, scores in self.benchmarks.items():
            numbers |= {f"benchmarks/{task}/{name}": each.value for name, each in scores.items()}
        return numbers


def spoken(score_name: str) -> str:
    name = re.sub(r"\b(rouge|dist) (.)", r"\1-\2", score_name.replace("_", " "))
    name = re.sub(r"\b(bleu|vqa|f1|rouge-.|dist-.)\b", lambda match: match[0].upper(), name)
    return name.replace("cider", "CIDEr").replace("yes no", "yes/no")


def number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 100 else f"{value:.4g}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
