"""Runs a projector and a language model on packs. Training and held-out loss both use it."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlgraft.data.packs import Pack, PackShape
from vlgraft.model.attention import Tree, enable_tree_attention, hidden_states
from vlgraft.model.device import computing_in
from vlgraft.model.head import Head
from vlgraft.model.loss import target_losses
from vlgraft.model.vision import Encoder
from vlgraft.model.weights import layer_stack

# Masked attention costs the square of the length, and short packs repeat the shared prefixes.
DENSE_PACK_LENGTH = 1024


class PackedModel(nn.Module):
    """Frozen weights may have 16 bits. Trained ones stay fp32, or small updates would be lost."""

    def __init__(
        self,
        projector: nn.Module | None,
        decoder: Any,
        head: Head,
        max_length: int,
        dtype: torch.dtype | None = None,
        encoder: Encoder | None = None,
    ):
        super().__init__()
        self.projector, self.decoder, self.head = projector, decoder, head
        # As this module's own, ZeRO-3 gathers them for as long as the loss needs them.
        self.head_weight, self.head_bias = head.weight, head.bias
        self.encoder, self.tower = encoder, encoder and encoder.tower
        self.dtype = dtype or decoder.dtype
        self.compiled = False
        self.eval()
        self.shares_packs = enable_tree_attention(decoder, max_length)

    def train(self, mode: bool = True) -> Self:
        """Only the adapters have dropout. A base model's own stays off."""
        super().train(False)
        for name, module in self.named_modules():
            if ".lora_dropout." in name:
                module.train(mode)
        return self

    def wrap_layers(self, compiled: bool = False, checkpointed: bool = False) -> None:
        """Compiling also makes attention block-sparse, and wants packs of one length."""
        self.compiled = compiled
        for layer in layer_stack(self.decoder) if compiled else ():
            layer.forward = torch.compile(layer.forward, dynamic=False)  # Once: they share code.
        # Outside the compiled code: inside it, soft-capped attention gets wrong gradients.
        for model in filter(None, (self.decoder, self.tower)) if checkpointed else ():
            for layer in layer_stack(model):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def dense_shape(self, length: int | None = None) -> PackShape:
        """The packs that this model takes while it is not compiled."""
        return PackShape(length or DENSE_PACK_LENGTH, shared=self.shares_packs)

    def forward(self, pack: Pack, features: Tensor) -> Tensor:
        """The summed loss of each row's targets in this pack: [rows]."""
        hidden = self.target_states(pack, features)
        losses = target_losses(
            hidden, self.head, self._tensor(pack.target_ids), self.compiled, self.dtype
        )
        return losses.new_zeros(pack.num_rows).index_add(0, self._tensor(pack.target_rows), losses)

    def target_states(self, pack: Pack, features: Tensor) -> Tensor:
        """[image slots, vision width], or with an encoder the pixels -> [targets, width]"""
        embeddings = self.decoder.get_input_embeddings()(self._tensor(pack.token_ids))
        tree = Tree(self._tensor(pack.positions), self._tensor(pack.visible_until), self.compiled)
        with computing_in(self.dtype, embeddings.device):
            if self.encoder:
                features = self.encoder.run(features).flatten(0, 1)[: len(pack.image_slots)]
            # The projector runs on a pack with no images too, so that it always has a gradient.
            if self.projector is not None:
                patches = self.projector(features).to(embeddings.dtype)
                embeddings = embeddings.index_copy(0, self._tensor(pack.image_slots), patches)
            return hidden_states(self.decoder, embeddings, tree)[self._tensor(pack.target_slots)]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.decoder.device, non_blocking=True)
