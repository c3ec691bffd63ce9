"""Errors that are told to the user in one message, with no traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class DdwError(Exception):
    """A fault that the user can mend. The message names the file or option, and the fix."""

    exit_code = 1


class SettingsError(DdwError, ValueError):
    """An option is missing or has a value that cannot work."""

    exit_code = 2


class InputError(DdwError, ValueError):
    """An input file is missing, damaged, or does not match another."""


class StorageError(DdwError):
    """A file or folder cannot be written."""


class Rejected(DdwError):
    """A result disagrees with its input, so it does not get its normal name."""


class Interrupted(DdwError):
    """A signal asked the command to stop, and it did so cleanly."""

    exit_code = 75  # EX_TEMPFAIL: the same command will work later


_REMEDIES = {
    errno.ENOSPC: "the disk is full. Free some space",
    errno.EDQUOT: "your disk quota is used up. Free some space",
    errno.EFBIG: "it is larger than this file system or `ulimit -f` allows. Raise the limit",
    errno.EROFS: "the file system is read-only. Mount it for writing",
    errno.EACCES: "permission was denied. Make the folder writable",
    errno.EPERM: "permission was denied. Make the folder writable",
}


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a StorageError."""
    try:
        yield
    except OSError as error:
        cause = _REMEDIES.get(error.errno or 0, f"{error.strerror or error}. Check the path")
        raise StorageError(f"Cannot write {path}: {cause}, or choose another folder.") from error


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn the system's refusal to read `path` into an InputError."""
    try:
        yield
    except FileNotFoundError as error:
        base = "" if Path(path).is_absolute() else f" (it is relative to {Path.cwd()})"
        raise InputError(f"{path} does not exist. Check the path{base}.") from error
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error
