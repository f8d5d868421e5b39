"""Every setting, with its default. The descriptions become comments in a new `params.yaml`."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from vlgraft.config.data import SPLITS, DataSettings, SourceOptions, SourceSettings
from vlgraft.config.evaluation import SET_PREFIX, EvaluateSettings, split_of
from vlgraft.config.hardware import Hardware
from vlgraft.config.model import ModelSettings
from vlgraft.config.section import Section
from vlgraft.config.training import FinetuneSettings, Part, TrainSettings

VISION_PARTS = {"projector", "encoder"}
WITHIN_LANGUAGE = {"embeddings", "head", "norms"}


class RegistrySettings(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = Field(
        None, description="Register each export in MLflow under this name; null: none"
    )


class Settings(Section):
    seed: int = Field(
        0, ge=0, lt=2**32, description="Seeds samples, the split, row order and new weights"
    )
    model: ModelSettings = Field(ModelSettings(), description="What to graft onto what")
    data: DataSettings = Field(DataSettings(), description="Paths start from the workspace")
    pretrain: TrainSettings = Field(
        TrainSettings(), description="Stage 1: by default the projector, or adapters if text only"
    )
    finetune: FinetuneSettings = Field(
        FinetuneSettings(), description="Stage 2: by default LoRA adapters and the projector"
    )
    evaluate: EvaluateSettings = Field(EvaluateSettings(), description="Scoring of the export")
    registry: RegistrySettings = Field(RegistrySettings(), description="MLflow's model registry")
    hardware: Hardware = Field(
        Hardware(), description="Speed and memory only: a change here reruns nothing"
    )

    @property
    def training_stages(self) -> list[str]:
        return ["pretrain", "finetune"] if self.data.pretrain.source else ["finetune"]

    @property
    def harness(self) -> str:
        """The package that runs public benchmarks."""
        return "lmms-eval" if self.model.vision else "lm-eval"

    @property
    def splits(self) -> list[str]:
        """Those of `data`, and then one for each named test set."""
        return [*SPLITS, *map(split_of, self.evaluate.sets or ())]

    def sources(self, split: str) -> list[SourceSettings]:
        if split in SPLITS:
            return self.data.sources(split)
        named = (self.evaluate.sets or {})[split.removeprefix(SET_PREFIX)]
        return [SourceSettings(**named.model_dump(include=set(SourceOptions.model_fields)))]

    def parts(self, stage: str) -> list[Part]:
        if chosen := getattr(self, stage).parts:
            return chosen
        model = self.model
        projector: list[Part] = ["projector"] if model.vision else []
        prompts: list[Part] = ["soft_prompts"] if model.soft_prompts and stage == "finetune" else []
        if model.from_scratch and not (prompts and self.data.pretrain.source):
            return [*projector, "language", *prompts]
        if prompts or (projector and stage == "pretrain"):
            return projector + prompts
        return [*projector, "lora"]

    def training(self, stage: str) -> TrainSettings:
        """The stage's section, with its parts spelt out."""
        return getattr(self, stage).model_copy(update={"parts": self.parts(stage)})

    def what_shapes_results(self) -> str:
        ignored: Any = {"hardware": True, "pretrain": {"checkpoint"}, "finetune": {"checkpoint"}}
        return self.model_dump_json(indent=2, exclude=ignored)

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        model, lora, is_sharded = self.model, self.finetune.lora, self.hardware.stage() == 3
        first, last = (self.parts(self.training_stages[place]) for place in (0, -1))
        trained = {*first, *last}
        is_new = not getattr(self, self.training_stages[0]).init_from
        problems: dict[str, object] = {
            "ZeRO stage 3 cannot shard the weights of model.load_in_4bit": (
                model.load_in_4bit and is_sharded
            ),
            "DoRA and PiSSA read whole weights, which ZeRO stage 3 does not keep": (
                (lora.dora or lora.pissa) and is_sharded
            ),
            "finetune.lora would have no effect, as no stage has lora among its parts": (
                "lora" not in trained and not lora.is_default
            ),
            "PiSSA rewrites the base weights, which it cannot do in 4 bits": (
                lora.pissa and model.load_in_4bit
            ),
            "model.load_in_4bit freezes the language model, so train lora in its place": (
                model.load_in_4bit and "language" in trained
            ),
            "language cannot train beside lora, or after it": (
                "lora" in trained and "language" in last
            ),
            "pretraining is skipped, so set finetune.init_from instead": (
                self.pretrain.init_from and not self.data.pretrain.source
            ),
            "pretraining is skipped, so set finetune.profile_steps instead": (
                self.pretrain.profile_steps and not self.data.pretrain.source
            ),
            "finetune.init_from replaces pretraining: set data.pretrain.source to null": (
                self.finetune.init_from and self.data.pretrain.source
            ),
            "the projector would stay random: add projector to the parts of a stage": (
                is_new and model.vision and "projector" not in trained
            ),
            "model.from_scratch needs language among the parts of the first stage": (
                is_new and model.from_scratch and "language" not in first
            ),
            "another tokenizer needs embeddings or language among the parts of a stage": (
                is_new and model.has_own_tokenizer and not trained & {"embeddings", "language"}
            ),
            "model.soft_prompts and soft_prompts in finetune.parts need each other": (
                bool(model.soft_prompts) != ("soft_prompts" in last)
            ),
            "lm-eval cannot run soft prompts, so evaluate.benchmarks.tasks must be empty": (
                model.soft_prompts and not model.vision and self.evaluate.benchmarks.tasks
            ),
            "soft prompts train in finetune only": "soft_prompts" in self.parts("pretrain"),
            "finetune.prompt_loss needs two or more model.soft_prompts": (
                model.soft_prompts < 2 and not self.finetune.prompt_loss.is_default
            ),
            "Sophia's estimate of the Hessian does not cover the choice among soft prompts": (
                model.soft_prompts > 1 and self.finetune.optimizer == "sophia"
            ),
        }
        for stage in self.training_stages:
            problems |= self._stage_problems(stage)
        return self.refusing(problems)

    def _stage_problems(self, stage: str) -> dict[str, object]:
        own, parts, zero_stage = getattr(self, stage), set(self.parts(stage)), self.hardware.stage()
        rates = set(own.part_lr or ())
        idle = sorted(rates - parts - (WITHIN_LANGUAGE if "language" in parts else set()))
        return {
            f"{stage}.parts: a projector or encoder needs images, and model.vision is null": (
                parts & VISION_PARTS and not self.model.vision
            ),
            f"{stage}.parts has language, so it needs no lora": {"lora", "language"} <= parts,
            f"{stage}.part_lr names {', '.join(idle)}, which {stage}.parts does not train": idle,
            f"{stage}.lr cannot be auto when every part has its own rate": (
                own.lr == "auto" and parts <= rates
            ),
            f"{stage}.fp8 is for frozen layers that are neither in 4 bits nor sharded by ZeRO 3": (
                own.fp8 and ("language" in parts or self.model.load_in_4bit or zero_stage == 3)
            ),
            "Adafactor factors matrices, which ZeRO flattens: it needs stage 0, and no offload": (
                own.optimizer == "adafactor" and zero_stage
            ),
            "ZeRO stage 3 would miscount the steps of schedule_free: use a stage up to 2": (
                own.optimizer == "schedule_free" and zero_stage == 3
            ),
        }
