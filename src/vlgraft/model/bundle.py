"""A bundle is what a training stage leaves: the trained parts, and the names of the frozen ones."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.errors import UserError
from vlgraft.model.graft import Graft
from vlgraft.model.lora import load_adapter, save_adapter

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PROJECTOR = "projector.safetensors"
ADAPTER = "adapter"
TOKENIZER = "tokenizer"


def save_bundle(graft: Graft, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not graft.is_text_only:
        save_file(graft.projector.state_dict(), folder / PROJECTOR)
    graft.tokenizer.save_pretrained(folder / TOKENIZER)
    if graft.adapter is not None:
        save_adapter(graft.adapter, folder / ADAPTER)
    models = graft.base_models
    manifest = {
        "format_version": FORMAT_VERSION,
        "vision": models.vision and _pin(models.vision),
        "language": _pin(models.language),
        "image_size": graft.tower and graft.tower.config.image_size,
        "vision_layer": graft.vision_layer,
        "precision": graft.precision,
        "has_adapter": graft.adapter is not None,
    }
    # Written last: a folder without it is not a bundle.
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def load_bundle(
    folder: Path,
    device: torch.device,
    trust_remote_code: bool = False,
    precision: str | None = None,
) -> Graft:
    """Loads the base models that the bundle names, and the trained parts on top of them."""
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} is not a bundle: it has no {MANIFEST}.")
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer vlgraft. Upgrade to open it.")
    models = BaseModels(
        manifest["vision"]
        and Pretrained(**manifest["vision"], trust_remote_code=trust_remote_code),
        Pretrained(**manifest["language"], trust_remote_code=trust_remote_code),
        manifest["image_size"],
        manifest["vision_layer"],
    )
    graft = Graft.from_base_models(models, precision or manifest["precision"], device)
    graft.tokenizer = AutoTokenizer.from_pretrained(
        folder / TOKENIZER, trust_remote_code=trust_remote_code
    )
    if not graft.is_text_only:
        graft.projector.load_state_dict(load_file(folder / PROJECTOR))
    if manifest["has_adapter"]:
        graft.adapter = load_adapter(graft.language, folder / ADAPTER)
    return graft


def _pin(model: Pretrained) -> dict[str, str]:
    return {"source": model.source, "revision": model.revision}
