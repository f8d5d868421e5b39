"""Maps patch features to the language model's input embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Projector(nn.Module):
    """LLaVA's two-layer MLP, on standardised features.

    Most of an encoder's output is the same for every image: in SigLIP a few channels sit near 50
    while what tells images apart varies by 0.5. The MLP learns much sooner without that offset.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, vision_width: int, language_width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(vision_width, language_width)
        self.linear_2 = nn.Linear(language_width, language_width)
        self.register_buffer("mean", torch.zeros(vision_width))
        self.register_buffer("std", torch.ones(vision_width))

    def forward(self, features: Tensor) -> Tensor:
        """[patches, vision width] -> [patches, language width]"""
        return self.linear_2(F.gelu(self.linear_1((features - self.mean) / self.std)))

    @property
    def is_calibrated(self) -> bool:
        return bool(self.mean.any())

    def calibrate(self, features: Tensor) -> None:
        std, mean = torch.std_mean(features.float(), dim=0, correction=0)
        self.mean.copy_(mean)
        if std.any():  # A channel that is quiet in the sample must not be blown up.
            self.std.copy_(std.clamp(min=std.mean() / 4))

    @torch.no_grad()
    def stock_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """The same function as stock Llava's projector, with standardising folded into layer 1."""
        weight = (self.linear_1.weight / self.std).to(dtype)
        # From the rounded weight, so that the large means cancel in bf16 too.
        bias = self.linear_1.bias - weight.float() @ self.mean
        return {
            "linear_1.weight": weight,
            "linear_1.bias": bias.to(dtype),
            "linear_2.weight": self.linear_2.weight.to(dtype),
            "linear_2.bias": self.linear_2.bias.to(dtype),
        }
