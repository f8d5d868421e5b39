"""Prefix-tree attention for any model that uses the attention interface of transformers.

The model still asks for its own masks (causal, sliding, chunked). Each is applied to depths in
the tree and cut down to a token's ancestors, so no architecture needs code here.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface

from vlgraft.model.compare import agree
from vlgraft.model.device import computing_in
from vlgraft.model.sharding import runnable

TREE_ATTENTION = "vlgraft_tree"


class Tree(NamedTuple):
    positions: Tensor  # [tokens]
    visible_until: Tensor  # [tokens]
    block_sparse: bool = False


# The mask interface has no way to pass arguments through the model.
_current_tree: ContextVar[Tree] = ContextVar("tree")


def hidden_states(decoder: Any, embeddings: Tensor, tree: Tree) -> Tensor:
    """[copies, tokens, width] -> the same. The copies of a pack share its tree."""
    token = _current_tree.set(tree)
    try:
        return decoder(
            inputs_embeds=embeddings,
            position_ids=tree.positions.expand(len(embeddings), -1),
            # Without a mask, transformers guesses at document boundaries from the positions.
            attention_mask=tree.positions.new_ones(embeddings.shape[:2]),
            use_cache=False,
        )[0]
    finally:
        _current_tree.reset(token)


def enable_tree_attention(decoder: Any, max_length: int, dtype: torch.dtype) -> bool:
    """Switches the decoder over if it then packs exactly. If not, it is left as it was."""
    AttentionInterface.register(TREE_ATTENTION, _attend)
    AttentionMaskInterface.register(TREE_ATTENTION, _build_mask)
    original = decoder.config._attn_implementation
    with suppress(NotImplementedError, TypeError, ValueError), runnable(decoder):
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
    token_ids = torch.linspace(0, table.num_embeddings - 1, 15, device=device).long()[1:-1]
    embeddings = table(token_ids).detach().requires_grad_()

    chain = Tree(positions[row], torch.full((8,), 8, device=device))
    with torch.no_grad():
        alone = hidden_states(decoder, embeddings[None, row], chain)[0]
    with torch.enable_grad():
        packed = hidden_states(decoder, embeddings[None], Tree(positions, visible_until))[0, row]
        (influence,) = torch.autograd.grad(packed[:, 0].sum(), embeddings)
    # A faint leak could hide within rounding, but its gradient is not exactly zero.
    return not influence[4:8].any() and agree(packed.detach(), alone, dtype)


def _build_mask(
    mask_function: Callable[..., Tensor], dtype: torch.dtype, **_: Any
) -> Tensor | BlockMask:
    positions, visible_until, block_sparse = _current_tree.get()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= query) & (query < visible_until[key])
        return is_ancestor & mask_function(batch, head, positions[query], positions[key])

    length, device = len(positions), positions.device
    if block_sparse:
        return _compiled_block_mask()(sees, None, None, length, length, device=device)
    slots = torch.arange(length, device=device)
    visible = sees(slots[0], slots[0], slots[:, None], slots[None])
    return torch.where(visible, 0.0, -torch.inf).to(dtype)[None, None]


@cache
def _compiled_block_mask() -> Callable[..., BlockMask]:
    # Uncompiled, it builds the whole tokens x tokens mask first.
    return torch.compile(create_block_mask, dynamic=False)


def _attend(
    module: torch.nn.Module,
    query: Tensor,  # [copies, heads, tokens, head width]
    key: Tensor,  # [copies, key heads, tokens, head width]
    value: Tensor,
    attention_mask: Tensor | BlockMask,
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
    else:
        # With a mask, SDPA's fast CUDA kernels do not take grouped keys.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        if softcap:
            scores = cap(query @ key.mT * scale) + attention_mask
            output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        else:
            output = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale)
    return output.transpose(1, 2).contiguous(), None
