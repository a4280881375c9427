"""Programs written against a release keep working, so tests/frozen/public_api.txt may only gain lines.

A parameter may be added at the end, with a default. `python tests/backend/test_public_api.py` prints the present list.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

MODULES = (
    "",
    ".nn",
    ".ops",
    ".quant",
    ".optim",
    ".datasets",
    ".workers",
    ".fixedpoint",
    ".compat.tensorlayer",
    ".compat.contrib_quantize",
)
# What calls return.
RESULTS = {
    "integer.model": ["IntegerModel"],
    "integer.program": ["Step", "Value"],
    "targets.agreement": ["Export"],
    "targets.file_formats": ["Port"],
    "reports.comparison": ["Comparison"],
}


def parameters(function):
    def shown(item):
        plain = item.default is item.empty or isinstance(item.default, (int, float, str, tuple, type(None)))
        return item.replace(annotation=item.empty, default=item.default if plain else ...)

    signature = inspect.signature(function)
    return signature.replace(parameters=map(shown, signature.parameters.values()), return_annotation=signature.empty)


def members(name, kind):
    own = [
        base for base in kind.__mro__ if base.__module__.startswith("multiquant.") and "backends" not in base.__module__
    ]
    for key in sorted({key for base in own for key in vars(base) if not key.startswith("_")}):
        member = getattr(kind, key)
        yield f"{name}.{key}{parameters(member) if inspect.isroutine(member) else ''}"


def describe():
    from multiquant.cli import make_parser

    for suffix in MODULES:
        module = importlib.import_module(f"multiquant{suffix}")
        for key in module.__all__:
            name, value = f"mq{suffix}.{key}", getattr(module, key)
            is_error = isinstance(value, type) and issubclass(value, Exception)
            yield f"{name}{parameters(value) if callable(value) and not is_error else ''}"
            yield from members(name, value) if isinstance(value, type) else ()
    for module, names in RESULTS.items():
        for name in names:
            kind = getattr(importlib.import_module(f"multiquant.{module}"), name)
            fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
            yield from sorted({*members(name, kind), *(f"{name}.{field.name}" for field in fields)})
    for name, command in make_parser()._subparsers._group_actions[0].choices.items():
        for action in command._actions[1:]:
            yield f"multiquant {name} {' '.join(action.option_strings) or action.metavar}"


@pytest.mark.only("numpy")
def test_public_names_and_signatures_are_as_released():
    released = (Path(__file__).parents[1] / "frozen/public_api.txt").read_text().splitlines()
    assert list(describe()) == released


if __name__ == "__main__":
    print(*describe(), sep="\n")
