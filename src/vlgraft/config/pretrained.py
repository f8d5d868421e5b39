"""Base models pinned to a revision, and what their configs tell before any weights load."""

from dataclasses import dataclass, field
from typing import Any

from vlgraft.config.model import Design
from vlgraft.errors import UserError, first_line


@dataclass(frozen=True)
class Pretrained:
    source: str  # A Hub id or a folder.
    revision: str  # The Hub commit, or a digest of the folder's files.
    trust_remote_code: bool = False

    def load(self, loader: Any, **options: Any) -> Any:
        """Calls the `from_pretrained` of a transformers class."""
        try:
            return loader.from_pretrained(
                self.source,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                **options,
            )
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"{self.source} needs to run its own Python code. "
                    "If you trust it, set model.trust_remote_code to true."
                ) from None
            raise UserError(f"Cannot load {self.source}: {first_line(error)}") from None

    def config(self) -> Any:
        from transformers import AutoConfig

        return self.load(AutoConfig)


@dataclass(frozen=True)
class BaseModels:
    vision: Pretrained | None  # None for a text model, which has no use for most of the rest.
    language: Pretrained
    requested_image_size: int | None = None
    requested_layer: int = -2
    design: Design = field(default_factory=Design)
    own_tokenizer: Pretrained | None = None  # A folder, in place of the language model's.

    @property
    def tokenizer(self) -> Pretrained:
        return self.own_tokenizer or self.language

    def language_config(self) -> Any:
        config, changes = self.language.config(), self.design.config
        if not changes:
            return config
        if unknown := [key for key in changes if not hasattr(config, key)]:
            sizes = ", ".join(key for key, each in config.to_dict().items() if type(each) is int)
            raise UserError(f"model.config: this model has no {unknown[0]}. It has {sizes}.")
        if "vocab_size" in changes:
            raise UserError("model.config: vocab_size follows from the tokenizer.")
        # From the file, so that what is derived from a changed value is derived anew.
        stored, _ = config.get_config_dict(self.language.source, revision=self.language.revision)
        renamed = {config.attribute_map.get(key, key): each for key, each in changes.items()}
        if "num_hidden_layers" in renamed:
            stored.pop("layer_types", None)
        try:
            return type(config).from_dict(stored | renamed)
        except Exception as error:  # Each architecture has its own ways to object.
            raise UserError(f"model.config: {' '.join(str(error).split())}") from None

    def vision_config(self) -> Any:
        """The encoder's config, without the text half that CLIP and SigLIP come with."""
        assert self.vision
        config = self.vision.config()
        config = getattr(config, "vision_config", config)
        sizes = ("patch_size", "image_size", "hidden_size", "num_hidden_layers")
        if not all(isinstance(getattr(config, name, None), int) for name in sizes):
            raise UserError(
                f"model.vision: {self.vision.source} is not a fixed-size vision transformer "
                "such as SigLIP, CLIP, DINOv2 or ViT."
            )
        return config

    def preprocessing(self) -> dict[str, Any]:
        """The encoder's `preprocessor_config.json`."""
        from transformers.image_processing_base import ImageProcessingMixin

        assert self.vision
        try:
            return ImageProcessingMixin.get_image_processor_dict(
                self.vision.source, revision=self.vision.revision
            )[0]
        except OSError:
            raise UserError(
                f"model.vision: {self.vision.source} has no preprocessor_config.json, "
                "which says how to normalise its images."
            ) from None

    def image_size(self) -> int:
        config = self.vision_config()
        if self.requested_image_size is None:
            # DINOv2 stores positions for 518 pixels, but its processor crops to 224.
            preprocessing = self.preprocessing()
            crop = preprocessing.get("do_center_crop") and preprocessing.get("crop_size")
            return (crop["height"] if isinstance(crop, dict) else crop) or config.image_size
        if self.requested_image_size % config.patch_size and (
            self.requested_image_size != config.image_size
        ):
            nearest = max(1, round(self.requested_image_size / config.patch_size))
            raise UserError(
                f"model.image_size cannot be {self.requested_image_size}: the encoder reads "
                f"patches of {config.patch_size} pixels. Try {nearest * config.patch_size}."
            )
        return self.requested_image_size

    def vision_layer(self) -> int:
        """The layer that gives the features, counted from 1."""
        layer, num_layers = self.requested_layer, self.vision_config().num_hidden_layers
        if not 1 <= abs(layer) <= num_layers:
            raise UserError(
                f"model.vision_layer cannot be {layer}: the encoder has layers 1 to {num_layers}. "
                "Try -2, the last but one."
            )
        return layer if layer > 0 else num_layers + 1 + layer

    def tokens_per_side(self) -> int:
        patches = self.image_size() // self.vision_config().patch_size
        if patches % self.design.pixel_shuffle:
            raise UserError(f"model.pixel_shuffle should divide the {patches} patches of a side.")
        return patches // self.design.pixel_shuffle

    def num_image_tokens(self) -> int:
        return self.tokens_per_side() ** 2 if self.vision else 0


def context_length(language_config: Any, limit: int) -> int:
    """`limit`, or the model's own context if that is shorter."""
    return min(limit, getattr(language_config, "max_position_embeddings", None) or limit)
