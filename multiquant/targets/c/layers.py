"""The calls for dense layers, convolutions and embeddings."""

import dataclasses
from fractions import Fraction

import numpy as np

from ...integer.context import span_of
from ...integer.program import Step
from .byte_layers import byte_layer, has_odd_codes
from .packing import packed_weights
from .plan import Call, Codes, Fields, constants
from .planner import Planner, Rule
from .windows import window_of

_SLOW = (
    "The general kernel runs {}, at several times the instructions of the fast ones. Those take weights of up to 8 "
    'bits without a zero point, such as "int8/channel", inputs of up to 8 bits, results of 2 to 8 bits, and int32 sums.'
)


def by_output(step: Step, name: str = "weight") -> Fields:
    codes = step.arrays[name]
    return packed_weights(codes.reshape(-1, codes.shape[-1]).T, step.arrays[f"{name}_zero_point"])


def _scales(step: Step) -> Fields:
    shifts = step.arrays["shift"]
    return {"multipliers": constants(step.arrays["multiplier"]), "shifts": constants(shifts, shifts.size)}


def _without_zero_weights(step: Step, x: Codes, y: Codes) -> Step:
    """A dead channel's weights are 0, for which odd codes would need another bit.

    Its result is constant. So it gets weights of 1, and a bias and a shift at which they cannot change that result.
    """
    arrays = dict(step.arrays)
    is_dead = ~arrays["weight"].reshape(-1, y.shape[-1]).any(0)
    shift = (arrays["weight"][..., 0].size * x.value._max_offset).bit_length() + 1
    arrays["bias"], (low, high) = arrays["bias"].astype(np.int64), span_of(y.value)
    for channel in np.flatnonzero(is_dead):
        bias, multiplier, old_shift = (int(arrays[name][channel]) for name in ("bias", "multiplier", "shift"))
        nearest = min(max(round(Fraction(bias * multiplier, 2**old_shift)), low), high)
        arrays["bias"][channel] = ((-1 if bias * multiplier < 0 else 1) if y.value.binary else nearest) << shift
    for name, value in (("weight", 1), ("multiplier", 1), ("shift", shift)):
        arrays[name] = np.where(is_dead, value, arrays[name])
    return dataclasses.replace(step, arrays=arrays)


def _layer(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    window = window_of(x, y, step.arrays["weight"].shape[:-2], step.attrs)
    if has_odd_codes(scheme := planner.nodes[step.node].operands[1].scheme):
        step = _without_zero_weights(step, x, y)
    if fast := byte_layer(step, scheme, x, y, window):
        planner.add(step, [fast.call], scratch=[fast.scratch], leads={x.block: fast.lead})
        return
    planner.remarks.setdefault(_SLOW, []).append(step.node)
    fields = {"x": x.tensor, "y": y.tensor, "shape": dataclasses.asdict(window), "kernel": by_output(step)}
    call = Call("convolve", fields | {"bias": constants(step.arrays["bias"])} | _scales(step))
    planner.add(step, [call], leads={x.block: window.lead(x, y)})


def _embedding(planner: Planner, step: Step) -> None:
    (x,), y, table = planner.inputs(step), planner.result(step), step.arrays["weight"]
    fields = {"x": x.tensor, "y": y.tensor, "count": x.count, "rows": len(table), "features": table.shape[1]}
    fields["table"] = packed_weights(table, step.arrays["weight_zero_point"])
    planner.add(step, [Call("embed", fields | _scales(step))])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("linear", "conv1d", "conv2d"), _layer),
    "embedding": _embedding,
}
