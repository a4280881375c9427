"""Reading a config's settings from TOML, JSON, YAML or protobuf text."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._base import InvalidValue
from . import graph_rewriter, structured
from .source import Source

_READERS: dict[str, Callable[[Source], dict[str, Any]]] = {
    ".toml": structured.from_toml,
    ".json": structured.from_json,
    **dict.fromkeys((".yaml", ".yml"), structured.from_yaml),
    **dict.fromkeys((".pbtxt", ".config", ".textproto", ".txtpb", ".prototxt"), graph_rewriter.settings),
}


def read_settings(path: Path) -> dict[str, Any]:
    """The keyword arguments for `Config`. They are validated here, so that errors can give a line number."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InvalidValue(f"Cannot tell the format of {str(path)!r}. End its name in one of {', '.join(_READERS)}.")
    return reader(Source.read(path))
