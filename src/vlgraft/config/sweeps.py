"""The search space of an experiment, and how to search it."""

import math
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from vlgraft.config.section import Section
from vlgraft.errors import UserError

MOST_TRIALS = 10_000
# These choose the validation rows or their tokens, so the trials' losses could not be compared.
INCOMPARABLE = re.compile(
    r"seed|data(\..*)?|model|model\.(language|tokenizer|train_tokenizer.*)"
    r"|pretrain|finetune|\w+\.validation(\.rows)?|\w+\.profile_steps"
)
UNSEARCHABLE = re.compile(r"\w+\.checkpoint.*|hardware(\.(num_devices|hostfile|ssh))?")


class Range(Section):
    """Of integers if both ends are written as integers."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        problems = {
            "low should be less than high": self.low >= self.high,
            "a log range starts above 0": self.log and self.low <= 0,
        }
        return self.refusing(problems)


class Search(Section):
    space: Annotated[
        dict[str, Annotated[list[Any], Field(min_length=1)] | Range], Field(min_length=1)
    ]
    sampler: Literal["grid", "random", "sobol", "tpe"] = "tpe"
    trials: int | None = Field(None, ge=1, le=MOST_TRIALS)
    start: list[dict[str, Any]] = Field([])  # Points to try first.
    prune: bool = False

    @property
    def num_trials(self) -> int:
        if self.sampler != "grid":
            return self.trials or 0
        size = math.prod(len(each) for each in self.space.values() if isinstance(each, list))
        return min(size + len(self.start), self.trials or MOST_TRIALS + 1)

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        has_range = any(isinstance(each, Range) for each in self.space.values())
        problems: dict[str, object] = {
            "a grid needs a list for each key": self.sampler == "grid" and has_range,
            f"the sampler {self.sampler} needs a number of trials": not self.num_trials,
            f"the grid has over {MOST_TRIALS:,} points": self.num_trials > MOST_TRIALS,
        }
        for key in filter(INCOMPARABLE.fullmatch, self.space):
            problems[f"trials that differ in {key} have no common validation loss to rank by"] = 1
        for key in filter(UNSEARCHABLE.fullmatch, self.space):
            problems[f"{key} is the same for all trials of a sweep"] = 1
        for key, value in (pair for point in self.start for pair in point.items()):
            problems[f"start has {key}: {value}, which is outside the space"] = not self._has(
                key, value
            )
        return self.refusing(problems)

    def check_unsearched(self, keys: Iterable[str]) -> None:
        for key in self.space.keys() & keys:
            raise UserError(f"{key} cannot be set, since the sweep searches it.")

    def _has(self, key: str, value: Any) -> bool:
        if isinstance(options := self.space.get(key, []), list):
            return value in options
        return isinstance(value, int | float) and options.low <= value <= options.high
