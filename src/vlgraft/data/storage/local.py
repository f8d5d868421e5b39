"""Files on this machine."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from vlgraft import paths
from vlgraft.data.digests import file_version
from vlgraft.data.storage.files import File, Listing, is_glob
from vlgraft.errors import UserError


def find_local(location: str) -> Listing:
    path = Path(location).expanduser()
    if path.is_file():
        names = [str(path)]
    elif path.is_dir():
        names = sorted(_walk(path))
    elif is_glob(location):
        matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207 (Path takes no whole pattern)
        trials = tuple(f"{each}/" for each in _trials_below(location.partition("*")[0]))
        names = sorted({x for x in matches if Path(x).is_file() and not x.startswith(trials)})
        if not names:
            raise UserError(f"No file matches {location}.")
    else:
        raise UserError(f"{location} is not a file or a folder.")
    files = [File(name, file_version(name)) for name in names]
    return Listing(files, str(path) if path.is_dir() else None)


def _trials_below(folder: str) -> list[Path]:
    """They link to all of their workspace's files, which a search must not find again."""
    root = Path(folder).expanduser() / paths.TRIALS
    links = (link for depth in ("*", "*/*") for link in root.glob(f"{depth}/{paths.CACHE}"))
    return [root / link.relative_to(root).parts[0] for link in links if link.is_symlink()]


def _walk(root: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.")

    visited = set(map(os.path.realpath, _trials_below(str(root))))
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # A link may lead in a circle.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (f"{folder}/{name}" for name in names)
