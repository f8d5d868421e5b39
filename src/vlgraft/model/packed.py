"""Runs a projector and a language model on packs. Training and held-out loss both use it."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlgraft.data.packs import Pack, PackShape
from vlgraft.model.attention import Tree, enable_tree_attention, hidden_states
from vlgraft.model.head import Head
from vlgraft.model.loss import target_losses
from vlgraft.model.weights import layer_stack

# Masked attention costs the square of the length, and short packs repeat the shared prefixes.
DENSE_PACK_LENGTH = 1024


class PackedModel(nn.Module):
    """Frozen weights may be bf16. Trained ones stay fp32, so that small updates are not lost."""

    def __init__(self, projector: nn.Module | None, decoder: Any, head: Head, max_length: int):
        super().__init__()
        self.projector, self.decoder, self.head = projector, decoder, head
        self.shares_packs = enable_tree_attention(decoder, max_length)
        self.compiled = False
        self.eval()  # Dropout in a shared prefix would tie rows together, so there is none.

    def wrap_layers(self, compiled: bool = False, checkpointed: bool = False) -> None:
        """Compiling also makes attention block-sparse, and wants packs of one length."""
        self.compiled = compiled
        for layer in layer_stack(self.decoder):
            if compiled:  # The layers share their code, so it compiles once.
                layer.forward = torch.compile(layer.forward, dynamic=False)
            # Outside the compiled code: inside it, soft-capped attention gets wrong gradients.
            if checkpointed:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def dense_shape(self, length: int | None = None) -> PackShape:
        """The packs that this model takes while it is not compiled."""
        return PackShape(length or DENSE_PACK_LENGTH, shared=self.shares_packs)

    def forward(self, pack: Pack, features: Tensor) -> Tensor:
        """The summed loss of each row's targets in this pack: [rows]."""
        hidden = self.target_states(pack, features)
        losses = target_losses(hidden, self.head, self._tensor(pack.target_ids), self.compiled)
        return losses.new_zeros(pack.num_rows).index_add(0, self._tensor(pack.target_rows), losses)

    def target_states(self, pack: Pack, features: Tensor) -> Tensor:
        """[image slots, vision width] -> [targets, width]"""
        embeddings = self.decoder.get_input_embeddings()(self._tensor(pack.token_ids))
        tree = Tree(self._tensor(pack.positions), self._tensor(pack.visible_until), self.compiled)
        is_bf16 = embeddings.dtype == torch.bfloat16
        with torch.autocast(embeddings.device.type, torch.bfloat16, enabled=is_bf16):
            # The projector runs on a pack with no images too, so that it always has a gradient.
            if self.projector is not None:
                patches = self.projector(features).to(embeddings.dtype)
                embeddings = embeddings.index_copy(0, self._tensor(pack.image_slots), patches)
            return hidden_states(self.decoder, embeddings, tree)[self._tensor(pack.target_slots)]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.decoder.device, non_blocking=True)
