"""Paths that users give, and opening them for reading."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .errors import FileError, InvalidType, InvalidValue, MissingFile

_FIXES = {
    errno.EACCES: "Check the permissions of the file and its folder.",
    errno.EPERM: "Check the permissions of the file and its folder.",
    errno.ENAMETOOLONG: "Give a shorter name; most systems allow 255 bytes.",
    errno.ENOSPC: "Free some space, or give a path on another disk.",
    errno.EDQUOT: "Free some space, or give a path on another disk.",
    errno.EFBIG: "Raise the limit on the size of files, or give a path on another disk.",
    errno.EROFS: "Give a path on another disk.",
    errno.EEXIST: "Give a name that no file has.",
}


def as_folder(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise InvalidType(f"Expected a file's path, but got {path!r:.80}. Check the order of the arguments.")
    try:
        is_legal = b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        is_legal = False
    if not is_legal:
        raise InvalidValue(f"The path {text!r:.200} has a character that no file's name can have. Give another.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's method raises for a name such as "~draft")


def as_path(path: Any) -> Path:
    """The path of a file. `Path` alone would take "new/" for the file "new"."""
    found, text = as_folder(path), os.fspath(path)
    if os.path.basename(text) in ("", ".", ".."):  # noqa: PTH119
        raise FileError(f"{text!r} is the path of a folder, not of a file. End it with the file's name.")
    return found


def cause_and_fix(error: OSError) -> str:
    """The end of a message about a file that could not be read or written."""
    return f"{error.strerror or error}. {_FIXES.get(error.errno or 0, 'Check the path.')}"


def mode_of(path: Path) -> int | None:
    """The `st_mode` of what is at `path`, or None if nothing is. A path that cannot be looked up is an error."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FileError(f"Cannot open {str(path)!r}: {cause_and_fix(error)}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a plain file. In the block, a lack of memory or a failure of the system becomes one of our errors."""
    name, mode = repr(str(path)), mode_of(path)
    if mode is None:
        raise MissingFile(f"There is no file {name}. Check the path.")
    if not stat.S_ISREG(mode):  # opening a pipe could wait for ever
        raise FileError(f"{name} is not a plain file. Give the path of a file.")
    try:
        with path.open("rb") as file:
            yield file
    except MemoryError:
        raise FileError(f"Cannot read {name}: it needs more memory than is free. Is it the right file?") from None
    except OSError as error:
        raise FileError(f"Cannot read {name}: {cause_and_fix(error)}") from error
