"""Keras names layers dense, dense_1, ... across a process, so two models built the same way differ in names."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from ..ir.checkpoint import Checkpoint
from ..ir.names import join
from ..nn import layer_adapters, state
from ..nn.module import Module

_Ranked = tuple[tuple[str, int], ...]


def under_own_names(model: Any, saved: Checkpoint) -> Checkpoint:
    """The checkpoint with the model's names, if only the framework's numbers tell them apart."""
    is_ours = all(isinstance(module, Module) for module in state.modules(model).values())
    if is_ours or not layer_adapters.backend_layers().NUMBERS_NAMES:
        return saved
    own = {ranked: name for name, ranked in _ranked(state.variables(model)).items()}
    theirs = _ranked(saved.state)
    if set(theirs.values()) != set(own):
        return saved
    renamed: dict[str, str] = {}
    for name, ranked in theirs.items():
        old, new = name.split("."), own[ranked].split(".")
        renamed |= {".".join(old[:depth]): ".".join(new[:depth]) for depth in range(len(old) + 1)}

    def place(path: str) -> str:  # a quantizer may have no state, but its layer has
        layer, _, slot = path.rpartition(".")
        return renamed.get(path) or join(renamed.get(layer, layer), slot)

    return dataclasses.replace(
        saved,
        state={renamed[name]: value for name, value in saved.state.items()},
        specs={place(path): spec for path, spec in saved.specs.items()},
    )


def _ranked(names: Iterable[str]) -> dict[str, _Ranked]:
    """Each part of a name as its stem, and its number's rank among the siblings with that stem."""
    parts = {name: tuple(map(_split, name.split("."))) for name in names}
    numbers: dict[tuple[_Ranked, str], set[int]] = {}
    for path in parts.values():
        for depth, (stem, number) in enumerate(path):
            numbers.setdefault((path[:depth], stem), set()).add(number)
    ranks = {key: {number: rank for rank, number in enumerate(sorted(found))} for key, found in numbers.items()}
    return {
        name: tuple((stem, ranks[path[:depth], stem][number]) for depth, (stem, number) in enumerate(path))
        for name, path in parts.items()
    }


def _split(part: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_([1-9][0-9]*)", part)
    return (match[1], int(match[2])) if match else (part, 0)
