"""fp32 matrix products on x86 CPUs, by oneDNN.

PyTorch sends them to MKL, which on AMD's cores reaches half the speed. oneDNN comes with PyTorch,
picks its kernels by instruction set alone, and gives the same result up to rounding.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

IS_AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
FEWEST_WEIGHTS = 4096  # Below this, the call costs more than it saves.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`."""
    is_suited = (
        IS_AVAILABLE
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and not hasattr(weight, "ds_id")  # ZeRO-3 has its own `F.linear`.
        and weight.numel() >= FEWEST_WEIGHTS
        and inputs.numel() > 0
    )
    return _Linear.apply(inputs, weight, bias) if is_suited else F.linear(inputs, weight, bias)


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class OneDnnConv1D(Conv1D):
    """GPT-2's linear layer."""

    def forward(self, inputs: Tensor) -> Tensor:
        if hasattr(self.weight, "ds_id"):
            return super().forward(inputs)
        return linear(inputs, self.weight.T, self.bias)


def use_onednn(model: nn.Module) -> None:
    kinds: dict[type, Any] = {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D}
    for module in model.modules() if IS_AVAILABLE else ():
        if type(module) in kinds and module.weight.is_cpu:
            module.__class__ = kinds[type(module)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight)).contiguous()
        return (
            _product(gradient, weight.T) if needs[0] else None,
            _summed_over_rows(rows, inputs.reshape(len(rows), -1)) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _summed_over_rows(first: Tensor, second: Tensor) -> Tensor:
    """`first.T @ second`. oneDNN copies the left factor, so that should be the narrower one."""
    if first.shape[1] > second.shape[1]:
        return _summed_over_rows(second, first).T.contiguous()
    return _product(first.T, second.contiguous().T)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
