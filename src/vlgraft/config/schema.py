"""Every setting, with its default. The descriptions become comments in a new `params.yaml`."""

from typing import Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from vlgraft.config.data import DataSettings
from vlgraft.config.hardware import Hardware
from vlgraft.config.section import Section, Text
from vlgraft.config.training import FinetuneSettings, TrainSettings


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
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="`bf16`, `fp16`, `fp32`, or `auto`: bf16 on a GPU that supports it"
    )
    load_in_4bit: bool = Field(False, description="QLoRA: train on a 4-bit language model")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model")


class EvaluateSettings(Section):
    max_new_tokens: int = Field(256, ge=1, description="Longest answer to generate")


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

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        if self.model.load_in_4bit and self.finetune.language == "full":
            raise ValueError("model.load_in_4bit needs finetune.language: lora")
        if self.model.load_in_4bit and self.hardware.stage() == 3:
            raise ValueError("ZeRO stage 3 cannot shard the weights of model.load_in_4bit")
        if not self.model.vision and (self.pretrain.vision_lr or self.finetune.vision_lr):
            raise ValueError("vision_lr needs an encoder, and model.vision is null")
        if self.pretrain.init_from and not self.data.pretrain.source:
            raise ValueError("pretraining is skipped, so set finetune.init_from instead")
        if self.finetune.init_from and self.data.pretrain.source:
            raise ValueError(
                "finetune.init_from replaces pretraining: set data.pretrain.source to null"
            )
        return self
