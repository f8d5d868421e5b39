"""A bundle is what a training stage leaves: the trained parts, and the names of the frozen ones.

It holds only safetensors, JSON and text, so loading one never runs its author's code.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.errors import UserError
from vlgraft.launch import rank
from vlgraft.model.graft import Graft
from vlgraft.model.language import Loading
from vlgraft.model.lora import load_adapter, new_adapter_like, save_adapter
from vlgraft.model.sharding import gathered
from vlgraft.model.tensor_files import read_tensors, write_tensors
from vlgraft.model.weights import full_shape

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROJECTOR = "projector.safetensors"
ADAPTER = "adapter"
TOKENIZER = "tokenizer"


def save_bundle(graft: Graft, folder: Path) -> None:
    """Every rank must call this, as the weights may be sharded. The first one writes."""
    folder.mkdir(parents=True, exist_ok=True)
    changed = {part: _base_weights(getattr(graft, part)) for part in sorted(graft.changed)}
    for part, weights in changed.items():
        write_tensors(folder, part, _whole(weights))
    small = [weight for name, weight in graft.language.named_parameters() if ".lora_" in name]
    small += graft.projector.parameters() if graft.projector else ()
    with gathered(small):
        if rank() != 0:
            return
        assert all(weight.shape == full_shape(weight) for weight in small)
        if not graft.is_text_only:
            copies = {name: each.clone() for name, each in graft.projector.state_dict().items()}
            save_file(copies, folder / PROJECTOR)
        if graft.adapter is not None:
            save_adapter(graft.adapter, folder / ADAPTER)
    graft.tokenizer.save_pretrained(folder / TOKENIZER)
    models = graft.base_models
    manifest = {
        "format_version": FORMAT_VERSION,
        "vision": models.vision and _pin(models.vision),
        "language": _pin(models.language),
        "image_size": graft.tower and graft.tower.config.image_size,
        "vision_layer": graft.vision_layer,
        "precision": graft.precision,
        "has_adapter": graft.adapter is not None,
        "changed": {part: len(weights) for part, weights in changed.items()},
    }
    # Written last: a folder without it is not a bundle.
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a bundle: it has no {MANIFEST}.")
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer vlgraft. Upgrade to open it.")
    return {"changed": {}} | manifest


def load_bundle(folder: Path, device: torch.device, trust_remote_code: bool = False) -> Graft:
    """Loads the base models that the bundle names, and the trained parts on top of them."""
    manifest = read_manifest(folder)
    models = BaseModels(
        manifest["vision"]
        and Pretrained(**manifest["vision"], trust_remote_code=trust_remote_code),
        Pretrained(**manifest["language"], trust_remote_code=trust_remote_code),
        manifest["image_size"],
        manifest["vision_layer"],
    )
    loading = Loading(in_fp32="language" in manifest["changed"])
    graft = Graft.from_base_models(models, manifest["precision"], device, loading=loading)
    load_trained_parts(graft, folder)
    return graft


@torch.no_grad()
def load_trained_parts(graft: Graft, folder: Path) -> None:
    """Into a graft that is not on the engine yet. It gets an adapter if it needs one."""
    manifest = read_manifest(folder)
    if not graft.is_text_only:
        graft.projector.load_state_dict(load_file(folder / PROJECTOR))
    if "tower" in manifest["changed"]:
        graft.tower.float()
    for part, expected in manifest["changed"].items():
        weights, count = _base_weights(getattr(graft, part)), 0
        for name, saved in read_tensors(folder, part):
            if name not in weights or saved.shape != full_shape(weights[name]):
                raise UserError(f"{folder} does not fit the model: {name} is unknown or misshapen.")
            with gathered([weights[name]], changes=True):
                weights[name].copy_(saved)
            count += 1
        if count != expected:
            raise UserError(f"{folder} has {count} of the {expected} weights of its {part}.")
        graft.changed.add(part)
    if manifest["has_adapter"]:
        graft.adapter = graft.adapter or new_adapter_like(graft.language, folder / ADAPTER)
        load_adapter(graft.adapter, folder / ADAPTER)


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
