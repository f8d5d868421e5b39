"""The parts of a model, loaded and ready to train or export."""

from dataclasses import dataclass, field
from typing import Any

import torch

from vlgraft.config.pretrained import BaseModels
from vlgraft.data.template import load_tokenizer
from vlgraft.model.device import DTYPES
from vlgraft.model.head import Head
from vlgraft.model.language import Loading, load_language_model
from vlgraft.model.packed import PackedModel
from vlgraft.model.projector import Projector
from vlgraft.model.vision import Encoder, load_image_processor, load_tower


@dataclass
class Graft:
    base_models: BaseModels
    precision: str  # "bf16", "fp16" or "fp32"
    tokenizer: Any
    language: Any
    head: Head
    adapter: Any = None  # PEFT's wrapper around `language`, once that has LoRA layers.
    # A text model has none of these.
    image_processor: Any = None
    tower: Any = None
    vision_layer: int = 0
    projector: Any = None
    changed: set[str] = field(default_factory=set)  # Which of "language" and "tower" have trained.

    @classmethod
    def from_base_models(
        cls,
        models: BaseModels,
        precision: str,
        device: torch.device,
        seed: int = 0,
        loading: Loading = Loading(),  # noqa: B008
    ) -> "Graft":
        """With a new projector, if there is an encoder."""
        has_vision, dtype = models.vision is not None, DTYPES[precision]
        tokenizer = load_tokenizer(models.language, has_vision)
        language, head = load_language_model(
            models.language, tokenizer, dtype, device, has_vision, loading
        )
        graft = cls(models, precision, tokenizer, language, head)
        if has_vision:
            graft.vision_layer = models.vision_layer()
            graft.image_processor = load_image_processor(models)
            graft.tower = load_tower(models, dtype).to(device)
            torch.manual_seed(seed)
            width = language.get_input_embeddings().embedding_dim
            graft.projector = Projector(graft.tower.config.hidden_size, width).to(device)
        return graft

    @property
    def is_text_only(self) -> bool:
        return self.tower is None

    def encoder(self) -> Encoder | None:
        """Uses up the tower, so the graft cannot be exported afterwards."""
        return self.tower and Encoder(self.tower, self.image_processor, self.vision_layer)

    def packed(self, max_length: int, encoder: Encoder | None = None) -> PackedModel:
        """With an `encoder`, it takes pixels in place of features."""
        decoder, dtype = self.language.base_model, DTYPES[self.precision]
        return PackedModel(self.projector, decoder, self.head, max_length, dtype, encoder)
