"""The C files in `kernels/`. A first line such as `/* needs: window */` names the files that must come before one."""

import functools
import re
from collections.abc import Iterable
from importlib import resources

_NEEDS = re.compile(r"\A/\* needs: (.*) \*/\n")
_STRUCT = re.compile(r"typedef struct \{(.*?)\} (\w+);", re.DOTALL)


@functools.cache
def _file(name: str) -> str:
    return resources.files(__package__).joinpath("kernels", f"{name}.c").read_text("ascii")


def _with_needs(names: Iterable[str]) -> list[str]:
    found = []
    for name in names:
        needs = _NEEDS.match(_file(name))
        found += [*_with_needs(needs[1].split() if needs else ()), name]
    return list(dict.fromkeys(found))


def text_of(kernels: Iterable[str]) -> str:
    return "\n".join(_NEEDS.sub("", _file(name)) for name in _with_needs(["common", *sorted(kernels)]))


@functools.cache
def argument_of(kernel: str) -> str:
    """The name of the struct that a kernel takes."""
    (name,) = re.findall(rf"KERNEL void {kernel}\(int8_t \*arena, const (\w+) \*", _file(kernel))
    return name


@functools.cache
def structs_of(kernel: str) -> dict[str, dict[str, str]]:
    """For each struct that the kernel knows, its fields in their order, with their types."""
    found: dict[str, dict[str, str]] = {}
    for body, name in _STRUCT.findall(text_of([kernel])):
        declarations = re.findall(r"(?:const )?(\w+) ([^;]+);", body)
        found[name] = {field.strip(" *"): kind for kind, fields in declarations for field in fields.split(",")}
    return found
