"""A config's settings in files: TOML, JSON and YAML, and for reading, protobuf text too."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from ..._base import InvalidValue, atomic, quote_names
from . import graph_rewriter, structured
from .source import Source

_READERS: dict[str, Callable[[Source], dict[str, Any]]] = {
    ".toml": structured.from_toml,
    ".json": structured.from_json,
    **dict.fromkeys((".yaml", ".yml"), structured.from_yaml),
    **dict.fromkeys((".pbtxt", ".config", ".textproto", ".txtpb", ".prototxt"), graph_rewriter.settings),
}
_WRITERS: dict[str, Callable[[dict[str, Any]], str]] = {
    ".toml": tomli_w.dumps,
    ".json": lambda settings: json.dumps(settings, indent=2) + "\n",
    **dict.fromkeys((".yaml", ".yml"), lambda settings: yaml.safe_dump(settings, sort_keys=False)),
}


def read_settings(path: Path) -> dict[str, Any]:
    """The keyword arguments for `Config`. They are validated here, so that errors can give a line number."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InvalidValue(f"Cannot tell the format of {str(path)!r}. End its name in one of {', '.join(_READERS)}.")
    return reader(Source.read(path))


def write_settings(settings: dict[str, Any], path: Path) -> None:
    name, suffix = repr(str(path)), path.suffix.lower()
    if suffix not in _WRITERS:
        raise InvalidValue(f"Cannot tell the format for {name}. End its name in one of {', '.join(_WRITERS)}.")
    text = _WRITERS[suffix](settings)
    # Reading removes what editors add, such as spaces around a pattern.
    read = _READERS[suffix](Source.of_text(text, name)).get("overrides", {})
    if changed := [pattern for pattern in settings.get("overrides", {}) if pattern not in read]:
        raise InvalidValue(
            f"A config file cannot hold the spaces or invisible characters in {quote_names(changed)}. Write ? for each."
        )
    atomic.write(path, text.encode())
