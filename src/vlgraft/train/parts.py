"""Loads the model that a stage starts from, and chooses which of its parts train."""

from pathlib import Path
from typing import Any

from vlgraft.config.pretrained import BaseModels
from vlgraft.config.schema import Settings
from vlgraft.errors import UserError
from vlgraft.model.bundle import load_trained_parts, read_manifest
from vlgraft.model.device import local_device, resolve_precision
from vlgraft.model.graft import Graft
from vlgraft.model.language import Loading
from vlgraft.model.llava import check_exportable
from vlgraft.model.lora import add_adapter, check_targets
from vlgraft.train.ranks import join_ranks


def graft_for_stage(
    stage: str, settings: Settings, models: BaseModels, start: Path | None = None
) -> Graft:
    """`start` is a bundle to take the trained parts from."""
    method, lora = settings.finetune.language, settings.finetune.lora
    # With no projector, the language model is all that a first stage could train.
    trains_language = stage == "finetune" or not models.vision
    manifest: dict[str, Any]
    manifest = read_manifest(start) if start else {"changed": {}, "has_adapter": False}
    if start:
        _check_start(start, manifest, settings, models)
    loading = Loading(
        in_fp32=(trains_language and method == "full") or "language" in manifest["changed"],
        in_4_bits=settings.model.load_in_4bit,
        sharded=settings.hardware.stage() == 3,
    )
    join_ranks()
    precision = resolve_precision(settings.model.precision)
    graft = Graft.from_base_models(models, precision, local_device(), settings.seed, loading)
    # Faults that would otherwise surface only after hours of training.
    if method == "lora":
        check_targets(graft.language, lora)
    if not graft.is_text_only:
        check_exportable(graft)

    if method == "lora" and (trains_language or manifest["has_adapter"]):
        graft.adapter = add_adapter(graft.language, lora, settings.seed)
    if start:
        load_trained_parts(graft, start)
    if not trains_language:
        graft.language.requires_grad_(False)
    elif method == "full":
        graft.language.requires_grad_(True)
        graft.changed.add("language")
    return graft


def _check_start(
    start: Path, manifest: dict[str, Any], settings: Settings, models: BaseModels
) -> None:
    for role in ("vision", "language"):
        theirs, ours = manifest[role] or {}, getattr(models, role)
        # A folder's revision is a digest of its files, so it may have moved.
        if theirs.get("revision") != (ours and ours.revision):
            name = "{source}@{revision}".format(**theirs) if theirs else "null"
            raise UserError(f"{start} was trained with another model.{role}: {name}.")
    if models.vision:
        for name in ("image_size", "vision_layer"):
            if manifest[name] != getattr(models, name)():
                raise UserError(f"{start} was trained with model.{name}: {manifest[name]}.")
    if manifest["has_adapter"] and settings.finetune.language == "full":
        raise UserError(f"{start} has LoRA adapters, so finetune.language must be lora.")
    if "language" in manifest["changed"] and settings.model.load_in_4bit:
        raise UserError(f"{start} has a whole language model, which cannot be loaded in 4 bits.")
