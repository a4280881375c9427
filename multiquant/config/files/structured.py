"""TOML, JSON and YAML, which hold `Config`'s own fields."""

import json
import re
import tomllib
from collections.abc import Sequence
from typing import Any

import yaml

from ..._base import Error, nearest
from ...targets.catalog import target_named
from ..settings import KEYS, checked
from .source import MOST_NESTING, Source

_FIELDS = (*KEYS, "freeze_bn_delay", "target", "overrides")
_STRING_COMMENT_OR_BRACKET = re.compile(r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#.*|[\[\]{}]""")


class _Pairs(list[tuple[Any, Any]]):
    """A table as it was written, with any repeated keys."""


def from_toml(source: Source) -> dict[str, Any]:
    _check_brackets(source)
    if match := re.search(rf"(?m)^[^#=\n]*?(?:\.[^.#=\n]*){{{MOST_NESTING}}}", source.text):
        source.refuse_nesting(source.line_at(match.start()))
    try:
        table = tomllib.loads(source.text)
    except ValueError as error:
        problem = str(error).replace("Cannot overwrite a value", "A key is there twice")
        problem = problem.replace("at end of document", f"at line {source.line_at(len(source.text.rstrip()))}")
        source.refuse(None, f"this is not valid TOML. {problem}")
    return _settings(source, table)


def from_json(source: Source) -> dict[str, Any]:
    _check_brackets(source)
    try:
        table = json.loads(source.text, object_pairs_hook=_Pairs, parse_int=float)
    except json.JSONDecodeError as error:
        comment = source.text[error.pos :].startswith(("#", "/"))
        source.refuse(
            error.lineno,
            "JSON has no comments. Use TOML or YAML" if comment else f"this is not valid JSON. {error.msg}",
        )
    return _settings(source, table)


def from_yaml(source: Source) -> dict[str, Any]:
    try:
        depth = 0
        for event in yaml.parse(source.text, yaml.SafeLoader):  # unlike yaml.compose, this does not recurse
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_NESTING:
                source.refuse_nesting(event.start_mark.line + 1 if event.start_mark else None)
        table = _yaml_value(yaml.compose(source.text, yaml.SafeLoader), depth=0)
    except Error:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark, position = getattr(error, "problem_mark", None), getattr(error, "position", None)
        line = mark.line + 1 if mark else None if position is None else source.line_at(position)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        source.refuse(line, f"this is not valid YAML: {problem}. Patterns and specs are safest in quotes")
    return _settings(source, table)


def _yaml_value(node: Any, depth: int) -> Any:
    """Scalars stay text, so that a layer called `0` or `no` keeps its name, and no tag builds an object."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    # Limiting the depth and the number of keys stops YAML aliases from multiplying the work.
    if isinstance(node, yaml.MappingNode) and depth < 3:
        entries = node.value if depth == 1 else node.value[: len(_FIELDS) + 1]
        return _Pairs((_yaml_value(key, 3), _yaml_value(value, depth + 1)) for key, value in entries)
    return None if node is None else ["..."]


def _check_brackets(source: Source) -> None:
    depth = 0
    for match in _STRING_COMMENT_OR_BRACKET.finditer(source.text):
        depth += (match[0] in "[{") - (match[0] in "]}")
        if depth > MOST_NESTING:
            source.refuse_nesting(source.line_at(match.start()))


def _table(source: Source, table: Any, known: Sequence[str] | None, *place: str) -> dict[str, Any]:
    """Validate a table, and strip its keys. Keys are lower-cased, unless `known` is None: those keys are patterns."""
    if not isinstance(table, (dict, _Pairs)):
        what = repr(place[-1]) if place else "the file"
        source.refuse(
            source.line_of(*place),
            f"{what} must {'be float, or ' * (len(place) == 2)}hold keys and values, but is {table!r:.60}",
        )
    found: dict[str, Any] = {}
    for written, value in table.items() if isinstance(table, dict) else table:
        key = str(written).strip() if known is None else str(written).strip().lower()
        if not isinstance(written, str):
            source.refuse(source.line_of(*place), "a key is empty, null or not text. Put it in quotes")
        if known is not None and key not in known:
            hint = " A pattern with dots, or a spec with a comma, needs quotes." if place else ""
            problem = (
                f"there is no key {written!r} (the closest is {nearest(key, known)}). Use {', '.join(known)}.{hint}"
            )
            source.refuse(source.line_of(*place, written), problem)
        if key in found:
            source.refuse(source.line_of(*place, written, last=True), f"the key {written!r} is there twice. Keep one")
        found[key] = value
    return found


def _value(source: Source, key: str, value: Any, *place: str) -> Any:
    if key.endswith("delay"):
        if isinstance(value, str) and re.fullmatch(r"[0-9][0-9_]{0,20}([eE][0-9]{1,2}|\.0*)?", value.strip()):
            value = float(value.replace("_", ""))
        value = int(value) if isinstance(value, float) and value.is_integer() else value
    try:
        if key in ("freeze_bn_delay", "target") and value is None:
            return None
        if key == "target" and (target := target_named(value)):
            return target.name
        result = checked(key, value, f"the override {place[-1]!r}" if place else "the config")
    except Error as error:
        source.refuse(source.line_of(*place, key), str(error))
    return result if isinstance(result, int) else str(result)


def _settings(source: Source, table: Any) -> dict[str, Any]:
    if table in (None, {}, []):
        source.refuse(None, "there are no settings. Give at least one, such as weights")
    fields = _table(source, table, _FIELDS)
    overrides = fields.pop("overrides", None)
    settings = {key: _value(source, key, value) for key, value in fields.items()}
    if overrides is not None:
        patterns = _table(source, overrides, None, "overrides")
        settings["overrides"] = {pattern: _override(source, pattern, value) for pattern, value in patterns.items()}
    return settings


def _override(source: Source, pattern: str, value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "float":
        return "float"
    table = _table(source, value, KEYS, "overrides", pattern)
    return {key: _value(source, key, item, "overrides", pattern) for key, item in table.items()}
