"""Cross-entropy at target positions, without ever holding all of their logits."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

LOGITS_PER_CHUNK = 2**26  # 256 MB in fp32, whatever the vocabulary and the number of targets.


def target_losses(hidden: Tensor, head: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
    """[targets, width], a frozen [vocabulary, width] head, [targets] -> [targets] in fp32."""
    if head.requires_grad:
        raise ValueError("The chunked loss computes no gradient for the head.")
    chunk_loss = _compiled_chunk_loss() if compiled else _chunk_loss
    return _ChunkedCrossEntropy.apply(hidden.to(head.dtype), head, targets, chunk_loss)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each loss's gradient while its logits exist, so nothing is kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, chunk_loss: Callable[..., Any]
    ) -> Tensor:
        size = max(1, LOGITS_PER_CHUNK // len(head))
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
    hidden: Tensor, head: Tensor, targets: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    log_probabilities = (hidden @ head.T).float().log_softmax(-1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    if not with_gradient:
        return losses, None
    is_target = torch.arange(len(head), device=head.device) == targets[:, None]
    probabilities = log_probabilities.exp_()
    return losses, torch.where(is_target, probabilities - 1, probabilities).to(head.dtype) @ head


@cache
def _compiled_chunk_loss() -> Callable[..., Any]:
    return torch.compile(_chunk_loss, dynamic=True)
