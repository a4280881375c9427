"""A parser for protobuf's text format. It needs no schema, since most of a pipeline config is irrelevant here."""

import dataclasses
import re
from collections.abc import Iterator

from .source import MOST_NESTING, Source

_TOKEN = re.compile(
    r"""(?P<skip>\s+|\#.*)
      | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
      | (?P<word>[\w.+\-/]+)
      | (?P<mark>[{}<>\[\]:,;])
      | (?P<stray>.)""",
    re.VERBOSE,
)
_CLOSERS = {"{": "}", "<": ">"}


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    value: "str | list[Field]"
    line: int


def parse(source: Source) -> list[Field]:
    """The top-level fields. Names are lower-cased, and a list becomes one repeated field per item."""
    return _Parser(source).message("", depth=0)


class _Parser:
    def __init__(self, source: Source) -> None:
        self._source, self._tokens = source, _tokens(source)
        self._kind, self._text, self._line = next(self._tokens)

    def _take(self) -> str:
        text = self._text
        self._kind, self._text, self._line = next(self._tokens, ("end", "", self._line))
        return text

    def _skip(self, *marks: str) -> bool:
        return self._kind == "mark" and self._text in marks and bool(self._take())

    def _expect(self, holds: bool, what: str) -> None:
        if not holds:
            found = "the end of the text" if self._kind == "end" else repr(self._text[:40])
            self._source.refuse(self._line, f"expected {what}, but found {found}")

    def message(self, closer: str, depth: int) -> list[Field]:
        if depth > MOST_NESTING:
            self._source.refuse_nesting(self._line)
        fields = []
        while not (self._skip(closer) if closer else self._kind == "end"):
            line, is_extension = self._line, self._skip("[")
            self._expect(self._kind == "word", f"a field's name or {closer!r}" if closer else "a field's name")
            name = self._take().lower()
            if is_extension:
                self._expect(self._skip("]"), "']'")
                name = f"[{name}]"
            has_colon = self._skip(":")
            fields += [Field(name, value, line) for value in self._values(name, has_colon, depth)]
            self._skip(",", ";")
        return fields

    def _values(self, name: str, has_colon: bool, depth: int) -> "list[str | list[Field]]":
        if not self._skip("["):
            return [self._value(name, has_colon, depth)]
        values = []
        while not self._skip("]"):
            values.append(self._value(name, has_colon, depth))
            self._skip(",")
        return values

    def _value(self, name: str, has_colon: bool, depth: int) -> "str | list[Field]":
        if self._kind == "mark" and self._text in _CLOSERS:
            return self.message(_CLOSERS[self._take()], depth + 1)
        self._expect(has_colon, f"':' or '{{' after {name!r}")
        self._expect(self._kind in ("word", "string"), f"a value for {name!r}")
        if self._kind == "word":
            return self._take()
        parts = []
        while self._kind == "string":  # neighbouring strings join
            parts.append(re.sub(r"\\(['\"\\])", r"\1", self._take()[1:-1]))
        return "".join(parts)


def _tokens(source: Source) -> Iterator[tuple[str, str, int]]:
    line = 1
    for match in _TOKEN.finditer(source.text):
        if match.lastgroup == "stray":
            source.refuse(line, "a string is not closed" if match[0] in "\"'" else f"{match[0]!r} has no meaning here")
        if match.lastgroup != "skip":
            yield str(match.lastgroup), match[0], line
        line += match[0].count("\n")
    yield "end", "", line
