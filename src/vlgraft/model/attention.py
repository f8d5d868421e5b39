"""Prefix-tree attention for any model that uses the attention interface of transformers.

The model still asks for its own masks (causal, sliding, chunked). Each is applied to depths in
the tree and cut down to a token's ancestors, so no architecture needs code here.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface

from vlgraft.data.runs import attention_runs
from vlgraft.model.compare import agree
from vlgraft.model.device import computing_in
from vlgraft.model.sharding import runnable

TREE_ATTENTION = "vlgraft_tree"

# Is shown each layer's keys and then its values, as [copies, key heads, tokens, head width].
Observer = Callable[[Tensor], None]


class Tree(NamedTuple):
    positions: Tensor  # [tokens]
    visible_until: Tensor  # [tokens]
    block_sparse: bool = False
    observe: Observer | None = None  # Of a tree that is not block-sparse.


@dataclass(frozen=True)
class Blocks:
    """Stands in for a mask. Each run of queries attends to keys of its own."""

    masks: list[Tensor]  # [rows or 1, 1, queries, keys] for each run, to add to the scores.
    # From a layer's new keys, and then its new values, to those of all the runs end to end.
    gather: Callable[[Tensor], Tensor]


MaskFunction = Callable[..., Tensor]  # The model's own: (row, head, query depth, key depth).
MaskBuilder = Callable[[MaskFunction, torch.dtype], Blocks | BlockMask]

# The mask interface has no way to pass arguments through the model.
_current_builder: ContextVar[MaskBuilder] = ContextVar("mask builder")


def hidden_states(decoder: Any, embeddings: Tensor, tree: Tree) -> Tensor:
    """[copies, tokens, width] -> the same. The copies of a pack share its tree."""
    positions = tree.positions.expand(len(embeddings), -1)
    return run_decoder(decoder, embeddings, positions, partial(_tree_mask, tree))


def run_decoder(decoder: Any, embeddings: Tensor, positions: Tensor, mask: MaskBuilder) -> Tensor:
    token = _current_builder.set(mask)
    try:
        return decoder(
            inputs_embeds=embeddings,
            position_ids=positions,
            # Without a mask, transformers guesses at document boundaries from the positions.
            attention_mask=torch.ones_like(positions),
            use_cache=False,
        )[0]
    finally:
        _current_builder.reset(token)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def enable_tree_attention(decoder: Any, max_length: int, dtype: torch.dtype) -> bool:
    """Switches the decoder over if it then packs exactly. If not, it is left as it was."""
    AttentionInterface.register(TREE_ATTENTION, _attend)
    AttentionMaskInterface.register(TREE_ATTENTION, _build_mask)
    original = decoder.config._attn_implementation
    with suppress(AttributeError, NotImplementedError, TypeError, ValueError), runnable(decoder):
        decoder.set_attn_implementation(TREE_ATTENTION)
        is_switched = decoder.config._attn_implementation == TREE_ATTENTION
        with computing_in(dtype, decoder.device):
            if is_switched and _packs_exactly(decoder, max_length, dtype):
                return True
    decoder.set_attn_implementation(original)
    return False


def _packs_exactly(decoder: Any, max_length: int, dtype: torch.dtype) -> bool:
    """Runs a row beside a sibling and alone.

    This catches recurrent and convolutional layers, positions taken from the place in the pack,
    and rotary frequencies that change with the longest row.
    """
    device = decoder.device
    # Slots 0 to 3 are shared, 4 to 7 are the sibling, 8 to 11 the row, and 12 a long row's end.
    positions = torch.tensor([*range(8), *range(4, 8), max_length - 1], device=device)
    visible_until = torch.tensor([12] * 4 + [8] * 4 + [12] * 4 + [13], device=device)
    row = [*range(4), *range(8, 12)]
    table = decoder.get_input_embeddings()
    sample = table(torch.linspace(0, table.num_embeddings - 1, 1024, device=device).long()).detach()
    # Spare tokens may have rows of zeros, whose gradient through the norms is not finite.
    usable = sample[sample.norm(dim=1) >= sample.norm(dim=1).mean() / 2]
    embeddings = usable[torch.linspace(0, len(usable) - 1, len(positions)).long()].requires_grad_()

    chain = Tree(positions[row], torch.full((8,), 8, device=device))
    with torch.no_grad():
        alone = hidden_states(decoder, embeddings[None, row], chain)[0]
    with torch.enable_grad():
        packed = hidden_states(decoder, embeddings[None], Tree(positions, visible_until))[0, row]
        (influence,) = torch.autograd.grad(packed[:, 0].sum(), embeddings)
    # A faint leak could hide within rounding, but its gradient is not exactly zero.
    return not influence[4:8].any() and agree(packed.detach(), alone, dtype)


def _build_mask(mask_function: MaskFunction, dtype: torch.dtype, **_: Any) -> Blocks | BlockMask:
    return _current_builder.get()(mask_function, dtype)


def _tree_mask(tree: Tree, mask_function: MaskFunction, dtype: torch.dtype) -> Blocks | BlockMask:
    positions, visible_until, block_sparse, observe = tree

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < visible_until[key])
        return is_ancestor & mask_function(batch, head, positions[query], positions[key])

    length, device = len(positions), positions.device
    if block_sparse:
        return _compiled_block_mask()(sees, None, None, length, length, device=device)
    slots = torch.arange(length, device=device)
    runs = [(slots, slots)]  # On a GPU, each further kernel costs more than it would save.
    if device.type == "cpu":
        found = attention_runs(positions.numpy(), visible_until.numpy())
        runs = [(slots[queries], torch.from_numpy(keys)) for queries, keys in found]
    zero, key_slots = slots[0], torch.cat([keys for _, keys in runs])

    def gather(states: Tensor) -> Tensor:
        if observe:
            observe(states)
        return states if len(key_slots) == length else states.index_select(2, key_slots)

    visible = (sees(zero, zero, queries[:, None], keys[None]) for queries, keys in runs)
    return Blocks([additive(each, dtype)[None, None] for each in visible], gather)


@cache
def _compiled_block_mask() -> Callable[..., BlockMask]:
    # Uncompiled, it builds the whole tokens x tokens mask first.
    return torch.compile(create_block_mask, dynamic=False)


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [copies, heads, tokens, head width]
    key: Tensor,  # [copies, key heads, tokens, head width]
    value: Tensor,
    attention_mask: Blocks | BlockMask,
    scaling: float | None = None,
    softcap: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for name, extra in extras.items():
        if isinstance(extra, Tensor) and name not in ("position_ids", "cache_position"):
            raise NotImplementedError(f"attention with {name}")  # Sinks or a position bias.
    query, key = query.to(value.dtype), key.to(value.dtype)  # Autocast leaves norms in fp32.
    scale = scaling or query.shape[-1] ** -0.5

    def cap(scores: Tensor, *_: Tensor) -> Tensor:
        return softcap * torch.tanh(scores / softcap) if softcap else scores

    output: Any
    if isinstance(attention_mask, BlockMask):
        output = flex_attention(
            query, key, value, cap if softcap else None, attention_mask, scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None
    masks, gather = attention_mask.masks, attention_mask.gather
    queries = query.split([mask.shape[2] for mask in masks], 2)
    keys, values = (gather(x).split([mask.shape[3] for mask in masks], 2) for x in (key, value))
    runs = zip(queries, keys, values, masks, strict=True)
    outputs = [_attend_densely(*run, scale, cap if softcap else None) for run in runs]
    return torch.cat([each.transpose(1, 2) for each in outputs], 1), None


def _attend_densely(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    cap: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    shape = *query.shape[:3], value.shape[3]
    if query.shape[2] == 1:  # The heads that share keys become queries, so keys are read once.
        query = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    # With a mask, SDPA's fast CUDA kernels do not take grouped keys.
    if (groups := query.shape[1] // key.shape[1]) > 1 and (cap or query.is_cuda):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if cap:
        weights = (cap(query @ key.mT * scale) + mask).softmax(-1, dtype=torch.float32)
        return (weights.to(value.dtype) @ value).reshape(shape)
    options: Any = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
    return F.scaled_dot_product_attention(query, key, value, mask, **options).reshape(shape)
