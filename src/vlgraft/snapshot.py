"""Describes, in small files, what DVC cannot see: library code, data and base models."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import DataSettings, Settings
from vlgraft.data.digests import DigestCache, combined_digest, file_digest
from vlgraft.data.sources import SourceFile, configured_sources, read_source
from vlgraft.errors import UserError, first_line

LIBRARY_PARTS = ("config", "data", "model", "train", "evaluation")
MODELS = paths.SNAPSHOT / "models.json"
SOURCES = paths.SNAPSHOT / "sources.json"


def take_snapshot(settings: Settings) -> None:
    cache = DigestCache(paths.DIGEST_CACHE)
    for part in LIBRARY_PARTS:
        modules = sorted((Path(__file__).parent / part).rglob("*.py"))
        _write(paths.SNAPSHOT / "code" / f"{part}.json", combined_digest(map(file_digest, modules)))
    names = {"vision": settings.model.vision, "language": settings.model.language}
    _write(MODELS, {role: _pin(role, name, cache) for role, name in names.items()})
    _generate_missing_sources(settings.data)
    sources = configured_sources(settings.data).items()
    _write(SOURCES, {split: read_source(split, source, cache).digest for split, source in sources})


def pinned_models(settings: Settings) -> BaseModels:
    """The base models at the revisions that the snapshot saw."""
    pins, trust = json.loads(MODELS.read_text()), settings.model.trust_remote_code
    return BaseModels(
        Pretrained(**pins["vision"], trust_remote_code=trust),
        Pretrained(**pins["language"], trust_remote_code=trust),
        settings.model.image_size,
        settings.model.vision_layer,
    )


def pinned_source_reader(settings: Settings) -> Callable[[str], SourceFile]:
    """Reads a split's source, and fails if it is no longer what the snapshot saw."""
    cache, digests = DigestCache(paths.DIGEST_CACHE), json.loads(SOURCES.read_text())

    @functools.cache
    def read(split: str) -> SourceFile:
        source = read_source(split, configured_sources(settings.data)[split], cache)
        if source.digest != digests.get(split):
            raise UserError(
                f"{source.path} or one of its images changed while the pipeline ran. Run it again."
            )
        return source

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
    sources = configured_sources(data).values()
    is_missing = any(not Path(str(each.source)).expanduser().exists() for each in sources)
    if data.generator and is_missing and subprocess.call([sys.executable, data.generator]):
        raise UserError(f"data.generator: {data.generator} failed.")


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
