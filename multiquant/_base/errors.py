"""Errors that users can cause. Each derives from both `Error` and the matching built-in exception."""

import difflib
from collections.abc import Iterable, Mapping


class Error(Exception):
    """Base of every error that multiquant raises for bad input or a missing package."""


class InvalidValue(Error, ValueError):
    pass


class InvalidType(Error, TypeError):
    pass


class InvalidAttribute(Error, AttributeError):
    pass


class MissingPackage(Error, ImportError):
    pass


class FileError(Error, OSError):
    pass


class MissingFile(FileError, FileNotFoundError):
    pass


class AccuracyWarning(UserWarning):
    """The category of every warning that a quantized model's results are far from the float model's."""


def nearest(word: str, choices: Iterable[str], count: int = 1) -> str:
    """The choices most like a misspelt word, quoted for a message."""
    return ", ".join(map(repr, difflib.get_close_matches(word, list(choices), n=count, cutoff=0)))


def quote_names(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, quoted for a message."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(repr, listed[:limit])) + rest


def listed(heading: str, problems: Mapping[str, str], limit: int = 5) -> str:
    """An error message: `heading`, and then one line for each of the first `limit` names with a non-empty problem."""
    lines = [f"{name!r} {problem}." for name, problem in problems.items() if problem]
    return "\n  ".join([heading, *lines[:limit], *[f"So it is with {len(lines) - limit} more."] * (len(lines) > limit)])
