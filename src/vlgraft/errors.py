"""The errors that are shown as a sentence instead of a traceback."""

import errno
import os

SECONDS_BEFORE_RETRIES = [5.0, 60.0, 300.0]  # After an outage.


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, if known, the fix."""


class Outage(UserError):
    """Nothing is wrong with the settings or the data, so trying again may work."""


class Overflow(UserError):
    """A loss or a gradient is not finite."""


class Stopped(Exception):
    """Training was asked to stop, and has saved a checkpoint."""


def is_outage(error: BaseException | None) -> bool:
    """By the names of its causes, as every HTTP library has classes of its own."""
    if error is None:
        return False
    is_network = any(sign in type(error).__name__ for sign in ("Connect", "Timeout"))
    return is_network or isinstance(error, Outage) or is_outage(error.__context__)


def is_disk_full(error: BaseException) -> bool:
    """By its text, as libraries that are written in Rust or C++ give no error number."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(os.strerror(code) in str(error) for code in codes)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
