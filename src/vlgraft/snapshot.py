"""Describes, in small files, what DVC cannot see: library code, data and base models."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.data import SPLITS, DataSettings
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import VISION_PARTS, Settings
from vlgraft.data.digests import DigestCache, code_digest, file_digest
from vlgraft.data.reading import SourceReader
from vlgraft.data.source import Source
from vlgraft.data.storage.files import is_remote
from vlgraft.data.storage.local import find_local
from vlgraft.errors import UserError
from vlgraft.lineage import stage_inputs
from vlgraft.pins import pin

LIBRARY_PARTS = ("config", "data", "model", "train", "evaluation")
MODELS = paths.SNAPSHOT / "models.json"
TOKENIZER = paths.SNAPSHOT / "tokenizer.json"


def take_snapshot(settings: Settings) -> None:
    for part in LIBRARY_PARTS:
        _write(paths.SNAPSHOT / "code" / f"{part}.json", code_digest(Path(__file__).parent / part))
    _write(MODELS, pin_models(settings, paths.CACHE))
    for stage in ("pretrain", "finetune"):
        _write(paths.SNAPSHOT / f"{stage}.json", stage_inputs(stage, settings))
    paths.SETTINGS.write_text(settings.what_shapes_results() + "\n", encoding="utf-8")
    _generate_missing_sources(settings.data)
    reader = SourceReader(settings, paths.CACHE)
    digests, with_images = {}, set()
    for split in SPLITS:
        sources = [reader.read(split, each) for each in settings.data.sources(split)]
        digests[split] = [source.digest for source in sources]
        with_images |= {split for source in sources if source.images}
    _write(paths.SOURCES, digests)
    check_images_suffice(settings, with_images)
    _write(TOKENIZER, _tokenizer_inputs(settings, digests))


def check_images_suffice(settings: Settings, with_images: Collection[str]) -> None:
    """`with_images` are the splits whose sources have any."""
    stages = settings.training_stages
    # A projector that learnt in another stage, or comes from a bundle, may sit one out.
    has_learnt = getattr(settings, stages[0]).init_from or any(
        "projector" in settings.parts(stage) for stage in stages if stage in with_images
    )
    for stage in (each for each in stages if each not in with_images):
        parts = set(settings.parts(stage))
        if parts <= VISION_PARTS or "encoder" in parts or ("projector" in parts and not has_learnt):
            raise UserError(
                f"data.{stage}.source has no images, so the {max(parts & VISION_PARTS)} has "
                f"nothing to learn from it. Change the source or {stage}.parts, or set "
                "model.vision to null."
            )


def pin_models(settings: Settings, cache: Path) -> dict[str, dict[str, str]]:
    digests = DigestCache(cache)
    names = {"vision": settings.model.vision, "language": settings.model.language}
    return {role: pin(role, name, digests) for role, name in names.items() if name}


def pinned_tokenizer(settings: Settings, cache: Path | None = None) -> Pretrained | None:
    """`model.tokenizer`, as the snapshot saw it or, given a `cache`, as it is now."""
    if not (name := settings.model.tokenizer):
        return None
    own = pin("tokenizer", name, DigestCache(cache)) if cache else json.loads(TOKENIZER.read_text())
    return Pretrained(**own, trust_remote_code=settings.model.trust_remote_code)


def pinned_models(
    settings: Settings, pins: dict[str, Any] | None = None, tokenizer: Path = paths.TOKENIZER
) -> BaseModels:
    """The base models at the revisions in `pins`, or else at those that the snapshot saw."""
    trust = settings.model.trust_remote_code
    models = {
        role: Pretrained(**each, trust_remote_code=trust)
        for role, each in (pins or json.loads(MODELS.read_text())).items()
    }
    size, layer = settings.model.image_size, settings.model.vision_layer
    own = None
    if settings.model.has_own_tokenizer:
        own = Pretrained(str(tokenizer), file_digest(tokenizer / "tokenizer.json"), trust)
    design = settings.model.design
    return BaseModels(models.get("vision"), models["language"], size, layer, design, own)


def pinned_source_reader(settings: Settings) -> Callable[[str], list[Source]]:
    """Opens a split's sources, and fails if they are no longer what the snapshot saw."""
    reader, digests = SourceReader(settings, paths.CACHE), json.loads(paths.SOURCES.read_text())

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


def _tokenizer_inputs(settings: Settings, digests: dict[str, list[str]]) -> dict[str, Any]:
    """Only what the tokenizer is made from, so that no other change trains it again."""
    if name := settings.model.tokenizer:
        return pin("tokenizer", name, DigestCache(paths.CACHE))
    if not settings.model.has_own_tokenizer:
        return {}
    test = bool(digests["test"]) or settings.data.holdout.model_dump()
    corpus = {"corpus": digests["pretrain"] + digests["finetune"], "test": test}
    return settings.model.train_tokenizer.model_dump() | corpus | {"seed": settings.seed}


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
