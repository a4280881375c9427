"""Keras names layers dense, dense_1, ... across a process, so two models built the same way differ in names."""

import re
from collections.abc import Iterable

_Ranked = tuple[tuple[str, int], ...]


def match_names(saved: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """Map saved paths to the model's, if the two sets of names differ only in Keras's numbers."""
    by_rank, theirs = {ranked: name for name, ranked in _ranked(own).items()}, _ranked(saved)
    if set(theirs.values()) != set(by_rank):
        return {}
    renamed: dict[str, str] = {}
    for name, ranked in theirs.items():
        old, new = name.split("."), by_rank[ranked].split(".")
        renamed |= {".".join(old[:depth]): ".".join(new[:depth]) for depth in range(len(old) + 1)}
    return renamed


def _ranked(names: Iterable[str]) -> dict[str, _Ranked]:
    """Split each part of each name into its stem and its number's rank among the siblings with that stem."""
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
