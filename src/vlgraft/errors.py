"""The errors that are shown as a sentence instead of a traceback."""

import errno
import os


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, if known, the fix."""


class Overflow(UserError):
    """A loss or a gradient is not finite."""


class Stopped(Exception):
    """Training was asked to stop, and has saved a checkpoint."""


def is_disk_full(error: BaseException) -> bool:
    """By its text, as libraries that are written in Rust or C++ give no error number."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(os.strerror(code) in str(error) for code in codes)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
