"""Cross-entropy at target positions, without ever holding all of their logits."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vlgraft.model.device import computing_in
from vlgraft.model.head import Head
from vlgraft.model.onednn import linear

LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32, whatever the vocabulary and the number of targets.
CPU_CHUNK_DIVISOR = 9  # malloc reuses blocks of up to 32 MB. Larger ones are paged in each time.


def target_losses(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    compiled: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """[targets, width], [targets] -> [targets] in fp32."""
    if head.weight.requires_grad:
        # Its gradient sums over targets whose weights are not known yet, so logits are made twice.
        def losses(states: Tensor, ids: Tensor) -> Tensor:
            with computing_in(dtype, states.device):
                return F.cross_entropy(head.logits(states), ids, reduction="none")

        chunks = _in_chunks(hidden, head, targets)
        return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])
    chunk_loss = _compiled_chunk_loss() if compiled else _chunk_loss
    return _ChunkedCrossEntropy.apply(hidden.to(head.weight.dtype), head, targets, chunk_loss)


@torch.no_grad()
def predicted_tokens(hidden: Tensor, head: Head, draws: Tensor | None = None) -> Tensor:
    """The likeliest token of each state or, given a number in [0, 1) for each, a sampled one."""
    tokens = []
    for states, numbers in _in_chunks(hidden, head, hidden if draws is None else draws):
        logits = head.logits(states.to(head.weight.dtype))
        if draws is None:
            tokens.append(logits.argmax(-1))
        else:
            ends = logits.softmax(-1).cumsum(-1)
            tokens.append(torch.searchsorted(ends, numbers[:, None] * ends[:, -1:])[:, 0])
    return torch.cat(tokens)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each loss's gradient while its logits exist, so nothing is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, targets: Tensor, chunk_loss: Callable[..., Any]
    ) -> Tensor:
        chunks = [
            chunk_loss(states, head, ids, ctx.needs_input_grad[0])
            for states, ids in _in_chunks(hidden, head, targets)
        ]
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(torch.cat([gradient for _, gradient in chunks]))
        return torch.cat([losses for losses, _ in chunks])

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient * weights[:, None]).to(gradient.dtype), None, None, None


def _in_chunks(hidden: Tensor, head: Head, targets: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    size = LOGITS_PER_CHUNK // len(head.weight)
    size = max(1, size // CPU_CHUNK_DIVISOR if hidden.is_cpu else size)
    return zip(hidden.split(size), targets.split(size), strict=True)


def _chunk_loss(
    hidden: Tensor, head: Head, targets: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    logits = head.logits(hidden)
    log_probabilities = logits.log_softmax(-1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    if not with_gradient:
        return losses, None
    slope = 1 - (logits / head.cap).square() if head.cap else None
    del logits
    is_target = torch.arange(len(head.weight), device=targets.device) == targets[:, None]
    gradient = log_probabilities.exp_().add_(is_target, alpha=-1)
    gradient = gradient if slope is None else gradient * slope
    return losses, linear(gradient.to(head.weight.dtype), head.weight.T) * head.scale


@cache
def _compiled_chunk_loss() -> Callable[..., Any]:
    return torch.compile(_chunk_loss, dynamic=True)
