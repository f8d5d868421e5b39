"""The one error that is shown as a sentence instead of a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, if known, the fix."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
