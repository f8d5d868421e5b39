"""Chooses the length of a compiled pack. It affects speed and memory, never the result."""

import math
from collections.abc import Sequence

import torch

from vlgraft.data.packs import PackShape
from vlgraft.model.packed import PackedModel

MAX_PACK_LENGTH = 32_768
BLOCK = 128  # FlexAttention's
# Values that a LoRA layer keeps for backward, per token and unit of width, with room to spare.
ACTIVATIONS_PER_LAYER = 24


def compiled_shape(step_sizes: Sequence[float], longest_row: int, limit: int) -> PackShape:
    """The one length that spends least on padding, given some steps' tokens for one rank."""

    def cost(length: int) -> float:
        # A pack ends when the next row does not fit, and each has a fixed cost of its own.
        usable = max(length - longest_row / 2, length / 2)
        return sum(math.ceil(size / usable) for size in step_sizes) * (length + 1024)

    shortest = math.ceil(longest_row / BLOCK) * BLOCK
    lengths = range(shortest, max(shortest, limit) + 1, BLOCK)
    return PackShape(min(lengths, key=cost), padded=True)


def tokens_that_fit(model: PackedModel, checkpointing: bool) -> int:
    decoder = model.decoder
    num_layers = decoder.config.num_hidden_layers
    # With checkpointing, each layer keeps its input and one layer at a time keeps everything.
    kept = (
        ACTIVATIONS_PER_LAYER * 2 + num_layers
        if checkpointing
        else ACTIVATIONS_PER_LAYER * num_layers
    )
    bytes_per_token = kept * decoder.config.hidden_size * decoder.dtype.itemsize
    free_bytes, _ = torch.cuda.mem_get_info(decoder.device)
    return min(int(0.7 * free_bytes / bytes_per_token), MAX_PACK_LENGTH)
