"""Saves and loads an export: a stock Llava or causal language model, with any extras beside it."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, GenerationConfig

from vlgraft.data.template import end_token_id
from vlgraft.model import portable
from vlgraft.model.device import DTYPES
from vlgraft.model.graft import Graft
from vlgraft.model.llava import as_llava, llava_processor
from vlgraft.model.vision import Encoder
from vlgraft.model.weights import hide_weight_bars
from vlgraft.paths import check_is_export

DEFAULT_MAX_NEW_TOKENS = 256  # transformers would stop after 20.
LOADER = "modeling_vlgraft.py"


def save_export(graft: Graft, folder: Path) -> None:
    """It does not merge adapters."""
    hide_weight_bars()
    base = folder / portable.BASE if _save_extras(graft, folder) else folder
    model = graft.language if graft.is_text_only else as_llava(graft)
    model.generation_config = greedy_config(graft)
    model.save_pretrained(base)
    (graft.tokenizer if graft.is_text_only else llava_processor(graft)).save_pretrained(base)
    for weights in folder.rglob("*.safetensors"):  # Written for their owner only, unlike the rest.
        shutil.copymode(base / "config.json", weights)


def load_export(
    folder: Path, device: torch.device, trust_remote_code: bool = False
) -> portable.Export:
    check_is_export(folder)
    hide_weight_bars()
    model, processor, soft_prompts = portable.load_parts(folder, trust_remote_code)
    return portable.Export(model.to(device), processor, soft_prompts and soft_prompts.to(device))


def exported_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    base = folder / portable.BASE if (folder / portable.EXTRAS).exists() else folder
    return AutoTokenizer.from_pretrained(base, trust_remote_code=trust_remote_code)


def projector_of(llava: Any) -> Any:
    """Without any pixel shuffle, which `Encoder` does so that the cache holds its result."""
    projector = llava.model.multi_modal_projector
    return projector[-1] if isinstance(projector, torch.nn.Sequential) else projector


def encoder_of(export: portable.Export) -> Encoder:
    llava = export.model
    projector, layer = llava.model.multi_modal_projector, llava.config.vision_feature_layer
    shuffle = 1 if projector is projector_of(llava) else projector[0].factor
    return Encoder(llava.model.vision_tower, export.processor.image_processor, layer, shuffle)


def _save_extras(graft: Graft, folder: Path) -> bool:
    """False if a stock model needs none."""
    design = graft.base_models.design
    weights: dict[str, torch.Tensor] = {}
    extras = {"format_version": portable.FORMAT_VERSION, "pixel_shuffle": design.pixel_shuffle}
    parts = {}
    if not design.has_stock_projector:
        parts["projector"] = graft.projector.folded_weights(DTYPES[graft.precision])
    if graft.soft_prompts:
        parts["soft_prompts"] = graft.soft_prompts.state_dict()
    for part, tensors in parts.items():
        extras[part] = getattr(graft, part).options
        weights |= {f"{part}.{name}": each.detach().clone() for name, each in tensors.items()}
    if parts:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(weights, folder / portable.EXTRA_WEIGHTS)
        (folder / portable.EXTRAS).write_text(json.dumps(extras, indent=2) + "\n")
        shutil.copyfile(portable.__file__, folder / LOADER)
    return bool(parts)


def greedy_config(graft: Graft) -> Any:
    """Greedy, as `evaluate` scores it. The base model's sampling settings are left behind."""
    tokenizer = graft.tokenizer
    inherited = graft.language.generation_config.eos_token_id
    inherited = inherited if isinstance(inherited, list) else [inherited]
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    stops = [end_token_id(tokenizer), tokenizer.eos_token_id, *sorted(special & set(inherited))]
    return GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=list(dict.fromkeys(stops)),
        pad_token_id=tokenizer.pad_token_id,
        max_new_tokens=DEFAULT_MAX_NEW_TOKENS,
    )
