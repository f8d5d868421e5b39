"""`experiments.yaml`: named changes to the settings, some with a space to search."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import Field, ValidationError

from vlgraft.config.params import check_key, default_params, parse_yaml, read_params, with_values
from vlgraft.config.schedules import Scheduled
from vlgraft.config.section import Section
from vlgraft.config.sweeps import Search
from vlgraft.errors import UserError

DEFAULTS = "defaults"  # Extending this leaves `params.yaml` behind, all but its hardware.
NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


class Experiment(Section):
    about: str = ""
    extends: str | None = None
    until: str | None = None  # The last stage to run.
    changes: dict[str, Any] = Field({}, alias="set")  # By dotted key.
    sweep: Search | None = None


class Resolved(NamedTuple):
    params: str  # The text of `params.yaml`, with the changes.
    until: str | None = None
    sweep: Search | None = None


Entry = TypeVar("Entry", Experiment, Scheduled)


def read_entries(path: Path, kind: type[Entry]) -> dict[str, Entry]:
    """Of a file that maps names to them. A missing file has none."""
    text = read_params(path) if path.is_file() else ""
    entries: Any = parse_yaml(text, path.name) or {}
    if not isinstance(entries, dict):
        raise UserError(f"{path} should map names to their settings.")
    checked: dict[str, Entry] = {}
    entry: Any
    for name, entry in entries.items():
        if not isinstance(name, str) or not NAME.fullmatch(name) or name == DEFAULTS:
            raise UserError(f"{path}: {name} cannot be a name. Use a-z, 0-9, - and dots.")
        try:
            checked[name] = kind.model_validate(entry)
            for key in [*(entry.get("set") or ()), *(entry.get("sweep") or {}).get("space", ())]:
                check_key(key)
        except ValidationError as error:
            raise UserError(f"{path}: {name}: {_explain(error.errors()[-1], kind)}") from None
        except UserError as error:
            raise UserError(f"{path}: {name}: {error}") from None
    return checked


def resolve(name: str, experiments: Mapping[str, Experiment], params: str) -> Resolved:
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
    resolved = Resolved(params)
    for each in (experiments[name] for name in reversed(line)):
        params = with_values(resolved.params, each.changes)
        own = {key: getattr(each, key) for key in each.model_fields_set & {"until", "sweep"}}
        resolved = resolved._replace(params=params, **own)
        if resolved.sweep:
            resolved.sweep.check_unsearched(each.changes)
    return resolved


def _explain(error: Mapping[str, Any], kind: type[Section]) -> str:
    # The location also names the branches of unions.
    place = [str(each) for each in error["loc"] if "[" not in str(each)]
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] in ("extra_forbidden", "model_type") and "space" not in place[:2]:
        fields = (Search if place[:1] == ["sweep"] else kind).model_fields
        reason = f"the keys here are {', '.join(x.alias or key for key, x in fields.items())}"
    elif place[1:2] == ["space"] and error["type"] != "value_error":
        place, reason = place[:3], "each key needs a list, or {low: 1e-5, high: 1e-3, log: true}"
    return f"{'.'.join(place)}: {reason}.".removeprefix(": ")
