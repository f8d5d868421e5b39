"""A bundle is what a training stage leaves: the trained parts, and the names of the frozen ones.

It holds only safetensors, JSON and text, so loading one never runs its author's code.
"""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vlgraft.config.model import Design
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.errors import UserError
from vlgraft.launch import rank
from vlgraft.model.graft import Graft
from vlgraft.model.lora import load_adapter, new_adapter_like, save_adapter
from vlgraft.model.sharding import gathered
from vlgraft.model.tensor_files import read_tensors, write_tensors
from vlgraft.model.weights import full_shape, to_fp32

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
ADAPTER = "adapter"
TOKENIZER = "tokenizer"
OWN_TOKENIZER = "own_tokenizer"
PROFILED = "PROFILED"  # Stands where a bundle would, after a stage that only profiled.
SMALL_PARTS = ("projector", "soft_prompts")
# What format 1, which has none of these keys, means.
FIRST_FORMAT: dict[str, Any] = {
    "changed": {},
    "design": {},
    "own_tokenizer": None,
    "has_soft_prompts": False,
}


def save_bundle(graft: Graft, folder: Path) -> None:
    """Every rank must call this, as the weights may be sharded. The first one writes."""
    folder.mkdir(parents=True, exist_ok=True)
    counts = {}
    for part in ("language", "tower"):
        weights = _base_weights(getattr(graft, part) or nn.Module())
        if changed := {name: each for name, each in weights.items() if each in graft.changed}:
            write_tensors(folder, part, _whole(changed))
            counts[part] = len(changed)
    modules = {part: getattr(graft, part) for part in SMALL_PARTS if getattr(graft, part)}
    small = [weight for name, weight in graft.language.named_parameters() if ".lora_" in name]
    small += [weight for module in modules.values() for weight in module.parameters()]
    with gathered(small):
        if rank() != 0:
            return
        assert all(weight.shape == full_shape(weight) for weight in small)
        for part, module in modules.items():
            copies = {name: each.clone() for name, each in module.state_dict().items()}
            save_file(copies, folder / f"{part}.safetensors")
        if graft.adapter is not None:
            save_adapter(graft.adapter, folder / ADAPTER)
    graft.tokenizer.save_pretrained(folder / TOKENIZER)
    models = graft.base_models
    if models.own_tokenizer:
        shutil.copytree(models.own_tokenizer.source, folder / OWN_TOKENIZER)
    manifest = {
        "format_version": FORMAT_VERSION,
        "vision": models.vision and _pin(models.vision),
        "language": _pin(models.language),
        "own_tokenizer": models.own_tokenizer and models.own_tokenizer.revision,
        "image_size": graft.tower and graft.tower.config.image_size,
        "vision_layer": graft.vision_layer,
        "design": models.design.model_dump(),
        "precision": graft.precision,
        "has_adapter": graft.adapter is not None,
        "has_soft_prompts": graft.soft_prompts is not None,
        "changed": counts,
    }
    # Written last: a folder without it is not a bundle.
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    if (folder / PROFILED).exists():
        raise UserError(
            f"{folder.name} only profiled, so there is no model. To train one, set "
            f"{folder.name}.profile_steps to null."
        )
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a bundle: it has no {MANIFEST}.")
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer vlgraft. Upgrade to open it.")
    return FIRST_FORMAT | manifest


def load_bundle(folder: Path, device: torch.device, trust_remote_code: bool = False) -> Graft:
    """Loads the base models that the bundle names, and the trained parts on top of them."""
    manifest, pretrained = (
        read_manifest(folder),
        partial(Pretrained, trust_remote_code=trust_remote_code),
    )
    own_tokenizer = manifest["own_tokenizer"]
    models = BaseModels(
        manifest["vision"] and pretrained(**manifest["vision"]),
        pretrained(**manifest["language"]),
        manifest["image_size"],
        manifest["vision_layer"],
        Design(**manifest["design"]),
        own_tokenizer and pretrained(str(folder / OWN_TOKENIZER), own_tokenizer),
    )
    graft = Graft.from_base_models(models, manifest["precision"], device)
    load_trained_parts(graft, folder)
    return graft


@torch.no_grad()
def load_trained_parts(graft: Graft, folder: Path) -> None:
    """Into a graft that is not on the engine yet. It gets an adapter and prompts if need be."""
    manifest = read_manifest(folder)
    if manifest["has_soft_prompts"] and not graft.soft_prompts:
        graft.add_soft_prompts()
    for part in SMALL_PARTS[: 1 + manifest["has_soft_prompts"]]:
        if module := getattr(graft, part):
            module.load_state_dict(load_file(folder / f"{part}.safetensors"))
    if manifest["has_adapter"]:  # First, since PiSSA changes base weights that may be saved here.
        graft.adapter = graft.adapter or new_adapter_like(graft.language, folder / ADAPTER)
        load_adapter(graft.adapter, folder / ADAPTER)
    if "tower" in manifest["changed"]:
        graft.tower.float()
    for part, expected in manifest["changed"].items():
        weights, count = _base_weights(getattr(graft, part)), 0
        for name, saved in read_tensors(folder, part):
            if name not in weights or saved.shape != full_shape(weights[name]):
                raise UserError(f"{folder} does not fit the model: {name} is unknown or misshapen.")
            if not weights[name].is_floating_point():
                raise UserError(f"{folder} has trained layers, which cannot be loaded in 4 bits.")
            to_fp32(weights[name])
            with gathered([weights[name]], changes=True):
                weights[name].copy_(saved)
            graft.changed.add(weights[name])
            count += 1
        if count != expected:
            raise UserError(f"{folder} has {count} of the {expected} weights of its {part}.")


def _base_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By the names that they have with no adapter."""
    named = model.named_parameters()
    return {name.replace(".base_layer", ""): each for name, each in named if ".lora_" not in name}


def _whole(weights: dict[str, nn.Parameter]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        with gathered([weight]):
            assert weight.shape == full_shape(weight)
            yield name, weight


def _pin(model: Pretrained) -> dict[str, str]:
    return {"source": model.source, "revision": model.revision}
