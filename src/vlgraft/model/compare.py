"""Tells whether two computations of one function agree."""

import torch

# Relative error that rounding alone can cause at the output of a deep model.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def agree(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    """False if either holds a NaN."""
    return relative_error(actual, expected) <= TOLERANCES[dtype]
