"""Every setting, with its default. The descriptions become comments in a new `params.yaml`."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
)

SPLITS = ("pretrain", "finetune", "test")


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
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation != bool:  # noqa: E721
            raise ValueError("it is not a switch")
        return value


class ModelSettings(Section):
    vision: Text | None = Field(
        "google/siglip-base-patch16-224",
        description="The vision encoder: a folder, a Hub id or `id@revision`; null: text only",
    )
    language: Text = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        description="The causal language model: a folder, a Hub id or `id@revision`",
    )
    image_size: int | None = Field(
        None, ge=1, le=4096, description="Side of the square image in pixels; null: the encoder's"
    )
    vision_layer: int = Field(
        -2, description="The encoder layer that gives the features: 1 is the first, -1 the last"
    )
    precision: Literal["auto", "bf16", "fp32"] = Field(
        "auto", description="`bf16`, `fp32`, or `auto`: bf16 on a GPU that supports it"
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model")


Column = Literal["messages", "system", "question", "context", "answer", "image", "caption", "text"]


class SourceOptions(Section):
    source: Any = None  # Declared here to come first in params.yaml.
    images: Text | None = Field(
        None, description="The folder that image paths start from; null: each file's own"
    )
    columns: dict[Column, Text] | None = Field(
        None, description="Your names for columns, such as `{question: q}`; null: the usual ones"
    )
    prompt: Text = Field("Describe the image.", description="The question that a caption answers")
    subset: Text | None = Field(None, description="The configuration of a Hub dataset")
    split: Text | None = Field(
        None, description="Of a Hub dataset or a folder with splits; null: `train`, or `test`"
    )
    fraction: float = Field(1, gt=0, le=1, description="Use a seeded share of the rows")
    limit: int | None = Field(None, ge=1, description="Use a seeded sample of this many rows")


class SourceSettings(SourceOptions):
    source: Text
    weight: float | None = Field(None, gt=0)


SourceList = Annotated[
    list[
        Annotated[
            SourceSettings,
            BeforeValidator(lambda entry: {"source": entry} if isinstance(entry, str) else entry),
        ]
    ],
    Field(min_length=1),
]
ONE, SEVERAL = "(one)", "(several)"  # These stand among the keys of an error's location.


class SplitSettings(SourceOptions):
    source: Annotated[
        Annotated[Text | None, Tag(ONE)] | Annotated[SourceList, Tag(SEVERAL)],
        Discriminator(lambda value: SEVERAL if isinstance(value, list) else ONE),
    ] = Field(None, description="A file, folder, glob, `s3://` prefix or Hub id, or a list of them")

    @field_validator("source")
    @classmethod
    def _all_are_weighted_or_none(cls, source: Any) -> Any:
        if isinstance(source, list) and len({entry.weight is None for entry in source}) > 1:
            raise ValueError("either every source has a weight or none has")
        return source

    @property
    def sources(self) -> list[SourceSettings]:
        """An entry of a list takes from the split every option that it does not set."""
        shared = self.model_dump(exclude={"source"})
        if isinstance(self.source, list):
            own = [entry.model_dump(exclude_unset=True) for entry in self.source]
            return [SourceSettings(**shared | options) for options in own]
        return [SourceSettings(source=self.source, **shared)] if self.source else []


class Holdout(Section):
    fraction: float = Field(0.05, gt=0, le=0.5, description="Share of the fine-tuning rows")
    max_rows: int = Field(1000, ge=1, description="Stop holding out images at this many rows")


class DataSettings(Section):
    generator: Text | None = Field(
        None, description="A Python script that writes the sources, run when one is missing"
    )
    pretrain: SplitSettings = Field(
        SplitSettings(), description="Captions or documents. A null source skips pretraining"
    )
    finetune: SplitSettings = Field(SplitSettings(), description="Instructions and their answers")
    test: SplitSettings = Field(
        SplitSettings(), description="A null source is held out from `finetune`"
    )
    holdout: Holdout = Field(Holdout(), description="How much to hold out, with no test source")
    max_length: int = Field(
        2048, ge=2, description="Tokens in a row, images included; longer rows are truncated"
    )
    max_rejected: float = Field(
        0.01, ge=0, le=1, description="Fail past this share of unusable rows"
    )
    overlap: int = Field(
        0, ge=0, description="Tokens of context that a document's window repeats from the last"
    )
    fetch_urls: bool = Field(False, description="Download images that rows name by http(s) URL")

    @field_validator("test")
    @classmethod
    def _test_rows_count_alike(cls, test: SplitSettings) -> SplitSettings:
        if any(source.weight for source in test.sources):
            raise ValueError("every test row is scored once, so its sources take no weights")
        return test

    def sources(self, split: str) -> list[SourceSettings]:
        return getattr(self, split).sources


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


class Lora(Section):
    rank: int = Field(16, ge=1, description="Rank of each adapter")
    alpha: int = Field(32, ge=1, description="Updates are scaled by alpha / rank")
    targets: Annotated[list[Text], Field(min_length=1)] | None = Field(
        None, description="Layer names, such as `[q_proj, v_proj]`; null: every linear layer"
    )


class FinetuneSettings(TrainSettings):
    lr: LearningRate = 2e-4
    batch_size: BatchSize = 32
    budget: BudgetText = "2 epochs"
    lora: Lora = Field(Lora(), description="Adapters on the language model")


class EvaluateSettings(Section):
    max_new_tokens: int = Field(256, ge=1, description="Longest answer to generate")


class Hardware(Section):
    num_devices: int | None = Field(
        None, ge=1, description="Training processes; null: one for each visible GPU, or one on CPU"
    )
    num_workers: int | None = Field(
        None, ge=1, description="Processes that read and tokenize; null: one for each core, to 16"
    )
    pack_length: int | None = Field(
        None, ge=1, description="Most tokens in one pass of training; null: chosen for the device"
    )
    gradient_checkpointing: bool = Field(
        False, description="Recompute activations, for less memory and more time"
    )
    feature_cache_gb: float = Field(
        50, ge=0, description="Disk space for encoded images; the rest are encoded when needed"
    )


class Settings(Section):
    seed: int = Field(
        0, ge=0, lt=2**32, description="Seeds the split, the row order and new weights"
    )
    model: ModelSettings = Field(ModelSettings(), description="What to graft onto what")
    data: DataSettings = Field(DataSettings(), description="Paths start from the workspace")
    pretrain: TrainSettings = Field(
        TrainSettings(), description="Stage 1 trains the projector, or adapters if text only"
    )
    finetune: FinetuneSettings = Field(
        FinetuneSettings(), description="Stage 2 trains LoRA adapters and the projector"
    )
    evaluate: EvaluateSettings = Field(EvaluateSettings(), description="Scoring of the export")
    hardware: Hardware = Field(
        Hardware(), description="Speed and memory only: a change here reruns nothing"
    )
