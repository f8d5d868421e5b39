"""`vlgraft adopt`: makes a trial's settings the workspace's own."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlgraft import paths
from vlgraft.config.params import dump_yaml, parse_yaml, read_params
from vlgraft.console import say
from vlgraft.errors import UserError
from vlgraft.plan import taking_turns
from vlgraft.trials import WINNER


@taking_turns()
def adopt_trial(name: str) -> None:
    """All of its settings, or DVC would not find its results in the cache."""
    ours, folder = parse_yaml(read_params(paths.PARAMS), "params.yaml"), paths.TRIALS / name
    folder = folder if folder.is_dir() else Path(name)
    if (folder / WINNER).is_file():
        folder = Path((folder / WINNER).read_text(encoding="utf-8"))
    if not (folder / paths.PARAMS).is_file():
        raise UserError(f"{name} is not a finished sweep, an experiment that has run or a trial.")
    changes = list(_make_equal(ours, parse_yaml(read_params(folder / paths.PARAMS), str(folder))))
    paths.PARAMS.write_text(dump_yaml(ours), encoding="utf-8")
    say("\n".join([f"{paths.PARAMS} now has the settings of {folder}.", *changes]))
    say("`dvc repro` restores what that trial trained, and runs the rest.")


def _make_equal(ours: Any, theirs: Any, prefix: str = "") -> Iterator[str]:
    """In place, which keeps the comments. Yields a line for each change."""

    def shown(section: Any, key: str) -> str:
        return json.dumps(section[key]) if key in section else "the default"

    for key in dict.fromkeys([*ours, *theirs]):
        if isinstance(ours.get(key), dict) and isinstance(theirs.get(key), dict):
            yield from _make_equal(ours[key], theirs[key], f"{prefix}{key}.")
        elif shown(ours, key) != shown(theirs, key):
            yield f"  {prefix}{key}: {shown(ours, key)} -> {shown(theirs, key)}"
            if key in theirs:
                ours[key] = theirs[key]
            else:
                del ours[key]
