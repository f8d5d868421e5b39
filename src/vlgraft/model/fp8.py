"""Runs the products of frozen layers in 8 bits, forward and backward. The weights stay as they are.

Each token and each row of a matrix has its own scale, so an outlier coarsens only its own row.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vlgraft.errors import UserError
from vlgraft.model.onednn import OneDnnLinear
from vlgraft.model.weights import layer_stack

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
ALIGNMENT = 16  # Of both sides of a matrix, for the GPU's kernels.
OLDEST_GPU = (8, 9)


def use_fp8(decoder: Any) -> None:
    if decoder.device.type == "cuda" and torch.cuda.get_device_capability() < OLDEST_GPU:
        raise UserError("fp8 needs an Ada or Hopper GPU, or a later one. Set it to false.")
    layers = [
        each
        for each in layer_stack(decoder).modules()
        if type(each) in (nn.Linear, OneDnnLinear)
        and not each.weight.requires_grad
        and not any(side % ALIGNMENT for side in each.weight.shape)
    ]
    if not layers:
        raise UserError("fp8 finds no frozen linear layer in this model. Set it to false.")
    for layer in layers:
        layer.__class__ = Fp8Linear
        layer.rounded, scales = _rounded(layer.weight.data)
        layer.turned, layer.scales = layer.rounded.T.contiguous(), scales.T


class Fp8Linear(nn.Linear):
    rounded: Tensor  # [outputs, inputs]
    turned: Tensor  # [inputs, outputs]. The kernels want both factors stored along the sum.
    scales: Tensor  # [1, outputs]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2).to(self.weight.dtype)
        outputs = _Product.apply(rows, self.rounded, self.turned, self.scales)
        return (outputs if self.bias is None else outputs + self.bias).unflatten(
            0, inputs.shape[:-1]
        )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, rounded: Tensor, turned: Tensor, scales: Tensor
    ) -> Tensor:
        ctx.save_for_backward(turned, scales)
        return (_times(inputs, rounded) * scales).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        turned, scales = ctx.saved_tensors
        return _times(gradient * scales, turned).to(gradient.dtype), None, None, None


def _times(rows: Tensor, rounded: Tensor) -> Tensor:
    """`rows @ rounded.T`. Scales are applied outside the kernel, where compiling fuses them."""
    own, scales = _rounded(rows.contiguous())
    one = scales.new_ones(())
    return torch._scaled_mm(own, rounded.T, one, one, out_dtype=torch.bfloat16) * scales


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / LARGEST
    return (matrix / scales).clamp(-LARGEST, LARGEST).to(FP8), scales
