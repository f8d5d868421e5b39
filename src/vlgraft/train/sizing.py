"""Chooses the length of a compiled pack. It affects speed and memory, never the result."""

import math
from collections.abc import Sequence
from typing import Any

from vlgraft.data.packs import PackShape
from vlgraft.launch import num_ranks
from vlgraft.model.packed import PackedModel
from vlgraft.model.weights import full_shape, layer_stack

MAX_PACK_LENGTH = 32_768
BLOCK = 128  # FlexAttention's
USABLE_MEMORY = 0.55  # The rest is for norms, logits, the encoder and the optimizer.


def compiled_shape(step_sizes: Sequence[float], longest_row: int, limit: int) -> PackShape:
    """The one length that spends least on padding, given some steps' tokens for one rank."""

    def cost(length: int) -> float:
        # A pack ends when the next row does not fit, and each has a fixed cost of its own.
        usable = max(length - longest_row / 2, length / 2)
        return sum(math.ceil(size / usable) for size in step_sizes) * (length + 1024)

    shortest = math.ceil(longest_row / BLOCK) * BLOCK
    lengths = range(shortest, max(shortest, limit) + 1, BLOCK)
    return PackShape(min(lengths, key=cost), padded=True)


def tokens_that_fit(model: PackedModel, checkpointing: bool, free_bytes: int) -> int:
    # For backward, a layer keeps about the inputs and outputs of its matrices.
    def kept_by(stack: Any) -> int:
        kept = [
            sum(
                sum(shape[-2:])
                for name, weight in layer.named_parameters()
                if len(shape := full_shape(weight)) > 1 and ".lora_" not in f".{name}"
            )
            for layer in layer_stack(stack)
        ]
        # With checkpointing it keeps its own input, and one layer at a time holds all the rest.
        return 2 * max(kept) + stack.config.hidden_size * len(kept) if checkpointing else sum(kept)

    values = sum(map(kept_by, filter(None, (model.decoder, model.tower))))
    fitting = int(USABLE_MEMORY * free_bytes / (values * model.dtype.itemsize))
    return max(1, min(fitting, MAX_PACK_LENGTH))


def bytes_yet_to_come(model: PackedModel, stage: int, is_offloaded: bool) -> int:
    """What training will add on each device, apart from activations."""
    size = sum(full_shape(each).numel() for each in model.parameters() if each.requires_grad)
    shares = [num_ranks() if stage >= each else 1 for each in (1, 2)]
    # AdamW's two moments and the gradient, in fp32. ZeRO keeps a master copy beside them.
    state = 0 if is_offloaded else (12 if stage else 8) * size // shares[0]
    return state + 4 * size // shares[1]
