"""Reads, checks and edits `params.yaml`."""

import copy
import difflib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError

from vlgraft.config.data import ONE, SEVERAL, SourceSettings
from vlgraft.config.evaluation import NamedSet
from vlgraft.config.schema import Settings
from vlgraft.config.section import Section
from vlgraft.errors import UserError

# The endings of the keys that may hold a path.
PATH_KEYS = (
    ".source",
    ".images",
    ".generator",
    ".vision",
    "model.language",
    ".init_from",
    "model.tokenizer",
    ".hostfile",
    "baseline.model",
    "benchmarks.include",
)


def load_settings(path: Path) -> Settings:
    return parse_settings(read_params(path))


def read_params(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"There is no {path} here. Go to a workspace, or run `vlgraft init DIR`.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8. Save it again with that encoding.") from None


def parse_settings(text: str) -> Settings:
    try:
        settings = Settings.model_validate(parse_yaml(text, "params.yaml") or {})
    except ValidationError as error:
        raise UserError("\n".join(map(_explain, error.errors()))) from None
    if settings.data.finetune.source is None:
        raise UserError("data.finetune.source is not set. Name the file of rows to train on.")
    return settings


def as_override(key: str, value: object) -> str:
    """A `KEY=VALUE` pair in which nothing of the value is taken for YAML."""
    return f"{key}={json.dumps(str(value), ensure_ascii=False)}"


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"--set {override} has no value. Write --set {override}=VALUE.")
        values[key] = parse_yaml(value, f"--set {key}")
    return values


def with_overrides(text: str, overrides: Sequence[str]) -> str:
    """Applies `KEY=VALUE` pairs to the text of a params file, keeping its comments."""
    return with_values(text, parse_overrides(overrides))


def with_values(text: str, values: Mapping[str, Any]) -> str:
    params = parse_yaml(text, "params.yaml")
    for key, value in _leaves(values):
        check_key(key)
        *parents, name = key.split(".")
        section = params
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[name] = copy.deepcopy(value)
    return dump_yaml(params)


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A mapping that is given for a section changes only the keys that it names."""
    sections = {key for key, field in fields() if isinstance(field.default, Section)}
    for key, value in values.items():
        if f"{prefix}{key}" in sections and isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def check_key(key: str) -> None:
    """Below a setting that is a mapping, such as `columns`, any key will do."""
    known = dict(fields())
    mappings = tuple(f"{name}." for name in known if "dict[" in str(known[name].annotation))
    if key not in known and not key.startswith(mappings):
        raise UserError(_unknown_key(key))


def dump_yaml(content: Any) -> str:
    output = io.StringIO()
    _yaml().dump(content, output)
    return output.getvalue()


def default_params() -> str:
    """A params file that spells out every default, each with its description."""
    lines = []
    for key, field in fields():
        *parents, name = key.split(".")
        is_section = isinstance(field.default, Section)
        value = "" if is_section else f" {json.dumps(field.default)}".replace('"', "")
        line = f"{'  ' * len(parents)}{name}:{value}  # {field.description}"
        lines.append(f"\n{line}" if is_section and not parents else line)
    return "\n".join(lines) + "\n"


def fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key of the schema, sections included."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if isinstance(field.default, Section):
            yield from fields(type(field.default), f"{prefix}{name}.")


def _yaml() -> YAML:
    # YAML 1.2, as DVC reads it: `1e-4` is a number and a repeated key is an error.
    yaml = YAML()
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return _yaml().load(text)
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {problem}.") from None


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in error["loc"] if part not in (ONE, SEVERAL, "[key]"))
    if error["type"] == "missing":
        return f"{key} is not set."
    if error["type"] == "extra_forbidden":
        return _unknown_key(key)
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "model_type":
        reason = f"it should hold the keys {', '.join(_keys_under(key))}"
        parent, _, name = key.rpartition(".")  # `rank` is a section, and also a key of `lora`.
        for other, _ in fields():
            if other != key and other.startswith(f"{parent}.") and other.endswith(f".{name}"):
                return f"{key} is a section: {reason}. Did you mean {other}?"
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return f"{key or 'params.yaml'}: {reason}."
    if "credentials" in reason:
        return f"{key} cannot hold a password: {reason}."
    message = (
        f"{key or 'params.yaml'} cannot be {json.dumps(error['input'], default=str)}: {reason}."
    )
    field = dict(fields()).get(key)
    if field is None or isinstance(field.default, Section):
        return message
    return f"{message} {field.description}. The default is {json.dumps(field.default)}."


def _unknown_key(key: str) -> str:
    parent, _, name = key.rpartition(".")
    known = dict(fields())
    siblings = _keys_under(parent)
    guesses = [
        f"{parent}.{match}".lstrip(".")
        for match in difflib.get_close_matches(name.lower(), siblings, n=1)
    ]
    if not guesses:  # The right name may be in the wrong section.
        guesses = [other for other in known if other.rpartition(".")[2] == name]
        guesses = difflib.get_close_matches(key, guesses, n=1, cutoff=0)
    if not guesses and not siblings:
        guesses = difflib.get_close_matches(key, list(known), n=1, cutoff=0)
    if guesses:
        return f"{key} is not a setting. Did you mean {guesses[0]}?"
    choices = ", ".join(f"{parent}.{sibling}".lstrip(".") for sibling in siblings)
    return f"{key} is not a setting. Choose from {choices}."


def _keys_under(parent: str) -> list[str]:
    if parent.rpartition(".")[2].isdigit():  # An entry in a list of sources.
        return list(SourceSettings.model_fields)
    if parent.rpartition(".")[0] == "evaluate.sets":
        return list(NamedSet.model_fields)
    split_keys = (key.rpartition(".") for key, _ in fields())
    return [name for section, _, name in split_keys if section == parent]
