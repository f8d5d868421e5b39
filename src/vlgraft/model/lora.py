"""LoRA adapters on the language model, in PEFT's own format."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file

from vlgraft.config.schema import Lora
from vlgraft.errors import UserError
from vlgraft.model.weights import layer_stack


def add_adapter(language: Any, settings: Lora, seed: int) -> Any:
    """Changes `language` in place and returns PEFT's wrapper around it."""
    names = [name for name, _ in layer_stack(language).named_modules()]
    for target in settings.targets or []:
        # PEFT passes over a misspelt target as long as another one matches.
        if not any(name.endswith(f".{target}") for name in names):
            weights = layer_stack(language)[0].named_parameters()
            linear = {name.split(".")[-2] for name, weight in weights if weight.ndim == 2}
            raise UserError(
                f"finetune.lora.targets: the language model's layers have no {target}. "
                f"Choose from {', '.join(sorted(linear))}."
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=settings.targets or "all-linear",
    )
    torch.manual_seed(seed)
    return peft.get_peft_model(language, config)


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
