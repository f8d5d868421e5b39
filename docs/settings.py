"""Writes settings.md from the schema: `make docs`."""

import json
from itertools import groupby
from pathlib import Path

from vlgraft.config.data import SPLITS
from vlgraft.config.params import fields
from vlgraft.config.section import Section

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
<!-- Written by `make docs`. Edit the descriptions in src/vlgraft/config/ instead. -->

# Settings

`params.yaml` holds them. An unknown key or a bad value stops the first stage, with a suggestion.
Values that depend on the model fail in `prepare`, and LoRA targets before any training starts.
A key that is left out takes its default, but DVC needs `seed`, `model`, `data` and `evaluate` to be
present. Relative paths start from the workspace. `vlgraft init` converts those that exist from
where it is run.
"""
INTRODUCTIONS = {
    "seed": "",
    "model": "See [Models](models.md) and [Methods](methods.md).",
    "data": "`SPLIT` is `pretrain`, `finetune` or `test`. See [Data](data.md).",
    "STAGE": (
        "`STAGE` is `pretrain` or `finetune`. Where two defaults stand, they are in that order. "
        "See [Methods](methods.md) and [Checkpoints](checkpoints.md)."
    ),
    "finetune": "",
    "evaluate": "See [Evaluation](evaluation.md).",
    "registry": "See [MLflow](mlflow.md#the-model-registry).",
    "hardware": "A change here reruns nothing. See [Scaling](scaling.md).",
}


def page() -> str:
    known = {key: field for key, field in fields() if not isinstance(field.default, Section)}
    rows: dict[str, tuple[dict[str, None], str]] = {}
    for key, field in known.items():
        section, _, rest = key.partition(".")
        if section == "data" and rest.partition(".")[0] in SPLITS:
            key = f"data.SPLIT.{rest.partition('.')[2]}"
        elif section in ("pretrain", "finetune") and f"pretrain.{rest}" in known:
            key = f"STAGE.{rest}"
        default = json.dumps(field.default).replace('"', "")
        rows.setdefault(key, ({}, str(field.description)))[0][f"`{default}`"] = None
    parts = [OPENING]
    for section, keys in groupby(rows, lambda key: key.partition(".")[0]):
        lines = [f"| `{key}` | {', '.join(rows[key][0])} | {rows[key][1]} |\n" for key in keys]
        parts += [f"## {section}\n", INTRODUCTIONS[section] and f"{INTRODUCTIONS[section]}\n"]
        parts.append("".join(["| Key | Default | Meaning |\n|---|---|---|\n", *lines]))
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
