"""Atomic file writes."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import FileError, MissingFile
from .paths import as_folder, cause_and_fix, mode_of
from .paths import as_path as as_path

_BLOCK = 2**20


def check_writable(path: Any, size: int = 1) -> Path:
    """Raise if `write` could not put `size` bytes at `path` now, and otherwise return it as a `Path`.

    Call this before the work that makes the content. It leaves nothing behind.
    """
    path = as_path(path)
    with _draft(path) as (draft, _), draft.open("xb") as file:
        for start in range(0, size, _BLOCK):
            file.write(bytes(min(_BLOCK, size - start)))
    return path


def write(path: Path, content: bytes) -> None:
    """Write a file atomically: after any failure, `path` holds either the complete old content or the new one."""
    write_all({path: content})


def write_all(contents: Mapping[Path, bytes]) -> None:
    """Write several files atomically, and replace none of them until all are on the disk."""
    with contextlib.ExitStack() as stack:
        written = []
        for path, content in contents.items():
            draft, target = stack.enter_context(_draft(path))
            with draft.open("xb") as file:
                if (mode := mode_of(target)) is not None:
                    draft.chmod(stat.S_IMODE(mode))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            written.append((path, draft, target))
        for path, draft, target in written:
            with _explained(path):
                draft.replace(target)


@contextlib.contextmanager
def new_files_in(path: Any) -> Iterator[tuple[Path, Path]]:
    """Gives a folder's path, and an empty draft of it. Unless the block raises, the draft's files go into the folder.

    The folder is made if it does not exist, and its other files stay.
    """
    folder = as_folder(path)
    with _explained(folder):
        target = Path(os.path.realpath(folder))
        if target.exists() and not target.is_dir():
            raise FileError(f"Cannot write {str(folder)!r}: it is a file. Give a folder's name.")
        if not target.parent.is_dir():
            raise MissingFile(f"Cannot write {str(folder)!r}: {str(target.parent)!r} does not exist. Create it.")
        draft = (target if target.exists() else target.parent) / f".draft.{secrets.token_hex(4)}.tmp"
        draft.mkdir()
        try:
            yield folder, draft
            if not target.exists():
                draft.rename(target)
                return
            files = sorted(draft.iterdir())
            for file in files:
                _replaceable(target / file.name)
            for file in files:
                file.replace(target / file.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[tuple[Path, Path]]:
    """Gives a name for a temporary file, and the file that it may replace. The temporary file ends with the block."""
    with _explained(path):
        target = _replaceable(path)
        # A character takes up to 4 of the 255 bytes that a name may have.
        draft = target.with_name(f".{target.name[:24]}.{secrets.token_hex(4)}.tmp")
        try:
            yield draft, target
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def _replaceable(path: Path) -> Path:
    name, mode = repr(str(path)), mode_of(path)
    target = Path(os.path.realpath(path))  # follow symbolic links, as `open` does
    if not target.parent.is_dir():
        raise MissingFile(f"Cannot write {name}: the folder {str(target.parent)!r} does not exist. Create it.")
    if mode is not None and not stat.S_ISREG(mode):
        raise FileError(f"Cannot write {name}: it is not a plain file. Give a file's name.")
    # Renaming over a file ignores that file's permissions, and so does `os.access` for the superuser.
    if mode is not None and not (mode & 0o222 and os.access(target, os.W_OK)):
        raise FileError(f"Cannot write {name}: the file is read-only. Make it writable, or give another name.")
    return target


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(
            f"Cannot write {str(path)!r}: {cause_and_fix(error)} An older file of that name is unchanged."
        ) from error
