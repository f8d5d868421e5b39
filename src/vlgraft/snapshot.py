"""Describes, in small files, what DVC cannot see: library code, data and base models."""

import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.data import SPLITS, DataSettings
from vlgraft.config.evaluation import MAIN_SET, split_of
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import VISION_PARTS, Settings
from vlgraft.data.digests import DigestCache, code_digest, combined_digest, file_digest
from vlgraft.data.formats.columns import plain_name
from vlgraft.data.reading import SourceReader
from vlgraft.data.source import Source
from vlgraft.data.storage.files import is_remote
from vlgraft.data.storage.local import find_local
from vlgraft.errors import UserError
from vlgraft.lineage import stage_inputs
from vlgraft.pins import pin

LIBRARY_PARTS = ("config", "data", "model", "train", "evaluation")
MODELS = paths.SNAPSHOT / "models.json"
EVALUATION = paths.SNAPSHOT / "evaluate.json"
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
    sources = {x: [reader.read(x, each) for each in settings.sources(x)] for x in settings.splits}
    digests = {split: [source.digest for source in own] for split, own in sources.items()}
    _write(paths.SOURCES, digests)
    check_images_suffice(settings, {x for x in sources if any(each.images for each in sources[x])})
    _check_breakdowns(settings, sources)
    _write(EVALUATION, _evaluation_inputs(settings))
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
    return {role: pin(f"model.{role}", name, digests) for role, name in names.items() if name}


def pinned_tokenizer(settings: Settings, cache: Path | None = None) -> Pretrained | None:
    """`model.tokenizer`, as the snapshot saw it or, given a `cache`, as it is now."""
    if not (name := settings.model.tokenizer):
        return None
    own = (
        pin("model.tokenizer", name, DigestCache(cache))
        if cache
        else json.loads(TOKENIZER.read_text())
    )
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


def pinned_baseline(settings: Settings) -> Pretrained | None:
    pinned = json.loads(EVALUATION.read_text())["baseline"]
    return pinned and Pretrained(**pinned, trust_remote_code=settings.model.trust_remote_code)


def pinned_source_reader(settings: Settings) -> Callable[[str], list[Source]]:
    """Opens a split's sources, and fails if they are no longer what the snapshot saw."""
    reader, digests = SourceReader(settings, paths.CACHE), json.loads(paths.SOURCES.read_text())

    @functools.cache
    def read(split: str) -> list[Source]:
        sources = []
        for each in settings.sources(split):
            source = reader.reopen(split, each)
            if source is None or source.digest not in digests[split]:
                raise UserError(
                    f"{each.source} or one of its images changed while the pipeline ran. "
                    "Run it again."
                )
            sources.append(source)
        return sources

    return read


def _check_breakdowns(settings: Settings, sources: dict[str, list[Source]]) -> None:
    for name, scoring in settings.evaluate.scorings.items():
        own = sources[split_of(name)] or sources["finetune"]
        known = sorted({column for source in own for column in source.catalog.summary.columns})
        if missing := [column for column in scoring.by if plain_name(column) not in known]:
            key = "evaluate.by" if name == MAIN_SET else f"evaluate.{split_of(name)}.by"
            raise UserError(
                f'{key}: {own[0].name} has no column "{missing[0]}" of labels. '
                f"It has {', '.join(known[:30]) or 'none'}."
            )


def _evaluation_inputs(settings: Settings) -> dict[str, Any]:
    """What `evaluate` reads besides the test sets. A fault in it should not wait for training."""
    digests, own = DigestCache(paths.CACHE), settings.evaluate
    harness = settings.harness
    if own.benchmarks.tasks and not importlib.util.find_spec(harness.replace("-", "_")):
        raise UserError(
            f"evaluate.benchmarks needs {harness}: install vlgraft's `{harness}` extra."
        )
    files = []
    if folder := own.benchmarks.include:
        if not (path := Path(folder).expanduser()).is_dir():
            raise UserError(f"evaluate.benchmarks.include: {folder} is not a folder.")
        files = sorted(str(x) for x in path.rglob("*") if x.is_file() and x.suffix != ".pyc")
    baseline = own.baseline.model and pin("evaluate.baseline.model", own.baseline.model, digests)
    return {"baseline": baseline, "task_files": combined_digest(digests.of_files(files).values())}


def _tokenizer_inputs(settings: Settings, digests: dict[str, list[str]]) -> dict[str, Any]:
    """Only what the tokenizer is made from, so that no other change trains it again."""
    if name := settings.model.tokenizer:
        return pin("model.tokenizer", name, DigestCache(paths.CACHE))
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
