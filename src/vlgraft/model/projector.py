"""Maps patch features to the language model's input embeddings."""

import torch
from torch import Tensor, nn

from vlgraft.model.portable import PatchProjector


class Projector(PatchProjector):
    """Works on standardised features.

    Most of an encoder's output is the same for every image: in SigLIP a few channels sit near 50
    while what tells images apart varies by 0.5. The MLP learns much sooner without that offset.
    """

    mean: Tensor
    std: Tensor
    linear_1: nn.Linear

    def __init__(self, in_width: int, width: int, depth: int, positions: str, side: int) -> None:
        super().__init__(in_width, width, depth, positions, side)
        self.register_buffer("mean", torch.zeros(in_width))
        self.register_buffer("std", torch.ones(in_width))

    def forward(self, features: Tensor) -> Tensor:
        """[patches, vision width] -> [patches, language width]"""
        return super().forward((features - self.mean) / self.std)

    @property
    def is_calibrated(self) -> bool:
        return bool(self.mean.any())

    def calibrate(self, features: Tensor) -> None:
        std, mean = torch.std_mean(features.float(), dim=0, correction=0)
        self.mean.copy_(mean)
        if std.any():  # A channel that is quiet in the sample must not be blown up.
            self.std.copy_(std.clamp(min=std.mean() / 4))

    @torch.no_grad()
    def folded_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """For a plain projector with the same function: standardising is folded into layer 1."""
        weight = (self.linear_1.weight / self.std).to(dtype)
        # From the rounded weight, so that the large means cancel in bf16 too.
        bias = self.linear_1.bias - weight.float() @ self.mean
        weights = {name: each.to(dtype) for name, each in self.named_parameters()}
        return weights | {"linear_1.weight": weight, "linear_1.bias": bias.to(dtype)}
