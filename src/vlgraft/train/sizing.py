"""Chooses the length of a pack. It affects speed and memory, never the result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from vlgraft.config.hardware import Hardware
from vlgraft.console import say
from vlgraft.data.packs import PackShape, PrefixTree
from vlgraft.data.rows import longest_input, read_rows
from vlgraft.errors import UserError
from vlgraft.launch import num_ranks
from vlgraft.model.features import Features
from vlgraft.model.packed import PackedModel
from vlgraft.model.weights import full_shape, layer_stack
from vlgraft.train.ranks import least

MAX_PACK_LENGTH = 32_768
BLOCK = 128  # FlexAttention's
USABLE_MEMORY = 0.55  # The rest is for norms, logits, the encoder and the optimizer.
NUM_SIZING_STEPS = 32
LONGEST_DENSE_PACK = 4096  # On a GPU, where masked attention is cheaper than a pass of its own.


def choose_shape(
    model: PackedModel,
    store: Features,
    dataset: Dataset,
    steps: Sequence[np.ndarray],
    hardware: Hardware,
    zero_stage: int,
) -> PackShape:
    shape = replace(model.dense_shape(hardware.pack_length), lockstep=zero_stage >= 2)
    if not model.shares_packs:
        say("This language model cannot be packed exactly, so rows run one at a time.")
    if not (model.shares_packs and torch.cuda.is_available()):
        return shape
    free_bytes, _ = torch.cuda.mem_get_info()
    free_bytes -= bytes_yet_to_come(model, zero_stage, bool(hardware.offload))
    fitting = least(tokens_that_fit(model, hardware.gradient_checkpointing, free_bytes))
    # ZeRO-3's hooks and 4-bit layers would break a compiled layer into pieces.
    if zero_stage == 3 or any(hasattr(each, "quant_state") for each in model.parameters()):
        return replace(shape, length=hardware.pack_length or min(fitting, LONGEST_DENSE_PACK))
    sample = set(np.linspace(0, len(steps) - 1, NUM_SIZING_STEPS).astype(int))
    trees = (PrefixTree(read_rows(dataset, steps[index]), store.num_tokens) for index in sample)
    sizes = [tree.num_tokens / num_ranks() for tree in trees]
    longest = longest_input(dataset) + model.prompt_length
    length = compiled_shape(sizes, longest, hardware.pack_length or fitting).length
    say(f"Compiling for packs of {length} tokens. The first step will be slow.")
    return replace(shape, length=length, padded=True)


def out_of_memory(pack_length: int = 0) -> UserError:
    smaller_model = (
        "hardware.zero_stage to 3 on several GPUs, hardware.offload, or model.load_in_4bit"
    )
    if not pack_length:
        return UserError(f"The model does not fit in memory. Set {smaller_model}.")
    return UserError(
        f"Packs of {pack_length} tokens do not fit in memory. Set hardware.pack_length lower, or "
        "hardware.gradient_checkpointing to true. The run then resumes. "
        f"If one row is too much, set {smaller_model}."
    )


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
    fitting = int(USABLE_MEMORY * free_bytes / (values * model.dtype.itemsize * model.num_copies))
    return max(1, min(fitting, MAX_PACK_LENGTH))


def bytes_yet_to_come(model: PackedModel, stage: int, is_offloaded: bool) -> int:
    """What training will add on each device, apart from activations."""
    size = sum(full_shape(each).numel() for each in model.parameters() if each.requires_grad)
    shares = [num_ranks() if stage >= each else 1 for each in (1, 2)]
    # AdamW's two moments and the gradient, in fp32. ZeRO keeps a master copy beside them.
    state = 0 if is_offloaded else (12 if stage else 8) * size // shares[0]
    return state + 4 * size // shares[1]
