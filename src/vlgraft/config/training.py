"""Settings of the two training stages."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from vlgraft.config.section import Section, Text


class Budget(NamedTuple):
    amount: float
    unit: str  # "step", "epoch" or "token"

    @classmethod
    def parse(cls, text: str) -> "Budget":
        pattern = r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?) *(step|epoch|token)s?"
        match = re.fullmatch(pattern, text.strip().lower())
        if not match or not float(match[1]):
            raise ValueError("it should be an amount above 0 and a unit")
        if match[2] == "step" and not float(match[1]).is_integer():
            raise ValueError("it should be a whole number of steps")
        return cls(float(match[1]), match[2])


def _checked_budget(text: str) -> str:
    Budget.parse(text)
    return text


BudgetText = Annotated[
    str,
    AfterValidator(_checked_budget),
    Field(description="How long to train: `200 steps`, `2 epochs` or `1e9 tokens`"),
]
LearningRate = Annotated[float, Field(ge=0, description="Peak learning rate of AdamW")]
BatchSize = Annotated[int, Field(ge=1, description="Rows in one step, over all devices")]


class Checkpointing(Section):
    every_steps: int | None = Field(None, ge=1, description="Save this often; null: by time alone")
    every_minutes: float | None = Field(
        15, gt=0, description="And this often; null: by steps alone"
    )
    keep: int = Field(2, ge=1, description="How many of the newest to keep")
    keep_best: bool = Field(False, description="Also keep the one with the least validation loss")
    mirror: Annotated[Text, Field(pattern="^s3://[^/]")] | None = Field(
        None, description="An `s3://` prefix that gets a copy of each, for any machine to resume"
    )


class TrainSettings(Section):
    lr: LearningRate = 1e-3
    batch_size: BatchSize = 64
    budget: BudgetText = "1 epoch"
    rows_per_image: int = Field(
        5, ge=1, description="Rows of one image that are drawn together and share its cost"
    )
    warmup: float = Field(
        0.03, ge=0, le=1, description="Share of the steps that warm up, before cosine decay"
    )
    max_grad_norm: float | None = Field(
        1.0, gt=0, description="Clip gradients to this norm; null: never"
    )
    vision_lr: float | None = Field(
        None, gt=0, description="Also train the encoder, at this peak rate; null: frozen"
    )
    init_from: Text | None = Field(None, description="A bundle to start from: a folder or `s3://`")
    validation_rows: int = Field(
        0, ge=0, description="Rows held back, by image, to measure loss at each checkpoint"
    )
    checkpoint: Checkpointing = Field(Checkpointing(), description="A change here reruns nothing")

    @model_validator(mode="after")
    def _best_needs_validation(self) -> Self:
        if self.checkpoint.keep_best and not self.validation_rows:
            raise ValueError("checkpoint.keep_best needs validation_rows above 0, such as 200")
        return self


class Lora(Section):
    rank: int = Field(16, ge=1, description="Rank of each adapter")
    alpha: int = Field(32, ge=1, description="Updates are scaled by alpha / rank")
    dropout: float = Field(0, ge=0, lt=1, description="Share of an adapter's inputs to drop")
    targets: Annotated[list[Text], Field(min_length=1)] | None = Field(
        None, description="Layer names, such as `[q_proj, v_proj]`; null: every linear layer"
    )


class FinetuneSettings(TrainSettings):
    lr: LearningRate = 2e-4
    batch_size: BatchSize = 32
    budget: BudgetText = "2 epochs"
    language: Literal["lora", "full"] = Field(
        "lora", description="`lora` trains adapters, and `full` every weight of the language model"
    )
    lora: Lora = Field(Lora(), description="Adapters on the language model")
