"""`vlgraft chat`: one answer, or a conversation."""

import os
import re
import shlex
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vlgraft import paths
from vlgraft.console import printable
from vlgraft.errors import UserError

if TYPE_CHECKING:
    from vlgraft.chat.session import Chat, Sampling

PATH_LIKE = re.compile(r"[\w.~-]*(/[\w.,=-]*)+", re.ASCII)
HELP = "/image FILE adds an image to your next message. /reset starts afresh. /exit or Ctrl-D ends."


def folder_and_prompt(words: list[str]) -> tuple[Path, str | None]:
    """Both are optional, so a lone argument is the folder only if it looks like one."""
    if len(words) > 2:
        raise UserError("Put the prompt in quotes, so that it is one argument.")
    # Unlike `Path`, `os.path` takes a text that is too long for a name as no file.
    is_path = words and (PATH_LIKE.fullmatch(words[0]) or os.path.isdir(words[0]))  # noqa: PTH112
    folder, *prompt = words if is_path or len(words) == 2 else [str(paths.EXPORT), *words]
    paths.check_is_export(Path(folder))  # Before the seconds that importing takes.
    return Path(folder), prompt[0] if prompt else None


def answer(chat: "Chat", prompt: str, images: list[Path], sampling: "Sampling") -> None:
    with closing(chat.stream(prompt, images, sampling)) as pieces:  # type: ignore[type-var]
        for piece in pieces:
            print(printable(piece), end="", flush=True)
    print(flush=True)


def converse(chat: "Chat", images: list[Path], sampling: "Sampling") -> None:
    """Each line is a message. From a pipe, the first error ends it."""
    if is_live := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        print(HELP)
    with suppress(EOFError):
        while (line := input("> " * is_live).strip()) != "/exit":
            command, _, rest = line.partition(" ")
            try:
                if command == "/image":
                    images.append(_image_file(rest.strip()))
                elif line == "/reset":
                    chat.reset()
                    images = []
                elif line:
                    shown, images = images, []
                    answer(chat, line, shown, sampling)
            except (UserError, KeyboardInterrupt) as error:
                if not is_live:
                    raise
                print(printable(str(error)))


def _image_file(typed: str) -> Path:
    """A terminal quotes the name of a file that is dropped on it."""
    names = [typed]
    with suppress(ValueError):
        names += shlex.split(typed)[:1]
    for name in filter(os.path.isfile, map(os.path.expanduser, names)):
        return Path(name)
    raise UserError(f"There is no file {typed}." if typed else HELP)
