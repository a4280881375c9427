"""`Spec`, which describes a quantizer as data: format, granularity, observer (range rule) and rounding."""

import dataclasses
import re
from typing import Any

from .._base import InvalidType, InvalidValue, nearest
from .formats import FORMATS, Format
from .ranges import RULES
from .scheme import Scheme

ROLES = ("weights", "activations")
_GRANULARITIES = ("tensor", "channel", "group", "token")
_SWITCHES = ("full", "narrow", "stochastic", "pow2")
_WIDEST_LEARNED = 4
_LONGEST_TEXT = 200


@dataclasses.dataclass(frozen=True)
class Spec:
    """How a tensor is quantized. Make one with `Spec.parse`; `str(spec)` parses back to it.

    Attributes:
        format: "int", "uint", "binary", "ternary", "dorefa", "float", or a float format such as "fp8e4m3".
        bits: The bit width.
        granularity: The values that share one scale: "tensor", "channel", "group" or "token".
        group_size: The number of inputs in a group, or None.
        range: The observer (range rule), such as "ema", or None for the default for weights or activations.
        range_args: The observer's arguments, such as the bounds of "fixed".
        full: Whether `int` also uses its lowest code, such as -128 for int8.
        narrow: Whether `uint` leaves out code 0.
        stochastic: Whether training uses stochastic rounding.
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
        parts = [f"{self.format}{self.bits}" if self.format in _sized() else self.format]
        if self.granularity != "tensor":
            parts.append(self.granularity + ("" if self.group_size is None else str(self.group_size)))
        if self.range is not None:
            numbers = ",".join(str(number).removesuffix(".0") for number in self.range_args)
            parts.append(f"{self.range}({numbers})" if numbers else self.range)
        return "/".join(parts + [switch for switch in _SWITCHES if getattr(self, switch)])

    def __repr__(self) -> str:
        return f"Spec.parse('{self}')"


def _sized() -> list[str]:
    return [name for name, format in FORMATS.items() if format.is_sized]


def _parse_format(head: str, text: str) -> dict[str, Any]:
    if (match := re.fullmatch(r"([a-z]+)([0-9]+)", head)) and match[1] in _sized():
        return {"format": match[1], "bits": int(match[2])}
    if head in FORMATS and head not in _sized():
        return {"format": head, "bits": FORMATS[head].bits[0]}
    bits = (re.findall(r"[0-9]+", head) or ["8"])[0]
    choices = [name + bits if name in _sized() else name for name in FORMATS]
    choices = [name for name in choices if len(head) > 2 and name.startswith(head)][:1] or choices
    raise InvalidValue(
        f"The spec {text!r} starts with {head!r}, which is no format (the closest is {nearest(head, choices)}). "
        f"Start with one of {', '.join(name + 'N' * (name in _sized()) for name in FORMATS)}."
    )


def _parse_option(option: str, text: str) -> dict[str, Any]:
    if option in _SWITCHES:
        return {option: True}
    if option in _GRANULARITIES:
        return {"granularity": option}
    if match := re.fullmatch(r"group([0-9]+)", option):
        return {"granularity": "group", "group_size": int(match[1])}
    if (match := re.fullmatch(r"([a-z]+)\s*(?:\((.*)\))?", option)) and match[1] in RULES:
        try:
            numbers = tuple(float(number) for number in match[2].split(",")) if match[2] else ()
        except ValueError:
            raise InvalidValue(
                f"The spec {text!r} has {match[2]!r} where numbers belong. Write {RULES[match[1]].usage}."
            ) from None
        return {"range": match[1], "range_args": numbers}
    size = (re.findall(r"[0-9]+", option) or ["32"])[0]
    choices = ["tensor", "channel", f"group{size}", "token", *RULES, *_SWITCHES]
    raise InvalidValue(
        f"The spec {text!r} has {option!r}, which is no option "
        f"(the closest is {nearest(option.partition('(')[0], choices)}). The options are {', '.join(choices)}."
    )


def _format_problem(spec: Spec) -> str | None:
    if spec.format not in FORMATS:
        return f"the format must be one of {', '.join(FORMATS)}."
    least, most = FORMATS[spec.format].bits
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
    if spec.range not in RULES:
        return f"the range rule must be one of {', '.join(RULES)}."
    rule = RULES[spec.range]
    if len(spec.range_args) not in rule.arg_counts:
        return f"write {rule.usage}."
    return rule.limits if spec.range_args and not rule.accepts(*spec.range_args) else None


def _combination_problem(spec: Spec) -> str | None:
    format = FORMATS[spec.format]
    if not format.takes_options and "/" in str(spec):
        return f"{spec.format} has no scale to choose, so it takes no options."
    if format.block_size and str(spec).removesuffix("/stochastic") != spec.format:
        return (
            f"{spec.format} measures a scale for each block of {format.block_size} values, so its only option is "
            "stochastic. To choose scales, use fp8e4m3, fp4e2m1 or intN."
        )
    if spec.full and format.switch != "full":
        return "full adds the lowest code to intN, and other formats have no such code. Remove it."
    if spec.narrow and format.switch != "narrow":
        return "narrow drops code 0 from uintN, and other formats are symmetric already. Remove it."
    if spec.granularity == "token" and spec.range != "dynamic":
        return "each token's range is measured when it comes, so token needs /dynamic."
    if not format.is_affine and spec.range and RULES[spec.range].measure is not None:
        return f"{spec.format} takes its scale from a mean, not from {spec.range}. Remove it, or use int2."
    if format.is_binary and spec.range == "fixed" and spec.range_args[0] != -spec.range_args[1]:
        return "binary has the two values -a and +a, so its bounds must be opposite, as in fixed(-1,1)."
    options = [spec.range, *(switch for switch in _SWITCHES if getattr(spec, switch))]
    return next((reason for word, reason in format.refuses.items() if word in options), None)


def scheme_of(spec: Spec, role: str) -> Scheme:
    if role not in ROLES:
        raise InvalidValue(
            f"role must be 'activations' or 'weights', but got {role!r}. Use {nearest(str(role), ROLES)}."
        )
    for_weights = role == "weights"
    if problem := _role_problem(spec, role):
        raise InvalidValue(f"The spec '{spec}' cannot be used for {role}: {problem}")
    name = "binary" if for_weights and str(spec) == "dorefa1" else spec.format  # as in the DoReFa paper
    format = FORMATS[name]
    rule_name, args = (spec.range, spec.range_args) if spec.range else _default_rule(format, spec.bits, role)
    rule = RULES[rule_name]
    has_kernel = spec.granularity == "tensor" or (for_weights and spec.granularity == "channel")
    blocks = "group" if for_weights else "block"
    return Scheme(
        name,
        spec.bits,
        *format.codes(spec.bits, spec.full or spec.narrow, for_weights),
        granularity=blocks if format.block_size else spec.granularity,
        group_size=spec.group_size or format.block_size,
        rule=rule_name,
        rule_args=args or rule.default_args,
        stochastic=spec.stochastic,
        pow2=spec.pow2,
        for_weights=for_weights,
        range_update="per_call" if for_weights and rule.update in ("running", "once") else rule.update,
        is_affine=format.is_affine,
        is_binary=format.is_binary,
        has_zero_point=format.has_zero_point,
        is_fusable=has_kernel and format.is_integer and rule.is_fusable and not spec.stochastic,
        element=format.element,
        block_scale=format.block_scale,
    )


def _role_problem(spec: Spec, role: str) -> str | None:
    if role == "weights" and spec.granularity == "token":
        return "weights have no tokens. Use channel or groupN."
    if role == "activations" and spec.granularity == "group":
        return "groups are runs of a layer's weights. Use tensor, channel or token/dynamic."
    return FORMATS[spec.format].refuses.get(role)


def _default_rule(format: Format, bits: int, role: str) -> tuple[str, tuple[float, ...]]:
    if role in format.default_range:
        return "fixed", format.default_range[role]
    if format.block_size:
        return "dynamic", ()
    if format.is_integer and bits <= _WIDEST_LEARNED:
        return "learned", ()
    return "last" if role == "weights" else "ema", ()
