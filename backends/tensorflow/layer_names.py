"""Keras names layers dense, dense_1, ... across a process, so two models built the same way differ in names.

The numbers tell when a layer was made, or what a file called it. So layers are paired by their place in the model.
"""

import re
import warnings
from collections.abc import Container, Iterable, Mapping
from typing import Any

from keras.src.utils.naming import to_snake_case

from multiquant._base import quote_names

_Tree = dict[str, "_Tree"]


def match_names(
    saved: Iterable[str], own: Iterable[str], modules: Mapping[str, Any], ordered: Container[str] | None = None
) -> dict[str, str]:
    """Map saved paths to the model's, if the two sets of names differ only in Keras's numbers."""
    renamed, guessed, pending = {}, [], [("", "", _tree(saved), _tree(own))]
    for old, new, old_tree, new_tree in pending:
        renamed[old], old_groups, new_groups = new, _by_stem(old_tree), _by_stem(new_tree)
        if old_groups.keys() != new_groups.keys():
            return {}
        for stem, olds in old_groups.items():
            news = new_groups[stem]
            if len(olds) != len(news):
                return {}
            if set(olds) == set(news) and not all(_is_automatic(modules, new, name) for name in news):
                news = olds
            elif ordered is not None and not all(_join(old, name) in ordered for name in olds):
                olds, news = sorted(olds, key=_split), sorted(news, key=_split)
                if len({_split(a)[1] - _split(b)[1] for a, b in zip(olds, news, strict=True)}) > 1:
                    guessed += [_join(new, name) for name in news]
            pending += [
                (_join(old, a), _join(new, b), old_tree[a], new_tree[b]) for a, b in zip(olds, news, strict=True)
            ]
    if guessed:
        warnings.warn(
            f"This file does not record the order of its layers, so {quote_names(guessed)} were paired by Keras's "
            "numbers, which are spaced differently here. They may be swapped. Evaluate the model, and save it again "
            "if it is right. If not, give the layers the names that they have in the file.",
            stacklevel=2,
        )
    return renamed


def _is_automatic(modules: Mapping[str, Any], parent: str, name: str) -> bool:
    """False for an attribute's name, and for one that the author chose. Those mean the same in both models."""
    layer = modules.get(_join(parent, name))
    is_attribute = getattr(modules.get(parent), "__dict__", {}).get(name) is layer
    return not is_attribute and _split(name)[0] == to_snake_case(type(layer).__name__)


def _tree(names: Iterable[str]) -> _Tree:
    root: _Tree = {}
    for name in names:
        branch = root
        for part in name.split("."):
            branch = branch.setdefault(part, {})
    return root


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_split(name)[0], []).append(name)
    return groups


def _split(part: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_([1-9][0-9]*)", part)
    return (match[1], int(match[2])) if match else (part, 0)


def _join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
