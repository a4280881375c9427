"""ONNX's operators that move, pick or resize values."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Shape, Tensor
from ..native import layers, picking, resizing, shapes
from ..native.assignment import assigned
from ..native.elementwise import kind_of
from ..native.recorder import Missing
from ..native.shapes import whole_numbers
from ..symbol import Symbol
from .call import Call

_MOST_COPIES = 2**12


def reshaped(shape: Shape, target: Any, allows_zero: bool) -> Shape:
    sizes = [shape[axis] if size == 0 and not allows_zero else size for axis, size in enumerate(whole_numbers(target))]
    return tuple(math.prod(shape) // -math.prod(sizes) if size == -1 else size for size in sizes)


def _flatten(call: Call, x: Tensor) -> Tensor:
    axis = call.get("axis", 1)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(call: Call, x: Tensor, axes: Tensor = None) -> Tensor:
    if axes is not None and any(x.shape[axis] != 1 for axis in whole_numbers(axes)):
        raise Missing("of an axis whose size is not 1")
    return shapes.squeeze(x, () if axes is None else axes)


def _unsqueeze(call: Call, x: Tensor, axes: Tensor) -> Tensor:
    return ops.reshape(x, np.expand_dims(x.value, whole_numbers(axes)).shape)


def _split(call: Call, x: Tensor, sizes: Tensor = None) -> list[Tensor]:
    axis, parts = call.get("axis", 0), call.get("num_outputs", len(call.step.outputs))
    return shapes.chunk(x, parts, axis) if sizes is None else shapes.split(x, whole_numbers(sizes), axis)


def _split_to_sequence(call: Call, x: Tensor, sizes: Tensor = None) -> list[list[Tensor]]:
    axis, keepdims = call.get("axis", 0), call.get("keepdims", 1)
    if sizes is None:
        return [shapes.split(x, 1, axis) if keepdims else shapes.unstack(x, axis)]
    return [shapes.split(x, whole_numbers(sizes) if sizes.ndim else whole_numbers(sizes)[0], axis)]


def _insert(call: Call, items: list[Tensor], x: Tensor, position: Tensor = None) -> list[list[Tensor]]:
    at = len(items) if position is None else whole_numbers(position)[0]
    return [[*items[:at], x, *items[at:]]]


def _slice(call: Call, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor = None, steps: Tensor = None) -> Tensor:
    starts, items = whole_numbers(starts), [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else whole_numbers(axes)
    steps = (1,) * len(starts) if steps is None else whole_numbers(steps)
    for axis, start, end, step in zip(axes, starts, whole_numbers(ends), steps, strict=True):
        items[axis] = slice(max(start, -x.shape[axis]) if step < 0 else start, end, step)
    return shapes.index(x, tuple(items))


def _pad(call: Call, x: Tensor, widths: Tensor, value: Tensor = None, axes: Tensor = None) -> Tensor:
    mode, pairs = call.require("mode", "constant", "reflect", "edge", "wrap"), np.zeros((x.ndim, 2), int)
    pairs[slice(None) if axes is None else list(whole_numbers(axes))] = np.reshape(whole_numbers(widths), (2, -1)).T
    if isinstance(value, Symbol):
        raise Missing("with a value that is computed")
    if (np.minimum(pairs, 0).sum(1) + x.shape <= 0).any():
        raise Missing("that crops a whole axis")
    if mode == "constant":
        return shapes.pad(x, pairs, 0.0 if value is None or not value.size else value.item())
    room = np.array(x.shape)[:, None] - (mode == "reflect")
    if (pairs < 0).any() or (pairs > (_MOST_COPIES if mode == "edge" else room)).any():
        raise Missing(f"with mode={mode} and the widths {pairs.tolist()}")
    return shapes.pad_with_copies(x, pairs, "circular" if mode == "wrap" else mode)


def _tile(call: Call, x: Tensor, counts: Tensor) -> Tensor:
    if any(count > _MOST_COPIES and size > 1 for count, size in zip(whole_numbers(counts), x.shape, strict=True)):
        raise Missing(f"with over {_MOST_COPIES} copies")
    return shapes.tile(x, counts)


def _from_zero(indices: Tensor, size: int | Array) -> Tensor:
    """Computed indices are checked when the model runs."""
    return indices if isinstance(indices, Symbol) else np.where(indices < 0, indices + size, indices)


def _gather(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = call.get("axis", 0) % x.ndim
    if is_table(x, axis):
        return picking.gather(call.variable("weight", x), _from_zero(indices, len(x)))
    if not isinstance(x, Symbol):
        return ops.take(x, indices, axis)
    if indices.ndim > 1 and takes_all(indices, x.shape[axis]):  # as in Hugging Face's attention masks
        return ops.reshape(x, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return picking.gather(x, _from_zero(indices, x.shape[axis]) if indices.ndim > 1 else indices, axis)


def takes_all(indices: Tensor, size: int) -> bool:
    return isinstance(indices, np.ndarray) and np.array_equal(indices.ravel(), np.arange(size))


def is_table(x: Tensor, axis: int) -> bool:
    return x.ndim == 2 and axis == 0 and kind_of(x) == "f" and not getattr(x, "from_input", False)


def _gather_elements(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = call.get("axis", 0)
    if isinstance(indices, Symbol) and isinstance(x, np.ndarray) and x.size == x.shape[axis]:
        return ops.take(x.ravel(), indices, 0)
    x = call.recorder.operand(x)
    indices = _from_zero(indices, x.shape[axis])
    try:
        return picking.gather_along(x, axis, indices)
    except Missing:  # fixed indices that differ between the samples, and so fix the batch size
        corner = tuple(slice(None if place == axis % x.ndim else size) for place, size in enumerate(indices.shape))
        places = np.take_along_axis(np.arange(x.value.size).reshape(x.shape)[corner], indices, axis)
        return ops.take(ops.reshape(x, -1), places, 0)


def _gather_nd(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    call.require("batch_dims", 0)
    count = indices.shape[-1]
    if isinstance(indices, Symbol):
        if count > 1:
            raise Missing("with computed indices along several axes")
        return picking.gather(x, indices[..., 0], 0)
    places = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), x.shape[:count], mode="wrap")
    if takes_all(places, math.prod(x.shape[:count])):
        return ops.reshape(x, (*places.shape, *x.shape[count:]))
    return ops.take(ops.reshape(x, (-1, *x.shape[count:])), places, 0)


def _scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """What exporters make of an assignment to slices."""
    call.require("reduction", "none")
    if isinstance(indices, Symbol):
        raise Missing("at computed places")
    count = indices.shape[-1]
    places = _from_zero(indices.reshape(-1, count), np.array(x.shape[:count]))
    lists = [np.unique(column) for column in places.T]
    is_block = len(places) == math.prod(map(len, lists)) and np.array_equal(
        places, np.stack(np.meshgrid(*lists, indexing="ij"), -1).reshape(-1, count)
    )
    if not is_block:
        raise Missing("at places that are no rising block")
    items = tuple(_as_slice(picked, size) for picked, size in zip(lists, x.shape, strict=False))
    return assigned(x, items, ops.reshape(updates, (*map(len, lists), *x.shape[count:])))


def _as_slice(places: Array, size: int) -> slice | Array:
    first, stop = int(places[0]), int(places[-1]) + 1
    return slice(first or None, None if stop == size else stop) if stop - first == len(places) else places


def _reverse_sequence(call: Call, x: Tensor, lengths: Tensor) -> Tensor:
    call.ignore("batch_axis")
    axis = call.get("time_axis", 0)
    if isinstance(lengths, Symbol) or (lengths != x.shape[axis]).any():
        raise Missing("of less than the whole axis")
    return ops.flip(x, axis)


def _one_hot(call: Call, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    if isinstance(values, Symbol) or kind_of(indices) != "i":
        raise Missing("of floats, or with computed values")
    size, (off, on) = whole_numbers(depth)[0], values.tolist()
    return picking.one_hot(ops.where(indices < 0, indices + size, indices), size, on, off, call.get("axis", -1))


def _triangle(call: Call, x: Tensor, offset: Tensor = None) -> Tensor:
    cut = np.triu if call.get("upper", 1) else np.tril
    kept = cut(np.ones(x.shape[-2:], bool), 0 if offset is None else whole_numbers(offset)[0])
    return x & kept if kind_of(x) == "b" else ops.where(kept, x, 0.0 if kind_of(x) == "f" else 0)


def _in_blocks(function: Function) -> Function:
    def rule(call: Call, x: Tensor) -> Tensor:
        size, order = call.get("blocksize"), call.require("mode", "DCR", "CRD")
        return layers.with_channels_last(lambda x: function(x, size, order=order), x, 1)

    return rule


def _resize(call: Call, x: Tensor, region: Tensor = None, scales: Tensor = None, sizes: Tensor = None) -> Tensor:
    call.require("antialias", 0)
    call.require("keep_aspect_ratio_policy", "stretch")
    call.ignore("extrapolation_value")  # which is for a region, as is that operand
    mode, rounding = call.require("mode", "nearest", "linear", "cubic"), call.get("nearest_mode", "round_prefer_floor")
    ways = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
    way, axes = call.require("coordinate_transformation_mode", *ways), list(call.get("axes", range(x.ndim)))
    cubic = call.get("cubic_coeff_a", -0.75), call.get("exclude_outside", 0)
    if isinstance(scales, Symbol):
        raise Missing("with scales that are computed from tensors")
    old, factors = np.array(x.shape), np.ones(x.ndim)
    has_sizes = sizes is not None and 0 not in sizes.shape
    factors[axes] = np.divide(whole_numbers(sizes), old[axes]) if has_sizes else scales
    new = np.rint(old * factors).astype(int) if has_sizes else (old.astype("f4") * factors.astype("f4")).astype(int)
    channels = 1 if x.ndim < 2 or factors[1] == 1 else -1
    spatial = [axis for axis in range(1, x.ndim) if axis != channels % x.ndim]
    is_image = x.ndim in (3, 4) and factors[0] == factors[channels] == 1
    is_whole = is_image and (has_sizes or np.allclose(new, old * factors, rtol=1e-6, atol=0))
    if way == "pytorch_half_pixel" and (new[new != old] > 1).all():
        way = "half_pixel"
    if mode == "nearest":
        known = {("asymmetric", "floor"): "nearest", ("half_pixel", "round_prefer_ceil"): "nearest-exact"}
        known |= {("tf_half_pixel_for_nn", "floor"): "nearest-exact"}
        if not (factors % 1).any():  # there are then no ties
            known |= {("half_pixel", "round_prefer_floor"): "nearest-exact"}
        if is_whole and (way, rounding) in known:
            repeats = not has_sizes and not (factors % 1).any()
            return resizing.resize(
                x, None if repeats else new[spatial], factors[spatial].tolist(), channels, known[way, rounding]
            )
        for axis in np.flatnonzero((new != old) | (factors != 1)).tolist():
            x = ops.take(x, _nearest_places(old[axis], new[axis], factors[axis], way, rounding), axis)
        return x
    name = "bilinear" if mode == "linear" else {(-0.75, 0): "bicubic", (-0.5, 1): "bicubic-keras"}.get(cubic)
    if not is_whole or name is None or way not in ("half_pixel", "align_corners", "asymmetric"):
        raise Missing(f"with mode={mode} and {way}, by the factors {factors.round(3).tolist()}")
    options = {"align_corners": True} if way == "align_corners" else {"half_pixel": way == "half_pixel"}
    return resizing.resize(x, new[spatial], (), channels, name, **options)


def _nearest_places(old: int, new: int, factor: float, way: str, rounding: str) -> Array:
    i, scale = np.arange(new, dtype=np.float32), np.float32(factor)
    places = {
        "half_pixel": (i + 0.5) / scale - 0.5,
        "pytorch_half_pixel": ((i + 0.5) / scale - 0.5) * (new > 1),
        "align_corners": i * (old - 1) / max(new - 1, 1),
        "asymmetric": i / scale,
        "tf_half_pixel_for_nn": (i + 0.5) / scale,
    }[way]
    whole = {"round_prefer_floor": np.ceil(places - 0.5), "round_prefer_ceil": np.floor(places + 0.5)}
    return np.clip((whole | {"floor": np.floor(places), "ceil": np.ceil(places)})[rounding], 0, old - 1).astype(
        np.int64
    )


RULES: dict[str, Function] = {
    "Reshape": lambda call, x, target: ops.reshape(x, reshaped(x.shape, target, call.get("allowzero", 0))),
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda call, x: shapes.transpose(x, call.get("perm", range(x.ndim)[::-1])),
    "Concat": lambda call, *parts: shapes.concat(parts, call.get("axis")),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Expand": lambda call, x, shape: shapes.broadcast(x, np.broadcast_shapes(x.shape, whole_numbers(shape))),
    "Tile": _tile,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ReverseSequence": _reverse_sequence,
    "OneHot": _one_hot,
    "Trilu": _triangle,
    "DepthToSpace": _in_blocks(ops.depth_to_space),
    "SpaceToDepth": _in_blocks(ops.space_to_depth),
    "Resize": _resize,
    "SplitToSequence": _split_to_sequence,
    "SequenceConstruct": lambda call, *items: [list(items)],
    "SequenceInsert": _insert,
    "SequenceAt": lambda call, items, position: items[whole_numbers(position)[0]],
    "ConcatFromSequence": lambda call, items: (shapes.stack if call.get("new_axis", 0) else shapes.concat)(
        items, call.get("axis")
    ),
}
