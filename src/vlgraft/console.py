"""What a person sees in the terminal. Of several ranks, only the first reports progress."""

import io
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from vlgraft.errors import Stopped, UserError, first_line, is_disk_full, is_outage
from vlgraft.events import emit
from vlgraft.launch import rank

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Messages quote users' data, which must not be able to drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_first_rank() -> bool:
    return rank() == 0


def say(message: str) -> None:
    if is_first_rank():
        tqdm.write(printable(message))
        sys.stdout.flush()
        emit(message=message)


def progress(
    items: Iterable[Any] | None,
    label: str,
    unit: str,
    total: int | None = None,
    delay: float = 0,
    done: int = 0,
) -> "tqdm[Any]":
    """A bar with the time left, shown after `delay` seconds. In a log it moves twice a minute."""
    return tqdm(
        items,
        desc=label,
        unit=unit,
        total=total,
        delay=delay,
        initial=done,
        disable=not is_first_rank(),
        # tqdm's own guess hides the bar in a terminal that reports no size, as in a container.
        ncols=min(shutil.get_terminal_size().columns, 100),
        nrows=24,
        mininterval=0.1 if sys.stderr.isatty() else 30,
        miniters=1,
        smoothing=0.05,
        bar_format="{desc}: {n}/{total} {unit} |{bar}| {elapsed}, {remaining} left{postfix}"
        if total
        else "{desc}: {n} {unit}, {elapsed}",
    )


@contextmanager
def user_errors_as_messages() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the characters of the data.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except UserError as error:
        _fail(f"Error: {error}", may_retry=is_outage(error))
    except Stopped as stop:
        _fail(str(stop) * is_first_rank(), 143)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not is_disk_full(error):
            emit(error=f"{type(error).__name__}: {first_line(error)}", is_outage=is_outage(error))
            raise
        _fail(f"Error: The disk is full ({first_line(error)}). Free some space, and run it again.")


def _fail(message: str, status: int = 1, may_retry: bool = False) -> None:
    if message:
        emit(error=message.removeprefix("Error: "), is_outage=may_retry)
        tqdm.write(printable(message), file=sys.stderr)
    sys.exit(status)
