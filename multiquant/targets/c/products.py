"""The calls for products of two tensors, and for attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...integer.builder import unscaled
from ...integer.ops.products import FINE_BITS
from ...integer.program import Step
from ...ops.attending import UNSEEN
from .plan import Sizes, broadcast_strides, constants, merged_axes, strides_of, walking
from .planner import Planner, Rule


def _stacks(shapes: Sequence[Sizes], leading: Sizes) -> list[list[int]]:
    """The walk over the matrices in tensors of these shapes, whose other axes broadcast to `leading`."""
    return merged_axes(leading, *(broadcast_strides(shape, (*leading, 0, 0))[:-2] for shape in shapes))


def _scaling(step: Step) -> dict[str, int]:
    return {name: step.arrays[name].item() for name in ("multiplier", "shift")}


def _matmul(planner: Planner, step: Step) -> None:
    (a, b), y = planner.inputs(step), planner.result(step)
    first, second = a.shape if len(a.shape) > 1 else (1, *a.shape), b.shape if len(b.shape) > 1 else (*b.shape, 1)
    fields = {"a": a.tensor, "b": b.tensor, "y": y.tensor, "rows": first[-2], "inner": first[-1], "columns": second[-1]}
    stacks = _stacks([first, second], np.broadcast_shapes(first[:-2], second[:-2]))
    planner.add(step, [walking("matmul", fields | _scaling(step), stacks=stacks)])


def _attention(planner: Planner, step: Step) -> None:
    (q, k, v, *rest), y, attrs, arrays = planner.inputs(step), planner.result(step), step.attrs, step.arrays
    has_bias, row = len(rest) > attrs["has_mask"], planner.new(unscaled("row", (), "int64"), k.shape[-2:-1])
    others = {"bias": rest[0] if has_bias else None, "mask": rest[-1] if attrs["has_mask"] else None}
    tensors = {"q": q, "k": k, "v": v, "row": row, "y": y} | others
    fields: dict[str, Any] = {name: (x or q).tensor for name, x in tensors.items()}
    fields |= {"queries": q.shape[-2], "keys": k.shape[-2], "features": q.shape[-1], "width": v.shape[-1]}
    fields |= {key: attrs[key] for key in ("has_mask", "causal", "mean_bits")}
    fields["unseen"] = UNSEEN.index(attrs["unseen"])
    shapes = [x.shape if x else () for x in others.values()]
    for name, shape in zip(others, shapes, strict=True):
        fields[f"{name}_down"], fields[f"{name}_across"] = broadcast_strides(shape, y.shape)[-2:]
    fields["from_product"], fields["from_bias"] = (*arrays["score_multiplier"].tolist(), 0)[:2]
    fields |= _scaling(step) | {
        "score_shift": arrays["score_shift"].item(),
        "fine_bits": FINE_BITS * ("fine_table" in arrays),
    }
    fields |= {"farthest": (len(arrays["table"]) - 1) << fields["fine_bits"], "weights": constants(arrays["table"])}
    fields["fine_weights"] = constants(arrays.get("fine_table", np.int8(0)))
    walks = {"heads": _stacks([x.shape for x in (q, k, v)], y.shape[:-2]), "others": _stacks(shapes, y.shape[:-2])}
    planner.add(step, [walking("attention", fields, **walks)], scratch=[row.block])


def _masked_softmax(planner: Planner, step: Step) -> None:
    (x, mask), y, table = planner.inputs(step), planner.result(step), step.arrays["table"]
    is_along, powers = (
        np.arange(len(x.shape)) == step.attrs["axis"] % len(x.shape),
        table[: np.count_nonzero(table) + 1],
    )
    rows, terms = (
        merged_axes(np.where(which, x.shape, 1).tolist(), strides_of(x.shape), broadcast_strides(mask.shape, x.shape))
        for which in (~is_along, is_along)
    )
    fields = {"x": x.tensor, "mask": mask.tensor, "y": y.tensor, "unseen": UNSEEN.index(step.attrs["unseen"])}
    fields |= _scaling(step) | {"farthest": len(powers) - 1, "powers": planner.table(step, powers, table.nbytes)}
    planner.add(step, [walking("masked_softmax", fields, rows=rows, terms=terms)])


RULES: dict[str, Rule] = {"masked_softmax": _masked_softmax, "matmul": _matmul, "attention": _attention}
