"""Tells a passing lack of open files or memory from a fault in what was being read."""

import errno

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def shortage_behind(error: BaseException | None) -> OSError | None:
    """Also where a reader has since put the error in its own words."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return error
        error = error.__context__
    return None


def raise_if_shortage(error: BaseException) -> None:
    if shortage := shortage_behind(error):
        raise OSError(shortage.errno, shortage.strerror) from None
