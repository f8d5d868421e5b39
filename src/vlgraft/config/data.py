"""Settings that choose the data."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
)

from vlgraft.config.section import Section, Text

SPLITS = ("pretrain", "finetune", "test")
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
    loss_on: Literal["answers", "all"] = Field(
        "answers", description="Learn a dialogue's `answers`, or `all` of its text"
    )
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
        2048, ge=2, description="Tokens in a row or a window, images included; longer rows are cut"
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
        if any(each.loss_on == "all" for each in (test, *test.sources)):
            raise ValueError("only its answers are scored")
        return test

    def sources(self, split: str) -> list[SourceSettings]:
        return getattr(self, split).sources
