"""Settings that choose the base models, and what is built around them."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from vlgraft.config.section import Section, Text


class NewTokenizer(Section):
    vocab_size: int | None = Field(
        None, ge=260, le=2**20, description="Most tokens, 256 bytes among them; null: train none"
    )
    reserved: list[Text] = Field([], description="Texts that are always one token, like keywords")


class Design(Section):
    """What a bundle must remember, to be built again."""

    projector_depth: int = Field(2, ge=1, le=16, description="Layers; 1 is a linear map")
    pixel_shuffle: int = Field(1, ge=1, description="Join squares of this side into one token")
    patch_positions: Literal["none", "xy", "each"] = Field(
        "none", description="Learn `none`, a vector for `each` place, or one for its `xy`"
    )
    soft_prompts: int = Field(0, ge=0, le=64, description="Learned prefixes to choose among")
    soft_prompt_length: int = Field(8, ge=1, le=512, description="Vectors in each")
    from_scratch: bool = Field(
        False, description="Random weights, from the language model's config"
    )
    config: dict[str, Any] | None = Field(
        None, description="With `from_scratch`, changes to that config, such as `{n_layer: 4}`"
    )

    @property
    def has_stock_projector(self) -> bool:
        return (self.projector_depth, self.pixel_shuffle, self.patch_positions) == (2, 1, "none")

    @property
    def is_stock(self) -> bool:
        return self.has_stock_projector and not self.soft_prompts

    @property
    def num_prompt_tokens(self) -> int:
        return self.soft_prompt_length if self.soft_prompts else 0


class BaseModelSettings(Section):
    vision: Text | None = Field(
        "google/siglip-base-patch16-224",
        description="The vision encoder: a folder, a Hub id or `id@revision`; null: text only",
    )
    language: Text = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        description="The causal language model: a folder, a Hub id or `id@revision`",
    )
    image_size: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Side in pixels, a multiple of the patch size; null: the encoder's",
    )
    vision_layer: int = Field(
        -2, description="The encoder layer that gives the features: 1 is the first, -1 the last"
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        "auto", description="`bf16`, `fp16`, `fp32`, or `auto`: bf16 on a GPU that supports it"
    )
    load_in_4bit: bool = Field(False, description="QLoRA: train on a 4-bit language model")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with a model")
    tokenizer: Text | None = Field(
        None, description="A Hub id, a folder or a `tokenizer.json`; null: the language model's"
    )
    train_tokenizer: NewTokenizer = Field(NewTokenizer(), description="Or a BPE of the corpus")


class ModelSettings(Design, BaseModelSettings):
    @property
    def design(self) -> Design:
        return Design(**self.model_dump(include=set(Design.model_fields)))

    @property
    def has_own_tokenizer(self) -> bool:
        return bool(self.tokenizer or self.train_tokenizer.vocab_size)

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        new, usual_length = self.train_tokenizer, Design().soft_prompt_length
        problems = {
            "set tokenizer or train_tokenizer, not both": self.tokenizer and new.vocab_size,
            "train_tokenizer.reserved needs a vocab_size": new.reserved and not new.vocab_size,
            "a model's own dropout is off, so set pretrain.dropout or finetune.dropout": any(
                "drop" in key and value for key, value in (self.config or {}).items()
            ),
            "config needs from_scratch: true": self.config and not self.from_scratch,
            "random weights cannot be trained in 4 bits": self.from_scratch and self.load_in_4bit,
            "projector_depth, pixel_shuffle and patch_positions need an encoder": (
                not self.vision and not self.has_stock_projector
            ),
            "soft_prompt_length needs soft_prompts above 0": (
                not self.soft_prompts and self.soft_prompt_length != usual_length
            ),
        }
        return self.refusing(problems)
