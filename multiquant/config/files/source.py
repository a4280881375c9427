"""A config file's text, with its encoding and line endings normalized, and errors that name a line."""

import dataclasses
import json
import re
from pathlib import Path
from typing import NoReturn

from ..._base import FileError, InvalidValue, MissingFile

MOST_BYTES, MOST_NESTING = 2**20, 32
# Special spaces and invisible characters that editors and word processors insert.
_INVISIBLE = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None, "\x1a": None})


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    text: str

    @classmethod
    def of_text(cls, text: str, name: str) -> "Source":
        _check_size(len(text), name)
        return cls(name, re.sub(r"\r\n?", "\n", text).translate(_INVISIBLE))

    @classmethod
    def read(cls, path: Path) -> "Source":
        name = repr(str(path))
        try:
            with path.open("rb") as file:
                content = file.read(MOST_BYTES + 1)
        except FileNotFoundError:
            raise MissingFile(f"There is no file {name}. Check the path.") from None
        except OSError as error:
            raise FileError(f"Cannot read {name}: {error.strerror}.") from error
        _check_size(len(content), name)
        encoding = json.detect_encoding(content)  # UTF-8, 16 or 32, by a byte-order mark or by zero bytes
        try:
            return cls.of_text(content.decode(encoding), name)
        except UnicodeDecodeError as error:
            line, byte = error.object[: error.start].count(b"\n") + 1, error.object[error.start]
            cls(name, "").refuse(line, f"the byte {byte:#x} is not {error.encoding}. Save the file as UTF-8")

    def line_at(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def line_of(self, *keys: object, last: bool = False) -> int:
        """Guess the line of a nested key, for parsers that keep no positions. `last` finds a duplicate of the key."""
        position = 0
        for index, key in enumerate(keys):
            word = re.compile(rf"(?im)^[^#\n]*?(?<![\w.])({re.escape(str(key).strip())})(?!\w)")
            matches = [match for match in word.finditer(self.text) if match.start(1) >= position]
            indents = [match.start(1) - match.start() for match in matches]
            least = min(indents, default=0)  # an override may have a key of the same name, further to the right
            found = [m.start(1) for m, indent in zip(matches, indents, strict=True) if index or last or indent == least]
            position = found[min(len(found) - 1, last and index == len(keys) - 1)] if found else position
        return self.line_at(position)

    def refuse(self, line: int | None, problem: str) -> NoReturn:
        raise InvalidValue(f"In {self.name}{f', line {line}' if line else ''}: {problem.rstrip('.')}.") from None

    def refuse_nesting(self, line: int | None) -> NoReturn:
        self.refuse(line, f"it is nested more than {MOST_NESTING} levels deep, which no config needs")


def _check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise InvalidValue(f"{name} is larger than {MOST_BYTES:,} bytes, the limit for a config. Is it the right file?")
