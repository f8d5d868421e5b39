"""Runs a projector and a language model on packs. Training and held-out loss both use it."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlgraft.data.packs import Pack, PackShape
from vlgraft.errors import UserError
from vlgraft.model.attention import Observer, Tree, enable_tree_attention, hidden_states
from vlgraft.model.device import computing_in
from vlgraft.model.head import Head
from vlgraft.model.loss import target_losses
from vlgraft.model.onednn import use_onednn
from vlgraft.model.vision import Encoder
from vlgraft.model.weights import full_shape, layer_stack

# As long as one row may be by default. At 1,024, repeating images across packs costs about 15%.
DENSE_PACK_LENGTH = 2048

# Gives other targets than the pack's own, from the states that predict them.
Pick = Callable[[Pack, Tensor, Head], Tensor]


class Losses(NamedTuple):
    rows: Tensor  # [rows]: the summed loss of each row's targets in this pack.
    extra: Tensor | float = 0.0  # This pack's share of any terms that belong to no one row.


class PackedModel(nn.Module):
    """Frozen weights may have 16 bits. Trained ones stay fp32, or small updates would be lost."""

    num_copies = 1  # Of each pack, in one pass.
    prompt_length = 0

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
        if any(weight.dtype == self.dtype != torch.float32 for weight in decoder.parameters()):
            # Trained embeddings are fp32, which the frozen norms after them may not take.
            for table in (each for each in decoder.modules() if isinstance(each, nn.Embedding)):
                table.register_forward_hook(lambda _, __, output: output.to(self.dtype))
        use_onednn(self)
        self.shares_packs = enable_tree_attention(decoder, max_length, self.dtype)

    def train(self, mode: bool = True) -> Self:
        """Only the dropout that the settings ask for. A base model's own stays off."""
        super().train(False)
        self.is_learning = mode
        for name, module in self.named_modules():
            if ".lora_dropout." in name:
                module.train(mode)
        return self

    def add_dropout(self, rate: float) -> None:
        """On what attention and MLP add to the residual stream, which any architecture has."""

        width = self.decoder.config.hidden_size

        def drop(_: nn.Module, inputs: Any, output: Any) -> Any:
            if isinstance(output, tuple):
                return (drop(_, inputs, output[0]), *output[1:])
            # OPT's MLP is two children, and the first adds nothing to the stream.
            return F.dropout(output, rate, self.is_learning and output.shape[-1] == width)

        for block in (each for layer in layer_stack(self.decoder) for each in layer.children()):
            if "residual" in signature(block.forward).parameters:
                raise UserError("dropout would hit this model's residual stream. Set it to 0.")
            if any(len(full_shape(weight)) > 1 for weight in block.parameters()):
                block.register_forward_hook(drop)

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
        length = length or DENSE_PACK_LENGTH
        return PackShape(length, shared=self.shares_packs, prompt_length=self.prompt_length)

    def forward(self, pack: Pack, features: Tensor, pick: Pick | None = None) -> Losses:
        return Losses(self.summed_losses(pack, self.target_states(pack, features), pick))

    def target_states(
        self, pack: Pack, features: Tensor, observe: Observer | None = None
    ) -> Tensor:
        """[image slots, vision width], or with an encoder the pixels -> [targets, width]"""
        return self._all_states(pack, features, observe)[0]

    def chosen_copies(self, pack: Pack) -> Tensor:
        """For each row, the copy of the pack that `target_states` reads."""
        return torch.zeros(pack.num_rows, dtype=torch.long, device=self.decoder.device)

    def summed_losses(self, pack: Pack, states: Tensor, pick: Pick | None = None) -> Tensor:
        targets = pick(pack, states, self.head) if pick else self._tensor(pack.target_ids)
        losses = target_losses(states, self.head, targets, self.compiled, self.dtype)
        return losses.new_zeros(pack.num_rows).index_add(0, self._tensor(pack.target_rows), losses)

    def _all_states(self, pack: Pack, features: Tensor, observe: Observer | None = None) -> Tensor:
        """[copies, targets, width]"""
        embeddings = self.decoder.get_input_embeddings()(self._tensor(pack.token_ids))
        positions, visible_until = map(self._tensor, (pack.positions, pack.visible_until))
        tree = Tree(positions, visible_until, self.compiled, observe)
        with computing_in(self.dtype, embeddings.device):
            if self.encoder:
                features = self.encoder.run(features).flatten(0, 1)[: len(pack.image_slots)]
            # The projector runs on a pack with no images too, so that it always has a gradient.
            if self.projector is not None:
                patches = self.projector(features).to(embeddings.dtype)
                embeddings = embeddings.index_copy(0, self._tensor(pack.image_slots), patches)
            states = hidden_states(self.decoder, self._copies(embeddings, tree.positions), tree)
        return states[:, self._tensor(pack.target_slots)]

    def _copies(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        return embeddings[None]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.decoder.device, non_blocking=True)
