"""The parts of a model, loaded and ready to train or export."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from vlgraft.config.methods import PromptLoss
from vlgraft.config.pretrained import BaseModels
from vlgraft.data.template import load_tokenizer
from vlgraft.model.device import DTYPES
from vlgraft.model.head import Head
from vlgraft.model.language import Loading, load_language_model
from vlgraft.model.packed import PackedModel
from vlgraft.model.portable import SoftPrompts
from vlgraft.model.projector import Projector
from vlgraft.model.prompted import packed_model
from vlgraft.model.sharding import gathered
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
    soft_prompts: SoftPrompts | None = None
    prompt_loss: PromptLoss = field(default_factory=PromptLoss)
    changed: set[nn.Parameter] = field(default_factory=set)  # Base weights that have trained.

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
        tokenizer, design = load_tokenizer(models.tokenizer, has_vision), models.design
        torch.manual_seed(seed)
        language, head = load_language_model(models, tokenizer, dtype, device, loading)
        graft = cls(models, precision, tokenizer, language, head)
        if has_vision:
            graft.vision_layer = models.vision_layer()
            graft.image_processor = load_image_processor(models)
            graft.tower = load_tower(models, dtype).to(device)
            torch.manual_seed(seed)
            graft.projector = Projector(
                graft.tower.config.hidden_size * design.pixel_shuffle**2,
                language.get_input_embeddings().embedding_dim,
                design.projector_depth,
                design.patch_positions,
                models.tokens_per_side(),
            ).to(device)
        return graft

    @property
    def is_text_only(self) -> bool:
        return self.tower is None

    @torch.no_grad()
    def add_soft_prompts(self, seed: int = 0) -> SoftPrompts:
        """They start as the embeddings of random tokens."""
        design, table = self.base_models.design, self.language.get_input_embeddings()
        shape = design.soft_prompts, design.soft_prompt_length
        torch.manual_seed(seed)
        prompts = SoftPrompts(*shape, table.embedding_dim).to(self.language.device)
        token_ids = torch.randint(len(self.tokenizer), shape).to(self.language.device)
        with gathered(table.parameters()):
            prompts.vectors.copy_(table(token_ids))
        self.soft_prompts = prompts
        return prompts

    def encoder(self) -> Encoder | None:
        """Uses up the tower, so the graft cannot be exported afterwards."""
        shuffle = self.base_models.design.pixel_shuffle
        return self.tower and Encoder(self.tower, self.image_processor, self.vision_layer, shuffle)

    def packed(self, max_length: int, encoder: Encoder | None = None) -> PackedModel:
        """With an `encoder`, it takes pixels in place of features."""
        decoder, dtype = self.language.base_model, DTYPES[self.precision]
        arguments = self.projector, decoder, self.head, max_length, dtype, encoder
        return packed_model(self.soft_prompts, self.prompt_loss, *arguments)
