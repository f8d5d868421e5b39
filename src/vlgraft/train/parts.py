"""Loads the model that a stage starts from, and chooses which of its parts train."""

from collections.abc import Collection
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
from vlgraft.model.parts import parts_of
from vlgraft.model.weights import to_fp32
from vlgraft.train.ranks import join_ranks

PROJECTOR_KEYS = ("projector_depth", "pixel_shuffle", "patch_positions")
PROMPT_KEYS = ("soft_prompts", "soft_prompt_length")


def graft_for_stage(
    stage: str, settings: Settings, models: BaseModels, start: Path | None = None
) -> Graft:
    """`start` is a bundle to take the trained parts from."""
    parts, lora = settings.parts(stage), settings.finetune.lora
    manifest = read_manifest(start) if start else {}
    if start:
        _check_start(start, manifest, settings, parts, models)
    loading = Loading(
        in_fp32="language" in parts,
        in_4_bits=settings.model.load_in_4bit,
        sharded=settings.hardware.stage() == 3,
    )
    join_ranks()
    precision = resolve_precision(settings.model.precision)
    graft = Graft.from_base_models(models, precision, local_device(), settings.seed, loading)
    _check_every_stage(graft, settings)

    # An adapter that is saved must match the settings. A new one starts from the saved weights.
    if "lora" in parts and manifest.get("has_adapter"):
        graft.adapter = add_adapter(graft.language, lora, settings.seed)
    if start:
        load_trained_parts(graft, start)
    if "lora" in parts and graft.adapter is None:
        graft.adapter = add_adapter(graft.language, lora, settings.seed)
    if "soft_prompts" in parts and not graft.soft_prompts:
        graft.add_soft_prompts(settings.seed)
    graft.prompt_loss = settings.finetune.prompt_loss

    for weight, own in parts_of(graft).items():
        # The encoder is unfrozen once it has been cut down to the layers that count.
        weight.requires_grad_("encoder" not in own and any(part in parts for part in own))
        if weight.requires_grad and "language" in own:
            to_fp32(weight)
            graft.changed.add(weight)
    return graft


def _check_every_stage(graft: Graft, settings: Settings) -> None:
    """Faults that would otherwise surface only after hours of training."""
    if not graft.is_text_only:
        check_exportable(graft)
    is_tied = graft.head.weight is graft.language.get_input_embeddings().weight
    for stage in settings.training_stages:
        parts, own = settings.parts(stage), getattr(settings, stage)
        if "lora" in parts:
            check_targets(graft.language, settings.finetune.lora)
        named = {"embeddings", "head"} & {*parts, *(own.part_lr or ())}
        if is_tied and len({(own.part_lr or {}).get(part, own.lr) for part in named}) > 1:
            raise UserError(
                f"{stage}.part_lr: this model's embeddings and head are one matrix, so they need "
                "one rate."
            )
    if settings.model.soft_prompts > 1 and (graft.head.bias is not None or graft.head.cap):
        raise UserError(
            "Several soft prompts blend logits, which needs a head with no bias and no cap. "
            "Set model.soft_prompts to 1, or choose another model."
        )


def _check_start(
    start: Path,
    manifest: dict[str, Any],
    settings: Settings,
    parts: Collection[str],
    models: BaseModels,
) -> None:
    for role in ("vision", "language"):
        theirs, ours = manifest[role] or {}, getattr(models, role)
        # A folder's revision is a digest of its files, so it may have moved.
        if theirs.get("revision") != (ours and ours.revision):
            name = "{source}@{revision}".format(**theirs) if theirs else "null"
            raise UserError(f"{start} was trained with another model.{role}: {name}.")
    if manifest["own_tokenizer"] != (models.own_tokenizer and models.own_tokenizer.revision):
        hint = (
            f" Set model.tokenizer to {start}/own_tokenizer." if manifest["own_tokenizer"] else ""
        )
        raise UserError(f"{start} was trained with another tokenizer.{hint}")
    design = type(models.design)(**manifest["design"])
    keys = ("from_scratch", "config", *PROJECTOR_KEYS, *PROMPT_KEYS * manifest["has_soft_prompts"])
    pairs = {key: (getattr(design, key), getattr(models.design, key)) for key in keys}
    for key in ("image_size", "vision_layer") if models.vision else ():
        pairs[key] = manifest[key], getattr(models, key)()
    for key, (saved, wanted) in pairs.items():
        if saved != wanted:
            raise UserError(f"{start} was trained with model.{key}: {saved}.")
    if manifest["has_adapter"] and "language" in parts:
        raise UserError(f"{start} has LoRA adapters, so train lora and not language.")
