"""Cross-entropy at target positions, without ever holding all of their logits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vlgraft.model.head import Head

LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32, whatever the vocabulary and the number of targets.


def target_losses(hidden: Tensor, head: Head, targets: Tensor, compiled: bool = False) -> Tensor:
    """[targets, width], [targets] -> [targets] in fp32."""
    if head.weight.requires_grad:
        raise ValueError("The chunked loss computes no gradient for the head.")
    chunk_loss = _compiled_chunk_loss() if compiled else _chunk_loss
    return _ChunkedCrossEntropy.apply(hidden.to(head.weight.dtype), head, targets, chunk_loss)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each loss's gradient while its logits exist, so nothing is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, targets: Tensor, chunk_loss: Callable[..., Any]
    ) -> Tensor:
        size = max(1, LOGITS_PER_CHUNK // len(head.weight))
        chunks = [
            chunk_loss(states, head, ids, ctx.needs_input_grad[0])
            for states, ids in zip(hidden.split(size), targets.split(size), strict=True)
        ]
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(torch.cat([gradient for _, gradient in chunks]))
        return torch.cat([losses for losses, _ in chunks])

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient * weights[:, None]).to(gradient.dtype), None, None, None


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
    probabilities = log_probabilities.exp_()
    gradient = torch.where(is_target, probabilities - 1, probabilities)
    gradient = gradient if slope is None else gradient * slope
    return losses, gradient.to(head.weight.dtype) @ head.weight * head.scale


@cache
def _compiled_chunk_loss() -> Callable[..., Any]:
    return torch.compile(_chunk_loss, dynamic=True)
