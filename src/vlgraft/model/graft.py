"""The parts of a vision-language model, loaded and ready to train or export."""

from dataclasses import dataclass
from typing import Any

import torch

from vlgraft.config.pretrained import BaseModels
from vlgraft.data.template import load_tokenizer
from vlgraft.model.device import DTYPES
from vlgraft.model.language import load_language_model
from vlgraft.model.packed import PackedModel
from vlgraft.model.projector import Projector
from vlgraft.model.vision import Encoder, load_image_processor, load_tower


@dataclass
class Graft:
    base_models: BaseModels
    precision: str  # "bf16" or "fp32"
    tokenizer: Any
    image_processor: Any
    tower: Any
    vision_layer: int
    projector: Projector
    language: Any
    adapter: Any = None  # PEFT's wrapper around `language`, once that has LoRA layers.

    @classmethod
    def from_base_models(
        cls, models: BaseModels, precision: str, device: torch.device, seed: int = 0
    ) -> "Graft":
        """With a new projector."""
        layer, tokenizer = models.vision_layer(), load_tokenizer(models.language)
        language = load_language_model(models.language, tokenizer, DTYPES[precision], device)
        tower = load_tower(models, DTYPES[precision]).to(device)
        torch.manual_seed(seed)
        width = language.get_input_embeddings().embedding_dim
        projector = Projector(tower.config.hidden_size, width).to(device)
        processor = load_image_processor(models)
        return cls(models, precision, tokenizer, processor, tower, layer, projector, language)

    def encoder(self) -> Encoder:
        """Uses up the tower, so the graft cannot be exported afterwards."""
        return Encoder(self.tower, self.image_processor, self.vision_layer)

    def packed(self, max_length: int) -> PackedModel:
        head = self.language.get_output_embeddings()
        return PackedModel(self.projector, self.language.base_model, head, max_length)
