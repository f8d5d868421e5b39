"""Settings that change speed and memory, and results only by rounding."""

from typing import Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from vlgraft.config.section import Section, Text

# Keys of DeepSpeed's config that would change the result, or that a setting already has.
OWNED_KEYS = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "hardware.pack_length",
    "gradient_accumulation_steps": "hardware.pack_length",
    "managed_gradient_accumulation": "hardware.pack_length",
    "gradient_clipping": "max_grad_norm",
    "optimizer": "lr",
    "scheduler": "warmup",
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "model.precision"),
}


class Hardware(Section):
    num_devices: int | None = Field(
        None,
        ge=1,
        description="Processes that train or evaluate; null: one for each visible GPU, or one",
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
        50,
        ge=0,
        description="Disk for encoded images, to half of what is free; others are encoded anew",
    )
    zero_stage: Literal[0, 1, 2, 3] | None = Field(
        None, description="ZeRO stage; null: 0, or what `offload` or full fine-tuning calls for"
    )
    offload: Literal["optimizer", "parameters"] | None = Field(
        None, description="Keep the `optimizer`, or the `parameters` too, in CPU memory"
    )
    deepspeed: dict[str, Any] | None = Field(
        None, description="Raw keys to merge over the generated DeepSpeed config"
    )
    hostfile: Text | None = Field(
        None, description="DeepSpeed's list of nodes, as lines of `HOST slots=N`; null: one node"
    )
    ssh: bool = Field(True, description="Start other nodes by ssh; false: each runs `vlgraft join`")

    @field_validator("deepspeed")
    @classmethod
    def _raw_keys_are_not_ours(cls, raw: dict[str, Any] | None) -> dict[str, Any] | None:
        for key in sorted(OWNED_KEYS.keys() & (raw or {})):
            raise ValueError(f"set {OWNED_KEYS[key]} instead of its {key}")
        zero = (raw or {}).get("zero_optimization", {})
        if not isinstance(zero, dict) or "stage" in zero:
            raise ValueError("set hardware.zero_stage instead of its stage")
        return raw

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        least = {None: 0, "optimizer": 1, "parameters": 3}[self.offload]
        if self.zero_stage is not None and self.zero_stage < least:
            raise ValueError(f"offload: {self.offload} needs a zero_stage of at least {least}")
        if self.hostfile and self.num_devices:
            raise ValueError("the hostfile's slots count the devices, so num_devices must be null")
        return self

    def stage(self, is_large: bool = False) -> int:
        """`is_large` if several ranks train a whole model, whose state is worth sharing."""
        if self.zero_stage is not None:
            return self.zero_stage
        return 3 if self.offload == "parameters" else 2 if self.offload or is_large else 0
