"""A spec in its role, with every default filled in."""

import dataclasses
import math

from .._base.errors import InvalidValue, nearest
from .spec import Spec

ROLES = ("activations", "weights")
_DEFAULT_ARGS = {"ema": (0.999,), "percentile": (99.99,)}
_WIDEST_LEARNED = 4


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Plain fields only, since compilers read them."""

    format: str
    bits: int
    qmin: int
    qmax: int
    granularity: str
    group_size: int
    rule: str
    rule_args: tuple[float, ...]
    stochastic: bool
    pow2: bool
    for_weights: bool
    # How the range is kept. "fixed": not at all; "per_call": measured at each call; "running":
    # updated in training; "once": measured once; "learned": measured once, and then trained.
    range_update: str

    @property
    def is_affine(self) -> bool:
        return self.format in ("int", "uint")

    @property
    def is_symmetric(self) -> bool:
        """Whether negating the codes negates the values, and gives codes again."""
        return self.qmin == -self.qmax

    @property
    def is_static_per_tensor(self) -> bool:
        """Whether one scale, known before the data comes, serves the whole tensor."""
        return self.granularity == "tensor" and self.range_update != "per_call"

    @property
    def is_fusable(self) -> bool:
        """Whether the backends' fused training passes know it."""
        if not self.is_affine or self.stochastic or self.rule in ("percentile", "mse", "fixed", "dynamic"):
            return False
        return self.granularity == "tensor" or (self.for_weights and self.granularity == "channel")

    @property
    def needs_data(self) -> bool:
        return not self.for_weights and self.range_update not in ("fixed", "per_call")


def scheme_of(spec: Spec, role: str) -> Scheme:
    if role not in ROLES:
        raise InvalidValue(
            f"role must be 'activations' or 'weights', but got {role!r}. Use {nearest(str(role), ROLES)}."
        )
    for_weights = role == "weights"
    if problem := _role_problem(spec, for_weights):
        raise InvalidValue(f"The spec '{spec}' cannot be used for {role}: {problem}")
    format = "binary" if for_weights and (spec.format, spec.bits) == ("dorefa", 1) else spec.format
    rule, args = (spec.range, spec.range_args) if spec.range else _default_rule(format, spec.bits, for_weights)
    qmin, qmax = _codes(spec, for_weights)
    return Scheme(
        format=format,
        bits=spec.bits,
        qmin=qmin,
        qmax=qmax,
        granularity=spec.granularity,
        group_size=spec.group_size or 0,
        rule=rule,
        rule_args=args or _DEFAULT_ARGS.get(rule, ()),
        stochastic=spec.stochastic,
        pow2=spec.pow2,
        for_weights=for_weights,
        range_update=_range_update(rule, for_weights),
    )


def _role_problem(spec: Spec, for_weights: bool) -> str | None:
    if for_weights and spec.granularity == "token":
        return "weights have no tokens. Use channel or groupN."
    if not for_weights and spec.granularity == "group":
        return "groups are runs of a layer's weights. Use tensor, channel or token/dynamic."
    if not for_weights and spec.format == "ternary":
        return "its threshold is a statistic of a layer's weights. Use int2/fixed(-1,1)."
    return None


def _default_rule(format: str, bits: int, for_weights: bool) -> tuple[str, tuple[float, ...]]:
    if format == "dorefa":
        return "fixed", (-1.0 if for_weights else 0.0, 1.0)
    if format == "float" or (format == "binary" and not for_weights):
        return "fixed", (-1.0, 1.0)
    if format in ("int", "uint") and bits <= _WIDEST_LEARNED:
        return "learned", ()
    return "last" if for_weights else "ema", ()


def _codes(spec: Spec, for_weights: bool) -> tuple[int, int]:
    top = 2**spec.bits - 1
    if spec.format == "int":
        return -(top // 2) - spec.full, top // 2
    if spec.format == "uint":
        return int(spec.narrow), top
    if spec.format == "dorefa":  # weights take the odd codes
        return -top if for_weights else 0, top
    return -1, 1


def _range_update(rule: str, for_weights: bool) -> str:
    if rule in ("fixed", "learned"):
        return rule
    if for_weights or rule == "dynamic":
        return "per_call"
    return "once" if rule in ("percentile", "mse") else "running"


def scale_shape(scheme: Scheme, shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The shape of the scales of a tensor of `shape`, or None if that takes more knowledge.

    A `shape` of one axis gives only the channels.
    """
    if scheme.granularity == "tensor":
        return ()
    if shape is None or scheme.granularity == "token":
        return None
    if scheme.granularity == "channel":
        return shape[-1:]
    return (-(-math.prod(shape[:-1]) // scheme.group_size), 1, shape[-1]) if len(shape) > 1 else None
