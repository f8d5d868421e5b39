"""LoRA adapters on the language model, in PEFT's own format."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from vlgraft.config.schema import Lora
from vlgraft.errors import UserError, first_line
from vlgraft.model.weights import layer_stack


def add_adapter(language: Any, settings: Lora, seed: int) -> Any:
    """Changes `language` in place and returns PEFT's wrapper around it."""
    modules = dict(layer_stack(language).named_modules())
    linear = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear | Conv1D)]
    choices = f"Choose from {', '.join(sorted({name.split('.')[-1] for name in linear}))}."
    for target in settings.targets or []:
        # PEFT passes over a misspelt target as long as another one matches.
        if not any(name.endswith(f".{target}") for name in linear):
            raise UserError(
                f"finetune.lora.targets: the language model's layers have no {target}. " + choices
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=settings.targets or "all-linear",
        exclude_modules=["router"],  # That of a mixture of experts may pose as a linear layer.
    )
    torch.manual_seed(seed)
    try:
        return peft.get_peft_model(language, config)
    except ValueError as error:
        raise UserError(f"finetune.lora.targets: {first_line(error)} {choices}") from None


def save_adapter(adapter: Any, folder: Path) -> None:
    adapter.save_pretrained(str(folder), save_embedding_layers=False)


def load_adapter(language: Any, folder: Path) -> Any:
    """Unlike PEFT's loader, this fails unless the file has exactly the adapter's weights."""
    adapter = peft.get_peft_model(language, peft.LoraConfig.from_pretrained(str(folder)))
    path = folder / "adapter_model.safetensors"
    weights = load_file(path)
    expected = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
    if mismatched := sorted(weights.keys() ^ expected.keys()):
        raise UserError(f"{path} does not fit the model: {mismatched[0]} is missing or unknown.")
    peft.set_peft_model_state_dict(adapter, weights)
    return adapter
