"""A quantizer as data: format x granularity x range rule x rounding."""

import dataclasses
import re
from typing import Any

from .._base.errors import InvalidType, InvalidValue, nearest

_BITS = {"int": (2, 16), "uint": (2, 16), "dorefa": (1, 16), "binary": (1, 1), "ternary": (2, 2), "float": (32, 32)}
_SIZED = ("int", "uint", "dorefa")
_GRANULARITIES = ("tensor", "channel", "group", "token")
_SWITCHES = ("full", "narrow", "stochastic", "pow2")
# For each range rule: how many numbers it may take, and how it is written.
_RULES = {
    "last": ((0,), "last"),
    "ema": ((0, 1), "ema or ema(0.99)"),
    "minmax": ((0,), "minmax"),
    "percentile": ((0, 1), "percentile or percentile(99.9)"),
    "mse": ((0,), "mse"),
    "learned": ((0,), "learned"),
    "fixed": ((2,), "fixed(-6,6)"),
    "dynamic": ((0,), "dynamic"),
}
_LARGEST_BOUND = 1e38
_LONGEST_TEXT = 200


@dataclasses.dataclass(frozen=True)
class Spec:
    """How a tensor is quantized. Make one with `Spec.parse`; `str(spec)` parses back to it.

    Attributes:
        format: "int", "uint", "binary", "ternary", "dorefa" or "float".
        bits: The width of a code.
        granularity: What has a scale of its own: "tensor", "channel", "group" or "token".
        group_size: The number of inputs in a group, or None.
        range: The rule that finds the range, or None for the default of the quantizer's role.
        range_args: The rule's numbers, such as the bounds of "fixed".
        full: Whether `int` has its lowest code too.
        narrow: Whether `uint` goes without code 0.
        stochastic: Whether training rounds at random.
        pow2: Whether scales are powers of two.
    """

    format: str
    bits: int
    granularity: str = "tensor"
    group_size: int | None = None
    range: str | None = None
    range_args: tuple[float, ...] = ()
    full: bool = False
    narrow: bool = False
    stochastic: bool = False
    pow2: bool = False

    def __post_init__(self) -> None:
        if problem := _format_problem(self) or _range_problem(self) or _combination_problem(self):
            raise InvalidValue(f"The spec '{self}' is not valid: {problem}")

    @classmethod
    def parse(cls, text: "str | Spec") -> "Spec":
        """Read `FORMAT[/OPTION]...`, in any option order and letter case."""
        if isinstance(text, Spec):
            return text
        if not isinstance(text, str):
            raise InvalidType(f"A spec is a string such as 'int8/channel', but got {text!r:.80}.")
        if len(text) > _LONGEST_TEXT:
            raise InvalidValue(f"The spec {text[:40]!r}... is over {_LONGEST_TEXT} characters long.")
        head, *options = (part.strip() for part in text.lower().split("/"))
        fields = _parse_format(head, text)
        setters: dict[str, str] = {}
        for option in options:
            changes = _parse_option(option, text)
            if (kind := next(iter(changes))) in setters:
                raise InvalidValue(f"The spec {text!r} has both {setters[kind]!r} and {option!r}. Keep one.")
            setters[kind] = option
            fields |= changes
        return cls(**fields)

    def __str__(self) -> str:
        parts = [f"{self.format}{self.bits}" if self.format in _SIZED else self.format]
        if self.granularity != "tensor":
            parts.append(self.granularity + ("" if self.group_size is None else str(self.group_size)))
        if self.range is not None:
            numbers = ",".join(str(number).removesuffix(".0") for number in self.range_args)
            parts.append(f"{self.range}({numbers})" if numbers else self.range)
        return "/".join(parts + [switch for switch in _SWITCHES if getattr(self, switch)])

    def __repr__(self) -> str:
        return f"Spec.parse('{self}')"


def _parse_format(head: str, text: str) -> dict[str, Any]:
    if match := re.fullmatch(r"(int|uint|dorefa)([0-9]+)", head):
        return {"format": match[1], "bits": int(match[2])}
    if head in _BITS and head not in _SIZED:
        return {"format": head, "bits": _BITS[head][0]}
    bits = (re.findall(r"[0-9]+", head) or ["8"])[0]
    choices = [name + bits if name in _SIZED else name for name in _BITS]
    raise InvalidValue(
        f"The spec {text!r} starts with {head!r}, which is no format (the closest is {nearest(head, choices)}). "
        "Start with intN, uintN, binary, ternary, dorefaN or float."
    )


def _parse_option(option: str, text: str) -> dict[str, Any]:
    if option in _SWITCHES:
        return {option: True}
    if option in _GRANULARITIES:
        return {"granularity": option}
    if match := re.fullmatch(r"group([0-9]+)", option):
        return {"granularity": "group", "group_size": int(match[1])}
    if (match := re.fullmatch(r"([a-z]+)\s*(?:\((.*)\))?", option)) and match[1] in _RULES:
        try:
            numbers = tuple(float(number) for number in match[2].split(",")) if match[2] else ()
        except ValueError:
            raise InvalidValue(
                f"The spec {text!r} has {match[2]!r} where numbers belong. Write {_RULES[match[1]][1]}."
            ) from None
        return {"range": match[1], "range_args": numbers}
    size = (re.findall(r"[0-9]+", option) or ["32"])[0]
    choices = ["tensor", "channel", f"group{size}", "token", *_RULES, *_SWITCHES]
    raise InvalidValue(
        f"The spec {text!r} has {option!r}, which is no option "
        f"(the closest is {nearest(option.partition('(')[0], choices)}). The options are {', '.join(choices)}."
    )


def _format_problem(spec: Spec) -> str | None:
    if spec.format not in _BITS:
        return f"the format must be one of {', '.join(_BITS)}."
    least, most = _BITS[spec.format]
    if not least <= spec.bits <= most:
        return f"{spec.format} takes {least} to {most} bits." + " For one bit, use binary." * (spec.bits == 1)
    if spec.granularity not in _GRANULARITIES:
        return f"the granularity must be one of {', '.join(_GRANULARITIES)}."
    if (spec.granularity == "group") != (spec.group_size is not None and spec.group_size > 0):
        return "a group needs a size of 1 or more, as in group32."
    return None


def _range_problem(spec: Spec) -> str | None:
    if spec.range is None:
        return "numbers need a range rule." if spec.range_args else None
    if spec.range not in _RULES:
        return f"the range rule must be one of {', '.join(_RULES)}."
    counts, example = _RULES[spec.range]
    numbers = spec.range_args
    if len(numbers) not in counts:
        return f"write {example}."
    if spec.range == "ema" and numbers and not 0 <= numbers[0] < 1:
        return "the decay must be at least 0 and below 1."
    if spec.range == "percentile" and numbers and not 50 < numbers[0] <= 100:
        return "the percentile must be above 50 and at most 100."
    if spec.range == "fixed" and not -_LARGEST_BOUND <= numbers[0] < numbers[1] <= _LARGEST_BOUND:
        return "the bounds must be finite, with the lower one first."
    return None


def _combination_problem(spec: Spec) -> str | None:
    if spec.format in ("float", "dorefa") and "/" in str(spec):
        return f"{spec.format} has no scale to choose, so it takes no options."
    if spec.full and spec.format != "int":
        return "full adds the lowest code to intN, and other formats have no such code. Remove it."
    if spec.narrow and spec.format != "uint":
        return "narrow drops code 0 from uintN, and other formats are symmetric already. Remove it."
    if spec.granularity == "token" and spec.range != "dynamic":
        return "each token's range is measured when it comes, so token needs /dynamic."
    if spec.format in ("binary", "ternary") and spec.range in ("percentile", "mse", "learned"):
        return f"{spec.format} takes its scale from a mean, not from {spec.range}. Remove it, or use int2."
    if spec.format == "ternary" and (spec.range == "fixed" or spec.stochastic):
        return "ternary finds its own threshold. For a fixed one or random rounding, use int2/fixed(-1,1)."
    if spec.format == "binary" and spec.range == "fixed" and spec.range_args[0] != -spec.range_args[1]:
        return "binary has the two values -a and +a, so its bounds must be opposite, as in fixed(-1,1)."
    return None
