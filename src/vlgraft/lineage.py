"""What a training stage's result depends on: for DVC's cache, and for resuming."""

import json
import shutil
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.schema import Settings
from vlgraft.data.digests import DigestCache, combined_digest
from vlgraft.data.storage.files import is_remote, link_or_copy
from vlgraft.data.storage.store import Store
from vlgraft.errors import UserError

CODE = ("config", "data", "model", "train")


def stage_inputs(stage: str, settings: Settings) -> dict[str, Any]:
    """The stage's own settings, less those that change no result, and the bundle it starts from."""
    inputs = settings.training(stage).model_dump(exclude={"checkpoint", "lora"})
    if "lora" in inputs["parts"]:
        inputs["lora"] = settings.finetune.lora.model_dump()
    if inputs["profile_steps"]:  # Its result is about the hardware.
        inputs["hardware"] = combined_digest([settings.hardware.model_dump_json()])
    if inputs["init_from"]:
        inputs["init_from"] = _bundle_digest(_fetch_bundle(stage, inputs["init_from"]))
    return inputs


def starting_bundle(stage: str, settings: Settings) -> Path | None:
    if location := getattr(settings, stage).init_from:
        return _copy_folder(location) if is_remote(location) else Path(location).expanduser()
    return (
        paths.ARTIFACTS / "pretrain"
        if stage == "finetune" and settings.data.pretrain.source
        else None
    )


def run_name(stage: str, settings: Settings) -> str:
    """The same for two runs only if their settings, data and code are."""
    files = [
        paths.SNAPSHOT / "models.json",
        *(paths.SNAPSHOT / "code" / f"{part}.json" for part in CODE),
        *sorted(paths.TOKENIZER.iterdir()),
        *sorted((paths.PREPARED / stage).iterdir()),
        Path(f"stages/{stage}.py"),
        Path("stages/training.py"),
    ]
    names = [str(path) for path in files]
    digests, start = DigestCache(paths.CACHE).of_files(names), starting_bundle(stage, settings)
    own = settings.training(stage).model_dump(exclude={"checkpoint", "init_from"})
    recorded = json.loads((paths.SNAPSHOT / f"{stage}.json").read_text())
    values = [
        paths.trial_name(),  # Trials may share a mirror, and differ in hardware alone.
        settings.seed,
        settings.model.model_dump(),
        own,
        recorded,
        start and _bundle_digest(start),
    ]
    return f"{stage}-{combined_digest([json.dumps(values), *map(digests.__getitem__, names)])[:16]}"


def _bundle_digest(folder: Path) -> str:
    """PEFT writes its config in a new order each time, so that is left out."""
    weights = [
        path for path in sorted(folder.rglob("*.safetensors")) if path.parent.name != paths.RESUME
    ]
    names = [str(path) for path in (folder / "manifest.json", *weights)]
    return combined_digest(map(DigestCache(paths.CACHE).of_files(names).__getitem__, names))


def _fetch_bundle(stage: str, location: str) -> Path:
    folder = Path(location).expanduser()
    if is_remote(location):
        store, folder = Store(paths.CACHE), _copy_folder(location)
        listing = store.find(location, None, [])
        # A checkpoint is a bundle too, but its optimizer's state is of no use here.
        state = f"{listing.folder}/{paths.RESUME}/"
        files = [each for each in listing.files if not each.location.startswith(state)]
        store.download_all(files)
        shutil.rmtree(folder, ignore_errors=True)
        for file in files if listing.folder else ():
            name = file.location.removeprefix(f"{listing.folder}/")
            if (path := folder / name).resolve().is_relative_to(folder.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(store.local_copy(file), path)
    elif folder.resolve().is_relative_to(paths.ARTIFACTS.resolve()):
        raise UserError(f"{stage}.init_from: DVC replaces {location}. Copy it out of artifacts/.")
    elif folder.resolve().parent.parent == paths.CHECKPOINTS.resolve():
        raise UserError(
            f"{stage}.init_from: {location} will be cleared away. Copy it out of checkpoints/."
        )
    if not (folder / "manifest.json").is_file():
        raise UserError(f"{stage}.init_from: {location} is not a bundle: it has no manifest.json.")
    return folder


def _copy_folder(location: str) -> Path:
    """Trials share the cache and may run side by side, so each has its own."""
    return paths.CACHE / "init_from" / combined_digest([location, str(Path.cwd())])
