"""Programs written against a release keep working, so all that tests/frozen/public_api.txt lists has to stay.

Names may be added, and so may parameters that have a default and move no released one.
`python tests/backend/test_public_api.py` prints the present list, which replaces that file at a release.
"""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.only("numpy")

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
    "searching.result": ["Search"],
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


class Parameter(NamedTuple):
    kind: str
    position: int | None  # None if it can only be given by name
    default: str | None


def parsed(signature):
    """The parameters in a text such as `(x, *, bits=8)`, by name."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [(item, "positional only") for item in arguments.posonlyargs]
    positional += [(item, "positional or keyword") for item in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    found = {}
    for position, ((item, kind), default) in enumerate(zip(positional, defaults, strict=True)):
        found[item.arg] = Parameter(kind, position, default and ast.unparse(default))
    for item, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        found[item.arg] = Parameter("keyword only", None, default and ast.unparse(default))
    if arguments.vararg:
        found["*"] = Parameter("variadic", len(positional), "()")
    if arguments.kwarg:
        found["**"] = Parameter("variadic", None, "{}")
    return found


def entries(lines):
    """The parameters for each name, or None where it takes none. A command's options count as names."""
    found = {}
    for line in lines:
        if line.startswith("multiquant "):
            _, command, *words = line.split()
            positional = found.setdefault(f"multiquant {command}", {})
            if words[0].startswith("-"):
                found |= {f"multiquant {command} {option}": None for option in words}
            else:
                positional[words[0]] = Parameter("positional only", len(positional), None)
        else:
            name, bracket, rest = line.partition("(")
            found[name] = parsed(bracket + rest) if bracket else None
    return found


def breaks(released_lines, present_lines):
    """What a program written against the released list would stumble over."""
    present = entries(present_lines)
    for name, before in entries(released_lines).items():
        if name not in present:
            yield f"{name} is gone"
        elif (before is None) != (present[name] is None):
            yield f"{name} has become {'a function' if before is None else 'a value'}"
        elif before is not None:
            for key, parameter in before.items():
                if present[name].get(key) != parameter:
                    yield f"{name}: {key} was {parameter}, and is {present[name].get(key, 'gone')}"
            for key, parameter in present[name].items():
                if key not in before and parameter.default is None:
                    yield f"{name}: {key} is new and has no default"


def test_no_released_name_or_parameter_is_lost_or_changed():
    released = (Path(__file__).parents[1] / "frozen/public_api.txt").read_text().splitlines()
    assert len(released) > 400
    assert list(breaks(released, describe())) == []


@pytest.mark.parametrize(
    ("released", "present"),
    [
        ("f(a); g", "h(b); g; f(a)"),
        ("f(a, *, b=1)", "f(a, c=None, *, d=2, b=1, **more)"),
        ("f(*, a=1, b=2)", "f(*, b=2, a=1)"),
        ("f(*layers)", "f(*modules, name='')"),
        ("multiquant run --output", "multiquant run -o --output; multiquant run --fast; multiquant new FILE"),
    ],
)
def test_additions_break_nothing(released, present):
    assert list(breaks(released.split("; "), present.split("; "))) == []


@pytest.mark.parametrize(
    ("released", "present", "phrase"),
    [
        ("f(a); g", "f(a)", "g is gone"),
        ("f()", "f", "become a value"),
        ("f", "f()", "become a function"),
        ("f(a, b=1)", "f(a, **more)", "b was"),
        ("f(a)", "f(x)", "a was"),
        ("f(a, b=1)", "f(a, c=0, b=1)", "position=2"),
        ("f(a, *rest)", "f(a, b=1, *rest)", "* was"),
        ("f(a, b=1)", "f(a, *, b=1)", "keyword only"),
        ("f(a)", "f(a, /)", "positional only"),
        ("f(a=1)", "f(a=True)", "default='True'"),
        ("f(a=None)", "f(a)", "default=None"),
        ("f(a, **more)", "f(a)", "** was"),
        ("f(a)", "f(a, *, b)", "b is new"),
        ("multiquant run -o --output", "multiquant run --output", "-o is gone"),
        ("multiquant run FILE; multiquant run OUT", "multiquant run OUT; multiquant run FILE", "FILE was"),
        ("multiquant run FILE", "multiquant run FILE; multiquant run OUT", "OUT is new"),
    ],
)
def test_a_loss_or_a_change_is_reported(released, present, phrase):
    assert phrase in "\n".join(breaks(released.split("; "), present.split("; ")))


if __name__ == "__main__":
    print(*describe(), sep="\n")
