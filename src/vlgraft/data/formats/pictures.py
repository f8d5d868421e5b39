"""Turns whatever stands for an image in a row into a path or a URL."""

import base64
import posixpath
from pathlib import Path
from typing import Any

from vlgraft.data.formats.values import as_text
from vlgraft.data.records import UnusableRow
from vlgraft.data.storage.files import cache_path, is_remote, writing_whole

BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # JPEG, PNG, GIF and WebP.
LONGEST_PATH = 4096


def locate_image(value: Any, folder: str, cache: Path) -> str:
    """Embedded images are written to the cache, so that training can open each on its own."""
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, ("bytes", "data", "url", "path"))), None)
    if isinstance(value, str) and _is_base64(value):
        try:
            value = base64.b64decode(value.rpartition(",")[2])
        except ValueError:
            raise UnusableRow("its embedded image is not valid base64") from None
    if isinstance(value, bytes):
        path = cache_path(cache / "embedded", value)
        if not path.exists() or path.stat().st_size != len(value):
            with writing_whole(path) as file:
                file.write(value)
        return str(path)
    if not isinstance(value, str) or not value.strip() or len(value) > LONGEST_PATH:
        raise UnusableRow('"image" should be a path, a URL or an embedded image, or a list of them')

    name = as_text(value).strip().removeprefix("file://")
    if is_remote(name):
        return name
    name = name.replace("\\", "/")
    if folder.startswith("hf://"):  # A stranger's rows have no business with this machine's files.
        name = name.lstrip("/")
    if name.startswith("/") or not is_remote(folder):
        return posixpath.join(folder, name.removeprefix("./"))
    scheme, _, path_in_store = folder.partition("://")
    return f"{scheme}://{posixpath.normpath(f'{path_in_store}/{name}')}"


def _is_base64(text: str) -> bool:
    return text.startswith("data:") or (text.startswith(BASE64_STARTS) and "." not in text)
