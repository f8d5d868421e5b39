"""Settings of the two training stages."""

import math
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vlgraft.config.methods import Dro, Plateau, PromptLoss, Rank, Sophia
from vlgraft.config.section import Section, Text

USUAL_NUM_VALIDATIONS = 10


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
    Field(description="`200 steps`, `2 epochs` or `1e9 tokens`, rounded up to whole steps"),
]


def _checked_rate(value: Any) -> Any:
    if value == "auto":
        return value
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError("it should be a number that is not negative, or auto")


def _checked_warmup(value: Any) -> Any:
    is_steps = isinstance(value, str) and re.fullmatch(r"\d+ *steps?", value)
    if not (is_steps or (isinstance(value, int | float) and 0 <= value <= 1)):
        raise ValueError("it should be a share from 0 to 1, or a number and `steps`")
    return value


LearningRate = Annotated[
    float | Literal["auto"],
    BeforeValidator(_checked_rate),
    Field(description="Peak learning rate, or `auto` for a range test"),
]
BatchSize = Annotated[int, Field(ge=1, description="Rows in one step, over all devices")]
Part = Literal[
    "projector", "lora", "embeddings", "head", "norms", "language", "encoder", "soft_prompts"
]
Beta = Annotated[float, Field(gt=0, lt=1)]


class Checkpointing(Section):
    every_steps: int | None = Field(
        None, ge=1, description="Save a checkpoint this often; null: by time alone"
    )
    every_minutes: float | None = Field(
        15, gt=0, description="And this often; null: by steps alone"
    )
    keep: int = Field(2, ge=1, description="How many of the newest to keep")
    keep_best: bool = Field(False, description="Also keep the one with the least validation loss")
    mirror: Annotated[Text, Field(pattern="^s3://[^/]")] | None = Field(
        None, description="An `s3://` prefix that gets a copy of each, for any machine to resume"
    )


class Validation(Section):
    rows: int = Field(0, ge=0, description="Rows to hold back from this stage, by image; 0: none")
    every_steps: int | None = Field(
        None, ge=1, description="How often, and always at the last step; null: ten times in all"
    )
    at_start: bool = Field(False, description="Also before the first step")
    samples: int = Field(3, ge=0, le=64, description="Answers to generate and log each time")
    patience: int | None = Field(
        None, ge=1, description="Stop after this many with no gain, and keep the best; null: never"
    )


class TrainSettings(Section):
    lr: LearningRate = 1e-3
    batch_size: BatchSize = 64
    budget: BudgetText = "1 epoch"
    rows_per_image: int = Field(
        5, ge=1, description="Rows of one image to draw together: more is faster, and less varied"
    )
    subset: float = Field(
        1,
        gt=0,
        le=1,
        description="Train on a seeded share of the rows, by image; validation is unchanged",
    )
    parts: Annotated[list[Part], Field(min_length=1)] | None = Field(
        None, description="What trains, such as `[projector, lora, norms]`; null: the usual"
    )
    part_lr: dict[Part, Annotated[float, Field(gt=0)]] | None = Field(
        None, description="Peak rates that differ from `lr`, such as `{encoder: 2e-6}`"
    )
    init_from: Text | None = Field(None, description="A bundle to start from: a folder or `s3://`")
    dropout: float = Field(
        0,
        ge=0,
        lt=1,
        description="On each attention and MLP output; a shared prefix shares its dropout",
    )
    fp8: bool = Field(False, description="Run the language model's frozen layers in 8 bits")
    optimizer: Literal["adamw", "adafactor", "schedule_free", "sophia"] = Field(
        "adamw", description="`adamw`, `adafactor`, `schedule_free` or `sophia`"
    )
    betas: tuple[Beta, Beta] | None = Field(None, description="Null: the optimizer's usual ones")
    eps: float | None = Field(None, gt=0, description="Null: the optimizer's usual one")
    weight_decay: float = Field(0, ge=0, description="Never on norms or biases")
    max_grad_norm: float | None = Field(
        1.0, gt=0, description="Clip gradients to this norm; null: never"
    )
    schedule: Literal["cosine", "linear", "constant", "one_cycle", "plateau"] | None = Field(
        None,
        description="`cosine`, `linear`, `constant`, `one_cycle` or `plateau`; "
        "null: `cosine`, or `constant` for `schedule_free`",
    )
    warmup: Annotated[float | str, BeforeValidator(_checked_warmup)] = Field(
        0.03, description="A share of the steps, or `100 steps`"
    )
    min_lr: float = Field(0, ge=0, description="Where warm-up starts and decay ends")
    objective: Literal["uniform", "rank", "dro"] = Field(
        "uniform", description="`uniform`, or `rank` or `dro` to weigh rows by their loss"
    )
    profile_steps: int | None = Field(
        None, ge=1, le=100, description="Profile this many steps instead of training"
    )
    sophia: Sophia = Field(Sophia(), description="For `optimizer: sophia`")
    plateau: Plateau = Field(Plateau(), description="For `schedule: plateau`")
    rank: Rank = Field(Rank(), description="For `objective: rank`")
    dro: Dro = Field(Dro(), description="For `objective: dro`")
    validation: Validation = Field(Validation(), description="Loss and answers during training")
    checkpoint: Checkpointing = Field(Checkpointing(), description="A change here reruns nothing")

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        owners = {"sophia": "optimizer", "plateau": "schedule", "rank": "objective"}
        for name, key in (owners | {"dro": "objective"}).items():
            if getattr(self, key) != name and not getattr(self, name).is_default:
                raise ValueError(f"the options under {name} need {key}: {name}")
        needs_validation = {
            "checkpoint.keep_best": self.checkpoint.keep_best,
            "schedule: plateau": self.schedule == "plateau",
            "validation": not self.validation.is_default,
        }
        problems = {
            f"{name} needs validation.rows above 0, such as 200": wanted > self.validation.rows
            for name, wanted in needs_validation.items()
        } | {
            "adafactor has no betas": self.optimizer == "adafactor" and self.betas,
            "schedule_free does without decay, so its schedule must be null": (
                self.optimizer == "schedule_free" and self.schedule not in (None, "constant")
            ),
            "one_cycle sets its own lowest rates, so min_lr must be 0": (
                self.schedule == "one_cycle" and self.min_lr
            ),
            "min_lr is above lr": self.lr != "auto" and self.min_lr > self.lr,
            f"rank.fraction and rank.portion pick no row from a batch of {self.batch_size}": (
                self.objective == "rank" and not self.rank.places(self.batch_size)
            ),
        }
        return self.refusing(problems)

    @property
    def peak_lr(self) -> float:
        assert self.lr != "auto", "the range test comes first"
        return self.lr

    def validation_interval(self, num_steps: int) -> int:
        return self.validation.every_steps or math.ceil(num_steps / USUAL_NUM_VALIDATIONS)

    def warmup_steps(self, num_steps: int) -> int:
        if isinstance(self.warmup, str):
            return int(self.warmup.partition("step")[0])
        return math.ceil(self.warmup * num_steps)


class Lora(Section):
    rank: int = Field(16, ge=1, description="Rank of each adapter")
    alpha: int = Field(32, ge=1, description="Updates are scaled by alpha / rank")
    dropout: float = Field(
        0, ge=0, lt=1, description="Share of an adapter's inputs to drop; a shared prefix shares it"
    )
    targets: Annotated[list[Text], Field(min_length=1)] | None = Field(
        None, description="Layer names, such as `[q_proj, v_proj]`; null: every linear layer"
    )
    rslora: bool = Field(False, description="Scale by alpha / sqrt(rank) instead")
    dora: bool = Field(False, description="Learn each output's magnitude apart")
    pissa: bool = Field(False, description="Start from the weights' main singular vectors")


class FinetuneSettings(TrainSettings):
    lr: LearningRate = 2e-4
    batch_size: BatchSize = 32
    budget: BudgetText = "2 epochs"
    lora: Lora = Field(Lora(), description="Adapters on the language model, in either stage")
    prompt_loss: PromptLoss = Field(PromptLoss(), description="For several `model.soft_prompts`")
