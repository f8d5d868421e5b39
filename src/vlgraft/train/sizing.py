"""Chooses the length of a compiled pack. It affects speed and memory, never the result."""

import math
from collections.abc import Sequence

from vlgraft.data.packs import PackShape
from vlgraft.model.packed import PackedModel
from vlgraft.model.weights import layer_stack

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
    # For backward, a layer keeps about the inputs and outputs of its frozen matrices.
    kept = [
        sum(
            sum(each.shape[-2:])
            for each in layer.parameters()
            if each.ndim > 1 and not each.requires_grad
        )
        for layer in layer_stack(model.decoder)
    ]
    # With checkpointing it keeps its own input, and one layer at a time holds all the rest.
    width = model.decoder.config.hidden_size
    values = 2 * max(kept) + width * len(kept) if checkpointing else sum(kept)
    return min(
        int(USABLE_MEMORY * free_bytes / (values * model.decoder.dtype.itemsize)), MAX_PACK_LENGTH
    )
