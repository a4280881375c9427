"""Atomic file writes."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from .errors import FileError, InvalidType, MissingFile


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise InvalidType(f"Expected a file's path, but got {path!r:.80}. Check the order of the arguments.")
    return Path(path).expanduser()


def write(path: Path, content: bytes) -> None:
    """Write a file atomically: after any failure, `path` holds either the complete old content or the new one."""
    target = Path(os.path.realpath(path))  # follow symbolic links, as `open` does
    if not target.parent.is_dir():
        raise MissingFile(f"Cannot write {str(path)!r}: the folder {str(target.parent)!r} does not exist. Create it.")
    if target.exists() and not target.is_file():
        raise FileError(f"Cannot write {str(path)!r}: it is not a plain file. Give a file's name.")
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise FileError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. An older file of that name is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
