"""Loads a base model's weights, all of them."""

from typing import Any

import torch
import transformers
from huggingface_hub.utils import enable_progress_bars
from torch import nn

from vlgraft.config.pretrained import Pretrained
from vlgraft.errors import UserError


def hide_weight_bars() -> None:
    """Hides the bars that transformers draws to load and save. Downloads keep theirs."""
    transformers.logging.disable_progress_bar()
    enable_progress_bars()


def load_frozen(pretrained: Pretrained, auto_class: Any, **options: Any) -> Any:
    hide_weight_bars()
    model, info = pretrained.load(auto_class, output_loading_info=True, **options)
    # transformers fills a missing weight with random numbers. Only poolers are never used here.
    missing = sorted(key for key in info["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise UserError(f"{pretrained.source} lacks {len(missing)} weights, such as {missing[0]}.")
    return model.requires_grad_(False)


def full_shape(weight: nn.Parameter) -> torch.Size:
    """Also of a weight that is sharded, or packed into 4 bits."""
    packed = getattr(weight, "quant_state", None)
    return torch.Size(packed.shape if packed else getattr(weight, "ds_shape", weight.shape))


def to_fp32(weight: nn.Parameter) -> None:
    for tensor in (weight, getattr(weight, "ds_tensor", weight)):  # The second is ZeRO-3's shard.
        tensor.data = tensor.data.float()


def layer_stack(model: Any) -> Any:
    """The list of transformer layers, whatever the architecture calls it."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(
        stacks, key=lambda stack: sum(full_shape(weight).numel() for weight in stack.parameters())
    )
