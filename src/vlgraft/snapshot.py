"""Describes, in small files, what DVC cannot see: library code, data and base models."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.data import SPLITS, DataSettings
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import Settings
from vlgraft.data.digests import DigestCache, code_digest, combined_digest
from vlgraft.data.reading import SourceReader
from vlgraft.data.source import Source
from vlgraft.data.storage.files import is_remote
from vlgraft.data.storage.local import find_local
from vlgraft.errors import UserError, first_line
from vlgraft.lineage import stage_inputs

LIBRARY_PARTS = ("config", "data", "model", "train", "evaluation")
MODELS = paths.SNAPSHOT / "models.json"
SOURCES = paths.SNAPSHOT / "sources.json"


def take_snapshot(settings: Settings) -> None:
    for part in LIBRARY_PARTS:
        _write(paths.SNAPSHOT / "code" / f"{part}.json", code_digest(Path(__file__).parent / part))
    _write(MODELS, pin_models(settings, paths.CACHE))
    for stage in ("pretrain", "finetune"):
        _write(paths.SNAPSHOT / f"{stage}.json", stage_inputs(stage, settings))
    _generate_missing_sources(settings.data)
    reader = SourceReader(settings, paths.CACHE)
    digests = {
        split: [reader.read(split, source).digest for source in settings.data.sources(split)]
        for split in SPLITS
    }
    _write(SOURCES, digests)


def pin_models(settings: Settings, cache: Path) -> dict[str, dict[str, str]]:
    digests = DigestCache(cache)
    names = {"vision": settings.model.vision, "language": settings.model.language}
    return {role: _pin(role, name, digests) for role, name in names.items() if name}


def pinned_models(settings: Settings, pins: dict[str, Any] | None = None) -> BaseModels:
    """The base models at the revisions in `pins`, or else at those that the snapshot saw."""
    trust = settings.model.trust_remote_code
    models = {
        role: Pretrained(**pin, trust_remote_code=trust)
        for role, pin in (pins or json.loads(MODELS.read_text())).items()
    }
    size, layer = settings.model.image_size, settings.model.vision_layer
    return BaseModels(models.get("vision"), models["language"], size, layer)


def pinned_source_reader(settings: Settings) -> Callable[[str], list[Source]]:
    """Opens a split's sources, and fails if they are no longer what the snapshot saw."""
    reader, digests = SourceReader(settings, paths.CACHE), json.loads(SOURCES.read_text())

    @functools.cache
    def read(split: str) -> list[Source]:
        sources = []
        for each in settings.data.sources(split):
            source = reader.reopen(split, each)
            if source is None or source.digest not in digests[split]:
                raise UserError(
                    f"{each.source} or one of its images changed while the pipeline ran. "
                    "Run it again."
                )
            sources.append(source)
        return sources

    return read


def _pin(role: str, name: str, cache: DigestCache) -> dict[str, str]:
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        files = sorted(str(path) for path in folder.iterdir() if path.is_file())
        return {"source": str(folder), "revision": combined_digest(cache.of_files(files).values())}
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"model.{role}: {name} is not a folder with a config.json.")

    from huggingface_hub import hf_hub_download

    source, _, revision = name.partition("@")
    try:
        # The file lands in a folder named after the commit. Offline, the last one seen is used.
        config = hf_hub_download(source, "config.json", revision=revision or None)
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.{role}: {name} is neither a folder nor a model that the Hub will serve "
            f"({first_line(error)}). A private or gated model needs `hf auth login`."
        ) from None
    return {"source": source, "revision": Path(config).parent.name}


def _generate_missing_sources(data: DataSettings) -> None:
    if not data.generator:
        return
    try:
        for each in (source for split in SPLITS for source in data.sources(split)):
            if not is_remote(each.source):
                find_local(each.source)
    except UserError:
        if subprocess.call([sys.executable, data.generator]):
            raise UserError(f"data.generator: {data.generator} failed.") from None


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
