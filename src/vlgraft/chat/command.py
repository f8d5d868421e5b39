"""`vlgraft chat`: one answer, or a conversation."""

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

HELP = "/image FILE adds an image to your next message. /reset starts afresh. /exit or Ctrl-D ends."


def folder_and_prompt(words: list[str]) -> tuple[Path, str | None]:
    """Both are optional, so a lone argument is the folder only if it looks like one."""
    if len(words) > 2:
        raise UserError("Put the prompt in quotes, so that it is one argument.")
    is_path = bool(words) and ("/" in words[0] and " " not in words[0])
    with suppress(OSError):  # A prompt may be too long for a file's name.
        is_path = is_path or (bool(words and words[0]) and Path(words[0]).is_dir())
    folder, *prompt = words if is_path or len(words) == 2 else [str(paths.EXPORT), *words]
    if not any((Path(folder) / name).is_file() for name in ("config.json", "extras.json")):
        raise UserError(f"There is no model in {folder}. Run `dvc repro`, or name an export.")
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
    for path in (Path(name).expanduser() for name in names):
        if path.is_file():
            return path
    raise UserError(f"There is no file {typed}." if typed else HELP)
