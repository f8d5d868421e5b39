"""Rounds trained weights to 16 bits without losing their training."""

import torch
from torch import Tensor


def round_at_random(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Up or down, in proportion.

    Most updates are under half a bf16 step, so rounding to the nearest value would erase them:
    about half of a short run's training. This keeps them on average.
    """
    if weight.dtype == dtype:
        return weight
    nearest = weight.to(dtype)
    error = weight - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    return torch.where(torch.rand_like(weight) < error / (other.float() - nearest), other, nearest)
