"""LoRA adapters on the language model, in PEFT's own format."""

from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from vlgraft.config.training import Lora
from vlgraft.errors import UserError, first_line
from vlgraft.model.rounding import round_at_random
from vlgraft.model.weights import layer_stack


def check_targets(language: Any, settings: Lora) -> None:
    """PEFT passes over a misspelt target as long as another one matches."""
    for target in settings.targets or []:
        if not any(name.endswith(f".{target}") for name in _linear_layers(language)):
            raise _bad_targets(language, f"the language model's layers have no {target}.")


def add_adapter(language: Any, settings: Lora, seed: int) -> Any:
    """Changes `language` in place and returns PEFT's wrapper around it."""
    check_targets(language, settings)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        # An exact SVD, because whoever loads the adapter must arrive at the same remainder.
        init_lora_weights="pissa" if settings.pissa else True,
        target_modules=settings.targets or "all-linear",
        exclude_modules=["router"],  # That of a mixture of experts may pose as a linear layer.
    )
    torch.manual_seed(seed)
    try:
        return peft.get_peft_model(language, config)
    except ValueError as error:
        raise _bad_targets(language, first_line(error)) from None


def merge_adapter(adapter: Any) -> None:
    """Adds the updates to the base weights, and removes the LoRA layers."""
    for layer in layer_stack(adapter):  # One at a time, because fp32 doubles its size.
        dtypes = {weight: weight.dtype for weight in layer.parameters()}
        for weight in dtypes:
            weight.data = weight.data.float()
        for module in layer.modules():
            if isinstance(module, LoraLayer):
                module.merge(safe_merge=True)
        for weight, dtype in dtypes.items():
            weight.data = round_at_random(weight.data, dtype)
    adapter.unload()


def save_adapter(adapter: Any, folder: Path) -> None:
    adapter.save_pretrained(str(folder), save_embedding_layers=False)


def new_adapter_like(language: Any, folder: Path) -> Any:
    config = peft.LoraConfig.from_pretrained(str(folder))
    config.inference_mode = False
    return peft.get_peft_model(language, config)


def load_adapter(adapter: Any, folder: Path) -> None:
    """Unlike PEFT's loader, this fails unless the file has exactly the adapter's weights."""
    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        raise UserError(f"{path} is missing. No other form of adapter is loaded.")
    weights = load_file(path)
    expected = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
    if mismatched := sorted(weights.keys() ^ expected.keys()):
        raise UserError(f"{path} does not fit the model: {mismatched[0]} is missing or unknown.")
    saved, own = peft.LoraConfig.from_pretrained(str(folder)), adapter.peft_config["default"]
    if (saved.r, saved.lora_alpha) != (own.r, own.lora_alpha):
        raise UserError(
            f"{folder} has rank {saved.r} and alpha {saved.lora_alpha}. Set finetune.lora to match."
        )
    if (saved.use_rslora, saved.init_lora_weights) != (own.use_rslora, own.init_lora_weights):
        raise UserError(f"{folder} was trained with another finetune.lora.rslora or pissa.")
    peft.set_peft_model_state_dict(adapter, weights)


def _linear_layers(language: Any) -> list[str]:
    modules = layer_stack(language).named_modules()
    return [name for name, module in modules if isinstance(module, torch.nn.Linear | Conv1D)]


def _bad_targets(language: Any, reason: str) -> UserError:
    paths = (name.removesuffix(".base_layer") for name in _linear_layers(language))
    names = sorted({path.split(".")[-1] for path in paths if "lora_" not in path})
    return UserError(f"finetune.lora.targets: {reason} Choose from {', '.join(names)}.")
