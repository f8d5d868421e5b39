"""Settings that say what the model is scored on, how, and beside what."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from vlgraft.config.data import SourceOptions
from vlgraft.config.section import Section, Text

MAIN_SET = "test"
SET_PREFIX = "sets."  # Before a named set's name, where that stands among the splits.

Metric = Literal[
    "multiple_choice",
    "vqa_accuracy",
    "yes_no",
    "rouge",
    "cider",
    "bleu",
    "unigram_f1",
    "exact_match",
    "distinct",
]
Control = Literal["shuffled_images", "blank_images", "before_finetuning"]


class Scoring(Section):
    metrics: list[Metric] | None = Field(
        None,
        description="Such as `[yes_no, bleu]`; null: those that suit the rows; `[]`: loss alone",
    )
    by: list[Text] = Field([], description="Columns of the data to break the scores down by")


class NamedSet(Scoring, SourceOptions):
    source: Text

    @model_validator(mode="after")
    def _only_answers_count(self) -> Self:
        return self.refusing({"only its answers are scored": self.loss_on == "all"})


class Baseline(Section):
    model: Text | None = Field(
        None, description="A folder, a Hub id or `id@revision` to ask the same questions"
    )
    processor: dict[str, Any] | None = Field(
        None, description="Options for its processor, such as `{do_image_splitting: false}`"
    )

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        return self.refusing({"processor needs a model": self.processor and not self.model})


class Benchmarks(Section):
    tasks: list[Text] = Field([], description="Of `lmms-eval` or, for a text model, of `lm-eval`")
    include: Text | None = Field(None, description="A folder of your own task files")
    limit: int | None = Field(None, ge=1, description="Use only the first rows of each task")

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        is_idle = not self.tasks and (self.include or self.limit)
        return self.refusing({"include and limit need tasks": is_idle})


class EvaluateSettings(Scoring):
    max_new_tokens: int = Field(256, ge=1, description="Longest answer to generate")
    controls: list[Control] = Field(
        list(get_args(Control)), description="What else to ask, to show what the score is worth"
    )
    sets: dict[Annotated[str, Field(pattern=r"^[\w-]{1,64}$")], NamedSet] | None = Field(
        None, description="More test sets, such as `{pope: {source: pope.jsonl, by: [category]}}`"
    )
    baseline: Baseline = Field(Baseline(), description="Another model to compare with")
    benchmarks: Benchmarks = Field(Benchmarks(), description="Public benchmarks")

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        is_taken = MAIN_SET in (self.sets or ())
        is_idle = self.baseline.model and all(x.metrics == [] for x in self.scorings.values())
        problems = {
            f"the set {MAIN_SET} is data.test, so choose another name": is_taken,
            "a baseline has no loss to compare, so it needs metrics": is_idle,
        }
        return self.refusing(problems)

    @property
    def scorings(self) -> dict[str, Scoring]:
        """Of every test set, by its name."""
        return {MAIN_SET: self, **(self.sets or {})}


def split_of(set_name: str) -> str:
    return set_name if set_name == MAIN_SET else SET_PREFIX + set_name


def is_for_testing(split: str) -> bool:
    return split == MAIN_SET or split.startswith(SET_PREFIX)


def settings_key(split: str) -> str:
    return f"evaluate.{split}" if split.startswith(SET_PREFIX) else f"data.{split}"
