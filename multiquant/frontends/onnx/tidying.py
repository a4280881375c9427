"""Undoing what exporters split: a layer's bias and folded BatchNorm, and what they put around a softmax."""

from collections import defaultdict

import numpy as np

from ...backend_api import Array
from .elementwise_rules import HIDING
from .program import Body, Step, pruned


def tidied(body: Body) -> Body:
    readers, makers = defaultdict[str, list[Step | None]](list), {x: step for step in body.steps for x in step.outputs}
    for step in body.steps:
        for name in step.reads:
            readers[name].append(step)
    for name in body.outputs:
        readers[name].append(None)
    for step in body.steps:
        if step.op in ("Conv", "ConvTranspose", "MatMul") and step.inputs[1:2] and step.inputs[1] in body.constants:
            _absorb_affine(body, step, readers)
        elif step.op == "Where" and _guards_softmax(body, step, makers):
            _pass_on(step, step.inputs[2])
        elif step.op == "Reshape":
            _merge_flat_softmax(step, makers)
    return pruned(body)


def _pass_on(step: Step, name: str) -> None:
    step.op, step.inputs, step.attrs, step.proto = "Identity", [name], {}, None


def _merge_flat_softmax(reshape: Step, makers: dict[str, Step]) -> None:
    """A softmax from before opset 13 is converted to reshape(softmax(flatten(x)), shape(x)), which hides attention."""
    softmax, shape = (makers.get(name) for name in (*reshape.inputs, "", "")[:2])
    if (
        softmax is None
        or softmax.op not in ("Softmax", "LogSoftmax")
        or softmax.attrs not in ({"axis": -1}, {"axis": 1})
    ):
        return
    flatten = makers.get(softmax.inputs[0])
    if (
        flatten
        and shape
        and (flatten.op, shape.op, shape.attrs, shape.inputs) == ("Flatten", "Shape", {}, flatten.inputs)
    ):
        reshape.op, reshape.name, reshape.inputs, reshape.proto = softmax.op, softmax.name, flatten.inputs, None
        reshape.attrs = {"flattened_from": flatten.attrs.get("axis", 1)}


def _guards_softmax(body: Body, where: Step, makers: dict[str, Step]) -> bool:
    """where(isnan(p), 0, p). Attention in a graph gives those zeros by itself, to a query that sees no key."""
    test, filler, source = (
        makers.get(where.inputs[0]),
        body.constants.get(where.inputs[1]),
        makers.get(where.inputs[2]),
    )
    is_zero = filler is not None and filler.ravel().tolist() == [0]
    is_test = test is not None and test.op == "IsNaN" and test.inputs == where.inputs[2:]
    return is_test and source is not None and source.op == "Softmax" and is_zero


def _absorb_affine(body: Body, layer: Step, readers: dict[str, list[Step | None]]) -> None:
    """Move the additions and products by channel that follow a layer into its weight and bias."""
    weight, bias_name = body.constants[layer.inputs[1]], (*layer.inputs, "")[2]
    is_dense, name = layer.op == "MatMul", layer.outputs[0]
    if weight.dtype.kind != "f" or (weight.ndim != 2 if is_dense else weight.ndim < 3):
        return
    channels = weight.shape[0] if layer.op == "Conv" else weight.shape[1] * layer.attrs.get("group", 1)
    axis = -1 if is_dense else 1 - weight.ndim  # from the end, as operands broadcast
    while len(readers[name]) == 1 and (step := readers[name][0]) and (not bias_name or bias_name in body.constants):
        if step.op == "Transpose" and not is_dense and "perm" in step.attrs:
            axis = list(step.attrs["perm"]).index(axis % weight.ndim) - weight.ndim
        elif (vector := _by_channel(body, step, name, axis, channels, 1 if is_dense else weight.ndim)) is None:
            return
        else:
            bias = body.constants.get(bias_name)
            if step.op == "Mul":
                if layer.op == "ConvTranspose" or len(readers[layer.inputs[1]]) > 1:
                    return
                weight = weight * vector.reshape((-1,) + (1,) * (0 if is_dense else weight.ndim - 1))
                body.constants[layer.inputs[1]], bias = weight, None if bias is None else bias * vector
            else:
                bias = (0 if bias is None else bias) + (vector if step.op == "Add" else -vector)
            if bias is not None:
                body.constants[bias_name := f"{layer.outputs[0]}\0bias"] = bias
                layer.op, layer.inputs, layer.proto = (
                    "Dense" if is_dense else layer.op,
                    [*layer.inputs[:2], bias_name],
                    None,
                )
            _pass_on(step, name)
        name = step.outputs[0]


def _by_channel(body: Body, step: Step, name: str, axis: int, channels: int, most_axes: int) -> Array | None:
    """The constant of a step that adds it to the value `name` or multiplies by it, if it runs along `axis` alone."""
    if step.op not in ("Add", "Mul", "Sub") or len(step.inputs) != 2 or (step.op == "Sub" and step.inputs[0] != name):
        return None
    x = body.constants.get(step.inputs[step.inputs[0] == name])
    fits = x is not None and -axis <= x.ndim <= most_axes and x.shape[axis] == x.size == channels
    if x is None or not fits:
        return None
    # A mask must not become part of something that trains.
    is_mask = np.isin(x, (0, 1)).all() and not x.all() if step.op == "Mul" else np.abs(x).max() >= HIDING
    return x.ravel() if np.isfinite(x).all() and not is_mask else None
