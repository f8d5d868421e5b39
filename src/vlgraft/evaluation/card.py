"""The model card. It may be published, so it names files and folders without their paths."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlgraft.config.evaluation import SET_PREFIX
from vlgraft.config.params import PATH_KEYS, dump_yaml
from vlgraft.config.pretrained import BaseModels
from vlgraft.config.schema import Settings
from vlgraft.evaluation.results import Results

MAIN_KEYS = {"lr", "batch_size", "budget", "parts", "optimizer"}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?")


def model_card(
    settings: Settings,
    models: BaseModels,
    results: Results,
    counts: Mapping[str, Mapping[str, Any]],
    targets: Mapping[str, str],
) -> str:
    """`counts` are what `prepare` reported for each split, and `targets` where the model runs."""
    parts = {"Vision encoder": models.vision, "Language model": models.language}
    bases = {role: each for role, each in parts.items() if each}
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if models.vision else "text-generation",
        "base_model": [each.source for each in bases.values() if _is_hub_id(each.source)],
        "tags": ["vlgraft"],
    }
    data = [
        [
            split.removeprefix(SET_PREFIX),
            names,
            f"{own['rows']:,}",
            f"{own['images']:,}",
            f"{own['tokens']:,}",
        ]
        for split, own in counts.items()
        for names in [", ".join(_public(x.source) for x in settings.sources(split)) or "held out"]
        if own["rows"]
    ]
    loader = PackageLoader("vlgraft.evaluation", ".")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["text"] = _as_text
    return environment.get_template("card.md.j2").render(
        metadata=dump_yaml({key: each for key, each in metadata.items() if each}),
        bases=[[role, _public(each.source), each.revision] for role, each in bases.items()],
        has_vision=bool(models.vision),
        is_stock=models.design.is_stock,
        data=data,
        results=results,
        baseline=results.baseline and _public(results.baseline),
        targets=[list(each) for each in targets.items()],
        settings=dump_yaml(_without_paths(_notable(settings))),
    )


def _notable(settings: Settings) -> dict[str, Any]:
    """The main settings, and all others that differ from their defaults."""
    changed = settings.model_dump(mode="json", exclude_defaults=True)
    sections: dict[str, Any] = {"seed": settings.seed}
    sections |= {x: changed[x] for x in ("model", "data") if x in changed}
    for stage in settings.training_stages:
        main = MAIN_KEYS | ({"lora"} & set(settings.parts(stage)))
        sections[stage] = settings.training(stage).model_dump(mode="json", include=main)
        for key in sorted(changed.get(stage, {}).keys() - {*main, "checkpoint"}):
            sections[stage][key] = changed[stage][key]
    return sections | {key: changed[key] for key in ("evaluate",) if key in changed}


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def _public(location: str) -> str:
    return location if _is_hub_id(location) else PurePosixPath(location.partition("?")[0]).name


def _without_paths(node: Any, key: str = "") -> Any:
    if isinstance(node, dict):
        return {x: _without_paths(each, f"{key}.{x}") for x, each in node.items()}
    if isinstance(node, list):
        return [_without_paths(each, key) for each in node]
    return _public(node) if isinstance(node, str) and key.endswith(PATH_KEYS) else node


def _as_text(cell: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))
