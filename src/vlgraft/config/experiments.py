"""`experiments.yaml`: named changes to the settings."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from vlgraft.config.params import check_key, default_params, parse_yaml, with_values
from vlgraft.config.section import Section
from vlgraft.errors import UserError

DEFAULTS = "defaults"  # Extending this leaves `params.yaml` behind, all but its hardware.
NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


class Experiment(Section):
    about: str = ""
    extends: str | None = None
    until: str | None = None  # The last stage to run.
    changes: dict[str, Any] = Field({}, alias="set")  # By dotted key.


def read_experiments(path: Path) -> dict[str, Experiment]:
    text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
    entries = parse_yaml(text, path.name) or {}
    if not isinstance(entries, Mapping):
        raise UserError(f"{path} should map names to experiments.")
    experiments = {}
    for name, entry in entries.items():
        if not isinstance(name, str) or not NAME.fullmatch(name) or name == DEFAULTS:
            raise UserError(f"{path}: {name} cannot be a name. Use a-z, 0-9, - and dots.")
        try:
            experiments[name] = Experiment.model_validate(entry)
            for key in experiments[name].changes:
                check_key(key)
        except ValidationError as error:
            key = ".".join(map(str, (name, *error.errors()[0]["loc"])))
            raise UserError(
                f"{path}: {key}: {error.errors()[0]['msg']}. An experiment has about, extends, "
                "until and set."
            ) from None
        except UserError as error:
            raise UserError(f"{path}: {name}: {error}") from None
    return experiments


def experiment_params(
    name: str, experiments: Mapping[str, Experiment], params: str
) -> tuple[str, str | None]:
    """The text of `params.yaml` with that experiment's changes, and the last stage to run."""
    line: list[str] = []
    ancestor: str | None = name
    while ancestor and not (line and ancestor == DEFAULTS):
        if ancestor in line:
            raise UserError(f"The experiment {ancestor} extends itself.")
        if ancestor not in experiments:
            close = difflib.get_close_matches(ancestor, experiments, n=1)
            hint = f"Did you mean {close[0]}?" if close else "`vlgraft run --list` shows them."
            raise UserError(f"There is no experiment {ancestor}. {hint}")
        line.append(ancestor)
        ancestor = experiments[ancestor].extends
    if ancestor:
        hardware = (parse_yaml(params, "params.yaml") or {}).get("hardware") or {}
        params = with_values(default_params(), {f"hardware.{x}": hardware[x] for x in hardware})
    for each in reversed(line):
        params = with_values(params, experiments[each].changes)
    return params, next(filter(None, (experiments[each].until for each in line)), None)
